{{- if include "twinserve.bundlesRedis" . }}
{{- $this := list . "redis" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "twinserve.metadata" $this | nindent 2 }}
spec:
  replicas: 1
  {{- /* Two at once would each hold half of the leases. */}}
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "twinserve.selector" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- include "twinserve.selector" $this | nindent 8 }}
    spec:
      {{- include "twinserve.podBasics" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ .Values.redis.image | quote }}
          command: [redis-server]
          args: [--bind, {{ .Values.listenAddress | quote }}, --requirepass, $(REDIS_PASSWORD), --save, ""]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- include "twinserve.secretEnv" (list "REDIS_PASSWORD" (include "twinserve.secretName" .) "redis-password") | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          {{- $probe := "tcpSocket: {port: redis}" }}
          {{- include "twinserve.probes" (dict "startupSeconds" 60 "ready" $probe "alive" $probe) | nindent 10 }}
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "twinserve.metadata" $this | nindent 2 }}
spec:
  selector: {{- include "twinserve.selector" $this | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
