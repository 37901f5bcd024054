//! The seam that every flash driver works through, and the order in which work goes to it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use kvdock_proto::fault_point;
use slab::Slab;

/// No read or write is longer, so that nothing queues behind much and progress is seen often.
pub(super) const MOST_BYTES: u64 = 4 << 20;

/// Deeper queues tend to complete all at once, and the drive then stands idle while the replies
/// are sent.
const READ_DEPTH: Depth = Depth { least: 4, most: 128, bytes: 4 << 20 };
const WRITE_DEPTH: Depth = Depth { least: 4, most: 32, bytes: 4 << 20 };
const WRITE_DEPTH_BESIDE_READS: Depth = Depth { least: 2, most: 8, bytes: 256 << 10 };
const SCRUB_DEPTH: Depth = Depth { least: 1, most: 8, bytes: SCRUB_BYTES };
/// The longest write of zeroes. It repeats so many bytes of memory.
pub(super) const SCRUB_BYTES: u64 = 1 << 20;
pub(super) const ZEROES: u64 = 64 << 10;

/// Names a [`FlashIo`] until its end is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IoId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoKind {
    Read,
    Write,
    /// Makes every write that has ended durable.
    Flush,
}

/// Work for a device. These may run, and end, in any order.
#[derive(Clone, Debug)]
pub struct FlashIo {
    pub id: IoId,
    /// A position in [`FlashConfig::devices`](super::FlashConfig::devices).
    pub device: usize,
    pub kind: IoKind,
    pub offset: u64,
    /// Whole pages of the shard's memory, which lie one after another on the device.
    pub pieces: Vec<Range<u64>>,
}

/// Work on a table.
#[derive(Debug)]
pub(super) struct TableIo {
    pub kind: IoKind,
    pub offset: u64,
    pub memory: Range<u64>,
}

impl TableIo {
    pub fn flush() -> Self {
        if fault_point!(SkipFlush) {
            return Self { kind: IoKind::Read, offset: 2 * super::PAGE, memory: 0..0 };
        }
        Self { kind: IoKind::Flush, offset: 0, memory: 0..0 }
    }
}

/// Between `least` and `most` I/Os, another starts while less than `bytes` is in flight.
struct Depth {
    least: usize,
    most: usize,
    bytes: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Load {
    count: usize,
    bytes: u64,
}

impl Load {
    fn is_below(self, depth: &Depth) -> bool {
        self.count < depth.least || (self.count < depth.most && self.bytes < depth.bytes)
    }
}

/// A range of the device, and the blocks that it is read or written for.
#[derive(Debug)]
pub(super) struct Part {
    pub offset: u64,
    pub pieces: Vec<Range<u64>>,
    pub bytes: u64,
    pub jobs: Vec<usize>,
}

#[derive(Debug)]
pub(super) enum Purpose {
    Blocks(Vec<usize>),
    /// With its staging memory.
    Table(Range<u64>),
    /// With the pages of the data that it zeroes.
    Scrub(Range<u64>),
    /// With its block's account, and its memory.
    Footer(u16, Range<u64>),
}

#[derive(Debug)]
pub(super) struct InFlight {
    pub zone: usize,
    pub kind: IoKind,
    pub purpose: Purpose,
    pub since: u64,
    bytes: u64,
}

/// One zone's work.
#[derive(Debug, Default)]
struct Lane {
    device: usize,
    /// By account. They take turns, so that no tenant's reads wait behind all of another's.
    unread: BTreeMap<u16, VecDeque<Part>>,
    last_reader: u16,
    unwritten: VecDeque<Part>,
    reads: Load,
    writes: Load,
    scrubs: Load,
    table_ios: usize,
}

impl Lane {
    fn next_read(&mut self) -> Option<Part> {
        let mut after = self.unread.keys().filter(|&&account| account > self.last_reader);
        self.last_reader = *after.next().or(self.unread.keys().next())?;
        let parts = self.unread.get_mut(&self.last_reader)?;
        let part = parts.pop_front();
        if parts.is_empty() {
            self.unread.remove(&self.last_reader);
        }
        part
    }

    fn may_write(&self) -> bool {
        let has_reads = self.reads.count > 0;
        self.writes.is_below(if has_reads { &WRITE_DEPTH_BESIDE_READS } else { &WRITE_DEPTH })
    }
}

#[derive(Debug)]
pub(super) struct Scheduler {
    lanes: Vec<Lane>,
    in_flight: Slab<InFlight>,
    unpolled: VecDeque<FlashIo>,
    pub now: u64,
}

impl Scheduler {
    /// For zones on these devices.
    pub fn new(devices: impl Iterator<Item = usize>) -> Self {
        let lanes = devices.map(|device| Lane { device, ..Lane::default() }).collect();
        Self { lanes, in_flight: Slab::new(), unpolled: VecDeque::new(), now: 0 }
    }

    pub fn poll(&mut self) -> Option<FlashIo> {
        self.unpolled.pop_front()
    }

    pub fn in_flight(&self, zone: usize) -> impl Iterator<Item = &InFlight> {
        self.in_flight.iter().map(|(_, io)| io).filter(move |io| io.zone == zone)
    }

    pub fn has_table_io(&self, zone: usize) -> bool {
        self.lanes[zone].table_ios > 0
    }

    pub fn has_block_io(&self, zone: usize) -> bool {
        let Lane { reads, writes, scrubs, .. } = &self.lanes[zone];
        reads.count + writes.count + scrubs.count > 0
    }

    /// Whether a write that is queued now would start at once.
    pub fn takes_writes(&self, zone: usize) -> bool {
        self.lanes[zone].unwritten.is_empty() && self.lanes[zone].may_write()
    }

    pub fn queue_read(&mut self, zone: usize, account: u16, part: Part) {
        self.lanes[zone].unread.entry(account).or_default().push_back(part);
    }

    /// It joins the one before it if it follows on from that.
    pub fn queue_write(&mut self, zone: usize, part: Part) {
        let unwritten = &mut self.lanes[zone].unwritten;
        match unwritten.back_mut() {
            Some(last)
                if last.offset + last.bytes == part.offset
                    && last.bytes + part.bytes <= MOST_BYTES =>
            {
                last.bytes += part.bytes;
                last.pieces.extend(part.pieces);
                last.jobs.extend(part.jobs);
            }
            _ => unwritten.push_back(part),
        }
    }

    /// Starts as much of the zone's queues as its depths allow.
    pub fn start(&mut self, zone: usize) {
        while self.lanes[zone].reads.is_below(&READ_DEPTH)
            && let Some(Part { offset, pieces, jobs, .. }) = self.lanes[zone].next_read()
        {
            self.issue(zone, (IoKind::Read, offset), pieces, Purpose::Blocks(jobs));
        }
        while self.lanes[zone].may_write()
            && let Some(Part { offset, pieces, jobs, .. }) = self.lanes[zone].unwritten.pop_front()
        {
            self.issue(zone, (IoKind::Write, offset), pieces, Purpose::Blocks(jobs));
        }
    }

    pub fn takes_scrubs(&self, zone: usize) -> bool {
        self.lanes[zone].scrubs.is_below(&SCRUB_DEPTH)
    }

    /// `zeroes` is where the memory has [`ZEROES`] of them.
    pub fn start_scrub(&mut self, zone: usize, (offset, pages): (u64, Range<u64>), zeroes: u64) {
        let bytes = (pages.end - pages.start) * super::PAGE;
        let piece = |nth: u64| zeroes..zeroes + ZEROES.min(bytes - nth * ZEROES);
        let pieces = (0..bytes.div_ceil(ZEROES)).map(piece).collect();
        self.issue(zone, (IoKind::Write, offset), pieces, Purpose::Scrub(pages));
    }

    pub fn start_footer_read(&mut self, zone: usize, offset: u64, account: u16, page: Range<u64>) {
        self.issue(
            zone,
            (IoKind::Read, offset),
            vec![page.clone()],
            Purpose::Footer(account, page),
        );
    }

    pub fn start_table_io(&mut self, zone: usize, TableIo { kind, offset, memory }: TableIo) {
        let pieces = Vec::from_iter((!memory.is_empty()).then(|| memory.clone()));
        self.issue(zone, (kind, offset), pieces, Purpose::Table(memory));
    }

    /// Takes the reads or the writes that have not started off the zone's queue. Gives their jobs.
    pub fn withdraw(&mut self, zone: usize, kind: IoKind) -> Vec<usize> {
        let lane = &mut self.lanes[zone];
        let parts: Vec<Part> = match kind {
            IoKind::Read => std::mem::take(&mut lane.unread).into_values().flatten().collect(),
            _ => lane.unwritten.drain(..).collect(),
        };
        parts.into_iter().flat_map(|part| part.jobs).collect()
    }

    pub fn end(&mut self, id: IoId) -> InFlight {
        let io = self.in_flight.remove(id.0);
        match self.load_of(&io) {
            Some(load) => *load = Load { count: load.count - 1, bytes: load.bytes - io.bytes },
            None => self.lanes[io.zone].table_ios -= 1,
        }
        io
    }

    fn issue(
        &mut self,
        zone: usize,
        (kind, offset): (IoKind, u64),
        pieces: Vec<Range<u64>>,
        purpose: Purpose,
    ) {
        let bytes = pieces.iter().map(|piece| piece.end - piece.start).sum();
        let io = InFlight { zone, kind, purpose, since: self.now, bytes };
        match self.load_of(&io) {
            Some(load) => *load = Load { count: load.count + 1, bytes: load.bytes + bytes },
            None => self.lanes[zone].table_ios += 1,
        }
        let (id, device) = (IoId(self.in_flight.insert(io)), self.lanes[zone].device);
        self.unpolled.push_back(FlashIo { id, device, kind, offset, pieces });
    }

    fn load_of(&mut self, io: &InFlight) -> Option<&mut Load> {
        let lane = &mut self.lanes[io.zone];
        match (&io.purpose, io.kind) {
            (Purpose::Table(_), _) => None,
            (Purpose::Scrub(_), _) => Some(&mut lane.scrubs),
            (_, IoKind::Read) => Some(&mut lane.reads),
            _ => Some(&mut lane.writes),
        }
    }
}

/// Pairs ranges of a device with pieces of memory, for as long as the memory lasts.
pub(super) fn cut_into_parts(
    on_device: impl Iterator<Item = Range<u64>>,
    in_memory: &[Range<u64>],
    job: usize,
) -> Vec<Part> {
    let (mut parts, mut in_memory, mut piece) = (Vec::new(), in_memory.iter().cloned(), 0..0);
    for mut run in on_device {
        while !run.is_empty() {
            let bytes = (run.end - run.start).min(MOST_BYTES);
            let (mut pieces, mut left) = (Vec::new(), bytes);
            while left > 0
                && let Some(rest) =
                    Some(piece.clone()).filter(|own| !own.is_empty()).or_else(|| in_memory.next())
            {
                let end = rest.end.min(rest.start + left);
                left -= end - rest.start;
                pieces.push(rest.start..end);
                piece = end..rest.end;
            }
            if left < bytes {
                parts.push(Part {
                    offset: run.start,
                    pieces,
                    bytes: bytes - left,
                    jobs: vec![job],
                });
            }
            run.start += bytes;
        }
    }
    parts
}
