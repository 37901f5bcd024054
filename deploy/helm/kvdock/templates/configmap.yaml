{{- include "kvdock.checks" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvdock.metadata" . | nindent 2 }}
data:
  kvdockd.toml: |
    {{- include "kvdock.config" . | nindent 4 }}
  {{- if eq .Values.form "small" }}
  {{- $routes := include "kvdock.routes" . }}
  {{- /* A node would refuse such a table at its next start. */}}
  {{- $old := lookup "v1" "ConfigMap" .Release.Namespace (include "kvdock.name" .) | dig "data" "routes.toml" "" | trim }}
  {{- $epoch := regexFind "epoch = [0-9]+" $old | trimPrefix "epoch = " | int }}
  {{- if and (ne $old $routes) (le (int .Values.routes.epoch) $epoch) }}
  {{- fail (printf "the route table changes, so set routes.epoch to %d" (add1 $epoch)) }}
  {{- end }}
  routes.toml: |
    {{- $routes | nindent 4 }}
  {{- end }}
