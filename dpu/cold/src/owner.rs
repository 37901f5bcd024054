//! Whose the bucket's prefix is, and the head that this node wants it to have.
//!
//! This is only the record. The job in `claim.rs` reads and writes the head.

use bytes::Bytes;
use kvdock_core::Invalidation;
use kvdock_history::{History, Stamp};

use crate::format::{self, HEAD, Head, SALTS};
use crate::{Bucket, Tag};

/// A node whose head has not changed for so many beats has gone.
pub(crate) const BEATS_TO_WAIT: u64 = 3;
/// After a request has taken so long the bucket counts as away, and nobody waits for it.
const AWAY_MS: u64 = 1000;

/// What a node knows as it starts.
#[derive(Clone, Debug)]
pub struct Past {
    /// The node's history, in which this run has already begun.
    pub history: History,
    /// The node's count of starts.
    pub start: u32,
    /// The history's name for the bucket.
    pub name: String,
    /// All of the journal.
    pub journal: Vec<Invalidation>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Claim {
    Unread,
    /// Another node's head, which says that it is running. Since when it has had this tag.
    Watching(u64),
    Taken,
    Lost,
}

#[derive(Debug)]
pub(crate) struct Owner {
    pub past: Past,
    pub claim: Claim,
    pub wanted: Head,
    /// The last head that the bucket is known to have taken, and when that write began.
    pub written: Option<(Head, u64)>,
    pub tag: Option<Tag>,
    /// After a failed write, which may have landed.
    pub is_in_doubt: bool,
    pub salts: Option<Bytes>,
    pub busy_since: Option<u64>,
    pub not_before: u64,
}

impl Owner {
    pub fn new(past: Past) -> Self {
        let wanted = Head {
            stamp: past.history.stamp(),
            start: past.start,
            is_running: true,
            ..Head::default()
        };
        Self {
            past,
            claim: Claim::Unread,
            wanted,
            written: None,
            tag: None,
            is_in_doubt: false,
            salts: None,
            busy_since: None,
            not_before: 0,
        }
    }

    pub fn set_salts(&mut self, salts: Option<Bytes>) {
        self.wanted.salts = salts.as_deref().map(crc32fast::hash);
        self.salts = salts;
    }

    pub fn written(&self) -> Option<&Head> {
        self.written.as_ref().map(|(head, _)| head).filter(|_| !self.is_lost())
    }

    pub fn is_lost(&self) -> bool {
        self.claim == Claim::Lost
    }

    pub fn is_watching(&self) -> bool {
        matches!(self.claim, Claim::Watching(_))
    }

    /// Whether no other node can have taken the prefix yet.
    pub fn is_held(&self, now: u64, beat_ms: u64) -> bool {
        let is_recent = |(_, at): &(Head, u64)| now - at < (BEATS_TO_WAIT - 1) * beat_ms;
        !self.is_lost() && self.written.as_ref().is_some_and(is_recent)
    }

    /// Whether the head warns a successor, which has no journal, that the bucket may lack
    /// invalidations. Also true if the bucket is out of reach or another node's, since then waiting
    /// is of no use.
    pub fn has_warned(&self, now: u64) -> bool {
        let is_away = self.is_in_doubt || self.busy_since.is_some_and(|at| now - at >= AWAY_MS);
        let has_all =
            |head: &Head| head.is_open || (!self.wanted.is_open && head.salts == self.wanted.salts);
        is_away || self.is_lost() || self.is_watching() || self.written().is_some_and(has_all)
    }

    pub fn is_settled(&self) -> bool {
        self.written().is_some_and(|head| {
            *head == Head { beat: head.beat, last_stamp: head.last_stamp, ..self.wanted.clone() }
        })
    }
}

/// What a prefix tells a new node of the last one that used it.
#[derive(Debug)]
pub struct LastUse {
    pub stamp: Stamp,
    pub start: u32,
    pub is_running: bool,
    /// `None` if a fleet keeps them.
    pub salts: Option<Vec<u8>>,
}

pub async fn read_last_use(bucket: &impl Bucket) -> Option<LastUse> {
    let Head { stamp, start, is_running, salts: checksum, .. } =
        Head::decode(&bucket.read(HEAD).await.ok()??.0).ok()?;
    let found = bucket.read(SALTS).await.ok()?;
    let salts = found.and_then(|(bytes, _)| Some(format::decode_salts(&bytes).ok()?.to_vec()));
    let salts = salts.filter(|salts| checksum == Some(crc32fast::hash(salts)));
    Some(LastUse { stamp, start, is_running, salts })
}
