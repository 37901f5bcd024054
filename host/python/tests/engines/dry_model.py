"""A worker whose model keeps hashes in vLLM's own cache layers, for state that needs a GPU.

Each slot holds a hash of the tokens up to it. A step checks every slot that a real kernel would
read. If one is wrong, so is all that the step writes, and so is its token.
"""

import dataclasses
import functools
import inspect
import zlib
from types import SimpleNamespace
from typing import NamedTuple

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.kv_connector import get_kv_connector
from vllm.v1.worker.utils import allocate_kv_cache

WRONG_TOKEN = 1


def extend(hashes, tokens):
    for token in tokens:
        hashes.append(zlib.crc32(token.to_bytes(4, "little"), hashes[-1] if hashes else 0))
    return hashes


def token_after(prefix_hash, weights):
    return 2 + (prefix_hash + weights) % 997


def right_reply(prompt, count, weights=0):
    hashes, reply = extend([], prompt), []
    for _ in range(count):
        reply.append(token_after(hashes[-1], weights))
        extend(hashes, reply[-1:])
    return reply


class Reads(NamedTuple):
    """Which of its state a layer's kernel reads."""

    window: int | None = None
    # The tokens that one slot sums up.
    ratio: int = 1
    # The tokens of the unfinished slot of so many are in a ring.
    ring: int | None = None
    is_recurrent: bool = False
    is_draft: bool = False
    # The first of the rank's heads, which each hold hashes of their own.
    first_head: int = 0


class Recurrent(torch.nn.Module, MambaBase):
    mamba_type = MambaAttentionBackendEnum.SHORT_CONV

    def __init__(self, name, config):
        super().__init__()
        config.compilation_config.static_forward_context[name] = self

    def get_state_shape(self):
        return ((4, 64),)

    def get_state_dtype(self):
        return (torch.bfloat16,)


def adjust(layer):
    """A test can put here what a checkpoint would do to an attention layer."""


def attention(config, name, window=None, is_draft=False, heads=2, projection=QKVParallelLinear):
    cache, qkv = config.cache_config, projection(8, 32, 4, heads, bias=False)
    qkv.weight.data.zero_()
    own = qkv.num_kv_heads
    layer = Attention(
        own, 32, 1.0, cache_config=cache, per_layer_sliding_window=window, prefix=name
    )
    layer.is_draft_layer = is_draft
    adjust(layer)
    vars(layer)["parent"] = torch.nn.ModuleList([qkv, layer])
    first = get_tp_group().rank_in_group // qkv.num_kv_head_replicas * own
    return layer, Reads(window, is_draft=is_draft, first_head=first)


def latent(config, name, size=576, dtype=torch.bfloat16):
    """The indexer's class stands in for MLA's, which wants a kernel. Their specs are of a kind."""
    return DeepseekV32IndexerCache(size, dtype, name, config.cache_config), Reads()


def full(config, name):
    return [attention(config, name)]


def four_heads(config, name):
    return [attention(config, name, heads=4)]


def one_head(config, name):
    return [attention(config, name, heads=1)]


def own_order(config, name):
    """A model with a projection of its own, which gives the first heads to the last rank."""
    layer, reads = attention(config, name, projection=type("Own", (QKVParallelLinear,), {}))
    return [(layer, reads._replace(first_head=2 - layer.num_kv_heads - reads.first_head))]


def sliding(config, name):
    return [attention(config, name), attention(config, f"{name}.local", window=48)]


def sparse(config, name):
    """As DeepSeek V3.2 and GLM-5."""
    return [latent(config, name), latent(config, f"{name}.indexer", 132, torch.uint8)]


def block_sparse(config, name):
    """As MiniMax-M3."""
    from vllm.models.minimax_m3.common.indexer import MiniMaxM3IndexerCache

    index = MiniMaxM3IndexerCache(128, f"{name}.index", config.cache_config)
    return [attention(config, name), (index, Reads())]


def _compressed(config, name, ratio, **more):
    from vllm.models.deepseek_v4.attention import DeepseekV4IndexerCache
    from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache

    cache, half = config.cache_config, torch.bfloat16
    return [
        (DeepseekV4IndexerCache(512, half, name, cache, ratio), Reads(ratio=ratio)),
        (DeepseekV4SWACache(512, 128, half, f"{name}.swa", cache, **more), Reads(window=128)),
    ]


def compressed(config, name):
    """As DeepSeek V4: a slot for several tokens, with the compressor's state in a window."""
    from vllm.models.deepseek_v4.compressor import CompressorStateCache

    state = CompressorStateCache(2048, torch.float32, 4, f"{name}.compressor")
    return [*_compressed(config, name, 4), (state, Reads(window=8))]


def ring(config, name):
    """As DeepSeek V4.1: the compressor's state is in a ring, and a hit replays the window."""
    from vllm.models.deepseek_v41.compressor import CompressorStateCache

    state = CompressorStateCache(1024, torch.float32, f"{name}.compressor")
    return [*_compressed(config, name, 2, bounded_replay=True), (state, Reads(ring=2))]


def latent_and_recurrent(config, name):
    """As Kimi Linear."""
    state = Recurrent(f"{name}.linear", config)
    return [
        latent(config, name),
        (state, Reads(is_recurrent=True, first_head=get_tp_group().rank_in_group)),
    ]


def cross(config, name):
    from vllm.model_executor.layers.attention.cross_attention import CrossAttention

    layer = CrossAttention(2, 32, 1.0, cache_config=config.cache_config, prefix=f"{name}.cross")
    return [attention(config, name), (layer, None)]


class Model(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        make = globals()[config.additional_config["kind"]]
        layers = [one for n in range(2) for one in make(config, f"model.layers.{n}.attn")]
        if config.speculative_config:
            layers.append(attention(config, "model.layers.2.attn", is_draft=True))
        names = {id(one): name for name, one in _layers(config).items()}
        self.reads = {names[id(layer)]: reads for layer, reads in layers if reads}
        self.layers = torch.nn.ModuleList(vars(one).get("parent", one) for one, _ in layers)
        self.weights = torch.nn.ParameterList(torch.zeros(4096) for _ in range(5))
        self.experts = torch.nn.Parameter(torch.arange(4.0).repeat_interleave(512).view(4, -1))

    def load_weights(self, weights):
        for number, value in weights:
            self.weights[number].data.fill_(value)

    @property
    def name(self):
        """Experts count wherever they are."""
        return int(sum(one.data[0] for one in self.weights) + self.experts.data[:, 0].sum() - 6)


def _block_size(group):
    return (group if vllm.__version_tuple__ >= (0, 35) else group.kv_cache_spec).block_size


def _layers(config):
    return config.compilation_config.static_forward_context


@dataclasses.dataclass
class Sequence:
    tokens: list
    hashes: list
    prefill: int
    computed: int
    tables: list
    replay_start: int


class Cache:
    """One layer's tensor, as rows of bytes."""

    def __init__(self, name, tensor, group, block_size, reads):
        self.group, self.block_size, self.reads = group, block_size, reads
        self._slots = tensor.view(torch.uint8).transpose(1, 2)
        heads = range(reads.first_head, reads.first_head + tensor.shape[1])
        self._seeds = torch.tensor([[zlib.crc32(f"{name} {head}".encode())] for head in heads])

    def needs(self, sequence, start):
        """The positions before `start` whose slots are read."""
        reads, first = self.reads, 0
        if reads.is_recurrent:
            first = start - 1
        elif reads.ring:
            first = start - start % reads.ring
        elif reads.window:
            first = max(start - reads.window + 1, sequence.replay_start)
        return self._slot_ends(max(first, 0), start)

    def fills(self, start, end):
        if self.reads.is_recurrent:
            return [end - 1]
        return self._slot_ends(max(start, end - self.block_size) if self.reads.ring else start, end)

    def _slot_ends(self, start, end):
        return [at for at in range(start, end) if (at + 1) % self.reads.ratio == 0]

    def _index(self, sequence, positions):
        table, size = sequence.tables[self.group], self.block_size
        blocks = [table[0 if self.reads.ring else at // size] for at in positions]
        slots = [
            0 if self.reads.is_recurrent else at % size // self.reads.ratio for at in positions
        ]
        return blocks, slots

    def _rows(self, sequence, positions, weights):
        hashes = [sequence.hashes[at + self.reads.is_draft] for at in positions]
        steps = torch.arange(1, 1 + self._slots.shape[-1]) * 2654435761
        values = (torch.tensor(hashes)[:, None, None] ^ self._seeds) + weights
        # Six bits of a byte are never a NaN.
        return ((values * steps >> 24) & 63).to(torch.uint8)

    def is_right(self, sequence, start, weights):
        positions = self.needs(sequence, start)
        return not positions or torch.equal(
            self._slots[self._index(sequence, positions)], self._rows(sequence, positions, weights)
        )

    def write(self, sequence, positions, weights, has_nans=False):
        if positions:
            rows = self._rows(sequence, positions, weights)
            self._slots[self._index(sequence, positions)] = rows.fill_(255) if has_nans else rows


class Runner:
    """What the connector asks of vLLM's model runner, and the steps of the V2 runner."""

    def __init__(self, real, config):
        self._real, self._config, self._sequences = real, config, {}
        self.model, self._drafts = Model(config), {}
        self.sampler = SimpleNamespace(compute_nans=False)
        # Requests whose next step goes wrong, and how: "nans", "reported nans" or "wrong".
        self.faults, self.on_fault = {}, lambda: None

    def __getattr__(self, name):
        return getattr(self._real, name)

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def _init_kv_zero_meta(self):
        pass

    def shutdown(self):
        pass

    def initialize_kv_cache(self, kv_cache_config, **_):
        config = self._config
        layout = config.cache_config.get_resolved_kv_cache_layout()
        tensors = allocate_kv_cache(kv_cache_config, torch.device("cpu"), layout)
        self.kv_caches = list(tensors.values())
        self._caches = [
            Cache(name, tensors[name], number, _block_size(group), self.model.reads[name])
            for number, group in enumerate(kv_cache_config.kv_cache_groups)
            for name in group.layer_names
            if name in self.model.reads
        ]
        given = {"kv_cache_config": kv_cache_config, "kv_caches_dict": tensors}
        names = list(inspect.signature(get_kv_connector).parameters)[1:]
        self.kv_connector = get_kv_connector(config, *map(given.get, names))

    def execute_model(self, step, _):
        if hasattr(self.kv_connector, "handle_preemptions"):
            self.kv_connector.handle_preemptions(step)
        self._update(step)
        if not step.total_num_scheduled_tokens:
            return self.kv_connector.no_forward(step)
        self.kv_connector.pre_forward(step)
        ids, nans = list(step.num_scheduled_tokens), {}
        reported = ["reported nans", *["nans"] * self.sampler.compute_nans]
        if any(self.faults.get(one) in reported for one in ids):
            nans = {one: int(self.faults.get(one) in reported) for one in ids}
        sampled = [self._forward(one, step) for one in ids]
        self.kv_connector.finish_forward()
        places = {"req_id_to_index": {one: at for at, one in enumerate(ids)}}
        self._output = ModelRunnerOutput(
            req_ids=ids,
            sampled_token_ids=sampled,
            num_nans_in_logits=nans or None,
            kv_connector_output=self.kv_connector.post_forward(step.finished_req_ids),
            **(places if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__ else {}),
        )
        return None

    def sample_tokens(self, _):
        return self._output

    def take_draft_token_ids(self):
        drafts, self._drafts = self._drafts, {}
        return DraftTokenIds(list(drafts), list(drafts.values()))

    def _update(self, step):
        for new in step.scheduled_new_reqs:
            tokens, start = list(new.prefill_token_ids), new.num_computed_tokens
            tables = [list(table) for table in new.block_ids]
            self._sequences[new.req_id] = Sequence(
                tokens, extend([], tokens), len(tokens), start, tables, new.replay_start
            )
        old = step.scheduled_cached_reqs
        for name, computed, blocks in zip(
            old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True
        ):
            sequence = self._sequences[name]
            sequence.computed = min(sequence.computed, computed)
            for table, more in zip(sequence.tables, blocks or [], strict=False):
                table += more
        for tensor in self.kv_caches:
            tensor[step.new_block_ids_to_zero or []] = 0
        for copy in step.kv_cache_block_copies or []:
            for tensor in self.kv_caches:
                tensor[copy.dst_block_id] = tensor[copy.src_block_id]

    def _forward(self, name, step):
        sequence, weights = self._sequences[name], self.model.name
        fault, start = self.faults.pop(name, None), sequence.computed
        if fault:
            self.on_fault()
        drafted = len(step.scheduled_spec_decode_tokens.get(name, []))
        end = start + step.num_scheduled_tokens[name]
        known = max(sequence.prefill, start + 1)
        del sequence.tokens[known:], sequence.hashes[known:]
        # Before 0.36, a step that was under way when vLLM rewound a request still adds its token.
        spoiled = [WRONG_TOKEN] * (end - drafted - len(sequence.tokens))
        sequence.tokens += spoiled
        extend(sequence.hashes, spoiled)
        verdicts = [(one, one.is_right(sequence, start, weights)) for one in self._caches]
        is_right = _on_all_ranks(
            not fault and all(ok for c, ok in verdicts if not c.reads.is_draft)
        )
        is_draft_right = all(ok for _, ok in verdicts)
        # A right draft guesses all but its last token, and a wrong one none.
        accepted = max(drafted - 1, 0) if is_draft_right else 0
        sampled = []
        for _ in range(1 + accepted if end >= known else 0):
            sampled.append(token_after(sequence.hashes[-1], weights) if is_right else WRONG_TOKEN)
            sequence.tokens.append(sampled[-1])
            extend(sequence.hashes, sampled[-1:])
        sequence.computed = end - drafted + accepted
        # Rejected tokens leave their KV in the slots after the accepted ones.
        guessed = dataclasses.replace(sequence, hashes=sequence.hashes + [0] * (drafted + 1))
        for cache, was_right in verdicts:
            write = functools.partial(cache.write, guessed, has_nans=fault == "nans")
            write(cache.fills(start, sequence.computed), weights + (not (is_right and was_right)))
            if drafted:
                write(cache.fills(sequence.computed, end), weights + 1)
        if sampled and self._config.speculative_config:
            self._drafts[name] = [0] * self._config.speculative_config.num_speculative_tokens
        return sampled


def _on_all_ranks(is_so):
    if get_tp_group().world_size == 1:
        return is_so
    doubts = torch.tensor(int(not is_so))
    torch.distributed.all_reduce(doubts, group=get_tp_group().cpu_group)
    return not doubts


class Worker(CPUWorker):
    def load_model(self, **_):
        with set_current_vllm_config(self.vllm_config):
            self.model_runner = Runner(self.model_runner, self.vllm_config)

    def determine_available_memory(self):
        return 1 << 30

    def compile_or_warm_up_model(self):
        from vllm.v1.worker.worker_base import CompilationTimes

        return CompilationTimes(language_model=0, encoder=0)
