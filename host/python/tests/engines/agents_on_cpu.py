"""Runs `scripts/agents` on vLLM's CPU build: with no connector, with kvdock, and with LMCache.

Its arguments go to that script.
"""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import lmcache_server
from engine import connector, tokens
from server import Server
from support import MODEL, Node

SCRIPT = Path(__file__).parents[4] / "scripts/agents"
# Four conversations grow to 1,700 tokens each, and the engine's own cache holds 2,560.
SIZES = ["--conversations=4", "--concurrency=4", "--turns=4", "--system-tokens=256"]
SIZES += ["--context-tokens=768", "--turn-tokens=128", "--reply-tokens=8"]
BLOCK_TOKENS, BLOCKS, GIBIBYTES = 128, 20, 1
# The load generator shares the engine's cores.
SIZES += ["--aiperf=--workers-max=1", "--aiperf=--record-processors=1"]


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        node = stack.enter_context(Node(Path(folder, "node"), f"{GIBIBYTES}GiB"))
        # LMCache at its best: its own connector, its shared memory, and chunks as fine as blocks.
        peer = stack.enter_context(
            lmcache_server.Server(
                node, tokens_per_chunk=BLOCK_TOKENS, gibibytes=GIBIBYTES, has_l2=False
            )
        )
        connectors = {
            "no connector": None,
            "kvdock": connector(node.address, node, token_file=node.add_tenant("agents")),
            "LMCache": lmcache_server.own_connector(peer.address),
        }
        flags = [f"--block-size={BLOCK_TOKENS}", f"--num-gpu-blocks-override={BLOCKS}"]
        environment = {**lmcache_server.QUIET, "VLLM_LOGGING_LEVEL": "ERROR"}
        servers = {}
        for name, transfer in connectors.items():
            servers[name] = Server(MODEL, transfer, *flags, environment=environment)
            stack.push(servers[name])
        for server in servers.values():
            server.__enter__().generate("completions", prompt=tokens(0, 300), max_tokens=2)
        urls = [f"{name}={server.url}" for name, server in servers.items()]
        tokenizer = Path(huggingface_hub.hf_hub_download(MODEL, "tokenizer.json")).parent
        names = [f"--model={MODEL}", f"--tokenizer={tokenizer}"]
        subprocess.run([SCRIPT, *urls, *names, *SIZES, *sys.argv[1:]], check=True)
        for name, server in servers.items():
            asked = server.metric("prompt_tokens_total")
            loaded = server.metric("external_prefix_cache_hits_total")
            print(f"{name}: loaded {loaded:,.0f} of {asked:,.0f} prompt tokens")
            assert (loaded > 0) == (connectors[name] is not None), f"{name} is not what it says"


if __name__ == "__main__":
    main()
