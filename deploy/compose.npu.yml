# Only the proxy, in front of a server on the host: docker compose -f docker-compose.yml -f deploy/compose.npu.yml up
services:
  llama: !reset null
  proxy:
    depends_on: !reset null
    extra_hosts: ["host.docker.internal:host-gateway"]
    environment:
      THINK_PROXY_UPSTREAM: ${UPSTREAM:-http://host.docker.internal:13305/api/v1}
      SPLITS_REASONING: "false"
