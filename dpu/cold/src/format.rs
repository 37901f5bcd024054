//! Objects' names and bytes, and the journal's. `docs/cold.md` gives the layouts.

use std::collections::{BTreeMap, BTreeSet};

use kvdock_proto::{BlockKey, Checksum, Token};

const MAGIC: [u8; 8] = *b"KVDOCKCD";
const VERSION: u32 = 1;
/// Leaves room for every later stamp to have 16 digits too.
const MAX_STAMP: u64 = 9_000_000_000_000_000;
const JOURNAL: &str = "journal";

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("it is damaged")]
    Damaged,
    #[error("it has format version {0}, and this kvdockd reads {VERSION}; run the newer kvdockd")]
    Version(u32),
}

/// In the order in which they are deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Manifest,
    Pack,
    Tombstones,
}

const KINDS: [(Kind, &str); 3] =
    [(Kind::Manifest, "manifest"), (Kind::Pack, "pack"), (Kind::Tombstones, "tombstones")];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Object {
    pub kind: Kind,
    pub stamp: u64,
    pub tenant: String,
}

impl Object {
    pub fn new(kind: Kind, stamp: u64, tenant: &str) -> Self {
        Self { kind, stamp, tenant: tenant.into() }
    }

    pub fn name(&self) -> String {
        format!("{}/{:016}.{}", self.tenant, self.stamp, KINDS[self.kind as usize].1)
    }

    /// `None` for a name that kvdock did not make. Such an object is left alone.
    pub fn parse(name: &str) -> Option<Self> {
        let (tenant, rest) = name.split_once('/')?;
        let (stamp, suffix) = rest.split_once('.').filter(|(stamp, _)| stamp.len() == 16)?;
        let &(kind, _) = KINDS.iter().find(|(_, known)| *known == suffix)?;
        let object =
            Self::new(kind, stamp.parse().ok()?, Token::new(tenant, [0; 32]).ok()?.tenant());
        (object.name() == name && object.stamp < MAX_STAMP).then_some(object)
    }
}

/// An identity's digest, and a key.
pub(crate) type Name = ([u8; 32], BlockKey);

/// One block of a pack. Blocks lie end to end, in the order of their manifest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Listed {
    pub name: Name,
    pub length: u32,
    pub checksum: Checksum,
}

/// What one tenant has withdrawn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Tombstones {
    Of(BTreeSet<Name>),
    All,
}

impl Default for Tombstones {
    fn default() -> Self {
        Self::Of(BTreeSet::new())
    }
}

impl Tombstones {
    /// Past this many, all of the tenant's blocks are withdrawn.
    const MAX: usize = 1 << 18;

    /// Whether they should be sent without waiting for more.
    pub fn are_many(&self) -> bool {
        !matches!(self, Self::Of(names) if names.len() < Self::MAX / 64)
    }

    pub fn add(&mut self, more: Self) {
        match (&mut *self, more) {
            (Self::Of(own), Self::Of(more)) if own.len() + more.len() <= Self::MAX => {
                own.extend(more);
            }
            _ => *self = Self::All,
        }
    }

    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::All => out.extend(u64::MAX.to_le_bytes()),
            Self::Of(names) => {
                out.extend((names.len() as u64).to_le_bytes());
                names.iter().for_each(|(identity, key)| out.extend(identity.iter().chain(&key.0)));
            }
        }
    }

    fn take(body: &mut &[u8]) -> Result<Self, FormatError> {
        match u64::from_le_bytes(take(body)?) {
            u64::MAX => Ok(Self::All),
            count => (0..count).map(|_| take_name(body)).collect::<Result<_, _>>().map(Self::Of),
        }
    }
}

pub(crate) fn encode_manifest(name: &str, blocks: &[Listed]) -> Vec<u8> {
    seal(name, |out| {
        for Listed { name: (identity, key), length, checksum } in blocks {
            out.extend(identity.iter().chain(&key.0));
            out.extend(length.to_le_bytes());
            out.extend(checksum.value.to_le_bytes());
            out.push(checksum.algorithm);
        }
    })
}

pub(crate) fn decode_manifest(name: &str, bytes: &[u8]) -> Result<Vec<Listed>, FormatError> {
    let (body, mut blocks) = (&mut open(name, bytes)?, Vec::new());
    while !body.is_empty() {
        let (name, length) = (take_name(body)?, u32::from_le_bytes(take(body)?));
        let (value, [algorithm]) = (u64::from_le_bytes(take(body)?), take(body)?);
        blocks.push(Listed { name, length, checksum: Checksum { value, algorithm } });
    }
    Ok(blocks)
}

pub(crate) fn encode_tombstones(name: &str, tombstones: &Tombstones) -> Vec<u8> {
    seal(name, |out| tombstones.put(out))
}

pub(crate) fn decode_tombstones(name: &str, bytes: &[u8]) -> Result<Tombstones, FormatError> {
    Tombstones::take(&mut open(name, bytes)?)
}

/// In the journal, this name stands for each tenant that the bucket turns out to have.
pub const EVERY_TENANT: &str = "*";

/// Tombstones by tenant.
pub(crate) type Journal = BTreeMap<String, Tombstones>;

pub(crate) fn encode_journal<'a>(
    tenants: impl Iterator<Item = (&'a String, &'a Tombstones)>,
) -> Vec<u8> {
    seal(JOURNAL, |out| {
        for (tenant, tombstones) in tenants {
            out.extend(tenant.bytes().chain([0]));
            tombstones.put(out);
        }
    })
}

pub(crate) fn decode_journal(bytes: &[u8]) -> Result<Journal, FormatError> {
    let (body, mut journal) = (&mut open(JOURNAL, bytes)?, Journal::new());
    while let Some(end) = body.iter().position(|&byte| byte == 0) {
        let tenant = String::from_utf8_lossy(&body[..end]).into_owned();
        *body = &body[end + 1..];
        journal.entry(tenant).or_default().add(Tombstones::take(body)?);
    }
    Ok(journal)
}

/// The CRC covers the name too, so that the bytes are invalid under any other.
fn seal(name: &str, write_body: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
    write_body(&mut out);
    out.extend(crc(name, &out));
    out
}

fn open<'a>(name: &str, bytes: &'a [u8]) -> Result<&'a [u8], FormatError> {
    let (mut body, found) = bytes.split_last_chunk().ok_or(FormatError::Damaged)?;
    if *found != crc(name, body) || take(&mut body)? != MAGIC {
        return Err(FormatError::Damaged);
    }
    match u32::from_le_bytes(take(&mut body)?) {
        VERSION => Ok(body),
        other => Err(FormatError::Version(other)),
    }
}

fn crc(name: &str, bytes: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(name.as_bytes());
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}

fn take<const N: usize>(body: &mut &[u8]) -> Result<[u8; N], FormatError> {
    let (field, rest) = body.split_first_chunk().ok_or(FormatError::Damaged)?;
    *body = rest;
    Ok(*field)
}

fn take_name(body: &mut &[u8]) -> Result<Name, FormatError> {
    Ok((take(body)?, BlockKey(take(body)?)))
}
