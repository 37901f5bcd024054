#!/usr/bin/env bash
# Installs the built wheel, and then this commit from a git URL, and uses each outside the checkout.
set -euo pipefail
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/setup.sh"

checkout=$PWD
scratch=$(mktemp -d)
trap 'kill "${node-}" 2>/dev/null || true; rm -rf "$scratch"' EXIT
cd "$scratch"
unset CARGO_TARGET_DIR

for source in "$TARGET"/wheels/*.whl "git+file://$checkout"; do
  python3 -m venv --clear env
  env/bin/pip install --quiet --disable-pip-version-check "$source"
  start_node env/bin/kvdockd "$scratch/node" --memory 64MiB
  env/bin/kvdock bench --working-set 16MiB --seconds 0.2 >/dev/null
  env/bin/python -c '
import kvdock
cache, block = kvdock.Client().namespace("trial"), bytearray(5)
cache.store(["key"], [b"hello"])
assert cache.load(["key"], [block]).prefix == 1 and block == b"hello"'
  kill "$node"
  wait "$node"
  echo "$source works"
done
