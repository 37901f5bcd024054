#!/bin/sh
# The guest's half of in-vm.sh.
set -eu
kernel='' extent='' built_in=''
# shellcheck source=/dev/null
. ./settings
set -x

has() { grep -q -- "$1" "$2" || { cat "$2" && false; }; }

start() {
  : >/tmp/log
  kvdockd --config /tmp/kvdockd.toml 2>/tmp/log &
  node=$!
  until grep -q 'kvdockd ready' /tmp/log; do
    kill -0 "$node" || has 'kvdockd ready' /tmp/log
    sleep 0.2
  done
}

# The tests look for their programs where they were built.
mkdir -p "$built_in"
ln -s /payload/test-* "$built_in"
./conformance --include-ignored --test-threads 1 rdma::
if [ "$extent" = slice ]; then
  seeds=2
  ./system --include-ignored --test-threads 1 rdma::a_cut rdma::every_port rdma::blocks_lie_anywhere \
    rdma::a_device_gets_blocks rdma::registered
else
  seeds=10
  ./system --include-ignored --test-threads 1 rdma:: link::shm:: link::tcp:: doctor::
fi

dpkg --install kvdock_*_arm64.deb
cp token /var/lib/kvdock/token
chmod 600 /var/lib/kvdock/token
export KVDOCK_TOKEN_FILE=/payload/token
cat >/tmp/kvdockd.toml <<TOML
listen = "0.0.0.0:7460"
trusted_fabric = true
data_dir = "/var/lib/kvdock"
memory = "128MiB"
shards = 2
io = "io_uring"
flash = "/dev/nvme0n1"
TOML
kvdockd doctor --config /tmp/kvdockd.toml >/tmp/found
has "on aarch64, with pages of ${kernel%k} KiB" /tmp/found
has '^ok  *rdma .*rxe0.*rxe1.*a copy works' /tmp/found

start
has 'links=shm,rdma,tcp' /tmp/log
has 'flash ready driver=io_uring' /tmp/log
for link in tcp shm rdma; do
  kvdock-sim pair --seeds "$seeds" --server 127.0.0.1:7460 --link "$link"
done
set +x
echo "waiting for the host"
# A lookup would show in the counters that the host compares.
until kvdock tenant list | grep -q paired; do sleep 1; done
set -x

# Through a stop, from the drive, over RDMA.
kvdock --link rdma --timeout 60s put program /usr/bin/kvdock
kill "$node"
wait "$node"
start
kvdock --link rdma --timeout 60s get program --output /tmp/copy
cmp /tmp/copy /usr/bin/kvdock
kill "$node"
wait "$node"

# The same program, on a machine with no libibverbs.
find /lib /usr/lib -name 'libibverbs.so*' -exec rm {} +
start
has 'links=shm,tcp' /tmp/log
kvdock get program --output /tmp/copy
kill "$node"
wait "$node"
dpkg --purge kvdock
test -f /var/lib/kvdock/token
