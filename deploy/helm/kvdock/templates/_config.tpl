{{- /* Helm's toToml would write 4 as 4.0. JSON's scalars are TOML's too. */ -}}
{{- define "kvdock.tomlValue" -}}
{{- if kindIs "map" . -}}
{ {{- range $n, $key := keys . | sortAlpha }}{{ if $n }}, {{ end }}{{ $key }} = {{ include "kvdock.tomlValue" (get $ $key) }}{{ end -}} }
{{- else if kindIs "slice" . -}}
[{{ range $n, $item := . }}{{ if $n }}, {{ end }}{{ include "kvdock.tomlValue" $item }}{{ end }}]
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end }}

{{- define "kvdock.toml" -}}
{{- range $key, $value := . }}
{{ $key }} = {{ include "kvdock.tomlValue" $value }}
{{- end }}
{{- end }}

{{- define "kvdock.flashCount" -}}
{{ eq .Values.form "host" | ternary (len .Values.host.flashPaths) (int .Values.flash.volumes) }}
{{- end }}

{{- /* Not empty if flash is on raw devices. */ -}}
{{- define "kvdock.hasDevices" -}}
{{ if and (ne .Values.form "host") (eq .Values.flash.volumeMode "Block") }}true{{ end }}
{{- end }}

{{- /* Not empty if the nodes read etcd's Secret. */ -}}
{{- define "kvdock.hasEtcdSecret" -}}
{{- $etcd := .Values.etcd -}}
{{ if and (eq .Values.form "fleet") (or $etcd.user (hasPrefix "https" (join "," $etcd.endpoints))) }}true{{ end }}
{{- end }}

{{- /* kvdockd.toml, which is the same for every pod. */ -}}
{{- define "kvdock.config" -}}
{{- $v := .Values -}}
{{- $own := dict "listen" "0.0.0.0:7460" "admin" "0.0.0.0:7461" "data_dir" "/var/lib/kvdock" -}}
{{- $own = merge $own (dict "memory" $v.memory "shards" $v.shards) -}}

{{- if $v.trustedFabric -}}
  {{- $_ := set $own "trusted_fabric" true -}}
{{- else if not $v.tls.secret -}}
  {{- fail "name a Secret in tls.secret or, if you trust the network, set trustedFabric" -}}
{{- end -}}
{{- if $v.tls.secret -}}
  {{- $own = merge $own (dict "tls_cert" "/etc/kvdock/tls/node.pem" "tls_key" "/etc/kvdock/tls/node.key") -}}
  {{- if $v.tls.mutual }}{{ $_ := set $own "tls_client_ca" "/etc/kvdock/tls/ca.pem" }}{{ end -}}
{{- end -}}

{{- if eq $v.form "fleet" -}}
  {{- if not $v.etcd.endpoints }}{{ fail "list your etcd in etcd.endpoints, or set form to small, which needs none" }}{{ end -}}
  {{- $own = merge $own (dict "etcd" $v.etcd.endpoints "etcd_prefix" $v.etcd.prefix "join" true) -}}
  {{- if hasPrefix "https" (first $v.etcd.endpoints) -}}
    {{- $_ := set $own "etcd_ca" "/etc/kvdock/etcd/ca.pem" -}}
    {{- if $v.etcd.clientCertificate -}}
      {{- $own = merge $own (dict "etcd_cert" "/etc/kvdock/etcd/client.pem" "etcd_key" "/etc/kvdock/etcd/client.key") -}}
    {{- end -}}
  {{- else if not $v.trustedFabric -}}
    {{- fail "etcd holds every tenant's secret; use https in etcd.endpoints or, if you trust the network, set trustedFabric" -}}
  {{- end -}}
  {{- if $v.etcd.user }}{{ $_ := set $own "etcd_user_file" "/etc/kvdock/etcd/user" }}{{ end -}}
{{- else -}}
  {{- $_ := set $own "tenant" $v.tenants -}}
{{- end -}}
{{- if eq $v.form "small" }}{{ $_ := set $own "routes" "/etc/kvdock/config/routes.toml" }}{{ end -}}
{{- if eq $v.form "host" -}}
  {{- if $v.flash.volumes }}{{ fail "the form host has no claims; list directories in host.flashPaths in place of flash.volumes" }}{{ end -}}
  {{- $_ := set $own "shm_socket" "/run/kvdock/shm.sock" -}}
{{- end -}}

{{- $flash := list -}}
{{- range include "kvdock.flashCount" . | int | until -}}
  {{- $flash = append $flash (printf (include "kvdock.hasDevices" $ | empty | ternary "/mnt/flash-%d/flash" "/dev/flash-%d") .) -}}
{{- end -}}
{{- if $flash -}}
  {{- $_ := set $own "flash" $flash -}}
  {{- if not (include "kvdock.hasDevices" .) -}}
    {{- $_ := set $own "flash_size" (printf "%dMi" (div (mul (include "kvdock.mebibytes" $v.flash.size) 9) 10)) -}}
  {{- end -}}
{{- end -}}
{{- include "kvdock.toml" (mustMergeOverwrite $own $v.config) | trim -}}

{{- with $v.cold }}{{ if .url -}}
  {{- $cold := dict "url" (print (trimSuffix "/" .url) "/{name}") -}}
  {{- if .credentialsSecret }}{{ $_ := set $cold "credentials_file" "/etc/kvdock/bucket/credentials" }}{{ end -}}
  {{- if .webIdentityAudience }}{{ $_ := set $cold "web_identity_token_file" "/etc/kvdock/identity/token" }}{{ end -}}
  {{- if .caSecret }}{{ $_ := set $cold "ca_file" "/etc/kvdock/bucket-ca/ca.pem" }}{{ end -}}
  {{- $sources := list .credentialsSecret .webIdentityAudience .config.container_token_file .config.instance_metadata -}}
  {{- if ne (len (compact $sources)) 1 -}}
    {{- fail "the cold tier needs exactly one of cold.credentialsSecret, cold.webIdentityAudience, cold.config.container_token_file and cold.config.instance_metadata" -}}
  {{- end }}

[cold]
{{- include "kvdock.toml" (merge $cold .config) -}}
{{- end }}{{ end -}}
{{- end }}

{{- define "kvdock.routes" -}}
version = 1
epoch = {{ int .Values.routes.epoch }}
spans = "short"
{{- range int .Values.replicas | until }}
{{- $pod := printf "%s-%d" (include "kvdock.name" $) . }}

[[node]]
name = "{{ $pod }}"
address = "{{ $pod }}.{{ include "kvdock.service" $ }}:7460"
drained = {{ has $pod $.Values.routes.drained }}
{{- end }}
{{- end }}

{{- /* The sum of the parts in docs/node.md#memory, in MiB. */ -}}
{{- define "kvdock.memoryLimit" -}}
{{- $v := .Values -}}
{{- $memory := include "kvdock.mebibytes" $v.memory -}}
{{- $perShard := add 72 (div (default 1024 $v.config.max_connections) 10) (div (include "kvdock.flashCount" .) 4) -}}
{{- $cold := $v.cold.url | empty | ternary 0 (add 200 (div (default 1000000 $v.cold.config.max_blocks) 5000)) -}}
{{ add $memory (div $memory 64) 400 (mul $v.shards $perShard) $cold }}Mi
{{- end }}
