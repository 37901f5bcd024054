"""Has SGLang make its host pools in shared buffers, which it does before it loads a backend.

Every SGLang that has kvdock beside it runs this. It changes nothing unless the server names
kvdock's backend and `"allocator": "shm"`.
"""

import json
from collections.abc import Callable
from typing import Any

_ALLOCATE = "sglang.srt.mem_cache.storage.mmap.alloc_shm"


def install() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(_ALLOCATE, _allocate, HookType.AROUND)


def _allocate(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    from sglang.srt.runtime_context import get_memory

    settings = get_memory()
    # SGLang has parsed it once already, to find the allocator.
    if settings.hicache_storage_backend == "dynamic":
        extra = json.loads(settings.hicache_storage_backend_extra_config)
        if extra.get("module_path") == "kvdock.sglang":
            from .sglang import _memory, _release

            if _release.is_known():
                return _memory.allocate(*arguments, **keywords)
    return original(*arguments, **keywords)
