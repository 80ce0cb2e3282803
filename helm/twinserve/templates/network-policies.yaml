{{- /* Takes (list $ ROLE...). */}}
{{- define "twinserve.peers" -}}
- podSelector:
    matchLabels: {{- include "twinserve.releaseSelector" (first .) | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: {{ toJson (rest .) }}}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $roles := list "gateway" "prefill" "decode" }}
{{- if include "twinserve.bundlesRedis" . }}{{ $roles = append $roles "redis" }}{{ end }}
{{- range $role := $roles }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "twinserve.metadata" (list $ $role) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "twinserve.selector" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $role "redis" }}
    - ports: [{port: redis}]
      from: {{- include "twinserve.peers" (list $ "gateway" "prefill" "decode") | nindent 8 }}
    {{- else }}
    {{- if eq $role "gateway" }}
    - ports: [{port: http}, {port: grpc}]
      {{- with $.Values.networkPolicy.clients }}
      from:
        {{- include "twinserve.peers" (list $ "test") | nindent 8 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- else }}
    - ports: [{port: worker}]
      from: {{- include "twinserve.peers" (list $ "gateway") | nindent 8 }}
    {{- /* Any port: torch.distributed and NIXL pick their own. */}}
    - from: {{- include "twinserve.peers" (list $ "prefill" "decode") | nindent 8 }}
    {{- end }}
    {{- with $.Values.networkPolicy.scrapers }}
    - ports: [{port: metrics}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
