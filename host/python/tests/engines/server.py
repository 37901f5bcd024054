"""vLLM's API server, started as the README says."""

import importlib.metadata
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

from engine import ENVIRONMENT

# For a model from `tiny`.
TINY = ("--skip-tokenizer-init", "--num-gpu-blocks-override=200")
# In the community's CPU wheel, `vllm serve` fails to find its own version.
_SERVE = (
    ("vllm.entrypoints.cli.main", "serve")
    if any(importlib.metadata.distributions(name="vllm"))
    else ("vllm.entrypoints.launchers.api_server.entry", "--model")
)


class Server:
    def __init__(self, model, transfer, *flags, environment=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        command = [sys.executable, "-m", *_SERVE, model, *flags]
        command += ["--host=127.0.0.1", f"--port={self._port}", "--dtype=float32"]
        command += ["--enforce-eager", "--max-model-len=2304", "--enable-prompt-tokens-details"]
        command += ["--kv-transfer-config", json.dumps(transfer)] if transfer else []
        environment = {**os.environ, **ENVIRONMENT, **(environment or {})}
        self._process = subprocess.Popen(command, env=environment, start_new_session=True)

    def ask(self, path, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/{path}", data, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(request, timeout=300).read()

    def generate(self, path, **body):
        """The reply's first choice, with its usage."""
        body = {"temperature": 0, "return_token_ids": True, **body}
        reply = json.loads(self.ask(f"v1/{path}", body))
        cached = (reply["usage"]["prompt_tokens_details"] or {"cached_tokens": 0})["cached_tokens"]
        return {**reply, **reply["choices"][0], **reply["usage"], "cached": cached}

    def metric(self, name, *labels):
        lines = self.ask("metrics").decode().splitlines()
        named = (line for line in lines if line.startswith(f"vllm:{name}{{"))
        own = [line for line in named if all(label in line for label in labels)]
        assert own, f"there is no metric {name}"
        return sum(float(line.split()[-1]) for line in own)

    def __enter__(self):
        while self._process.poll() is None:
            try:
                self.ask("health")
                return self
            except OSError:
                time.sleep(0.2)
        raise AssertionError("the server did not start")

    def __exit__(self, *_):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
