{{/* The gateway's part of a container. */}}
{{- define "twinserve.gateway" -}}
{{- $ := first . -}}
{{- $options := dict "port" 8000 "grpc-port" 50051 -}}
{{- range list $.Values.prefill.autoscaling $.Values.decode.autoscaling -}}
{{- if and .enabled (not .minReplicas) -}}
{{- /* The request that wakes a tier must outlast its start. */ -}}
{{- $_ := set $options "worker-wait-timeout" $.Values.startupSeconds -}}
{{- end -}}
{{- end -}}
{{- range $flag, $value := $.Values.gateway.options }}{{ $_ := set $options $flag $value }}{{ end -}}
command: [twinserve]
args: {{- include "twinserve.args" (list $ "gateway" $options) | nindent 2 }}
ports:
  - {name: http, containerPort: 8000}
  - {name: grpc, containerPort: 50051}
  - {name: metrics, containerPort: 9400}
resources: {{- toYaml $.Values.gateway.resources | nindent 2 }}
{{- /* Not /health: a gateway with no workers must still get requests, which are what wakes them. */}}
{{- include "twinserve.probes" (dict
  "startupSeconds" 300
  "ready" "httpGet: {path: /health/live, port: http}"
  "alive" "httpGet: {path: /health/live, port: http}") | nindent 0 }}
{{- /* After SIGTERM it refuses new requests, so the Service must have dropped it first. */}}
lifecycle: {preStop: {sleep: {seconds: 10}}}
{{- end -}}
