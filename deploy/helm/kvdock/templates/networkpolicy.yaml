{{- if .Values.networkPolicy.enabled }}
{{- $v := .Values }}
{{- $urls := eq $v.form "fleet" | ternary $v.etcd.endpoints list }}
{{- with $v.cold }}{{ if .url }}
{{- $urls = concat $urls (list (.config.endpoint | default "https://aws") .config.sts_endpoint .config.container_credentials_url) }}
{{- if .config.instance_metadata }}{{ $urls = append $urls (.config.metadata_endpoint | default "http://metadata") }}{{ end }}
{{- end }}{{ end }}
{{- $ports := list }}
{{- range $v.networkPolicy.egressPorts }}{{ $ports = append $ports (int .) }}{{ end }}
{{- range compact $urls }}
{{- $url := urlParse . }}
{{- $ports = append $ports (regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (eq $url.scheme "https" | ternary 443 80) | int) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvdock.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvdock.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {{ toJson $v.networkPolicy.clientNamespaces }}
        # The nodes, and the vLLM example.
        - podSelector:
            matchLabels:
              app.kubernetes.io/instance: {{ quote .Release.Name }}
      ports:
        - port: 7460
    # The admin listener asks for no credentials, and its metrics name the tenants.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote $v.networkPolicy.monitoringNamespace }}
      ports:
        - port: 7461
  egress:
    # For the blocks that nodes move, and for `kvdock`, run in a pod.
    - to:
        - podSelector:
            matchLabels:
              {{- include "kvdock.selector" . | nindent 14 }}
      ports:
        - port: 7460
    # The rest go by port, since where they are differs between clusters.
    - ports:
        - {port: 53, protocol: UDP}
        {{- range prepend $ports 53 | uniq }}
        - {port: {{ . }}, protocol: TCP}
        {{- end }}
{{- end }}
