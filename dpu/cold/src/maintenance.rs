//! The jobs that change the bucket. One runs at a time, so stamps are in the order of events.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use kvdock_core::Wiped;

use kvdock_proto::fault_point;

use crate::catalogue::PackId;
use crate::format::{self, Kind, Listed, Object, Tombstones};
use crate::state::{ArchiveState, OpenPack, SealedPack};
use crate::{Block, Bucket, BucketError, Job, Report, load, repack};

const FIRST_BACKOFF_MS: u64 = 250;
const LONGEST_BACKOFF_MS: u64 = 30_000;

enum Chore {
    Load,
    /// Each links to the one before. With the position that they bring the bucket to.
    Tombstones(Vec<(Object, Bytes)>, u64),
    Pack(SealedPack),
    Repack(PackId),
    Delete(Object),
}

pub(crate) fn poll_job(shared: &Rc<RefCell<ArchiveState>>, bucket: &impl Bucket) -> Option<Job> {
    let chore = shared.borrow_mut().next_chore()?;
    let (shared, bucket) = (shared.clone(), bucket.clone());
    Some(Box::pin(async move {
        let outcome = run(chore, &shared, &bucket).await;
        shared.borrow_mut().end_chore(outcome);
    }))
}

async fn run(
    chore: Chore,
    shared: &RefCell<ArchiveState>,
    bucket: &impl Bucket,
) -> Result<(), String> {
    let failed = |verb, name: &str, error: BucketError| format!("cannot {verb} {name}: {error}");
    let put = async |name: String, bytes| {
        bucket.put(&name, bytes).await.map_err(|error| failed("write", &name, error))
    };
    match chore {
        Chore::Load => load::run(shared, bucket).await?,
        Chore::Tombstones(lists, position) => {
            for (object, bytes) in lists {
                // Even a put that fails may leave the object, to be deleted in its time.
                shared.borrow_mut().sent_tombstones.insert(object.clone());
                put(object.name(), bytes).await?;
                let state = &mut *shared.borrow_mut();
                state.sending.remove(&object.tenant);
                state.owner.wanted.links = vec![object];
            }
            shared.borrow_mut().owner.wanted.stamp.position = position;
        }
        Chore::Pack(SealedPack { object, bytes, manifest, cost, .. }) => {
            put(object.name(), bytes).await?;
            put(Object { kind: Kind::Manifest, ..object }.name(), manifest).await?;
            let state = &mut *shared.borrow_mut();
            (state.sealed, state.staged_bytes) = (None, state.staged_bytes - cost);
        }
        Chore::Repack(pack) => repack::run(pack, shared, bucket).await?,
        Chore::Delete(object) => {
            let name = object.name();
            bucket.delete(&name).await.map_err(|error| failed("delete", &name, error))?;
            shared.borrow_mut().doomed.remove(&object);
        }
    }
    Ok(())
}

impl ArchiveState {
    fn next_chore(&mut self) -> Option<Chore> {
        if self.is_busy || self.now < self.not_before || self.owner.is_lost() {
            return None;
        }
        if self.is_loaded && self.unsent.is_empty() {
            let wanted = &mut self.owner.wanted;
            wanted.stamp.position = self.position;
            wanted.is_open &= !self.is_flushing;
            wanted.is_running = !self.is_flushing
                || self.staged_bytes > 0
                || self.sealed.is_some()
                || !self.doomed.is_empty();
        }
        if !self.owner.is_held(self.now, self.config.beat_ms) {
            return None;
        }
        let chore = if self.is_loaded { self.choose()? } else { Chore::Load };
        self.is_busy = true;
        Some(chore)
    }

    fn choose(&mut self) -> Option<Chore> {
        self.open_packs.retain(|_, pack| !pack.blocks.is_empty());
        let has_lingered = |since| self.is_flushing || self.now - since >= self.config.linger_ms;
        let is_full = self.staged_bytes >= self.config.pack_bytes;
        let packs = self.open_packs.iter().filter(|(_, pack)| is_full || has_lingered(pack.since));
        let due_pack = packs.max_by_key(|(_, pack)| pack.bytes).map(|(&tenant, _)| tenant);
        // Deletes come first, unless it may be they that fail.
        let is_packs_turn = self.sealed.is_none() && (self.doomed.is_empty() || self.failures > 0);
        // Uploads take turns with the repacks that a shard waits for.
        let awaited = self.awaited_pack().filter(|_| !self.is_flushing);
        let due_pack =
            due_pack.filter(|_| is_packs_turn && !(self.is_repacks_turn && awaited.is_some()));
        let lacks_position = |pack: &SealedPack| pack.position > self.owner.wanted.stamp.position;
        // A block that was stored again must have a later stamp than its tombstone.
        let are_tombstones_due = has_lingered(self.unsent_since)
            || self.unsent.values().any(Tombstones::are_many)
            || due_pack.is_some()
            || (self.is_awaited() && self.sealed.as_ref().is_some_and(lacks_position));
        let tombstones =
            (are_tombstones_due && !self.unsent.is_empty()).then(|| self.list_tombstones());
        if self.sealed.is_none() {
            self.expire();
            if let Some((tenant, pack)) =
                due_pack.and_then(|own| self.open_packs.remove_entry(&own))
            {
                self.seal(tenant, pack);
                self.is_repacks_turn = true;
            }
        }
        let head = self.owner.written();
        // The next run's tombstones must have higher stamps, whatever its clock and listing say.
        let may_follow = |pack: &SealedPack| {
            head.is_some_and(|head| {
                head.stamp.position >= pack.position
                    && head.void_below < u64::MAX
                    && head.last_stamp >= pack.object.stamp
            })
        };
        let chore = tombstones.or_else(|| match &self.sealed {
            Some(pack) => may_follow(pack).then(|| Chore::Pack(pack.clone())),
            None => self.doomed.first().cloned().map(Chore::Delete).or_else(|| self.next_repack()),
        });
        self.is_repacks_turn &= !matches!(chore, Some(Chore::Repack(_)));
        chore
    }

    /// Unless a shard waits, it follows the tombstones, so that one repack serves many removals.
    fn next_repack(&self) -> Option<Chore> {
        let any = self.catalogue.soiled.first().copied().filter(|_| self.unsent.is_empty());
        let is_due = !self.is_flushing && !fault_point!(SkipRepack);
        self.awaited_pack().or(any).filter(|_| is_due).map(Chore::Repack)
    }

    fn list_tombstones(&mut self) -> Chore {
        let (mut lists, mut links) = (Vec::new(), self.owner.wanted.links.clone());
        for (tenant, tombstones) in std::mem::take(&mut self.unsent) {
            let object = Object::new(Kind::Tombstones, self.next_stamp(), &tenant);
            let bytes = format::encode_tombstones(&object.name(), &tombstones, &links);
            self.sending.insert(tenant, tombstones);
            links = vec![object.clone()];
            lists.push((object, bytes.into()));
        }
        Chore::Tombstones(lists, self.position)
    }

    pub(crate) fn seal(&mut self, tenant: usize, pack: OpenPack) {
        let (mut bytes, mut listed) = (Wiped::default(), Vec::new());
        bytes.reserve_exact(pack.blocks.values().map(|block| block.bytes.len()).sum());
        for (name, Block { checksum, provenance, bytes: block }) in pack.blocks {
            bytes.extend_from_slice(&block);
            let length = block.len().try_into().unwrap_or(u32::MAX);
            listed.push(Listed { name, length, checksum, provenance });
        }
        let stamp = self.next_stamp();
        self.catalogue.add_pack((stamp, tenant), &listed, u64::MAX);
        let object = |kind| Object::new(kind, stamp, &self.config.tenants[tenant]);
        let manifest = format::encode_manifest(&object(Kind::Manifest).name(), &listed).into();
        let (object, bytes) = (object(Kind::Pack), Bytes::from_owner(bytes));
        self.sealed =
            Some(SealedPack { object, bytes, manifest, cost: pack.bytes, position: self.position });
    }

    /// Tombstones are deleted last, so each outlives the packs that it voids.
    fn expire(&mut self) {
        let oldest = self.oldest_stamp();
        for (stamp, tenant) in self.catalogue.trim(oldest, self.config.max_blocks) {
            let object = |kind| Object::new(kind, stamp, &self.config.tenants[tenant]);
            self.doomed.extend([Kind::Manifest, Kind::Pack].map(object));
        }
        while self.sent_tombstones.first().is_some_and(|object| object.stamp < oldest) {
            self.doomed.extend(self.sent_tombstones.pop_first());
        }
    }

    fn end_chore(&mut self, outcome: Result<(), String>) {
        self.is_busy = false;
        for (tenant, tombstones) in std::mem::take(&mut self.sending) {
            let tenant = self.tenant_id(&tenant);
            self.withdraw(tenant, tombstones);
            self.unsent_since = 0;
        }
        match outcome {
            Ok(()) => self.failures = 0,
            Err(trouble) => {
                let backoff = FIRST_BACKOFF_MS << self.failures.min(16);
                self.not_before = self.now + backoff.min(LONGEST_BACKOFF_MS);
                self.failures += 1;
                self.report(Report::Trouble(trouble));
            }
        }
    }
}
