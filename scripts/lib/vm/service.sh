#!/bin/sh
# In a guest that systemd has booted: follows docs/bluefield.md for `storage-side`, and has systemd
# start the package's unit, as it is shipped and with the drop-in for SPDK.
set -eux
trap 'journalctl --no-pager --lines 60' EXIT

log() { journalctl --no-pager "_SYSTEMD_INVOCATION_ID=$(systemctl show --value -p InvocationID kvdockd)"; }

await_node() {
  until log | grep -q 'kvdockd ready'; do
    systemctl is-active --quiet kvdockd
    sleep 0.5
  done
}

dpkg --install kvdock_*_arm64.deb
cd /usr/share/kvdock/firmware-config
cp -r storage-side/etc /
sed -i 's/FIRST_SERIAL/kvdock/' /etc/udev/rules.d/70-kvdock.rules
sed -i -e 's/^memory = .*/memory = "128MiB"/' -e 's/^cores = .*/cores = "0-1"/' \
  -e 's/^shards = .*/shards = 2/' -e 's|, "/dev/kvdock/1"||' /etc/kvdock/kvdockd.toml
echo 80 >/proc/sys/vm/nr_hugepages
udevadm control --reload
udevadm trigger --action add --subsystem-match block --subsystem-match infiniband_verbs
udevadm wait --timeout 40 /dev/kvdock/0 /dev/infiniband/uverbs0 /dev/infiniband/uverbs1

systemctl enable --now kvdockd
await_node
log | grep 'links=rdma,tcp .*reserved_huge_pages=true'
log | grep 'flash ready driver=io_uring'
export KVDOCK_TOKEN_FILE=/var/lib/kvdock/token KVDOCK_LINK=rdma
kvdock --timeout 60s put greeting /etc/passwd

# A device that the unit does not list stands in for VFIO's.
mkdir -p /etc/systemd/system/kvdockd.service.d
printf '[Service]\nExecStartPre=/bin/sh -c ": </dev/nvme0"\n' >/etc/systemd/system/kvdockd.service.d/try.conf
chmod 666 /dev/nvme0
systemctl daemon-reload
if systemctl restart kvdockd; then exit 1; fi
cp -r storage-side/spdk/etc /
systemctl daemon-reload
systemctl restart kvdockd
await_node
# This systemd would let the device through either way, and Ubuntu 22.04's does not.
[ "$(systemctl show --value -p ProtectClock kvdockd)" = no ]
kvdock --timeout 60s get greeting --output /tmp/copy
cmp /tmp/copy /etc/passwd
systemctl stop kvdockd
[ "$(systemctl show --value -p Result kvdockd)" = success ]
