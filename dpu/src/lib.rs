//! The kvdock node: shards of the core, each on its own thread, behind real memory and sockets.

mod arena;
mod cold;
pub mod config;
mod daemon;
mod data_dir;
mod doorbell;
pub mod flash;
mod layout;
mod ledger;
mod machine;
mod node;
mod storage;
mod tcp;
mod throttle;
mod tiers;

pub use cold::S3;
pub use daemon::run;
pub use node::Node;

fn milliseconds(time: std::time::Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}
