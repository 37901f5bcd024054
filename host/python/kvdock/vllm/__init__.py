"""The vLLM connector. Name it in `--kv-transfer-config`; docs/engines.md has the recipe."""

from ._connector import KvdockConnector

__all__ = ["KvdockConnector"]
