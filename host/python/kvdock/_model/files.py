"""Names a model or an adapter by the content of the files that an engine reads."""

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from .. import content_id

_INDEX = "model.safetensors.index.json"
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.np[yz]", "*.tensors")
_DESCRIPTIONS = (
    *("config.json", "*_config.json", "*quant*.json", "params.json", "*.index.json"),
    *("tokenizer.*", "*.model", "vocab.*", "merges.txt", "tekken.json", "*_tokens*.json"),
)
_CODE = ("*.py", "*.json", "*.yaml")
# What training leaves beside the weights, and the defaults for sampling.
_UNREAD = (
    *("optimizer.*", "scheduler.pt", "scaler.pt", "rng_state*", "training_args.bin"),
    *("trainer_state.json", "generation_config.json"),
)


class Files:
    """The files at a path that can sway the KV, as they are now.

    `is_plain` says that the engine loads a text model from the top folder's safetensors where there
    are any. Otherwise all weights count, in any format and folder. `runs_code` says that the
    engine may run the folder's own Python.
    """

    def __init__(self, path: str, *, is_plain: bool = False, runs_code: bool = False) -> None:
        self._root, self._is_plain, self._runs_code = Path(path), is_plain, runs_code
        self._stats = self._list()
        if not self._stats:
            raise FileNotFoundError(f"there are no files of a model at {path!r}")

    @property
    def changed_ns(self) -> int:
        """When the path last came to mean other bytes, by a write, a rename or a new link."""
        paths = {self._root, *self._stats}
        paths |= {file.parent for file in self._stats if file != self._root}
        links = (link.lstat() for path in paths for link in _links_to(path.absolute()))
        return max(stat.st_ctime_ns for stat in [*(path.stat() for path in paths), *links])

    @property
    def signature(self) -> str:
        """Quick to make, and different after any write."""
        return _signature(self._stats)

    def digest(self) -> str:
        """Reads every byte. It is the same wherever the files are."""
        with ThreadPoolExecutor(8) as pool:
            digests = list(pool.map(_digest, self._stats))
        if _signature(self._list()) != self.signature:
            raise OSError(f"the files at {str(self._root)!r} changed while they were read")
        names = [os.path.relpath(file, self._root) for file in self._stats]
        return content_id(dict(zip(names, digests, strict=True)))

    def _list(self) -> dict[Path, os.stat_result]:
        root = self._root
        if root.is_file():
            return {root: root.stat()}
        wanted = _DESCRIPTIONS + _CODE * self._runs_code
        if self._is_plain and (weights := _safetensors(root)):
            found = [*weights, *_matching(root.iterdir(), wanted)]
        else:
            found = _matching(_walk(root), wanted + _WEIGHTS)
        return {file: file.stat() for file in sorted(found) if file.is_file()}


def _safetensors(root: Path) -> set[Path]:
    """An index says which files hold the model. Mistral's format has its own beside them."""
    if not (root / _INDEX).is_file():
        return set(_matching(root.glob("*"), ("*.safetensors",)))
    listed = json.loads((root / _INDEX).read_bytes())["weight_map"].values()
    return {root / name for name in listed} | set(root.glob("consolidated*.safetensors"))


def _walk(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "checkpoint-"))]
        yield from (Path(folder, name) for name in names)


def _matching(files: Iterator[Path], patterns: tuple[str, ...]) -> list[Path]:
    def is_among(file: Path, patterns: tuple[str, ...]) -> bool:
        return any(fnmatch(file.name, pattern) for pattern in patterns)

    return [f for f in files if is_among(f, patterns) and not is_among(f, (".*", *_UNREAD))]


def _signature(stats: dict[Path, os.stat_result]) -> str:
    return content_id(
        [(str(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats.items()]
    )


def _links_to(path: Path) -> Iterator[Path]:
    for step in (path, *path.parents):
        if step.is_symlink():
            yield step
            yield from _links_to(step.parent / step.readlink())


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
