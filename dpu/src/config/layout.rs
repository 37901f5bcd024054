//! Divides a node's memory and flash among its shards.

use std::num::NonZeroUsize;
use std::thread::available_parallelism;

use anyhow::{Context, ensure};
use kvdock_core::flash::{FlashConfig, INDEX_BYTES_PER_BLOCK, Label};
use kvdock_core::{Backing, MemoryPlan, Sampler, ShardConfig};
use kvdock_proto::size;

use crate::common::random;
use crate::config::Config;

/// A shard of this much takes the largest block. By default none is smaller.
const ROOMY_SHARD: u64 = 144 << 20;
const MAX_SHARDS: u16 = 1024;
/// The default index fills flash with blocks of the first size, if that takes no more than
/// [`CHEAP_INDEX_DIVISOR`] allows, and otherwise with blocks of the second.
const BLOCK_SIZES: (u64, u64) = (64 << 10, 1 << 20);
/// An index of up to one part in this many of the memory counts as cheap.
const CHEAP_INDEX_DIVISOR: u64 = 64;
/// The default index is at least this large, so that small flash can be filled with the smallest
/// blocks.
const SMALL_INDEX_BYTES: u64 = 8 << 20;
/// By default the index never takes more than one part in so many.
const INDEX_DIVISOR: u64 = 3;
/// A footer adds a sixteenth to a block of this length.
const LEAST_WITH_FOOTER: u32 = 64 << 10;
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

/// What every shard's config starts from. It has no tenants yet. Each device comes with the most
/// pages that a table on it has in use.
pub(crate) fn template(
    config: &Config,
    shards: u16,
    devices: Vec<(Label, u64)>,
) -> anyhow::Result<ShardConfig> {
    let (each, tenants) = (config.memory / u64::from(shards), config.tenants.iter());
    let flash = config.flash.as_ref().map(|settings| {
        let flash = FlashConfig {
            devices: devices.iter().map(|&(label, _)| label).collect(),
            bytes_per_day: settings.write_budget.map(|bytes| bytes / u64::from(shards)),
            least_with_footer: LEAST_WITH_FOOTER,
            ..FlashConfig::default()
        };
        let kept = devices.iter().map(|(label, pages)| flash.index_bytes_to_keep(label, *pages));
        let default = default_index(flash.capacity(), each, shards).max(kept.max().unwrap_or(0));
        let asked = settings.index.map(|bytes| bytes / u64::from(shards));
        FlashConfig { index_bytes: asked.unwrap_or(default.min(each / INDEX_DIVISOR)), ..flash }
    });
    let least = 256 * INDEX_BYTES_PER_BLOCK * u64::from(shards);
    ensure!(
        config.flash.as_ref().and_then(|settings| settings.index).is_none_or(|own| own >= least),
        "the flash index needs {} or more; raise --flash-index",
        size::format(least)
    );
    let left = each.saturating_sub(flash.as_ref().map_or(0, FlashConfig::heap_bytes));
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
        sampler: Some(Sampler::default()),
        max_in_flight: config.max_connections,
        // As many again can wait to be resumed.
        max_sessions: 2 * config.max_connections,
        ..ShardConfig::new(memory, Vec::new())
    })
}

/// For one of `shards`, which has so much flash and memory.
fn default_index(flash: u64, memory: u64, shards: u16) -> u64 {
    let to_fill_with = |block: u64| flash / block * INDEX_BYTES_PER_BLOCK;
    let cheap = to_fill_with(BLOCK_SIZES.0).min(memory / CHEAP_INDEX_DIVISOR);
    cheap.max(SMALL_INDEX_BYTES / u64::from(shards)).max(to_fill_with(BLOCK_SIZES.1))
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
    backing: Backing,
) -> anyhow::Result<Vec<ShardConfig>> {
    check_start(start)?;
    let first_id = first_id(start);
    let incarnation = first_id | random()? >> (u64::BITS - START_SHIFT);
    let config = |shard| {
        let first_session = first_id + (u64::from(shard) << SHARD_SHIFT);
        Ok(ShardConfig {
            shard,
            incarnation,
            backing,
            generations: first_id..first_id + (1 << START_SHIFT),
            session_ids: first_session..first_session + (1 << SHARD_SHIFT),
            hash_seed: random()?,
            ..template.clone()
        })
    };
    (0..template.shards).map(config).collect()
}
