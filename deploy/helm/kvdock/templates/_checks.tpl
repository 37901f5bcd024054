{{- /* Refuses values that would render, and then fail or be ignored. */ -}}
{{- define "kvdock.checks" -}}
{{- $v := .Values -}}
{{- if contains ":" (base $v.image.repository) -}}
  {{- fail "image.repository has a tag; give that in image.tag" -}}
{{- end -}}
{{- range list "memory" "shards" -}}
  {{- if hasKey $v.config . }}{{ fail (printf "the pod's resources follow from the value %s, so set that and not config.%s" . .) }}{{ end -}}
{{- end -}}
{{- if and $v.host.flashPaths (ne $v.form "host") -}}
  {{- fail "only the form host has host.flashPaths; set flash.volumes" -}}
{{- end -}}
{{- with $v.cold -}}
  {{- if and .webIdentityAudience (not (or .config.role_arn .config.sts_endpoint)) -}}
    {{- fail "a web identity needs role_arn or sts_endpoint in cold.config" -}}
  {{- end -}}
{{- end -}}

{{- $pods := list -}}
{{- range int $v.replicas | until }}{{ $pods = append $pods (printf "%s-%d" (include "kvdock.name" $) .) }}{{ end -}}
{{- range $v.routes.drained -}}
  {{- if not (has . $pods) }}{{ fail (printf "routes.drained names %s, which is not among the pods %v" . $pods) }}{{ end -}}
{{- end -}}

{{- $tenants := list "default" -}}
{{- range $v.tenants }}{{ $tenants = append $tenants .name }}{{ end -}}
{{- if and $v.vllm.enabled (ne $v.form "fleet") (not (has $v.vllm.tenant $tenants)) -}}
  {{- fail (printf "set vllm.tenant to one of %v" $tenants) -}}
{{- end -}}
{{- end }}
