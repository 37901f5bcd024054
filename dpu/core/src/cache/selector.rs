//! The sets of a tenant's blocks that can be erased together, and what a block carries for that.

use std::collections::BTreeMap;

use kvdock_proto::{BlockKey, CacheIdentity, SaltTag};
use sha2::{Digest, Sha256};

/// Stands for an identity's weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModelTag(pub [u8; 4]);

impl ModelTag {
    /// Of a block that an earlier release has stored, until it is used. No model's purge finds it.
    pub const UNKNOWN: Self = Self([0; 4]);

    /// Of the identity that an erase is made under, which has no blocks.
    pub(crate) const OF_ERASE: Self = Self([255; 4]);

    pub fn of(weights: &str) -> Self {
        if weights == CacheIdentity::ANY_WEIGHTS {
            return Self::OF_ERASE;
        }
        let digest = Sha256::new_with_prefix(b"kvdock model 1\0").chain_update(weights).finalize();
        Self(u32::from_le_bytes(digest.as_chunks().0[0]).clamp(1, u32::MAX - 1).to_le_bytes())
    }
}

/// It goes with a block through every tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Provenance {
    pub model: ModelTag,
    /// When a host first stored it, in seconds since 1970. Zero if that is unknown.
    pub stored: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Selector {
    All,
    CacheSalt(SaltTag),
    Model(ModelTag),
}

impl Selector {
    const NO_IDENTITY: [u8; 32] = [0; 32];

    /// The models whose purge salts differ, by their weights.
    pub fn of_purged_models<'a>(
        old: &'a BTreeMap<String, u64>,
        new: &'a BTreeMap<String, u64>,
    ) -> impl Iterator<Item = Self> {
        let changed = new.iter().filter(|(weights, salt)| old.get(*weights) != Some(salt));
        let gone = old.iter().filter(|(weights, _)| !new.contains_key(*weights));
        changed.chain(gone).map(|(weights, _)| Self::Model(ModelTag::of(weights)))
    }

    /// Its form in an [`Invalidation`](crate::Invalidation), which no block has.
    pub fn name(self) -> Option<([u8; 32], BlockKey)> {
        let (kind, tag) = match self {
            Self::All => return None,
            Self::CacheSalt(SaltTag(tag)) => (0, tag),
            Self::Model(ModelTag(tag)) => (1, tag),
        };
        let mut key = SaltTag(tag).key();
        key.0[0] = kind;
        Some((Self::NO_IDENTITY, key))
    }

    /// `None` for the name of a block.
    pub fn named(name: Option<&([u8; 32], BlockKey)>) -> Option<Self> {
        let Some((identity, key)) = name else { return Some(Self::All) };
        let tag = SaltTag::of_key(key);
        (*identity == Self::NO_IDENTITY).then(|| {
            if key.0[0] == 0 { Self::CacheSalt(tag) } else { Self::Model(ModelTag(tag.0)) }
        })
    }

    pub fn picks(self, salt: SaltTag, model: ModelTag) -> bool {
        match self {
            Self::All => true,
            Self::CacheSalt(own) => own == salt,
            Self::Model(own) => own == model,
        }
    }
}

/// Some of one tenant's selectors, each with the first generation that it spares.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection(BTreeMap<Selector, u64>);

impl Selection {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, selector: Selector, before: u64) {
        let spared = self.0.entry(selector).or_default();
        *spared = before.max(*spared);
    }

    pub fn picks(&self, salt: SaltTag, model: ModelTag, generation: u64) -> bool {
        let own = [Selector::All, Selector::CacheSalt(salt), Selector::Model(model)];
        !self.is_empty() && own.iter().any(|own| self.0.get(own).is_some_and(|&at| generation < at))
    }
}
