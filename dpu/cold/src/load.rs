//! Builds the catalogue from the bucket's manifests and tombstones, once after each start.
//!
//! A listing that stops early is refused. One with gaps may lose packs, but no tombstone: the head
//! leads to every list of those.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use kvdock_history::Doubt;
use kvdock_proto::fault_point;

use crate::catalogue::Catalogue;
use crate::format::{self, END, FormatError, Kind, Object};
use crate::state::ArchiveState;
use crate::{Bucket, BucketError, Report};

const CONCURRENT_READS: usize = 16;
/// No manifest or list of tombstones is near this long.
const LONGEST_OBJECT: u64 = 64 << 20;

pub(crate) async fn run(
    shared: &RefCell<ArchiveState>,
    bucket: &impl Bucket,
) -> Result<(), String> {
    let listing = list(bucket).await?;
    let parse = |(name, size): (String, u64)| Some((Object::parse(&name)?, size));
    let sizes: BTreeMap<Object, u64> = listing.into_iter().filter_map(parse).collect();
    let (oldest, max_blocks) = (shared.borrow().oldest_stamp(), shared.borrow().config.max_blocks);
    let head = shared.borrow().owner.wanted.clone();
    let floor = oldest.max(head.void_below);

    // Newest first, so that it is the oldest packs that do not fit.
    let read = async |(object, &size): (&Object, &u64)| {
        let is_useful = object.stamp >= floor && (1..=LONGEST_OBJECT).contains(&size);
        let bytes = if is_useful { read(bucket, object, size).await? } else { Bytes::new() };
        Ok::<_, String>((object.clone(), bytes))
    };
    let read_all = |kind| {
        let listed = sizes.iter().rev().filter(move |(object, _)| object.kind == kind);
        stream::iter(listed).map(&read).buffered(CONCURRENT_READS)
    };
    let (mut catalogue, mut manifests) = (Catalogue::default(), read_all(Kind::Manifest));
    while let Some(read) = manifests.next().await {
        let (object, bytes) = read?;
        let (name, tenant) = (object.name(), shared.borrow_mut().tenant_id(&object.tenant));
        let listed = unless_newer(&name, format::decode_manifest(&name, &bytes))?;
        let listed = listed.filter(|_| catalogue.blocks.len() < max_blocks).unwrap_or_default();
        let pack_bytes = sizes.get(&Object { kind: Kind::Pack, ..object.clone() });
        catalogue.add_pack((object.stamp, tenant), &listed, *pack_bytes.unwrap_or(&0));
    }

    let mut chain = Chain { floor, catalogue, ..Chain::default() };
    chain.linked.extend(head.links.iter().cloned());
    let mut lists = read_all(Kind::Tombstones);
    while let Some(read) = lists.next().await {
        let (object, bytes) = read?;
        chain.apply(shared, object, &bytes)?;
    }
    while let Some(object) = chain.next_unlisted().filter(|_| !fault_point!(TrustListing)) {
        let name = object.name();
        let found =
            bucket.read(&name).await.map_err(|error| format!("cannot read {name}: {error}"))?;
        chain.apply(shared, object, &found.unwrap_or_default().0)?;
    }
    shared.borrow_mut().take_over(chain, &sizes);
    Ok(())
}

/// A pack that is left out could not be erased, and a bucket of format 1 has no links.
async fn list(bucket: &impl Bucket) -> Result<Vec<(String, u64)>, String> {
    bucket.put(END, Bytes::new()).await.map_err(|error| format!("cannot write {END}: {error}"))?;
    let listing = bucket.list().await.map_err(|error| format!("cannot list it: {error}"))?;
    if listing.iter().any(|(name, _)| name == END) || fault_point!(TrustListing) {
        return Ok(listing);
    }
    Err(format!(
        "its listing stops before the last object, {END}; upgrade the service, or turn the bucket's versioning off"
    ))
}

/// The lists of tombstones, as they are applied.
#[derive(Default)]
struct Chain {
    catalogue: Catalogue,
    /// Nothing below this stamp counts.
    floor: u64,
    /// The stamp of the latest list that is missing or damaged. It could have named any block.
    broken_at: u64,
    applied: BTreeSet<Object>,
    linked: BTreeSet<Object>,
}

impl Chain {
    fn apply(
        &mut self,
        shared: &RefCell<ArchiveState>,
        object: Object,
        bytes: &[u8],
    ) -> Result<(), String> {
        if object.stamp < self.floor {
            return Ok(());
        }
        let name = object.name();
        match unless_newer(&name, format::decode_tombstones(&name, bytes))? {
            Some((tombstones, links)) => {
                let tenant = shared.borrow_mut().tenant_id(&object.tenant);
                self.catalogue.apply(tenant, &tombstones, object.stamp);
                self.linked.extend(links);
            }
            None if fault_point!(TrustBrokenBucket) => {}
            None => self.broken_at = self.broken_at.max(object.stamp),
        }
        self.applied.insert(object);
        Ok(())
    }

    fn next_unlisted(&self) -> Option<Object> {
        let counts = |object: &&Object| object.stamp >= self.floor.max(self.broken_at);
        self.linked.iter().rev().take_while(counts).find(|one| !self.applied.contains(one)).cloned()
    }
}

async fn read(bucket: &impl Bucket, object: &Object, size: u64) -> Result<Bytes, String> {
    let name = object.name();
    match bucket.get(&name, 0..size).await {
        Ok(bytes) if bytes.len() as u64 == size => Ok(bytes),
        Ok(_) => Err(format!("{name} is shorter than it was listed")),
        // A delete from before the start may land at any time.
        Err(BucketError::NotFound) => Ok(Bytes::new()),
        Err(error) => Err(format!("cannot read {name}: {error}")),
    }
}

/// `None` for a damaged object. One from a later release must not be taken for that, and deleted.
fn unless_newer<T>(name: &str, decoded: Result<T, FormatError>) -> Result<Option<T>, String> {
    match decoded {
        Err(error @ FormatError::Version(_)) => Err(format!("{name}: {error}")),
        other => Ok(other.ok()),
    }
}

impl ArchiveState {
    fn take_over(&mut self, chain: Chain, sizes: &BTreeMap<Object, u64>) {
        let Chain { catalogue, broken_at, applied, linked, .. } = chain;
        (self.catalogue, self.is_loaded) = (catalogue, true);
        let stamps = sizes.keys().chain(&applied).map(|object| object.stamp);
        self.last_stamp = stamps.fold(self.last_stamp, u64::max);
        let void_below = match self.owner.wanted.void_below {
            u64::MAX => self.next_stamp(),
            earlier => earlier.max(broken_at + 1),
        };
        let has_lost = self.catalogue.void_below(void_below) > 0;
        let had_packs = sizes.keys().any(|object| object.kind == Kind::Manifest);
        let doubt = self.doubt.filter(|_| had_packs).or(has_lost.then_some(Doubt::Failed));
        doubt.into_iter().for_each(|doubt| self.report(Report::Emptied(None, doubt)));

        // Those that nothing links to yet, as an earlier release left them.
        let loose = applied.difference(&linked).filter(|object| object.stamp >= void_below);
        self.owner.wanted.void_below = void_below;
        self.owner.wanted.links.extend(loose.cloned());
        if let [first, _, ..] = &self.owner.wanted.links[..] {
            // An empty list takes their names over, so that the head stays small.
            self.unsent.entry(first.tenant.clone()).or_default();
        }
        for (tenant, tombstones) in self.unsent.clone() {
            let tenant = self.tenant_id(&tenant);
            self.catalogue.apply(tenant, &tombstones, u64::MAX);
        }
        for (tenant, stored) in std::mem::take(&mut self.expired) {
            self.expire_blocks(tenant, stored);
        }
        for object in sizes.keys() {
            let is_orphan = object.kind == Kind::Pack
                && !sizes.contains_key(&Object { kind: Kind::Manifest, ..object.clone() });
            if is_orphan {
                self.doomed.insert(object.clone());
            } else if object.kind == Kind::Tombstones {
                self.sent_tombstones.insert(object.clone());
            }
        }
        self.restores.warm(&self.catalogue, &self.own_tenants, self.config.warm_bytes);
        let packs = self.catalogue.packs.values().filter(|&&blocks| blocks > 0).count();
        self.report(Report::Loaded { packs, blocks: self.catalogue.blocks.len() });
    }
}
