//! What was asked for, and its blocks under any identity.

use std::path::Path;

use anyhow::Context;
use kvdock::{BlockId, KeySpace};
use zeroize::Zeroizing;

const MAX_FILE_LEN: u64 = 16 << 20;

#[derive(Debug)]
pub enum Prompt {
    Named(Vec<u8>),
    Tokens { tokens: Vec<u32>, salt: Option<String> },
}

impl Prompt {
    pub fn read(path: &Path, salt: Option<String>) -> anyhow::Result<Self> {
        let text = read_text(path)?;
        let words = text
            .split(|c: char| c.is_whitespace() || "[],".contains(c))
            .filter(|word| !word.is_empty());
        let token = |(at, word): (usize, &str)| {
            word.parse()
                .with_context(|| format!("item {} of {path:?} is not a token's number", at + 1))
        };
        Ok(Self::Tokens { tokens: words.enumerate().map(token).collect::<Result<_, _>>()?, salt })
    }

    pub fn blocks(&self, keys: &KeySpace) -> Vec<BlockId> {
        match self {
            Self::Named(name) => vec![keys.named(None, name)],
            Self::Tokens { tokens, salt } if keys.identity().layout.starts_with("vllm") => {
                as_vllm_names_them(keys, tokens, salt.as_deref())
            }
            Self::Tokens { tokens, salt } => {
                keys.chain(tokens, salt.as_ref().map(String::as_bytes).as_slice())
            }
        }
    }
}

/// As the connector's `BlockNames` does for a prompt of text alone.
fn as_vllm_names_them(keys: &KeySpace, tokens: &[u32], mut salt: Option<&str>) -> Vec<BlockId> {
    let (mut chain, identity) = (Vec::new(), keys.identity());
    // With a draft model the layout starts "vllm+N ", and a name has the next N tokens too.
    let lookahead = identity.layout.strip_prefix("vllm+").and_then(|rest| rest.split_once(' '));
    let lookahead: u8 = lookahead.and_then(|(count, _)| count.parse().ok()).unwrap_or(0);
    let size = identity.tokens_per_block as usize;
    for block in tokens.windows(size + usize::from(lookahead)).step_by(size) {
        let mut name: Vec<u8> = block.iter().flat_map(|token| token.to_le_bytes()).collect();
        if let Some(salt) = salt.take().filter(|salt| !salt.is_empty()) {
            let escape = |unit: u16| {
                u8::try_from(unit)
                    .ok()
                    .filter(|&byte| byte < 0x7f)
                    .map_or(format!("\\u{unit:04x}"), |byte| char::from(byte).into())
            };
            let salt: String =
                serde_json::json!(salt).to_string().encode_utf16().map(escape).collect();
            name.extend(format!(r#"[["salt", {salt}]]"#).bytes());
        }
        chain.push(keys.named(chain.last(), &name));
    }
    chain
}

pub fn read_text(path: &Path) -> anyhow::Result<Zeroizing<String>> {
    kvdock_text::read(path, MAX_FILE_LEN).with_context(|| format!("cannot read {path:?}"))
}
