#!/usr/bin/env bash
# Runs a package's programs from where they are unpacked, and installs nothing. With no argument,
# it makes the amd64 package first.
set -euo pipefail
deb=${1:+$(realpath -- "$1")}
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/setup.sh"

dir=$(mktemp -d)
trap 'kill "${node-}" 2>/dev/null || true; wait; rm -rf "$dir"' EXIT
dpkg --extract "${deb:-$(scripts/package --arch amd64)}" "$dir"
cd "$dir"
usr/bin/kvdockd doctor --config etc/kvdock/kvdockd.toml --data-dir data --listen 127.0.0.1:0
start_node usr/bin/kvdockd data --config etc/kvdock/kvdockd.toml
usr/bin/kvdock put program usr/bin/kvdock
usr/bin/kvdock get program --output copy
cmp copy usr/bin/kvdock
usr/bin/kvdock-sim pair --seeds 5 --server "$KVDOCK_SERVER"
