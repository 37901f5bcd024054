"""kvdock behind an LMCache server. docs/lmcache.md has the recipe.

The server loads `KvdockAdapter`. Its engines load the connector in `kvdock.lmcache.vllm`.
"""

from ._adapter import KvdockAdapter

__all__ = ["KvdockAdapter"]
