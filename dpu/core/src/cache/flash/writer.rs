//! Queues blocks for flash, and finds each a place, evicting if need be.

use std::collections::{HashMap, VecDeque};

use foldhash::fast::FixedState;

use kvdock_proto::counters::Counter;

use super::footers::Footer;
use super::format::{HAS_FOOTER, PAGE, pages_for};
use super::index::Index;
use super::io::{MOST_BYTES, Scheduler};
use super::jobs::{Buffer, Jobs};
use super::names::Name;
use super::table::{Entry, Room};
use super::zone::{Health, Zone};
use crate::{Memory, Provenance};

/// Less than this waits for more, up to the time below.
const WORTH_WRITING: u64 = 1 << 20;
const LINGER_MS: u64 = 50;
/// Room on a device whose I/O has been in flight for this long is not waited for.
const LAG_MS: u64 = 1000;
/// More is left for the shard's next turn.
const EVICTIONS_PER_TURN: u32 = 4096;

/// A block to write.
#[derive(Debug)]
pub(crate) struct NewBlock {
    pub name: Name,
    pub generation: u64,
    pub seal: u32,
    pub provenance: Provenance,
    pub length: u32,
    /// The block before it in its chain.
    pub after: Option<Name>,
    /// Whether it has been in DRAM for a while, and flash has lost or skipped it.
    pub is_again: bool,
    pub buffer: Buffer,
    pub footer: Option<Footer>,
}

impl NewBlock {
    fn entry_length(&self) -> u32 {
        if self.footer.is_some() { self.length | HAS_FOOTER } else { self.length }
    }
}

#[derive(Debug)]
struct Queued {
    block: NewBlock,
    since: u64,
}

enum Placement {
    In(usize),
    /// For I/O to end, or for the next turn.
    Wait,
    Nowhere,
}

#[derive(Debug)]
pub(super) struct Writer {
    queue: VecDeque<Queued>,
    /// The generation of each queued block that is still to be written.
    wanted: HashMap<Name, u64, FixedState>,
    queued_bytes: u64,
    evictions_left: u32,
    /// Someone waits for the queue, so it does not linger.
    pub is_hurried: bool,
    /// Whether the first in the queue waits for tombstones.
    pub needs_room: bool,
}

impl Writer {
    pub fn new(hash_seed: u64) -> Self {
        Self {
            queue: VecDeque::new(),
            wanted: HashMap::with_hasher(FixedState::with_seed(hash_seed)),
            queued_bytes: 0,
            evictions_left: EVICTIONS_PER_TURN,
            is_hurried: false,
            needs_room: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn has(&self, name: Name, generation: u64) -> bool {
        self.wanted.get(&name) == Some(&generation)
    }

    pub fn push(&mut self, block: NewBlock, now: u64) {
        self.wanted.insert(block.name, block.generation);
        self.queued_bytes += block.buffer.bytes();
        self.queue.push_back(Queued { block, since: now });
    }

    pub fn cancel(&mut self, name: Name) {
        self.wanted.remove(&name);
    }

    pub fn is_out_of_time(&self) -> bool {
        self.evictions_left == 0
    }

    pub fn begin_turn(&mut self) {
        self.evictions_left = EVICTIONS_PER_TURN;
    }

    /// Starts as many writes as the devices take.
    pub fn run(
        &mut self,
        index: &mut Index,
        io: &mut Scheduler,
        jobs: &mut Jobs,
        memory: &mut impl Memory,
    ) {
        self.needs_room = false;
        let is_due = |first: &Queued| {
            self.is_hurried
                || self.queued_bytes >= WORTH_WRITING
                || io.now - first.since >= LINGER_MS
        };
        if !self.queue.front().is_some_and(is_due) {
            return;
        }
        // Small blocks go to one zone together, so that they can share a write.
        let mut batch: Option<(usize, u64)> = None;
        while let Some(Queued { block, .. }) = self.queue.front() {
            let (name, generation, length) = (block.name, block.generation, block.entry_length());
            let is_wanted = self.has(name, generation);
            let placement = match is_wanted {
                true => self.find_zone(name, length, batch.map(|batch| batch.0), index, io),
                false => Placement::Nowhere,
            };
            let zone = match placement {
                Placement::In(zone) => Some(zone),
                Placement::Nowhere => None,
                Placement::Wait => return,
            };
            let Some(Queued { block, .. }) = self.queue.pop_front() else { return };
            let bytes = block.buffer.bytes();
            self.queued_bytes -= bytes;
            if is_wanted {
                self.cancel(name);
            }
            let Some(zone) = zone else {
                index.accounts[name.account].counters[Counter::FlashSkipped] +=
                    u64::from(is_wanted);
                jobs.give_back(name.account, &block.buffer, index);
                continue;
            };
            write(block, zone, index, (io, jobs), memory);
            let batched = bytes + batch.filter(|batch| batch.0 == zone).map_or(0, |batch| batch.1);
            batch = Some((zone, batched)).filter(|_| batched < MOST_BYTES);
            if batch.is_none() {
                io.start(zone);
            }
        }
        self.is_hurried = false;
    }

    fn find_zone(
        &mut self,
        name: Name,
        length: u32,
        batch: Option<usize>,
        index: &mut Index,
        io: &Scheduler,
    ) -> Placement {
        let (pages, weight) = (pages_for(length), index.weight(length));
        let fits = |zone: &Zone| zone.is_in_use() && pages <= zone.geometry().largest_block();
        let mut zones: Vec<usize> = (0..index.zones.len()).collect();
        zones.retain(|&zone| fits(&index.zones[zone]));
        if zones.is_empty() || weight > index.accounts[name.account].share.cap {
            return Placement::Nowhere;
        }
        zones.retain(|&zone| {
            index.zones[zone].health == Health::Good
                && io.in_flight(zone).all(|started| io.now - started.since <= LAG_MS)
        });
        if zones.is_empty() {
            return Placement::Wait;
        }

        let room_in = |&zone: &usize| {
            (zone, Room { pages, slots: index.zones[zone].table.slots_for(pages).unwrap_or(1) })
        };
        let wanted: Vec<(usize, Room)> = zones.iter().map(room_in).collect();
        let will_fit = |index: &Index, with_reserve| {
            wanted.iter().any(|&(zone, room)| index.zones[zone].will_have(room, with_reserve))
        };
        while !will_fit(index, true) {
            if self.is_out_of_time() {
                return Placement::Wait;
            }
            self.evictions_left -= 1;
            if !index.evict_for(name.account, weight) {
                if will_fit(index, false) {
                    break;
                }
                return Placement::Nowhere;
            }
        }

        zones.retain(|&zone| index.zones[zone].has_room(pages));
        self.needs_room = zones.is_empty();
        zones.retain(|&zone| length & HAS_FOOTER == 0 || index.zones[zone].footers.free() > 0);
        let free_part = |&zone: &usize| {
            let zone = &index.zones[zone];
            (u128::from(zone.table.free().pages) << 32) / u128::from(zone.geometry().data_pages)
        };
        let ready = zones.iter().copied().filter(|&zone| io.takes_writes(zone));
        let zone =
            batch.filter(|zone| zones.contains(zone)).or_else(|| ready.max_by_key(free_part));
        zone.map_or(Placement::Wait, Placement::In)
    }
}

fn write(
    block: NewBlock,
    zone: usize,
    index: &mut Index,
    (io, jobs): (&mut Scheduler, &mut Jobs),
    memory: &mut impl Memory,
) {
    let length = block.entry_length();
    let NewBlock { name, generation, seal, provenance, after, is_again, buffer, footer, .. } =
        block;
    // A copy on a slow device counted as absent.
    index.kill_all(name);
    // A tenant whose cap has been lowered shrinks as it writes.
    let (weight, mut freed) = (index.weight(length), 0);
    while let share = index.accounts[name.account].share
        && (share.held + weight > share.cap && freed < 2 * weight)
        && let Some(evicted) = index.evict_own(name.account)
    {
        freed += evicted;
    }
    // What the memory held before, which may be another tenant's, must not reach the device.
    let padding = pages_for(block.length) * PAGE - u64::from(block.length);
    if let Some(last) = buffer.pieces.last().filter(|_| padding > 0) {
        memory.bytes_mut(last.end - padding..last.end).fill(0);
    }
    let counter = if is_again { Counter::FlashRewrittenBytes } else { Counter::FlashWrittenBytes };
    index.accounts[name.account].counters[counter] += buffer.bytes();
    let model = index.accounts[name.account].models.number(provenance.model);
    let entry = Entry::new(name, (generation, seal), length, (model, provenance.stored));
    let slot = index.insert(zone, entry, after);
    let page = footer.and_then(|footer| {
        let page = index.zones[zone].footers.take()?;
        footer.encode(memory.bytes_mut(page.clone()));
        Some(page)
    });
    jobs.write(slot, (&buffer, page), index, io);
}
