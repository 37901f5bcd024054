//! Tenants come, change and are purged while the shard serves.

use kvdock_proto::{BlockKey, CacheIdentity, CredentialId, Op, SaltTag};

use super::Shard;
use super::moves::Removal;
use crate::{Address, Selector, Sighting, TenantConfig, TenantId};

/// Past so many that the driver has not taken, denials go untold.
const MAX_DENIALS: usize = 64;

/// The first time that a session was refused an operation for lack of a right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Denial {
    pub tenant: TenantId,
    pub credential: CredentialId,
    pub op: Op,
}

/// The cache salts that a credential has erased since the driver last took this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Erased {
    pub tenant: TenantId,
    pub credential: CredentialId,
    pub cache_salts: usize,
}

/// What a shard knows of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Present,
    Evicted,
    Unknown,
}

impl Shard {
    pub fn tenants(&self) -> &[TenantConfig] {
        &self.config.tenants
    }

    /// Adds the tenant, or changes the one of its name. Sessions end if their credential has
    /// changed.
    pub fn set_tenant(&mut self, new: TenantConfig) {
        let known = self.config.tenants.iter().position(|tenant| tenant.name == new.name);
        let id = known.unwrap_or_else(|| self.add_tenant(&new));
        let old = self.config.tenants[id].clone();
        for credential in old.credentials.iter().filter(|old| !new.credentials.contains(old)) {
            self.retire_credential(credential.id);
        }
        if old.bytes_per_s != new.bytes_per_s {
            self.requests.meters[id].forgive();
        }
        self.cache.set_share(id, new.guaranteed, new.cap);
        if (old.max_age, old.expired_through) != (new.max_age, new.expired_through) {
            self.cache.set_max_age(id, &new);
            self.cache.sweep_expired();
        }
        let purged: Vec<_> = match old.salt == new.salt {
            true => Selector::of_purged_models(&old.model_salts, &new.model_salts).collect(),
            false => vec![Selector::All],
        };
        self.moves.fence.add_purges(id, &old, &new);
        self.config.tenants[id] = new;
        if !purged.is_empty() {
            self.purge(id, &purged);
        }
    }

    pub fn poll_denial(&mut self) -> Option<Denial> {
        self.denials.pop()
    }

    /// An erase goes to every shard, so only the first one tells of it.
    pub fn poll_erased(&mut self) -> Option<Erased> {
        self.erased.pop()
    }

    pub fn poll_sighting(&mut self) -> Option<Sighting> {
        self.cache.dram.namespaces.sightings.pop()
    }

    /// Invalidates a block, or erases a cache salt, for a host that could not reach this node.
    /// `identity` is the plain digest. Every shard must be shown every key.
    /// It is durable once the shard [has recorded](Self::has_recorded) the number that it gives.
    pub fn invalidate(
        &mut self,
        tenant: TenantId,
        (weights, identity): (&str, [u8; 32]),
        key: BlockKey,
    ) -> u64 {
        let before = self.config.generations.start;
        if weights == CacheIdentity::ANY_WEIGHTS {
            self.moves.fence.add(tenant, Removal::CacheSalt(SaltTag::of_key(&key)));
            self.cache.erase(tenant, Selector::CacheSalt(SaltTag::of_key(&key)), before);
        } else if key.shard(self.config.shards) == self.config.shard {
            let identity = self.config.tenants[tenant].file_under(weights, identity);
            self.moves.fence.add(tenant, Removal::Block(&key));
            self.cache.invalidate(Address { tenant, identity, key }, before);
        }
        self.cache.cold.invalidations()
    }

    pub fn has_recorded(&self, invalidation: u64) -> bool {
        self.cache.cold.acknowledged() >= invalidation
    }

    /// The newest of those that the tenant has blocks of in DRAM, or is using.
    pub fn identities(&self, tenant: TenantId) -> impl Iterator<Item = &CacheIdentity> {
        self.cache.dram.namespaces.identities(tenant)
    }

    /// Counts as no use of the block.
    pub fn fate(&self, tenant: TenantId, identity: &CacheIdentity, key: &BlockKey) -> Fate {
        if key.shard(self.config.shards) != self.config.shard {
            return Fate::Unknown;
        }
        let identity = self.config.tenants[tenant].file_under(&identity.weights, identity.digest());
        let address = Address { tenant, identity, key: *key };
        if self.cache.find_address(&address).is_some() {
            Fate::Present
        } else if self.cache.remembers(&address) {
            Fate::Evicted
        } else {
            Fate::Unknown
        }
    }

    pub(super) fn note_denial(&mut self, position: usize, op: Op) {
        let session = &mut self.sessions[position];
        if !std::mem::replace(&mut session.was_denied[op as usize], true)
            && self.denials.len() < MAX_DENIALS
        {
            self.denials.push(Denial {
                tenant: session.tenant,
                credential: session.credential,
                op,
            });
        }
    }

    pub(super) fn note_erase(&mut self, position: usize, cache_salts: usize) {
        let (tenant, credential) =
            (self.sessions[position].tenant, self.sessions[position].credential);
        match self.erased.iter_mut().find(|own| own.credential == credential) {
            Some(own) => own.cache_salts += cache_salts,
            None if self.config.shard > 0 => {}
            None => self.erased.push(Erased { tenant, credential, cache_salts }),
        }
    }

    fn add_tenant(&mut self, tenant: &TenantConfig) -> TenantId {
        let id = self.config.tenants.len();
        self.config.tenants.push(tenant.clone());
        self.counters.push(Default::default());
        self.requests.meters.push(Default::default());
        self.reservations.add_tenant();
        self.cache.add_tenant(tenant);
        self.cache.cold.add_tenant(id);
        id
    }

    /// The salts have put the old blocks out of reach already. This erases them.
    fn purge(&mut self, id: TenantId, selectors: &[Selector]) {
        for &selector in selectors {
            self.cache.erase(id, selector, self.config.generations.start);
        }
        if selectors == [Selector::All] {
            self.cache.end_all_retentions(id);
        }
        let tenant = &self.config.tenants[id];
        let stale = self.cache.dram.namespaces.outdated((id, tenant));
        let (dram, is_stale) = (&mut self.cache.dram, |own: &_| stale.binary_search(own).is_ok());
        // Sessions go on, so that no host's next call fails.
        let bound = self.sessions.iter_mut().flat_map(|(_, session)| session.bound());
        for namespace in bound.filter(|namespace| is_stale(namespace)) {
            *namespace = dram.namespaces.renew(*namespace, tenant);
        }
        self.reservations.end_where(dram, |own, dram| is_stale(&dram[own.slot].namespace));
    }
}
