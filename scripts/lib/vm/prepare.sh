#!/usr/bin/env bash
# Unpacks QEMU, a kernel and an arm64 userland under $TARGET/vm for boot.sh, and installs nothing.
#   prepare.sh 4k|16k [systemd]
set -euo pipefail
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/../setup.sh"
# shellcheck source=scripts/lib/vm/fetch.sh
source scripts/lib/vm/fetch.sh

case ${1-} in
4k) image=(linux-image-arm64 "$SUITE") ;;
16k) image=(linux-image-arm64-16k "$SUITE-backports") ;;
*) fail "name a kernel by its page size: 4k or 16k" ;;
esac

# QEMU brings every library along, the loader too, so the machine's own versions do not matter.
make_qemu() {
  local out=$1 work=$2 deb
  private_apt "$work" "$(dpkg --print-architecture)"
  fetch_closure --target-release "$SUITE-backports" qemu-system-arm
  for deb in "$work"/archives/*.deb; do dpkg -x "$deb" "$out"; done
  rm -rf "$out"/usr/share/{doc,locale,man}
}

make_userland() {
  local out=$1 work=$2 root=$2/root deb name
  private_apt "$work" arm64
  # dash, because busybox's shell prefers its own `ip` and `dpkg` to the real ones.
  fetch_closure base-passwd busybox dash dpkg ibverbs-providers ibverbs-utils iproute2 libc-bin \
    libgcc-s1 login passwd
  mkdir -p "$root"/var/lib/dpkg/info
  echo 1 >"$root/var/lib/dpkg/info/format"
  for deb in "$work"/archives/*.deb; do
    name=$(dpkg-deb --field "$deb" Package)
    [ "$(dpkg-deb --field "$deb" Multi-Arch)" != same ] || name+=:arm64
    dpkg --vextract "$deb" "$root" | sed 's|^\./$|/.|; s|^\.||; s|/$||' >"$root/var/lib/dpkg/info/$name.list"
    # Recorded as installed, so that the guest's dpkg can judge a package's Depends.
    printf '%s\nStatus: install ok installed\n\n' "$(dpkg-deb --field "$deb")" >>"$root/var/lib/dpkg/status"
  done
  cp "$root/usr/share/base-passwd/passwd.master" "$root/etc/passwd"
  cp "$root/usr/share/base-passwd/group.master" "$root/etc/group"
  rm -rf "$root"/usr/share/{doc,locale,man,perl5} "$root"/usr/lib/*/{gconv,perl-base}
  python3 scripts/lib/vm/cpio.py "$root" >"$out/root.cpio"
}

make_systemd() {
  local out=$1 work=$2 root=$2/root deb
  private_apt "$work" arm64
  fetch_closure systemd udev usr-is-merged
  for deb in "$work"/archives/*.deb; do dpkg -x "$deb" "$root"; done
  # An empty one tells systemd that this is no first boot, and it makes one up.
  : >"$root/etc/machine-id"
  # rdma-core's rules do this on a real system.
  echo 'SUBSYSTEM=="infiniband_verbs", MODE="0666"' >"$root/lib/udev/rules.d/90-verbs.rules"
  rm -rf "$root"/usr/share/{doc,locale,man,perl5} "$root"/usr/lib/*/{gconv,perl-base}
  python3 scripts/lib/vm/cpio.py "$root" >"$out/root.cpio"
}

make_kernel() {
  local out=$1 work=$2 package
  private_apt "$work" arm64
  package=$(apt-cache depends "${image[0]}/${image[1]}" | awk '/Depends: linux-image/ { print $2 }')
  [ -n "$package" ] || fail "${image[1]} has no ${image[0]}; set KVDOCK_DEBIAN_MIRROR to a mirror that has"
  (cd "$work" && apt-get download -qq "$package") ||
    fail "could not download $package; check the network, and run this again"
  dpkg -x "$work"/linux-image-*.deb "$work/image"
  cp "$work"/image/boot/vmlinuz-* "$out/vmlinuz"
  # ext4 and Soft-RoCE ask for their CRCs by name, so no dependency leads to those.
  python3 scripts/lib/vm/modules.py "$work/image" "$work/root/modules" \
    crc32_generic crc32c_generic ext4 ib_uverbs nvme rdma_rxe sch_netem veth virtio_net virtio_pci
  python3 scripts/lib/vm/cpio.py "$work/root" >"$out/modules.cpio"
}

# part NAME FUNCTION FILES...: makes $TARGET/vm/NAME, unless FUNCTION and FILES are as they were.
part() {
  local home=$TARGET/vm/$1 recipe
  recipe=$({ declare -f "$2" && cat scripts/lib/vm/fetch.sh "${@:3}"; } | sha256sum)
  [ "$(cat "$home/recipe" 2>/dev/null)" != "$recipe" ] || return 0
  echo "fetching the guest's $1" >&2
  rm -rf "$home" "$TARGET/vm/work"
  mkdir -p "$home" "$TARGET/vm/work"
  "$2" "$home" "$TARGET/vm/work"
  rm -rf "$TARGET/vm/work"
  echo "$recipe" >"$home/recipe"
}

mkdir -p "$TARGET/vm"
exec 9>"$TARGET/vm/lock"
flock 9
part qemu make_qemu
part userland make_userland scripts/lib/vm/cpio.py
part "kernel-$1" make_kernel scripts/lib/vm/{cpio,modules}.py
[ -z "${2-}" ] || part systemd make_systemd scripts/lib/vm/cpio.py
