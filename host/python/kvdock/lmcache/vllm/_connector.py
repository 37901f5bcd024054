"""Puts the halves that speak to LMCache into kvdock's connector."""

from typing import Any

from ...vllm import KvdockConnector
from ...vllm._insides.interface import register
from ...vllm._settings import Settings
from ._scheduler import ChunkScheduler
from ._worker import ChunkWorker

# A store through LMCache is one call, however large, and its lookup fetches what it finds.
_DEFAULTS = {"timeout": 30.0, "lookup_timeout": 5.0}


class KvdockLMCacheConnector(KvdockConnector):
    """Loads and saves through an LMCache server, under names that hold all that made the KV."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        settings = _settings_of(vllm_config.kv_transfer_config.kv_connector_extra_config or {})
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = settings
        if self._worker:
            self._worker = ChunkWorker(vllm_config, kv_cache_config, settings, self._tally)

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super(KvdockConnector, self).bind_kv_cache_manager(kv_cache_manager)
        if self._engine and not self._refusal:
            with self._or_off():
                self._scheduler = ChunkScheduler(
                    self._vllm_config,
                    self._kv_cache_config,
                    kv_cache_manager,
                    self._engine,
                    self._settings,
                    self._tally,
                )


def _settings_of(given: dict[str, Any]) -> Settings:
    for name in given:
        if name.startswith("lmcache."):
            raise ValueError(
                f"KvdockLMCacheConnector does not take LMCache's setting {name!r}; remove it, and "
                'name the one LMCache server as "server": "HOST:PORT"'
            )
        if name in ("token_file", "link"):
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


register(KvdockLMCacheConnector)
