"""A real LMCache server in a process of its own, with a kvdock node as its L2."""

import json
import os
import socket
import subprocess
import urllib.request
import uuid
from pathlib import Path

from support import command, wait_until

# LMCache reports its use to its makers unless it is told not to.
QUIET = {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_DISABLE_BANNER": "1"}


ADAPTERS = {
    "plugin": {"module_path": "kvdock.lmcache.l2", "class_name": "KvdockL2Adapter"},
    "native_plugin": {"module_path": "kvdock.lmcache", "class_name": "KvdockAdapter"},
}


def adapter_of(node, kind="plugin", **params):
    return {
        "type": kind,
        **ADAPTERS[kind],
        "adapter_params": {"server": node.address, "token_file": node.token_file, **params},
    }


def connector(address, **settings):
    return {
        "kv_connector": "KvdockLMCacheConnector",
        "kv_connector_module_path": "kvdock.lmcache.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"server": address, "skip_slow_loads": False, **settings},
    }


def own_connector(address):
    """LMCache's, and not kvdock's."""
    return {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"lmcache.mp.server_urls": address},
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(
        self,
        node,
        shares_memory=True,
        tokens_per_chunk=256,
        mode="engine_driven",
        gibibytes=0.25,
        has_l2=True,
    ):
        port, self._name = free_port(), f"kvdock-test-{uuid.uuid4().hex}"
        self._http_port = free_port()
        self.address, self._log = f"127.0.0.1:{port}", node.directory / f"{self._name}.log"
        flags = ["--host=127.0.0.1", f"--port={port}", f"--http-port={self._http_port}"]
        flags += ["--disable-metrics", f"--l1-size-gb={gibibytes}", "--eviction-policy=LRU"]
        flags += [f"--supported-transfer-mode={mode}", f"--chunk-size={tokens_per_chunk}"]
        flags += [f"--shm-name={self._name}", "--no-l1-use-lazy"] * shares_memory
        flags += ["--l2-adapter", json.dumps(adapter_of(node))] * has_l2
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [command("lmcache"), "server", *flags],
                env={**os.environ, **QUIET},
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return self._log.read_text()

    def _call(self, path, body=None):
        url, data = f"http://127.0.0.1:{self._http_port}/{path}", body and json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))

    def locked_chunks(self):
        return self._call("status")["storage_manager"]["l1_manager"]["read_locked_count"]

    def forget(self):
        """Empties the server's own memory, even of what a lookup has locked."""
        self._call("cache/clear", {"force": True})

    def kill(self):
        self._process.kill()
        self._process.wait()
        for segment in Path("/dev/shm").glob(f"*{self._name}*"):
            segment.unlink(missing_ok=True)

    def __enter__(self):
        try:
            wait_until(lambda: self._process.poll() is not None or "Uvicorn running" in self.log)
            assert self._process.poll() is None, f"status {self._process.returncode}: {self.log}"
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
