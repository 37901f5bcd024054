//! A tenant, as one shard sees it.

use std::collections::BTreeMap;

use kvdock_proto::fault_point;
use kvdock_proto::{CredentialId, Op};

/// A tenant's position in [`ShardConfig::tenants`](crate::ShardConfig::tenants). It never changes.
pub type TenantId = usize;

/// What a credential may do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credential {
    pub id: CredentialId,
    pub rights: Rights,
    /// The `weights` of the identities that it may use. `None` is any.
    pub models: Option<Vec<String>>,
}

impl From<CredentialId> for Credential {
    /// One that may do everything.
    fn from(id: CredentialId) -> Self {
        Self { id, rights: Rights { read: true, write: true, invalidate: true }, models: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights {
    pub read: bool,
    pub write: bool,
    pub invalidate: bool,
}

impl Rights {
    pub fn allow(self, op: Op) -> bool {
        match op {
            Op::Lookup | Op::Get | Op::Recheck | Op::Prefetch => self.read,
            Op::Reserve | Op::Put | Op::Retain | Op::Release => self.write,
            Op::Invalidate | Op::Erase => self.invalidate,
        }
    }
}

/// Each limit is this shard's part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TenantConfig {
    pub name: String,
    pub credentials: Vec<Credential>,
    /// Other tenants cannot evict this one below so many bytes.
    pub guaranteed: u64,
    /// The most bytes that it can hold.
    pub cap: u64,
    pub connections: Option<u64>,
    pub bytes_per_s: Option<u64>,
    pub bytes_in_flight: Option<u64>,
    /// In seconds, from when a block was first stored.
    pub max_age: Option<u32>,
    /// The blocks of this second and earlier ones have expired under an earlier `max_age`.
    pub expired_through: Option<u32>,
    /// A purge replaces this, or a model's. Blocks are filed under their identity and both salts,
    /// so no tier can give back one from before, whatever it was doing at the time.
    pub salt: u64,
    pub model_salts: BTreeMap<String, u64>,
    /// The part of `salt` that a purge replaces. The rest belongs to this node.
    pub purge_salt: u64,
}

impl TenantConfig {
    /// One with no limits.
    pub fn new(name: &str, credentials: impl IntoIterator<Item = CredentialId>) -> Self {
        Self {
            name: name.into(),
            credentials: credentials.into_iter().map(Into::into).collect(),
            guaranteed: 0,
            cap: u64::MAX,
            connections: None,
            bytes_per_s: None,
            bytes_in_flight: None,
            max_age: None,
            expired_through: None,
            salt: 0,
            model_salts: BTreeMap::new(),
            purge_salt: 0,
        }
    }

    pub fn credential(&self, id: CredentialId) -> Option<&Credential> {
        self.credentials.iter().find(|credential| credential.id == id)
    }

    /// It changes with each purge that takes the blocks of these weights.
    pub(crate) fn purge_salt_of(&self, weights: &str) -> u64 {
        self.purge_salt ^ self.model_salts.get(weights).unwrap_or(&0)
    }

    /// What blocks are filed under, given their identity's weights and digest.
    pub(crate) fn file_under(&self, weights: &str, mut digest: [u8; 32]) -> [u8; 32] {
        let salt = self.salt
            ^ self
                .model_salts
                .get(weights)
                .filter(|_| !fault_point!(IgnoreModelSalt))
                .unwrap_or(&0);
        digest
            .iter_mut()
            .zip(salt.to_le_bytes().iter().cycle())
            .for_each(|(byte, salt)| *byte ^= salt);
        digest
    }
}
