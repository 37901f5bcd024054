//! The identities that have blocks or sessions on this shard. Those bound their number.

use std::collections::BTreeMap;

use kvdock_proto::CacheIdentity;
use slab::Slab;

use crate::{ModelTag, TenantConfig, TenantId, narrow};

pub(crate) type NamespaceId = u32;

/// Past so many that the driver has not taken, sightings go untold.
const MAX_SIGHTINGS: usize = 4096;

/// A host has used a model for the first time, or has said what people call it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub tenant: TenantId,
    pub weights: String,
    pub name: Option<String>,
}

/// As much of an identity as a purge needs.
#[derive(Clone, Debug)]
struct Model {
    weights: Box<str>,
    /// The identity's own, with no salt.
    digest: [u8; 32],
    has_name: bool,
}

#[derive(Debug)]
struct Namespace {
    tenant: TenantId,
    digest: [u8; 32],
    /// Unknown while it has only blocks that the cold tier gave back.
    model: Option<Box<Model>>,
    model_tag: ModelTag,
    /// The prompt tokens that a load of one of its blocks saves. Only a model's first part has any.
    tokens: u32,
    /// The room of its committed blocks in DRAM.
    bytes: u64,
    /// Its key among its tenant's recent identities, or zero.
    serial: u64,
    /// Blocks and registrations.
    users: u64,
}

#[derive(Debug, Default)]
struct Tenant {
    by_digest: BTreeMap<[u8; 32], NamespaceId>,
    /// Only these are kept whole, since one can take half as much memory as a block.
    recent: BTreeMap<u64, CacheIdentity>,
}

#[derive(Debug)]
pub(crate) struct Namespaces {
    table: Slab<Namespace>,
    tenants: Vec<Tenant>,
    most_recent: usize,
    last_serial: u64,
    pub sightings: Vec<Sighting>,
}

impl Namespaces {
    pub fn new(most_recent: usize) -> Self {
        let (table, tenants) = (Slab::new(), Vec::new());
        Self { table, tenants, most_recent, last_serial: 0, sightings: Vec::new() }
    }

    /// Finds or adds the namespace with `digest`, and retains it.
    pub fn acquire(
        &mut self,
        tenant: TenantId,
        digest: [u8; 32],
        model_tag: ModelTag,
    ) -> NamespaceId {
        let new = Namespace {
            tenant,
            digest,
            model: None,
            model_tag,
            tokens: 0,
            bytes: 0,
            serial: 0,
            users: 0,
        };
        let known = self.tenants[tenant].by_digest.entry(digest);
        let id = *known.or_insert_with(|| narrow(self.table.insert(new)));
        if model_tag != ModelTag::UNKNOWN {
            self.table[id as usize].model_tag = model_tag;
        }
        self.retain(id);
        id
    }

    /// The same, for a host that has shown the identity.
    pub fn register(
        &mut self,
        (tenant, config): (TenantId, &TenantConfig),
        identity: &CacheIdentity,
    ) -> NamespaceId {
        if identity.weights == CacheIdentity::ANY_WEIGHTS {
            let filed = config.file_under(&identity.weights, identity.digest());
            return self.acquire(tenant, filed, ModelTag::OF_ERASE);
        }
        let id = self.acquire_model((tenant, config), &identity.weights, identity.digest());
        let is_first = identity.layers.first == 0 && identity.heads.first == 0;
        // A 1 stands for an unknown number of tokens.
        let counts = is_first && identity.tokens_per_block > 1;
        self.table[id as usize].tokens = if counts { identity.tokens_per_block } else { 0 };
        self.keep_whole(id, || identity.clone());
        id
    }

    /// The same, given the identity's weights and its plain digest.
    pub fn acquire_model(
        &mut self,
        (tenant, config): (TenantId, &TenantConfig),
        weights: &str,
        digest: [u8; 32],
    ) -> NamespaceId {
        let id = self.acquire(tenant, config.file_under(weights, digest), ModelTag::of(weights));
        if self.table[id as usize].model.is_none() {
            let model = Model { weights: weights.into(), digest, has_name: false };
            self.table[id as usize].model = Some(model.into());
            self.sight(Sighting { tenant, weights: weights.into(), name: None });
        }
        id
    }

    /// Its identity's weights and plain digest, if they are known.
    pub fn model(&self, id: NamespaceId) -> Option<(&str, [u8; 32])> {
        self.table[id as usize].model.as_ref().map(|model| (&*model.weights, model.digest))
    }

    pub fn name_model(&mut self, id: NamespaceId, name: &str) {
        let Namespace { tenant, model: Some(model), .. } = &mut self.table[id as usize] else {
            return;
        };
        if !std::mem::replace(&mut model.has_name, true) {
            let (tenant, weights) = (*tenant, model.weights.to_string());
            self.sight(Sighting { tenant, weights, name: Some(name.into()) });
        }
    }

    /// After a purge: trades a registration for one of the same identity, under the new salts.
    pub fn renew(&mut self, old: NamespaceId, config: &TenantConfig) -> NamespaceId {
        let Namespace { tenant, model: Some(ref model), model_tag, tokens, serial, .. } =
            self.table[old as usize]
        else {
            return old;
        };
        let (model, identity) = (model.clone(), self.tenants[tenant].recent.remove(&serial));
        let id = self.acquire(tenant, config.file_under(&model.weights, model.digest), model_tag);
        (self.table[id as usize].model, self.table[id as usize].tokens) = (Some(model), tokens);
        identity.into_iter().for_each(|identity| self.keep_whole(id, || identity));
        self.release(old);
        id
    }

    fn keep_whole(&mut self, id: NamespaceId, identity: impl FnOnce() -> CacheIdentity) {
        let namespace = &mut self.table[id as usize];
        let recent = &mut self.tenants[namespace.tenant].recent;
        if !recent.contains_key(&namespace.serial) {
            self.last_serial += 1;
            recent.insert(self.last_serial, identity());
            namespace.serial = self.last_serial;
        }
        if recent.len() > self.most_recent {
            recent.pop_first();
        }
    }

    fn sight(&mut self, sighting: Sighting) {
        if self.sightings.len() < MAX_SIGHTINGS {
            self.sightings.push(sighting);
        }
    }

    pub fn add_tenant(&mut self) {
        self.tenants.push(Tenant::default());
    }

    pub fn identities(&self, tenant: TenantId) -> impl Iterator<Item = &CacheIdentity> {
        self.tenants[tenant].recent.values()
    }

    /// Those that the tenant's hosts have shown, and that are filed under earlier salts, in order.
    pub fn outdated(&self, (tenant, config): (TenantId, &TenantConfig)) -> Vec<NamespaceId> {
        let is_outdated = |Namespace { model, digest, .. }: &Namespace| {
            model.as_ref().is_some_and(|own| config.file_under(&own.weights, own.digest) != *digest)
        };
        let own = self.table.iter().filter(|(_, namespace)| namespace.tenant == tenant);
        own.filter(|(_, namespace)| is_outdated(namespace)).map(|(id, _)| narrow(id)).collect()
    }

    pub fn find(&self, tenant: TenantId, digest: &[u8; 32]) -> Option<NamespaceId> {
        self.tenants[tenant].by_digest.get(digest).copied()
    }

    pub fn retain(&mut self, id: NamespaceId) {
        self.table[id as usize].users += 1;
    }

    pub fn release(&mut self, id: NamespaceId) {
        let namespace = &mut self.table[id as usize];
        namespace.users -= 1;
        if namespace.users == 0 {
            let tenant = &mut self.tenants[namespace.tenant];
            tenant.by_digest.remove(&namespace.digest);
            tenant.recent.remove(&namespace.serial);
            self.table.remove(id as usize);
        }
    }

    pub fn tenant(&self, id: NamespaceId) -> TenantId {
        self.table[id as usize].tenant
    }

    pub fn digest(&self, id: NamespaceId) -> &[u8; 32] {
        &self.table[id as usize].digest
    }

    pub fn model_tag(&self, id: NamespaceId) -> ModelTag {
        self.table[id as usize].model_tag
    }

    pub fn tokens(&self, id: NamespaceId) -> u32 {
        self.table[id as usize].tokens
    }

    pub fn bytes_mut(&mut self, id: NamespaceId) -> &mut u64 {
        &mut self.table[id as usize].bytes
    }

    /// Of each of the tenant's namespaces that has any.
    pub fn bytes(&self, tenant: TenantId) -> impl Iterator<Item = (ModelTag, u64)> {
        let own = self.tenants[tenant].by_digest.values().map(|&id| &self.table[id as usize]);
        own.map(|own| (own.model_tag, own.bytes)).filter(|&(_, bytes)| bytes > 0)
    }

    pub fn count(&self, tenant: TenantId) -> usize {
        self.tenants[tenant].by_digest.len()
    }
}
