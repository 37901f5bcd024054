//! All that an archive and its jobs share.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use kvdock_core::{Address, Invalidation, Selector, TenantId};
use kvdock_history::Doubt;
use kvdock_proto::SaltTag;

use crate::barriers::Barriers;
use crate::catalogue::Catalogue;
use crate::format::{Name, Object, Tombstones, is_intact};
use crate::owner::Owner;
use crate::restore_queue::RestoreQueue;
use crate::{Block, ColdConfig, Report};

/// What a block costs besides its bytes, which also bounds the blocks in a pack.
const BLOCK_OVERHEAD: u64 = 1024;
const MAX_REPORTS: usize = 64;

/// Blocks that wait for their pack.
#[derive(Debug, Default)]
pub(crate) struct OpenPack {
    pub blocks: BTreeMap<Name, Block>,
    pub bytes: u64,
    pub since: u64,
}

/// A pack that has its stamp and is in the catalogue. It is tried until it is written.
#[derive(Clone, Debug)]
pub(crate) struct SealedPack {
    pub object: Object,
    pub bytes: Bytes,
    pub manifest: Bytes,
    pub cost: u64,
    /// It waits until the head has this much of the journal, which a start would apply again.
    pub position: u64,
}

#[derive(Debug)]
pub(crate) struct ArchiveState {
    /// Tenants that only the bucket has are added to its list as they are found.
    pub config: ColdConfig,
    /// The archive's id for each of the shards' tenants.
    pub own_tenants: Vec<TenantId>,
    pub now: u64,
    pub wall: u64,
    pub last_stamp: u64,
    pub is_loaded: bool,
    pub catalogue: Catalogue,
    pub restores: RestoreQueue,
    pub reports: VecDeque<Report>,

    pub owner: Owner,
    /// Why the packs that are there at the start are void.
    pub doubt: Option<Doubt>,
    /// How much of the node's journal is durable, and has been acted on here.
    pub position: u64,
    /// By tenant, the tombstones that the bucket lacks: those on their way, and the rest.
    pub sending: BTreeMap<String, Tombstones>,
    pub unsent: BTreeMap<String, Tombstones>,
    pub unsent_since: u64,
    pub sent_tombstones: BTreeSet<Object>,
    pub doomed: BTreeSet<Object>,
    /// By tenant, the last second whose blocks have expired.
    pub expired: BTreeMap<TenantId, u32>,
    pub barriers: Barriers,
    /// Whether a new pack has been sealed since the last repack began.
    pub is_repacks_turn: bool,

    wanted: BTreeMap<Address, u32>,
    pub open_packs: BTreeMap<TenantId, OpenPack>,
    /// Bytes of blocks that are wanted, or kept and not yet written.
    pub staged_bytes: u64,
    pub sealed: Option<SealedPack>,

    /// Whether the one job that changes the bucket is running.
    pub is_busy: bool,
    pub failures: u32,
    pub not_before: u64,
    pub is_flushing: bool,
}

pub(crate) fn cost(length: usize) -> u64 {
    length as u64 + BLOCK_OVERHEAD
}

impl ArchiveState {
    pub fn new(config: ColdConfig, owner: Owner) -> Self {
        Self {
            own_tenants: (0..config.tenants.len()).collect(),
            barriers: Barriers::new(config.shards),
            is_repacks_turn: false,
            config,
            now: 0,
            wall: 0,
            last_stamp: 0,
            is_loaded: false,
            catalogue: Catalogue::default(),
            restores: RestoreQueue::default(),
            reports: VecDeque::new(),
            position: owner.wanted.stamp.position,
            owner,
            doubt: None,
            sending: BTreeMap::new(),
            unsent: BTreeMap::new(),
            unsent_since: 0,
            sent_tombstones: BTreeSet::new(),
            doomed: BTreeSet::new(),
            expired: BTreeMap::new(),
            wanted: BTreeMap::new(),
            open_packs: BTreeMap::new(),
            staged_bytes: 0,
            sealed: None,
            is_busy: false,
            failures: 0,
            not_before: 0,
            is_flushing: false,
        }
    }

    pub fn tenant_id(&mut self, name: &str) -> TenantId {
        let tenants = &mut self.config.tenants;
        tenants.iter().position(|known| known == name).unwrap_or_else(|| {
            tenants.push(name.into());
            tenants.len() - 1
        })
    }

    /// Replaces a shard's tenant id with the archive's. [`Self::outward`] goes the other way.
    pub fn inward(&self, address: Address) -> Address {
        Address { tenant: self.own_tenants[address.tenant], ..address }
    }

    pub fn outward(&self, address: Address) -> Option<Address> {
        let tenant = self.own_tenants.iter().position(|&own| own == address.tenant)?;
        Some(Address { tenant, ..address })
    }

    pub fn next_stamp(&mut self) -> u64 {
        self.last_stamp = self.wall.max(self.last_stamp + 1);
        self.last_stamp
    }

    /// Objects with a lower stamp are past their retention.
    pub fn oldest_stamp(&self) -> u64 {
        self.wall.saturating_sub(self.config.retention_ms)
    }

    pub fn report(&mut self, report: Report) {
        if self.reports.len() < MAX_REPORTS {
            self.reports.push_back(report);
        }
    }

    pub fn invalidate(&mut self, Invalidation { tenant, block, .. }: &Invalidation) {
        if tenant.is_empty() || self.owner.is_lost() {
            return;
        }
        let tenant = self.tenant_id(tenant);
        match Selector::named(block.as_ref()) {
            Some(selector) => self.unstage(tenant, |(_, key), block| {
                selector.picks(SaltTag::of_key(key), block.provenance.model)
            }),
            None => {
                let pack = self.open_packs.get_mut(&tenant);
                if let Some((pack, name)) = pack.zip(block.as_ref())
                    && let Some(Block { bytes, .. }) = pack.blocks.remove(name)
                {
                    pack.bytes -= cost(bytes.len());
                    self.staged_bytes -= cost(bytes.len());
                }
            }
        }
        let Some(name) = block else { return self.withdraw(tenant, Tombstones::All) };
        // The head stays open until the node stops, so that only a run's first invalidation waits
        // for a write of the head.
        self.owner.wanted.is_open = true;
        self.withdraw(tenant, Tombstones::Of([*name].into()));
    }

    /// An expired block needs no tombstone, because its manifest says when it was stored.
    pub fn expire_blocks(&mut self, tenant: TenantId, stored: u32) {
        self.unstage(tenant, |_, block| block.provenance.stored <= stored);
        self.catalogue.remove_where(tenant, None, |at| at.provenance.stored <= stored);
        self.expired.extend((!self.is_loaded).then_some((tenant, stored)));
    }

    /// Takes the blocks that `picks` takes out of the tenant's open pack.
    fn unstage(&mut self, tenant: TenantId, picks: impl Fn(&Name, &Block) -> bool) {
        let Some(pack) = self.open_packs.get_mut(&tenant) else { return };
        pack.blocks.retain(|name, block| {
            let freed = if picks(name, block) { cost(block.bytes.len()) } else { 0 };
            (pack.bytes, self.staged_bytes) = (pack.bytes - freed, self.staged_bytes - freed);
            freed == 0
        });
    }

    /// The tombstone is written even for a block that the catalogue lacks, since the catalogue
    /// may not be loaded yet, and a put that failed may still land.
    pub fn withdraw(&mut self, tenant: TenantId, tombstones: Tombstones) {
        self.catalogue.apply(tenant, &tombstones, u64::MAX);
        if self.unsent.is_empty() {
            self.unsent_since = self.now;
        }
        let (name, was_all) = (self.config.tenants[tenant].clone(), tombstones == Tombstones::All);
        let unsent = self.unsent.entry(name.clone()).or_default();
        let was_all = was_all || *unsent == Tombstones::All;
        unsent.add(tombstones);
        if *unsent == Tombstones::All && !was_all {
            self.catalogue.apply(tenant, &Tombstones::All, u64::MAX);
            self.report(Report::Emptied(Some(name), Doubt::TooFarBehind));
        }
    }

    pub fn has_room_to_stage(&self) -> bool {
        !self.owner.is_lost() && self.staged_bytes < 2 * self.config.pack_bytes
    }

    /// False if the block is kept already, or about to be.
    pub fn want(&mut self, address: &Address, length: u32) -> bool {
        let is_in = |pack: &OpenPack| pack.blocks.contains_key(&(address.identity, address.key));
        let is_known = self.catalogue.blocks.contains_key(address)
            || self.wanted.contains_key(address)
            || self.open_packs.get(&address.tenant).is_some_and(is_in);
        if !is_known {
            self.wanted.insert(*address, length);
            self.staged_bytes += cost(length as usize);
        }
        !is_known
    }

    pub fn keep(&mut self, address: &Address, block: Option<Block>) {
        let Some(length) = self.wanted.remove(address) else { return };
        self.staged_bytes -= cost(length as usize);
        if let Some(block) = block.filter(|block| is_intact(address, block)) {
            let fresh = OpenPack { since: self.now, ..OpenPack::default() };
            let pack = self.open_packs.entry(address.tenant).or_insert(fresh);
            pack.bytes += cost(block.bytes.len());
            self.staged_bytes += cost(block.bytes.len());
            pack.blocks.insert((address.identity, address.key), block);
        }
    }
}
