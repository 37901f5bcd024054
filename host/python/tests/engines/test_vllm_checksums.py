"""The checksum kernel against zlib, in Triton's interpreter or on a GPU, and its compilation."""

import os
import random
import subprocess
import sys
import zlib

import pytest
import torch

from kvdock._gpu.checksums import LONG_ROW_BYTES, Checksums

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = pytest.mark.skipif(
    not IS_INTERPRETED and not torch.cuda.is_available(),
    reason="there is no CUDA device, and TRITON_INTERPRET is not 1",
)
DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")

# A100, H100 and H200, B200, and MI300.
COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from kvdock._gpu.fold import LANES, fold

types = ["*u8", "*i32", "*i32", "i32", "i32", "i32", "i32", "constexpr"]
source = triton.compiler.ASTSource(fold, dict(zip(fold.arg_names, types)), {"LANES": LANES})
for target in [("cuda", 80, 32), ("cuda", 90, 32), ("cuda", 100, 32), ("hip", "gfx942", 64)]:
    print(triton.compile(source, GPUTarget(*target)).kernel[:4].hex())
"""


@pytest.fixture(scope="module")
def checksums():
    return Checksums(DEVICE)


def check(checksums, length, count):
    """With an odd stride, each row starts at another alignment, among other bytes."""
    stride = length + 1 + length % 2
    known = bytearray(random.Random(length).randbytes(count * stride + 1))
    memory = torch.frombuffer(known, dtype=torch.uint8)
    there, here = (one[1:].view(count, stride)[:, :length] for one in (memory.to(DEVICE), memory))
    folded = checksums.fold(there)
    torch.get_device_module(DEVICE).synchronize()
    assert checksums.finish(folded, length) == [zlib.crc32(row) for row in here.numpy()], length


def test_every_size_of_a_step_at_every_alignment(checksums):
    # The kernel takes 256 bytes of a row in each step, and reads single bytes.
    for length in range(1, 261):
        check(checksums, length, 4)
    for length in (511, 512, 513, 1030):
        check(checksums, length, 17)


@pytest.mark.parametrize("more", [0, 1, 2, 3, 4, 32_767, 32_768, 32_769, 384 << 10])
def test_long_rows(checksums, more):
    check(checksums, LONG_ROW_BYTES + more, 2)


def test_it_compiles_for_real_targets(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", COMPILE], env=environment, text=True)
    assert printed.split() == [b"\x7fELF".hex()] * 4
