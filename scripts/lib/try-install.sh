#!/usr/bin/env bash
# Installs kvdock in a new Python environment, and uses it outside the checkout.
#   git         this commit, from a git URL
#   wheel FILE  a released wheel, with no compiler on PATH and no index
#   vllm FILE   the same, on top of the engines' environment, where vLLM must then get a hit
set -euo pipefail
how=${1-} wheel=${2:+$(realpath -- "$2")}
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/setup.sh"

checkout=$PWD
scratch=$(mktemp -d)
trap 'kill "${node-}" 2>/dev/null || true; rm -rf "$scratch"' EXIT
cd "$scratch"
unset CARGO_TARGET_DIR

install_without_compiler() {
  mkdir tools
  for tool in basename cat grep lscpu mkdir rm sleep uname; do ln -s "$(command -v "$tool")" tools; done
  export PATH="$scratch/tools"
  env/bin/pip install --quiet --disable-pip-version-check --no-index --ignore-installed "$wheel"
}

use_each_command() {
  env/bin/kvdock-sim pair --seeds 1 >/dev/null
  start_node env/bin/kvdockd "$scratch/node" --memory 64MiB
  env/bin/kvdock bench --working-set 16MiB --seconds 0.2 >/dev/null
  env/bin/python -c '
import kvdock
cache, block = kvdock.Client().namespace("trial"), bytearray(5)
cache.store(["key"], [b"hello"])
assert cache.load(["key"], [block]).prefix == 1 and block == b"hello"'
  kill "$node"
  wait "$node"
}

case $how:$# in
git:1)
  python3 -m venv env
  env/bin/pip install --quiet --disable-pip-version-check "git+file://$checkout"
  use_each_command
  ;;
wheel:2)
  python3 -m venv env
  install_without_compiler
  use_each_command
  # The loader reports each library that it looks for, whether or not this machine has it.
  LD_DEBUG=libs env/bin/kvdockd --version 2>loaded >/dev/null
  grep --quiet 'find library=libibverbs' loaded || fail "$wheel has no RDMA; make it with scripts/wheel"
  ;;
vllm:2)
  "$TARGET/python-engines/bin/python" -m venv --system-site-packages env
  install_without_compiler
  # The engines' environment may have a kvdock too.
  env/bin/python -c 'import kvdock, sys; assert kvdock.__file__.startswith(sys.prefix), kvdock.__file__'
  env/bin/python -m pytest "$checkout/host/python/tests/engines/test_vllm_release.py" -k async
  ;;
*) fail "give git, wheel FILE or vllm FILE" ;;
esac
echo "the install works"
