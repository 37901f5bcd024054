# shellcheck shell=bash
# Sourced after setup.sh: has Cargo build for a BlueField-3's cores when it is given "${cross[@]}".

export PATH=$TARGET/rust-aarch64/bin:$PATH QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# It turns on the CRC and SHA-256 instructions too.
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS="-C target-cpu=cortex-a78"
# shellcheck disable=SC2034 # For the script that sources this.
cross=(--locked --target aarch64-unknown-linux-gnu --target-dir "$TARGET/aarch64")
arm=$TARGET/aarch64/aarch64-unknown-linux-gnu

# Builds the programs and the tests with RDMA, and links each test's program to $arm/debug/suites/NAME.
build_arm_tests() {
  local packages=(--package=kvdock-{proto,core,links,dpu,cli,sim,tests} --features kvdock-tests/rdma)
  mkdir -p "$arm/debug/suites"
  cargo build "${cross[@]}" "${packages[@]}" --bins --tests --message-format json-render-diagnostics |
    python3 -c '
import json, sys
for built in map(json.loads, sys.stdin):
    if built.get("executable") and built["target"]["kind"] == ["test"]:
        print(built["executable"], built["target"]["name"])
' | while read -r program name; do ln -sf "$program" "$arm/debug/suites/$name"; done
}

# package_arm_tests DIR: puts a package of those programs there.
package_arm_tests() {
  local name stripped=$arm/debug/stripped
  mkdir -p "$stripped"
  for name in kvdock{,d,-sim}; do
    aarch64-linux-gnu-strip -o "$stripped/$name" "$arm/debug/test-$name"
  done
  scripts/package --arch arm64 --binaries "$stripped" --output "$1"
}
