# Required. A Hugging Face hub name, or a folder under /cache or on an extra volume.
model: ""
# A commit on the hub. Pin one: pods that start on different days may otherwise differ.
revision: ""
# The name that clients send, if not `model`.
servedModelName: ""
# A Secret whose key `token` is a hub token, for a gated or private model.
hubTokenSecret: ""

# cpu, nvidia or amd. It picks the workers' image, and gives each rank a GPU.
accelerator: cpu

# An image is REPOSITORY:VERSION-TARGET, where TARGET is the Dockerfile's gateway, cpu, cuda or rocm.
image:
  repository: twinserve
  version: ""  # The chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # Names of Secrets

# Seconds that a worker may take to download, load and compile.
startupSeconds: 1800

# json or text
logFormat: json

gateway:
  replicas: 2
  # Seconds that open requests get when a pod is stopped. A stream dies with its gateway.
  drainSeconds: 300
  # Flags without their dashes, such as `max-queued-requests: 2048`.
  options: {}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    target: 200  # Open streams per gateway
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 2Gi}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {maxUnavailable: 1}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  env: {}

# Flags for both prefill and decode, such as `context-length: 32768`. A tier's own options win.
workerOptions: {}

prefill:
  replicas: 1
  parallelism:
    tpSize: 1  # Ranks in a worker
    dpSize: 1  # Attention replicas among them
    epSize: 1  # Groups that the experts are divided between. A `moe-a2a-backend` needs tpSize.
    nodes: 1   # Pods that the ranks are spread over. More than 1 needs LeaderWorkerSet.
  # What is still open after this moves to another worker.
  drainSeconds: 60
  options: {}
  autoscaling:
    enabled: false
    minReplicas: 1  # KEDA allows 0.
    maxReplicas: 4
    target: 16384  # Queued prompt tokens per worker
  # Of one pod. Empty means 2 cores and 8Gi for each CPU rank, and 4 cores and 16Gi for each GPU.
  # GPUs are added from `parallelism`, unless `limits` names the resource.
  resources: {}
  # With no room for a spare worker, use maxSurge 0 and maxUnavailable 1.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {maxUnavailable: 1}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  env: {}

# The keys are those of `prefill`.
decode:
  replicas: 1
  parallelism:
    tpSize: 1
    dpSize: 1
    epSize: 1
    nodes: 1
  drainSeconds: 60
  options: {}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    target: 0.7  # The share of a worker's pages or state slots, whichever is fuller
  resources: {}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {maxUnavailable: 1}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podAnnotations: {}
  env: {}

# For the tiers whose autoscaling is enabled.
autoscaler:
  # keda, or hpa with an adapter that serves external metrics.
  kind: keda
  # For KEDA: the Prometheus that scrapes this release, and a TriggerAuthentication if it needs one.
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090
  authenticationRef: ""
  authModes: bearer  # What that TriggerAuthentication holds
  # How long demand must stay low before a replica goes.
  scaleDownSeconds: 300

auth:
  # Empty generates one key, which upgrades keep.
  apiKeys: []
  # In place of the generated Secret. Its keys are api-key, admin-key, cluster-token and, for the
  # bundled Redis, redis-password, which must be safe in a URL.
  existingSecret: ""
  # A Secret with tls.crt, tls.key and ca.crt, for mutual TLS between tiers. The certificate must
  # carry the DNS name `twinserve`.
  clusterTlsSecret: ""

# Bundled, unless one of the first two is set. It holds only leases, so it needs no disk.
redis:
  url: ""
  urlSecret: ""  # A Secret whose key `url` is the URL, for one with a password
  image: redis:7.4-alpine
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 256Mi}

# /cache holds models and compiled kernels. By default, each pod has an empty one of its own.
cache:
  existingClaim: ""
  # Creates one claim that all pods share.
  persistent: false
  size: 200Gi
  storageClassName: ""
  accessMode: ReadWriteMany

# A worker's /dev/shm. What is used of it counts towards the memory limit.
sharedMemory: 16Gi

# For the gateway and the workers.
extraVolumes: []
extraVolumeMounts: []

# For every pod, the bundled Redis included.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
serviceAccountAnnotations: {}

# On an IPv6 cluster, use $(POD_IP). `kubectl port-forward` then cannot reach the gateway.
listenAddress: 0.0.0.0

service:
  type: ClusterIP
  annotations: {}
  httpPort: 8000
  grpcPort: 50051

# REST only. The controller must neither buffer replies nor cut long ones short.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

# Gateway API routes. An HTTPRoute is made if there are parentRefs, and a GRPCRoute if there are
# also grpcHostnames.
route:
  parentRefs: []
  hostnames: []
  grpcHostnames: []

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the gateway. Empty means anyone.
  clients: []
  # Those that may read the metrics ports, which take no key.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # The labels by which your Prometheus selects them.
  labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # An alert fires when the 95th percentile stays above one of these.
  firstTokenSeconds: 5
  interTokenSeconds: 0.25
  # An OpenTelemetry collector, to turn tracing on.
  otlpEndpoint: ""
