name: regress

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  regress:
    strategy:
      fail-fast: false
      matrix:
        include:
          # A gate that does not run fails, unless it is excused here.
          - name: x86_64
            runner: ubuntu-24.04
            profile: cpu
            # On Ubuntu, the virtual machine's packages need a Debian mirror.
            excuses: ${{ vars.DEBIAN_MIRROR == '' && '--excuse vm-slice' || '' }}
          - name: aarch64
            runner: ubuntu-24.04-arm
            profile: cpu
            # Both emulate aarch64 on an x86-64 machine.
            excuses: --excuse aarch64 --excuse vm-slice
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      KVDOCK_DEBIAN_MIRROR: ${{ vars.DEBIAN_MIRROR }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      # Ubuntu keeps ordinary users from making the network namespaces that some gates need.
      - run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: scripts/regress --profile ${{ matrix.profile }} --strict ${{ matrix.excuses }} --output evidence
      - if: always()
        run: cat evidence/summary.md >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: evidence-${{ matrix.name }}
          path: evidence
