# shellcheck shell=bash
# Set-up that the scripts share. Sourcing it moves to the repository's root.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit 2
TARGET=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR=$TARGET

fail() {
  echo "$(basename "$0"): $*" >&2
  exit 2
}

# need PACKAGE CHECK...: installs a Debian package unless the command CHECK succeeds.
need() {
  local package=$1 as_root=()
  shift
  "$@" >/dev/null 2>&1 && return
  command -v apt-get >/dev/null || fail "install $package, and run this again"
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  echo "installing $package" >&2
  # One stale source fails the update, though the others may have the package.
  "${as_root[@]}" apt-get update -qq >&2 || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "$package" >&2 ||
    fail "could not install $package; install it, and run this again"
}

need_rust() {
  command -v cargo >/dev/null || PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
  command -v cargo >/dev/null || fail "Rust is missing; install it with rustup"
  need build-essential cc -E -include stdio.h -x c /dev/null
}

# Puts the pinned Python tools on PATH.
need_python_tools() {
  local tools=$TARGET/python-tools wanted=scripts/lib/requirements.txt
  if ! cmp -s "$wanted" "$tools/requirements.txt"; then
    need python3-venv python3 -c 'import ensurepip'
    python3 -m venv --clear "$tools"
    "$tools/bin/pip" install --quiet --disable-pip-version-check -r "$wanted"
    cp "$wanted" "$tools/requirements.txt"
  fi
  PATH=$tools/bin:$PATH
}
