#!/usr/bin/env bash
# Builds the tests for this machine and for aarch64. CI runs it beside the gates, most of which
# leave a core idle. A gate that needs a build waits for Cargo's lock, and reports any error itself.
set -euo pipefail
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/setup.sh"

cargo test --locked --workspace --tests --no-run
# shellcheck source=scripts/lib/cross.sh
source scripts/lib/cross.sh
build_arm_tests
