//! Follows a session's blocks to tell which comes after which in a prompt.
//!
//! A block is useless without those before it, so each tier evicts a chain from its tail.

use super::dram::Slot;
use super::flash::Name;

/// Blocks further apart in time than this are not taken for one chain.
const GAP_MS: u64 = 1000;

/// A block as each tier knows it: its slot and generation in DRAM, and its name on flash.
type Handles = (Option<(Slot, u64)>, Option<Name>);

/// The last block that a session used. A host sends a chain in order, over many requests.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Chain {
    last: Handles,
    depth: u32,
    at: u64,
}

/// Where a block is in its chain.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position {
    pub(super) depth: u32,
    after: Handles,
}

impl Chain {
    pub(super) fn extend(&mut self, block: Handles, depth: u32, now: u64) -> Position {
        let before = std::mem::replace(self, Self { last: block, depth, at: now });
        let goes_on = before.depth < depth && now - before.at <= GAP_MS;
        Position { depth, after: if goes_on { before.last } else { (None, None) } }
    }
}

impl Position {
    pub(super) fn after_in_dram(&self) -> Option<(Slot, u64)> {
        self.after.0
    }

    pub(super) fn after_on_flash(&self) -> Option<Name> {
        self.after.1
    }
}
