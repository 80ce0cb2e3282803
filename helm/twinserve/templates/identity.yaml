apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "twinserve.metadata" (list . "pods") | nindent 2 }}
  {{- with .Values.serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- if not .Values.auth.existingSecret }}
{{- $data := dig "data" dict (lookup "v1" "Secret" .Release.Namespace (include "twinserve.secretName" .)) }}
{{- with .Values.auth.apiKeys }}{{ $_ := set $data "api-key" (join " " . | b64enc) }}{{ end }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "twinserve.metadata" (list . "auth") | nindent 2 }}
data:
  {{- range list "api-key" "admin-key" "cluster-token" "redis-password" }}
  {{ . }}: {{ get $data . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
