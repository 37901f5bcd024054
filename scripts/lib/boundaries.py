"""Fails if a crate depends on one that the layering forbids."""

import json
import subprocess
import sys

# The workspace's crates that each may use. The host never depends on the node.
LAYERS = {
    "kvdock-proto": set(),
    "kvdock-core": {"kvdock-proto"},
    "kvdock-history": {"kvdock-proto", "kvdock-core"},
    "kvdock-cold": {"kvdock-proto", "kvdock-core", "kvdock-history"},
    "kvdock-fleet": {"kvdock-proto"},
    "kvdock-text": {"kvdock-proto"},
    "kvdock-spdk-sys": set(),
    "kvdock-doca-sys": set(),
    "kvdock-links": {"kvdock-proto", "kvdock-doca-sys", "kvdock-text"},
    "kvdock-dpu": {
        "kvdock-proto",
        "kvdock-core",
        "kvdock-history",
        "kvdock-cold",
        "kvdock-fleet",
        "kvdock-text",
        "kvdock-spdk-sys",
        "kvdock-links",
    },
    "kvdock": {"kvdock-proto", "kvdock-links"},
    "kvdock-cli": {"kvdock-proto", "kvdock", "kvdock-fleet", "kvdock-text"},
    "kvdock-ffi": {"kvdock"},
    # The wheel carries the three commands.
    "kvdock-python": {"kvdock", "kvdock-cli", "kvdock-dpu", "kvdock-sim"},
    # It reads traces as the command does.
    "kvdock-sim": {
        "kvdock-proto",
        "kvdock-core",
        "kvdock-history",
        "kvdock-cold",
        "kvdock-fleet",
        "kvdock",
        "kvdock-cli",
        "kvdock-text",
    },
    "kvdock-tests": {
        "kvdock-proto",
        "kvdock-core",
        "kvdock-history",
        "kvdock-cold",
        "kvdock-dpu",
        "kvdock",
        "kvdock-cli",
        "kvdock-ffi",
        "kvdock-sim",
        "kvdock-links",
        "kvdock-fleet",
    },
}
# These must stay free of I/O, clocks and randomness, so that a simulator can run them.
PURE = {"kvdock-proto", "kvdock-core", "kvdock-history", "kvdock-cold", "kvdock-fleet"}
IMPURE = {"getrandom", "io-uring", "libc", "mio", "rustix", "tokio", "tracing"}


def main() -> None:
    command = ["cargo", "metadata", "--locked", "--no-deps", "--format-version", "1"]
    packages = json.loads(subprocess.check_output(command))["packages"]
    own = {package["name"] for package in packages}
    faults = [f"{name} has no entry in {__file__}" for name in own - LAYERS.keys()]
    for package in packages:
        name = package["name"]
        used = {dependency["name"] for dependency in package["dependencies"]}
        forbidden = (own - LAYERS.get(name, own)) | (IMPURE if name in PURE else set())
        faults += [f"{name} must not depend on {other}" for other in sorted(used & forbidden)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
