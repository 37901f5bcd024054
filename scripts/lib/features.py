"""Lints every combination of each crate's features, and checks that absent ones are refused."""

import itertools
import json
import subprocess
import sys

CARGO = ["cargo", "--locked", "--quiet"]
NEED_AN_SDK = {"spdk"}
# Each asks for something that a default build lacks, and the refusal must name what it has.
ABSENT = [
    (["--bin", "kvdock", "--", "bench", "--link", "rdma"], "tcp"),
    (["--bin", "kvdock", "--", "bench", "--link", "doca"], "tcp"),
    (["--bin", "kvdockd", "--", "--io", "spdk"], "io_uring"),
    (["--bin", "kvdockd", "--", "--flash", "Nvme0n1", "--spdk-config", "spdk.json"], "io_uring"),
]


def main() -> None:
    metadata = subprocess.check_output([*CARGO, "metadata", "--no-deps", "--format-version", "1"])
    for package in json.loads(metadata)["packages"]:
        features = sorted(set(package["features"]) - {"default"} - NEED_AN_SDK)
        for feature in NEED_AN_SDK & set(package["features"]):
            print(f"{package['name']}: {feature} is left to the profile of that name", flush=True)
        # With no features there is one build, and the clippy gate has linted it.
        for count in range(len(features) + 1 if features else 0):
            for chosen in itertools.combinations(features, count):
                selection = [
                    "-p",
                    package["name"],
                    "--no-default-features",
                    "--features",
                    ",".join(chosen),
                ]
                lint = [
                    "clippy",
                    "--locked",
                    "--all-targets",
                    *selection,
                    "--",
                    "--deny",
                    "warnings",
                ]
                subprocess.run(["cargo", *lint], check=True)
    for arguments, alternative in ABSENT:
        ran = subprocess.run(
            [*CARGO, "run", "--release", *arguments], capture_output=True, text=True
        )
        if ran.returncode != 2 or alternative not in ran.stderr:
            sys.exit(f"{' '.join(arguments)} was not refused by name: {ran.stderr}")


if __name__ == "__main__":
    main()
