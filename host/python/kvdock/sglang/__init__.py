"""A HiCache storage backend for SGLang's `dynamic` type. docs/sglang.md has the recipe."""

from ._release import is_known

# The real backend cannot even be imported beside a release whose insides have moved.
if is_known():
    from ._storage import KvdockStorage
else:
    from ._off import OffStorage as KvdockStorage

__all__ = ["KvdockStorage"]
