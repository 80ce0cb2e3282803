{{- range $role := list "gateway" "prefill" "decode" }}
{{- $tier := get $.Values $role }}
{{- $this := list $ $role }}
---
{{ include "twinserve.workloadKind" $this }}
metadata: {{- include "twinserve.metadata" $this | nindent 2 }}
spec:
  {{- /* An upgrade would otherwise undo the autoscaler's work. */}}
  {{- if not $tier.autoscaling.enabled }}
  replicas: {{ $tier.replicas }}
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
