"""What a machine must have for a gate or a profile. Each gives the reason if it has not."""

import ctypes
import os
import platform
import shutil
import subprocess
from pathlib import Path

from .gate import Need

_IO_URING_SETUP = 425
_FEATURES_WORD = 5
_FEATURE_EXT_ARG = 1 << 8
_BLUEFIELD_3 = ("0x15b3", "0xa2dc")


def program(name: str) -> Need:
    return lambda: None if shutil.which(name) else f"{name} is not installed"


def python_3_11(python: str) -> Need:
    def check() -> str | None:
        if missing := program(python)():
            return missing
        is_old = subprocess.run([python, "-c", "import tomllib"], capture_output=True).returncode
        return "the wheel needs Python 3.11 or later" if is_old else None

    return check


def io_uring() -> str | None:
    """Asks the kernel: asking kvdockd would let a fault in its driver skip that driver's tests."""
    parameters = (ctypes.c_uint32 * 30)()
    ring = ctypes.CDLL(None, use_errno=True).syscall(_IO_URING_SETUP, 1, parameters)
    if ring < 0:
        return f"io_uring_setup fails here: {os.strerror(ctypes.get_errno())}"
    os.close(ring)
    return (
        None if parameters[_FEATURES_WORD] & _FEATURE_EXT_ARG else "the kernel is older than 5.11"
    )


def network_namespaces() -> str | None:
    probe = "unshare --map-root-user --net ip link add name one type veth peer name other"
    failure = subprocess.run(["sh", "-c", probe], capture_output=True, text=True)
    return f"`{probe}` fails here: {failure.stderr.strip()}" if failure.returncode else None


def root() -> str | None:
    return None if os.geteuid() == 0 else "only root can run pods as other users, on loop devices"


def spdk() -> str | None:
    if missing := program("pkg-config")():
        return missing
    is_absent = subprocess.run(["pkg-config", "--exists", "spdk_event_bdev"]).returncode
    return (
        "pkg-config finds no SPDK; add its lib/pkgconfig to PKG_CONFIG_PATH" if is_absent else None
    )


def gpu() -> str | None:
    return None if any(Path("/dev").glob("nvidia[0-9]*")) else "there is no NVIDIA GPU"


def rdma_adapter() -> str | None:
    # Soft-RoCE and soft-iWARP have no PCI device behind them.
    real = [
        device
        for device in Path("/sys/class/infiniband").glob("*")
        if "/virtual/" not in str(device.resolve()) and not device.name.startswith(("rxe", "siw"))
    ]
    return None if real else "there is no RDMA adapter"


def bluefield_3() -> str | None:
    ids = (
        tuple((device / name).read_text().strip() for name in ("vendor", "device"))
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
    is_on_card = platform.machine() == "aarch64" and _BLUEFIELD_3 in ids
    return None if is_on_card else "this is not the Arm side of a BlueField-3"


def setting(name: str, meaning: str) -> Need:
    return lambda: None if os.environ.get(name) else f"set {name} to {meaning}"


def x86_64() -> str | None:
    return None if platform.machine() == "x86_64" else "it compares aarch64 with an x86-64 machine"


def debian_packages() -> str | None:
    if platform.freedesktop_os_release().get("ID") == "debian":
        return None
    return setting("KVDOCK_DEBIAN_MIRROR", "the URL of a Debian mirror, for the guest's packages")()
