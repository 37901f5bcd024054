//! All the memory that a node can take, by the pool that it comes from.

use kvdock_core::ShardConfig;
use kvdock_core::flash::{FlashConfig, Label};
use kvdock_core::stream::StreamServer;

use crate::common::arena::HUGE_PAGE;
use crate::common::arena::SINK_LEN;
use crate::config::layout;
use crate::config::{ColdSettings, Config};

/// The setting `memory` is the arenas, their tables and the flash index. The rest comes on top.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// From the reserved huge pages, if there are enough.
    pub huge_pages: u64,
    /// Ordinary memory.
    pub heap: u64,
    /// More of that, if every shard has `max_connections` and each uses its largest frames.
    pub connections: u64,
}

impl Budget {
    /// For a node with so much `memory`, whatever this machine has, on new devices of these sizes.
    pub fn plan(config: Config, memory: u64, device_sizes: &[u64]) -> anyhow::Result<Self> {
        let config = &Config { memory, ..config };
        let shards = layout::count_shards(config, None)?;
        let devices = device_sizes.iter().map(|&size| (Label::new([0; 16], size, shards), 0));
        Ok(Self::of(config, &layout::template(config, shards, devices.collect())?))
    }

    pub(crate) fn of(config: &Config, shard: &ShardConfig) -> Self {
        let (flash, shards) = (shard.flash.as_ref(), u64::from(shard.shards));
        let huge_pages = shard.memory.arena_bytes() // The blocks.
            + flash.map_or(0, FlashConfig::staging_bytes) // Flash's tables on their way.
            + SINK_LEN; // Payloads that are refused.
        let heap = shard.memory.table_bytes() // The arena's index, if all blocks are 4 KiB.
            + shard.retained_blocks as u64 * ShardConfig::BYTES_PER_RETAINED
            + flash.map_or(0, FlashConfig::heap_bytes); // The flash index and its history.
        Self {
            huge_pages: shards * huge_pages.next_multiple_of(HUGE_PAGE as u64),
            heap: shards * heap + overhead(config.memory, shards, config.cold.as_ref()),
            connections: shards * StreamServer::most_buffer_bytes(shard),
        }
    }
}

/// What a node surely needs beside `memory`.
pub(crate) fn overhead(memory: u64, shards: u64, cold: Option<&ColdSettings>) -> u64 {
    (48 << 20) // The program, its side threads, and some hundred connections.
        + shards * (1 << 20) // Their threads.
        + memory / 128 // Page tables, and the threads of as many shards as the memory may get.
        + cold.map_or(0, ColdSettings::memory) // Its catalogue, and blocks on their way.
}
