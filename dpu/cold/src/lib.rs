//! The cold tier: blocks in packs in an object store, off the path of every request.
//!
//! An [`Archive`] takes the shards' notices, and hands out jobs for its driver to run on one
//! thread. It has no I/O or clock of its own: it reaches the store only through a [`Bucket`], and a
//! shard only by messages.
//!
//! Packs and tombstones are never changed. Each is named by a stamp that only grows, and a
//! tombstone voids its blocks in every pack with a lower stamp. Such a pack is then replaced by one
//! that has only the rest.
//!
//! There are three kinds of job: `claim` keeps the prefix this node's, `maintenance` writes and
//! deletes objects, and `restore` reads blocks back. They share the records in `state`.

#![forbid(unsafe_code)]

mod barriers;
mod candidates;
mod catalogue;
mod claim;
mod format;
mod load;
mod maintenance;
mod owner;
mod relay;
mod repack;
mod restore;
mod restore_queue;
mod state;

use std::cell::RefCell;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;

pub use bytes::Bytes;
use kvdock_core::{Address, Notice, Provenance};
use kvdock_history::{Doubt, Stamp};
use kvdock_proto::Checksum;

use self::candidates::Candidates;
use self::catalogue::Catalogue;
pub use self::format::{FormatError, decode_unsent};
use self::owner::Owner;
pub use self::owner::{LastUse, Past, read_last_use};
pub use self::relay::{ShardEnd, ToArchive, ToShard};
use self::state::ArchiveState;

/// An object store, below one prefix. After an error, a put or a delete may still take effect.
#[allow(async_fn_in_trait)] // Jobs stay on one thread.
pub trait Bucket: Clone + 'static {
    /// Objects' names and sizes, from all pages of the listing. A server may leave some out.
    async fn list(&self) -> Result<Vec<(String, u64)>, BucketError>;
    /// The range is not empty. Past the object's end it gives less, or an error.
    async fn get(&self, name: &str, range: Range<u64>) -> Result<Bytes, BucketError>;
    async fn put(&self, name: &str, bytes: Bytes) -> Result<(), BucketError>;
    /// All of an object, if it is there.
    async fn read(&self, name: &str) -> Result<Option<(Bytes, Tag)>, BucketError>;
    /// Fails unless the object has that tag or, with none, is absent.
    async fn swap(&self, name: &str, bytes: Bytes, tag: Option<Tag>) -> Result<Tag, BucketError>;
    /// Succeeds if the object is absent, too.
    async fn delete(&self, name: &str) -> Result<(), BucketError>;
}

/// Names one version of an object, as an ETag does.
pub type Tag = String;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BucketError {
    #[error("the object is missing")]
    NotFound,
    #[error("{0}")]
    Other(String),
}

#[derive(Clone, Debug)]
pub struct ColdConfig {
    /// In the order of the shards' own.
    pub tenants: Vec<String>,
    pub shards: u16,
    pub retention_ms: u64,
    /// With more blocks than this, the oldest packs are deleted.
    pub max_blocks: usize,
    /// A pack is written once it has this much, or has been open for `linger_ms`.
    pub pack_bytes: u64,
    pub linger_ms: u64,
    /// How often the node shows that it is alive.
    pub beat_ms: u64,
    /// After a start, this many bytes of the newest packs are restored before any host asks.
    pub warm_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Block {
    /// Its writer's.
    pub checksum: Checksum,
    pub provenance: Provenance,
    pub bytes: Bytes,
}

/// Work for the driver to run to its end.
pub type Job = Pin<Box<dyn Future<Output = ()>>>;

/// Something for the operator's log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    Loaded {
        packs: usize,
        blocks: usize,
    },
    Trouble(String),
    /// Another node did not stop cleanly, and has so many milliseconds to show that it is alive.
    Waiting(u64),
    /// The prefix is another node's, and is left alone from now on.
    Lost,
    /// The packs of one tenant or of all are void, or those up to some time.
    Emptied(Option<String>, Doubt),
}

#[derive(Debug)]
pub struct Archive<B> {
    state: Rc<RefCell<ArchiveState>>,
    bucket: B,
    /// How many of each shard's invalidations have been acted on.
    invalidations: Vec<u64>,
    /// Blocks to keep. They have the shards' tenant ids, and not the archive's.
    candidates: Candidates,
}

impl<B: Bucket> Archive<B> {
    pub fn new(config: ColdConfig, bucket: B, past: Past) -> Self {
        let invalidations = vec![0; config.shards.into()];
        let state = Rc::new(RefCell::new(ArchiveState::new(config, Owner::new(past))));
        Self { state, bucket, invalidations, candidates: Candidates::default() }
    }

    /// The node's purge salts, for a node that takes its place. `None` if a fleet keeps them.
    pub fn set_salts(&self, salts: Option<Bytes>) {
        self.state.borrow_mut().owner.set_salts(salts);
    }

    /// Milliseconds: on a clock that does not jump, and since 1970.
    pub fn set_time(&self, steady: u64, wall: u64) {
        let state = &mut *self.state.borrow_mut();
        (state.now, state.wall) = (steady, wall);
    }

    pub fn handle(&mut self, shard: u16, message: ToArchive) {
        let state = &mut *self.state.borrow_mut();
        match message {
            ToArchive::Invalidated(entry) => {
                state.invalidate(&entry);
                self.invalidations[usize::from(shard)] += 1;
            }
            ToArchive::Notice(Notice::Missed(address)) => {
                state.restores.ask(&state.inward(address))
            }
            ToArchive::Notice(Notice::Admit { address, length, depth }) => {
                self.candidates.push(address, length, depth);
            }
            ToArchive::Notice(Notice::Expire(tenant, stored)) => {
                state.expire_blocks(state.own_tenants[tenant], stored);
            }
            ToArchive::Notice(Notice::Barrier(number)) => {
                state.barriers.sent[usize::from(shard)] = number;
            }
            ToArchive::Copy(address, block) => state.keep(&state.inward(address), block),
            ToArchive::Delivered(address) => state.restores.finish(&state.inward(address)),
            // Every shard tells of a new tenant, and only the first message counts.
            ToArchive::Tenant(id, name) if id == state.own_tenants.len() => {
                let tenant = state.tenant_id(&name);
                state.own_tenants.push(tenant);
                let Catalogue { blocks, changed, .. } = &mut state.catalogue;
                changed.extend(blocks.keys().filter(|address| address.tenant == tenant));
            }
            ToArchive::Tenant(..) | ToArchive::Notice(_) => {}
        }
    }

    /// The journal is durable up to here, and the archive has been handed all of that.
    pub fn set_position(&self, position: u64) {
        self.state.borrow_mut().position = position;
    }

    /// How much of the node's history the bucket is known to have.
    pub fn stamp(&self) -> Option<Stamp> {
        self.state.borrow().owner.written().map(|head| head.stamp)
    }

    /// Whether invalidations and purges so far may be acknowledged, once the journal has them.
    pub fn may_acknowledge(&self) -> bool {
        let state = self.state.borrow();
        state.owner.has_warned(state.now)
    }

    /// The next message, and the shard that it is for.
    pub fn poll_message(&mut self) -> Option<(u16, ToShard)> {
        let state = &mut *self.state.borrow_mut();
        let shards = state.config.shards;
        let to = |address: Address, message| Some((address.key.shard(shards), message));
        while let Some(changed) = state.catalogue.changed.pop_front() {
            if let Some(address) = state.outward(changed) {
                let is_archived = state.catalogue.blocks.contains_key(&changed);
                return to(address, ToShard::Archived(address, is_archived));
            }
        }
        if let Some((shard, number)) = state.poll_barrier() {
            return Some((shard, ToShard::Scrubbed(number)));
        }
        while state.has_room_to_stage()
            && let Some((address, length)) = self.candidates.pop()
        {
            if state.want(&state.inward(address), length) {
                return to(address, ToShard::Want(address));
            }
        }
        let (address, block) = state.restores.poll(&state.catalogue)?;
        let address = state.outward(address)?;
        let invalidations = self.invalidations[usize::from(address.key.shard(shards))];
        to(address, ToShard::Restore(address, block, invalidations))
    }

    pub fn poll_job(&self) -> Option<Job> {
        maintenance::poll_job(&self.state, &self.bucket)
            .or_else(|| claim::poll_job(&self.state, &self.bucket))
            .or_else(|| restore::poll_job(&self.state, &self.bucket))
    }

    pub fn poll_report(&self) -> Option<Report> {
        self.state.borrow_mut().reports.pop_front()
    }

    /// Whether the bucket is this node's, has lately taken its head, and fails no other write.
    pub fn is_up(&self) -> bool {
        let state = self.state.borrow();
        state.is_loaded
            && state.failures == 0
            && state.owner.is_held(state.now, state.config.beat_ms)
    }

    /// Stops lingering and restoring, for a stop.
    pub fn flush(&self) {
        self.state.borrow_mut().is_flushing = true;
    }

    /// Whether the bucket has all that it should.
    pub fn is_flushed(&self) -> bool {
        let state = self.state.borrow();
        let has_stopped = state.owner.is_settled() && !state.owner.wanted.is_running;
        has_stopped || state.owner.is_lost() || state.owner.is_watching()
    }
}
