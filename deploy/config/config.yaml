# The config under docker compose, which sets the upstream's URL. Changes apply within two seconds.
# config.example.yaml shows more, and docs/configuration.md has every key.
upstreams:
  main:
    splits_reasoning: ${SPLITS_REASONING}

profiles:
  copilot:
    request: {remove: [temperature]}   # Copilot sends 0 or 0.1, on which reasoning models loop
