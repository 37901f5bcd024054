apiVersion: v1
kind: Service
metadata:
  {{- include "kvdock.metadata" . | nindent 2 }}
spec:
  {{- if eq .Values.form "host" }}
  # The name leads each engine to the node on its own host.
  internalTrafficPolicy: Local
  {{- else }}
  clusterIP: None
  # The route table decides where hosts go, so a node's name must resolve as soon as it joins.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "kvdock.selector" . | nindent 4 }}
  ports:
    - {name: data, port: 7460, targetPort: data}
    - {name: admin, port: 7461, targetPort: admin}
