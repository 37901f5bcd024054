//! Moves blocks to the node that the table gives them, for as long as hosts look back.
//!
//! The driver takes [`Departure`]s from one node's shard, has the other node's shard
//! [take each in](Shard::handle_move), and [reports the answer](Shard::handle_moved).

mod drain;
mod fence;

use std::collections::BTreeMap;

use kvdock_proto::counters::Counter;
use kvdock_proto::{BlockKey, Move, Placement, Retained, Routes, SaltTag, Status, fault_point};

use self::drain::Drain;
pub(crate) use self::fence::{Fence, Removal};
use super::Shard;
use crate::cache::{Cache, Export};
use crate::namespaces::NamespaceId;
use crate::{Address, Memory, ModelTag, Provenance, TenantConfig, Wiped};

/// Past so many that wait, a block moves at a later use.
const MAX_QUEUED: usize = 8192;
/// One poll copies so many blocks, or stops at so many bytes. That takes about a millisecond.
const BATCH_BLOCKS: usize = 256;
const BATCH_BYTES: u64 = 4 << 20;

/// A node's place in a table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    pub position: usize,
    /// The table's. It changes with every epoch but one that only marks nodes down.
    pub term: u64,
    /// Whether a purge gives every node the same salt, as it does with etcd.
    pub shares_purges: bool,
}

/// A copy of a block, for its owner.
#[derive(Debug)]
pub struct Departure {
    /// The owner's address.
    pub to: String,
    pub head: Move,
    pub bytes: Wiped,
    pub ticket: Ticket,
}

/// Names a [`Departure`] to the shard that it came from.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    address: Address,
    generation: u64,
    epoch: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Moves {
    pub fence: Fence,
    placement: Placement,
    /// `None` outside a table.
    position: Option<usize>,
    shares_purges: bool,
    is_drained: bool,
    /// Until hosts stop looking back.
    is_due: bool,
    /// When the table came, and when hosts stop looking back.
    pub adopted_at: u64,
    ends_at: u64,
    /// Blocks to move, each with its placement key.
    queue: BTreeMap<Address, u64>,
    drain: Drain,
}

impl Moves {
    /// A host has used a block. `placement_key` is zero if it has given none.
    #[inline]
    pub fn note_use(
        &mut self,
        cache: &mut Cache,
        (namespace, key): (NamespaceId, &BlockKey),
        placement_key: u64,
    ) {
        let slot = self.position.and_then(|_| cache.dram.find(namespace, key));
        let known = slot.map_or(placement_key, |slot| cache.dram.place(slot, placement_key));
        if self.is_due && self.queue.len() < MAX_QUEUED && self.other_owner(known).is_some() {
            self.queue.insert(cache.address(namespace, *key), known);
        }
    }

    pub fn handle_time(&mut self, now: u64) {
        self.is_due = now < self.ends_at;
        if !self.is_due {
            self.queue.clear();
        }
    }

    fn other_owner(&self, placement_key: u64) -> Option<usize> {
        let owner = self.placement.owner(placement_key, |_| true);
        owner.filter(|_| placement_key != 0 && owner != self.position)
    }
}

impl Shard {
    /// The next blocks to move. Report on them before polling again, or some come twice.
    pub fn poll_departures(&mut self, memory: &impl Memory) -> Vec<Departure> {
        if self.moves.is_due && self.moves.is_drained && !fault_point!(KeepDrainedBlocks) {
            self.queue_drained_blocks();
        }
        let next: Vec<_> =
            self.moves.queue.iter().take(BATCH_BLOCKS).map(|(a, k)| (*a, *k)).collect();
        let (mut departures, mut bytes) = (Vec::new(), 0);
        for (address, placement_key) in next {
            if bytes >= BATCH_BYTES {
                break;
            }
            let found = self.cache.find_address(&address);
            bytes += found.map_or(0, |found| u64::from(found.length));
            let export = self.export(&address, memory);
            if export != Export::Later {
                self.moves.queue.remove(&address);
            }
            departures.extend(self.depart(address, placement_key, export));
        }
        departures
    }

    /// The owner has answered a departure. The ticket of another shard is ignored.
    pub fn handle_moved(&mut self, Ticket { address, generation, epoch }: Ticket, status: Status) {
        match status {
            _ if address.key.shard(self.config.shards) != self.config.shard => {}
            // Under a later table the other node may be giving up its copy for this one.
            _ if epoch != self.config.epoch => {}
            Status::Ok | Status::Exists => {
                let was_here = self.cache.remove(&address, generation);
                self.counters[address.tenant][Counter::MovedOut] += u64::from(was_here);
            }
            Status::Busy | Status::Full | Status::WrongEpoch => {}
            // It would be refused again, so a drain passes it over.
            _ => self.cache.forget_placement(&address),
        }
    }

    /// Takes in a block that another node has sent.
    pub fn handle_move(&mut self, head: &Move, bytes: &[u8], memory: &mut impl Memory) -> Status {
        self.take_in(head, bytes, memory).err().unwrap_or(Status::Ok)
    }

    /// About how many blocks it has, in DRAM and on flash. It is zero only if there is none.
    pub fn blocks_held(&self) -> u64 {
        let on_flash = |tenant| self.cache.flash().map_or(0, |flash| flash.blocks(tenant));
        let held = |tenant| self.cache.dram.account(tenant).blocks.max(on_flash(tenant));
        (0..self.config.tenants.len()).map(held).sum()
    }

    /// Called before the shard takes `routes` for its table.
    pub(super) fn plan_moves(&mut self, routes: &Routes, membership: Option<Membership>) {
        let (moves, now) = (&mut self.moves, self.now);
        moves.fence.handle_term(membership.map(|own| own.term), self.routes.is_none(), now);
        if self.routes.as_ref().is_some_and(|old| old.spans != routes.spans) {
            self.cache.dram.forget_placements();
            moves.queue.clear();
        }
        (moves.placement, moves.position) =
            (Placement::new(routes), membership.map(|own| own.position));
        let own = moves.position.and_then(|at| routes.nodes.get(at)).filter(|own| !own.is_down);
        let lasts_s =
            routes.past.iter().map(|layout| layout.lasts_s).max().filter(|_| own.is_some());
        (moves.adopted_at, moves.ends_at) = (now, now + 1000 * u64::from(lasts_s.unwrap_or(0)));
        moves.shares_purges = membership.is_some_and(|own| own.shares_purges);
        moves.is_drained = own.is_some_and(|own| own.weight == 0);
        moves.drain = Drain::default();
        moves.handle_time(now);
        self.cache.spans = membership.map(|_| routes.spans);
    }

    fn depart(&self, address: Address, placement_key: u64, export: Export) -> Option<Departure> {
        let Export::Copied(checksum, Provenance { stored, .. }, bytes) = export else {
            return None;
        };
        let Address { tenant, identity, key } = address;
        let (namespaces, config) = (&self.cache.dram.namespaces, &self.config.tenants[tenant]);
        let (weights, digest) = namespaces.model(namespaces.find(tenant, &identity)?)?;
        // What hosts could not load from here must not turn up elsewhere.
        if config.file_under(weights, digest) != identity || config.credentials.is_empty() {
            return None;
        }
        let to =
            self.routes.as_ref()?.nodes[self.moves.other_owner(placement_key)?].address.clone();
        let (found, epoch) = (self.cache.find_address(&address)?, self.config.epoch);
        let head = Move {
            epoch,
            tenant: config.name.clone(),
            weights: weights.into(),
            identity: digest,
            key,
            placement_key,
            length: found.length,
            checksum,
            stored,
            purge_salt: config.purge_salt_of(weights),
            retentions: self.cache.retentions_of(&address).take(Retained::MOST).collect(),
        };
        let ticket = Ticket { address, generation: found.generation, epoch };
        Some(Departure { to, head, bytes, ticket })
    }

    fn take_in(
        &mut self,
        head: &Move,
        bytes: &[u8],
        memory: &mut impl Memory,
    ) -> Result<(), Status> {
        let is_current = head.epoch == self.config.epoch || fault_point!(MoveAcrossEpochs);
        if !is_current || !self.is_member || self.is_handing_over() {
            return Err(Status::WrongEpoch);
        }
        let is_named = |own: &TenantConfig| own.name == head.tenant && !own.credentials.is_empty();
        let tenant = self.config.tenants.iter().position(is_named).ok_or(Status::WrongTenant)?;
        let removals = [Removal::Block(&head.key), Removal::CacheSalt(SaltTag::of_key(&head.key))];
        self.moves.fence.check(tenant, &removals, self.now)?;
        if !self.moves.shares_purges {
            let purges = [Removal::Model(&head.weights), Removal::Tenant];
            self.moves.fence.check(tenant, &purges, self.now)?;
        } else if head.purge_salt != self.config.tenants[tenant].purge_salt_of(&head.weights)
            && !fault_point!(MoveOverPurge)
        {
            // One of the two nodes has yet to hear of a purge, which can take any time.
            return Err(Status::Busy);
        }
        let largest = self.config.largest_block(self.cache.dram.account(tenant).share.cap);
        match () {
            () if self.is_starting() => return Err(Status::Busy),
            () if head.key.shard(self.config.shards) != self.config.shard => {
                return Err(Status::WrongShard);
            }
            () if bytes.len() != head.length as usize => return Err(Status::WrongLength),
            () if head.length > largest => return Err(Status::TooLarge),
            () => {}
        }
        let generation = self.config.generations.next().ok_or(Status::Exhausted)?;
        let (namespaces, config) = (&mut self.cache.dram.namespaces, &self.config.tenants[tenant]);
        let namespace = namespaces.acquire_model((tenant, config), &head.weights, head.identity);
        let address = self.cache.address(namespace, head.key);
        let provenance = Provenance { model: ModelTag::of(&head.weights), stored: head.stored };
        let (block, placed) =
            ((head.checksum, provenance, bytes), (generation, head.placement_key));
        let stored = self.cache.insert(&address, placed, block, memory);
        if matches!(stored, Ok(()) | Err(Status::Exists)) {
            head.retentions
                .iter()
                .for_each(|&own| self.cache.retain_moved(namespace, head.key, own));
        }
        self.cache.dram.namespaces.release(namespace);
        stored?;
        self.counters[tenant][Counter::MovedIn] += 1;
        Ok(())
    }
}
