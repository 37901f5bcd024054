//! A shard's flash, and the memory that it takes.

use super::footers::FooterBuffers;
use super::format::{ENTRIES_PER_PAGE, Label, PAGE};
use super::geometry::Geometry;
use super::io::ZEROES;
use super::missed::Missed;
use super::staging::Staging;
use super::table::Entry;
use crate::cache::policy::{Policy, Recency, Scoreboard};
use crate::hash_index::HashIndex;

/// DRAM for each block that a shard can hold. A block in several pieces takes that for each, too.
pub const INDEX_BYTES_PER_BLOCK: u64 =
    size_of::<Entry>() as u64 + Recency::BYTES_PER_SLOT + HashIndex::BYTES_PER_SLOT;
pub const MAX_DEVICES: usize = 64;
/// So that the index can use 32-bit slots.
const MAX_SLOTS: u64 = 1 << 31;
const SLOTS_PER_PAGE: u64 = ENTRIES_PER_PAGE as u64;

#[derive(Clone, Debug, Default)]
pub struct FlashConfig {
    /// Up to [`MAX_DEVICES`].
    pub devices: Vec<Label>,
    /// The ids of those that had never been written before this start.
    pub blank: Vec<[u8; 16]>,
    /// About how much DRAM the index may take. It takes whole pages of each table.
    pub index_bytes: u64,
    pub bytes_per_day: Option<u64>,
    /// A shorter block gets no footer, which would take too much room beside it.
    pub least_with_footer: u32,
    pub missed: Missed,
    pub scoreboard: Scoreboard,
}

/// One of a shard's zones.
pub(super) struct ZonePlan {
    pub device: usize,
    pub geometry: Geometry,
    pub slots: usize,
}

/// What flash needs to know of the shard that it belongs to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ShardPlacement {
    pub shard: u16,
    pub shards: u16,
    /// Where flash's staging memory begins in the driver's memory.
    pub staging_start: u64,
    pub hash_seed: u64,
}

impl FlashConfig {
    /// The bytes of blocks that a shard can hold.
    pub fn capacity(&self) -> u64 {
        self.geometries(0).map(|(.., geometry)| geometry.data_pages * PAGE).sum()
    }

    /// With small blocks it is the slots that run out, so a block weighs at least a slot's part of
    /// the capacity.
    pub(crate) fn least_weight(&self) -> u64 {
        self.capacity() / self.zones(0).map(|zone| zone.slots as u64).sum::<u64>().max(1)
    }

    /// The ordinary memory that a shard takes: for its index, and to remember as many evicted
    /// blocks.
    pub fn heap_bytes(&self) -> u64 {
        let slots: usize = self.zones(0).map(|zone| zone.slots).sum();
        slots as u64 * (INDEX_BYTES_PER_BLOCK + Policy::BYTES_PER_REMEMBERED)
    }

    /// What a shard needs of the driver's memory, besides its arena.
    pub fn staging_bytes(&self) -> u64 {
        let of_zone = |own: Geometry| Staging::bytes(&own) + FooterBuffers::bytes(&own);
        self.geometries(0).map(|(.., geometry)| of_zone(geometry)).sum::<u64>() + ZEROES
    }

    /// Whether a start keeps all of a table of so many pages on that device.
    pub fn keeps(&self, label: &Label, pages: u64) -> bool {
        let mut own = self.zones(0).filter(|zone| self.devices[zone.device] == *label);
        own.all(|zone| zone.slots as u64 >= pages * SLOTS_PER_PAGE)
    }

    /// The least `index_bytes` with which a start keeps a table of so many pages on that device.
    pub fn index_bytes_to_keep(&self, label: &Label, pages: u64) -> u64 {
        let slots = pages.saturating_sub(spare_pages(label)) * SLOTS_PER_PAGE;
        let own = Geometry::of_shard(label, 0).next().map_or(1, |own| own.data_pages);
        scale(slots, self.capacity() / PAGE, own).saturating_mul(INDEX_BYTES_PER_BLOCK)
    }

    /// The most bytes that one block may take.
    pub(crate) fn largest_block(&self) -> u64 {
        let largest = self.geometries(0).map(|(.., geometry)| geometry.largest_block());
        largest.max().unwrap_or(0) * PAGE
    }

    /// Each has a share of the index by its size.
    pub(super) fn zones(&self, shard: u16) -> impl Iterator<Item = ZonePlan> {
        let granted = (self.index_bytes / INDEX_BYTES_PER_BLOCK).min(MAX_SLOTS);
        let all = self.capacity() / PAGE;
        self.geometries(shard).map(move |(device, label, geometry)| {
            let share = scale(granted, geometry.data_pages, all).div_ceil(SLOTS_PER_PAGE).max(1);
            let pages = (share + spare_pages(label)).min(geometry.table_pages);
            ZonePlan { device, geometry, slots: (pages * SLOTS_PER_PAGE).try_into().unwrap_or(0) }
        })
    }

    fn geometries(&self, shard: u16) -> impl Iterator<Item = (usize, &Label, Geometry)> {
        self.devices.iter().enumerate().flat_map(move |(device, label)| {
            Geometry::of_shard(label, shard).map(move |geometry| (device, label, geometry))
        })
    }
}

/// The entries of version 1 could begin in the middle of a page.
fn spare_pages(label: &Label) -> u64 {
    u64::from(label.zones > 1)
}

/// `value` times a fraction, rounded down.
pub(super) fn scale(value: u64, numerator: u64, denominator: u64) -> u64 {
    let scaled = u128::from(value) * u128::from(numerator) / u128::from(denominator.max(1));
    scaled.try_into().unwrap_or(u64::MAX)
}
