{{/* A worker's part of a container. Takes what twinserve.pod does. */}}
{{- define "twinserve.worker" -}}
{{- $ := first . -}}
{{- $role := index . 1 -}}
{{- $tier := get $.Values $role -}}
{{- $layout := $tier.parallelism -}}
{{- $localRanks := div $layout.tpSize $layout.nodes -}}
{{- $options := dict
  "port" 50052 "advertise-address" "$(POD_IP)"
  "device" (ternary "cpu" "cuda" (eq $.Values.accelerator "cpu"))
  "tp-size" $layout.tpSize "dp-size" $layout.dpSize "ep-size" $layout.epSize -}}
{{- range list $.Values.workerOptions $tier.options -}}
{{- range $flag, $value := . }}{{ $_ := set $options $flag $value }}{{ end -}}
{{- end -}}
command:
  {{- if include "twinserve.spansNodes" (list $ $role) }}
  - torchrun
  - --nnodes={{ $layout.nodes }}
  - --nproc-per-node={{ $localRanks }}
  - --node-rank=$(LWS_WORKER_INDEX)
  - --master-addr=$(LWS_LEADER_ADDRESS)
  - --master-port=29500
  - --shutdown-timeout={{ add $tier.drainSeconds 10 }}
  - --no-python
  {{- end }}
  - twinserve
args: {{- include "twinserve.args" (list $ $role $options) | nindent 2 }}
resources: {{- include "twinserve.workerResources" (list $ $tier.resources $localRanks) | nindent 2 }}
{{- /* Only the first rank listens. A follower that fails exits, which restarts its group. */}}
{{- if eq (last .) "leader" }}
ports:
  - {name: worker, containerPort: 50052}
  - {name: metrics, containerPort: 9400}
{{- $probes := dict "ready" "grpc: {port: 50052}" "alive" "grpc: {port: 50052, service: liveness}" }}
{{- if $.Values.auth.clusterTlsSecret }}
{{- /* The kubelet's gRPC probe has no client certificate. It does not expand $(POD_IP) either. */}}
{{- $probe := "exec: {command: [python, -m, twinserve_cli.probe, '50052', '%s']}" }}
{{- $probes = dict "ready" (printf $probe "") "alive" (printf $probe "liveness") }}
{{- end }}
{{ include "twinserve.probes" (set $probes "startupSeconds" $.Values.startupSeconds) }}
{{- end }}
{{- end -}}

{{/* Takes (list $ RESOURCES RANKS). */}}
{{- define "twinserve.workerResources" -}}
{{- $ := first . -}}
{{- $resources := deepCopy (index . 1) -}}
{{- $ranks := last . -}}
{{- if eq $.Values.accelerator "cpu" -}}
{{- /* A CPU worker sizes its threads and its cache by these limits. */ -}}
{{- $limits := dict "cpu" (mul 2 $ranks) "memory" (printf "%dGi" (mul 8 $ranks)) -}}
{{- $resources = $resources | default (dict "limits" $limits) -}}
{{- else -}}
{{- $requests := dict "cpu" (mul 4 $ranks) "memory" (printf "%dGi" (mul 16 $ranks)) -}}
{{- $resources = $resources | default (dict "requests" $requests) -}}
{{- $limits := $resources.limits | default dict -}}
{{- $gpu := include "twinserve.gpu" $ -}}
{{- if not (hasKey $limits $gpu) }}{{ $_ := set $limits $gpu $ranks }}{{ end -}}
{{- $_ := set $resources "limits" $limits -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end -}}

{{- define "twinserve.gpu" -}}
{{ .Values.accelerator }}.com/gpu
{{- end -}}
