//! A request in progress, from its arrival to its reply.

use std::ops::{Index, IndexMut};

use kvdock_proto::{Item, MAX_ITEMS, Op, RequestHead};

use crate::cache::dram::{Dram, ExtentId, Slot};
use crate::server::meter::Meter;
use crate::server::session::Link;
use crate::{LinkMode, TenantId};

/// The pool grows by so many exchanges.
const BATCH: usize = 32;

/// Names a request in progress, until its last action has been carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExchangeId(usize);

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

/// How a request stands to the session's replay records.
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
    pub link: Link,
    pub session: u64,
    pub session_position: usize,
    pub tenant: TenantId,
}

#[derive(Debug)]
pub(crate) struct Exchange {
    pub origin: Origin,
    pub phase: Phase,
    pub recording: Recording,
    pub deadline: u64,
    /// When it stops waiting, and answers with what it has.
    pub patience: u64,
    /// The identity's digest and how many notices the outer tiers must have taken, for a wait.
    pub awaits: ([u8; 32], u64),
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
pub struct Span {
    /// The block's position in the request.
    pub item: usize,
    /// The span's position in the block.
    pub offset: u32,
    pub length: u32,
    /// The span's position in the arena. `None` for a refused block on a stream: read its bytes
    /// and drop them.
    pub arena: Option<u64>,
}

impl Exchange {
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

    pub fn next_span(&self, dram: &Dram, cursor: &mut Cursor, limit: u32) -> Option<Span> {
        let moves = |item: usize| self.pins[item].is_some() || self.drains_refused();
        while cursor.offset == self.items.get(cursor.item)?.length || !moves(cursor.item) {
            *cursor = Cursor { item: cursor.item + 1, ..Cursor::default() };
        }
        let Cursor { item, offset, .. } = *cursor;
        let length = (self.items[item].length - offset).min(limit);
        let mut span = Span { item, offset, length, arena: None };
        if let Some(slot) = self.pins[item] {
            let (extent, within) = cursor.extent.unwrap_or((dram[slot].extents, 0));
            let (bytes, next) = dram.extent(extent);
            let start = bytes.start + u64::from(within);
            let left = u32::try_from(bytes.end - start).unwrap_or(u32::MAX);
            span = Span { length: length.min(left), arena: Some(start), ..span };
            cursor.extent = Some(if length < left { (extent, within + length) } else { (next, 0) });
        }
        cursor.offset += span.length;
        Some(span)
    }
}

/// A pool that grows to its limit and keeps its buffers, so steady traffic allocates nothing.
#[derive(Debug)]
pub(crate) struct Exchanges {
    pool: Vec<Exchange>,
    unused: Vec<ExchangeId>,
    limit: usize,
    closings: u64,
    /// By tenant.
    pub meters: Vec<Meter>,
}

impl Exchanges {
    pub fn new(limit: usize, tenants: usize) -> Self {
        let meters = vec![Meter::default(); tenants];
        let (pool, unused) = (Vec::with_capacity(limit), Vec::with_capacity(limit));
        Self { pool, unused, limit, closings: 0, meters }
    }

    pub fn open(&mut self, origin: Origin, items: &[Item]) -> Option<ExchangeId> {
        // A batch at a time, so that a connection's requests soon have all that they will need.
        let missing =
            if self.unused.is_empty() { BATCH.min(self.limit - self.pool.len()) } else { 0 };
        self.unused.extend((self.pool.len()..self.pool.len() + missing).rev().map(ExchangeId));
        self.pool.resize_with(self.pool.len() + missing, || Exchange {
            origin,
            phase: Phase::Unused,
            recording: Recording::None,
            deadline: 0,
            patience: 0,
            awaits: Default::default(),
            items: Vec::with_capacity(MAX_ITEMS.into()),
            pins: Vec::with_capacity(MAX_ITEMS.into()),
            on_flash: Vec::with_capacity(MAX_ITEMS.into()),
            metered: 0,
        });
        let id = self.unused.pop()?;
        let exchange = &mut self[id];
        exchange.origin = origin;
        exchange.recording = Recording::None;
        exchange.items.extend_from_slice(items);
        exchange.pins.resize(items.len(), None);
        Some(id)
    }

    pub fn close(&mut self, id: ExchangeId) {
        let exchange = &mut self.pool[id.0];
        self.meters[exchange.origin.tenant].in_flight -= std::mem::take(&mut exchange.metered);
        exchange.phase = Phase::Unused;
        exchange.on_flash.clear();
        exchange.items.clear();
        exchange.pins.clear();
        self.unused.push(id);
        self.closings += 1;
    }

    pub fn closings(&self) -> u64 {
        self.closings
    }

    /// Every id, in use or not.
    pub fn ids(&self) -> impl Iterator<Item = ExchangeId> + use<> {
        (0..self.pool.len()).map(ExchangeId)
    }
}

impl Index<ExchangeId> for Exchanges {
    type Output = Exchange;

    fn index(&self, id: ExchangeId) -> &Exchange {
        &self.pool[id.0]
    }
}

impl IndexMut<ExchangeId> for Exchanges {
    fn index_mut(&mut self, id: ExchangeId) -> &mut Exchange {
        &mut self.pool[id.0]
    }
}
