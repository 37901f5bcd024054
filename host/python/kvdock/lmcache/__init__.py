"""kvdock behind an LMCache server. docs/lmcache.md has the recipe.

The server loads `KvdockAdapter`, or the one in `kvdock.lmcache.l2` that wraps it. Its engines load
the connector in `kvdock.lmcache.vllm`.
"""

from ._adapter import KvdockAdapter

__all__ = ["KvdockAdapter"]
