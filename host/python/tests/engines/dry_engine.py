"""vLLM's real engine core and scheduler over `dry_model`, in this process, one step at a time."""

import contextlib
import copy
import itertools
import os
import queue
import time
from collections import Counter
from unittest import mock

from dry_model import right_reply
from engine import DEFAULTS, ENVIRONMENT, connector
from support import PATIENCE
from vllm import EngineArgs, SamplingParams, envs
from vllm.config import KVTransferConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.executor import Executor
from vllm.v1.request import Request

from kvdock.vllm._insides import release

# Each kind of state in `dry_model`, with the arguments that its models use.
KINDS = {
    "full": {},
    "sliding": {},
    "sparse": {"block_size": 64},
    "block_sparse": {"block_size": 128},
    "compressed": {"block_size": 256, "num_gpu_blocks_override": 3000},
    "ring": {"block_size": 256},
    "latent_and_recurrent": {"block_size": 64, "mamba_block_size": 64},
}


def patient(node, address=None, **settings):
    """A step takes no time here, so any load would seem slow."""
    settings = {"skip_slow_loads": False, "lookup_timeout": 30, "timeout": 30, **settings}
    return connector(address or node.address, node, **settings)


def drafting(model):
    return {"speculative_config": {"method": "eagle", "model": model, "num_speculative_tokens": 3}}


class ServedCore(EngineCoreProc):
    """What an API server talks to, less the sockets."""

    def __init__(self, *arguments):
        self.input_queue, self._deferred_inputs = queue.Queue(), []
        EngineCore.__init__(self, *arguments)


class DryEngine:
    def __init__(self, model, transfer, kind="full", *, core=ServedCore, change=None, **arguments):
        variables = {**ENVIRONMENT, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        variables |= arguments.pop("environment", {})
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(mock.patch.dict(os.environ, variables))
        self._cleanup.callback(envs.disable_envs_cache)
        self._cleanup.callback(ensure_kv_transfer_shutdown)
        is_async = arguments.pop("async_scheduling", False)
        arguments = {
            **DEFAULTS,
            "dtype": "bfloat16",
            "skip_tokenizer_init": True,
            "block_size": 32,
            "num_gpu_blocks_override": 1000,
            "enable_prefix_caching": True,
            **KINDS.get(kind, {}),
            **arguments,
        }
        if kind == "latent_and_recurrent" and not release.is_at_least("0.35"):
            arguments["mamba_cache_mode"] = "align"
        config = EngineArgs(
            model=model,
            kv_transfer_config=transfer and KVTransferConfig(**transfer),
            worker_cls="dry_model.Worker",
            additional_config={"kind": kind},
            **arguments,
        ).create_engine_config()
        # vLLM allows neither this on a CPU, nor what `change` asks for.
        config.scheduler_config.async_scheduling = is_async
        if change:
            change(config)
        self._numbers, self.figures, self.off = itertools.count(), Counter(), None
        self.replies, self.params, self._unfinished = {}, {}, set()
        try:
            self.core = core(config, Executor.get_class(config), True)
        except BaseException:
            self._cleanup.callback(cleanup_dist_env_and_memory)
            self._cleanup.close()
            raise
        self._cleanup.callback(self.core.shutdown)

    @property
    def runner(self):
        return self.core.model_executor.driver_worker.model_runner

    def submit(self, prompt, count=4, salt=None, params=None, request=None, **sampling):
        """`params` are its `kv_transfer_params`, and `request` has its other fields."""
        name = str(next(self._numbers))
        extra = {"kv_transfer_params": copy.deepcopy(params)} if params else None
        sampling = SamplingParams(max_tokens=count, ignore_eos=True, extra_args=extra, **sampling)
        fields = {"block_hasher": self.core.request_block_hasher, **(request or {})}
        self.core.add_request(
            Request(name, list(prompt), sampling, None, cache_salt=salt, **fields)
        )
        self.replies[name] = []
        self._unfinished.add(name)
        return name

    def abort(self, name):
        self.core.abort_requests([name])
        self._unfinished.discard(name)

    def step(self):
        outputs, has_run = self.core.step_fn()
        self.core.post_step(has_run)
        for batch in (outputs or {}).values():
            for output in batch.outputs:
                self.replies[output.request_id] += output.new_token_ids
                events = [event.type.name for event in output.events or []]
                self.figures["preemptions"] += events.count("PREEMPTED")
                if output.finished:
                    self.params[output.request_id] = output.kv_transfer_params
                    self._unfinished.discard(output.request_id)
            if stats := batch.scheduler_stats:
                self._count(stats)

    def _count(self, stats):
        data = stats.kv_connector_stats or {}
        # A `MultiConnector` files them under each child's name.
        data = dict(next((data[name] for name in data if name.startswith("Kvdock")), data))
        data.pop("load_seconds", None)
        for reason in data.pop("off", []):
            self.off = reason
        self.figures.update(data)
        if drafts := stats.spec_decoding_stats:
            self.figures.update(
                drafted=drafts.num_draft_tokens, accepted=drafts.num_accepted_tokens
            )

    def step_until(self, is_so):
        deadline = time.monotonic() + PATIENCE
        while not is_so():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()

    def finish(self):
        self.step_until(lambda: not self._unfinished)

    def drain(self):
        """Runs as a server would until it has nothing to do, which includes its saves."""
        self.finish()
        self.step_until(
            lambda: not self.core.scheduler.has_requests() and not self.core.batch_queue
        )

    def ask(self, prompt, count=4, weights=0, **options):
        """Checks the reply, and gives the number of tokens that were loaded."""
        with self.counting() as figures:
            name = self.submit(prompt, count, **options)
        assert self.replies[name] == right_reply(prompt, count, weights)
        return figures["hit_tokens"]

    def ask_kvdock(self, prompt, *arguments, **options):
        self.forget()
        return self.ask(prompt, *arguments, **options)

    @contextlib.contextmanager
    def counting(self):
        """What the figures gain until the engine has drained."""
        before, gained = self.figures.copy(), Counter()
        yield gained
        self.drain()
        gained.update(self.figures - before)

    def forget(self):
        self.drain()
        assert self.core.reset_prefix_cache(), "a block has leaked"
        self.core.model_executor.collective_rpc(_wipe)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()


def _wipe(worker):
    for tensor in worker.model_runner.kv_caches:
        tensor.zero_()
