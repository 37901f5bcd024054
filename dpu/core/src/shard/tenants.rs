//! Tenants come, change and are purged while the shard serves.

use kvdock_proto::{BlockKey, CacheIdentity, CredentialId, Op};

use super::Shard;
use crate::flash::Name;
use crate::{Address, Sighting, TenantConfig, TenantId};

/// Past so many that the driver has not taken, denials go untold.
const MAX_DENIALS: usize = 64;

/// The first time that a session was refused an operation for lack of a right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Denial {
    pub tenant: TenantId,
    pub credential: CredentialId,
    pub op: Op,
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
            self.exchanges.meters[id].forgive();
        }
        self.store.set_share(id, new.guaranteed, new.cap);
        let (is_all, is_some) = (old.mark != new.mark, old.model_marks != new.model_marks);
        self.config.tenants[id] = new;
        if is_all || is_some {
            self.purge(id, is_all);
        }
    }

    pub fn poll_denial(&mut self) -> Option<Denial> {
        self.denials.pop()
    }

    pub fn poll_sighting(&mut self) -> Option<Sighting> {
        self.store.namespaces.sightings.pop()
    }

    /// Invalidates a block for a host that could not reach this node. `identity` is the plain digest.
    /// It is durable once the shard [has recorded](Self::has_recorded) the number that it gives.
    pub fn invalidate(
        &mut self,
        tenant: TenantId,
        (weights, identity): (&str, [u8; 32]),
        key: BlockKey,
    ) -> u64 {
        let identity = self.config.tenants[tenant].file_under(weights, identity);
        let namespace = self.store.namespaces.find(tenant, &identity);
        if let Some(slot) = namespace.and_then(|id| self.store.find(id, &key)) {
            self.store.discard(slot);
        }
        self.flash.iter_mut().for_each(|flash| flash.kill_all(Name::new(tenant, &identity, &key)));
        self.outbox.forget(Address { tenant, identity, key }, self.config.generations.start);
        self.outbox.forgotten()
    }

    pub fn has_recorded(&self, invalidation: u64) -> bool {
        self.outbox.acknowledged() >= invalidation
    }

    /// The newest of those that the tenant has blocks of in DRAM, or is using.
    pub fn identities(&self, tenant: TenantId) -> impl Iterator<Item = &CacheIdentity> {
        self.store.namespaces.identities(tenant)
    }

    /// Counts as no use of the block.
    pub fn fate(&self, tenant: TenantId, identity: &CacheIdentity, key: &BlockKey) -> Fate {
        let digest = self.config.tenants[tenant].file_under(&identity.weights, identity.digest());
        let (name, flash) = (Name::new(tenant, &digest, key), self.flash.as_ref());
        let slot =
            self.store.namespaces.find(tenant, &digest).and_then(|id| self.store.find(id, key));
        if slot.is_some_and(|slot| self.store[slot].is_visible())
            || flash.is_some_and(|flash| flash.find(name).is_some())
        {
            Fate::Present
        } else if self.store.remembers(tenant, key)
            || flash.is_some_and(|flash| flash.remembers(name))
        {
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

    fn add_tenant(&mut self, tenant: &TenantConfig) -> TenantId {
        let id = self.config.tenants.len();
        self.config.tenants.push(tenant.clone());
        self.counters.push(Default::default());
        self.exchanges.meters.push(Default::default());
        self.store.add_tenant();
        self.holds.add_tenant();
        self.flash.iter_mut().for_each(|flash| flash.add_tenant(&tenant.name));
        self.outbox.add_tenant(id);
        id
    }

    /// The marks have put the old blocks out of reach already. This gives their room back.
    fn purge(&mut self, id: TenantId, is_all: bool) {
        let (tenant, namespaces) = (&self.config.tenants[id], &mut self.store.namespaces);
        let stale = namespaces.outdated((id, tenant), is_all);
        let digests: Vec<_> =
            stale.iter().map(|&namespace| *namespaces.digest(namespace)).collect();
        let is_stale = |namespace: &_| stale.binary_search(namespace).is_ok();
        // Sessions go on, so that no host's next call fails.
        let bound = self.sessions.iter_mut().flat_map(|(_, session)| session.bound());
        let outdated: Vec<_> = bound.filter(|namespace| is_stale(namespace)).collect();
        self.store.discard_all(&stale);
        for namespace in outdated {
            *namespace = self.store.namespaces.renew(*namespace, tenant);
        }
        for ticket in self.holds.tickets_where(|hold| is_stale(&self.store[hold.slot].namespace)) {
            self.holds.end(ticket, &mut self.store);
        }
        if let Some(flash) = &mut self.flash {
            flash.purge(id, Some(&digests[..]).filter(|_| !is_all));
        }
        // A pack has blocks of any model, so one model's stay until they expire.
        if is_all {
            self.outbox.purge(id);
        }
    }
}
