"""A server that starts again finds its old pages only if nothing that sways the KV has changed."""

import json

import pytest
import tiny
from sglang_server import CACHED, LORA, Server, StartError, adapter, assert_caches_anew, prompt
from support import MODEL, Node

NAMED = {"namespace": "v1"}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("sglang") / "node") as node:
        yield node


def test_a_real_model_from_the_hub_under_a_namespace(node):
    answers = []
    for _ in range(2):
        with Server(node, MODEL, {"namespace": "smollm2-rev1"}, page_size=64) as server:
            answers.append(server.ask(prompt(1)))
    computed, loaded = answers
    assert (computed.loaded, loaded.loaded) == (0, CACHED) and loaded.is_like(computed)


def test_a_branch_that_has_moved_to_another_commit(node, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    repository = tmp_path / "hub" / "models--test--tiny"
    (repository / "refs").mkdir(parents=True)
    answers = []
    for seed in range(2):
        commit = str(seed) * 40
        tiny.model(repository / "snapshots" / commit, seed=seed)
        (repository / "refs" / "main").write_text(commit)
        with Server(node, "test/tiny") as server:
            answers.append(server.ask(prompt(2)))
            assert "kvdock shares pages" in server.log
    old, new = answers
    assert new.loaded == 0 and not new.is_like(old)


class TestOneNamespace:
    """The user forgets to change it."""

    @pytest.fixture(scope="class")
    @classmethod
    def first(cls, node, tmp_path_factory):
        folder = tmp_path_factory.mktemp("first")
        model, path = tiny.model(folder / "model"), adapter(folder / "adapter", seed=1)
        with Server(node, model, NAMED, lora_paths=f"a={path}", **LORA) as server:
            return folder, server.ask(prompt(20)), server.ask(prompt(20), lora_path="a")

    def test_other_adapter_files_at_the_same_path(self, node, first):
        folder, base, adapted = first
        flags = {"lora_paths": f"a={adapter(folder / 'adapter', seed=2)}", **LORA}
        with Server(node, folder / "model", NAMED, **flags) as server:
            same, other = server.ask(prompt(20)), server.ask(prompt(20), lora_path="a")
        assert same.loaded == CACHED and same.is_like(base)
        assert other.loaded == 0 and not other.is_like(adapted)

    def test_another_rope(self, node, first):
        folder, base, _ = first
        rope = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}})
        with Server(node, folder / "model", NAMED, json_model_override_args=rope) as server:
            assert_caches_anew(server, prompt(20), base)

    def test_an_argument_that_is_not_known_to_be_harmless(self, node, first):
        with Server(node, first[0] / "model", NAMED, enable_tf32_matmul=True) as server:
            assert server.ask(prompt(20)).loaded == 0

    def test_other_weights_at_the_same_path(self, node, first):
        folder, base, _ = first
        with Server(node, tiny.model(folder / "model", seed=1), NAMED) as server:
            assert_caches_anew(server, prompt(20), base)


def test_weights_with_no_files_to_read_need_a_namespace(node, tmp_path):
    server = Server(node, tiny.model(tmp_path / "model"), delete_ckpt_after_loading=True)
    with pytest.raises(StartError, match=r"deleted after loading; give .* 'namespace'"), server:
        pass


def test_a_decode_server_is_refused(node, tmp_path):
    flags = {"disaggregation_mode": "decode", "disaggregation_transfer_backend": "nixl"}
    flags["disaggregation_decode_enable_radix_cache"] = True
    server = Server(node, tiny.model(tmp_path / "model"), **flags)
    with pytest.raises(StartError, match="cannot run on a decode server"), server:
        pass
