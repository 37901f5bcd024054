"""The releases of vLLM that the connector understands."""

import vllm

from .._support import UnsupportedError

# scripts/regress installs and tests each of these.
RELEASES = ("0.32", "0.33", "0.34", "0.35", "0.36")


def version() -> str:
    return str(vllm.__version__)


def check() -> None:
    if _series() not in RELEASES:
        raise UnsupportedError(
            "release",
            f"this kvdock knows vLLM {RELEASES[0]} to {RELEASES[-1]}, and not {version()}; "
            "upgrade kvdock, or install one of those",
        )


def is_at_least(release: str) -> bool:
    return RELEASES.index(_series()) >= RELEASES.index(release)


def _series() -> str:
    return ".".join(version().split(".")[:2])
