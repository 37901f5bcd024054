//! Block keys: each commits to the identity and to every token up to the block's end.

use std::fmt;

use sha2::{Digest, Sha256};

use crate::wire::wire_struct;
use crate::{CacheIdentity, IdentityError};

/// A chain is placed in spans that end after so many tokens, four times as many, and so on.
const FIRST_SPAN_TOKENS: u64 = 512;

/// The 256-bit hash that a block is stored under.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockKey(pub [u8; 32]);
wire_struct!(BlockKey { 0 });

impl BlockKey {
    /// Which of a node's `shards` holds this key.
    pub fn shard(&self, shards: u16) -> u16 {
        let [a, b, c, d, ..] = self.0;
        let scaled = u64::from(u32::from_le_bytes([a, b, c, d])) * u64::from(shards);
        ((scaled >> 32) & 0xffff) as u16
    }

    /// The placement key of a span that starts with this key. Not part of the stable interface.
    #[doc(hidden)]
    pub fn placement_key(&self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[2])
    }
}

impl fmt::Display for BlockKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for BlockKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A block's key and its place in its chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockId {
    key: BlockKey,
    depth: u32,
    placement_key: u64,
}

impl BlockId {
    /// The key.
    pub fn key(&self) -> BlockKey {
        self.key
    }

    /// How many blocks come before this one.
    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// What picks its node. The blocks of one span have the same. Not part of the stable interface.
    #[doc(hidden)]
    pub fn placement_key(&self) -> u64 {
        self.placement_key
    }
}

/// Makes the keys of one valid identity.
#[derive(Clone, Debug)]
pub struct KeySpace {
    identity: CacheIdentity,
    digest: [u8; 32],
    model_name: Option<String>,
}

impl KeySpace {
    /// Validates `identity`.
    pub fn new(identity: CacheIdentity) -> Result<Self, IdentityError> {
        identity.validate()?;
        Ok(Self { digest: identity.digest(), identity, model_name: None })
    }

    /// The same keys, with what people call their model.
    pub fn with_model_name(&self, name: &str) -> Result<Self, IdentityError> {
        crate::identity::check_model_name(name)?;
        Ok(Self { model_name: Some(name.into()), ..self.clone() })
    }

    /// It is no part of any key.
    pub fn model_name(&self) -> Option<&str> {
        self.model_name.as_deref()
    }

    /// The identity that the keys belong to.
    pub fn identity(&self) -> &CacheIdentity {
        &self.identity
    }

    /// The ids of a prompt's full blocks; a partial last block gets none.
    ///
    /// `extras` (such as a cache salt) go into the first block, and through it into all.
    pub fn chain(&self, tokens: &[u32], extras: &[&[u8]]) -> Vec<BlockId> {
        let mut chain: Vec<BlockId> = Vec::new();
        for block in tokens.chunks_exact(self.identity.tokens_per_block as usize) {
            let extras = if chain.is_empty() { extras } else { &[] };
            chain.push(self.derive(chain.last(), block, extras));
        }
        chain
    }

    /// The id of the block after `parent`, with extras of its own such as an image's hash.
    /// `None` unless `tokens` fill exactly one block.
    pub fn block(
        &self,
        parent: Option<&BlockId>,
        tokens: &[u32],
        extras: &[&[u8]],
    ) -> Option<BlockId> {
        let is_full = tokens.len() == self.identity.tokens_per_block as usize;
        is_full.then(|| self.derive(parent, tokens, extras))
    }

    /// The id of a block that the caller names itself. It never equals the id of any tokens.
    pub fn named(&self, parent: Option<&BlockId>, name: &[u8]) -> BlockId {
        self.derive(parent, &[], &[name])
    }

    fn derive(&self, parent: Option<&BlockId>, tokens: &[u32], extras: &[&[u8]]) -> BlockId {
        let count = |length: usize| (length as u64).to_le_bytes();
        let mut hash = Sha256::new();
        hash.update(b"kvdock block 1\0");
        hash.update(self.digest);
        hash.update(parent.map_or([0; 32], |parent| parent.key.0));
        hash.update(count(tokens.len()));
        for token in tokens {
            hash.update(token.to_le_bytes());
        }
        hash.update(count(extras.len()));
        for extra in extras {
            hash.update(count(extra.len()));
            hash.update(extra);
        }
        let key = BlockKey(hash.finalize().into());
        let depth = parent.map_or(0, |parent| parent.depth.saturating_add(1));
        let span = |depth: u32| {
            // A name under an opaque identity stands for some unknown run of tokens.
            let tokens_per_block = match self.identity.tokens_per_block {
                1 if tokens.is_empty() => FIRST_SPAN_TOKENS,
                known => known.into(),
            };
            (u64::from(depth) * tokens_per_block / FIRST_SPAN_TOKENS).checked_ilog(4)
        };
        let continued = parent.filter(|parent| span(parent.depth) == span(depth));
        BlockId {
            key,
            depth,
            placement_key: continued.map_or(key.placement_key(), |parent| parent.placement_key),
        }
    }
}
