"""Identities, block names and refusals, from vLLM's real configs and requests. No model runs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from engine import DEFAULTS, ENVIRONMENT
from huggingface_hub import hf_hub_download
from support import MODEL
from vllm import EngineArgs, SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from kvdock.vllm import _scope
from kvdock.vllm._insides import config as configs
from kvdock.vllm._insides import request as requests
from kvdock.vllm._names import BlockNames
from kvdock.vllm._settings import Settings


def scope_of(config, settings):
    return _scope.scope_of(configs.model_of(config), settings)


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
    harmless = [
        {"max_model_len": 1024, "max_num_seqs": 3, "max_num_batched_tokens": 512, "seed": 5},
        {"served_model_name": "other", "enable_prefix_caching": False},
        {"enable_lora": True},
        {"tensor_parallel_size": 2},
        {"enforce_eager": False},
        {"gpu_memory_utilization": 0.3, "async_scheduling": False},
    ]
    assert [scope(model, **arguments) for arguments in harmless] == [scope(model)] * len(harmless)
    code = f"import test_vllm_identity as t; print('scope', t.scope({model!r}))"
    environment = {**os.environ, "PYTHONHASHSEED": "1234", "PYTHONPATH": ENVIRONMENT["PYTHONPATH"]}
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


def test_a_field_that_nobody_has_read_is_part_of_the_identity(model):
    names = ["model", "cache", "parallel", "scheduler", "load", "attention", "kernel", "device"]
    scopes = {scope(model)}
    for name in [None, *names]:
        changed = config(model)
        vars(getattr(changed, f"{name}_config") if name else changed)["invented"] = 1
        scopes.add(scope_of(changed, Settings()))
    assert len(scopes) == len(names) + 2


def test_a_draft_is_part_of_the_identity_if_it_keeps_kv(tmp_path):
    model, eagle = tiny.with_draft(tmp_path, "eagle")
    other = tiny.model(tmp_path / "other", seed=2, num_hidden_layers=1)
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    drafts = [None, eagle, {**eagle, "model": other}, {**eagle, "num_speculative_tokens": 3}, ngram]
    plain, *scopes = (scope(model, speculative_config=one and dict(one)) for one in drafts)
    assert len({plain, *scopes[:2]}) == 3 and scopes[2:] == [scopes[0], plain]


def test_only_the_files_that_the_engine_reads_name_a_folder(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / "onnx").mkdir()
    for name in ("README.md", "notes.json", "optimizer.pt", "pytorch_model.bin", "onnx/a.bin"):
        (copy / name).write_text("unread")
    assert scope(str(copy)) == scope(model)


def test_a_hub_model_is_named_by_its_commit():
    commit, online = Path(hf_hub_download(MODEL, "config.json")).parent.name, config(MODEL)
    # Offline, vLLM has put the folder in place of the name.
    online.model_config.model = MODEL
    assert scope_of(online, Settings()).weights == f"git:{commit}"


def test_a_rank_of_rays_data_parallelism_has_the_same_identity(model):
    ranked = config(model)
    ranked.instance_id += "_dp1"
    ranked.parallel_config.data_parallel_rank = 1
    assert scope_of(ranked, Settings()) == scope(model)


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
        request = Request("id", [7] * 16, SamplingParams(), None, mm_features=media)
        return BlockNames(requests.Request(request), 0).first(4, 4)

    text, cat = names(), names(("cat", 6))
    for other in (text, names(("dog", 6)), names(("cat", 7))):
        assert [own == theirs for own, theirs in zip(cat, other, strict=True)] == [
            True,
            False,
            False,
            True,
        ]


@pytest.mark.parametrize(
    ("part", "field", "value", "cause"),
    [
        ("model", "runner_type", "pooling", "pooling"),
        ("attention", "use_non_causal", True, "non-causal"),
        ("parallel", "decode_context_parallel_size", 2, "context parallelism"),
        ("parallel", "prefill_context_parallel_size", 2, "context parallelism"),
        ("cache", "use_replayssm", True, "ReplaySSM"),
    ],
)
def test_what_cannot_be_cached_is_named(model, part, field, value, cause):
    changed = config(model)
    configs.check(changed)
    assert hasattr(getattr(changed, f"{part}_config"), field)
    setattr(getattr(changed, f"{part}_config"), field, value)
    with pytest.raises(ValueError, match=cause):
        configs.check(changed)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"sever": "x"}, "no setting 'sever'"),
        ({"timeout": "5s"}, "seconds"),
        ({"server": 1}, "a string"),
        ({"store_tp_size": 0}, "a whole number"),
    ],
)
def test_a_mistaken_setting_is_named(given, cause):
    with pytest.raises(ValueError, match=cause):
        Settings.of(given)
