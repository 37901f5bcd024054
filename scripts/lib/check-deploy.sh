#!/usr/bin/env bash
# Checks the named parts of deploy/, with the tools of the profile `deploy`.
set -euo pipefail
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/setup.sh"
PATH=$TARGET/promtool/bin:$TARGET/kubernetes/bin:$TARGET/minio/bin:$TARGET/python-tools/bin:$PATH

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

check_alerts() {
  local rules=deploy/prometheus/alerts.yml tests=deploy/prometheus/alerts.test.yml alert
  promtool check config --syntax-only deploy/prometheus/prometheus.yml
  promtool check rules --lint-fatal "$rules"
  promtool test rules "$tests"
  while read -r alert; do
    grep -q -- "- alertname: $alert\$" "$tests" || fail "no test has $alert fire"
    grep -q "alertname: $alert,.*exp_alerts: \[\]" "$tests" || fail "no test has $alert stay quiet"
  done < <(sed -n 's/^ *- alert: //p' "$rules")
}

check_dashboard() {
  local dashboard=deploy/grafana/kvdock.json unknown
  jq --exit-status '[.panels[].id] | length == (unique | length)' "$dashboard" >/dev/null ||
    fail "$dashboard is not JSON, or two of its panels share an id"
  unknown=$(jq --raw-output '
    [.. | strings | scan("\\$\\{?(\\w+)")[]] - [.templating.list[].name, "__all", "__rate_interval"]
    | unique | join(", ")' "$dashboard")
  [ -z "$unknown" ] || fail "$dashboard uses variables that it does not define: $unknown"
  # promtool parses queries only as rules.
  jq '[(.. | .expr? // empty), (.templating.list[].query | scan("^label_values\\((.*), \\w+\\)$")[])]
    | to_entries
    | map({record: "query\(.key)", expr: (.value | gsub("\\$__rate_interval"; "1m"))})
    | {groups: [{name: "dashboard", rules: .}]}' "$dashboard" >"$work/queries.yml"
  promtool check rules "$work/queries.yml"
}

builder() {
  buildah --root "$work/images" --runroot "$work/run" --storage-driver vfs "$@"
}

# Stand-ins for the base images and for cargo let every instruction run without a registry.
check_image() {
  local base=$work/base context=$work/context build=(build --quiet --isolation chroot --pull-never)
  local container member
  mkdir -p "$base/bin" "$context"
  cp "$(command -v busybox)" "$base/bin"
  cat >"$base/bin/cargo" <<'END'
#!/bin/sh -e
for member in Cargo.lock Cargo.toml $(cat /members); do
  [ -e "$member" ] || { echo ".dockerignore leaves out $member" >&2; exit 1; }
done
[ -z "$(find . -name '*.key' -o -name .git)" ] || { echo ".dockerignore lets in keys or .git" >&2; exit 1; }
mkdir -p target/release
for program in kvdockd kvdock; do
  printf '#!/bin/sh\n' >target/release/$program
  chmod +x target/release/$program
done
END
  chmod +x "$base/bin/cargo"
  for member in $(sed -n 's/^members = //p' Cargo.toml | jq --raw-output '.[]'); do
    echo "$member/Cargo.toml"
  done >"$base/members"
  cat >"$base/Dockerfile" <<'END'
FROM scratch
COPY . /
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN mkdir -p /etc/ssl/certs && touch /etc/ssl/certs/ca-certificates.crt
ENV PATH=/usr/local/bin:/bin
END
  builder "${build[@]}" --tag localhost/base "$base"

  git ls-files -z --cached --others --exclude-standard | tar --create --null --files-from - |
    tar --extract --directory "$context"
  touch "$context"/{.git,ca.key,dpu/node.key}
  builder "${build[@]}" --build-arg={BUILD,RUN}_IMAGE=localhost/base --tag localhost/kvdock \
    --file "$context/deploy/Dockerfile" "$context"

  builder inspect --type image localhost/kvdock |
    jq --exit-status '.OCIv1.config | .Entrypoint == ["kvdockd"] and (.User // "" | test("^[1-9]"))' ||
    fail "the image must run kvdockd, as a numbered user other than root"
  container=$(builder from --pull-never localhost/kvdock)
  builder run --isolation chroot "$container" sh -ec 'kvdockd; kvdock; touch /var/lib/kvdock/token'
}

# The tests get a network that leads nowhere, and whatever they start ends with them.
check_kubernetes() {
  helm lint --strict --quiet deploy/helm/kvdock --set form=small,image.repository=kvdock
  KVDOCK_PROGRAMS=${KVDOCK_PROGRAMS:-$TARGET/debug} unshare --net --pid --fork --kill-child --mount-proc \
    sh -c 'mount -t tmpfs none /run && exec "$@"' - pytest scripts/tests_deploy --basetemp "$work/tests"
}

[ $# -gt 0 ] || set -- alerts dashboard image kubernetes
for part in "$@"; do
  case $part in
  alerts | dashboard | image | kubernetes) "check_$part" ;;
  *) fail "there is no part named $part; give alerts, dashboard, image or kubernetes" ;;
  esac
done
