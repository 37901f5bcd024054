"""The vLLM connector for an LMCache server. docs/lmcache.md has the recipe.

It is kvdock's own connector, with LMCache's client in place of a node's. LMCache's connector would
not do as a base: it stores a step before vLLM has accepted it, and stops at vLLM 0.34.
"""

from ._connector import KvdockLMCacheConnector

__all__ = ["KvdockLMCacheConnector"]
