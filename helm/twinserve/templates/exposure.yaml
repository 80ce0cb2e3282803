{{- $this := list . "gateway" }}
{{- $service := printf "%s-gateway" (include "twinserve.name" .) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "twinserve.metadata" $this | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "twinserve.selector" $this | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: http, appProtocol: http}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}

{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "twinserve.metadata" $this | nindent 2 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ .host | quote }}], secretName: {{ .tlsSecret | quote }}}
  {{- end }}
  rules:
    - host: {{ required "ingress.enabled needs ingress.host" .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ $service }}, port: {name: http}}}
{{- end }}
{{- end }}

{{- with .Values.route }}
{{- if .parentRefs }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "twinserve.metadata" $this | nindent 2 }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  hostnames: {{ toJson .hostnames }}
  rules:
    - backendRefs: [{name: {{ $service }}, port: {{ $.Values.service.httpPort }}}]
      {{- /* No limit: a proxy's default would cut long streams short. */}}
      timeouts: {request: 0s}
{{- end }}
{{- if .grpcHostnames }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata: {{- include "twinserve.metadata" $this | nindent 2 }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  hostnames: {{ toJson .grpcHostnames }}
  rules:
    - backendRefs: [{name: {{ $service }}, port: {{ $.Values.service.grpcPort }}}]
{{- end }}
{{- end }}
