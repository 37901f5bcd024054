{{- if .Values.vllm.enabled }}
{{- $v := .Values }}
{{- $isHost := eq $v.form "host" }}
{{- $selector := include "kvdock.vllmSelector" . | fromYaml }}
{{- $metadata := include "kvdock.metadata" . | fromYaml | merge (dict "name" (print (include "kvdock.name" .) "-vllm") "labels" (deepCopy $selector)) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{ toJson $metadata }}
spec:
  replicas: {{ $v.vllm.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ toJson $selector }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- include "kvdock.podSecurity" . | nindent 8 }}
      imagePullSecrets: {{ toJson $v.imagePullSecrets }}
      {{- $placement := $isHost | ternary (pick $v "nodeSelector" "tolerations" "affinity") (pick $v.vllm "nodeSelector" "tolerations") }}
      {{- toYaml $placement | nindent 6 }}
      containers:
        - name: vllm
          image: {{ required "set vllm.image to an image of vLLM that has the kvdock package" $v.vllm.image }}
          command: [vllm, serve]
          args:
            - {{ quote $v.vllm.model }}
            - --kv-transfer-config
            - '{"kv_connector": "KvdockConnector", "kv_connector_module_path": "kvdock.vllm", "kv_role": "kv_both"}'
            {{- range $v.vllm.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: KVDOCK_SERVER, value: {{ include "kvdock.servers" . | quote }}}
            - {name: KVDOCK_TOKEN_FILE, value: /etc/kvdock/token/token}
            {{- include "kvdock.tlsVariables" . | nindent 12 }}
            # The image has no such user, and PyTorch asks for its name.
            - {name: USER, value: vllm}
            - {name: HOME, value: /home/vllm}
            {{- range $v.vllm.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources: {{ toJson $v.vllm.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
            - {name: token, mountPath: /etc/kvdock/token, readOnly: true}
            {{- if $v.tls.secret }}
            - {name: tls, mountPath: /etc/kvdock/tls, readOnly: true}
            {{- end }}
            {{- if $isHost }}
            # An engine must see the socket at the same path as the node does.
            - {name: socket, mountPath: /run/kvdock, readOnly: true}
            {{- end }}
      volumes:
        - {name: home, emptyDir: {}}
        # For vLLM's own workers. kvdock's shared memory does not come from here.
        - {name: shm, emptyDir: {medium: Memory}}
        # An engine gets neither the operator's token nor the nodes' key.
        - name: token
          secret:
            secretName: {{ quote $v.tokenSecret }}
            defaultMode: 0440
            items: [{key: {{ quote $v.vllm.tenant }}, path: token}]
        {{- if $v.tls.secret }}
        - name: tls
          secret:
            secretName: {{ quote $v.tls.secret }}
            defaultMode: 0440
            items:
              {{- range $v.tls.mutual | ternary (list "ca.pem" "client.pem" "client.key") (list "ca.pem") }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        {{- end }}
        {{- if $isHost }}
        - name: socket
          hostPath: {path: {{ print $v.host.socketPath "/" (include "kvdock.folder" .) | clean | quote }}, type: DirectoryOrCreate}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{ toJson $metadata }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- end }}
