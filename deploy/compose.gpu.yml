# An NVIDIA GPU: docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
services:
  llama:
    image: ghcr.io/ggml-org/llama.cpp:server-cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
