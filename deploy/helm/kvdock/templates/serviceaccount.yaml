# It has no rights. A bucket's role can name it.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kvdock.metadata" . | nindent 2 }}
  {{- with .Values.serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
automountServiceAccountToken: false
