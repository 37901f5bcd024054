"""What is saved, and when, as steps go wrong or requests race. See `dry_model`."""

import contextlib
import itertools
import math
import random
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
from dry_engine import KINDS, DryEngine, drafting, patient
from dry_model import right_reply
from engine import tokens
from neighbour import MARK, beside
from support import Node, Proxy
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.engine.core import EngineCore

from kvdock import Namespace
from kvdock.vllm._insides import release

# So few blocks that requests preempt each other.
TIGHT = {
    **{"full": 40, "draft": 40, "neighbour": 40, "sliding": 60, "sparse": 20},
    **{"block_sparse": 10, "compressed": 700, "ring": 70, "latent_and_recurrent": 28},
}
either_scheduling = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


@either_scheduling
@pytest.mark.parametrize("is_first", [False, True], ids=["theirs first", "ours first"])
@pytest.mark.parametrize("loads_async", [False, True], ids=["in the step", "before it"])
def test_a_neighbours_failed_load_is_not_saved(model, node, is_async, is_first, loads_async):
    asked = [MARK, *tokens(1, 520)]
    both = beside(patient(node), is_first, loads_async)
    with DryEngine(model, both, async_scheduling=is_async, max_num_batched_tokens=300) as engine:
        # The second finds the first one's blocks in vLLM's cache before they have failed.
        engine.submit(asked[:290]), engine.submit(asked)
        engine.drain()
    with DryEngine(model, patient(node), async_scheduling=is_async) as engine:
        # Before 0.36 vLLM rewinds a request where it stands, and nothing more of it is saved.
        assert engine.ask(asked) >= 256 or not (loads_async or release.is_at_least("0.36"))


@either_scheduling
@pytest.mark.parametrize("fault", ["nans", "reported nans"])
def test_a_step_with_nans_is_not_saved_then_or_later(model, node, is_async, fault):
    asked, settings = tokens(1, 200), patient(node, lookup_timeout=1)
    with DryEngine(model, settings, async_scheduling=is_async) as engine:
        engine.runner.faults[engine.submit(asked)] = fault
        engine.drain()
        assert node.stat("put.ok") == 0
        engine.submit(asked + tokens(2, 100))
        # If vLLM has seen the NaNs, its own cache has lost them too, and this request was right.
        assert engine.ask_kvdock(asked + tokens(2, 100)) == (0 if fault == "nans" else 288)


def test_nans_in_fp8_are_not_saved(model, node):
    def quantise(config):
        config.cache_config.cache_dtype = "fp8"

    anywhere = mock.patch.object(CPUAttentionBackend, "supports_kv_cache_dtype", lambda _: True)
    with anywhere, DryEngine(model, patient(node), change=quantise) as engine:
        engine.runner.faults[engine.submit(tokens(1, 200))] = "nans"
        engine.drain()
        assert node.stat("put.ok") == 0
        assert [engine.ask_kvdock(tokens(2, 200)) for _ in range(2)] == [0, 192]


@pytest.mark.parametrize("kind", ["sparse", "latent_and_recurrent"])
def test_nans_that_the_pages_cannot_show_are_not_saved(model, node, kind):
    with DryEngine(model, patient(node), kind) as engine:
        engine.runner.faults[engine.submit(tokens(1, 200))] = "nans"
        engine.drain()
        assert node.stat("put.ok") == 0
        assert [engine.ask_kvdock(tokens(1, 200)) for _ in range(2)] == [0, 192]


def test_a_spoiled_request_holds_no_block_that_has_left_its_window(model, node):
    arguments = {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 90}
    with DryEngine(model, patient(node), "sliding", **arguments) as engine:
        engine.runner.faults[engine.submit(tokens(1, 2200))] = "reported nans"
        engine.drain()
        assert (engine.figures["preemptions"], node.stat("put.ok")) == (0, 0)


@either_scheduling
def test_a_step_whose_output_is_never_read_is_not_saved_then_or_later(model, node, is_async):
    """That is what vLLM does about a worker's fault that it can outlive."""
    asked = tokens(1, 200)
    with DryEngine(model, patient(node), async_scheduling=is_async) as engine:
        name = engine.submit(asked)
        engine.runner.faults[name] = "wrong"
        engine.runner.on_fault = lambda: engine.core.aborts_queue.put([name])
        engine.step_until(lambda: not engine.runner.faults)
        engine.abort(name)
        assert engine.ask(asked) == 0
        assert engine.ask_kvdock(asked) == 192


@either_scheduling
@pytest.mark.parametrize("kind", ["full", "sliding"])
def test_a_burst_loads_its_prefix_once(model, node, kind, is_async):
    prefix = tokens(1, 512)
    with DryEngine(model, patient(node), kind, async_scheduling=is_async) as engine:
        engine.ask([*prefix, 5])
        engine.forget()
        with engine.counting() as figures:
            asked = {engine.submit(one): one for n in range(32) for one in [prefix + tokens(n, 4)]}
        assert all(engine.replies[name] == right_reply(one, 4) for name, one in asked.items())
        assert (figures["hit_tokens"], figures["missed_tokens"]) == (512, 0)


@either_scheduling
def test_the_next_turn_waits_for_a_reply_that_is_still_being_saved(model, node, is_async):
    proxy, first, release = Proxy(node), tokens(1, 120), threading.Event()
    arguments = {"async_scheduling": is_async, "enable_prefix_caching": False}
    with DryEngine(model, patient(node, proxy.address), **arguments) as engine:
        proxy.on_bytes = lambda is_to_node, count: is_to_node and count > 5000 and release.wait()
        name = engine.submit(first, 50)
        engine.finish()
        assert len(engine.replies[name]) == 50 and node.stat("put.ok") == 0
        with engine.counting() as figures:
            lookups = node.stat("lookup.busy")
            engine.submit(first + engine.replies[name] + tokens(2, 9))
            engine.step_until(lambda: node.stat("lookup.busy") > lookups)
            release.set()
        assert figures["hit_tokens"] == 160


def test_an_engine_in_its_callers_process_saves_with_no_further_step(model, node):
    with DryEngine(model, patient(node), core=EngineCore) as engine:
        engine.submit(tokens(1, 120), 20)
        engine.finish()
        assert engine.core.reset_prefix_cache() and node.stat("blocks") == 4 * 2, "two pieces each"


def test_a_request_that_may_use_no_cache_is_no_miss(model, node):
    with DryEngine(model, patient(node)) as engine:
        engine.ask(tokens(1, 70), skip_reading_prefix_cache=True)
        assert engine.figures["missed_tokens"] == 0
        engine.ask(tokens(2, 70))
        assert engine.figures["missed_tokens"] == 64


@either_scheduling
@pytest.mark.parametrize("kind", [*KINDS, "draft", "neighbour"])
def test_random_traffic_stores_only_right_blocks(model, tmp_path, kind, is_async):
    """Under preemption, aborts, evictions, cut loads and resets."""
    chance = random.Random(f"{kind} {is_async}")
    scale = 4 if kind in ("compressed", "ring") else 1
    arguments = {
        "async_scheduling": is_async,
        "max_model_len": 700 * scale,
        "max_num_batched_tokens": 192 * scale,
        "num_gpu_blocks_override": TIGHT[kind],
        **(drafting(model) if kind == "draft" else {}),
    }
    with Node(tmp_path / "node", "64MiB" if scale == 1 else "256MiB") as node:
        proxy = Proxy(node)
        ours = patient(node, proxy.address)
        transfer = beside(ours) if kind == "neighbour" else ours
        state = kind if kind in KINDS else "full"
        with DryEngine(model, transfer, state, **arguments) as engine:
            asked = random_traffic(engine, proxy, chance, scale)
            # vLLM itself gives wrong tokens to those who share a neighbour's failed blocks.
            for name, prompt in asked.items() if kind != "neighbour" else ():
                assert engine.replies[name] == right_reply(prompt, len(engine.replies[name]))
            assert engine.figures["hit_tokens"] and engine.figures["preemptions"]
        proxy.pass_all()
        with DryEngine(model, ours, state, **arguments) as engine:
            assert sum(engine.ask_kvdock(prompt, 8) for prompt in asked.values()) > 0
            assert engine.off == ""


def random_traffic(engine, proxy, chance, scale):
    asked, starts = {}, [[MARK], [MARK + 1]]
    while len(asked) < 40:
        action = chance.random()
        if action < 0.1:
            start = chance.choice(starts)
            prompt = start[: chance.choice([len(start), chance.randint(1, len(start))])]
            prompt = (prompt + tokens(chance.random(), chance.randint(1, 300 * scale)))[
                : 600 * scale
            ]
            count = chance.randint(1, 70)
            asked[engine.submit(prompt, count)] = prompt
            starts.append(prompt + right_reply(prompt, count))
        elif action < 0.12 and asked:
            engine.abort(chance.choice(list(asked)[-4:]))
        elif action < 0.13:
            chance.choice([proxy.cut_loads, proxy.pass_all, proxy.pass_all])()
        elif action < 0.135:
            engine.forget()
        elif action < 0.15:
            # It preempts every request, and then refuses if any is loading.
            with contextlib.suppress(RuntimeError):
                engine.core.reset_prefix_cache(reset_running_requests=True)
        else:
            engine.step()
    engine.forget()
    assert engine.off == ""
    return asked


def test_a_prefix_that_vllm_has_itself_stays_cached(model, tmp_path):
    with Node(tmp_path / "small", "2MiB") as node, DryEngine(model, patient(node)) as engine:
        prefix = tokens(1, 128)
        engine.ask([*prefix, 5])
        rounds = 0
        while node.stat("evictions") < 3 * node.stat("blocks"):
            rounds += 1
            engine.ask(tokens(100 + rounds, 200))
            assert engine.ask([*prefix, 6]) == 0
        assert engine.ask_kvdock([*prefix, 7]) == 128


@pytest.mark.parametrize(("early_lookups", "hit"), [(5, 192), (math.inf, 0)])
def test_a_request_waits_for_the_cold_tier_but_not_for_ever(model, node, early_lookups, hit):
    asked, look_up, lookups = tokens(1, 200), Namespace.start_lookup, itertools.count()

    def restoring(cache, keys):
        if next(lookups) >= early_lookups:
            return look_up(cache, keys)
        report = SimpleNamespace(ok=[False] * len(keys), on_its_way=[True] * len(keys), error=None)
        return SimpleNamespace(wait=lambda: report)

    with DryEngine(model, patient(node, lookup_timeout=30 if hit else 0.2)) as engine:
        engine.ask(asked)
        with mock.patch.object(Namespace, "start_lookup", restoring):
            assert engine.ask_kvdock(asked) == hit
