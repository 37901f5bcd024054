"""A running server never gets the pages of other weights, and shares those of the same."""

import base64
import pickle
import shutil
import threading

import pytest
import safetensors.torch
import tiny
from sglang_server import CACHED, LORA, Server, adapter, assert_caches_anew, extra_config, prompt
from support import PATIENCE, Node, Proxy, wait_until


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("sglang") / "node") as node:
        yield node


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [tiny.model(folder / str(seed), seed=seed) for seed in range(3)]


def tensors(file):
    named = list(safetensors.torch.load_file(file).items())
    return [base64.b64encode(pickle.dumps(named)).decode()]


def assert_erases_by_salt(node, one, two, asked):
    # SGLang escapes the second, since it starts like one of its own.
    salts = ["ann", "sglang-mm-v1:eve", "bob", None]
    for salt in salts:
        one.ask(asked, cache_salt=salt)
    assert [two.ask(asked, cache_salt=salt).loaded for salt in salts] == [CACHED] * 4
    node.client().erase(salts[:2])
    assert [two.ask(asked, cache_salt=salt).loaded for salt in salts] == [0, 0, CACHED, CACHED]


def test_an_erase_finds_what_went_through_host_buffers(node, models):
    with Server(node, models[0], hicache_host_memory_mode="buffer_only") as server:
        assert_erases_by_salt(node, server, server, prompt(21))


class TestTwoServers:
    """They have the same model and adapter, under other names, and differ in harmless ways."""

    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, node, models, tmp_path_factory):
        folder = tmp_path_factory.mktemp("copy")
        copy = shutil.copytree(models[0], folder / "model")
        for unread in ("README.md", "optimizer.pt", "pytorch_model.bin"):
            (copy / unread).write_text("never read")
        adapters = [adapter(folder / name, seed=1) for name in ("one", "two")]
        harmless = {"served_model_name": "alias", "context_length": 1024, "hicache_ratio": 3}
        shared = {"allocator": "shm"}
        with (
            Server(node, models[0], lora_paths=f"one={adapters[0]}", **LORA) as one,
            Server(node, copy, shared, lora_paths=f"two={adapters[1]}", **LORA, **harmless) as two,
        ):
            yield one, two

    def test_they_share(self, servers):
        computed, loaded = (server.ask(prompt(1)) for server in servers)
        assert (computed.loaded, loaded.loaded) == (0, CACHED) and loaded.is_like(computed)
        assert servers[1].ask(prompt(1), cache_salt="other").loaded == 0
        assert ["of the host pool with the node" in one.log for one in servers] == [False, True]

    def test_an_erase_takes_one_users_pages(self, node, servers):
        assert_erases_by_salt(node, *servers, prompt(20))

    def test_an_adapter_is_known_by_its_content(self, servers, tmp_path):
        one, two = servers
        base, first = one.ask(prompt(2)), one.ask(prompt(2), lora_path="one")
        shared = two.ask(prompt(2), lora_path="two")
        assert (first.loaded, shared.loaded) == (0, CACHED)
        assert shared.is_like(first) and not first.is_like(base)

        def load_and_ask(seed):
            path = adapter(tmp_path / "adapter", seed)
            two.call("load_lora_adapter", lora_name="new", lora_path=path)
            answer = two.ask(prompt(2), lora_path="new")
            two.call("unload_lora_adapter", lora_name="new")
            return answer

        assert load_and_ask(seed=1).loaded == CACHED
        replaced = load_and_ask(seed=2)
        assert replaced.loaded == 0 and not replaced.is_like(first)

    def test_what_leaves_the_weights_alone_keeps_the_pages(self, servers):
        one, _ = servers
        one.ask(prompt(3))
        one.call("pause_generation", mode="retract")
        one.call("continue_generation")
        one.call("weights_checker", action="snapshot")
        one.call("update_weight_version", new_version="renamed")
        assert one.ask(prompt(3)).loaded == CACHED

    def test_an_update_is_shared_only_under_a_version(self, servers, models):
        old = servers[0].ask(prompt(4))
        for server in servers:
            server.call("update_weights_from_disk", model_path=models[1])
            assert_caches_anew(server, prompt(4), old)
        for server in servers:
            server.call("update_weight_version", new_version="1")
        assert [server.ask(prompt(4)).loaded for server in servers] == [0, CACHED]

    def test_one_version_for_different_updates_is_not_shared(self, servers, models):
        for server, model in zip(servers, models[1:], strict=True):
            server.call("update_weights_from_disk", model_path=model, weight_version="2")
        assert_caches_anew(servers[1], prompt(5), servers[0].ask(prompt(5)))

    def test_an_update_from_tensors(self, servers, models):
        old = servers[0].ask(prompt(6))
        for server in servers:
            server.call("begin_weight_update")
            named = tensors(f"{models[0]}/model.safetensors")
            server.call(
                "update_weights_from_tensor", serialized_named_tensors=named, weight_version="3"
            )
            server.call("end_weight_update")
        new = assert_caches_anew(servers[0], prompt(6), old)
        shared = servers[1].ask(prompt(6))
        assert shared.loaded == CACHED and shared.is_like(new)

    def test_old_kv_that_was_not_flushed_is_never_stored(self, servers, models):
        one, two = servers
        one.generate(prompt(7)[:65])
        for server in servers:
            update = {"model_path": models[1], "weight_version": "4", "flush_cache": False}
            server.call("update_weights_from_disk", **update)
        # Its later pages are computed over the old ones.
        mixed = one.ask(prompt(7))
        two.ask(prompt(7)[:65])
        clean = two.ask(prompt(7))
        assert clean.loaded == 64 and not clean.is_like(mixed)
        assert one.ask(prompt(7)).loaded == CACHED

    def test_an_update_while_detached_is_noticed(self, servers, node, models):
        one, _ = servers
        old = one.ask(prompt(8))
        one.call("hicache/storage-backend", "DELETE")
        one.call("update_weights_from_disk", model_path=models[2])
        attach(one, node)
        assert_caches_anew(one, prompt(8), old)

    def test_a_request_that_is_not_known_to_be_harmless_counts_as_an_update(self, servers):
        _, two = servers
        two.ask(prompt(9))
        two.call("weights_checker", action="reset_tensors")
        assert two.generate(prompt(9)).loaded == 0


def attach(server, node):
    config = {"hicache_storage_backend_extra_config_json": extra_config(node)}
    server.call("hicache/storage-backend", "PUT", hicache_storage_backend="dynamic", **config)


def test_backups_that_an_update_overtakes_keep_out_of_its_pages(node, models):
    proxy, is_open, held = Proxy(node), threading.Event(), []
    with Server(node, models[0], {"server": proxy.address}) as server:
        server.ask(prompt(10))
        proxy.after(4096, True, lambda count: (held.append(count), is_open.wait(PATIENCE)))
        # The first backup is on the wire, and the second waits behind it.
        old = [server.generate(prompt(seed)) for seed in (11, 12)]
        wait_until(lambda: held)
        update = {"model_path": models[1], "weight_version": "1", "flush_cache": False}
        server.call("update_weights_from_disk", **update)
        is_open.set()
        server.flush()
        assert_caches_anew(server, prompt(11), old[0])
        assert_caches_anew(server, prompt(12), old[1])


def test_a_backend_that_comes_after_an_update_takes_no_old_pages(node, models):
    with Server(node, models[0], None) as server, Server(node, models[0], None) as updated:
        updated.call("begin_weight_update")
        named = tensors(f"{models[1]}/model.safetensors")
        updated.call("update_weights_from_tensor", serialized_named_tensors=named)
        updated.call("end_weight_update")
        attach(server, node)
        attach(updated, node)
        assert_caches_anew(updated, prompt(13), server.ask(prompt(13)))
