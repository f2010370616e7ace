# A config for a team. In .env, set PROXY_CONFIG=team.yaml and the four keys; docs/deployment.md has the steps.
upstreams:
  main:
    splits_reasoning: ${SPLITS_REASONING}
    max_concurrent: 1   # as llama-server's --parallel, so that requests wait in the proxy's queue

auth:
  api_keys: ["${PROXY_KEY}"]   # the owner's; only this one opens the status page

profiles:
  alice:
    api_keys: ["${ALICE_KEY}"]
  bob:
    api_keys: ["${BOB_KEY}"]
  script:
    api_keys: ["${SCRIPT_KEY}"]
    models: ["*Qwen3.5-4B*"]   # the default MODEL; the script may use no other
    reasoning_format: drop      # it gets answers, and no thoughts
