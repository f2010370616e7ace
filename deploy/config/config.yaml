# The config under docker compose, which sets the upstream's URL. Changes apply within two seconds.
# config.example.yaml shows more, and docs/configuration.md has every key. For a key, set PROXY_KEY in .env.
upstreams:
  main:
    splits_reasoning: ${SPLITS_REASONING}
    max_concurrent: 1   # as llama-server's --parallel, so that requests wait in the proxy's queue
