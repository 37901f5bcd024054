"""A process's handle on a node, and the calls on one identity's blocks."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from . import _native
from ._identity import CacheIdentity
from ._native import BlockId, Report
from ._transfer import Transfer

Key = BlockId | str | bytes
T = TypeVar("T")


class Blocks(Protocol):
    """One block for each key: a buffer, an array or a tensor, or a list of those as its pieces."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Any: ...


class _PerProcess(Generic[T]):
    """A value that is made again after a fork, since its threads do not survive one."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made = (os.getpid(), make())

    def get(self) -> T:
        if self._made[0] != os.getpid():
            self._made = (os.getpid(), self._make())
        return self._made[1]


class Client:
    """Keeps connections to a node. Any thread, and any forked child, may use it.

    `server` and `token_file` default to `KVDOCK_SERVER` and `KVDOCK_TOKEN_FILE`, and then to the
    node that `kvdockd` runs here with no flags. It connects on first use, so the node may be down.
    `timeout` is the seconds that a call may take, and `lanes` how many can move bytes at once.
    `link` forces "tcp", "shm", "rdma" or "doca"; it defaults to `KVDOCK_LINK`, and then to "auto".
    """

    def __init__(
        self,
        server: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        *,
        timeout: float = 5.0,
        lanes: int | None = None,
        link: str | None = None,
    ) -> None:
        if not timeout > 0 or (lanes is not None and lanes < 1):
            raise ValueError("`timeout` and `lanes` must be above zero")
        first, pid = _native.Client(server, token_file, timeout, lanes, link), os.getpid()
        self._native = _PerProcess(lambda: first if os.getpid() == pid else first.reopen())
        self._timeout = timeout

    @property
    def tenant(self) -> str:
        """The tenant that the token names."""
        return self._native.get().tenant

    def namespace(
        self,
        identity: CacheIdentity | str,
        *,
        timeout: float | None = None,
        model_name: str | None = None,
    ) -> "Namespace":
        """The blocks of `identity`. With a mere name, change it whenever their meaning changes.

        `model_name` is what people call the model, for `kvdock tenant purge --model`. It is no part
        of any key.
        """
        seconds = self._timeout if timeout is None else timeout
        return Namespace(
            _PerProcess(lambda: self._native.get().namespace(identity, seconds, model_name))
        )

    def erase(self, cache_salts: Sequence[str | bytes]) -> None:
        """Erases the tenant's blocks of these end users, of every model and from every tier.

        Those are the blocks whose keys came from `Namespace.with_cache_salt`. Raises `kvdock.Error`
        unless no node can serve them again.
        """
        self._native.get().erase(_encoded(cache_salts))

    def link(self) -> str:
        """The link in use. Raises `kvdock.Error` if the node does not answer."""
        return self._native.get().link()

    def stats(self) -> dict[str, int]:
        """The tenant's counters. Raises `kvdock.Error` if the node does not answer."""
        return self._native.get().stats()


class Namespace:
    """The blocks of one identity, from `Client.namespace`.

    A key is a `BlockId`, or any `str` or `bytes` of the caller's own. No call raises because of the
    node: its report says what became of each block. None holds the GIL meanwhile.
    """

    def __init__(self, native: _PerProcess[_native.Namespace]) -> None:
        self._native = native

    def with_cache_salt(self, cache_salt: str | bytes) -> "Namespace":
        """The same namespace for one end user, whose blocks `Client.erase` can then find.

        No other salt gives the same ids. They work with any handle on this identity.
        """
        (salt,) = _encoded([cache_salt])
        return Namespace(_PerProcess(lambda: self._native.get().with_cache_salt(salt)))

    def chain(self, tokens: Sequence[int], extras: Sequence[str | bytes] = ()) -> list[BlockId]:
        """The ids of a prompt's full blocks. `extras` go into all of them."""
        as_list = getattr(tokens, "tolist", None)
        return self._native.get().chain(as_list() if as_list else tokens, _encoded(extras))

    def named_chain(
        self, names: Sequence[str | bytes], parent: BlockId | None = None
    ) -> list[BlockId]:
        """Ids for a run of blocks that the caller names. Each stands for all names up to it."""
        return self._native.get().named_chain(_encoded(names), parent)

    def lookup(self, keys: Iterable[Key]) -> Report:
        """Tells which blocks are cached now. One may be evicted before it is loaded."""
        return self._native.get().lookup(keys)

    def store(self, keys: Iterable[Key], blocks: Blocks) -> Report:
        """Stores blocks. One that is cached already stays as it is."""
        return self._native.get().store(keys, blocks)

    def load(self, keys: Iterable[Key], blocks: Blocks) -> Report:
        """Loads into buffers of exactly the blocks' sizes. After a miss a buffer holds anything."""
        return self._native.get().load(keys, blocks)

    def invalidate(self, keys: Iterable[Key]) -> Report:
        """Removes blocks."""
        return self._native.get().invalidate(keys)

    def retain(self, keys: Iterable[Key], seconds: float, session_id: str = "") -> Report:
        """Keeps blocks ahead of the tenant's others for a time. They need not be stored yet.

        To set a new end, retain them all again. An empty `session_id` stands for the last key.
        """
        return self._native.get().retain(keys, seconds, session_id)

    def pin(self, keys: Iterable[Key], session_id: str = "") -> Report:
        """Retains blocks until they are released, and ahead of those that are only retained."""
        return self._native.get().pin(keys, session_id)

    def release(self, keys: Iterable[Key] = (), session_id: str = "") -> Report:
        """Ends what `session_id` retains or pins, and has those blocks and `keys` evicted first."""
        return self._native.get().release(keys, session_id)

    def prefetch(self, keys: Iterable[Key]) -> Report:
        """Starts to bring blocks from flash or the cold tier into the node's memory."""
        return self._native.get().prefetch(keys)

    def start_lookup(self, keys: Iterable[Key]) -> Transfer:
        return Transfer(self._native.get().start_lookup(keys))

    def start_store(self, keys: Iterable[Key], blocks: Blocks) -> Transfer:
        return Transfer(self._native.get().start_store(keys, blocks))

    def start_load(self, keys: Iterable[Key], blocks: Blocks) -> Transfer:
        return Transfer(self._native.get().start_load(keys, blocks))

    def start_invalidate(self, keys: Iterable[Key]) -> Transfer:
        return Transfer(self._native.get().start_invalidate(keys))

    def start_refresh(self, keys: Iterable[Key]) -> Transfer:
        """A lookup that counts as a use of each block that it finds, so that it stays cached."""
        return Transfer(self._native.get().start_refresh(keys))

    def _start_reorder(self, keys: Iterable[Key]) -> Transfer:
        """Gives the order of a chain that overlapping calls have moved, so its tail goes first."""
        return Transfer(self._native.get().start_reorder(keys))

    def _as_replica(self) -> "Namespace":
        """For loads whose tokens the node counts for another rank's or group's load."""
        return Namespace(_PerProcess(lambda: self._native.get().as_replica()))

    def _start_store_with_crcs(
        self, keys: Iterable[Key], blocks: Blocks, crcs: Sequence[int]
    ) -> Transfer:
        """A store that takes each block's `zlib.crc32` from a device, and so reads no bytes."""
        return Transfer(self._native.get().start_store_with_crcs(keys, blocks, crcs))

    def _start_load_unverified(
        self, keys: Iterable[Key], blocks: Blocks, may_use_twins: bool
    ) -> Transfer:
        """A load whose blocks are "unverified", and so not ok, until `_verify` has passed them."""
        return Transfer(self._native.get().start_load_unverified(keys, blocks, may_use_twins))

    def _verify(self, report: Report, crcs: Sequence[int]) -> Report:
        """Settles that load by the `zlib.crc32` of each block's bytes, where they will be used."""
        return self._native.get().verify(report, crcs)

    def _start_reserve(self, keys: Iterable[Key], reserve_ms: int) -> Transfer:
        """A lookup of these keys says "busy" until that time has passed."""
        return Transfer(self._native.get().start_reserve(keys, reserve_ms))


def _encoded(names: Sequence[str | bytes]) -> list[bytes]:
    if isinstance(names, str | bytes):
        raise TypeError("give a list of names, even for one")
    return [name.encode() if isinstance(name, str) else name for name in names]
