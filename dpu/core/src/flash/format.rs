//! The bytes on a device. `docs/flash.md` gives the layouts.

use std::ops::Range;

use kvdock_proto::{BlockKey, CacheIdentity, Checksum};

/// The unit of every read and write.
pub const PAGE: u64 = PAGE_LEN as u64;
pub const PAGE_LEN: usize = 4096;
/// Version 1 had no note.
pub const VERSION: u32 = 2;
pub(crate) const TRAILER_LEN: u64 = 128;
pub(super) const ENTRIES_PER_PAGE: u64 = 84;

const MAGIC: [u8; 8] = *b"KVDOCKFL";
const LABEL_LEN: usize = 42;
const HEADER_LEN: usize = 60;
const ENTRY_LEN: usize = 48;
/// The number that an anchor has in place of a summary page's.
pub(super) const ANCHOR: u64 = u64::MAX;

/// Says what a device is. Its first two pages each hold a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// Drawn anew by each format, which leaves every older summary invalid.
    pub id: [u8; 16],
    pub size: u64,
    pub shards: u16,
    /// The number of the last start that used it. Its generations are below the next start's.
    pub start: u32,
}

/// Why a page is not a label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LabelError {
    Foreign,
    Damaged,
    Version(u32),
}

impl Label {
    pub const COPIES: [u64; 2] = [0, PAGE];

    /// The most bytes of a note.
    pub const NOTE_LEN: usize = PAGE_LEN - LABEL_LEN - 6;

    /// The `note` says how much of which node's history the device has seen.
    pub fn encode(&self, note: &[u8], page: &mut [u8]) {
        assert!(note.len() <= Self::NOTE_LEN);
        let length = u16::try_from(note.len()).unwrap_or(0).to_le_bytes();
        let (size, shards) = (self.size.to_le_bytes(), self.shards.to_le_bytes());
        let (version, start) = (VERSION.to_le_bytes(), self.start.to_le_bytes());
        fill(page, &[&MAGIC, &version, &self.id, &size, &shards, &start, &length, note]);
        seal(page);
    }

    /// Also gives the note.
    pub fn decode(page: &[u8]) -> Result<(Self, &[u8]), LabelError> {
        let mut fields = Fields(page);
        if fields.take() != MAGIC {
            return Err(LabelError::Foreign);
        }
        match fields.u32() {
            _ if !is_sealed(page) => Err(LabelError::Damaged),
            1 | VERSION => {
                let (id, size) = (fields.take(), fields.u64());
                let (shards, start) = (u16::from_le_bytes(fields.take()), fields.u32());
                let length = u16::from_le_bytes(fields.take()).into();
                let note = fields.0.get(..length).ok_or(LabelError::Damaged)?;
                Ok((Self { id, size, shards, start }, note))
            }
            other => Err(LabelError::Version(other)),
        }
    }
}

/// Which summary entries and which bytes of a log count. Both only grow.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Anchor {
    pub serials: Range<u64>,
    pub positions: Range<u64>,
}

impl Anchor {
    pub fn decode(body: &[u8]) -> Self {
        let mut fields = Fields(body);
        Self { serials: fields.u64()..fields.u64(), positions: fields.u64()..fields.u64() }
    }
}

/// Stands for an identity and a key. The record's trailer has both in full.
pub(crate) type Fingerprint = [u8; 16];

/// It starts with the identity's digest, so that a model's records can be told from their summary.
pub(crate) fn fingerprint(identity: &[u8; 32], key: &BlockKey) -> Fingerprint {
    let mix = |seed: &[u8; 8]| {
        let words = key.0.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let step = |state: u64, word: u64| {
            (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
        };
        words.chain([0]).fold(u64::from_le_bytes(*seed), step).to_le_bytes()
    };
    let (seeds, mut fingerprint) = (identity.as_chunks().0, [0; 16]);
    fill(&mut fingerprint, &[&identity[..4], &mix(&seeds[1])[..4], &mix(&seeds[2])]);
    fingerprint
}

pub(super) fn tenant_tag(name: &str) -> u64 {
    Fields(&CacheIdentity::opaque(name, "flash").digest()).u64()
}

/// What a summary says of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Summary {
    pub fingerprint: Fingerprint,
    pub tenant: u64,
    pub generation: u64,
    pub position: u64,
    pub length: u32,
    pub reuses: u8,
}

/// Whose page this is, and which. A page found anywhere else is invalid.
#[derive(Clone, Copy, Debug)]
pub(super) struct PageName {
    pub device: [u8; 16],
    pub log: u16,
    pub number: u64,
}

impl PageName {
    pub fn encode_anchor(self, anchor: &Anchor, page: &mut [u8]) {
        let Anchor { serials, positions } = anchor;
        let fields = [serials.start, serials.end, positions.start, positions.end];
        fill(self.begin(page), &[fields.map(u64::to_le_bytes).as_flattened()]);
        seal(page);
    }

    /// `None` is a tombstone, or a place that has no record yet.
    pub fn encode_summaries(self, entries: impl Iterator<Item = Option<Summary>>, page: &mut [u8]) {
        for (entry, bytes) in entries.zip(self.begin(page).chunks_exact_mut(ENTRY_LEN)) {
            let Some(entry) = entry else { continue };
            let numbers = [entry.tenant, entry.generation, entry.position].map(u64::to_le_bytes);
            let (length, flags) = (entry.length.to_le_bytes(), [entry.reuses, 1]);
            fill(bytes, &[&entry.fingerprint, numbers.as_flattened(), &length, &flags]);
        }
        seal(page);
    }

    /// The page's body, if it is whole and has this name.
    pub fn open(self, page: &[u8]) -> Option<&[u8]> {
        let mut fields = Fields(page);
        let name = (fields.take(), fields.u64(), u16::from_le_bytes(fields.take()));
        let is_valid = name == (self.device, self.number, self.log) && is_sealed(page);
        is_valid.then(|| &page[HEADER_LEN..])
    }

    fn begin(self, page: &mut [u8]) -> &mut [u8] {
        fill(page, &[&self.device, &self.number.to_le_bytes(), &self.log.to_le_bytes()]);
        &mut page[HEADER_LEN..]
    }
}

impl Summary {
    /// The entry at `place` in a page's body.
    pub fn decode(body: &[u8], place: u64) -> Option<Self> {
        let mut fields = Fields(body.chunks_exact(ENTRY_LEN).nth(place.try_into().ok()?)?);
        let (fingerprint, tenant, generation) = (fields.take(), fields.u64(), fields.u64());
        let (position, length, [reuses, is_live]) = (fields.u64(), fields.u32(), fields.take());
        (is_live == 1).then_some(Self { fingerprint, tenant, generation, position, length, reuses })
    }
}

/// The last bytes of a record, which say whose block it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Trailer {
    pub identity: [u8; 32],
    pub key: BlockKey,
    pub tenant: u64,
    pub generation: u64,
    pub length: u32,
    pub checksum: Checksum,
}

impl Trailer {
    pub fn encode(&self, bytes: &mut [u8]) {
        let numbers = [self.tenant, self.generation, self.checksum.value].map(u64::to_le_bytes);
        let (length, algorithm) = (self.length.to_le_bytes(), [self.checksum.algorithm]);
        fill(bytes, &[&self.identity, &self.key.0, numbers.as_flattened(), &length, &algorithm]);
        seal(bytes);
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes);
        let (identity, key) = (fields.take(), BlockKey(fields.take()));
        let (tenant, generation, value) = (fields.u64(), fields.u64(), fields.u64());
        let (length, [algorithm]) = (fields.u32(), fields.take());
        let checksum = Checksum { value, algorithm };
        is_sealed(bytes).then_some(Self { identity, key, tenant, generation, length, checksum })
    }
}

/// The bytes that a block of `length` takes with its trailer.
pub(crate) fn record_bytes(length: u32) -> u64 {
    (u64::from(length) + TRAILER_LEN).next_multiple_of(PAGE)
}

/// Writes the fields in order, and zeroes after them.
fn fill(mut bytes: &mut [u8], fields: &[&[u8]]) {
    for field in fields {
        let (written, rest) = bytes.split_at_mut(field.len());
        written.copy_from_slice(field);
        bytes = rest;
    }
    bytes.fill(0);
}

/// Ends `bytes` with the CRC-32 of the rest.
fn seal(bytes: &mut [u8]) {
    if let Some((body, crc)) = bytes.split_last_chunk_mut() {
        *crc = crc32fast::hash(body).to_le_bytes();
    }
}

fn is_sealed(bytes: &[u8]) -> bool {
    bytes.split_last_chunk().is_some_and(|(body, crc)| *crc == crc32fast::hash(body).to_le_bytes())
}

/// Reads fields in order. Past the end they are zero.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> [u8; N] {
        let (field, rest) = self.0.split_first_chunk().unwrap_or((&[0; N], &[]));
        self.0 = rest;
        *field
    }

    fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.take())
    }

    fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.take())
    }
}
