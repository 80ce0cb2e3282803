{{- if and .Values.cache.persistent (not .Values.cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "twinserve.metadata" (list . "cache") | nindent 2 }}
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClassName }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.cache.size | quote }}}
{{- end }}
