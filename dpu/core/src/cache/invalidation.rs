//! What the journal keeps, and what flash and the cold tier catch up from.

use kvdock_proto::BlockKey;

/// An invalidation or a purge, in the form that outlasts a start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalidation {
    pub tenant: String,
    /// The digest of the block's identity, and its key, or else a [selector's name](crate::Selector::name).
    pub block: Option<([u8; 32], BlockKey)>,
    /// It spares this generation and later ones, so it can be applied twice.
    pub before: u64,
}
