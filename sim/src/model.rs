//! The KV bytes of one token, from a model's `config.json`.

use std::path::Path;

use anyhow::{Context, ensure};
use serde_json::Value;

const MAX_LEN: u64 = 16 << 20;

/// `path` is the file or its folder. `value_bytes` overrides the config's element type.
pub fn bytes_per_token(path: &Path, value_bytes: Option<u64>) -> anyhow::Result<u64> {
    let path = if path.is_dir() { path.join("config.json") } else { path.into() };
    let read = || {
        let whole: Value = serde_json::from_str(&kvdock_text::read(&path, MAX_LEN)?)?;
        of_config(&whole, value_bytes)
    };
    read()
        .with_context(|| format!("cannot size blocks by {path:?}, so fix it or give --block-size"))
}

fn of_config(whole: &Value, value_bytes: Option<u64>) -> anyhow::Result<u64> {
    let config = whole.get("text_config").filter(|own| own.is_object()).unwrap_or(whole);
    let given = |name: &str| config[name].as_u64().filter(|&number| (1..1 << 20).contains(&number));
    let needed = |name: &str| given(name).with_context(|| format!("it has no `{name}`"));
    let values = match given("kv_lora_rank") {
        Some(latent) => latent + needed("qk_rope_head_dim")?,
        None => {
            let heads = needed("num_attention_heads")?;
            let size =
                given("head_dim").map_or_else(|| anyhow::Ok(needed("hidden_size")? / heads), Ok)?;
            2 * given("num_key_value_heads").unwrap_or(heads) * size
        }
    };
    let dtype = [config, whole]
        .into_iter()
        .find_map(|own| own["dtype"].as_str().or(own["torch_dtype"].as_str()));
    // Engines run a model that is stored in float32 with 16 bits, unless they are told otherwise.
    ensure!(
        value_bytes.is_some() || matches!(dtype, None | Some("bfloat16" | "float16" | "float32")),
        "its dtype is {dtype:?}; give --kv-bytes"
    );
    let has_other_state = config["layer_types"].as_array().into_iter().flatten().any(|kind| {
        !matches!(
            kind.as_str(),
            Some("full_attention" | "sliding_attention" | "chunked_attention" | "attention")
        )
    });
    let marks = [
        "full_attention_interval",
        "linear_attn_config",
        "hybrid_override_pattern",
        "mamba_d_state",
        "index_head_dim",
        "compress_ratios",
    ];
    ensure!(
        !has_other_state && marks.iter().all(|name| config[name].is_null()),
        "the model keeps recurrent, compressed or indexer state, whose size depends on the engine"
    );
    let bytes = (needed("num_hidden_layers")? * values).saturating_mul(value_bytes.unwrap_or(2));
    ensure!(bytes > 0, "its heads have no size");
    Ok(bytes)
}
