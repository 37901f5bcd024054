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
