//! `kvdockd`, the node: shards of the core, each on its own thread, behind real memory, sockets and
//! drives. All of a node's I/O, clocks and threads are here, and none of its cache logic.
//!
//! | folder | job |
//! |---|---|
//! | `shard` | a shard's thread and its loop |
//! | `net` | listeners, handshakes and each shard's connections |
//! | `storage` | flash devices, the bucket and the data directory |
//! | `control` | the fleet's state, admin requests, metrics and the audit log |
//! | `config` | flags, the config file and the memory budget |
//! | `doctor` | `kvdockd doctor` |
//!
//! `node.rs` starts and stops the threads.

pub mod config;
mod control;
mod doctor;
mod net;
mod node;
mod shard;
mod storage;

pub use config::budget::Budget;
pub use config::command::run;
pub use node::Node;
pub use storage::flash;
pub use storage::s3::S3;

fn milliseconds(time: std::time::Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

fn random() -> anyhow::Result<u64> {
    getrandom::u64().map_err(|error| anyhow::anyhow!("no random bytes: {error}"))
}

/// Above any epoch, and within what TOML can hold.
fn random_id() -> anyhow::Result<u64> {
    Ok(random()? >> 1 | 1 << 62)
}
