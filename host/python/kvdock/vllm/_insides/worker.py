"""A worker's model, adapters and layers."""

import contextlib
import functools
import platform
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs

from ... import Share
from ..._model.config import plain
from .._support import cannot_cache
from . import release
from .cache import specs_of
from .heads import Heads, Layer, heads_of
from .hooks import wrap
from .request import Lora

_AroundMove = Callable[[Iterable[Any]], contextlib.AbstractContextManager[None]]


class Runner:
    """A worker's model runner."""

    def __init__(self, worker: Any) -> None:
        self._runner, self._config = worker.model_runner, worker.vllm_config

    def _models(self) -> list[Any]:
        """The model, and its draft."""
        models = (self._runner.get_model(), self._runner.get_draft_model())
        return [model for model in models if model is not None]

    def modules(self) -> Iterator[Any]:
        """Less an encoder's FP8 attention, whose only tensors are scales that each image sets."""
        modules = (module for model in self._models() for module in model.modules())
        return (module for module in modules if not vars(module).get("_fp8_dynamic_scale"))

    def hidden_weights(self) -> Iterator[Any]:
        """A CPU's kernels take matrices out of sight. A product with one depends on all of it."""
        for module in self.modules():
            if "cpu_linear" in vars(module) and not module.weight.numel():
                is_split = "input_size_per_partition" in vars(module)
                size = module.input_size_per_partition if is_split else module.input_size
                probe = torch.arange(size).sin().to(module.params_dtype)
                yield module.cpu_linear(probe[None], module.weight, None)

    def around_expert_moves(self, around: _AroundMove) -> None:
        """`around` is a method, and is given the tensors of a layer whose experts EPLB replaces."""
        if self._config.parallel_config.enable_eplb:
            _watchers_of_moves().append(weakref.WeakMethod(around))

    def count_nans(self) -> None:
        """Has vLLM report NaNs in the logits, as `VLLM_COMPUTE_NANS_IN_LOGITS` would."""
        if not release.is_at_least("0.34") and not self._config.use_v2_model_runner:
            vars(envs)["VLLM_COMPUTE_NANS_IN_LOGITS"] = True
        elif (sampler := self._runner.sampler) and not sampler.compute_nans:
            sampler.compute_nans = True

    def on_load_weights(self, notice: Callable[[], None]) -> None:
        for model in self._models():
            wrap(model, "load_weights", before=notice)

    def around_lora_loads(self, around: Callable[[Lora, Callable[[], Any]], Any]) -> None:
        if self._config.lora_config:
            manager = self._runner.lora_manager
            load = manager._load_adapter
            manager._load_adapter = lambda lora: around(Lora.of(lora), lambda: load(lora))


@functools.cache
def _watchers_of_moves() -> list[weakref.WeakMethod[_AroundMove]]:
    """EPLB writes experts in one function, whether it moves them in a step or beside the steps."""
    from vllm.distributed.eplb import eplb_state, rebalance_execute

    watchers: list[weakref.WeakMethod[_AroundMove]] = []

    def watched(move: Callable[..., None], expert_weights: Any, **more: Any) -> None:
        with contextlib.ExitStack() as stack:
            for around in filter(None, (watcher() for watcher in watchers)):
                stack.enter_context(around(expert_weights))
            move(expert_weights, **more)

    for module in (eplb_state, rebalance_execute):
        module.move_from_buffer = functools.partial(watched, module.move_from_buffer)
    return watchers


@dataclass(frozen=True)
class Layers:
    """What one worker holds of a cache group."""

    tensors: list[Any]
    blocks: int
    # All but the tensors' shapes that decides how a page is packed.
    packing: Any
    # The last layer whose pages are plain floats. A NaN in any layer reaches it.
    last_plain: Any | None
    stage: Share
    heads: Heads


def layers_of(
    runner: Runner, config: Any, kv_cache_config: Any, tensors: dict[str, Any], groups: list[int]
) -> dict[int, Layers]:
    from vllm.distributed import get_pp_group, get_tp_group

    modules, ranks = config.compilation_config.static_forward_context, get_tp_group()
    stage = Share(get_pp_group().rank_in_group, 1, get_pp_group().world_size)
    all_specs = [specs_of(group) for group in kv_cache_config.kv_cache_groups]
    # A layer that shares another's KV has that very tensor.
    grouped = {id(tensors[name]) for specs in all_specs for name in specs}
    for name, tensor in tensors.items():
        if id(tensor) not in grouped:
            raise cannot_cache(f"the state of layer {name}, which is in no cache group")
    if any(type(module).__name__ == "PrefillPrefixLMAttention" for module in modules.values()):
        raise cannot_cache("non-causal attention, whose KV depends on later tokens")
    families = [list(module.children()) for module in runner.modules()]
    siblings = {id(child): family for family in families for child in family}
    found = {}
    for number in groups:
        specs = all_specs[number]
        owners = {id(tensors[name]): name for name in reversed(specs)}
        if own := list(reversed(owners.values())):
            layers = [
                Layer(one, specs[one], tensors[one], module, siblings.get(id(module), []))
                for one in own
                for module in [modules[one]]
            ]
            heads = heads_of(layers, ranks.rank_in_group, ranks.world_size)
            views = (_as_floats(config, specs[name], tensors[name]) for name in own)
            floats = [view for view in views if view is not None]
            found[number] = Layers(
                tensors=[tensors[name] for name in own],
                blocks=kv_cache_config.num_blocks,
                packing=[
                    _device_kind(tensors[own[0]].device),
                    _policy(kv_cache_config.kv_cache_groups[number]),
                    heads.packing,
                ],
                last_plain=floats[-1] if floats else None,
                stage=stage,
                heads=heads,
            )
    return found


def _policy(group: Any) -> Any:
    return plain(group.manager_config.params) if release.is_at_least("0.35") else None


def _as_floats(config: Any, spec: Any, tensor: Any) -> Any | None:
    """`None` for a packed page, whose scales and padding may look like NaNs."""
    from vllm.platforms import current_platform

    if type(spec).__name__ == "MambaSpec" or spec.state_content_bytes is not None:
        return None
    if tensor.shape[-1] != spec.head_size + spec.head_size_v:
        return None
    if tensor.itemsize == 1 and spec.kv_quant_mode.name == "FP8_PER_TENSOR":
        is_wide = config.cache_config.cache_dtype == "fp8_e5m2"
        return tensor.view(torch.float8_e5m2 if is_wide else current_platform.fp8_dtype())
    return tensor if tensor.is_floating_point() and tensor.itemsize > 1 else None


def _device_kind(device: Any) -> Any:
    """Kernels pack a page to suit the instruction set, behind the same shape."""
    from vllm.platforms import current_platform

    if device.type != "cpu":
        return [device.type, str(current_platform.get_device_capability())]
    features = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    wide = ("amx", "avx512", "sve", "bf16", "i8mm")
    return [platform.machine(), [name for name in features if name.startswith(wide)]]
