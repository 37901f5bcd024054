{{- if ne .Values.form "host" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "kvdock.metadata" . | nindent 2 }}
spec:
  serviceName: {{ include "kvdock.name" . }}
  replicas: {{ .Values.replicas }}
  # Otherwise one node that is not ready keeps the later ones from starting.
  podManagementPolicy: Parallel
  minReadySeconds: 30
  selector:
    matchLabels:
      {{- include "kvdock.selector" . | nindent 6 }}
  template:
    {{- include "kvdock.pod" . | nindent 4 }}
  volumeClaimTemplates:
    {{- $claims := dict "data" .Values.data }}
    {{- range int .Values.flash.volumes | until }}{{ $_ := set $claims (print "flash-" .) $.Values.flash }}{{ end }}
    {{- range $name, $claim := $claims }}
    - metadata:
        name: {{ $name }}
      spec:
        accessModes: [ReadWriteOnce]
        volumeMode: {{ $claim.volumeMode | default "Filesystem" }}
        {{- with $claim.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $claim.size }}}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvdock.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvdock.selector" . | nindent 6 }}
{{- end }}
