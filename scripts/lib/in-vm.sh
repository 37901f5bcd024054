#!/usr/bin/env bash
# In an arm64 guest with NVMe and Soft-RoCE: runs the RDMA tests, installs the package, and pairs
# with its node from inside and from this machine. `slice` is the short run, of an unoptimised build.
set -euo pipefail
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/setup.sh"

[[ ${1-}:${2-} =~ ^(4k|16k):(slice|full)$ ]] || fail "usage: in-vm.sh 4k|16k slice|full"
need_programs
# shellcheck source=scripts/lib/cross.sh
source scripts/lib/cross.sh
build_arm_tests

dir=$(mktemp -d)
trap 'kill "${guest-}" 2>/dev/null || true; wait; rm -rf "$dir"' EXIT
payload=$dir/payload
mkdir "$payload"
for program in "$arm"/debug/{suites/{conformance,system},test-kvdock{,d,-sim}}; do
  aarch64-linux-gnu-strip -o "$payload/${program##*/}" "$(realpath "$program")"
done
if [ "$2" = slice ]; then
  package_arm_tests "$payload"
else
  scripts/package --arch arm64 --output "$payload"
fi
cp scripts/lib/vm/checks.sh "$payload/run"
printf 'kernel=%q extent=%q built_in=%q\n' "$1" "$2" "$arm/debug" >"$payload/settings"
(umask 077 && echo "kvdock1:default:$(od -An -tx1 -N32 /dev/urandom | tr -d ' \n')" >"$payload/token")

port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
: >"$dir/console"
scripts/lib/vm/boot.sh "$1" "$payload" --forward "$port:7460" --minutes 40 > >(tee "$dir/console") &
guest=$!
until grep -q '^waiting for the host' "$dir/console"; do
  kill -0 "$guest" 2>/dev/null || fail "the guest ended early; see above"
  sleep 0.5
done
export KVDOCK_SERVER=127.0.0.1:$port KVDOCK_TOKEN_FILE=$payload/token
"$programs/kvdock-sim" pair --seeds "$([ "$2" = slice ] && echo 2 || echo 20)" --server "$KVDOCK_SERVER"
"$programs/kvdock" tenant add paired --output "$dir/paired"
wait "$guest"
