//! Objects' names and bytes. `docs/cold.md` gives the layouts.

use std::collections::BTreeSet;

use kvdock_core::{Address, Invalidation, ModelTag, Provenance};
use kvdock_history::Stamp;
use kvdock_proto::{BlockKey, Checksum, Checksummer, Token};

use crate::Block;

const MAGIC: [u8; 8] = *b"KVDOCKCD";
/// Only manifests differ between the versions, so only they are written as the latest.
const VERSION: u32 = 2;
/// Leaves room for every later stamp to have 16 digits too.
const MAX_STAMP: u64 = 9_000_000_000_000_000;
const JOURNAL: &str = "journal";
pub(crate) const HEAD: &str = "head";
pub(crate) const SALTS: &str = "marks";
/// An empty object that sorts after all others, so that a listing which has it was not cut short.
pub(crate) const END: &str = "~end";

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("it is damaged")]
    Damaged,
    #[error(
        "it has format version {0}, and this kvdockd reads up to {VERSION}; run the newer kvdockd"
    )]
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
    pub provenance: Provenance,
}

/// Whether a block's bytes give the checksum that its writer sent.
pub(crate) fn is_intact(address: &Address, Block { checksum, bytes, .. }: &Block) -> bool {
    let mut found = Checksummer::new(&address.key, bytes.len().try_into().unwrap_or(u32::MAX));
    found.update(bytes);
    found.finish() == *checksum
}

/// What one tenant has withdrawn. A name is a block's or a [selector's](kvdock_core::Selector::name).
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
    seal_as(VERSION, name, |out| {
        for Listed { name: (identity, key), length, checksum, provenance } in blocks {
            out.extend(identity.iter().chain(&key.0));
            out.extend(length.to_le_bytes());
            out.extend(checksum.value.to_le_bytes());
            out.push(checksum.algorithm);
            out.extend([provenance.model.0, provenance.stored.to_le_bytes()].as_flattened());
        }
    })
}

pub(crate) fn decode_manifest(name: &str, bytes: &[u8]) -> Result<Vec<Listed>, FormatError> {
    let ((version, mut body), mut blocks) = (open_any(name, bytes)?, Vec::new());
    let body = &mut body;
    while !body.is_empty() {
        let (name, length) = (take_name(body)?, u32::from_le_bytes(take(body)?));
        let (value, [algorithm]) = (u64::from_le_bytes(take(body)?), take(body)?);
        let [model, stored] = if version == 1 { [[0; 4]; 2] } else { [take(body)?, take(body)?] };
        let provenance = Provenance { model: ModelTag(model), stored: u32::from_le_bytes(stored) };
        blocks.push(Listed { name, length, checksum: Checksum { value, algorithm }, provenance });
    }
    Ok(blocks)
}

/// `links` are the lists of tombstones before it, so that a start finds them with no listing.
pub(crate) fn encode_tombstones(name: &str, tombstones: &Tombstones, links: &[Object]) -> Vec<u8> {
    seal(name, |out| {
        tombstones.put(out);
        put_links(links, out);
    })
}

pub(crate) fn decode_tombstones(
    name: &str,
    bytes: &[u8],
) -> Result<(Tombstones, Vec<Object>), FormatError> {
    let body = &mut open(name, bytes)?;
    Ok((Tombstones::take(body)?, take_links(body)?))
}

/// Says whose the prefix is, and how much of that node's history it has seen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Head {
    pub stamp: Stamp,
    /// Its node's count of starts.
    pub start: u32,
    pub is_running: bool,
    /// Whether its node may have acknowledged an invalidation that the bucket lacks.
    pub is_open: bool,
    /// Rises with each write, which shows that the node is alive.
    pub beat: u64,
    /// No pack has a higher stamp, or gets one before the next head is written.
    pub last_stamp: u64,
    /// Packs with a lower stamp are void.
    pub void_below: u64,
    /// The checksum of the purge salts, unless a fleet keeps those.
    pub salts: Option<u32>,
    /// The latest lists of tombstones.
    pub links: Vec<Object>,
}

impl Head {
    pub fn encode(&self) -> Vec<u8> {
        seal(HEAD, |out| {
            out.extend(self.stamp.encode());
            out.extend(
                [self.beat, self.last_stamp, self.void_below].map(u64::to_le_bytes).concat(),
            );
            out.extend([self.is_running, self.is_open, self.salts.is_some()].map(u8::from));
            out.extend([self.salts.unwrap_or(0), self.start].map(u32::to_le_bytes).concat());
            put_links(&self.links, out);
        })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let (stamp, mut body) = Stamp::decode(open(HEAD, bytes)?).ok_or(FormatError::Damaged)?;
        let body = &mut body;
        let [beat, last_stamp, void_below] =
            [take(body)?, take(body)?, take(body)?].map(u64::from_le_bytes);
        let [is_running, is_open, has_salts] = take(body)?.map(|flag| flag == 1);
        let salts = Some(u32::from_le_bytes(take(body)?)).filter(|_| has_salts);
        let start = u32::from_le_bytes(take(body)?);
        let (last_stamp, links) = (last_stamp.min(MAX_STAMP), take_links(body)?);
        Ok(Self { stamp, start, is_running, is_open, beat, last_stamp, void_below, salts, links })
    }
}

pub(crate) fn encode_salts(salts: &[u8]) -> Vec<u8> {
    seal(SALTS, |out| out.extend(salts))
}

pub(crate) fn decode_salts(bytes: &[u8]) -> Result<&[u8], FormatError> {
    open(SALTS, bytes)
}

/// What a release with no journal of its own kept of the invalidations that a bucket lacked. `None`
/// if that was all of them.
pub fn decode_unsent(bytes: &[u8]) -> Result<Option<Vec<Invalidation>>, FormatError> {
    let (body, mut entries) = (&mut open(JOURNAL, bytes)?, Vec::new());
    while let Some(tenant) = take_text(body) {
        // Flash had these already.
        let entry = |block| Invalidation { tenant: tenant.clone(), block, before: 0 };
        match Tombstones::take(body)? {
            _ if tenant == "*" => return Ok(None),
            Tombstones::All => entries.push(entry(None)),
            Tombstones::Of(names) => entries.extend(names.into_iter().map(Some).map(entry)),
        }
    }
    Ok(Some(entries))
}

fn put_links(links: &[Object], out: &mut Vec<u8>) {
    for link in links {
        out.extend(link.tenant.bytes().chain([0]).chain(link.stamp.to_le_bytes()));
    }
}

fn take_links(body: &mut &[u8]) -> Result<Vec<Object>, FormatError> {
    let mut links = Vec::new();
    while let Some(tenant) = take_text(body) {
        let link = Object::new(Kind::Tombstones, u64::from_le_bytes(take(body)?), &tenant);
        links.push(Object::parse(&link.name()).ok_or(FormatError::Damaged)?);
    }
    Ok(links)
}

fn take_text(body: &mut &[u8]) -> Option<String> {
    let end = body.iter().position(|&byte| byte == 0)?;
    let text = String::from_utf8_lossy(&body[..end]).into_owned();
    *body = &body[end + 1..];
    Some(text)
}

fn seal(name: &str, write_body: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    seal_as(1, name, write_body)
}

/// The CRC covers the name too, so that the bytes are invalid under any other.
fn seal_as(version: u32, name: &str, write_body: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = [&MAGIC[..], &version.to_le_bytes()].concat();
    write_body(&mut out);
    out.extend(crc(name, &out));
    out
}

fn open<'a>(name: &str, bytes: &'a [u8]) -> Result<&'a [u8], FormatError> {
    Ok(open_any(name, bytes)?.1)
}

/// Also gives the version.
fn open_any<'a>(name: &str, bytes: &'a [u8]) -> Result<(u32, &'a [u8]), FormatError> {
    let (mut body, found) = bytes.split_last_chunk().ok_or(FormatError::Damaged)?;
    if *found != crc(name, body) || take(&mut body)? != MAGIC {
        return Err(FormatError::Damaged);
    }
    match u32::from_le_bytes(take(&mut body)?) {
        version @ 1..=VERSION => Ok((version, body)),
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
