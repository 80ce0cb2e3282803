# Each decode worker spans two machines of eight GPUs. Redis and the secrets are the cluster's own,
# and the tiers use mutual TLS.
# Needs LeaderWorkerSet, and the claim and the three Secrets named here.
model: /cache/Kimi-Linear-48B-A3B-Instruct
servedModelName: kimi-linear
accelerator: nvidia
cache:
  existingClaim: models
auth:
  existingSecret: twinserve-keys
  clusterTlsSecret: twinserve-tls
redis:
  urlSecret: twinserve-redis
prefill:
  replicas: 2
  parallelism: {tpSize: 4}
decode:
  parallelism: {tpSize: 16, dpSize: 16, epSize: 16, nodes: 2}
  options:
    moe-a2a-backend: torch
  env:
    NCCL_SOCKET_IFNAME: eth0
    GLOO_SOCKET_IFNAME: eth0
networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: apps}
