//! A request in progress, from its arrival to its reply.

use std::ops::{Index, IndexMut};

use kvdock_proto::{Item, MAX_ITEMS, Op, RequestHead};

use crate::cache::dram::{Dram, ExtentId, Slot};
use crate::server::meter::Meter;
use crate::server::session::Attachment;
use crate::{LinkMode, ModelTag, TenantId};

/// The pool grows by so many requests.
const BATCH: usize = 32;

/// Names a request in progress, until its last action has been carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InFlightId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Unused,
    /// For blocks to come from flash, or for an invalidation to be durable.
    Waiting,
    Transferring,
    /// Given up on, though its bytes may still be moving. It keeps its pins.
    Quarantined,
    Answered,
}

/// How a request stands to the session's dedup records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recording {
    None,
    First,
    Repeat,
}

/// Where a request came from, and what it asks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    pub head: RequestHead,
    pub link: Attachment,
    pub session: u64,
    pub session_position: usize,
    pub tenant: TenantId,
}

#[derive(Debug)]
pub(crate) struct InFlight {
    pub origin: Origin,
    pub phase: Phase,
    pub recording: Recording,
    pub deadline: u64,
    /// When it stops waiting, and answers with what it has.
    pub soft_deadline: u64,
    /// The identity's digest and how many notices the journal and the cold tier must have taken, for a wait.
    pub awaits: ([u8; 32], u64),
    /// Its model, and the tokens that each block counts for if it is loaded.
    pub model: (ModelTag, u32),
    /// For an erase, the number of its last erasure.
    pub erasure: u64,
    /// The request's items, which turn into the reply's.
    pub items: Vec<Item>,
    /// For each item, the block that is pinned for its transfer.
    pub pins: Vec<Option<Slot>>,
    /// The positions of the items that were found on flash alone.
    pub on_flash: Vec<u16>,
    /// What its tenant's meter has in flight for it.
    pub metered: u64,
}

/// A position in a transfer. It starts at its default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    item: usize,
    offset: u32,
    /// The extent that `offset` is in, and how far into it.
    extent: Option<(ExtentId, u32)>,
}

/// Bytes of one block that lie together in the arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArenaRange {
    /// The block's position in the request.
    pub item: usize,
    /// The range's position in the block.
    pub offset: u32,
    pub length: u32,
    /// The range's position in the arena. `None` for a refused block on a stream: read its bytes
    /// and drop them.
    pub arena: Option<u64>,
}

impl InFlight {
    /// With the most items.
    pub const BYTES: usize =
        size_of::<Self>() + MAX_ITEMS as usize * size_of::<(Item, Option<Slot>, u16)>();

    /// Whether refused blocks' bytes arrive all the same.
    fn drains_refused(&self) -> bool {
        self.origin.head.op == Op::Put && self.origin.link.mode == LinkMode::Streamed
    }

    /// The bytes that its transfer moves.
    pub fn transfer_bytes(&self) -> u64 {
        let moves = |(item, pin): (&Item, &Option<Slot>)| {
            (pin.is_some() || self.drains_refused()).then_some(u64::from(item.length))
        };
        self.items.iter().zip(&self.pins).filter_map(moves).sum()
    }

    pub fn needs_transfer(&self) -> bool {
        self.drains_refused() || self.pins.iter().any(Option::is_some)
    }

    pub fn next_range(&self, dram: &Dram, cursor: &mut Cursor, limit: u32) -> Option<ArenaRange> {
        let moves = |item: usize| self.pins[item].is_some() || self.drains_refused();
        while cursor.offset == self.items.get(cursor.item)?.length || !moves(cursor.item) {
            *cursor = Cursor { item: cursor.item + 1, ..Cursor::default() };
        }
        let Cursor { item, offset, .. } = *cursor;
        let length = (self.items[item].length - offset).min(limit);
        let mut range = ArenaRange { item, offset, length, arena: None };
        if let Some(slot) = self.pins[item] {
            let (extent, within) = cursor.extent.unwrap_or((dram[slot].extents, 0));
            let (bytes, next) = dram.extent(extent);
            let start = bytes.start + u64::from(within);
            let left = u32::try_from(bytes.end - start).unwrap_or(u32::MAX);
            range = ArenaRange { length: length.min(left), arena: Some(start), ..range };
            cursor.extent = Some(if length < left { (extent, within + length) } else { (next, 0) });
        }
        cursor.offset += range.length;
        Some(range)
    }
}

/// A pool that grows to its limit and keeps its buffers, so steady traffic allocates nothing.
#[derive(Debug)]
pub(crate) struct InFlightRequests {
    pool: Vec<InFlight>,
    unused: Vec<InFlightId>,
    limit: usize,
    closings: u64,
    /// By tenant.
    pub meters: Vec<Meter>,
}

impl InFlightRequests {
    pub fn new(limit: usize, tenants: usize) -> Self {
        let meters = vec![Meter::default(); tenants];
        let (pool, unused) = (Vec::with_capacity(limit), Vec::with_capacity(limit));
        Self { pool, unused, limit, closings: 0, meters }
    }

    pub fn open(&mut self, origin: Origin, items: &[Item]) -> Option<InFlightId> {
        // A batch at a time, so that a connection's requests soon have all that they will need.
        let missing =
            if self.unused.is_empty() { BATCH.min(self.limit - self.pool.len()) } else { 0 };
        self.unused.extend((self.pool.len()..self.pool.len() + missing).rev().map(InFlightId));
        self.pool.resize_with(self.pool.len() + missing, || InFlight {
            origin,
            phase: Phase::Unused,
            recording: Recording::None,
            deadline: 0,
            soft_deadline: 0,
            awaits: Default::default(),
            model: Default::default(),
            erasure: 0,
            items: Vec::with_capacity(MAX_ITEMS.into()),
            pins: Vec::with_capacity(MAX_ITEMS.into()),
            on_flash: Vec::with_capacity(MAX_ITEMS.into()),
            metered: 0,
        });
        let id = self.unused.pop()?;
        let in_flight = &mut self[id];
        in_flight.origin = origin;
        in_flight.recording = Recording::None;
        in_flight.model = Default::default();
        in_flight.items.extend_from_slice(items);
        in_flight.pins.resize(items.len(), None);
        Some(id)
    }

    pub fn close(&mut self, id: InFlightId) {
        let in_flight = &mut self.pool[id.0];
        self.meters[in_flight.origin.tenant].in_flight -= std::mem::take(&mut in_flight.metered);
        in_flight.phase = Phase::Unused;
        in_flight.on_flash.clear();
        in_flight.items.clear();
        in_flight.pins.clear();
        self.unused.push(id);
        self.closings += 1;
    }

    pub fn closings(&self) -> u64 {
        self.closings
    }

    /// Every id, in use or not.
    pub fn ids(&self) -> impl Iterator<Item = InFlightId> + use<> {
        (0..self.pool.len()).map(InFlightId)
    }
}

impl Index<InFlightId> for InFlightRequests {
    type Output = InFlight;

    fn index(&self, id: InFlightId) -> &InFlight {
        &self.pool[id.0]
    }
}

impl IndexMut<InFlightId> for InFlightRequests {
    fn index_mut(&mut self, id: InFlightId) -> &mut InFlight {
        &mut self.pool[id.0]
    }
}
