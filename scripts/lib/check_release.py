"""Fails unless a folder has each file of a release, with no placeholder in its metadata."""

import argparse
import json
import re
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from email.parser import HeaderParser
from pathlib import Path

Fields = list[tuple[str, str]]

# The domains that are reserved for examples and for one network, then what a template leaves.
_PLACEHOLDER = re.compile(
    r"\.(example|internal|invalid|local|localdomain|test)(?![\w.-])|\bexample\.(com|net|org)\b"
    r"|\blocalhost\b|@[A-Z_]+@|\$\{|\b(changeme|fixme|placeholder|todo|unknown)\b|\byour[ _-]|^$",
    re.IGNORECASE,
)
_URL = r"https://[\w-]+(\.[\w-]+)+(:\d+)?/\S+"
_OCI = "org.opencontainers.image."
# That of Ubuntu 22.04, which a BlueField-3 may run.
_CARDS_GLIBC = (2, 35)


def wheel_fields(path: Path) -> Fields:
    with zipfile.ZipFile(path) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
        return HeaderParser().parsestr(wheel.read(name).decode()).items()


def deb_fields(path: Path) -> Fields:
    control = subprocess.check_output(["dpkg-deb", "--field", path], text=True)
    return HeaderParser().parsestr(control).items()


def image_fields(path: Path) -> Fields:
    with tarfile.open(path) as image:

        def read(name: str) -> bytes:
            return file.read() if (file := image.extractfile(name)) else b""

        config = json.loads(read(json.loads(read("manifest.json"))[0]["Config"]))
    return list((config["config"].get("Labels") or {}).items())


# For each kind: its names, its reader, and the form of each field that the workflow fills in.
_KINDS: list[tuple[list[str], Callable[[Path], Fields], dict[str, str]]] = [
    (
        [f"kvdock-*-abi3-manylinux_2_28_{machine}.whl" for machine in ("x86_64", "aarch64")],
        wheel_fields,
        {"Project-URL": f"Repository, {_URL}"},
    ),
    (
        [f"kvdock_*_{arch}.deb" for arch in ("amd64", "arm64")],
        deb_fields,
        {"Homepage": _URL, "Maintainer": r"[^<>]+ <[^<>@ ]+@[\w-]+(\.[\w-]+)+>"},
    ),
    (
        [f"kvdock-image-{arch}.tar" for arch in ("amd64", "arm64")],
        image_fields,
        {f"{_OCI}source": _URL, f"{_OCI}revision": "[0-9a-f]{40,}", f"{_OCI}version": r"\d\S*"},
    ),
]


def faults_in(fields: Fields, forms: dict[str, str]) -> Iterator[str]:
    for name, value in fields:
        if _PLACEHOLDER.search(value):
            yield f"{name} is a placeholder: {value!r}"
        glibc = re.search(r"libc6 \(>= (\d+)\.(\d+)", value)
        if glibc and (int(glibc[1]), int(glibc[2])) > _CARDS_GLIBC:
            yield "it needs a newer glibc than a BlueField-3 may have; build it on Debian 12"
    for name, form in forms.items():
        if not re.fullmatch(form, value := dict(fields).get(name, "")):
            yield f"{name} is missing or malformed: {value!r}"


def faults(folder: Path) -> Iterator[str]:
    for patterns, read, forms in _KINDS:
        for pattern in patterns:
            found = list(folder.glob(pattern))
            if len(found) != 1:
                yield f"{folder} must have one {pattern}, and has {len(found)}"
            for path in found:
                yield from (f"{path.name}: {fault}" for fault in faults_in(read(path), forms))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    sys.exit("\n".join(faults(parser.parse_args().folder)) or None)
