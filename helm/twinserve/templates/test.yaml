apiVersion: v1
kind: Pod
metadata:
  {{- include "twinserve.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "twinserve.podBasics" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      image: {{ include "twinserve.image" (list . "gateway") | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [python, -c]
      args:
        - | {{- .Files.Get "files/complete.py" | nindent 10 }}
        - http://{{ include "twinserve.name" . }}-gateway:{{ .Values.service.httpPort }}
        - {{ include "twinserve.modelName" . | quote }}
      env: {{- include "twinserve.secretEnv" (list "TWINSERVE_API_KEY" (include "twinserve.secretName" .) "api-key") | nindent 8 }}
      resources:
        limits: {cpu: 100m, memory: 64Mi}
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
