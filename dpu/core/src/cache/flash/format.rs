//! The bytes on a device. `docs/flash.md` gives the layouts.

use kvdock_proto::{BlockKey, Checksum, SaltTag};
use sha2::{Digest, Sha256};

use crate::cache::policy::AccessRecord;
use crate::{ModelTag, Provenance};

/// The unit of every read and write.
pub const PAGE: u64 = PAGE_LEN as u64;
pub const PAGE_LEN: usize = 4096;
pub const VERSION: u32 = 3;
pub(super) const ENTRIES_PER_PAGE: usize = 84;

const MAGIC: [u8; 8] = *b"KVDOCKFL";
const LABEL_LEN: usize = 44;
const HEADER_LEN: usize = 60;
const ENTRY_LEN: usize = 48;
/// The number that a superblock has in place of a table page's.
pub(super) const SUPERBLOCK: u64 = u64::MAX;

/// Says what a device is. Its first two pages each hold a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// Drawn anew by each format, which leaves every older table invalid.
    pub id: [u8; 16],
    pub size: u64,
    pub shards: u16,
    /// How many zones each shard has: one, or two on a device that was formatted as version 1.
    pub zones: u16,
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

    /// For a device that is formatted now.
    pub fn new(id: [u8; 16], size: u64, shards: u16) -> Self {
        Self { id, size, shards, zones: 1, start: 0 }
    }

    /// The `note` says how much of which node's history the device has seen.
    pub fn encode(&self, note: &[u8], page: &mut [u8]) {
        assert!(note.len() <= Self::NOTE_LEN);
        let length = u16::try_from(note.len()).unwrap_or(0).to_le_bytes();
        let (size, shards) = (self.size.to_le_bytes(), self.shards.to_le_bytes());
        let (version, start) = (VERSION.to_le_bytes(), self.start.to_le_bytes());
        let zones = self.zones.to_le_bytes();
        fill(page, &[&MAGIC, &version, &self.id, &size, &shards, &start, &zones, &length, note]);
        add_crc(page);
    }

    /// Also gives the note.
    pub fn decode(page: &[u8]) -> Result<(Self, &[u8]), LabelError> {
        let mut fields = Fields(page);
        if fields.take() != MAGIC {
            return Err(LabelError::Foreign);
        }
        match fields.u32() {
            _ if !has_crc(page) => Err(LabelError::Damaged),
            version @ (1 | VERSION) => {
                let (id, size) = (fields.take(), fields.u64());
                let (shards, start) = (fields.u16(), fields.u32());
                let (zones, length) =
                    if version == 1 { (2, 0) } else { (fields.u16(), fields.u16()) };
                let note = fields.0.get(..length.into()).filter(|_| matches!(zones, 1 | 2));
                Ok((Self { id, size, shards, zones, start }, note.ok_or(LabelError::Damaged)?))
            }
            other => Err(LabelError::Version(other)),
        }
    }
}

/// Which pages of a zone's table count. They wrap round the table's end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Superblock {
    pub first: u64,
    pub pages: u64,
    /// So many pages at the end of the data have never been written.
    pub untouched: u64,
    /// Whether the free room may hold bytes that have been erased.
    pub needs_scrub: bool,
}

impl Superblock {
    pub fn decode(body: &[u8]) -> Self {
        let mut fields = Fields(body);
        let (first, pages, untouched) = (fields.u64(), fields.u64(), fields.u64());
        Self { first, pages, untouched, needs_scrub: fields.u64() != 0 }
    }
}

/// Stands for an identity and a key in the index. A record's [`seal`] covers both in full.
pub(super) type Fingerprint = [u8; 10];

/// It starts with the key's salt tag, so that an erase can tell an end user's records.
pub(super) fn fingerprint(identity: &[u8; 32], key: &BlockKey) -> Fingerprint {
    let mut fingerprint = [0; 10];
    fill(&mut fingerprint, &[&SaltTag::of_key(key).0, &mix(identity, key).to_le_bytes()[..6]]);
    fingerprint
}

pub(super) fn salt_tag(fingerprint: &Fingerprint) -> SaltTag {
    SaltTag(Fields(fingerprint).take())
}

pub(super) fn mix(identity: &[u8; 32], key: &BlockKey) -> u64 {
    let words = key.0.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
    let step =
        |state: u64, word: u64| (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    words.chain([0]).fold(Fields(&identity[16..]).u64(), step)
}

pub(super) use kvdock_proto::{TenantTag, tenant_tag};

/// Binds a payload, through its checksum, to one writing of one block. Bytes that are read back
/// are a hit only if they give the seal that the index has. The CRC is not hashed, so the seal
/// catches every error that the CRC does.
pub(crate) fn seal(
    (identity, key): (&[u8; 32], &BlockKey),
    generation: u64,
    length: u32,
    checksum: Checksum,
) -> u32 {
    let digest = Sha256::new()
        .chain_update(identity)
        .chain_update(key.0)
        .chain_update(generation.to_le_bytes())
        .chain_update(length.to_le_bytes())
        .chain_update([checksum.algorithm]);
    let value = checksum.value.to_le_bytes();
    let mut halves = Fields(&value);
    Fields(&digest.finalize()).u32() ^ halves.u32() ^ halves.u32()
}

/// What an entry describes. Pages are counted from the start of the zone's data, and slots from
/// the superblock's first page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Location {
    /// A block that lies together from this page on.
    Whole(u64),
    /// A block in several pieces. This is the slot of the first.
    Split(u64),
    /// A piece that starts at this page. In place of a seal it has the slot of the next.
    Piece(u64),
}

impl Location {
    pub fn pack(self) -> [u8; 5] {
        let (kind, number) = match self {
            Self::Whole(page) => (1, page),
            Self::Split(slot) => (2, slot),
            Self::Piece(page) => (3, page),
        };
        Fields(&(number << 2 | kind).to_le_bytes()).take()
    }

    /// `None` for zeroes, which are an empty slot.
    pub fn unpack(packed: [u8; 5]) -> Option<Self> {
        let mut wide = [0; 8];
        fill(&mut wide, &[&packed]);
        let number = u64::from_le_bytes(wide) >> 2;
        match packed[0] & 3 {
            0 => None,
            1 => Some(Self::Whole(number)),
            2 => Some(Self::Split(number)),
            _ => Some(Self::Piece(number)),
        }
    }
}

/// An entry of a table, as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Record {
    pub fingerprint: Fingerprint,
    pub tenant: TenantTag,
    pub generation: u64,
    pub seal: u32,
    pub provenance: Provenance,
    pub location: Location,
    pub length: u32,
    pub access_record: AccessRecord,
}

impl Record {
    /// Each slot of a page's body.
    pub fn decode_all(body: &[u8]) -> impl Iterator<Item = Option<Self>> {
        entries(body).map(|mut fields| {
            let (fingerprint, tenant) = (fields.take(), fields.take());
            let (model, generation, seal) = (ModelTag(fields.take()), fields.u64(), fields.u32());
            let provenance = Provenance { model, stored: fields.u32() };
            let (location, length) = (Location::unpack(fields.take())?, fields.u32());
            let (tick, [reuses]) = (fields.u32(), fields.take());
            let access_record = AccessRecord { tick, reuses };
            Some(Self {
                fingerprint,
                tenant,
                generation,
                seal,
                provenance,
                location,
                length,
                access_record,
            })
        })
    }

    fn encode(&self, bytes: &mut [u8]) {
        let Provenance { model: ModelTag(model), stored } = self.provenance;
        let before = [self.seal, stored].map(u32::to_le_bytes);
        let after = [self.length, self.access_record.tick].map(u32::to_le_bytes);
        fill(
            bytes,
            &[
                &self.fingerprint,
                &self.tenant,
                &model,
                &self.generation.to_le_bytes(),
                before.as_flattened(),
                &self.location.pack(),
                after.as_flattened(),
                &[self.access_record.reuses],
            ],
        );
    }

    /// Whether the two differ at most in what a use of the block changes.
    pub fn is_same_block(&self, other: &Self) -> bool {
        let provenance = Provenance { model: self.provenance.model, ..other.provenance };
        *self == Self { access_record: self.access_record, provenance, ..*other }
    }
}

pub(super) fn entries(body: &[u8]) -> impl Iterator<Item = Fields<'_>> {
    body.chunks_exact(ENTRY_LEN).take(ENTRIES_PER_PAGE).map(Fields)
}

/// Whose page this is, and which. A page found anywhere else is invalid.
#[derive(Clone, Copy, Debug)]
pub(super) struct PageName {
    pub device: [u8; 16],
    pub zone: u16,
    pub number: u64,
    /// Pages of version 1 have zero.
    pub version: u32,
}

impl PageName {
    pub fn encode_superblock(self, superblock: Superblock, page: &mut [u8]) {
        let Superblock { first, pages, untouched, needs_scrub } = superblock;
        let fields = [first, pages, untouched, needs_scrub.into()].map(u64::to_le_bytes);
        fill(self.begin(page), &[fields.as_flattened()]);
        add_crc(page);
    }

    /// `None` is an empty slot, which is also what a tombstone is.
    pub fn encode_table(self, records: impl Iterator<Item = Option<Record>>, page: &mut [u8]) {
        for (record, bytes) in records.zip(self.begin(page).chunks_exact_mut(ENTRY_LEN)) {
            record.inspect(|record| record.encode(bytes));
        }
        add_crc(page);
    }

    /// The page's body, if it is whole and has this name.
    pub fn open(self, page: &[u8]) -> Option<&[u8]> {
        let mut fields = Fields(page);
        let name = (fields.take(), fields.u64(), fields.u16(), fields.u32());
        let is_valid = name == (self.device, self.number, self.zone, self.version) && has_crc(page);
        is_valid.then(|| &page[HEADER_LEN..])
    }

    fn begin(self, page: &mut [u8]) -> &mut [u8] {
        let (number, zone) = (self.number.to_le_bytes(), self.zone.to_le_bytes());
        fill(page, &[&self.device, &number, &zone, &self.version.to_le_bytes()]);
        &mut page[HEADER_LEN..]
    }
}

/// The bit of an entry's length that says that a footer follows the payload.
pub(super) const HAS_FOOTER: u32 = 1 << 31;

/// The pages that a block takes, given its entry's length.
pub(super) fn pages_for(length: u32) -> u64 {
    u64::from(length & !HAS_FOOTER).div_ceil(PAGE).max(1) + u64::from(length & HAS_FOOTER != 0)
}

/// Writes the fields in order, and zeroes after them.
pub(super) fn fill(mut bytes: &mut [u8], fields: &[&[u8]]) {
    for field in fields {
        let (written, rest) = bytes.split_at_mut(field.len());
        written.copy_from_slice(field);
        bytes = rest;
    }
    bytes.fill(0);
}

/// Ends `bytes` with the CRC-32 of the rest.
pub(super) fn add_crc(bytes: &mut [u8]) {
    if let Some((body, crc)) = bytes.split_last_chunk_mut() {
        *crc = crc32fast::hash(body).to_le_bytes();
    }
}

pub(super) fn has_crc(bytes: &[u8]) -> bool {
    bytes.split_last_chunk().is_some_and(|(body, crc)| *crc == crc32fast::hash(body).to_le_bytes())
}

/// Reads fields in order. Past the end they are zero.
pub(super) struct Fields<'a>(pub &'a [u8]);

impl Fields<'_> {
    pub fn take<const N: usize>(&mut self) -> [u8; N] {
        let (field, rest) = self.0.split_first_chunk().unwrap_or((&[0; N], &[]));
        self.0 = rest;
        *field
    }

    pub fn u16(&mut self) -> u16 {
        u16::from_le_bytes(self.take())
    }

    pub fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.take())
    }

    pub fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.take())
    }
}
