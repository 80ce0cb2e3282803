{{- $this := list . "metrics" }}
{{- /* Pods with no port named metrics, such as Redis, are left out of its endpoints. */}}
apiVersion: v1
kind: Service
metadata: {{- include "twinserve.metadata" $this | nindent 2 }}
spec:
  clusterIP: None
  {{- /* A draining gateway's requests are still demand. */}}
  publishNotReadyAddresses: true
  selector: {{- include "twinserve.releaseSelector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9400, targetPort: metrics}

{{- define "twinserve.monitoringMetadata" -}}
{{- $metadata := include "twinserve.metadata" (list . "metrics") | fromYaml -}}
{{ toYaml (merge $metadata (dict "labels" .Values.monitoring.labels)) }}
{{- end }}

{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "twinserve.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "twinserve.selector" $this | nindent 6 }}
  endpoints:
    - {port: metrics, path: /metrics, interval: 10s}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "twinserve.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml"
    | replace "SERIES" (include "twinserve.series" .)
    | replace "FIRST_TOKEN_SECONDS" (toJson .Values.monitoring.firstTokenSeconds)
    | replace "INTER_TOKEN_SECONDS" (toJson .Values.monitoring.interTokenSeconds)
    | fromYaml | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "twinserve.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  twinserve.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
