//! The page after a block that says whose it is and where it belongs, so that a drained node can
//! hand over what it has on flash alone. The index has no room for that.

use std::collections::VecDeque;
use std::ops::Range;

use kvdock_proto::{BlockKey, Spans};

use super::Flash;
use super::format::{Fields, HAS_FOOTER, PAGE, add_crc, fill, has_crc};
use super::geometry::Geometry;
use super::table::Life;
use super::zone::Health;
use crate::TenantId;

/// So many of a zone's footers can be on their way to or from its device.
const MOST_IN_FLIGHT: u64 = 64;
/// A zone has one page of memory for footers to so many pages of data.
const DATA_PAGES_PER_BUFFER: u64 = 256;
/// A walk reads so many footers ahead, and looks at so many slots for them at a time.
const READ_AHEAD: usize = 64;
const SLOTS_AT_ONCE: usize = 16_384;

/// It is only a pointer. What it names is read and verified like any other block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Footer {
    pub key: BlockKey,
    /// The identity's own, with no salt.
    pub digest: [u8; 32],
    pub weights: String,
    pub placement_key: u64,
    pub spans: Spans,
}

impl Footer {
    pub(super) fn encode(&self, page: &mut [u8]) {
        let Self { key, digest, weights, placement_key, spans } = self;
        let length = u16::try_from(weights.len()).unwrap_or(0).to_le_bytes();
        let (placement_key, spans) = (placement_key.to_le_bytes(), [*spans as u8]);
        fill(page, &[&key.0, digest, &placement_key, &spans, &length, weights.as_bytes()]);
        add_crc(page);
    }

    pub(super) fn decode(page: &[u8]) -> Option<Self> {
        let mut fields = Fields(Some(page).filter(|page| has_crc(page))?);
        let (key, digest, placement_key) = (BlockKey(fields.take()), fields.take(), fields.u64());
        let ([spans], length) = (fields.take(), fields.u16());
        let weights = str::from_utf8(fields.0.get(..length.into())?).ok()?.into();
        let spans = *Spans::ALL.get(usize::from(spans))?;
        Some(Self { key, digest, weights, placement_key, spans })
    }
}

/// The memory through which one zone's footers pass.
#[derive(Debug)]
pub(super) struct FooterBuffers(Vec<u64>);

impl FooterBuffers {
    pub fn bytes(geometry: &Geometry) -> u64 {
        (geometry.data_pages / DATA_PAGES_PER_BUFFER).clamp(2, MOST_IN_FLIGHT) * PAGE
    }

    /// At this position in the driver's memory.
    pub fn new(geometry: &Geometry, start: u64) -> Self {
        Self((0..Self::bytes(geometry) / PAGE).map(|page| start + page * PAGE).collect())
    }

    pub fn free(&self) -> usize {
        self.0.len()
    }

    pub fn take(&mut self) -> Option<Range<u64>> {
        self.0.pop().map(|start| start..start + PAGE)
    }

    pub fn give_back(&mut self, page: Range<u64>) {
        self.0.push(page.start);
    }
}

/// A pass over all the footers.
#[derive(Debug, Default)]
pub(super) struct Walk {
    /// `None` once every slot has been seen.
    next: Option<usize>,
    pub reading: usize,
    pub read: VecDeque<(TenantId, Footer)>,
}

impl Flash {
    pub fn begin_walk(&mut self) {
        self.walk.next = Some(0);
    }

    /// A read that hangs does not count, so that the next walk can go on with the other devices.
    pub fn is_walking(&self) -> bool {
        self.walk.next.is_some() || !self.walk.read.is_empty()
    }

    pub fn poll_footer(&mut self) -> Option<(TenantId, Footer)> {
        self.walk.read.pop_front()
    }

    /// Starts to read the next footers of the walk. The blocks are not pinned, since a page that has
    /// been reused meanwhile is no footer, or is one of some other block.
    pub fn read_footers(&mut self) {
        if self.is_starting() {
            return;
        }
        for _ in 0..SLOTS_AT_ONCE {
            self.walk.next = self.walk.next.and_then(|from| self.index.slots_from(from).next());
            let Some(slot) = self.walk.next else { return };
            self.walk.next = Some(slot + 1);
            let (number, entry) = (self.index.zone_of(slot), *self.index.entry(slot));
            let zone = &mut self.index.zones[number];
            let is_served = entry.is_block() && entry.life != Life::Writing;
            if !is_served || entry.length & HAS_FOOTER == 0 || zone.health != Health::Good {
                continue;
            }
            // One buffer stays for the writer.
            if self.walk.reading + self.walk.read.len() >= READ_AHEAD || zone.footers.free() < 2 {
                self.walk.next = Some(slot);
                return;
            }
            if let Some((last, page)) = zone.table.last_page(slot).zip(zone.footers.take()) {
                let offset = zone.geometry().data_offset(last);
                self.io.start_footer_read(number, offset, entry.name.account, page);
                self.walk.reading += 1;
            }
        }
    }
}
