"""The one list of gates. scripts/test runs the `cpu` profile."""

from dataclasses import replace

from . import engines, nixl
from .gate import TARGET, Gate, Need, Profile, install_wheel
from .needs import (
    bluefield_3,
    debian_packages,
    gpu,
    io_uring,
    network_namespaces,
    program,
    python_3_11,
    rdma_adapter,
    root,
    setting,
    spdk,
    x86_64,
)

# Where scripts/lib/install.sh puts programs.
TOOL_PATHS = [
    f"{TARGET}/{tools}/bin"
    for tools in (
        "python-tools",
        "actionlint",
        "cargo-tools",
        "minio",
        "etcd",
        "promtool",
        "kubernetes",
        "seaweedfs",
    )
]

_TEST = "cargo test --locked --workspace --no-fail-fast"
_SIM = '"${KVDOCK_PROGRAMS:-$TARGET/release}/kvdock-sim"'
_RELEASE = Gate("build", "cargo build --locked --release", 20, (program("cargo"),))
# A release build would be a fifth of a fresh `cpu` run, and the tests have made nearly all of this.
_UNOPTIMISED = Gate("build", "cargo build --locked --workspace --bins --tests", 20, _RELEASE.needs)


def _on_debug_build(gate: Gate) -> Gate:
    script = f'export KVDOCK_PROGRAMS="$TARGET/debug"\n{gate.script}'
    return replace(gate, script=script, after="build")


def _wheel(profile: str) -> Gate:
    script = f'rm -rf "$TARGET/wheels"; maturin build --profile {profile} --out "$TARGET/wheels"'
    return Gate("wheel", script, 20, (program("maturin"),))


def _cargo(name: str, script: str, minutes: float = 20) -> Gate:
    return Gate(name, script, minutes, (program("cargo"),))


_PYTHON = f"{TARGET}/python-tests/bin/python"
_PYTHON_TESTS = Gate(
    "python",
    f'{install_wheel(_PYTHON)}\n"{_PYTHON}" -m pytest host/python/tests',
    15,
    (python_3_11(_PYTHON),),
    after="wheel",
)
_RUST_TESTS = [
    _cargo("tests", f"{_TEST} --tests -- --skip io_uring::"),
    Gate("io-uring-tests", f"{_TEST} --tests -- io_uring::", 20, (program("cargo"), io_uring)),
]
# All of the demo's output is fixed but its port and its speed.
_DEMO = r"""
    scripts/demo | tee /dev/stderr |
        sed -E 's/:[0-9]+\.$/:PORT./; s/^( seconds| throughput) .*/\1/' |
        diff - scripts/lib/demo.expected
"""
# Half of the seeds on each core.
_SIMULATOR = f"""
    {_SIM} run --first-seed 750 --seeds 750 &
    {_SIM} run --seeds 750 --require-coverage
    wait $!
"""
_PAIRING = Gate(
    "pairing",
    f'for link in tcp shm; do {_SIM} pair --seeds 100 --link "$link"; done',
    after="build",
)
_SHELL = (
    ".ci/run scripts/{agents,compare,demo,package,regress,soak,test,wheel} "
    "scripts/lib/*.sh scripts/lib/vm/*.sh "
    "scripts/lib/vm/guest/{init,sbin/*} deploy/debian/{postinst,postrm,prerm}"
)
# In a folder of its own, so that no other gate's programs have fault points.
_GUARDS = """
    cargo run --locked --release -p kvdock-sim --features fault-points \
        --target-dir "$TARGET/fault-points" -- guards
"""
_LINK_TESTS = "cargo test --locked --no-fail-fast -p kvdock-links -p kvdock-tests"


def _under_qemu(extent: str) -> Gate:
    needs = (x86_64, program("qemu-aarch64"))
    return Gate("aarch64", f"scripts/lib/under-qemu.sh {extent}", 30, needs)


def _in_vm(name: str, kernel: str, extent: str) -> Gate:
    return Gate(name, f"scripts/lib/in-vm.sh {kernel} {extent}", 45, (x86_64, debian_packages))


def _deploy(part: str, *needs: Need) -> Gate:
    return Gate(part, f"scripts/lib/check-deploy.sh {part}", needs=needs)


_CPU = [
    _cargo("rustfmt", "cargo fmt --all --check"),
    _cargo("clippy", "cargo clippy --locked --workspace --all-targets -- --deny warnings"),
    _cargo("features", "python3 scripts/lib/features.py"),
    Gate("ruff", "ruff format --check; ruff check", needs=(program("ruff"),)),
    Gate("mypy", "mypy", needs=(program("mypy"),)),
    Gate(
        "shellcheck",
        f"shellcheck -x {_SHELL}",
        needs=(program("shellcheck"),),
    ),
    Gate("actionlint", "actionlint .github/workflows/*.yml", needs=(program("actionlint"),)),
    _cargo("boundaries", "python3 scripts/lib/boundaries.py"),
    Gate(
        "vectors", "python3 shared-proto/vectors/reference.py | diff - shared-proto/vectors/v1.json"
    ),
    Gate("runner-tests", "pytest scripts/tests", needs=(program("pytest"),)),
    *_RUST_TESTS,
    # The tests above leave the choice to the host, which takes shared memory.
    _cargo(
        "tcp-tests", f"KVDOCK_LINK=tcp {_TEST} --test system -- shim:: faults:: flash::threads::"
    ),
    Gate(
        "s3-tests", f"{_TEST} --tests -- --ignored s3::", 20, (program("cargo"), program("minio"))
    ),
    Gate("etcd-tests", f"{_TEST} --test system -- --ignored ::etcd::", 20, (program("etcd"),)),
    Gate(
        "partitions",
        f"{_TEST} --test system -- --ignored fleet::partitions:: startup::",
        20,
        (program("etcd"), network_namespaces),
    ),
    _cargo("doc-tests", f"{_TEST} --doc"),
    _cargo(
        "doca-tests",
        f"{_TEST} --features kvdock-tests/doca-double --test system --test conformance -- doca",
    ),
    _wheel("dev"),
    _PYTHON_TESTS,
    *engines.QUICK,
    _UNOPTIMISED,
    *map(
        _on_debug_build,
        [
            Gate("absent-links", 'python3 scripts/lib/features.py --absent "$KVDOCK_PROGRAMS"'),
            Gate("simulator", _SIMULATOR),
            Gate("fleet-simulator", f"{_SIM} fleet --seeds 30 --require-coverage"),
            Gate("thousand-shards", f"{_SIM} fleet --seeds 1 --nodes 100 --shards 10"),
            _PAIRING,
            Gate("demo", _DEMO),
            # The gate `python` has installed the wheel.
            Gate(
                "manual",
                f'"{_PYTHON}" -m pytest scripts/tests_manual',
                needs=(
                    python_3_11(_PYTHON),
                    network_namespaces,
                    *map(program, ("curl", "etcd", "minio")),
                ),
            ),
            _under_qemu("slice"),
            _in_vm("vm-slice", "4k", "slice"),
        ],
    ),
]

# In a folder of its own, so that the other profiles' programs stay free of SPDK.
_WITH_SPDK = '-p kvdock-tests --features spdk,rdma --target-dir "$TARGET/spdk"'
_ON_HARDWARE = [
    *_RUST_TESTS,
    _RELEASE,
    _PAIRING,
    # Those in `system`'s own `rdma` module cut a virtual wire.
    _cargo(
        "rdma-tests",
        f"""
        {_LINK_TESTS} --features kvdock-tests/rdma --test conformance -- --ignored rdma::
        {_LINK_TESTS} --features kvdock-tests/rdma --test system -- --ignored link::rdma::
        """,
    ),
]
_ON_CARD = Gate(
    "card",
    "scripts/lib/on-card.sh",
    60,
    (
        setting("KVDOCK_TEST_CONFIG", "the node's config file"),
        setting("KVDOCK_TEST_HOST", "a command that runs programs on a host, such as `ssh gpu1`"),
    ),
)
_YARDSTICKS = _cargo("build", "scripts/lib/yardsticks.sh")
_FOR_CHART = ("kube-apiserver", "helm", "bwrap", "minio", "promtool", "pytest")
_SEAWEEDFS = f"""
    unshare --map-root-user --net sh -ec 'ip link set lo up
        {_TEST} --offline --test system -- --ignored seaweedfs::'
"""
_PEERS = """
    scripts/compare --json --chart "$OUTPUT/compare.svg" ${KVDOCK_TRACE:+--trace "$KVDOCK_TRACE"} \
        >"$OUTPUT/compare.json"
"""

PROFILES = {
    "cpu": Profile(
        _CPU,
        (
            "rust",
            "lint",
            "minio",
            "fleet",
            "python-tools",
            "python-tests",
            "rdma",
            "aarch64",
            *engines.QUICK_TOOLS,
        ),
    ),
    "engine": Profile(
        [
            Gate("wheel", 'rm -rf "$TARGET/wheels"; scripts/wheel --output "$TARGET/wheels"', 20),
            *engines.ALL,
            Gate(
                "install", 'scripts/lib/try-install.sh wheel "$TARGET"/wheels/*.whl', after="wheel"
            ),
            Gate("install-git", "scripts/lib/try-install.sh git", 20, (program("git"),)),
        ],
        ("rust", "rdma", "wheel-tools", *engines.TOOLS),
    ),
    "deep": Profile(
        [
            _RELEASE,
            Gate("simulator", f"{_SIM} run --seeds 10000 --require-coverage", 30, after="build"),
            Gate("fleet-simulator", f"{_SIM} fleet --seeds 1000", 30, after="build"),
            _cargo(
                "crashes",
                f"KVDOCK_CRASH_ROUNDS=200 {_TEST} --test system -- --nocapture crashes_",
                30,
            ),
            _cargo("guards", _GUARDS, 60),
            Gate("fuzz", "scripts/lib/fuzz.sh", 30, (program("cargo-fuzz"),)),
        ],
        ("rust", "cargo-fuzz"),
    ),
    "spdk": Profile(
        [
            _cargo(
                "clippy", f"cargo clippy --locked {_WITH_SPDK} --all-targets -- --deny warnings"
            ),
            _cargo("tests", f"cargo test --locked {_WITH_SPDK} --test system -- spdk"),
            Gate(
                "nvme",
                f"cargo test --locked {_WITH_SPDK} --test system -- --test-threads 1 nvme::",
                20,
                (program("cargo"), program("nvmf_tgt")),
            ),
        ],
        ("rust", "lint", "rdma"),
        (spdk,),
    ),
    "nixl": Profile(
        [_wheel("dev"), *nixl.GATES], ("rust", "python-tools", "nixl-agent"), nixl.NEEDS
    ),
    "peers": Profile(
        [
            _YARDSTICKS,
            Gate(
                "instructions",
                'python3 -B scripts/lib/core_costs.py "$TARGET/release/core-ops"',
                needs=(program("valgrind"),),
                after="build",
            ),
            Gate("compare", _PEERS, 30, (program(f"{TARGET}/peers/bin/memcached"),), "build"),
        ],
        ("rust", "peers", "valgrind"),
    ),
    "soak": Profile([_YARDSTICKS, Gate("soak", "scripts/soak", 40, after="build")], ("rust",)),
    "qemu": Profile([_under_qemu("full")], ("rust", "rdma", "aarch64")),
    "vm": Profile(
        [
            _in_vm("pages-of-4k", "4k", "full"),
            _in_vm("pages-of-16k", "16k", "full"),
            Gate("systemd", "scripts/lib/under-systemd.sh", 20, (x86_64, debian_packages)),
            Gate("amd64-package", "scripts/lib/try-package.sh", 20, (x86_64,)),
        ],
        ("rust", "rdma", "aarch64"),
    ),
    "deploy": Profile(
        [
            _deploy("alerts", program("promtool")),
            _deploy("dashboard", program("promtool"), program("jq")),
            _deploy("image", program("buildah"), program("busybox"), program("jq")),
            _UNOPTIMISED,
            _on_debug_build(
                _deploy("kubernetes", root, network_namespaces, *map(program, _FOR_CHART))
            ),
            Gate(
                "seaweedfs", _SEAWEEDFS, needs=(program("weed"), network_namespaces), after="build"
            ),
        ],
        ("rust", "minio", "python-tools", "deploy-tools"),
    ),
    "mutants": Profile(
        [Gate("mutants", 'cargo mutants --output "$OUTPUT"', 600, (program("cargo-mutants"),))],
        ("rust", "cargo-mutants"),
    ),
    "gpu": Profile([_wheel("release"), *engines.ON_A_GPU], ("rust", "python-tools"), (gpu,)),
    "rdma": Profile(_ON_HARDWARE, ("rust", "rdma"), (rdma_adapter,)),
    "bf3": Profile([*_ON_HARDWARE, _ON_CARD], ("rust", "rdma"), (bluefield_3,)),
}
