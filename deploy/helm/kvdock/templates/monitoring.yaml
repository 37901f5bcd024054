{{- $v := .Values }}
{{- $metadata := include "kvdock.metadata" . | fromYaml | merge (dict "labels" (deepCopy $v.monitoring.labels)) }}
{{- if $v.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels:
      {{- include "kvdock.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      {{- if $v.tls.secret }}
      scheme: https
      tlsConfig:
        ca:
          secret: {name: {{ quote $v.tls.secret }}, key: ca.pem}
        # Prometheus connects to a pod's address, which the certificate does not have.
        serverName: {{ include "kvdock.serverName" . }}
      {{- end }}
      relabelings:
        # The node's name, which outlasts the pod's address.
        - sourceLabels: [{{ eq $v.form "host" | ternary "__meta_kubernetes_pod_node_name" "__meta_kubernetes_pod_name" }}]
          targetLabel: instance
{{- if $v.vllm.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ merge (dict "name" (print $metadata.name "-vllm")) $metadata | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "kvdock.vllmSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
{{- end }}
{{- end }}
{{- if $v.monitoring.alerts }}
{{- if not $v.monitoring.podMonitor }}{{ fail "monitoring.alerts needs monitoring.podMonitor" }}{{ end }}
{{- /* The operator names a monitor's job so. Each release's rules must see only its own nodes. */}}
{{- $job := print .Release.Namespace "/" $metadata.name }}
{{- $rules := .Files.Get "alerts.yml" | replace "job: kvdock" (print "job: " $job) | replace "job=\"kvdock\"" (printf "job=%q" $job) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec:
  {{- $rules | nindent 2 }}
{{- end }}
