mod frames;
mod golden;
mod handshake;
mod identity;
mod text;

use kvdock_proto::{CacheIdentity, Share, Token};

/// The identity of the published vectors.
fn identity() -> CacheIdentity {
    CacheIdentity {
        tenant: "acme".into(),
        trust_domain: "prod".into(),
        weights: format!("git:{}", "12".repeat(20)),
        adapter: None,
        model_config: format!("sha256:{}", "34".repeat(32)),
        tokenizer: format!("sha256:{}", "56".repeat(32)),
        dtype: "bfloat16".into(),
        quantization: Some("fp8-é".into()),
        layout: "layer,kv,token,head,dim".into(),
        cache_group: 1,
        tokens_per_block: 4,
        layers: Share::all(32),
        heads: Share { first: 4, count: 4, total: 8 },
    }
}

/// The token of the published vectors.
fn token() -> Token {
    Token::new("acme", std::array::from_fn(|i| u8::try_from(i).unwrap())).unwrap()
}

fn vectors() -> serde_json::Value {
    serde_json::from_str(include_str!("../../vectors/v1.json")).unwrap()
}

fn golden_frame(name: &str) -> Vec<u8> {
    hex::decode(vectors()["frames"][name].as_str().unwrap()).unwrap()
}

/// Makes an edited frame's length and CRC right again, so that the edit is what gets judged.
fn reseal(frame: &mut [u8]) {
    let body_len = u32::try_from(frame.len() - 16).unwrap();
    frame[4..8].copy_from_slice(&body_len.to_le_bytes());
    let crc = crc32fast::hash(&[&frame[..12], &frame[16..]].concat());
    frame[12..16].copy_from_slice(&crc.to_le_bytes());
}
