{{/*
Templates about one component take (list $ NAME), and the rest take $.
*/}}

{{/* Short enough for the pod names and labels that LeaderWorkerSet derives from it. */}}
{{- define "twinserve.name" -}}
{{- $name := ternary .Release.Name (printf "%s-twinserve" .Release.Name) (contains "twinserve" .Release.Name) -}}
{{- if gt (len $name) 36 -}}
{{- $name = printf "%s-%s" (trunc 29 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "twinserve.releaseSelector" -}}
app.kubernetes.io/name: twinserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "twinserve.selector" -}}
{{ include "twinserve.releaseSelector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "twinserve.metadata" -}}
{{- $ := first . -}}
name: {{ include "twinserve.name" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "twinserve.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end -}}

{{- define "twinserve.secretName" -}}
{{ .Values.auth.existingSecret | default (printf "%s-auth" (include "twinserve.name" .)) }}
{{- end -}}

{{- define "twinserve.modelName" -}}
{{ .Values.servedModelName | default .Values.model }}
{{- end -}}

{{- define "twinserve.image" -}}
{{- $ := first . -}}
{{- $target := get (dict "cpu" "cpu" "nvidia" "cuda" "amd" "rocm") $.Values.accelerator -}}
{{- if eq (last .) "gateway" }}{{ $target = "gateway" }}{{ end -}}
{{ $.Values.image.repository }}:{{ $.Values.image.version | default $.Chart.AppVersion }}-{{ $target }}
{{- end -}}

{{/* These are empty when false. */}}

{{- define "twinserve.bundlesRedis" -}}
{{ if not (or .Values.redis.url .Values.redis.urlSecret) }}true{{ end }}
{{- end -}}

{{- define "twinserve.spansNodes" -}}
{{ if gt (int (dig "parallelism" "nodes" 1 (get (first .).Values (last .)))) 1 }}true{{ end }}
{{- end -}}

{{- define "twinserve.workloadKind" -}}
{{- if include "twinserve.spansNodes" . -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
{{- else -}}
apiVersion: apps/v1
kind: Deployment
{{- end -}}
{{- end -}}

{{/* The PromQL labels of this release's series. */}}
{{- define "twinserve.series" -}}
namespace="{{ .Release.Namespace }}",job="{{ include "twinserve.name" . }}-metrics"
{{- end -}}
