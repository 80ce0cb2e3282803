{{/* What every pod has, Redis and the test included. */}}
{{- define "twinserve.podBasics" -}}
serviceAccountName: {{ include "twinserve.name" . }}-pods
automountServiceAccountToken: false
{{- /* A Service named twinserve would otherwise set TWINSERVE_PORT to a URL. */}}
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* Takes (list $ ROLE PART). PART is "leader", or "follower" for a worker's other nodes. */}}
{{- define "twinserve.pod" -}}
{{- $ := first . -}}
{{- $role := index . 1 -}}
{{- $this := list $ $role -}}
{{- $tier := get $.Values $role -}}
{{- $isGateway := eq $role "gateway" -}}
metadata:
  labels: {{- include "twinserve.selector" $this | nindent 4 }}
  {{- $annotations := deepCopy $tier.podAnnotations }}
  {{- if and $isGateway $.Values.auth.apiKeys }}
  {{- $_ := set $annotations "checksum/api-keys" (toJson $.Values.auth.apiKeys | sha256sum) }}
  {{- end }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "twinserve.podBasics" $ | nindent 2 }}
  terminationGracePeriodSeconds: {{ add $tier.drainSeconds 20 }}
  {{- range $key, $value := pick $tier "nodeSelector" "affinity" "topologySpreadConstraints" "priorityClassName" }}
  {{- with $value }}
  {{ $key }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  {{- $tolerations := $tier.tolerations }}
  {{- if and (not $isGateway) (ne $.Values.accelerator "cpu") }}
  {{- $tolerations = append $tolerations (dict "key" (include "twinserve.gpu" $) "operator" "Exists" "effect" "NoSchedule") }}
  {{- end }}
  {{- with $tolerations }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: {{ $role }}
      image: {{ include "twinserve.image" $this | quote }}
      imagePullPolicy: {{ $.Values.image.pullPolicy }}
      {{- include (ternary "twinserve.gateway" "twinserve.worker" $isGateway) . | nindent 6 }}
      env: {{- include "twinserve.env" $this | nindent 8 }}
      securityContext: {{- toYaml $.Values.securityContext | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: tmp, mountPath: /tmp}
        {{- if not $isGateway }}
        - {name: shm, mountPath: /dev/shm}
        {{- end }}
        {{- if $.Values.auth.clusterTlsSecret }}
        - {name: cluster-tls, mountPath: /etc/twinserve, readOnly: true}
        {{- end }}
        {{- with $.Values.extraVolumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: cache
      {{- if or $.Values.cache.existingClaim $.Values.cache.persistent }}
      persistentVolumeClaim:
        claimName: {{ $.Values.cache.existingClaim | default (printf "%s-cache" (include "twinserve.name" $)) | quote }}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - {name: tmp, emptyDir: {}}
    {{- if not $isGateway }}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $.Values.sharedMemory | quote }}}}
    {{- end }}
    {{- with $.Values.auth.clusterTlsSecret }}
    - {name: cluster-tls, secret: {secretName: {{ . | quote }}}}
    {{- end }}
    {{- with $.Values.extraVolumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end -}}

{{- define "twinserve.env" -}}
{{- $ := first . -}}
{{- $role := last . -}}
{{- $secret := include "twinserve.secretName" $ -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- /* The hub client, Triton, mori and the CPU kernels all keep their caches under HOME. */}}
- {name: HOME, value: /cache}
{{ include "twinserve.secretEnv" (list "TWINSERVE_CLUSTER_TOKEN" $secret "cluster-token") }}
{{- if eq $role "gateway" }}
{{ include "twinserve.secretEnv" (list "TWINSERVE_API_KEY" $secret "api-key") }}
{{ include "twinserve.secretEnv" (list "TWINSERVE_ADMIN_KEY" $secret "admin-key") }}
{{- end }}
{{- if include "twinserve.bundlesRedis" $ }}
{{ include "twinserve.secretEnv" (list "REDIS_PASSWORD" $secret "redis-password") }}
- {name: TWINSERVE_REDIS, value: "redis://:$(REDIS_PASSWORD)@{{ include "twinserve.name" $ }}-redis:6379"}
{{- else if $.Values.redis.url }}
- {name: TWINSERVE_REDIS, value: {{ $.Values.redis.url | quote }}}
{{- else }}
{{ include "twinserve.secretEnv" (list "TWINSERVE_REDIS" $.Values.redis.urlSecret "url") }}
{{- end }}
{{- with $.Values.hubTokenSecret }}
{{ include "twinserve.secretEnv" (list "HF_TOKEN" . "token") }}
{{- end }}
{{- if $.Values.auth.clusterTlsSecret }}
- {name: TWINSERVE_CLUSTER_TLS_CERT, value: /etc/twinserve/tls.crt}
- {name: TWINSERVE_CLUSTER_TLS_KEY, value: /etc/twinserve/tls.key}
- {name: TWINSERVE_CLUSTER_TLS_CA, value: /etc/twinserve/ca.crt}
{{- end }}
{{- with $.Values.monitoring.otlpEndpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ . | quote }}}
{{- end }}
{{- range $name, $value := (get $.Values $role).env }}
- {name: {{ $name | quote }}, value: {{ include "twinserve.text" $value | quote }}}
{{- end }}
{{- end -}}

{{/* Takes (list VARIABLE SECRET KEY). */}}
{{- define "twinserve.secretEnv" -}}
- name: {{ first . }}
  valueFrom: {secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ last . }}}}
{{- end -}}

{{/* Takes (list $ ROLE OPTIONS). */}}
{{- define "twinserve.args" -}}
{{- $ := first . -}}
{{- $role := index . 1 -}}
- {{ $role }}
- {{ $.Values.model | quote }}
- {{ printf "--host=%s" $.Values.listenAddress | quote }}
- --metrics-port=9400
- --log-format={{ $.Values.logFormat }}
- --drain-timeout={{ int (get $.Values $role).drainSeconds }}
{{- with $.Values.revision }}
- {{ printf "--revision=%s" . | quote }}
{{- end }}
{{- with $.Values.servedModelName }}
- {{ printf "--served-model-name=%s" . | quote }}
{{- end }}
{{- range $flag, $value := last . }}
{{- if not (kindIs "bool" $value) }}
- {{ printf "--%s=%s" $flag (include "twinserve.text" $value) | quote }}
{{- else if $value }}
- --{{ $flag }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Helm reads numbers as floats, and would print 1048576 as 1.048576e+06. */}}
{{- define "twinserve.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}
{{- end -}}

{{- define "twinserve.probes" -}}
startupProbe:
  {{ .ready }}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div .startupSeconds 2 }}
readinessProbe:
  {{ .ready }}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  {{ .alive }}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end -}}
