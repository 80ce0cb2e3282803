# Kimi-Linear-48B, 98 GB in bf16, on 80 GB GPUs: two for each worker.
# Needs KEDA, the Prometheus Operator, the Gateway API and a ReadWriteMany storage class.
model: moonshotai/Kimi-Linear-48B-A3B-Instruct
servedModelName: kimi-linear
accelerator: nvidia
cache:
  persistent: true
workerOptions:
  context-length: 1048576
gateway:
  autoscaling: {enabled: true}
prefill:
  parallelism: {tpSize: 2}
  autoscaling: {enabled: true, minReplicas: 0, maxReplicas: 4}
decode:
  parallelism: {tpSize: 2, dpSize: 2, epSize: 2}
  autoscaling: {enabled: true, minReplicas: 1, maxReplicas: 4}
monitoring:
  serviceMonitor: true
  alerts: true
  dashboard: true
route:
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [kimi.example.com]
  grpcHostnames: [kimi-grpc.example.com]
