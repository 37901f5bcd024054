//! From the fleet's tenants to one shard's.

use kvdock_core::{Credential, Rights, Shard, ShardConfig, TenantConfig, TenantId};
use kvdock_fleet::{FleetState, Right, Tenant, model_ids};

/// A shard keeps an id for each tenant that it has had since the start.
const MAX_TENANT_IDS: usize = 4096;

/// What a node has for blocks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Room {
    pub shards: u16,
    /// Of memory, in all the shards.
    pub bytes: u64,
}

impl Room {
    pub fn of(config: &ShardConfig) -> Self {
        Self {
            shards: config.shards,
            bytes: config.memory.arena_bytes() * u64::from(config.shards),
        }
    }
}

pub(super) fn tenant_id(shard: &Shard, name: &str) -> Option<TenantId> {
    shard.tenants().iter().position(|tenant| tenant.name == name)
}

pub(super) fn guaranteed_in_all(state: &FleetState) -> u64 {
    state
        .tenants
        .values()
        .filter_map(|tenant| tenant.limits.guaranteed)
        .fold(0, u64::saturating_add)
}

pub(super) fn configs(state: &FleetState, node: &str, room: Room, now: u64) -> Vec<TenantConfig> {
    let (shards, promised) = (u64::from(room.shards), guaranteed_in_all(state).max(room.bytes));
    let narrow = |seconds: u64| seconds.try_into().unwrap_or(u32::MAX);
    let config = |(name, tenant): (&String, &Tenant)| {
        let (limits, part) =
            (tenant.limits, |limit: Option<u64>| limit.map(|limit| limit.div_ceil(shards)));
        // A node that is smaller than the guarantees keeps their proportions.
        let guaranteed = u128::from(limits.guaranteed.unwrap_or(0)) * u128::from(room.bytes)
            / u128::from(promised);
        TenantConfig {
            name: name.clone(),
            credentials: tenant
                .credentials
                .iter()
                .filter(|own| own.is_live(now))
                .map(credential)
                .collect(),
            guaranteed: u64::try_from(guaranteed).unwrap_or(0) / shards,
            cap: limits.cap.unwrap_or(u64::MAX) / shards,
            connections: part(limits.connections),
            bytes_per_s: part(limits.bytes_per_s),
            bytes_in_flight: part(limits.bytes_in_flight),
            max_age: limits.max_age.map(narrow),
            expired_through: tenant.expired_through.map(narrow),
            salt: state.salt(node, name),
            model_salts: tenant.model_salts.clone(),
            purge_salt: tenant.salt,
        }
    };
    state.tenants.iter().map(config).collect()
}

fn credential(own: &kvdock_fleet::Credential) -> Credential {
    let (has, models) = (|right| own.grant.rights.contains(&right), &own.grant.models);
    Credential {
        id: own.token.id(),
        rights: Rights {
            read: has(Right::Read),
            write: has(Right::Write),
            invalidate: has(Right::Invalidate),
        },
        models: (!models.is_empty())
            .then(|| models.iter().flat_map(|model| model_ids(model)).collect()),
    }
}

/// Gives the shard exactly these tenants.
pub(super) fn install(shard: &mut Shard, tenants: &[TenantConfig]) {
    let is_gone = |old: &&TenantConfig| tenants.iter().all(|new| new.name != old.name);
    let retired = |old: &TenantConfig| TenantConfig {
        salt: u64::MAX,
        purge_salt: u64::MAX,
        ..TenantConfig::new(&old.name, [])
    };
    let gone: Vec<_> = shard.tenants().iter().filter(is_gone).map(retired).collect();
    for tenant in gone.iter().chain(tenants) {
        match tenant_id(shard, &tenant.name) {
            Some(id) if shard.tenants()[id] == *tenant => {}
            None if shard.tenants().len() >= MAX_TENANT_IDS => {
                tracing::error!(
                    "tenant {} is not served, after {MAX_TENANT_IDS} others; restart the node",
                    tenant.name
                );
            }
            _ => shard.set_tenant(tenant.clone()),
        }
    }
}
