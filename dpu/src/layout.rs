//! Divides a node's memory and flash among its shards.

use std::num::NonZeroUsize;
use std::thread::available_parallelism;

use anyhow::{Context, ensure};
use kvdock_core::flash::{FlashConfig, INDEX_BYTES_PER_BLOCK, Label};
use kvdock_core::{MemoryPlan, Outer, ShardConfig};
use kvdock_proto::size;

use crate::config::Config;
use crate::random;

/// A shard of this much takes the largest block. By default none is smaller.
const ROOMY_SHARD: u64 = 144 << 20;
const MAX_SHARDS: u16 = 1024;
/// By default the flash index takes at most one part in so many of the memory.
const INDEX_DIVISOR: u64 = 3;
/// An id's high bits are the number of the node's start, so that none repeats across restarts.
const START_SHIFT: u32 = 44;
/// Below them, a session id has its shard's number.
const SHARD_SHIFT: u32 = 32;

/// Flash that has been `formatted` for some number of shards keeps that number.
pub(crate) fn count_shards(config: &Config, formatted: Option<u16>) -> anyhow::Result<u16> {
    let shards = config.shards.or(formatted).unwrap_or_else(|| {
        let cores = NonZeroUsize::new(config.cores.len()).or_else(|| available_parallelism().ok());
        let cores = cores.map_or(1, |cores| cores.get() as u64);
        let shards =
            cores.min(config.memory / ROOMY_SHARD).max(config.memory.div_ceil(MemoryPlan::MAX));
        u16::try_from(shards).unwrap_or(MAX_SHARDS).clamp(1, MAX_SHARDS)
    });
    ensure!((1..=MAX_SHARDS).contains(&shards), "shards must be from 1 to {MAX_SHARDS}");
    Ok(shards)
}

/// What every shard's config starts from. It has no tenants yet.
pub(crate) fn template(
    config: &Config,
    shards: u16,
    devices: Vec<Label>,
) -> anyhow::Result<ShardConfig> {
    let (each, tenants) = (config.memory / u64::from(shards), config.tenants.iter());
    let flash = config.flash.as_ref().map(|settings| FlashConfig {
        devices,
        index_bytes: settings.index.unwrap_or(config.memory / INDEX_DIVISOR) / u64::from(shards),
        bytes_per_day: settings.write_budget.map(|bytes| bytes / u64::from(shards)),
        ..FlashConfig::default()
    });
    let least = 256 * INDEX_BYTES_PER_BLOCK;
    ensure!(
        flash.as_ref().is_none_or(|flash| flash.index_bytes >= least),
        "the flash index needs {} or more; raise --flash-index or --memory",
        size::format(least * u64::from(shards))
    );
    let left = each.saturating_sub(flash.as_ref().map_or(0, FlashConfig::index_bytes_used));
    let memory = MemoryPlan::within(left).with_context(|| {
        let [left, least, most] = [left, MemoryPlan::MIN, MemoryPlan::MAX].map(size::format);
        format!(
            "a shard would get {left}, and needs {least} to {most}; change --memory or --shards"
        )
    })?;

    let capacity = memory.arena_bytes() * u64::from(shards);
    let promised = tenants.map(|tenant| tenant.guaranteed).fold(0, u64::saturating_add);
    ensure!(
        promised <= capacity,
        "tenants are guaranteed {} in all, but the node has {} for blocks; lower the guarantees \
         or raise --memory",
        size::format(promised),
        size::format(capacity),
    );
    Ok(ShardConfig {
        shards,
        // Until the control plane gives it a table.
        epoch: 0,
        flash,
        max_exchanges: config.max_connections,
        // As many again can wait to be resumed.
        max_sessions: 2 * config.max_connections,
        ..ShardConfig::new(memory, Vec::new())
    })
}

pub(crate) fn check_start(start: u32) -> anyhow::Result<()> {
    let remedy = "move to a new --data-dir, and to blank flash";
    ensure!(
        u64::from(start) < u64::MAX >> START_SHIFT,
        "{start} starts have used up its ids; {remedy}"
    );
    Ok(())
}

/// Every generation of an earlier start is below it.
pub(crate) fn first_id(start: u32) -> u64 {
    u64::from(start) << START_SHIFT
}

/// Each shard's config for the start with this number.
pub(crate) fn shards(
    template: &ShardConfig,
    start: u32,
    outer: Outer,
) -> anyhow::Result<Vec<ShardConfig>> {
    check_start(start)?;
    let first_id = first_id(start);
    let incarnation = first_id | random()? >> (u64::BITS - START_SHIFT);
    let config = |shard| {
        let first_session = first_id + (u64::from(shard) << SHARD_SHIFT);
        Ok(ShardConfig {
            shard,
            incarnation,
            outer,
            generations: first_id..first_id + (1 << START_SHIFT),
            session_ids: first_session..first_session + (1 << SHARD_SHIFT),
            hash_seed: random()?,
            ..template.clone()
        })
    };
    (0..template.shards).map(config).collect()
}
