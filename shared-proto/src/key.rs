//! Block keys: each commits to the identity and to every token up to the block's end.

use std::fmt;

use sha2::{Digest, Sha256};

use crate::spans::FIRST_LONG_SPAN;
use crate::wire::wire_struct;
use crate::{CacheIdentity, IdentityError, PlacementKeys, Spans};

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

    /// Those of a span that starts with this key. Not part of the stable interface.
    #[doc(hidden)]
    pub fn placement_keys(&self) -> PlacementKeys {
        PlacementKeys([u64::from_le_bytes(self.0.as_chunks().0[2]); 2])
    }
}

/// Stands for a cache salt in the last four bytes of each key that was made with it, so that a
/// node can find an end user's blocks. In any other key those bytes are random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SaltTag(pub [u8; 4]);

impl SaltTag {
    pub fn of_salt(cache_salt: &[u8]) -> Self {
        Self(hash_salt(cache_salt).as_chunks().0[0])
    }

    pub fn of_key(key: &BlockKey) -> Self {
        Self(key.0.as_chunks().0[7])
    }

    /// The key that names it in an erase.
    pub fn key(self) -> BlockKey {
        self.put_in(BlockKey::default())
    }

    #[must_use]
    pub fn put_in(self, mut key: BlockKey) -> BlockKey {
        key.0[28..].copy_from_slice(&self.0);
        key
    }
}

/// What a retain or a release has in place of a session id.
pub fn retention_name(session_id: &[u8]) -> u64 {
    let digest = Sha256::new_with_prefix(b"kvdock session id 1\0").chain_update(session_id);
    u64::from_le_bytes(digest.finalize().as_chunks().0[0])
}

fn hash_salt(cache_salt: &[u8]) -> [u8; 32] {
    Sha256::new_with_prefix(b"kvdock cache salt 1\0").chain_update(cache_salt).finalize().into()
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
    placement_keys: PlacementKeys,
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
    pub fn placement_keys(&self) -> PlacementKeys {
        self.placement_keys
    }

    /// For another process of the same release. Not part of the stable interface.
    #[doc(hidden)]
    pub fn into_parts(self) -> ([u8; 32], u32, [u64; 2]) {
        (self.key.0, self.depth, self.placement_keys.0)
    }

    #[doc(hidden)]
    pub fn from_parts((key, depth, placement_keys): ([u8; 32], u32, [u64; 2])) -> Self {
        Self { key: BlockKey(key), depth, placement_keys: PlacementKeys(placement_keys) }
    }
}

/// Makes the keys of one valid identity.
#[derive(Clone, Debug)]
pub struct KeySpace {
    identity: CacheIdentity,
    digest: [u8; 32],
    model_name: Option<String>,
    /// The hash of the cache salt, and its tag.
    salt: Option<([u8; 32], SaltTag)>,
}

impl KeySpace {
    /// Validates `identity`.
    pub fn new(identity: CacheIdentity) -> Result<Self, IdentityError> {
        identity.validate()?;
        Ok(Self { digest: identity.digest(), identity, model_name: None, salt: None })
    }

    /// The same keys, with what people call their model.
    pub fn with_model_name(&self, name: &str) -> Result<Self, IdentityError> {
        crate::identity::check_model_name(name)?;
        Ok(Self { model_name: Some(name.into()), ..self.clone() })
    }

    /// The keys of one end user, which no other salt gives and which an erase can find. An empty
    /// salt is none.
    #[must_use]
    pub fn with_cache_salt(&self, cache_salt: &[u8]) -> Self {
        let salt = (hash_salt(cache_salt), SaltTag::of_salt(cache_salt));
        Self { salt: (!cache_salt.is_empty()).then_some(salt), ..self.clone() }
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
    /// `extras` go into the first block, and through it into all.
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
        let key = match self.salt {
            Some((salt, tag)) => tag.put_in(BlockKey(hash.chain_update(salt).finalize().into())),
            None => BlockKey(hash.finalize().into()),
        };
        let depth = parent.map_or(0, |parent| parent.depth.saturating_add(1));
        // A name under an opaque identity stands for some unknown run of tokens.
        let tokens_per_block = match self.identity.tokens_per_block {
            1 if tokens.is_empty() => FIRST_LONG_SPAN,
            known => known.into(),
        };
        let placement_key = |spans: Spans| {
            let start = |depth: u32| spans.start(u64::from(depth) * tokens_per_block);
            let continued = parent.filter(|parent| start(parent.depth) == start(depth));
            continued.map_or(key.placement_keys(), BlockId::placement_keys).under(spans)
        };
        BlockId { key, depth, placement_keys: PlacementKeys(Spans::ALL.map(placement_key)) }
    }
}
