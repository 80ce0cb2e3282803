# Kimi-Linear-48B on MI300X machines, one for each worker. Its experts are divided eight ways, and
# mori carries tokens to them.
# Needs the Prometheus Operator, prometheus-adapter and a ReadWriteMany storage class.
model: moonshotai/Kimi-Linear-48B-A3B-Instruct
servedModelName: kimi-linear
accelerator: amd
cache:
  persistent: true
podSecurityContext:
  # The nodes' video and render groups, which own /dev/kfd and /dev/dri. Check the numbers.
  supplementalGroups: [44, 110]
workerOptions:
  moe-a2a-backend: mori
prefill:
  parallelism: {tpSize: 8, dpSize: 8, epSize: 8}
decode:
  parallelism: {tpSize: 8, dpSize: 8, epSize: 8}
  options:
    enable-eplb: true
    ep-num-redundant-experts: 32
  autoscaling: {enabled: true, maxReplicas: 3}
autoscaler:
  kind: hpa
monitoring:
  serviceMonitor: true
ingress:
  enabled: true
  host: kimi.example.com
  tlsSecret: kimi-tls
