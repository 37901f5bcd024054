"""Two real vLLMs, each with a real LMCache server of its own, that share only a kvdock node."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy
import pytest
import tiny
from engine import Engine, prompt, scale_weights
from lmcache_server import QUIET, Server, connector
from neighbour import together
from support import Node, wait_until

# Two chunks of 256 tokens, and some more.
LENGTH, CHUNKS, HIT = 600, 2, 512
ARGUMENTS = {**tiny.ARGUMENTS, "enable_lora": True, "enable_prompt_embeds": True}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lmcache")
    model = tiny.model(folder / "model")
    # The same files under another name.
    copy = shutil.copytree(model, folder / "copy")
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        node = stack.enter_context(Node(folder / "node"))
        servers = [stack.enter_context(Server(node, shares)) for shares in (True, False)]

        def start(path, config):
            return stack.enter_context(Engine(path, QUIET, kv_transfer_config=config, **ARGUMENTS))

        configs = (
            together([connector(servers[0].address)]),
            connector(servers[1].address, timeout=3),
        )
        writer, reader = threads.map(start, (model, copy), configs)
        yield SimpleNamespace(node=node, servers=servers, writer=writer, reader=reader)


def save(rig, asked, **options):
    """The writer's answer, once its chunks have reached the node."""
    before = rig.node.stat("blocks")
    answer = rig.writer.ask_kvdock(asked, **options)
    assert answer.cached == 0
    wait_until(lambda: rig.node.stat("blocks") == before + CHUNKS)
    return answer


def check(engine, asked, right, cached, **options):
    answer = engine.ask_kvdock(asked, **options)
    assert answer.cached == cached
    assert answer.agrees_with(right)


def test_an_engine_loads_what_another_servers_engine_saved(rig):
    asked, before = prompt(1, LENGTH), rig.node.stat("get.ok")
    right = save(rig, asked)
    check(rig.writer, asked, right, HIT)
    assert rig.node.stat("get.ok") == before
    check(rig.reader, asked, right, HIT)
    assert rig.node.stat("get.ok") == before + CHUNKS


def test_a_load_can_begin_inside_a_chunk(rig):
    asked = prompt(2, LENGTH)
    right = save(rig, asked)
    rig.reader.ask_kvdock(prompt(2, 200))
    before = rig.reader.metric("kvdock_hit_tokens")
    answer = rig.reader.ask(asked)
    assert answer.cached == HIT
    assert answer.agrees_with(right)
    assert HIT - 200 <= rig.reader.metric("kvdock_hit_tokens") - before < HIT


def test_a_lora_is_known_by_its_files(rig, tmp_path):
    def lora(number, path):
        return {"lora": {"lora_name": f"n{number}", "lora_int_id": number, "lora_path": str(path)}}

    asked = prompt(3, LENGTH)
    one, other = (tiny.adapter(tmp_path / str(seed), seed) for seed in (1, 2))
    base, with_one = save(rig, asked), save(rig, asked, **lora(1, one))
    with_other = save(rig, {**asked, "cache_salt": "cold"}, **lora(2, other))
    assert len({tuple(answer.logprobs) for answer in (base, with_one, with_other)}) == 3
    check(rig.reader, asked, with_one, HIT, **lora(2, shutil.copytree(one, tmp_path / "copy")))
    before = rig.node.stat("blocks")
    check(rig.reader, asked, with_other, 0, **lora(1, other))
    check(rig.reader, asked, base, HIT)
    wait_until(lambda: rig.node.stat("blocks") == before + CHUNKS)


def test_salts_and_embeddings_keep_prompts_apart(rig):
    # LMCache's own keys could not hold this salt.
    salted = [{**prompt(4, LENGTH), "cache_salt": f"{name}@example/1"} for name in "ab"]
    rows = numpy.random.default_rng(0).normal(size=(2, LENGTH, 128)).astype("float32")
    for one, other in (salted, [{"prompt_embeds": each} for each in rows]):
        right = save(rig, one)
        save(rig, other)
        check(rig.reader, one, right, HIT)


def test_old_kv_is_not_served_after_an_update_and_a_reset(rig):
    asked = prompt(7, LENGTH)
    old = save(rig, asked)
    rig.writer.on_workers(scale_weights)
    rig.writer.forget(reset_connector=True)
    new = rig.writer.ask(asked)
    assert new.cached == 0
    assert not new.agrees_with(old)
    check(rig.writer, asked, new, HIT)
    check(rig.reader, asked, old, HIT)


def test_a_dead_node_and_then_a_dead_server_are_misses(rig):
    asked = prompt(8, LENGTH)
    rig.node.kill()
    right = rig.reader.ask_kvdock(asked)
    assert right.cached == 0
    check(rig.reader, asked, right, HIT)
    rig.servers[1].kill()
    check(rig.reader, asked, right, 0)
