"""Names LoRA adapters by content. vLLM itself tells them apart by id, name and path."""

import functools
import threading
from typing import Any

from vllm.lora.utils import get_adapter_absolute_path

from .. import content_id
from .._model.files import Files
from ._messages import AdapterFiles
from ._settings import logger


class AdapterCatalog:
    """The scheduler's view of the adapters that requests name."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._resolve = functools.lru_cache(4096)(get_adapter_absolute_path)
        self._digests: dict[str, str] = {}
        # What each id and each path stood for. `None` once it has stood for two things.
        self._meanings: dict[int | str, str | None] = {}

    def identify(self, lora: Any) -> tuple[str, AdapterFiles] | None:
        """The adapter's content id, unless the engine may hold weights or KV of another."""
        with self._lock:
            files = Files(self._resolve(lora.lora_path))
            signature = files.signature
            for alias in (lora.lora_int_id, lora.lora_path):
                if self._meanings.setdefault(alias, signature) not in (signature, None):
                    self._meanings[alias] = None
                    logger.warning("LoRA adapter %r was replaced, so it is not cached", alias)
            if None in (self._meanings[lora.lora_int_id], self._meanings[lora.lora_path]):
                return None
            if signature not in self._digests:
                self._digests[signature] = files.digest()
            adapter = content_id([self._digests[signature], lora.is_3d_lora_weight])
            return adapter, AdapterFiles(lora.lora_int_id, signature)


class LoadedAdapters:
    """A worker's record of the files that it has loaded, which may since have been replaced."""

    def __init__(self, runner: Any) -> None:
        self._signatures: dict[int, frozenset[str]] = {}
        manager = getattr(runner, "lora_manager", None)
        if manager is None:
            return
        load = manager._load_adapter

        def load_and_record(lora: Any) -> Any:
            before = _signature(lora)
            adapter = load(lora)
            earlier = self._signatures.get(lora.lora_int_id, frozenset())
            self._signatures[lora.lora_int_id] = earlier | {before, _signature(lora)}
            return adapter

        manager._load_adapter = load_and_record

    def agree_with(self, files: AdapterFiles | None) -> bool:
        return not files or self._signatures.get(files.lora_id, frozenset()) <= {files.signature}


def _signature(lora: Any) -> str:
    try:
        return Files(get_adapter_absolute_path(lora.lora_path)).signature
    except OSError:
        return "unreadable"
