"""All that the connector knows of LMCache's client. No name is read with a default.

LMCache is imported late, so that an engine without it starts with the cache off.
"""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

from ...vllm._support import UnsupportedError, cannot_cache

RELEASE = "0.5.7"
INSTEAD = "use KvdockConnector, which reaches the node without LMCache"
_BYTES_PER_TOKEN = 4
_POLL_SECONDS = 0.001


def check_release() -> None:
    try:
        version = metadata.version("lmcache")
    except metadata.PackageNotFoundError:
        version = "none"
    if version.split(".")[:3] != RELEASE.split("."):
        raise UnsupportedError(
            "release",
            f"this kvdock knows LMCache {RELEASE}, and the engine has {version}; "
            f"pip install 'lmcache=={RELEASE}.*'",
        )


def _client() -> Any:
    return import_module("lmcache.integration.vllm.vllm_multi_process_adapter")


@dataclass(frozen=True)
class Target:
    """The server, and how one engine presents itself there."""

    address: str
    timeout: float
    model_name: str
    tokens_per_block: int
    workers: int
    stages: int

    @property
    def url(self) -> str:
        return self.address if "://" in self.address else f"tcp://{self.address}"

    def arguments(self, rank: int) -> dict[str, Any]:
        return {
            "context": import_module("zmq").Context.instance(),
            "model_name": self.model_name,
            "vllm_block_size": self.tokens_per_block,
            "required_chunk_alignment": self.tokens_per_block,
            "parallel_strategy": _client().ParallelStrategy(
                # Every rank stores its own part, even where the ranks hold the same bytes.
                mla_only=False,
                vllm_world_size=self.workers,
                vllm_worker_id=rank,
                tp_size=self.workers // self.stages,
                pp_size=self.stages,
                # With several servers, ranks that hold different heads have the same keys.
                n_servers=1,
            ),
            "extra_config": {
                "lmcache.mp.mq_timeout": self.timeout,
                # In the other mode the server itself reads and writes the engine's blocks, and
                # after a stall it does so when they have gone to another request.
                "lmcache.mp.mp_transfer_mode": "engine_driven",
            },
        }

    def refusal(self) -> UnsupportedError:
        return UnsupportedError(
            "error",
            f"no LMCache server at {self.address} took the engine on within {self.timeout:g} s; "
            "start one there with --supported-transfer-mode engine_driven, then restart the engine",
        )


@dataclass(frozen=True)
class Prompt:
    """Blocks from a request's first on, as LMCache is told of them."""

    session: str
    salt: str
    tokens: bytes

    @classmethod
    def of(cls, session: str, salt: str, names: Sequence[bytes], tokens_per_block: int) -> "Prompt":
        """LMCache hashes only token ids, so each block's whole name is spread over its ids."""
        size = tokens_per_block * _BYTES_PER_TOKEN
        return cls(session, salt, b"".join(hashlib.shake_256(one).digest(size) for one in names))


class Lookups:
    """The scheduler's client. Any thread may call it, but only one at a time for a session."""

    def __init__(self, target: Target) -> None:
        self._timeout = target.timeout
        try:
            self._client = _client().LMCacheMPSchedulerAdapter([target.url], **target.arguments(0))
        except ConnectionError as error:
            raise target.refusal() from error
        self.tokens_per_chunk: int = self._client.lmcache_tokens_per_chunk

    def lock(self, prompt: Prompt) -> int:
        """Brings the longest cached prefix into the server's memory, and gives its tokens."""
        client, deadline = self._client, time.monotonic() + self._timeout
        try:
            if not client.maybe_submit_lookup_request(prompt.session, prompt.tokens, prompt.salt):
                raise ConnectionError("the LMCache server does not answer")
            while (tokens := client.check_lookup_result(prompt.session)) is None:
                if time.monotonic() > deadline:
                    raise TimeoutError("the LMCache server did not finish it in time")
                time.sleep(_POLL_SECONDS)
            return int(tokens)
        finally:
            client.cleanup_lookup_result(prompt.session)

    def unlock(self, prompt: Prompt, start: int, end: int) -> None:
        if start < end:
            self._client.free_lookup_locks(prompt.tokens, start, end, prompt.session, prompt.salt)

    def end(self, session: str) -> None:
        self._client.end_session(session)

    def close(self) -> None:
        self._client.shutdown()


class Copies:
    """A worker's client. When a copy returns, nothing touches its blocks any more."""

    def __init__(self, target: Target, rank: int, config: Any, layers: list[Any]) -> None:
        tensors = {str(number): layer for number, layer in enumerate(layers)}
        self.tokens_per_block = target.tokens_per_block
        try:
            hints = import_module("lmcache.integration.vllm.utils").vllm_layout_hints(config)
            transfers = import_module("lmcache.v1.multiprocess.transfer_context.base")
            slots = transfers.compute_kv_layout(tensors, layout_hints=hints)[0]
        except (NotImplementedError, ValueError) as error:
            raise cannot_cache(f"a layout that LMCache rejects ({error})", INSTEAD) from error
        if slots != target.tokens_per_block:
            raise cannot_cache("compressed or split blocks through LMCache", INSTEAD)
        try:
            self._client = _client().LMCacheMPWorkerAdapter(target.url, **target.arguments(rank))
            self._client.register_kv_caches(tensors, layout_hints=hints)
        except (ConnectionError, RuntimeError) as error:
            raise target.refusal() from error
        self.blocks_per_chunk: int = self._client.blocks_in_chunk

    def mark(self) -> Any:
        """From the engine's thread: what a copy must wait for on the device."""
        return self._client.create_recorded_event()

    def store(self, prompt: Prompt, first: int, block_ids: list[int], mark: Any) -> bool:
        """Stores whole chunks, from the block at position `first` on."""
        client, operation = self._client, self._operation(prompt, first, block_ids, 0)
        client.submit_store_request(prompt.session, operation, mark, prompt.salt)
        client.store_events.pop(prompt.session, None)
        # There is none while the server is down.
        future = client.store_futures.pop(prompt.session, None)
        return future is not None and bool(future.result())

    def load(self, prompt: Prompt, first: int, block_ids: list[int], mark: Any) -> bool:
        """Loads up to a chunk's end. The engine may already have the start of the first chunk."""
        client, skipped = self._client, first % self.blocks_per_chunk
        if not client.is_healthy:
            return False
        # LMCache wants ids for the skipped blocks too, and does not write to them.
        padded = [block_ids[0]] * skipped + block_ids
        operation = self._operation(prompt, first - skipped, padded, skipped)
        client.submit_retrieve_request(prompt.session, operation, mark, prompt.salt)
        client.retrieve_events.pop(prompt.session, None)
        future, _ = client.retrieve_futures.pop(prompt.session, (None, None))
        return future is not None and bool(future.result())

    def _operation(self, prompt: Prompt, first: int, block_ids: list[int], skipped: int) -> Any:
        size = self.tokens_per_block
        return _client().LoadStoreOp(
            token_bytes=prompt.tokens,
            block_ids=[block_ids],
            start=first * size,
            end=(first + len(block_ids)) * size,
            skip_first_n_tokens=skipped * size,
        )

    def close(self) -> None:
        self._client.shutdown()
