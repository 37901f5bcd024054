from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Any, final

from ._identity import CacheIdentity

class Error(Exception):
    """The client cannot be set up, or has no node."""

@final
class BlockId:
    """A block's key and its place in its chain."""

    @property
    def key(self) -> bytes: ...
    @property
    def depth(self) -> int: ...

@final
class Report:
    """The outcome of each block of a call, in the call's order."""

    def __bool__(self) -> bool:
        """Whether every block is ok."""

    @property
    def prefix(self) -> int:
        """How many blocks, from the first on, are ok."""

    @property
    def ok(self) -> list[bool]:
        """Whether each block was found, stored (now or before), removed, or loaded and verified."""

    @property
    def outcomes(self) -> list[str]:
        """Each block's outcome by name: "ok", "absent", "exists", "failed", and so on."""

    @property
    def lengths(self) -> list[int | None]:
        """The size of each block whose outcome is "ok"."""

    @property
    def on_its_way(self) -> list[bool]:
        """Whether a lookup has found each block absent, and the cold tier is bringing it back."""

    @property
    def error(self) -> str | None:
        """The cause, if a block is neither ok nor simply absent."""

@final
class SharedBuffer:
    """Zeroed, writable bytes that a node can copy to and from by itself, with no second copy."""

    def __new__(cls, size: int) -> SharedBuffer: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def reclaim(self) -> bool:
        """Whether calls can use it. Ask after a call has failed, and before filling it again."""

@final
class Queue:
    def fileno(self) -> int: ...
    def push(self, ticket: int) -> None: ...
    def drain(self) -> list[int]: ...

@final
class Transfer:
    def wait(self, seconds: float) -> Report | None: ...
    def cancel(self) -> None: ...
    def announce(self, queue: Queue, ticket: int) -> None: ...

@final
class Namespace:
    def chain(self, tokens: Sequence[int], extras: Sequence[bytes]) -> list[BlockId]: ...
    def named_chain(self, names: Sequence[bytes], parent: BlockId | None) -> list[BlockId]: ...
    def lookup(self, ids: Iterable[BlockId | str | bytes]) -> Report: ...
    def invalidate(self, ids: Iterable[BlockId | str | bytes]) -> Report: ...
    def store(self, ids: Iterable[BlockId | str | bytes], blocks: Any) -> Report: ...
    def load(self, ids: Iterable[BlockId | str | bytes], blocks: Any) -> Report: ...
    def start_lookup(self, ids: Iterable[BlockId | str | bytes]) -> Transfer: ...
    def start_invalidate(self, ids: Iterable[BlockId | str | bytes]) -> Transfer: ...
    def start_refresh(self, ids: Iterable[BlockId | str | bytes]) -> Transfer: ...
    def start_reserve(self, ids: Iterable[BlockId | str | bytes], reserve_ms: int) -> Transfer: ...
    def start_store(self, ids: Iterable[BlockId | str | bytes], blocks: Any) -> Transfer: ...
    def start_load(self, ids: Iterable[BlockId | str | bytes], blocks: Any) -> Transfer: ...

@final
class Client:
    def __new__(
        cls,
        server: str | None,
        token_file: str | PathLike[str] | None,
        timeout: float,
        lanes: int | None,
        link: str | None,
    ) -> Client: ...
    def reopen(self) -> Client: ...
    @property
    def tenant(self) -> str: ...
    def namespace(
        self, named: CacheIdentity | str, timeout: float, model_name: str | None
    ) -> Namespace: ...
    def link(self) -> str: ...
    def stats(self) -> dict[str, int]: ...

def run_command(command_line: Sequence[str]) -> int: ...
def run_node(command_line: Sequence[str]) -> int: ...
