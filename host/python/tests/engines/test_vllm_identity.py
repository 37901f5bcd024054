"""Identities, block names and refusals, from vLLM's real configs and requests. No model runs."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from engine import DEFAULTS
from support import MODEL
from vllm import EngineArgs, SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

from kvdock.vllm._names import BlockNames
from kvdock.vllm._saves import Saves
from kvdock.vllm._scope import scope_of
from kvdock.vllm._settings import Settings
from kvdock.vllm._support import check_engine

HEADS = {"block_size": 128, "num_kv_heads": 2, "head_size": 64, "dtype": torch.float32}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.model(tmp_path_factory.mktemp("identity"))


def config(model, **arguments):
    return EngineArgs(
        model=model, **{**DEFAULTS, **tiny.ARGUMENTS, **arguments}
    ).create_engine_config()


def scope(model, **arguments):
    return scope_of(config(model, **arguments), Settings())


def rope(**parameters):
    return {
        "hf_overrides": {
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **parameters}
        }
    }


def test_whatever_changes_the_kv_changes_the_identity(model, tmp_path):
    dynamic = rope(rope_type="dynamic", factor=2.0)
    scopes = [
        scope(model),
        scope(tiny.model(tmp_path, seed=1)),
        scope(model, dtype="bfloat16"),
        scope(model, **rope(rope_theta=5e5)),
        scope(model, **dynamic),
        scope(model, **dynamic, max_model_len=1024),
        scope(model, hf_overrides={"rms_norm_eps": 0.1}),
        scope(model, attention_config={"backend": "TRITON_ATTN"}),
        scope(model, load_format="dummy"),
        scope(model, load_format="dummy"),
    ]
    assert len(set(scopes)) == len(scopes)


def test_what_leaves_the_kv_alone_shares_it(model):
    assert scope(model) == scope(
        model, max_model_len=1024, max_num_seqs=3, enable_lora=False, seed=5
    )
    code = f"import test_vllm_identity as t; print('scope', t.scope({model!r}))"
    paths = os.pathsep.join(str(folder) for folder in Path(__file__).parents[:2])
    environment = {**os.environ, "PYTHONHASHSEED": "1234", "PYTHONPATH": paths}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert f"scope {scope(model)}" in printed


def test_a_folder_that_changes_while_the_engine_starts_shares_nothing(tmp_path):
    started = config(tiny.model(tmp_path))
    tiny.model(tmp_path, seed=1)
    assert scope_of(started, Settings()).weights.startswith("private:")


def test_a_link_that_is_moved_while_the_engine_starts_shares_nothing(model, tmp_path):
    other, link = tiny.model(tmp_path / "other", seed=1), tmp_path / "current"
    link.symlink_to(model)
    started = config(str(link))
    assert scope_of(started, Settings()).weights == scope(model).weights
    link.unlink()
    link.symlink_to(other)
    assert scope_of(started, Settings()).weights.startswith("private:")


def test_blocks_that_a_preempted_request_never_computed_leave_the_engines_cache():
    init_none_hash(sha256)
    request = Request(
        "id",
        list(range(12)),
        SamplingParams(),
        None,
        block_hasher=get_request_block_hasher(4, sha256),
    )
    saves = Saves()
    pool = saves.block_pool = BlockPool(8, enable_caching=True, hash_block_size=4)
    blocks = pool.get_new_blocks(3)
    pool.cache_full_blocks(request, blocks, 0, 3, 4, 0)
    saves.forget_unwritten(request, computed_tokens=5)
    held = [saves.still_holds(block.block_id, request, 4 * n) for n, block in enumerate(blocks, 1)]
    assert held == [True, False, False] and not saves.still_holds(blocks[0].block_id, request, 8)


def test_weights_with_no_content_to_read_must_be_named(model):
    elsewhere = config(model)
    elsewhere.load_config.load_format = "tensorizer"
    with pytest.raises(ValueError, match="loaded as tensorizer"):
        scope_of(elsewhere, Settings())
    streamed = config(MODEL)
    streamed.model_config.model_weights = "s3://bucket/model"
    with pytest.raises(ValueError, match="give the setting 'weights'"):
        scope_of(streamed, Settings())
    assert scope_of(streamed, Settings(weights="sha256:1f")).weights == "sha256:1f"


def test_an_image_changes_the_names_of_its_blocks():
    def names(*images):
        media = [
            MultiModalFeatureSpec(None, "image", digest, PlaceholderRange(at, 5))
            for digest, at in images
        ]
        return BlockNames(Request("id", [7] * 16, SamplingParams(), None, mm_features=media)).first(
            4, 4
        )

    text, cat = names(), names(("cat", 6))
    for other in (text, names(("dog", 6)), names(("cat", 7))):
        assert [own == theirs for own, theirs in zip(cat, other, strict=True)] == [
            True,
            False,
            False,
            True,
        ]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (specs.CrossAttentionSpec(**HEADS), "CrossAttentionSpec"),
        (specs.SinkFullAttentionSpec(**HEADS), "SinkFullAttentionSpec"),
        (specs.FullAttentionSpec(**HEADS, non_causal=True), "non-causal"),
        (specs.MambaSpec(128, ((4,),), (torch.float32,)), "--enable-prefix-caching"),
    ],
)
def test_state_that_cannot_be_stored_is_refused_by_name(model, spec, cause):
    with pytest.raises(ValueError, match=cause):
        check_engine(
            config(model), specs.KVCacheConfig(10, [], [specs.KVCacheGroupSpec(["layer"], spec)])
        )


def test_state_beside_the_kv_is_refused_by_name(model):
    kv = specs.KVCacheConfig(
        10, [], [specs.KVCacheGroupSpec(["layer"], specs.FullAttentionSpec(**HEADS))]
    )
    drafting = {"model": model, "method": "draft_model", "num_speculative_tokens": 2}
    with pytest.raises(ValueError, match="draft model"):
        check_engine(config(model, speculative_config=drafting), kv)
    with pytest.raises(ValueError, match="sparse-attention indexer"):
        check_engine(config(model, hf_overrides={"index_topk": 64}), kv)
    kept = dataclasses.replace(kv.kv_cache_groups[0], enable_kv_transfer=False)
    with pytest.raises(ValueError, match="keeps to itself"):
        check_engine(config(model), specs.KVCacheConfig(10, [], [kept]))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"sever": "x"}, "no setting 'sever'"),
        ({"timeout": "5s"}, "seconds"),
        ({"server": 1}, "a string"),
    ],
)
def test_a_mistaken_setting_is_named(given, cause):
    with pytest.raises(ValueError, match=cause):
        Settings.of(SimpleNamespace(kv_connector_extra_config=given))
