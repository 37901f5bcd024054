{{- define "kvdock.podSecurity" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
fsGroup: 10001
# Otherwise each start would open the token files to the group.
fsGroupChangePolicy: OnRootMismatch
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "kvdock.container" -}}
image: {{ required "set image.repository to where you pushed kvdock's image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "kvdock.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- define "kvdock.tlsVariables" -}}
{{- if .Values.tls.secret -}}
- {name: KVDOCK_TLS_CA, value: /etc/kvdock/tls/ca.pem}
{{- if .Values.tls.mutual }}
- {name: KVDOCK_TLS_CERT, value: /etc/kvdock/tls/client.pem}
- {name: KVDOCK_TLS_KEY, value: /etc/kvdock/tls/client.key}
{{- end }}
{{- end }}
{{- end }}

{{- /* A node's pod, in every form. */ -}}
{{- define "kvdock.pod" -}}
{{- $v := .Values -}}
{{- $isHost := eq $v.form "host" -}}
{{- $flash := include "kvdock.flashCount" . | int | until -}}
{{- $scheme := $v.tls.secret | empty | ternary "HTTP" "HTTPS" -}}
{{- $secrets := dict "tls" $v.tls.secret -}}
{{- if include "kvdock.hasEtcdSecret" . }}{{ $_ := set $secrets "etcd" (required "name a Secret in etcd.secret" $v.etcd.secret) }}{{ end -}}
{{- if $v.cold.url }}{{ $secrets = merge $secrets (dict "bucket" $v.cold.credentialsSecret "bucket-ca" $v.cold.caSecret) }}{{ end -}}
{{- $hasIdentity := and $v.cold.url $v.cold.webIdentityAudience -}}
{{- $tenants := list "default" -}}
{{- range $v.tenants }}{{ $tenants = append $tenants .name | uniq }}{{ end -}}
metadata:
  labels:
    {{- include "kvdock.selector" . | nindent 4 }}
  annotations:
    # A node follows its routes and certificates by itself, but reads its config only at start.
    checksum/config: {{ include "kvdock.config" . | sha256sum | quote }}
    kubectl.kubernetes.io/default-container: kvdockd
    {{- with $v.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  serviceAccountName: {{ include "kvdock.name" . }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  # A stop saves memory to flash and the cold tier.
  terminationGracePeriodSeconds: 300
  securityContext:
    {{- include "kvdock.podSecurity" . | nindent 4 }}
  {{- range $key, $value := pick $v "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  {{- if not $isHost }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "kvdock.selector" . | nindent 10 }}
  {{- end }}
  {{- if ne $v.form "fleet" }}
  initContainers:
    {{- if $isHost }}
    # The kubelet makes a host's directories as root, and does not apply fsGroup to them.
    - name: own-directories
      {{- include "kvdock.container" . | nindent 6 }}
      command: [chown, "10001:10001", /var/lib/kvdock, /run/kvdock{{ range $flash }}, /mnt/flash-{{ . }}{{ end }}]
      securityContext:
        runAsNonRoot: false
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL], add: [CHOWN]}
      volumeMounts:
        - {name: data, mountPath: /var/lib/kvdock}
        - {name: socket, mountPath: /run/kvdock}
        {{- range $flash }}
        - {name: flash-{{ . }}, mountPath: /mnt/flash-{{ . }}}
        {{- end }}
    {{- end }}
    # With no etcd, this is how every node comes by the same tokens.
    - name: copy-tokens
      {{- include "kvdock.container" . | nindent 6 }}
      command:
        - sh
        - -ec
        - |
          {{- range $tenants }}
          install -D -m 600 /etc/kvdock/tokens/{{ . }} /var/lib/kvdock/{{ eq . "default" | ternary "token" (print "tokens/" .) }}
          {{- end }}
      securityContext:
        {{- include "kvdock.containerSecurity" . | nindent 8 }}
      volumeMounts:
        - {name: data, mountPath: /var/lib/kvdock}
        - {name: tokens, mountPath: /etc/kvdock/tokens, readOnly: true}
  {{- end }}
  containers:
    - name: kvdockd
      {{- include "kvdock.container" . | nindent 6 }}
      args:
        - --config=/etc/kvdock/config/kvdockd.toml
        - --name=$(NAME)
        - --advertise=$(KVDOCK_SERVER)
      env:
        - name: NAME
          valueFrom:
            fieldRef: {fieldPath: {{ $isHost | ternary "spec.nodeName" "metadata.name" }}}
        # These also serve `kubectl exec POD -- kvdock`.
        - name: KVDOCK_SERVER
          value: {{ if not $isHost }}$(NAME).{{ end }}{{ include "kvdock.service" . }}:7460
        - {name: KVDOCK_TOKEN_FILE, value: /var/lib/kvdock/token}
        {{- include "kvdock.tlsVariables" . | nindent 8 }}
      ports:
        - {name: data, containerPort: 7460}
        - {name: admin, containerPort: 7461}
      # A start takes all of its memory and reads the flash index.
      startupProbe:
        httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 150
      # Slow to give up, because a restart empties DRAM.
      livenessProbe:
        httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: admin, scheme: {{ $scheme }}}
        periodSeconds: 5
        timeoutSeconds: 5
      {{- if $v.resources }}
      resources: {{ toJson $v.resources }}
      {{- else }}
      # A CPU limit would throttle shards in the middle of requests.
      resources:
        requests: {cpu: {{ int $v.shards | quote }}, memory: {{ include "kvdock.memoryLimit" . }}}
        limits: {memory: {{ include "kvdock.memoryLimit" . }}}
      {{- end }}
      securityContext:
        {{- include "kvdock.containerSecurity" . | nindent 8 }}
      # No subPath, which would hide a changed file from the node.
      volumeMounts:
        - {name: data, mountPath: /var/lib/kvdock}
        - {name: config, mountPath: /etc/kvdock/config, readOnly: true}
        {{- range $name, $secret := $secrets }}{{ if $secret }}
        - {name: {{ $name }}, mountPath: /etc/kvdock/{{ $name }}, readOnly: true}
        {{- end }}{{ end }}
        {{- if $hasIdentity }}
        - {name: identity, mountPath: /etc/kvdock/identity, readOnly: true}
        {{- end }}
        {{- if $isHost }}
        - {name: socket, mountPath: /run/kvdock}
        {{- end }}
      {{- if not (include "kvdock.hasDevices" .) }}
        {{- range $flash }}
        - {name: flash-{{ . }}, mountPath: /mnt/flash-{{ . }}}
        {{- end }}
      {{- else if $flash }}
      volumeDevices:
        {{- range $flash }}
        - {name: flash-{{ . }}, devicePath: /dev/flash-{{ . }}}
        {{- end }}
      {{- end }}
  volumes:
    - name: config
      configMap: {name: {{ include "kvdock.name" . }}}
    {{- range $name, $secret := $secrets }}{{ if $secret }}
    - name: {{ $name }}
      secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
    {{- end }}{{ end }}
    {{- if $hasIdentity }}
    - name: identity
      projected:
        defaultMode: 0440
        sources:
          - serviceAccountToken: {path: token, audience: {{ quote $v.cold.webIdentityAudience }}}
    {{- end }}
    {{- if ne $v.form "fleet" }}
    - name: tokens
      secret:
        secretName: {{ required "name a Secret in tokenSecret" $v.tokenSecret | quote }}
        defaultMode: 0440
        items:
          {{- range $tenants }}
          - {key: {{ quote . }}, path: {{ quote . }}}
          {{- end }}
    {{- end }}
    {{- if $isHost }}
    {{- $paths := dict "data" $v.host.dataPath "socket" $v.host.socketPath }}
    {{- range $n, $path := $v.host.flashPaths }}{{ $_ := set $paths (print "flash-" $n) $path }}{{ end }}
    {{- range $name, $path := $paths }}
    - name: {{ $name }}
      hostPath: {path: {{ print $path "/" (include "kvdock.folder" $) | clean | quote }}, type: DirectoryOrCreate}
    {{- end }}
    {{- end }}
{{- end }}
