"""A real SGLang server on the CPU, with kvdock as its storage."""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import requests
import safetensors.torch
import torch

PAGE = 16
# The last token is always computed.
PROMPT, CACHED = 8 * PAGE + 1, 8 * PAGE
LORA = {"enable_lora": True, "lora_backend": "torch_native", "max_lora_rank": 8}
_PATIENCE = 180
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    # Otherwise pipeline stages look for an address with a route to the internet.
    "SGLANG_HOST_IP": "127.0.0.1",
}
_FLAGS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "dtype": "bfloat16",
    "admin_api_key": "test",
    "skip_tokenizer_init": True,
    "skip_server_warmup": True,
    "disable_overlap_schedule": True,
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "page_size": PAGE,
    "enable_hierarchical_cache": True,
    "hicache_ratio": 2,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "page_first_direct",
    "hicache_storage_prefetch_policy": "wait_complete",
}


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    # How many of the prompt's tokens came from the node.
    loaded: int

    def is_like(self, other):
        pairs = zip(self.logprobs, other.logprobs, strict=True)
        return self.tokens == other.tokens and all(abs(a - b) < 0.1 for a, b in pairs)


class StartError(Exception):
    """Has the server's log."""


def prompt(seed):
    return random.Random(seed).choices(range(10, 1000), k=PROMPT)


def adapter(folder, seed):
    """SGLang ignores an adapter on the values unless it is on the queries too."""
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    weights = {}
    for layer in range(4):
        for module, width in (("q_proj", 256), ("v_proj", 128)):
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            weights[f"{name}.lora_A.weight"] = torch.randn(8, 128) / 4
            weights[f"{name}.lora_B.weight"] = torch.randn(width, 8) / 4
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def extra_config(node, **settings):
    backend = {"module_path": "kvdock.sglang", "class_name": "KvdockStorage", "interface_v1": 1}
    where = {"server": node.address, "token_file": node.token_file, "timeout": 60}
    named = {"backend_name": "kvdock", "prefetch_threshold": PAGE}
    return json.dumps({**named, **backend, **where, **settings})


class Server:
    """`settings` go in the backend's extra config. With `None` there is no backend yet."""

    def __init__(self, node, model, settings=(), **flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url, self._log = f"http://127.0.0.1:{port}", node.directory / f"sglang-{port}.log"
        flags = {**_FLAGS, "model_path": model, "port": port, **flags}
        if settings is not None:
            flags["hicache_storage_backend"] = "dynamic"
            flags["hicache_storage_backend_extra_config"] = extra_config(node, **dict(settings))
        self._command = [sys.executable, str(Path(__file__).with_name("sglang_cpu.py"))]
        for name, value in flags.items():
            self._command += ["--" + name.replace("_", "-"), *[str(value)] * (value is not True)]
        # SGLang compiles its page hash on first use, with this environment's ninja.
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self._environment = os.environ | _ENVIRONMENT | {"PATH": path}

    def __enter__(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._environment
            )
        try:
            self._wait_until(lambda: "ready to roll" in self.log)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self._process.poll() is None:
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        self._process.kill()
        self._process.wait()
        print(self._last_words)

    def _wait_until(self, is_so):
        deadline = time.monotonic() + _PATIENCE
        while not is_so():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise StartError(self._last_words)
            time.sleep(0.05)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def _last_words(self):
        lines = self.log.splitlines()
        return "\n".join([line for line in lines if " - leaked " not in line][-60:])

    def call(self, path, method="POST", /, **body):
        url, headers = f"{self._url}/{path}", {"Authorization": f"Bearer {_FLAGS['admin_api_key']}"}
        reply = requests.request(method, url, json=body, headers=headers, timeout=_PATIENCE)
        assert reply.ok, reply.text
        return reply

    def flush(self):
        """Waits for the backups, and then empties SGLang's own tiers."""
        self.call("flush_cache?timeout=60")

    def generate(self, tokens, **request):
        sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        request |= {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True}
        reply = self.call("generate", **request).json()
        logprobs = [each[0] for each in reply["meta_info"]["output_token_logprobs"]]
        sources = reply["meta_info"].get("cached_tokens_details") or {}
        return Answer(reply["output_ids"], logprobs, sources.get("storage", 0))

    def ask(self, tokens, **request):
        """Afterwards the prompt's pages are on the node, and nowhere else."""
        answer = self.generate(tokens, **request)
        self.flush()
        return answer


def assert_caches_anew(server, asked, old):
    """The prompt's old pages are not loaded, and its new ones are."""
    first, second = server.ask(asked), server.ask(asked)
    assert (first.loaded, second.loaded) == (0, CACHED)
    assert second.is_like(first) and not first.is_like(old)
    return first
