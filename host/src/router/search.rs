//! Looks for blocks where earlier tables put them.
//!
//! A call goes in rounds, and each ends when all its requests are answered. The first asks each
//! block's owner. Each later one asks another node for the blocks that are still absent. A store
//! has the later rounds first, as lookups, so that a key does not get a second value.

use kvdock_proto::{Item, Op, PlacementKeys, Status, fault_point};

use super::call::{Ask, Call};
use super::table::Table;
use crate::{Error, Outcome};

#[derive(Debug, Default)]
pub(super) struct Search {
    round: usize,
    /// That of the table which the later rounds have followed.
    epoch: u64,
    /// Blocks that are not stored before they have been looked for.
    held: Vec<usize>,
    /// The store, while its call is a lookup.
    store: Option<Ask>,
    /// Blocks that some node is restoring from its bucket. Another may have them at hand.
    on_their_way: Vec<usize>,
    is_over: bool,
}

/// Where the blocks of a span go in this round.
#[derive(Clone, Copy, Debug)]
pub(super) enum Place {
    Node(usize),
    Held,
    Nowhere,
}

impl Search {
    /// If so, a failure costs no more than the miss that the owner has given.
    pub fn is_looking_back(&self) -> bool {
        self.round > 0
    }

    pub fn hold(&mut self, block: usize) {
        self.held.push(block);
    }

    /// The nodes of the later rounds. A read ends at the owner, which may just have been given the
    /// block.
    fn places(&self, table: &Table, keys: PlacementKeys, is_usable: IsUsable<'_>) -> Vec<usize> {
        let mut places = table.earlier_owners(keys);
        if !places.iter().any(|&at| is_usable(at)) {
            places.clear();
        } else if self.store.is_none() && !fault_point!(MissMovingBlock) {
            places.push(table.owner(keys, |_| true));
        }
        places
    }
}

type IsUsable<'a> = &'a dyn Fn(usize) -> bool;

impl<P> Call<P> {
    pub(super) fn place(&self, block: usize, table: &Table, is_usable: IsUsable<'_>) -> Place {
        let (search, keys) = (&self.search, self.placement_keys[block]);
        let places = || search.places(table, keys, is_usable);
        if search.is_looking_back() {
            let at = places().get(search.round - 1).copied().filter(|&at| is_usable(at));
            return at.map_or(Place::Nowhere, Place::Node);
        }
        let is_unchecked = self.ask.op() == Some(Op::Put) && search.epoch != table.epoch();
        if is_unchecked && !places().is_empty() && !fault_point!(StoreBesideOldValue) {
            return Place::Held;
        }
        Place::Node(table.owner(keys, is_usable))
    }

    /// Begins the next round, and gives its blocks. `None` if the call is finished.
    pub(super) fn next_round(
        &mut self,
        table: &Table,
        is_usable: IsUsable<'_>,
    ) -> Option<Vec<usize>> {
        let search = &mut self.search;
        if search.is_over || (search.held.is_empty() && !table.looks_back()) {
            return None;
        }
        if std::mem::replace(&mut search.epoch, table.epoch()) != table.epoch() {
            search.round = 0;
        }
        if let (Ask::Blocks { op: Op::Put, keys, .. }, [_, ..]) = (&self.ask, &search.held[..]) {
            let lookup =
                Ask::Blocks { op: Op::Lookup, keys: keys.clone(), reserve_ms: 0, flag: true };
            search.store = Some(std::mem::replace(&mut self.ask, lookup));
            search.held.sort_unstable();
            for &block in &search.held {
                let item = &mut self.items[block];
                (item.generation, item.checksum) = Default::default();
            }
        }
        let blocks = self.left_to_find(table, is_usable);
        if blocks.is_empty() {
            return self.resume_store();
        }
        self.search.round += 1;
        for &block in &blocks {
            let item = &mut self.items[block];
            if (item.status, item.generation) == (Status::Absent, Item::ON_ITS_WAY) {
                item.generation = 0;
                self.search.on_their_way.push(block);
            }
            item.status = Status::Ok;
        }
        Some(blocks)
    }

    /// A later round's plain miss does not hide that a block is on its way.
    pub(super) fn recall_restores(&mut self) {
        for block in self.search.on_their_way.drain(..) {
            if self.outcomes[block] == Some(Outcome::Absent) {
                self.items[block].generation = Item::ON_ITS_WAY;
            }
        }
    }

    /// The call gets no further round.
    pub(super) fn end_search(&mut self, cause: &Error) {
        let unstored = self.resume_store().unwrap_or_else(|| std::mem::take(&mut self.search.held));
        if !unstored.is_empty() {
            self.error.get_or_insert_with(|| cause.clone());
        }
        self.search.is_over = true;
    }

    fn left_to_find(&self, table: &Table, is_usable: IsUsable<'_>) -> Vec<usize> {
        let (search, mut span) = (&self.search, None);
        let has_next_place = |&block: &usize| {
            let keys = self.placement_keys[block];
            span.take_if(|&mut (known, _)| known != keys);
            span.get_or_insert_with(|| (keys, search.places(table, keys, is_usable).len())).1
                > search.round
        };
        if search.store.is_some() {
            let is_unfound = |&block: &usize| self.outcomes[block] != Some(Outcome::Done);
            return search.held.iter().copied().filter(is_unfound).filter(has_next_place).collect();
        }
        // A node takes a retain or a release whether or not it has the block.
        let is_for_all = matches!(self.ask.op(), Some(Op::Retain | Op::Release));
        let is_unsettled = |&block: &usize| match self.outcomes[block] {
            Some(Outcome::Absent) => true,
            outcome => is_for_all && outcome.is_some(),
        };
        let blocks = (0..self.items.len()).filter(|_| !self.ask.is_broadcast());
        blocks.filter(is_unsettled).filter(has_next_place).collect()
    }

    /// Turns the lookup back into its store, and gives the blocks that no node has.
    fn resume_store(&mut self) -> Option<Vec<usize>> {
        (self.ask, self.search.round) = (self.search.store.take()?, 0);
        let mut held = std::mem::take(&mut self.search.held);
        held.retain(|&block| {
            let exists = self.outcomes[block] == Some(Outcome::Done);
            (self.outcomes[block], self.items[block].status) =
                (exists.then_some(Outcome::Exists), Status::Ok);
            !exists
        });
        Some(held)
    }
}
