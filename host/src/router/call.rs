//! Calls, from when they are made until every block has an outcome.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;
use std::time::Duration;

use kvdock_proto::{BlockId, Checksum, Checksummer, Item, KeySpace, Op, PlacementKeys, Routes};

use super::search::Search;
use crate::report::Deferred;
use crate::{Error, Outcome, Report, Stats};

/// Names a call within its router. Ids rise, and are not reused.
pub type CallId = u64;

/// A piece of a block's memory.
pub trait Piece: AsRef<[u8]> + AsMut<[u8]> {}

impl<P: AsRef<[u8]> + AsMut<[u8]>> Piece for P {}

/// What a call asks of the node.
#[derive(Clone, Debug)]
pub enum Ask {
    Blocks { op: Op, keys: Arc<KeySpace>, reserve_ms: u32, flag: bool },
    Stats,
}

impl Ask {
    pub fn blocks(op: Op, keys: Arc<KeySpace>) -> Self {
        Self::Blocks { op, keys, reserve_ms: 0, flag: false }
    }

    pub fn op(&self) -> Option<Op> {
        match self {
            Self::Blocks { op, .. } => Some(*op),
            Self::Stats => None,
        }
    }

    /// Whether it goes to every node.
    pub(super) fn is_broadcast(&self) -> bool {
        self.op().is_none_or(Op::is_removal) || self.is_for_every_shard()
    }

    #[inline]
    pub(super) fn is_for_every_shard(&self) -> bool {
        matches!(self, Self::Blocks { op, flag, .. } if op.is_for_every_shard(*flag))
    }

    /// Whether a node that is down must hear of it too.
    pub(super) fn is_removal(&self) -> bool {
        self.op().is_some_and(Op::is_removal)
    }
}

/// Who computes the checksums of a store or a load.
#[derive(Debug, Default)]
pub(crate) enum Checks {
    #[default]
    Here,
    /// The caller has given the plain CRC-32 of each block to store.
    Given(Vec<u32>),
    /// The caller will give them for what is loaded. If the blocks may land in their buffers'
    /// twins, this tells of each whether it has.
    Later { on_device: Option<Vec<bool>> },
}

#[derive(Debug)]
pub struct Call<P> {
    pub ask: Ask,
    pub(crate) checks: Checks,
    pub deadline: Duration,
    /// The request's items. One whose outcome is `Done` has become the reply's.
    pub items: Vec<Item>,
    /// `None` until a block is settled.
    pub outcomes: Vec<Option<Outcome>>,
    /// What picks each block's node.
    pub placement_keys: Vec<PlacementKeys>,
    pub pieces: Vec<P>,
    /// Where each block's pieces start.
    first_pieces: Vec<usize>,
    pub error: Option<Error>,
    pub stats: Stats,
    /// If an invalidation has failed only because some nodes were silent: what the others said.
    pub answered: Vec<Option<Outcome>>,
    /// For a broadcast: each node that has not answered, and why.
    pub(super) silent: Vec<(String, Error)>,
    /// By node and shard, so that one that is asked twice counts once.
    pub(super) shard_stats: BTreeMap<(String, usize), Stats>,
    /// How many of its parts are unanswered. It counts as one itself until it has been routed.
    pub(super) parts: usize,
    pub(super) search: Search,
}

impl<P: Piece> Call<P> {
    pub fn new(ask: Ask, deadline: Duration) -> Self {
        Self {
            ask,
            checks: Checks::Here,
            deadline,
            items: Vec::new(),
            outcomes: Vec::new(),
            placement_keys: Vec::new(),
            answered: Vec::new(),
            silent: Vec::new(),
            shard_stats: BTreeMap::new(),
            pieces: Vec::new(),
            first_pieces: Vec::new(),
            error: None,
            stats: Stats::default(),
            parts: 1,
            search: Search::default(),
        }
    }

    #[must_use]
    pub fn flagged(mut self) -> Self {
        if let Ask::Blocks { flag, .. } = &mut self.ask {
            *flag = true;
        }
        self
    }

    /// For a reservation or a retention.
    #[must_use]
    pub fn lasting(mut self, time: Duration) -> Self {
        if let Ask::Blocks { reserve_ms, .. } = &mut self.ask {
            *reserve_ms = time.as_millis().try_into().unwrap_or(u32::MAX);
        }
        self
    }

    pub(crate) fn make_room(&mut self, blocks: usize) {
        self.items.reserve(blocks);
        self.outcomes.reserve(blocks);
        self.placement_keys.reserve(blocks);
        self.first_pieces.reserve(blocks);
    }

    pub fn push_block(&mut self, id: &BlockId) {
        self.push_blocks(std::slice::from_ref(id));
    }

    pub(crate) fn push_blocks(&mut self, ids: &[BlockId]) {
        self.placement_keys.extend(ids.iter().map(BlockId::placement_keys));
        self.items.extend(ids.iter().map(|id| Item { depth: id.depth(), ..Item::new(id.key()) }));
        self.outcomes.resize(self.items.len(), None);
        self.first_pieces.resize(self.items.len(), self.pieces.len());
    }

    /// Adds a block that is a span of its own.
    pub fn push_item(&mut self, item: Item) {
        self.push(item, item.key.placement_keys());
    }

    pub(crate) fn push(&mut self, item: Item, placement_keys: PlacementKeys) {
        self.placement_keys.push(placement_keys);
        self.items.push(item);
        self.outcomes.push(None);
        self.first_pieces.push(self.pieces.len());
    }

    /// Adds memory to the last block. A length that overflows is over every limit anyway.
    pub fn push_piece(&mut self, piece: P) {
        if let (Some(item), length @ 1..) = (self.items.last_mut(), piece.as_ref().len()) {
            item.length = item.length.saturating_add(length.try_into().unwrap_or(u32::MAX));
            self.pieces.push(piece);
        }
    }

    /// The positions of a block's pieces, none of which is empty.
    pub fn pieces_of(&self, block: usize) -> Range<usize> {
        let end = self.first_pieces.get(block + 1).copied();
        self.first_pieces[block]..end.unwrap_or(self.pieces.len())
    }

    pub(super) fn checksum(&self, block: usize) -> Checksum {
        let mut checksummer = Checksummer::new(&self.items[block].key, self.items[block].length);
        if let Checks::Given(crcs) = &self.checks {
            checksummer.update_by_crc(crcs[block], self.items[block].length);
        } else {
            self.pieces[self.pieces_of(block)].iter().for_each(|p| checksummer.update(p.as_ref()));
        }
        checksummer.finish()
    }

    /// The same call, with a stand-in for each piece.
    pub(crate) fn with_pieces<Q: Piece>(&mut self, stand_in: impl FnMut(&mut P) -> Q) -> Call<Q> {
        Call {
            items: self.items.clone(),
            outcomes: self.outcomes.clone(),
            placement_keys: self.placement_keys.clone(),
            pieces: self.pieces.iter_mut().map(stand_in).collect(),
            first_pieces: self.first_pieces.clone(),
            ..Call::new(self.ask.clone(), self.deadline)
        }
    }

    /// Lets go of the pieces.
    pub fn into_report(self) -> Report {
        let deferred = match self.checks {
            Checks::Later { on_device } => {
                Deferred { placement_keys: self.placement_keys, on_device }
            }
            _ => Deferred::default(),
        };
        Report {
            deferred,
            outcomes: self.outcomes.iter().map(|o| o.unwrap_or(Outcome::Failed)).collect(),
            items: self.items,
            error: self.error,
            stats: self.stats,
        }
    }
}

impl<P> Call<P> {
    /// Whether what it loads is left [`Outcome::Unverified`].
    pub(crate) fn is_verified_later(&self) -> bool {
        matches!(self.checks, Checks::Later { .. })
    }

    #[inline]
    pub(super) fn settle(&mut self, block: usize, item: &Item, outcome: Outcome) {
        if !self.ask.is_broadcast() {
            (self.items[block], self.outcomes[block]) = (*item, Some(outcome));
            return;
        }
        // Among the nodes' answers a refusal outweighs a removal, and that an absence.
        let weight = |outcome: &Option<Outcome>| match outcome {
            None => 0,
            Some(Outcome::Absent) => 1,
            Some(Outcome::Done) => 2,
            Some(_) => 3,
        };
        self.outcomes[block] = std::cmp::max_by_key(Some(outcome), self.outcomes[block], weight);
    }

    /// A node will not answer some of the call.
    pub(super) fn fail(&mut self, node: &str, error: &Error) {
        if self.search.is_looking_back() {
            return;
        }
        if !self.ask.is_broadcast() {
            self.error.get_or_insert_with(|| error.clone());
        } else if self.silent.iter().all(|(other, _)| other != node) {
            self.silent.push((node.into(), error.clone()));
        }
    }

    /// Gives every block an outcome, and joins the nodes' answers to a broadcast.
    pub(super) fn conclude(&mut self, routes: &Routes) {
        self.recall_restores();
        let (silent, causes): (Vec<_>, Vec<_>) = self.silent.drain(..).unzip();
        let is_cancelled = causes.contains(&Error::Cancelled);
        let cause = causes.into_iter().next();
        if self.ask.op().is_none() {
            let answers = std::mem::take(&mut self.shard_stats).into_iter();
            let answers = answers.filter(|((node, _), _)| !silent.contains(node));
            answers.for_each(|(_, stats)| self.stats.add(stats));
            let down = routes.nodes.iter().filter(|route| route.is_down);
            self.stats.unreachable =
                [silent, down.map(|route| route.name.clone()).collect()].concat();
            (self.stats.epoch, self.stats.nodes) = (routes.epoch, routes.nodes.len());
            self.error = self.error.take().or(cause.filter(|_| self.stats.shards == 0));
        } else if let Some(cause) = cause {
            let is_fleet = routes.nodes.len() > 1;
            if is_fleet && routes.epoch > 0 && !is_cancelled && self.ask.is_removal() {
                self.answered.clone_from(&self.outcomes);
            }
            self.outcomes.fill(None);
            self.error = Some(match is_fleet {
                true => Error::Unacknowledged { nodes: silent, cause: cause.into() },
                false => cause,
            });
        }
        self.outcomes.iter_mut().for_each(|outcome| _ = outcome.get_or_insert(Outcome::Failed));
    }
}

/// A router's calls. A session may name one only while it has a part of it.
#[derive(Debug)]
pub(super) struct Calls<P> {
    pub live: BTreeMap<CallId, Call<P>>,
    pub finished: VecDeque<(CallId, Call<P>)>,
    next_id: CallId,
}

impl<P> Calls<P> {
    pub fn new() -> Self {
        Self { live: BTreeMap::new(), finished: VecDeque::new(), next_id: 0 }
    }

    pub fn insert(&mut self, call: Call<P>) -> CallId {
        self.next_id += 1;
        self.live.insert(self.next_id, call);
        self.next_id
    }

    /// A session is done with one part of the call.
    pub fn end_part(&mut self, id: CallId) {
        self[id].parts -= 1;
        if self[id].parts == 0 {
            self.finish(id);
        }
    }

    pub fn finish(&mut self, id: CallId) {
        self.finished.extend(self.live.remove_entry(&id));
    }
}

impl<P> Index<CallId> for Calls<P> {
    type Output = Call<P>;

    fn index(&self, id: CallId) -> &Call<P> {
        &self.live[&id]
    }
}

impl<P> IndexMut<CallId> for Calls<P> {
    fn index_mut(&mut self, id: CallId) -> &mut Call<P> {
        self.live.get_mut(&id).expect("a part outlived its call")
    }
}
