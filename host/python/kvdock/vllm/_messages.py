"""What the scheduler's half and the workers' halves tell each other."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

from .. import BlockId, CacheIdentity, Share


@dataclass(frozen=True)
class Scope:
    """The half of an identity that the scheduler knows: what computes the blocks."""

    trust_domain: str
    weights: str
    model_config: str
    tokenizer: str
    quantization: str | None
    adapter: str | None = None

    def identity_fields(self) -> dict[str, Any]:
        """Without what a subclass adds, which names no block."""
        return {own.name: getattr(self, own.name) for own in fields(Scope)}


@dataclass(frozen=True)
class Part:
    """The half that a worker knows: which bytes of one cache group it holds, and how."""

    group: int
    tokens_per_block: int
    block_bytes: int
    dtype: str
    layout: str
    layers: Share
    # The pieces that it holds of each block. The node stores each piece as a block of its own.
    heads: Share

    def identity(self, scope: Scope) -> CacheIdentity:
        return CacheIdentity(
            **scope.identity_fields(),
            cache_group=self.group,
            # A piece's share of the tokens, by which the node places chains and counts hits. It
            # would take a 1 for a block of unknown length. The layout has the true number.
            tokens_per_block=max(self.tokens_per_block // self.heads.total, 2),
            dtype=self.dtype,
            layout=self.layout,
            layers=self.layers,
            # All pieces are in one chain, so they have one identity, whoever holds them.
            heads=Share(0, 1, self.heads.total),
        )


@dataclass(frozen=True)
class AdapterFiles:
    """Which files a LoRA id and path stood for when its content was hashed."""

    aliases: tuple[int, str]
    signature: str


@dataclass
class Run:
    """Blocks of one cache group."""

    group: int
    # From a block's position in the prompt to the engine's id of it.
    blocks: dict[int, int]
    # Every block's name from the position `start` on, since a key stands for all before it.
    names: list[bytes]
    start: int = 0
    # Unless `start` is zero: for each of the workers' identities, the id that comes before.
    parents: dict[CacheIdentity, BlockId] = field(default_factory=dict)


@dataclass
class Job:
    # A load is named after its request.
    name: str
    scope: Scope
    adapter: AdapterFiles | None
    cache_salt: str
    runs: list[Run]
    # How long it may take before it is not worth finishing.
    seconds: float
    # Another engine waits for this save. It is tried again for `seconds`, and never cut short.
    is_handoff: bool = False


@dataclass(frozen=True)
class Timing:
    tokens: int
    started: float


@dataclass
class Step:
    timing: Timing
    loads: list[Job]
    saves: list[Job]
    # The group and id of blocks to zero before the step first writes to them.
    to_clear: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class StepResult:
    # The step's own, sent back so that the scheduler can time it.
    timing: Timing | None = None
    # How many workers have let go of each save's blocks.
    saved: Counter[str] = field(default_factory=Counter)
    # Bytes and seconds of each load.
    loads: list[tuple[int, float]] = field(default_factory=list)
    has_new_weights: bool = False

    def aggregate(self, other: "StepResult") -> "StepResult":
        return StepResult(
            self.timing or other.timing,
            self.saved + other.saved,
            self.loads + other.loads,
            self.has_new_weights or other.has_new_weights,
        )
