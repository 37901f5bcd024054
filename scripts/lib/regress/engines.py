"""The gates that run real engines. Each has a network of its own, with only loopback."""

import ast
import re
import sys
from dataclasses import replace
from pathlib import Path

from .gate import TARGET, Gate, install_wheel
from .needs import network_namespaces, program, python_3_11

_PYTHON = f"{TARGET}/python-engines/bin/python"
_TESTS = "host/python/tests/engines"
_LIST = Path(__file__).parents[3] / "host/python/kvdock/vllm/_insides/release.py"
RELEASES: tuple[str, ...] = ast.literal_eval(re.findall("RELEASES = (.*)", _LIST.read_text())[0])
_OLDEST, _NEWEST = RELEASES[0], RELEASES[-1]
# These run vLLM's scheduler over a model of hashes, and so need no kernel.
_DRY = ("state", "steps", "weights", "off", "heads", "handoff", "hints", "sizing", "long")
_WITH_MODELS = ("faults", "sharing", "models", "drafts", "server", "split", "agents")
_QUICK_DRY = "neighbours or never_read or burst or params_load or last_user or bad_hint"
_QUICK_KERNEL = "every_size or real_targets"
_MAKERS_ON_A_CPU = "export VLLM_TARGET_DEVICE=cpu TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES="


def _gate(name: str, arguments: str, *packages: str, minutes: float = 30) -> Gate:
    gate = _in_namespace(name, f'"{_PYTHON}" {arguments}', *packages, minutes=minutes)
    return replace(gate, script=f"{install_wheel(_PYTHON)}\n{gate.script}")


def _in_namespace(name: str, command: str, *packages: str, minutes: float = 30) -> Gate:
    """`packages` are sets of scripts/lib/install.sh."""
    paths = ":".join(["host/python/tests", *(f'"$(realpath "$TARGET/{one}")"' for one in packages)])
    script = f"""
        export PYTHONPATH={paths} HF_HUB_OFFLINE=1
        export HF_HUB_CACHE=$TARGET/chat-model LMCACHE_TRACK_USAGE=false
        {_MAKERS_ON_A_CPU if any(one.startswith("vllm-") for one in packages) else ""}
        unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' - \\
            {command}
    """
    needs = (program("micromamba"), python_3_11(_PYTHON), network_namespaces)
    return Gate(name, script, minutes, needs, after="wheel")


def _pytest(*names: str) -> str:
    return " ".join(["-m pytest", *(f"{_TESTS}/test_{name}.py" for name in names)])


def _vllm(release: str, *parts: str, only: str = "") -> Gate:
    arguments = _pytest(*(f"vllm_{part}" for part in parts)) + (only and f" -k '{only}'")
    more = ["python-nixl"] if "nixl" in parts else []
    return _gate(f"vllm-{release}-{parts[0]}", arguments, f"vllm-{release}", *more)


QUICK = [
    _vllm(_NEWEST, "release", only="async"),
    _vllm(
        _NEWEST, "steps", "handoff", "hints", "checksums", only=f"{_QUICK_DRY} or {_QUICK_KERNEL}"
    ),
]
QUICK_TOOLS = ("python-engines", f"vllm-{_NEWEST}")

ALL = [
    *(_vllm(release, "release") for release in RELEASES),
    *(_vllm(release, *_DRY, "identity") for release in RELEASES),
    *(_vllm(release, part) for release in (_OLDEST, _NEWEST) for part in (*_WITH_MODELS, "nixl")),
    _vllm(_NEWEST, "mover", "checksums"),
    # The CPU build has the V1 model runner, and the others the V2.
    _gate("vllm-cpu-build", _pytest("vllm_faults", "staging")),
    _gate("vllm-cpu-kernels", f"{_pytest('vllm_models')} -k 'delta or ngram or convolution'"),
    _gate("lmcache", f"-m pytest {_TESTS}/test_lmcache*.py", f"vllm-{_NEWEST}", "python-lmcache"),
    _gate("sglang", f"-m pytest {_TESTS}/test_sglang*.py", "python-sglang"),
    _gate("first-token", f"{_TESTS}/first_token.py"),
    _gate("to-gpu", f"{_TESTS}/to_gpu.py"),
    _gate("long-prompt", f"{_TESTS}/long_prompt.py", f"vllm-{_NEWEST}"),
    _gate("agents", f'{_TESTS}/agents_on_cpu.py --chart "$OUTPUT/agents.svg"', "python-lmcache"),
    _in_namespace(
        "install-vllm", 'scripts/lib/try-install.sh vllm "$TARGET"/wheels/*.whl', f"vllm-{_NEWEST}"
    ),
]
TOOLS = (
    *QUICK_TOOLS,
    "aiperf",
    "chat-model",
    "python-lmcache",
    "python-nixl",
    "python-sglang",
    *(f"vllm-{one}" for one in RELEASES),
)

# The Python that has vLLM's CUDA build and pytest is the caller's own.
_GPU_PARTS = ("checksums", "mover", "release", *_WITH_MODELS)
_OWN_PYTHON = f'{install_wheel(sys.executable)}\nPYTHONPATH=host/python/tests "{sys.executable}"'
_GPU_TESTS = _pytest("staging", *(f"vllm_{part}" for part in _GPU_PARTS))
ON_A_GPU = [
    Gate("vllm", f"{_OWN_PYTHON} {_GPU_TESTS}", 90, after="wheel"),
    Gate("to-gpu", f"{_OWN_PYTHON} {_TESTS}/to_gpu.py", 20, after="wheel"),
]
