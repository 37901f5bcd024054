//! The journal's bytes. `docs/stores.md` gives the layout.

use kvdock_core::Invalidation;
use kvdock_proto::BlockKey;

const MAGIC: [u8; 8] = *b"KVDOCKJL";
const VERSION: u32 = 1;
pub const HEADER_LEN: usize = 24;
pub const RECORD_LEN: usize = 149;
const TENANT_LEN: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum JournalError {
    #[error("it is damaged")]
    Damaged,
    #[error("it has format version {0}, and this kvdockd reads {VERSION}; run the newer kvdockd")]
    Version(u32),
}

/// `first` is the position of the record that follows.
pub fn header(first: u64) -> Vec<u8> {
    seal([&MAGIC[..], &VERSION.to_le_bytes(), &first.to_le_bytes()].concat(), 0)
}

/// The records of one write, from position `first` on.
pub fn records(first: u64, entries: &[Invalidation]) -> Vec<u8> {
    let record = |(position, Invalidation { tenant, block, before }): (u64, &Invalidation)| {
        let mut bytes = tenant.as_bytes().to_vec();
        bytes.resize(TENANT_LEN, 0);
        let (identity, key) = block.unwrap_or(([0; 32], BlockKey([0; 32])));
        bytes.extend(identity.iter().chain(&key.0));
        bytes.extend([*before, first].map(u64::to_le_bytes).as_flattened());
        bytes.push(block.is_some().into());
        seal(bytes, position)
    };
    (first..).zip(entries).flat_map(record).collect()
}

/// The first position, and the entries from there on. A last write that was cut short is left out,
/// since nobody has been told of it.
pub fn decode(bytes: &[u8]) -> Result<(u64, Vec<Invalidation>), JournalError> {
    let (header, records) = bytes.split_at_checked(HEADER_LEN).ok_or(JournalError::Damaged)?;
    let header = open(header, 0).and_then(|header| header.strip_prefix(&MAGIC));
    let (version, first) =
        header.and_then(<[u8]>::split_first_chunk).ok_or(JournalError::Damaged)?;
    if *version != VERSION.to_le_bytes() {
        return Err(JournalError::Version(u32::from_le_bytes(*version)));
    }
    let first = u64::from_le_bytes(first.as_chunks().0[0]);
    let mut records = records.chunks_exact(RECORD_LEN).zip(first..).map(decode_record);
    let entries: Vec<_> = records.by_ref().map_while(|record| Some(record?.0)).collect();
    let end = first + entries.len() as u64;
    let is_last_write = records.flatten().all(|(_, write)| write <= end);
    is_last_write.then_some((first, entries)).ok_or(JournalError::Damaged)
}

/// Also gives the first position of the write that it was in.
fn decode_record((bytes, position): (&[u8], u64)) -> Option<(Invalidation, u64)> {
    let (tenant, rest) = open(bytes, position)?.split_at(TENANT_LEN);
    let tenant = str::from_utf8(tenant).ok()?.trim_end_matches('\0').into();
    let (&[identity, key], rest) = rest.as_chunks() else { return None };
    let (&[before, write], &[has_block]) = rest.as_chunks() else { return None };
    let block = (has_block == 1).then_some((identity, BlockKey(key)));
    let before = u64::from_le_bytes(before);
    Some((Invalidation { tenant, block, before }, u64::from_le_bytes(write)))
}

/// The checksum covers the position, so that the bytes are invalid anywhere else.
fn seal(mut bytes: Vec<u8>, position: u64) -> Vec<u8> {
    bytes.extend(crc(&bytes, position));
    bytes
}

fn open(bytes: &[u8], position: u64) -> Option<&[u8]> {
    let (body, found) = bytes.split_last_chunk()?;
    (*found == crc(body, position)).then_some(body)
}

fn crc(bytes: &[u8], position: u64) -> [u8; 4] {
    crc32fast::hash(&[&position.to_le_bytes(), bytes].concat()).to_le_bytes()
}
