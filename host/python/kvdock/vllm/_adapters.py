"""Names LoRA adapters by content. vLLM itself tells them apart by id, name and path."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from .. import content_id
from .._model.files import Files
from ._insides.request import Lora, resolve_lora
from ._insides.worker import Runner
from ._messages import AdapterFiles
from ._settings import logger


class AdapterCatalog:
    """The scheduler's view of the adapters that requests name."""

    def __init__(self, lora_settings: Any) -> None:
        self._lora_settings, self._lock = lora_settings, threading.Lock()
        self._resolve = functools.lru_cache(4096)(resolve_lora)
        self._digests: dict[str, str] = {}
        # What each id and each path stood for. `None` once it has stood for two things.
        self._meanings: dict[int | str, str | None] = {}

    def identify(self, lora: Lora) -> tuple[str, AdapterFiles] | None:
        """The adapter's content id, unless the engine may hold weights or KV of another."""
        with self._lock:
            files = Files(self._resolve(lora.path))
            signature = files.signature
            for alias in (lora.id, lora.path):
                if self._meanings.setdefault(alias, signature) not in (signature, None):
                    self._meanings[alias] = None
                    logger.warning("LoRA adapter %r was replaced, so it is not cached", alias)
            if None in (self._meanings[lora.id], self._meanings[lora.path]):
                return None
            if signature not in self._digests:
                self._digests[signature] = files.digest()
            adapter = content_id([self._digests[signature], lora.is_3d, self._lora_settings])
            return adapter, AdapterFiles((lora.id, lora.path), signature)


class LoadedAdapters:
    """A worker's record of the files that it has loaded, which may since have been replaced."""

    def __init__(self, runner: Runner) -> None:
        self._signatures: dict[int | str, frozenset[str]] = {}
        runner.around_lora_loads(self._load_and_record)

    def _load_and_record(self, lora: Lora, load: Callable[[], Any]) -> Any:
        before = _signature(lora)
        adapter = load()
        seen = {before, _signature(lora)}
        # vLLM finds an adapter's weights by its id, and its KV by its path.
        for alias in (lora.id, lora.path):
            self._signatures[alias] = self._signatures.get(alias, frozenset()) | seen
        return adapter

    def agree_with(self, files: AdapterFiles | None) -> bool:
        return not files or all(
            self._signatures.get(alias, frozenset()) <= {files.signature} for alias in files.aliases
        )


def _signature(lora: Lora) -> str:
    try:
        return Files(resolve_lora(lora.path)).signature
    except OSError:
        return "unreadable"
