{{- range $role := list "gateway" "prefill" "decode" }}
{{- $tier := get $.Values $role }}
{{- $this := list $ $role }}
---
{{ include "twinserve.workloadKind" $this }}
metadata: {{- include "twinserve.metadata" $this | nindent 2 }}
spec:
  {{- if not $tier.autoscaling.enabled }}
  replicas: {{ $tier.replicas }}
  {{- else }}
  {{- /* An upgrade keeps the live count. Dropping the field would reset it to 1. */}}
  {{- $kind := include "twinserve.workloadKind" $this | fromYaml }}
  {{- $name := (include "twinserve.metadata" $this | fromYaml).name }}
  {{- with lookup $kind.apiVersion $kind.kind $.Release.Namespace $name }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  {{- if include "twinserve.spansNodes" $this }}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{- toYaml $tier.rollingUpdate | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ $tier.parallelism.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "twinserve.pod" (list $ $role "leader") | nindent 6 }}
    workerTemplate: {{- include "twinserve.pod" (list $ $role "follower") | nindent 6 }}
  {{- else }}
  progressDeadlineSeconds: {{ add $.Values.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml $tier.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "twinserve.selector" $this | nindent 6 }}
  template: {{- include "twinserve.pod" (list $ $role "leader") | nindent 4 }}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "twinserve.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: {{ $tier.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "twinserve.selector" $this | nindent 6 }}
{{- end }}
