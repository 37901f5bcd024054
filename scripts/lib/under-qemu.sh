#!/usr/bin/env bash
# Under qemu-user: runs the aarch64 tests, checks that the simulator goes the same way as it does
# here, and pairs this machine's simulator and shim with an aarch64 node. `slice` leaves out the
# tests that take longest there.
set -euo pipefail
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/setup.sh"

# The emulator has no io_uring, and the other system tests need native tools or measure the process.
# `cannot_register` limits the node's address space, which there is the emulator's.
case ${1-} in
slice) skipped=(--skip model:: --skip nine_tenths --skip extents:: --skip turns:: --skip policy::) system=(link::shm::) seeds=20 ;;
full) skipped=() system=(link::shm:: tcp:: shm:: faults:: --skip cannot_register) seeds=100 ;;
*) fail "usage: under-qemu.sh slice|full" ;;
esac
need_programs
native=$programs/kvdock-sim
# shellcheck source=scripts/lib/cross.sh
source scripts/lib/cross.sh
build_arm_tests
export KVDOCK_TEST_RUNNER=qemu-aarch64

for suite in proto core conformance; do qemu-aarch64 "$arm/debug/suites/$suite" "${skipped[@]}"; done
qemu-aarch64 "$arm/debug/suites/system" "${system[@]}"

here=$("$native" run --seeds "$seeds" | grep digest)
[ "$here" = "$(qemu-aarch64 "$arm/debug/kvdock-sim" run --seeds "$seeds" | grep digest)" ] ||
  fail "the simulator's digest on aarch64 is not this machine's"

dir=$(mktemp -d)
trap 'kill "${node-}" 2>/dev/null || true; wait; rm -rf "$dir"' EXIT
printf '#!/bin/sh\nexec qemu-aarch64 "%s" "$@"\n' "$arm/debug/kvdockd" >"$dir/kvdockd"
chmod +x "$dir/kvdockd"
start_node "$dir/kvdockd" "$dir" --memory 64MiB --shards 2
for link in tcp shm; do "$native" pair --seeds $((seeds / 10)) --server "$KVDOCK_SERVER" --link "$link"; done
