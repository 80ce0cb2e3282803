{{- /* Gateways measure all three, so a tier that has no pods still has a signal. */}}
{{- $signals := dict
  "gateway" "twinserve:gateway_open_streams"
  "prefill" "twinserve:gateway_queued_prompt_tokens"
  "decode" "twinserve:gateway_decode_demand" }}
{{- $series := include "twinserve.series" . }}

{{- /* One replica a minute, as each takes its prefix cache with it and is slow to replace. */}}
{{- define "twinserve.scalingBehavior" -}}
scaleDown:
  stabilizationWindowSeconds: {{ .Values.autoscaler.scaleDownSeconds }}
  policies: [{type: Pods, value: 1, periodSeconds: 60}]
{{- end }}

{{- range $role, $signal := $signals }}
{{- $this := list $ $role }}
{{- with (get $.Values $role).autoscaling }}
{{- if .enabled }}
{{- $isKeda := eq $.Values.autoscaler.kind "keda" }}
---
apiVersion: {{ ternary "keda.sh/v1alpha1" "autoscaling/v2" $isKeda }}
kind: {{ ternary "ScaledObject" "HorizontalPodAutoscaler" $isKeda }}
metadata: {{- include "twinserve.metadata" $this | nindent 2 }}
spec:
  scaleTargetRef:
    {{- include "twinserve.workloadKind" $this | nindent 4 }}
    name: {{ include "twinserve.name" $ }}-{{ $role }}
  {{- if $isKeda }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  {{- if not .minReplicas }}
  pollingInterval: 5
  {{- /* A waking worker must be able to finish loading, even if its client has left. */}}
  cooldownPeriod: {{ max $.Values.autoscaler.scaleDownSeconds $.Values.startupSeconds }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- include "twinserve.scalingBehavior" $ | nindent 8 }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ $.Values.autoscaler.prometheusUrl | quote }}
        {{- /* Short requests slip between two scrapes of a gauge. The counter keeps a tier awake. */}}
        query: >-
          sum(avg_over_time({{ $signal }}{ {{- $series }}}[1m]))
          + 0.01 * ((sum(rate(vllm:prompt_tokens_total{ {{- $series }}}[2m])) > bool 0) or vector(0))
        threshold: {{ toJson .target | quote }}
        {{- /* Missing metrics must not read as no demand. */}}
        ignoreNullValues: "false"
        {{- if $.Values.autoscaler.authenticationRef }}
        authModes: {{ $.Values.autoscaler.authModes | quote }}
      authenticationRef: {name: {{ $.Values.autoscaler.authenticationRef | quote }}}
        {{- end }}
  {{- else }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  behavior: {{- include "twinserve.scalingBehavior" $ | nindent 4 }}
  metrics:
    - type: External
      external:
        metric:
          name: {{ $signal }}
          selector:
            matchLabels: {job: {{ include "twinserve.name" $ }}-metrics}
        target: {type: AverageValue, averageValue: {{ toJson .target | quote }}}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
