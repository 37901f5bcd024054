//! What a call tells its caller.

use std::collections::BTreeMap;
use std::fmt;

use kvdock_proto::{Item, Link, PlacementKeys, Status};

use crate::Error;

/// What became of one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It was found, stored, removed, or loaded and verified.
    Done,
    /// It is not in the cache.
    Absent,
    /// It was not stored, because the cache has it already.
    Exists,
    /// The node would not do it.
    Refused(Status),
    /// It arrived, and failed its checksum.
    Corrupt,
    /// No answer came. [`Report::error`] says why.
    Failed,
    /// It has arrived, and its checksum has not been verified. It is not stable.
    #[doc(hidden)]
    Unverified,
}

impl Outcome {
    /// Whether the caller has what it wanted: [`Self::Done`] or [`Self::Exists`].
    pub fn is_ok(self) -> bool {
        matches!(self, Self::Done | Self::Exists)
    }

    /// A stable name for counters and JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Done => Status::Ok.name(),
            Self::Absent => Status::Absent.name(),
            Self::Exists => Status::Exists.name(),
            Self::Refused(status) => status.name(),
            Self::Corrupt => "bad_checksum",
            Self::Failed => "failed",
            Self::Unverified => "unverified",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Done => Status::Ok.fmt(f),
            Self::Absent => Status::Absent.fmt(f),
            Self::Exists => Status::Exists.fmt(f),
            Self::Refused(status) => status.fmt(f),
            Self::Corrupt => f.write_str("the block failed its checksum"),
            Self::Failed => f.write_str("the node gave no answer"),
            Self::Unverified => f.write_str("the block has not been verified"),
        }
    }
}

/// The outcome of each block of a call, in the call's order.
#[derive(Clone, PartialEq, Eq)]
pub struct Report {
    pub(crate) outcomes: Vec<Outcome>,
    pub(crate) items: Vec<Item>,
    pub(crate) error: Option<Error>,
    pub(crate) stats: Stats,
    pub(crate) deferred: Deferred,
}

/// What a load leaves for whoever verifies its blocks. Empty for any other call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Deferred {
    pub placement_keys: Vec<PlacementKeys>,
    pub on_device: Option<Vec<bool>>,
}

impl Report {
    pub(crate) fn failed(blocks: usize, error: Error) -> Self {
        let (outcomes, items) = (vec![Outcome::Failed; blocks], Vec::new());
        let (stats, deferred) = Default::default();
        Self { outcomes, items, error: Some(error), stats, deferred }
    }

    /// For a call whose items are not blocks.
    pub(crate) fn into_result(self) -> Result<(), Error> {
        let refusal = self.outcomes.iter().find_map(|outcome| match outcome {
            Outcome::Refused(status) => Some(Error::Declined(*status)),
            _ => None,
        });
        self.error.or(refusal).map_or(Ok(()), Err)
    }

    /// How many blocks, from the first on, are [ok](Outcome::is_ok). After a lookup that is the
    /// longest cached prefix, and after a load the part that can be used.
    pub fn prefix(&self) -> usize {
        self.outcomes.iter().take_while(|outcome| outcome.is_ok()).count()
    }

    /// Each block's outcome.
    pub fn outcomes(&self) -> &[Outcome] {
        &self.outcomes
    }

    /// The size of a block that was found, loaded or stored.
    pub fn length(&self, block: usize) -> Option<usize> {
        (*self.outcomes.get(block)? == Outcome::Done).then(|| self.items[block].length as usize)
    }

    /// Whether a lookup has found a block absent that the cold tier is bringing back.
    pub fn is_on_its_way(&self, block: usize) -> bool {
        self.outcomes.get(block) == Some(&Outcome::Absent)
            && self.items[block].generation == Item::ON_ITS_WAY
    }

    /// Why some blocks are [`Outcome::Failed`].
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Report")
            .field("outcomes", &self.outcomes)
            .field("error", &self.error)
            .finish()
    }
}

/// A node or a fleet, as this client's tenant sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// That of the route table, or zero outside a fleet.
    pub epoch: u64,
    /// How many nodes there are.
    pub nodes: usize,
    /// The names of those that did not answer. The other fields leave them out.
    pub unreachable: Vec<String>,
    /// How many shards it has.
    pub shards: usize,
    /// Bytes in the largest block that it takes.
    pub largest_block: usize,
    /// The links that its shards answered on, fastest first. Usually there is one.
    pub links: Vec<Link>,
    /// For each faster link that it offers, why the latest connection did not take that.
    pub passed_over: Vec<String>,
    /// The tenant's gauges and counters, summed over the shards.
    pub counters: BTreeMap<String, u64>,
}

impl Stats {
    /// Adds another node's, or another shard's.
    pub(crate) fn add(&mut self, other: Self) {
        if self.shards == 0 || (other.shards > 0 && other.largest_block < self.largest_block) {
            self.largest_block = other.largest_block;
        }
        self.shards += other.shards;
        let new: Vec<Link> =
            other.links.into_iter().filter(|link| !self.links.contains(link)).collect();
        self.links.extend(new);
        for (name, value) in other.counters {
            let sum = self.counters.entry(name).or_default();
            *sum = sum.saturating_add(value);
        }
    }
}
