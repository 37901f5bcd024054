#!/usr/bin/env bash
# Fuzzes each target for $1 seconds (default 60). The corpus is kept under target/ between runs.
set -euo pipefail
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "$0")/setup.sh"

for target in $(cargo fuzz list --fuzz-dir tests/fuzz); do
  mkdir -p "$TARGET/fuzz/corpus/$target"
  # The code under test has no unsafe, so it needs no sanitizer, and with that no nightly compiler.
  cargo fuzz run --fuzz-dir tests/fuzz --sanitizer none --debug-assertions --target-dir "$TARGET/fuzz" \
    "$target" "$TARGET/fuzz/corpus/$target" -- -max_total_time="${1:-60}" -verbosity=0 -print_final_stats=1
done
