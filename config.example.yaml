# yaml-language-server: $schema=config.schema.json
# think-proxy --config config.example.yaml
# It works as it is in front of a local llama-server. docs/configuration.md has every key.

upstreams:
  llama:
    url: ${LLAMA_URL:-http://127.0.0.1:8080}

routes:                      # the first match wins
  - match: {model: "*qwen3.6*"}
    think: {opened: true}    # its chat template writes <think>; without this, the proxy finds that out by itself
  - match: {model: fast}     # an alias; put one of your models in place of qwen3
    reasoning: off
    request: {set: {model: qwen3}}

profiles:                    # a client picks one by its URL: http://127.0.0.1:8081/p/NAME/v1
  copilot:                   # built in, and chosen automatically for Copilot; this extends it
    request: {remove: [temperature]}   # for every model; by default only for those that think
  no-thinking:               # built in, with `reasoning: off`; this also hides what a model thinks anyway
    reasoning_format: drop
    promote_reasoning: true
    request: {remove: [temperature]}
  scripts:
    start_strings: ["Answer: "]
