//! Turns the two logs that each shard had in version 1 into zones. No block moves.
//!
//! A log and a zone have the same layout, so each summary page becomes the table page in its place,
//! and the superblock is rewritten. Every page says which version it is. The first copy is
//! written before the second, and the superblock last, so after a crash the work just goes on.

use std::io;
use std::ops::Range;

use kvdock_proto::{BlockKey, Checksum};

use super::format::{ENTRIES_PER_PAGE, Fields, Label, Location, PAGE, PAGE_LEN, PageName, Record};
use super::format::{SUPERBLOCK, Superblock, entries, fingerprint, has_crc, mix, seal};
use super::geometry::Geometry;
use super::recover::agreed_superblock;
use crate::Provenance;
use crate::cache::policy::{AccessRecord, TICKS_PER_CAPACITY};

const TRAILER_LEN: usize = 128;
const SERIALS_PER_PAGE: u64 = ENTRIES_PER_PAGE as u64;
/// Summary pages that are converted between two flushes.
const BATCH: usize = 64;

pub type Page = [u8; PAGE_LEN];

/// A device that is read and written while its caller waits.
pub trait Device {
    /// The pages at these offsets. One that cannot be read is `None`.
    fn read(&mut self, offsets: &[u64]) -> io::Result<Vec<Option<Page>>>;
    /// Writes pages at their offsets, and makes them durable.
    fn write(&mut self, pages: &[(u64, Page)]) -> io::Result<()>;
}

/// Converts what is left of version 1 on a device. Its label must already be of this version, so
/// that no earlier release opens it half done.
pub fn migrate(device: &mut impl Device, label: &Label) -> io::Result<()> {
    for geometry in zones(label) {
        if let Head::SuperblockV1(superblock_v1) = read_head(device, &geometry)? {
            let numbers: Vec<u64> = superblock_v1.pages().collect();
            for batch in numbers.chunks(BATCH) {
                convert(device, &geometry, &superblock_v1, batch)?;
            }
            let (Range { start, end }, mut page) = (superblock_v1.pages(), [0; PAGE_LEN]);
            let superblock = Superblock {
                first: start % geometry.table_pages,
                pages: end - start,
                ..Superblock::default()
            };
            geometry.page_name(SUPERBLOCK).encode_superblock(superblock, &mut page);
            write_copies(device, &geometry, &[(SUPERBLOCK, page)])?;
        }
    }
    Ok(())
}

/// The most pages that any table of the device has, or will have once it is migrated.
pub fn table_pages_in_use(device: &mut impl Device, label: &Label) -> io::Result<u64> {
    zones(label).try_fold(0, |most, geometry| {
        Ok(most.max(match read_head(device, &geometry)? {
            Head::Superblock(superblock) => superblock.pages,
            Head::SuperblockV1(superblock_v1) => {
                superblock_v1.pages().end - superblock_v1.pages().start
            }
            Head::Blank => 0,
        }))
    })
}

enum Head {
    Superblock(Superblock),
    SuperblockV1(SuperblockV1),
    Blank,
}

/// Which of a log's summaries count, and which of its bytes. Both numbers grew for ever.
struct SuperblockV1 {
    serials: Range<u64>,
    positions: Range<u64>,
}

impl SuperblockV1 {
    fn pages(&self) -> Range<u64> {
        self.serials.start / SERIALS_PER_PAGE..self.serials.end.div_ceil(SERIALS_PER_PAGE)
    }
}

/// What a summary page said of a record.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Summary {
    fingerprint: [u8; 16],
    tenant: [u8; 8],
    generation: u64,
    position: u64,
    length: u32,
    reuses: u8,
}

impl Summary {
    fn decode(mut fields: Fields<'_>) -> Option<Self> {
        let (fingerprint, tenant, generation) = (fields.take(), fields.take(), fields.u64());
        let (position, length, [reuses, is_live]) = (fields.u64(), fields.u32(), fields.take());
        (is_live == 1).then_some(Self { fingerprint, tenant, generation, position, length, reuses })
    }

    /// The record's pages in a ring of so many, if it lies there whole.
    fn pages(&self, superblock_v1: &SuperblockV1, ring: u64) -> Option<Range<u64>> {
        let count = (u64::from(self.length) + TRAILER_LEN as u64).div_ceil(PAGE);
        let first = self.position / PAGE % ring;
        let lies_in_log = superblock_v1.positions.contains(&self.position)
            && self.position.is_multiple_of(PAGE)
            && self.position + count * PAGE <= superblock_v1.positions.end;
        (lies_in_log && first + count <= ring).then_some(first..first + count)
    }

    /// `None` unless the trailer at the end of the record's last page is this record's.
    fn to_record(self, first: u64, tick: u32, last_page: &Page) -> Option<Record> {
        let trailer = Some(&last_page[PAGE_LEN - TRAILER_LEN..]).filter(|own| has_crc(own))?;
        let mut fields = Fields(trailer);
        let (identity, key, tenant) = (fields.take(), BlockKey(fields.take()), fields.take());
        let (generation, value, length) = (fields.u64(), fields.u64(), fields.u32());
        let checksum = Checksum { value, algorithm: u8::from_le_bytes(fields.take()) };
        let is_own = (tenant, generation, length) == (self.tenant, self.generation, self.length)
            && mix(&identity, &key).to_le_bytes() == self.fingerprint[8..];
        is_own.then(|| Record {
            fingerprint: fingerprint(&identity, &key),
            provenance: Provenance::default(),
            tenant: Fields(&tenant).take(),
            generation,
            seal: seal((&identity, &key), generation, length, checksum),
            location: Location::Whole(first),
            length,
            access_record: AccessRecord { tick, reuses: self.reuses },
        })
    }
}

fn zones(label: &Label) -> impl Iterator<Item = Geometry> {
    (0..label.shards).flat_map(|shard| Geometry::of_shard(label, shard))
}

/// A page of version 1 has its whole number, which does not wrap.
fn old_name(geometry: &Geometry, number: u64) -> PageName {
    PageName { number, version: 0, ..geometry.page_name(number) }
}

fn read_copies(
    device: &mut impl Device,
    geometry: &Geometry,
    numbers: &[u64],
) -> io::Result<Vec<Page>> {
    let offsets = numbers.iter().flat_map(|&n| [0, 1].map(|copy| geometry.page_offset(copy, n)));
    let pages = device.read(&offsets.collect::<Vec<_>>())?;
    // The trouble may pass, and what is written now would be for good.
    if pages.chunks(2).any(|copies| copies.iter().all(Option::is_none)) {
        return Err(io::Error::other("neither copy of a page of its table can be read"));
    }
    Ok(pages.into_iter().map(|page| page.unwrap_or([0; PAGE_LEN])).collect())
}

fn write_copies(
    device: &mut impl Device,
    geometry: &Geometry,
    pages: &[(u64, Page)],
) -> io::Result<()> {
    [0, 1].into_iter().try_for_each(|copy| {
        let placed = pages.iter().map(|&(number, page)| (geometry.page_offset(copy, number), page));
        device.write(&placed.collect::<Vec<_>>())
    })
}

fn read_head(device: &mut impl Device, geometry: &Geometry) -> io::Result<Head> {
    let pages = read_copies(device, geometry, &[SUPERBLOCK])?;
    let open = |name: PageName| [0, 1].map(|copy| name.open(&pages[copy]));
    if let Some(superblock) = agreed_superblock(open(geometry.page_name(SUPERBLOCK)), geometry) {
        return Ok(Head::Superblock(superblock));
    }
    let decode = |body| {
        let mut fields = Fields(body);
        SuperblockV1 { serials: fields.u64()..fields.u64(), positions: fields.u64()..fields.u64() }
    };
    let fits = |range: &Range<u64>, most| {
        range.start <= range.end && range.end - range.start <= most && range.end < 1 << 63
    };
    let superblocks_v1 = open(old_name(geometry, SUPERBLOCK)).into_iter().flatten().map(decode);
    let superblocks_v1 = superblocks_v1.filter(|superblock_v1| {
        fits(&superblock_v1.serials, (geometry.table_pages - 1) * SERIALS_PER_PAGE)
            && fits(&superblock_v1.positions, geometry.data_pages * PAGE)
    });
    let latest = superblocks_v1
        .max_by_key(|superblock_v1| (superblock_v1.serials.end, superblock_v1.serials.start));
    Ok(latest.map_or(Head::Blank, Head::SuperblockV1))
}

fn convert(
    device: &mut impl Device,
    geometry: &Geometry,
    superblock_v1: &SuperblockV1,
    numbers: &[u64],
) -> io::Result<()> {
    let (ring, mut converted) = (geometry.data_pages, Vec::new());
    let pages = read_copies(device, geometry, numbers)?;
    for (&number, copies) in numbers.iter().zip(pages.chunks(2)) {
        let name = geometry.page_name(number);
        // A start mends the other copy.
        if copies.iter().any(|copy| name.open(copy).is_some()) {
            continue;
        }
        let bodies = copies.iter().filter_map(|copy| old_name(geometry, number).open(copy));
        let mut bodies: Vec<_> = bodies.map(entries).collect();
        let agreed = |serial: u64| {
            let versions = bodies.iter_mut().map(|body| body.next().and_then(Summary::decode));
            let summary = versions.reduce(|a, b| {
                a.filter(|a| b.is_some_and(|b| *a == Summary { reuses: a.reuses, ..b }))
            })??;
            Some((
                summary,
                summary
                    .pages(superblock_v1, ring)
                    .filter(|_| superblock_v1.serials.contains(&serial))?,
            ))
        };
        let serials = number * SERIALS_PER_PAGE..(number + 1) * SERIALS_PER_PAGE;
        let summaries: Vec<_> = serials.map(agreed).collect();
        let ends = summaries.iter().flatten().map(|(_, own)| geometry.data_offset(own.end - 1));
        let mut trailers = device.read(&ends.collect::<Vec<_>>())?.into_iter();
        let records = summaries.into_iter().map(|found| {
            let (summary, pages) = found?;
            // A record is as old as the log has gone on since.
            let age =
                (superblock_v1.positions.end - summary.position) / PAGE * TICKS_PER_CAPACITY / ring;
            let tick = (TICKS_PER_CAPACITY - age).try_into().unwrap_or(0);
            summary.to_record(pages.start, tick, &trailers.next()??)
        });
        let mut page = [0; PAGE_LEN];
        name.encode_table(records, &mut page);
        converted.push((number, page));
    }
    write_copies(device, geometry, &converted)
}
