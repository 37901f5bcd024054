#!/usr/bin/env bash
# Builds for aarch64 and, under qemu-user, runs the tests that need no second process, checks that
# the simulator goes the same way as it does here, and pairs it with an aarch64 node.
set -euo pipefail
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/setup.sh"

cargo build --locked --release -p kvdock-sim
native=$TARGET/release/kvdock-sim
arm=$TARGET/aarch64/aarch64-unknown-linux-gnu/debug

export PATH=$TARGET/rust-aarch64/bin:$PATH QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="${CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER-} qemu-aarch64"
cross=(--locked --target aarch64-unknown-linux-gnu --target-dir "$TARGET/aarch64")
cargo test "${cross[@]}" --tests -p kvdock-proto -p kvdock-core
cargo build "${cross[@]}" -p kvdock-sim -p kvdock-dpu

diff <("$native" run --seeds 100 | grep digest) <(qemu-aarch64 "$arm/kvdock-sim" run --seeds 100 | grep digest)

dir=$(mktemp -d)
trap 'kill "${node-}" 2>/dev/null || true; wait; rm -rf "$dir"' EXIT
printf '#!/bin/sh\nexec qemu-aarch64 "%s" "$@"\n' "$arm/kvdockd" >"$dir/kvdockd"
chmod +x "$dir/kvdockd"
start_node "$dir/kvdockd" "$dir" --memory 64MiB --shards 2
"$native" pair --seeds 20 --server "$KVDOCK_SERVER"
