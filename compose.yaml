# A cluster on one machine's CPUs:
#   export TWINSERVE_API_KEY=$(openssl rand -hex 20) TWINSERVE_CLUSTER_TOKEN=$(openssl rand -hex 20)
#   docker compose up --build --scale decode=2
name: twinserve

x-hardened: &hardened
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  restart: unless-stopped

x-environment: &environment
  TWINSERVE_MODEL: ${TWINSERVE_MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}
  TWINSERVE_HOST: 0.0.0.0
  TWINSERVE_REDIS: redis://redis:6379
  TWINSERVE_CLUSTER_TOKEN: ${TWINSERVE_CLUSTER_TOKEN:?set it to a random secret}
  HF_TOKEN:

x-member: &member
  <<: *hardened
  tmpfs: [/tmp]
  volumes: [cache:/cache]
  stop_grace_period: 30s
  depends_on: [redis]

x-worker: &worker
  <<: *member
  build: {context: ., target: cpu}
  environment: *environment
  # Each worker sizes its cache by its own limit.
  mem_limit: ${TWINSERVE_WORKER_MEMORY:-6g}

services:
  gateway:
    <<: *member
    build: {context: ., target: gateway}
    command: [gateway]
    environment:
      <<: *environment
      TWINSERVE_API_KEY: ${TWINSERVE_API_KEY:?set it to a random secret}
    ports: [127.0.0.1:8000:8000, 127.0.0.1:50051:50051]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 30m
  prefill:
    <<: *worker
    command: [prefill]
  decode:
    <<: *worker
    command: [decode]
  # Only this project's network reaches it, and the leases in it are signed.
  redis:
    <<: *hardened
    image: redis:7.4-alpine
    user: redis
    command: [redis-server, --save, ""]

volumes:
  cache:
