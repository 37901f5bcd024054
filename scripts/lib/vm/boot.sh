#!/usr/bin/env bash
# Runs `sh /payload/run` in an arm64 guest, and exits with its status: 124 if time ran out, and 125
# if the guest gave none. guest/init says what the guest has.
set -euo pipefail
caller=$PWD
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/../setup.sh"

usage="usage: boot.sh 4k|16k PAYLOAD_DIR [--forward HOSTPORT:GUESTPORT]... [--memory MIB] [--minutes N] [--init systemd]"
[ $# -ge 2 ] || fail "$usage"
kernel=$1 payload=$(cd "$caller" && realpath -m -- "$2")
shift 2
network=user,id=net,restrict=on memory=2048 minutes=10 init=
while [ $# -gt 0 ]; do
  option="$1 ${2-}"
  if [[ $option =~ ^--forward\ ([0-9]+):([0-9]+)$ ]]; then
    network+=",hostfwd=tcp:127.0.0.1:${BASH_REMATCH[1]}-:${BASH_REMATCH[2]}"
  elif [[ $option =~ ^--memory\ [1-9][0-9]*$ ]]; then
    memory=$2
  elif [[ $option =~ ^--minutes\ [0-9]*\.?[0-9]+$ && $2 =~ [1-9] ]]; then
    minutes=$2
  elif [ "$option" = "--init systemd" ]; then
    init=$2
  else
    fail "cannot read '$option'; $usage"
  fi
  shift 2
done
[ -f "$payload/run" ] || fail "$payload/run is missing; put the guest's script there"
scripts/lib/vm/prepare.sh "$kernel" "$init"

# shellcheck disable=SC2317 # The trap calls it.
clean_up() {
  trap '' HUP INT TERM
  [ -z "${guest-}" ] || kill "$guest" 2>/dev/null || true
  wait
  rm -rf "$dir"
}
dir=$(mktemp -d)
trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

vm=$TARGET/vm
{
  cat ${init:+"$vm/$init/root.cpio"} "$vm/userland/root.cpio" "$vm/kernel-$kernel/modules.cpio"
  python3 scripts/lib/vm/cpio.py scripts/lib/vm/guest
  python3 scripts/lib/vm/cpio.py "$payload" payload
} >"$dir/initramfs"
truncate --size 1G "$dir/nvme"

libraries=("$vm"/qemu/{,usr/}lib/*-linux-gnu)
loader=("${libraries[0]}"/ld-linux-*)
# In the foreground, timeout stays in this process group, so that a signal to the group reaches QEMU.
# The status has a serial port of its own, where nothing that the payload prints can pass for it.
timeout --foreground --kill-after 5 "${minutes}m" \
  "${loader[0]}" --library-path "${libraries[0]}:${libraries[1]}" "$vm/qemu/usr/bin/qemu-system-aarch64" \
  -M virt -cpu neoverse-n1 -smp 2 -m "$memory" -nodefaults -no-user-config -display none -no-reboot \
  -kernel "$vm/kernel-$kernel/vmlinuz" -initrd "$dir/initramfs" \
  -append "console=ttyAMA0 quiet panic=-1 oops=panic first_process=$init" \
  -chardev stdio,id=console,signal=off -serial chardev:console \
  -chardev "file,id=status,path=$dir/status" -device pci-serial,chardev=status \
  -drive "file=$dir/nvme,format=raw,if=none,id=drive,cache=unsafe" -device nvme,drive=drive,serial=kvdock \
  -netdev "$network" -device virtio-net-pci,netdev=net,romfile= </dev/null &
guest=$!
ended=0
wait "$guest" || ended=$?
guest=

if [ "$ended" = 124 ]; then
  echo "boot.sh: the guest still ran after $minutes minutes; look for a hang above, or raise --minutes" >&2
  exit 124
fi
status=$(tr -cd 0-9 2>/dev/null <"$dir/status") || true
if [ "$ended" != 0 ] || [ -z "$status" ]; then
  echo "boot.sh: the guest gave no status, and QEMU's was $ended; look above for a panic or an error" >&2
  exit 125
fi
exit "$status"
