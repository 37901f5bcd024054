//! What the links on which the node moves the bytes add to the protocol.

use crate::Link;
use crate::wire::{Wire, wire_struct};

/// How many regions a connection can have registered at once.
pub const REGION_SLOTS: u16 = 256;
/// The most pieces of a host's memory that one request can name.
pub const MAX_SG_ENTRIES: usize = 1024;
/// The largest region.
pub const MAX_REGION: u64 = 1 << 40;

const SG_ENTRY_LEN: usize = 14;

/// One end of a link: what a node offers, or what either side needs to know of the other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub link: Link,
    /// In that link's own format.
    pub details: Vec<u8>,
}
wire_struct!(Endpoint { link, details });

/// Memory of a host's that the node may copy from and to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registration {
    pub slot: u16,
    pub length: u64,
    /// What gives access to it, in the link's own format.
    pub key: Vec<u8>,
}
wire_struct!(Registration { slot, length, key });

/// A piece of a registered region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SgEntry {
    pub slot: u16,
    pub offset: u64,
    pub length: u32,
}
wire_struct!(SgEntry { slot, offset, length });

/// Entries as a frame has them, so that a node reads them without allocating.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SgList<'a>(pub(crate) &'a [[u8; SG_ENTRY_LEN]]);

impl<'a> SgList<'a> {
    /// Encodes `sg_list` into `scratch`.
    pub fn new(sg_list: &[SgEntry], scratch: &'a mut Vec<u8>) -> Self {
        scratch.clear();
        sg_list.iter().for_each(|sg_entry| sg_entry.put(scratch));
        Self(scratch.as_chunks().0)
    }

    pub fn iter(self) -> impl Iterator<Item = SgEntry> {
        self.0.iter().filter_map(|bytes| SgEntry::take(&mut &bytes[..]).ok())
    }
}
