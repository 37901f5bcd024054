"""The recipe of docs/engines.md, over HTTP."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

from engine import ENVIRONMENT, connector, prompt
from support import MODEL, wait_until


def test_a_served_model_hits_shows_it_in_metrics_and_outlives_its_node(node):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(path, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()

    def complete():
        body = {"prompt": prompt(1, 300)["prompt_token_ids"], "max_tokens": 6, "temperature": 0}
        return json.loads(ask("v1/completions", body))["choices"][0]["text"]

    def metric(name):
        lines = ask("metrics").decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    # The CPU wheel has another name, under which the `vllm` command cannot find its own version.
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", MODEL]
    command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--enforce-eager"]
    command += ["--max-model-len=1024", "--no-enable-prefix-caching"]
    command += ["--kv-transfer-config", json.dumps(connector(node.address, node))]
    server = subprocess.Popen(command, env={**os.environ, **ENVIRONMENT}, start_new_session=True)
    try:
        while True:
            assert server.poll() is None
            try:
                right = complete()
                break
            except OSError:
                time.sleep(0.5)
        wait_until(lambda: node.stat("blocks") == 2)
        assert complete() == right
        wait_until(lambda: metric("kvdock_hit_tokens_total") == 256)
        assert (metric("kvdock_load_seconds_count"), metric("kvdock_missed_tokens_total")) == (
            1,
            256,
        )
        node.kill()
        assert complete() == right
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
