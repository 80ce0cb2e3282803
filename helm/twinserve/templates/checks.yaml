{{- /* What the schema cannot say, or cannot say helpfully. Renders nothing. */ -}}
{{- if not .Values.model }}
{{- fail "set `model` to a Hugging Face hub name or a folder, as in --set model=OWNER/NAME" }}
{{- end }}
{{- if and .Values.redis.url .Values.redis.urlSecret }}
{{- fail "set redis.url or redis.urlSecret, not both" }}
{{- end }}
{{- if contains "@" .Values.redis.url }}
{{- fail "redis.url would show its password in every pod's spec; use redis.urlSecret" }}
{{- end }}
{{- if and .Values.auth.apiKeys .Values.auth.existingSecret }}
{{- fail "set auth.apiKeys or auth.existingSecret, not both" }}
{{- end }}
{{- if and (or .Values.route.hostnames .Values.route.grpcHostnames) (not .Values.route.parentRefs) }}
{{- fail "route.hostnames and route.grpcHostnames need route.parentRefs" }}
{{- end }}

{{- $owned := dict
  "host" "listenAddress" "port" "service" "grpc-port" "service" "metrics-port" "monitoring"
  "redis" "redis" "api-key" "auth" "admin-key" "auth" "cluster-token" "auth"
  "tls-cert" "ingress or route" "tls-key" "ingress or route"
  "revision" "revision" "served-model-name" "servedModelName" "drain-timeout" "drainSeconds"
  "log-format" "logFormat"
  "tp-size" "parallelism" "dp-size" "parallelism" "ep-size" "parallelism" }}
{{- range keys .Values.workerOptions .Values.gateway.options .Values.prefill.options .Values.decode.options }}
{{- if hasKey $owned . }}
{{- fail (printf "the chart sets --%s itself, so it cannot be an option; see `%s`" . (get $owned .)) }}
{{- end }}
{{- end }}

{{- range $role := list "gateway" "prefill" "decode" }}
{{- $tier := get $.Values $role }}
{{- range $key, $size := $tier.parallelism }}
{{- if mod $tier.parallelism.tpSize $size }}
{{- fail (printf "%s.parallelism.%s (%v) must divide tpSize (%v)" $role $key $size $tier.parallelism.tpSize) }}
{{- end }}
{{- end }}
{{- if $tier.autoscaling.enabled }}
{{- if gt (int $tier.autoscaling.minReplicas) (int $tier.autoscaling.maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas" $role) }}
{{- end }}
{{- if and (not $tier.autoscaling.minReplicas) (eq $.Values.autoscaler.kind "hpa") }}
{{- fail (printf "%s.autoscaling.minReplicas 0 needs autoscaler.kind keda" $role) }}
{{- end }}
{{- end }}
{{- end }}
