"""A real model in a real vLLM, against a node that works, is slow, or dies."""

import threading
import time
from types import SimpleNamespace

import pytest
from engine import Engine, connector, kv_digests, prompt
from support import MODEL, Node, Proxy, wait_until

BLOCK, BLOCK_BYTES = 128, 5_898_240
# Prompts are computed in chunks, and four long ones do not fit at once.
TIGHT = {"max_num_batched_tokens": 512, "num_gpu_blocks_override": 24}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """The engine starts before its node has ever run, so there is not even a token."""
    node = Node(tmp_path_factory.mktemp("vllm") / "node", "512MiB")
    proxy = Proxy(node)
    settings = connector(proxy.address, node, timeout=60, skip_slow_loads=False)
    with Engine(MODEL, kv_transfer_config=settings, **TIGHT) as engine:
        without_node = engine.ask(prompt(0, 300))
        with node:
            yield SimpleNamespace(node=node, proxy=proxy, engine=engine, without_node=without_node)


@pytest.fixture
def engine(world):
    yield world.engine
    world.proxy.pass_all()
    # This fails if a block has leaked.
    world.engine.forget()


def cache_prompt(engine, asked):
    """Gives the right answer once kvdock serves the prompt, as it does soon after an outage."""
    right = engine.ask_cold(asked)
    wait_until(
        lambda: (
            engine.ask_kvdock(asked).cached == (len(asked["prompt_token_ids"]) - 1) // BLOCK * BLOCK
        )
    )
    engine.forget()
    return right


def test_an_engine_starts_with_no_node_and_uses_it_once_it_runs(world, engine):
    assert world.without_node.agrees_with(cache_prompt(engine, prompt(0, 300)))


def test_a_fresh_process_restores_the_very_bits_that_another_computed(world, engine):
    long, last = prompt(1, 2000), prompt(2, 300)
    with Engine(
        MODEL, kv_transfer_config=connector(world.node.address, world.node), **TIGHT
    ) as writer:
        assert writer.ask(long).cached == 0
        own_hit, [computed] = writer.ask(long), writer.on_workers(kv_digests)
        writer.ask(last, tokens=1)

    hits, loads = engine.metric("kvdock_hit_tokens"), engine.metric("kvdock_load_seconds")
    assert engine.ask_kvdock(long) == own_hit and own_hit.cached == 15 * BLOCK
    [restored] = engine.on_workers(kv_digests)
    assert len(restored) == 16 and set(restored) <= set(computed)
    assert engine.metric("kvdock_hit_tokens") == hits + 15 * BLOCK
    assert engine.metric("kvdock_load_seconds") == loads + 1
    assert engine.ask_kvdock(last).cached == 2 * BLOCK, "a save was lost when its engine exited"


def test_a_wholly_cached_prompt_leaves_a_block_to_compute(engine):
    asked = prompt(3, 3 * BLOCK)
    right = engine.ask(asked)
    hit = engine.ask_kvdock(asked)
    assert hit.cached == 2 * BLOCK and hit.agrees_with(right)


def test_the_next_turn_hits_on_the_generated_tokens_and_extends_a_local_hit(engine):
    first = prompt(4, 2 * BLOCK - 6)
    reply = engine.ask(first, tokens=12).tokens
    second = {"prompt_token_ids": first["prompt_token_ids"] + reply + [7] * 20}
    engine.forget()
    engine.ask({"prompt_token_ids": first["prompt_token_ids"][: BLOCK + 1]})
    hits = engine.metric("kvdock_hit_tokens")
    hit = engine.ask(second)
    assert (hit.cached, engine.metric("kvdock_hit_tokens") - hits) == (2 * BLOCK, BLOCK)
    assert hit.agrees_with(engine.ask_cold(second))


def test_a_node_that_dies_in_a_load_costs_no_token_then_or_later(world, engine):
    asked = prompt(5, 6 * BLOCK + 9)
    right, failures = cache_prompt(engine, asked), engine.metric("kvdock_failed_loads")
    world.proxy.after(3 * BLOCK_BYTES, to_node=False, act=lambda _: world.node.kill())
    assert engine.ask_kvdock(asked).agrees_with(right)
    assert engine.metric("kvdock_failed_loads") == failures + 1
    assert engine.ask_kvdock(asked).agrees_with(right)
    world.proxy.pass_all()
    world.node.start()
    cache_prompt(engine, asked)
    assert engine.ask_kvdock(asked).agrees_with(right)


def test_blocks_evicted_after_the_lookup_are_computed_once_and_saved_right(world, engine):
    asked = prompt(6, 3 * BLOCK + 9)
    right, failures = cache_prompt(engine, asked), engine.metric("kvdock_failed_loads")
    flood, lock, answered = world.node.client().namespace("flood"), threading.Lock(), [0]

    def evict_between_lookup_and_load(is_to_node, count):
        with lock:
            answered[0] += 0 if is_to_node else count
            # A reply takes 62 bytes for each block.
            if is_to_node and answered[0] >= 3 * 62:
                flood.store([str(n) for n in range(200)], [bytes(4 << 20)] * 200)
                answered[0] = -(1 << 60)

    world.proxy.on_bytes = evict_between_lookup_and_load
    assert engine.ask_kvdock(asked).agrees_with(right)
    assert engine.metric("kvdock_failed_loads") == failures + 1
    later = engine.ask_kvdock(asked)
    assert later.cached == 3 * BLOCK and later.agrees_with(right)


def test_a_load_that_always_fails_at_its_first_block_is_tried_once(world, engine):
    asked = prompt(7, 2 * BLOCK + 9)
    right, failures = cache_prompt(engine, asked), engine.metric("kvdock_failed_loads")

    world.proxy.cut_loads()
    assert engine.ask_kvdock(asked).agrees_with(right)
    assert engine.metric("kvdock_failed_loads") == failures + 1


def test_preemption_with_delayed_saves_stores_each_requests_own_kv(world, engine):
    prompts = [prompt(10 + n, 5 * BLOCK - 4) for n in range(6)]
    right = [engine.ask_cold(asked, tokens=16) for asked in prompts]
    cache_prompt(engine, prompt(9, BLOCK + 1))
    preemptions = engine.metric("num_preemptions")
    # Saves crawl at 10 MB/s, so blocks are wanted again long before they have been read.
    world.proxy.after(0, to_node=True, act=lambda count: time.sleep(count / 10e6))
    answers = engine.ask_all(prompts, tokens=16)
    world.proxy.pass_all()
    assert engine.metric("num_preemptions") > preemptions
    for asked, answer, expected in zip(prompts, answers, right, strict=True):
        later = engine.ask_kvdock(asked, tokens=16)
        assert answer.agrees_with(expected) and later.agrees_with(expected)
        assert later.cached == 4 * BLOCK


def test_an_abort_in_a_load_leaks_nothing_and_a_silent_node_stalls_nobody(world, engine):
    asked, other = prompt(20, 3 * BLOCK + 9), prompt(21, 2 * BLOCK + 9)
    right = cache_prompt(engine, asked)
    is_loading, release = threading.Event(), threading.Event()
    world.proxy.after(BLOCK_BYTES, to_node=False, act=lambda _: (is_loading.set(), release.wait()))
    request = engine.submit(asked)
    assert is_loading.wait(60)
    engine.abort(request)
    meanwhile = engine.ask(other)
    release.set()
    assert meanwhile.agrees_with(engine.ask_cold(other))
    assert engine.ask_kvdock(asked).agrees_with(right)
    wait_until(lambda: world.node.stat("pinned_bytes") == 0)


def test_a_load_that_is_slower_than_computing_is_cut_short_and_then_skipped(world):
    asked = prompt(22, 4 * BLOCK + 9)
    with Engine(
        MODEL, kv_transfer_config=connector(world.proxy.address, world.node, timeout=60)
    ) as engine:
        # The first prompt also pays for warming up.
        engine.ask_cold(asked)
        right = engine.ask(asked)
        engine.forget()
        # At 200 kB/s the load would take two minutes.
        world.proxy.after(0, to_node=False, act=lambda count: time.sleep(count / 200e3))
        assert engine.ask_kvdock(asked).agrees_with(right)
        assert (engine.metric("kvdock_failed_loads"), engine.metric("kvdock_skipped_loads")) == (
            1,
            0,
        )
        assert engine.ask_kvdock(asked).agrees_with(right)
        assert (engine.metric("kvdock_failed_loads"), engine.metric("kvdock_skipped_loads")) == (
            1,
            1,
        )
        world.proxy.pass_all()
