# The config under docker compose, which sets the upstream. Changes apply within two seconds.
# config.example.yaml shows more, and docs/configuration.md has every key.
profiles:
  copilot:
    request: {remove: [temperature]}   # Copilot sends 0 or 0.1, on which reasoning models loop
