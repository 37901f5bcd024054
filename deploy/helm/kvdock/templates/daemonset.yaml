{{- if eq .Values.form "host" }}
{{- if not (or .Values.nodeSelector .Values.affinity) }}
{{- fail "pick the GPU hosts with nodeSelector or affinity, or every host would give up a node's memory and cores" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "kvdock.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvdock.selector" . | nindent 6 }}
  template:
    {{- include "kvdock.pod" . | nindent 4 }}
{{- end }}
