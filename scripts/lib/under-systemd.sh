#!/usr/bin/env bash
# In an arm64 guest: installs a package of unoptimised programs, and has systemd run its unit.
set -euo pipefail
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/setup.sh"
# shellcheck source=scripts/lib/cross.sh
source scripts/lib/cross.sh
build_arm_tests

dir=$(mktemp -d)
trap 'rm -rf "$dir"' EXIT
package_arm_tests "$dir"
cp scripts/lib/vm/service.sh "$dir/run"
scripts/lib/vm/boot.sh 4k "$dir" --init systemd
