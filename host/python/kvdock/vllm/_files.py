"""Names a file or a folder by its content."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import content_id


class Files:
    """The files under a path as they are now, less the hidden ones."""

    def __init__(self, path: str) -> None:
        self._root = Path(path)
        found = [self._root] if self._root.is_file() else []
        self._folders = []
        for folder, folders, names in os.walk(path, followlinks=True):
            self._folders.append(Path(folder))
            folders[:] = [name for name in folders if not name.startswith(".")]
            found += [Path(folder, name) for name in names if not name.startswith(".")]
        self._stats = {file: file.stat() for file in sorted(found) if file.is_file()}
        if not self._stats:
            raise FileNotFoundError(f"there are no files at {path!r}")

    @property
    def changed_ns(self) -> int:
        """When the path last came to mean other bytes, by a write, a rename or a new link."""
        paths = [*self._folders, *self._stats]
        links = (link.lstat() for path in paths for link in _links_to(path.absolute()))
        return max(stat.st_ctime_ns for stat in [*(path.stat() for path in paths), *links])

    @property
    def signature(self) -> str:
        """Quick to make, and different after any write."""
        stats = self._stats.items()
        return content_id(
            [(str(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats]
        )

    def digest(self) -> str:
        """Reads every byte. It is the same wherever the files are."""
        with ThreadPoolExecutor(8) as pool:
            digests = list(pool.map(_digest, self._stats))
        if Files(str(self._root)).signature != self.signature:
            raise OSError(f"the files at {str(self._root)!r} changed while they were read")
        names = [str(file.relative_to(self._root)) for file in self._stats]
        return content_id(dict(zip(names, digests, strict=True)))


def _links_to(path: Path) -> Iterator[Path]:
    for step in (path, *path.parents):
        if step.is_symlink():
            yield step
            yield from _links_to(step.parent / step.readlink())


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
