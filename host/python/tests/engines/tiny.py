"""Small models with random weights, for the architectures that no small real model has."""

import json

import safetensors.torch
import torch
import transformers

_SHAPE = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    # Large enough that every block sways the output.
    "initializer_range": 0.1,
}
SLIDING = {
    "sliding_window": 256,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "query_pre_attn_scalar": 64,
}
CONVOLUTION = {
    "layer_types": ["conv", "full_attention"] * 2,
    "head_dim": 32,
    "conv_dim": 128,
    "block_dim": 128,
    "block_ff_dim": 128,
    "block_auto_adjust_ff_dim": False,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 4,
}
ARGUMENTS = {"skip_tokenizer_init": True, "num_gpu_blocks_override": 200}


def model(folder, kind="llama", seed=0, **config):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **{**_SHAPE, **config})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def adapter(folder, seed):
    """A LoRA adapter on the value projections of `model`."""
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{half}.weight": torch.randn(
            shape
        )
        / 4
        for layer in range(4)
        for half, shape in (("A", (8, 128)), ("B", (128, 8)))
    }
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def with_draft(folder, method):
    """A model, and the settings for its draft. Both know four tokens, so a draft is often right."""
    target, drafting = folder / "model", {"method": method, "num_speculative_tokens": 2}
    if method == "mtp":
        model(target, "qwen2", head_dim=32)
        _rewrite(
            target, _add_mtp_layer, architectures=["MiMoForCausalLM"], num_nextn_predict_layers=1
        )
    else:
        model(target, num_hidden_layers=8)
        drafting["model"] = model(folder / "draft", seed=1, num_hidden_layers=1)
        _rewrite(folder / "draft", _DRAFTS[method], draft_vocab_size=_SHAPE["vocab_size"])
    _rewrite(target, lambda weights: weights)
    return str(target), drafting


def _rewrite(folder, change, **config):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    weights["lm_head.weight"] = torch.zeros_like(weights["lm_head.weight"])
    rows = torch.randn(2, 128) / 10
    weights["lm_head.weight"][10:14] = torch.cat([rows, -rows])
    safetensors.torch.save_file(change(weights), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(config))


def _eagle(weights):
    kept = (name for name in weights if "embed" in name or "layers" in name)
    own = {name.removeprefix("model."): weights[name] for name in kept if "input_l" not in name}
    return own | {"fc.weight": torch.randn(128, 256) / 10}


def _eagle3(weights):
    own = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
    for name in (f"layers.0.self_attn.{each}_proj.weight" for each in "qkv"):
        own[name] = torch.randn(len(own[name]), 256) / 10
    norm = {"layers.0.hidden_norm.weight": torch.ones(128)}
    return own | norm | {"fc.weight": torch.randn(128, 384) / 10}


def _add_mtp_layer(weights):
    first = "model.layers.0."
    own = {name.removeprefix(first): one.clone() for name, one in weights.items() if first in name}
    own |= {f"{name}_layernorm.weight": torch.ones(128) for name in ("token", "hidden", "final")}
    own["input_proj.weight"] = torch.randn(128, 256) / 10
    return weights | {f"model.mtp_layers.0.{name}": tensor for name, tensor in own.items()}


_DRAFTS = {"eagle": _eagle, "eagle3": _eagle3}
