"""The check of a release's metadata, on packages that scripts/package makes."""

import io
import json
import platform
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1]
# The check refuses every domain that is reserved for tests.
URL = "https://host.fixture/kvdock"
MAINTAINER = "R&D / tests <tests@host.fixture>"
LABELS = {"source": URL, "revision": "0" * 40, "version": "1.0.0"}

pytestmark = pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="dpkg-deb is not installed")


def package(folder, *flags):
    """A small program stands in for the three, and one package for both machines'."""
    programs = folder / "programs"
    programs.mkdir(exist_ok=True)
    build = ["cc", "-xc", "-", "-o", programs / "kvdockd"]
    subprocess.run(build, input=b"int main(void) { return 0; }", check=True)
    for name in ("kvdock", "kvdock-sim"):
        shutil.copy(programs / "kvdockd", programs / name)
    arch = "arm64" if platform.machine() == "aarch64" else "amd64"
    flags = ["--arch", arch, "--binaries", programs, "--output", programs, *flags]
    made = subprocess.run([SCRIPTS / "package", *flags], capture_output=True, text=True)
    for arch in ("amd64", "arm64") if made.returncode == 0 else ():
        shutil.copy(made.stdout.strip(), folder / f"kvdock_1_{arch}.deb")
    return made


def wheel(folder, machine, url=URL):
    with zipfile.ZipFile(folder / f"kvdock-1-cp311-abi3-manylinux_2_28_{machine}.whl", "w") as made:
        text = f"Name: kvdock\nProject-URL: Repository, {url}\n\nThe README may say localhost."
        made.writestr("kvdock-1.dist-info/METADATA", text)


def image(folder, arch, **labels):
    labels = {f"org.opencontainers.image.{k}": v for k, v in {**LABELS, **labels}.items()}
    files = {"manifest.json": [{"Config": "own"}], "own": {"config": {"Labels": labels}}}
    with tarfile.open(folder / f"kvdock-image-{arch}.tar", "w") as made:
        for name, content in files.items():
            entry, data = tarfile.TarInfo(name), json.dumps(content).encode()
            entry.size = len(data)
            made.addfile(entry, io.BytesIO(data))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    made = package(folder, "--maintainer", MAINTAINER, "--homepage", URL)
    assert made.returncode == 0, made.stderr
    for machine, arch in (("x86_64", "amd64"), ("aarch64", "arm64")):
        wheel(folder, machine)
        image(folder, arch)
    return folder


@pytest.fixture
def release(whole, tmp_path):
    return Path(shutil.copytree(whole, tmp_path / "release"))


def faults(folder):
    check = [sys.executable, "-B", SCRIPTS / "lib/check_release.py", folder]
    done = subprocess.run(check, capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stderr)
    return done.stderr


def test_a_whole_release_passes_with_the_values_that_were_given(release):
    assert not faults(release)
    show = ["dpkg-deb", "--field", release / "kvdock_1_arm64.deb", "Maintainer", "Homepage"]
    shown = subprocess.check_output(show, text=True)
    assert shown == f"Maintainer: {MAINTAINER}\nHomepage: {URL}\n"


def test_a_missing_file_is_named(release):
    (release / "kvdock_1_arm64.deb").unlink()
    assert "must have one kvdock_*_arm64.deb" in faults(release)


@pytest.mark.parametrize(
    "url", ["https://kvdock.invalid/x", "https://git.example.com/x", "https://a.fixture/YOUR_NAME"]
)
def test_a_placeholder_in_a_wheel_fails(release, url):
    wheel(release, "aarch64", url)
    assert "aarch64.whl: Project-URL is a placeholder" in faults(release)


@pytest.mark.parametrize("label", [{"version": "@VERSION@"}, {"revision": ""}, {"vendor": "TODO"}])
def test_a_placeholder_in_an_image_fails(release, label):
    image(release, "amd64", **label)
    assert f"image.{next(iter(label))} is a placeholder" in faults(release)


def test_a_package_with_a_made_up_maintainer_or_no_homepage_fails(release):
    package(release, "--maintainer", "kvdock maintainers <maintainers@kvdock.invalid>")
    said = faults(release)
    assert "Maintainer is a placeholder" in said and "Homepage is missing" in said


def test_a_package_that_the_card_could_not_install_fails(release):
    deb, unpacked = release / "kvdock_1_arm64.deb", release / "unpacked"
    subprocess.run(["dpkg-deb", "--raw-extract", deb, unpacked], check=True)
    control = unpacked / "DEBIAN/control"
    control.write_text(control.read_text().replace("passwd", "libc6 (>= 2.39)"))
    subprocess.run(["dpkg-deb", "-Znone", "--build", unpacked, deb], check=True)
    assert "newer glibc" in faults(release)


@pytest.mark.parametrize(
    "flags", [("--maintainer", "nobody"), ("--maintainer", ""), ("--homepage", f"{URL}\nA: b")]
)
def test_a_malformed_value_makes_no_package(tmp_path, flags):
    made = package(tmp_path, *flags)
    assert made.returncode == 2 and flags[0] in made.stderr
