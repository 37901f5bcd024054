//! Where a shard's log lies on a device. It follows from the label alone.

use super::format::{ANCHOR, ENTRIES_PER_PAGE, Label, PAGE};

/// The summaries have room for one record to so many pages.
const PAGES_PER_ENTRY: u64 = 2;
const REGIONS: u64 = 256;
/// Unless the log is tiny. Each region costs a checkpoint.
const SMALLEST_REGION: u64 = 2 << 20;
const LARGEST_REGION: u64 = 256 << 20;

/// A shard has two logs on each device. Blocks that have been reused go to the second, the *old*
/// log, which turns over more slowly and so keeps them without writing them again.
pub(super) const LOGS_PER_DEVICE: usize = 2;

pub(super) fn old_log(log_id: usize) -> usize {
    log_id | 1
}

/// A shard's logs on the same device.
pub(super) fn siblings(log_id: usize) -> impl Iterator<Item = usize> {
    old_log(log_id) - 1..=old_log(log_id)
}

/// After the labels each log has an equal part: an anchor and a ring of summary pages, the same
/// again, and a ring of records.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    start: u64,
    pub(super) summary_pages: u64,
    /// The size of the ring of records.
    pub bytes: u64,
}

impl Geometry {
    /// Of the log with this number on its device. `None` if the device is too small for its shards.
    pub fn new(label: &Label, number: u16) -> Option<Self> {
        let labels = Label::COPIES.len() as u64;
        let logs = u64::from(label.shards) * LOGS_PER_DEVICE as u64;
        let pages = (label.size / PAGE).checked_sub(labels)?.checked_div(logs)?;
        // One more, since the first and the last page are both in use in part.
        let summary_pages = (pages / PAGES_PER_ENTRY).div_ceil(ENTRIES_PER_PAGE) + 1;
        let records = pages.checked_sub(2 * (summary_pages + 1)).filter(|&pages| pages >= 12)?;
        let start = (labels + u64::from(number) * pages) * PAGE;
        Some(Self { start, summary_pages, bytes: records * PAGE })
    }

    /// The most records that the summaries can describe.
    pub fn entries(&self) -> u64 {
        (self.summary_pages - 1) * ENTRIES_PER_PAGE
    }

    pub(super) fn largest_record(&self) -> u64 {
        self.bytes / 3 / PAGE * PAGE
    }

    /// How much is reclaimed at a time.
    pub(super) fn region(&self) -> u64 {
        (self.bytes / REGIONS).clamp((self.bytes / 32).min(SMALLEST_REGION), LARGEST_REGION)
    }

    /// Where a copy of a summary page, or of the anchor, is on the device.
    pub(super) fn page_offset(&self, copy: u64, number: u64) -> u64 {
        let within = if number == ANCHOR { 0 } else { 1 + number % self.summary_pages };
        self.start + (copy * (self.summary_pages + 1) + within) * PAGE
    }

    /// Where a position of the log is on the device.
    pub(super) fn offset(&self, position: u64) -> u64 {
        self.start + 2 * (self.summary_pages + 1) * PAGE + position % self.bytes
    }

    /// The first position from `head` at which a record does not cross the ring's end.
    pub(super) fn place(&self, head: u64, record: u64) -> u64 {
        let left = self.bytes - head % self.bytes;
        if record <= left { head } else { head + left }
    }
}
