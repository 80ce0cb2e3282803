apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "twinserve.metadata" (list . "pods") | nindent 2 }}
  {{- with .Values.serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- if not .Values.auth.existingSecret }}
{{- $live := lookup "v1" "Secret" .Release.Namespace (include "twinserve.secretName" .) }}
{{- $data := dig "data" dict $live }}
{{- /* Only a generated key is kept. Keys that were given, and are no longer, are revoked. */}}
{{- if eq (dig "metadata" "annotations" "twinserve/api-keys" "" $live) "given" }}
{{- $_ := unset $data "api-key" }}
{{- end }}
{{- with .Values.auth.apiKeys }}{{ $_ := set $data "api-key" (join " " . | b64enc) }}{{ end }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "twinserve.metadata" (list . "auth") | nindent 2 }}
  annotations:
    twinserve/api-keys: {{ if .Values.auth.apiKeys }}given{{ else }}generated{{ end }}
data:
  {{- range list "api-key" "admin-key" "cluster-token" "redis-password" }}
  {{ . }}: {{ get $data . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
