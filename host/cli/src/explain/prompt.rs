//! What was asked for, and its blocks under any identity.

use std::num::NonZeroU32;
use std::path::Path;

use anyhow::Context;
use kvdock::{BlockId, KeySpace};
use zeroize::Zeroizing;

const MAX_FILE_LEN: u64 = 16 << 20;
/// Any host can register an identity, so its number of heads is not to be trusted.
const MOST_PIECES: u32 = 256;

#[derive(Debug)]
pub enum Prompt {
    Named { name: Vec<u8>, salt: String },
    Tokens { tokens: Vec<u32>, salt: Salt },
}

#[derive(Debug)]
pub enum Salt {
    /// As `with_cache_salt` takes it, so an empty one is none.
    OfKeys(String),
    /// Among the extras of `chain`.
    Extra(String),
}

/// The ids of a prompt's blocks. vLLM's connector stores each block in several pieces.
pub struct Ids {
    pub all: Vec<BlockId>,
    pub per_block: usize,
    pub tokens_per_block: usize,
}

impl Prompt {
    pub fn read(path: &Path, salt: Option<String>) -> anyhow::Result<Self> {
        let text = read_text(path)?;
        // vLLM's `/tokenize` gives an object.
        let listed = serde_json::from_str::<serde_json::Value>(&text)
            .ok()
            .and_then(|reply| Some(reply.get("tokens")?.to_string()));
        let words = listed
            .as_deref()
            .unwrap_or(&text)
            .split(|c: char| c.is_whitespace() || "[],".contains(c))
            .filter(|word| !word.is_empty());
        let token = |(at, word): (usize, &str)| {
            word.parse()
                .with_context(|| format!("item {} of {path:?} is not a token's number", at + 1))
        };
        let tokens = words.enumerate().map(token).collect::<Result<_, _>>()?;
        Ok(Self::Tokens { tokens, salt: Salt::OfKeys(salt.unwrap_or_default()) })
    }

    /// The same prompt, if its salt was given to `chain` in the other way.
    pub fn with_salt_as_extra(&self) -> Option<Self> {
        let Self::Tokens { tokens, salt: Salt::OfKeys(salt) } = self else { return None };
        (!salt.is_empty())
            .then(|| Self::Tokens { tokens: tokens.clone(), salt: Salt::Extra(salt.clone()) })
    }

    pub fn ids(&self, keys: &KeySpace) -> Ids {
        let tokens_per_block = keys.identity().tokens_per_block as usize;
        let whole = |all| Ids { all, per_block: 1, tokens_per_block };
        let (tokens, keys) = match self {
            Self::Named { name, salt } => {
                return whole(vec![keys.with_cache_salt(salt.as_bytes()).named(None, name)]);
            }
            Self::Tokens { tokens, salt: Salt::Extra(salt) } => {
                return whole(keys.chain(tokens, &[salt.as_bytes()]));
            }
            Self::Tokens { tokens, salt: Salt::OfKeys(salt) } => {
                (tokens, keys.with_cache_salt(salt.as_bytes()))
            }
        };
        if keys.identity().layout.starts_with("vllm") {
            as_vllm_names_them(&keys, tokens)
        } else {
            whole(keys.chain(tokens, &[]))
        }
    }
}

/// As the connector's `BlockNames` and `Chain` do for a prompt of text alone.
fn as_vllm_names_them(keys: &KeySpace, tokens: &[u32]) -> Ids {
    let (mut all, identity) = (Vec::new(), keys.identity());
    // The layout starts "vllm TOKENS". With a draft it is "vllm+N", and a name has N tokens more.
    let mut words = identity.layout.split(' ');
    let lookahead = words.next().and_then(|word| word.strip_prefix("vllm+")?.parse().ok());
    let lookahead: u8 = lookahead.unwrap_or(0);
    let size = words.next().and_then(|word| word.parse().ok());
    let size = size.map_or(identity.tokens_per_block, NonZeroU32::get) as usize;
    let per_block = (identity.heads.total / identity.heads.count).min(MOST_PIECES) as usize;
    for block in tokens.windows(size + usize::from(lookahead)).step_by(size) {
        let name: Vec<u8> = block.iter().flat_map(|token| token.to_le_bytes()).collect();
        for piece in 0..per_block {
            all.push(keys.named(all.last(), if piece == 0 { &name } else { &[] }));
        }
    }
    Ids { all, per_block, tokens_per_block: size }
}

pub fn read_text(path: &Path) -> anyhow::Result<Zeroizing<String>> {
    kvdock_text::read(path, MAX_FILE_LEN).with_context(|| format!("cannot read {path:?}"))
}
