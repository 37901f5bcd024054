//! Proves which of a node's stores, its flash devices and buckets, are current. It has no I/O,
//! clock or randomness: the node reads and writes what is defined here, and the simulator runs the
//! same rules.
//!
//! A node's history is its runs, each with a random id, and one journal of every invalidation that
//! it has acknowledged. A store carries a [`Stamp`]: the run that last used it, and how much of the
//! journal it has applied. If the history has that run and the rest of that journal, the store is
//! caught up and served. Otherwise it may hold values that were since replaced, and is not.

#![forbid(unsafe_code)]

pub mod journal;

use std::collections::BTreeMap;
use std::ops::Range;

use kvdock_proto::fault_point;
use serde::{Deserialize, Serialize};

/// A store that is this many invalidations behind is given up.
pub const MAX_MISSED: u64 = 1 << 18;
/// This many of the last runs and invalidations are kept even if no known store needs them, so that
/// a store restored from a backup can be caught up.
const RECENT_RUNS: usize = 256;
const RECENT_INVALIDATIONS: u64 = 1 << 14;

/// A point in a node's history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Stamp {
    pub history: u64,
    pub run: u64,
    /// How many entries of the journal lie before it.
    pub position: u64,
}

impl Stamp {
    pub const LEN: usize = 24;

    pub fn encode(self) -> Vec<u8> {
        [self.history, self.run, self.position].map(u64::to_le_bytes).concat()
    }

    /// Also gives the bytes that follow it.
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (own, rest) = bytes.split_at_checked(Self::LEN)?;
        let [history, run, position] =
            [0, 1, 2].map(|at| u64::from_le_bytes(own.as_chunks().0[at]));
        Some((Self { history, run, position }, rest))
    }
}

/// Why blocks of a store are dropped: mostly, that it cannot be proved current.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Doubt {
    #[error("it has failed, or its record of what it has seen is damaged")]
    Failed,
    #[error("it has missed more than the {MAX_MISSED} invalidations that are kept for it")]
    TooFarBehind,
    #[error(
        "its past does not lead up to this start: it or the data directory is a copy, or the node's \
         name or fleet has gone on without it"
    )]
    Forked,
    #[error("another node has used it, and it may have missed this node's invalidations")]
    Foreign,
    #[error("an earlier release wrote it, and its purges are in another data directory")]
    Unstamped,
    #[error("the last node that used it may not have told it of every invalidation and purge")]
    Unfinished,
    #[error(
        "the flash index is smaller than when they were stored; see --flash-index and --memory"
    )]
    IndexShrunk,
}

impl Doubt {
    /// A stable name, for metrics and the audit log.
    pub fn name(self) -> &'static str {
        ["failed", "too_far_behind", "forked", "foreign", "unstamped", "unfinished", "index_shrunk"]
            [self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
struct Run {
    id: u64,
    /// The journal's end when it began.
    first: u64,
}

/// What a history knows of one store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Store {
    /// The store has applied the journal at least up to `position`, in this run or a later one.
    Stamped {
        run: u64,
        position: u64,
    },
    /// A release with no stamps vouched for it, with at least this count of starts in its label.
    Unstamped {
        start: u32,
    },
    Failed,
}

/// The end of another node's history, which this one goes on from at `first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
struct Predecessor {
    last: Stamp,
    first: u64,
}

/// A bucket that a new node was started with, and may take over from a node that has gone.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Bequest {
    pub bucket: String,
    /// The checksum of the purge salts that the new node began with. `None` if only a fleet can
    /// vouch for the bucket.
    #[serde(rename = "marks")]
    pub salts: Option<u32>,
}

/// One data directory's runs, and what it knows of each store. Ids are below 2^63, and not zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct History {
    id: u64,
    predecessor: Option<Predecessor>,
    pub bequest: Option<Bequest>,
    runs: Vec<Run>,
    pub stores: BTreeMap<String, Store>,
    /// The positions that the journal holds, which it records itself.
    #[serde(skip)]
    pub journal: Range<u64>,
}

impl History {
    pub fn new(id: u64) -> Self {
        Self { id, ..Self::default() }
    }

    /// The present point of the history.
    pub fn stamp(&self) -> Stamp {
        let run = self.runs.last().map_or(0, |run| run.id);
        Stamp { history: self.id, run, position: self.journal.end }
    }

    /// Forgets all runs and stores. With `last`, the history continues another node's from that
    /// point.
    pub fn start_over(&mut self, last: Option<Stamp>) {
        self.predecessor = last.map(|last| Predecessor { last, first: self.journal.end });
        (self.runs, self.stores) = Default::default();
    }

    pub fn begin_run(&mut self, id: u64) {
        let is_needed = |run: &Run| {
            self.stores
                .values()
                .any(|store| matches!(store, Store::Stamped { run: own, .. } if *own == run.id))
        };
        let old = self.runs.len().saturating_sub(RECENT_RUNS);
        // A run's end is the next one's beginning, so that one is kept too.
        let is_kept =
            |at: usize| at >= old || self.runs[at.saturating_sub(1)..=at].iter().any(is_needed);
        let mut runs: Vec<_> =
            (0..self.runs.len()).filter(|&at| is_kept(at)).map(|at| self.runs[at]).collect();
        runs.push(Run { id, first: self.journal.end });
        self.runs = runs;
    }

    /// Whether the stamp is a point of this history, or of the run that it continues.
    pub fn includes(&self, stamp: Stamp) -> bool {
        self.is_own(stamp)
            || self.predecessor.is_some_and(|own| own.last.run == stamp.run)
            || fault_point!(TrustAnyPredecessor)
    }

    /// Whether the stamp is a point in one of this history's own runs.
    pub fn is_own(&self, stamp: Stamp) -> bool {
        self.runs.iter().position(|run| run.id == stamp.run).is_some_and(|at| {
            stamp.position <= self.runs.get(at + 1).map_or(self.journal.end, |next| next.first)
        })
    }

    /// The position to catch a device up from. `start` is the count of starts in its label.
    pub fn judge_device(&self, name: &str, stamp: Option<Stamp>, start: u32) -> Result<u64, Doubt> {
        let position = match (self.stores.get(name), stamp, self.predecessor) {
            (Some(Store::Failed), ..) => return Err(Doubt::Failed),
            (_, Some(_), _) if fault_point!(TrustAnyDevice) => 0,
            (_, Some(stamp), _) if self.is_own(stamp) => stamp.position,
            (_, Some(stamp), Some(Predecessor { last, first }))
                if stamp.run == last.run && stamp.position >= last.position =>
            {
                first
            }
            (_, Some(stamp), _) if self.is_kin(stamp) => return Err(Doubt::Forked),
            (_, Some(_), _) => return Err(Doubt::Foreign),
            (Some(&Store::Unstamped { start: least }), None, _) if start >= least => 0,
            (Some(_), None, _) => return Err(Doubt::Forked),
            (None, None, _) => return Err(Doubt::Unstamped),
        };
        (position >= self.journal.start).then_some(position).ok_or(Doubt::TooFarBehind)
    }

    /// Whether a device has seen a later point than this history has. The history is then an old
    /// copy, and proves nothing of its other stores. `start` is the count of starts in the device's
    /// label, and `starts` is the data directory's.
    pub fn is_overtaken(&self, stamp: Stamp, start: u32, starts: u32) -> bool {
        !self.runs.is_empty() && stamp.history == self.id && !self.is_own(stamp) && start >= starts
    }

    /// The position to catch a bucket up from. `found` is what the bucket's head says: its stamp,
    /// whether it has every invalidation of that run, and the checksum of its purge salts. Only
    /// [`Doubt::Foreign`] means that this node has no right to the bucket.
    pub fn judge_bucket(
        &self,
        name: &str,
        found: Option<(Stamp, bool, Option<u32>)>,
    ) -> Result<u64, Doubt> {
        let Some((stamp, is_complete, salts)) = found else {
            return self.judge_device(name, None, u32::MAX);
        };
        if self.is_own(stamp) {
            return self.judge_device(name, Some(stamp), 0);
        }
        let bequest = self.bequest.as_ref().filter(|bequest| bequest.bucket == name);
        let first = match (self.predecessor, bequest) {
            (Some(Predecessor { last, first }), _) if last.run == stamp.run => {
                // The salts are the fleet's, or came with the predecessor's stamp.
                let has_salts = bequest.is_none_or(|own| own.salts.is_none() || own.salts == salts);
                Some(first).filter(|_| has_salts && stamp.position >= last.position)
            }
            (None, Some(own)) => Some(0).filter(|_| own.salts.is_some() && own.salts == salts),
            _ if bequest.is_some() || self.is_kin(stamp) => return Err(Doubt::Forked),
            _ => return Err(Doubt::Foreign),
        };
        let first = first.filter(|_| is_complete).ok_or(Doubt::Unfinished)?;
        (first >= self.journal.start).then_some(first).ok_or(Doubt::TooFarBehind)
    }

    /// A store is in use, and has applied the journal up to `position`.
    pub fn note(&mut self, name: &str, position: u64) {
        if self.stores.get(name) != Some(&Store::Failed) {
            self.stores.insert(name.into(), Store::Stamped { run: self.stamp().run, position });
        }
    }

    /// Another node is using the bucket, so this one must never take it for its own.
    pub fn renounce(&mut self, bucket: &str) {
        self.stores.remove(bucket);
        (self.bequest, self.predecessor) = (None, None);
    }

    /// Gives up the stores that are too far behind. Gives their names, and the first position that
    /// the journal must keep.
    pub fn trim(&mut self) -> (Vec<String>, u64) {
        let end = self.journal.end;
        let position = |store: &Store| match *store {
            Store::Stamped { position, .. } => position,
            Store::Unstamped { .. } => 0,
            Store::Failed => end,
        };
        let lost = self.stores.iter().filter(|(_, store)| position(store) + MAX_MISSED < end);
        let lost: Vec<_> = lost.map(|(name, _)| name.clone()).collect();
        self.stores.retain(|name, _| !lost.contains(name));
        let recent = end.saturating_sub(RECENT_INVALIDATIONS);
        (lost, self.stores.values().map(position).fold(recent, u64::min).max(self.journal.start))
    }

    fn is_kin(&self, stamp: Stamp) -> bool {
        stamp.history == self.id
            || self.predecessor.is_some_and(|own| own.last.history == stamp.history)
    }
}
