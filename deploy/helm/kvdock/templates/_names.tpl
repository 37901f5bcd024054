{{- /* A pod's name and its controller's hash must still fit in a label. */ -}}
{{- define "kvdock.name" -}}
{{ contains "kvdock" .Release.Name | ternary .Release.Name (print .Release.Name "-kvdock") | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "kvdock.selector" -}}
app.kubernetes.io/name: kvdock
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvdock.vllmSelector" -}}
app.kubernetes.io/name: kvdock-vllm
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvdock.metadata" -}}
name: {{ include "kvdock.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "kvdock.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "kvdock.service" -}}
{{ include "kvdock.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- /* A name that the nodes' certificate must have. */ -}}
{{- define "kvdock.serverName" -}}
{{ if ne .Values.form "host" }}{{ include "kvdock.name" . }}-0.{{ end }}{{ include "kvdock.service" . }}
{{- end }}

{{- /* KVDOCK_SERVER for an engine. Any node gives it the whole table, so three are enough. */ -}}
{{- define "kvdock.servers" -}}
{{- if eq .Values.form "host" -}}
{{ include "kvdock.service" . }}:7460
{{- else -}}
{{- range $n := min 3 .Values.replicas | int | until -}}
{{ if $n }},{{ end }}{{ include "kvdock.name" $ }}-{{ $n }}.{{ include "kvdock.service" $ }}:7460
{{- end -}}
{{- end -}}
{{- end }}

{{- /* This release's folder in a directory of the host. */ -}}
{{- define "kvdock.folder" -}}
{{ .Release.Namespace }}/{{ include "kvdock.name" . }}
{{- end }}

{{- define "kvdock.mebibytes" -}}
{{ mul (regexFind "^[0-9]+" .) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (regexFind ".i$" .)) }}
{{- end }}
