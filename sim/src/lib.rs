//! Runs the production core and the production shim logic on a simulated network, DMA engine,
//! flash, object store and clock. It has no cache logic of its own; a separate oracle judges what happens.

#![forbid(unsafe_code)]

mod bare;
pub mod bucket;
mod command;
mod curve;
mod dials;
pub mod drive;
mod erase_blocks;
mod fleet;
#[cfg(feature = "fault-points")]
mod guards;
mod host;
mod model;
mod node;
mod oracle;
mod own_node;
mod packet;
mod pair;
mod placement;
mod plan;
mod record;
mod recorder;
mod replay;
mod rogue;
mod scale;
mod seed;
mod wire;
mod workload;
mod world;

pub use command::run;

/// Nothing depends on the order within one, so a seed's run does not depend on the hash.
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
type Set<K> = std::collections::HashSet<K, foldhash::fast::FixedState>;
