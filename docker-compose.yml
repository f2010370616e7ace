# llama-server with think-proxy beside it, at http://127.0.0.1:8081. docs/deployment.md has the GPU and NPU variants.
# Keys and the address go in .env, which is optional; .env.example shows how.
services:
  llama:
    image: ghcr.io/ggml-org/llama.cpp:server
    # The last two flags keep each conversation's prompt cache; give both or neither. docs/prompts.md says why.
    command: [--host, 0.0.0.0, --port, "8080", --parallel, "1", --slot-prompt-similarity, "0"]
    environment:
      LLAMA_ARG_HF_REPO: ${MODEL:-unsloth/Qwen3.5-4B-GGUF:Q4_K_M}
      LLAMA_ARG_CTX_SIZE: ${CONTEXT:-65536}   # what Claude Code needs; a model that was trained for less caps it
      LLAMA_CACHE: /models
    volumes: [models:/models]
    healthcheck:
      test: [CMD, curl, -f, http://localhost:8080/health]
      interval: 5s
      start_period: 2h   # the first start downloads the model
    restart: unless-stopped

  proxy:
    build: .
    # Change the address with PUBLISH_ON and not here, so that the proxy knows who can reach it.
    ports: [{host_ip: "${PUBLISH_ON:-127.0.0.1}", published: "8081", target: 8081}]
    env_file: [{path: .env, required: false}]   # for every variable that the config names
    environment:
      PROXY_KEY:   # also when the shell sets it
      THINK_PROXY_OWNER_KEY: ${PROXY_KEY:-}
      THINK_PROXY_PUBLISHED_ON: ${PUBLISH_ON:-127.0.0.1}
      THINK_PROXY_CONFIG: /config/${PROXY_CONFIG:-config.yaml}
      THINK_PROXY_UPSTREAM: http://llama:8080
      SPLITS_REASONING: "true"
    volumes: [./deploy/config:/config:ro]   # the folder, since a mounted file misses an editor's rename
    depends_on:
      llama: {condition: service_healthy}
    stop_grace_period: 35s   # above timeouts.shutdown
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped

volumes:
  models:
