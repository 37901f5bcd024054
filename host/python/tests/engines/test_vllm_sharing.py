"""What must never share blocks, in a running engine."""

import shutil

import pytest
import tiny
import torch
from engine import Engine, connector, load_embeddings, prompt, scale_weights
from support import Node

HIT = 256


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharing")


@pytest.fixture(scope="module")
def start(folder):
    with Node(folder / "node") as node:
        settings = connector(node.address, node, skip_slow_loads=False, lookup_timeout=30)
        yield lambda model, **more: Engine(
            model, kv_transfer_config=settings, **tiny.ARGUMENTS, **more
        )


@pytest.fixture(scope="module")
def engine(folder, start):
    with start(tiny.model(folder / "model"), enable_lora=True, enable_prompt_embeds=True) as engine:
        yield engine


def test_salts(engine):
    asked = prompt(1, 300)
    salted = [{**asked, "cache_salt": salt} for salt in "ab"]
    hits = [engine.ask_kvdock(each).cached for each in [asked, *salted, asked, *salted]]
    assert hits == [0, 0, 0, HIT, HIT, HIT]


def test_prompt_embeddings(engine):
    first = torch.randn(300, 128)
    second = first.clone()
    second[130, 0] += 1
    asked = [{"prompt_embeds": embeddings.numpy()} for embeddings in (first, second, first)]
    assert [engine.ask_kvdock(each).cached for each in asked] == [0, 128, HIT]


def test_adapters_go_by_content_and_not_by_name(engine, folder):
    asked = prompt(2, 300)
    one, two = (tiny.adapter(folder / f"adapter{seed}", seed) for seed in (1, 2))
    copy = str(shutil.copytree(one, folder / "copy"))
    loras = [
        {"lora_name": "same", "lora_int_id": n, "lora_path": path}
        for n, path in enumerate([one, two, copy], 1)
    ]
    base, *tuned = (engine.ask_kvdock(asked, lora=lora) for lora in [None, *loras])
    assert [answer.cached for answer in (base, *tuned)] == [0, 0, 0, HIT]
    assert tuned[2].agrees_with(tuned[0]) and not tuned[1].agrees_with(tuned[0])


@pytest.mark.parametrize("was_used", [True, False])
def test_an_adapter_whose_files_are_replaced_saves_nothing_under_the_new_content(
    engine, folder, was_used
):
    number, asked = 10 + 2 * was_used, prompt(3 + was_used, 300)
    path = folder / f"replaced{number}"
    lora = {"lora_name": f"r{number}", "lora_int_id": number, "lora_path": tiny.adapter(path, 3)}
    engine.ask(prompt(9, 300), lora=lora) if was_used else engine.preload(lora)
    tiny.adapter(path, 4)
    # vLLM still computes with the weights that it loaded.
    engine.ask_kvdock(asked, lora=lora)
    honest = {"lora_name": "honest", "lora_int_id": number + 1, "lora_path": str(path) + "-copy"}
    shutil.copytree(path, honest["lora_path"])
    assert engine.ask_kvdock(asked, lora=honest).cached == 0


def test_an_adapter_that_replaces_another_at_its_path_takes_up_none_of_its_kv(engine, folder):
    asked, path = prompt(7, 300), folder / "reused"
    old = {"lora_name": "reused", "lora_int_id": 20, "lora_path": tiny.adapter(path, 5)}
    engine.preload(old)
    new = {**old, "lora_int_id": 21, "lora_path": tiny.adapter(path, 6)}
    # vLLM's own cache cannot tell the two apart.
    engine.ask(asked, lora=new)
    honest = {"lora_name": "honest", "lora_int_id": 22, "lora_path": str(path) + "-copy"}
    shutil.copytree(path, honest["lora_path"])
    assert engine.ask_kvdock(asked, lora=honest).cached == 0


def test_weights_that_change_online(folder, start):
    asked, later = prompt(5, 300), prompt(6, 300)
    original, other = tiny.model(folder / "original"), tiny.model(folder / "other", seed=1)
    with start(original) as engine:
        before = engine.ask(asked)
        assert engine.ask_kvdock(asked).cached == HIT

        engine.on_workers(scale_weights)
        changed = engine.ask_kvdock(asked)
        assert changed.agrees_with(engine.ask_cold(asked)) and not changed.agrees_with(before)
        assert [engine.ask_kvdock(later).cached for _ in range(2)] == [0, HIT]

        engine.on_workers(load_embeddings, other)
        reloaded = [engine.ask_kvdock(asked) for _ in range(2)]
        assert [answer.cached for answer in reloaded] == [0, HIT]
        assert reloaded[1].agrees_with(reloaded[0]) and not reloaded[0].agrees_with(changed)

        engine.on_workers(load_embeddings, original)
        engine.on_workers(scale_weights, 0.5)
        engine.sleep_and_wake()
        again = engine.ask_kvdock(asked)
        assert again.cached == HIT and again.agrees_with(before)

    # The same files elsewhere are the same weights, and nothing wrong was saved under their name.
    with start(shutil.copytree(original, folder / "moved")) as engine:
        hit = engine.ask(asked)
        assert hit.cached == HIT and hit.agrees_with(before)
        assert engine.ask(later).cached == 0
