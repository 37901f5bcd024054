//! Where a zone lies on its device. It follows from the label alone.

use super::format::{ENTRIES_PER_PAGE, Label, PAGE, PageName, SUPERBLOCK, VERSION};

/// The table has room for one entry to so many pages.
const PAGES_PER_ENTRY: u64 = 2;
const MIN_DATA_PAGES: u64 = 12;

/// After the labels each zone has an equal part: a superblock and a table, the same again, and
/// then the data.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    device: [u8; 16],
    zone: u16,
    start: u64,
    pub table_pages: u64,
    pub data_pages: u64,
}

impl Geometry {
    /// A shard's zones on a device. There are none if the device is too small for its shards.
    pub fn of_shard(label: &Label, shard: u16) -> impl Iterator<Item = Self> {
        (0..label.zones).filter_map(move |nth| Self::new(label, shard * label.zones + nth))
    }

    fn new(label: &Label, zone: u16) -> Option<Self> {
        let labels = Label::COPIES.len() as u64;
        let zones = u64::from(label.shards) * u64::from(label.zones);
        let pages = (label.size / PAGE).checked_sub(labels)?.checked_div(zones)?;
        let table_pages = (pages / PAGES_PER_ENTRY).div_ceil(ENTRIES_PER_PAGE as u64) + 1;
        let data_pages = pages.checked_sub(2 * (table_pages + 1))?;
        let start = (labels + u64::from(zone) * pages) * PAGE;
        let geometry = Self { device: label.id, zone, start, table_pages, data_pages };
        (data_pages >= MIN_DATA_PAGES).then_some(geometry)
    }

    /// In pages.
    pub fn largest_block(&self) -> u64 {
        self.data_pages / 2
    }

    /// Of the superblock, or of the table page at this position, which wraps.
    pub fn page_name(&self, number: u64) -> PageName {
        let number = if number == SUPERBLOCK { number } else { number % self.table_pages };
        PageName { device: self.device, zone: self.zone, number, version: VERSION }
    }

    /// Where a copy of that page is on the device.
    pub fn page_offset(&self, copy: u64, number: u64) -> u64 {
        let within = if number == SUPERBLOCK { 0 } else { 1 + number % self.table_pages };
        self.start + (copy * (self.table_pages + 1) + within) * PAGE
    }

    /// Where a page of the data is on the device.
    pub fn data_offset(&self, page: u64) -> u64 {
        self.start + (2 * (self.table_pages + 1) + page) * PAGE
    }
}
