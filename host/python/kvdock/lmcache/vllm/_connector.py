"""Puts the halves that speak to LMCache into kvdock's connector."""

from typing import Any

from ...vllm import KvdockConnector
from ...vllm._insides.interface import register
from ...vllm._settings import Settings
from ._scheduler import ChunkScheduler
from ._worker import ChunkWorker

# A store through LMCache is one call, however large, and its lookup fetches what it finds.
_DEFAULTS = {"timeout": 30.0, "lookup_timeout": 5.0}


def _settings_of(given: dict[str, Any]) -> Settings:
    for name in given:
        if name.startswith("lmcache."):
            raise ValueError(
                f"KvdockLMCacheConnector does not take LMCache's setting {name!r}; remove it, and "
                'name the one LMCache server as "server": "HOST:PORT"'
            )
        if name in ("token_file", "link", "store_tp_size", "handoff_timeout", "gpu_direct"):
            raise ValueError(
                f"KvdockLMCacheConnector does not reach the node itself; remove {name!r}"
            )
    settings = Settings.of(_DEFAULTS | given)
    if not settings.server or "," in settings.server:
        raise ValueError(
            "KvdockLMCacheConnector needs the address of one LMCache server in "
            'kv_connector_extra_config, such as "server": "127.0.0.1:5555"'
        )
    return settings


class KvdockLMCacheConnector(KvdockConnector):
    """Loads and saves through an LMCache server, under names that hold all that made the KV."""

    _SCHEDULER, _WORKER = ChunkScheduler, ChunkWorker
    _read_settings = staticmethod(_settings_of)


register(KvdockLMCacheConnector)
