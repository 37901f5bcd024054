"""A real vLLM in a process of its own. `serve` is that process."""

import hashlib
import os
import random
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from support import wait_until

_HERE = Path(__file__).parent
_CHOSEN_RELEASE = filter(None, [os.environ.get("PYTHONPATH")])
CORES = sorted(os.sched_getaffinity(0))[:2]
ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    # Left to itself vLLM takes more threads with a connector than without, which fakes a gain.
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
    "PYTHONPATH": os.pathsep.join([str(_HERE), str(_HERE.parent), *_CHOSEN_RELEASE]),
}
TWO_RANKS = {"VLLM_CPU_OMP_THREADS_BIND": f"{CORES[0]}|{CORES[-1]}"}
# What vLLM's proxy and llm-d's sidecar send to a prefill engine.
TO_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]),
}
# bfloat16 is several times slower on CPUs that lack it.
DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 2304,
    "disable_log_stats": False,
}


def connector(address, node, **settings):
    return {
        "kv_connector": "KvdockConnector",
        "kv_connector_module_path": "kvdock.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"server": address, "token_file": node.token_file, **settings},
    }


def tokens(seed, length):
    return random.Random(seed).choices(range(100, 1000), k=length)


def prompt(seed, length):
    return {"prompt_token_ids": tokens(seed, length)}


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cached: int

    @property
    def exactly(self):
        return self.tokens, self.logprobs

    def agrees_with(self, other):
        """For answers whose prompts were computed in other chunks, which rounds differently."""
        pairs = zip(self.logprobs, other.logprobs, strict=True)
        return self.tokens == other.tokens and all(
            abs(own - theirs) < 2e-3 for own, theirs in pairs
        )


class Engine:
    """Calls the methods of `Inside`, in the engine's process."""

    def __init__(self, model, environment=None, **arguments):
        self._pipe, theirs = Pipe()
        environment = {**os.environ, **ENVIRONMENT, **(environment or {})}
        if arguments.get("async_scheduling"):
            environment["PYTHONPATH"] += f"{os.pathsep}{_HERE / 'async_cpu'}"
        environment["PYTHONHASHSEED"] = str(random.randrange(1 << 30))
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"import engine; engine.serve({theirs.fileno()})"],
            env=environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()
        try:
            self.start(**{**DEFAULTS, "model": str(model), **arguments})
        except BaseException:
            self.close()
            raise

    def __getattr__(self, method):
        def call(*arguments, **keywords):
            self._pipe.send((method, arguments, keywords))
            assert self._pipe.poll(600), f"the engine hung in {method}"
            result = self._pipe.recv()
            if isinstance(result, Exception):
                raise result
            return result

        return call

    def close(self):
        self._pipe.close()
        try:
            self._process.wait(60)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Inside:
    def start(self, **arguments):
        from vllm import LLM

        self.llm = LLM(**arguments)

    def ask_all(self, prompts, tokens=8, lora=None):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        greedy = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False
        )
        lora = lora and LoRARequest(**lora)
        results = self.llm.generate(prompts, greedy, lora_request=lora, use_tqdm=False)
        return [
            Answer(
                list(output.token_ids),
                [
                    each[token].logprob
                    for token, each in zip(output.token_ids, output.logprobs, strict=True)
                ],
                result.num_cached_tokens,
            )
            for result in results
            for output in result.outputs
        ]

    def ask(self, prompt, **options):
        if "prompt_embeds" in prompt:
            import torch

            # A tensor would cross the pipe as shared memory.
            prompt = {"prompt_embeds": torch.from_numpy(prompt["prompt_embeds"])}
        return self.ask_all([prompt], **options)[0]

    def ask_cold(self, prompt, **options):
        """The right answer: under a salt of its own, no cache can have any of it."""
        return self.ask({**prompt, "cache_salt": str(random.random())}, **options)

    def ask_kvdock(self, prompt, **options):
        """With nothing left in the engine, so that whatever is not computed was loaded."""
        self.forget()
        self.on_workers(wipe_kv)
        return self.ask(prompt, **options)

    def time_to_first_token(self, prompt):
        started = time.perf_counter()
        answer = self.ask(prompt, tokens=1)
        return time.perf_counter() - started, answer.cached

    def forget(self, **options):
        """Clears the engine's own cache. That waits for saves, which hold blocks."""
        wait_until(lambda: self.llm.reset_prefix_cache(**options))

    def sleep_and_wake(self):
        self.llm.sleep(level=1)
        self.llm.wake_up()

    def submit(self, prompt):
        from vllm import SamplingParams

        return self.llm.llm_engine.add_request(str(random.random()), prompt, SamplingParams())

    def preload(self, lora):
        from vllm.lora.request import LoRARequest

        self.llm.llm_engine.add_lora(LoRARequest(**lora))

    def abort(self, request_id):
        self.llm.llm_engine.abort_request([request_id], internal=True)

    def on_workers(self, method, *arguments, **keywords):
        return self.llm.collective_rpc(method, args=arguments, kwargs=keywords)

    def metric(self, name):
        metrics = (metric for metric in self.llm.get_metrics() if metric.name == f"vllm:{name}")
        return sum(metric.count if hasattr(metric, "count") else metric.value for metric in metrics)


def is_scheduling_async(worker):
    return worker.vllm_config.scheduler_config.async_scheduling


def kv_digests(worker):
    """A digest of every block in the worker's pool, over all layers."""
    import torch

    layers = worker.model_runner.kv_caches
    pages = (torch.stack([layer[block] for layer in layers]) for block in range(len(layers[0])))
    return [
        hashlib.sha256(page.view(torch.uint8).numpy()).hexdigest() for page in pages if page.any()
    ]


def wipe_kv(worker):
    """Leaves nothing that could stand in for a block that was never loaded."""
    import torch

    with torch.inference_mode():
        for layer in worker.model_runner.kv_caches:
            for tensor in layer if isinstance(layer, list | tuple) else [layer]:
                tensor.zero_()


def serve(descriptor):
    pipe, inside = Connection(descriptor), Inside()
    while True:
        try:
            method, arguments, keywords = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(getattr(inside, method)(*arguments, **keywords))
        except Exception as error:
            pipe.send(RuntimeError(repr(error)))


def scale_weights(worker, factor=2):
    worker.get_model().model.layers[1].input_layernorm.weight.data.mul_(factor)


def load_embeddings(worker, folder):
    """A CPU's kernels have packed the matrices, which cannot be loaded again."""
    from safetensors.torch import load_file

    name = "model.embed_tokens.weight"
    worker.get_model().load_weights([(name, load_file(f"{folder}/model.safetensors")[name])])


def warm_up(worker):
    """An eager engine on a CPU skips this, though it makes the buffers between pipeline stages."""
    worker.model_runner.profile_run()
