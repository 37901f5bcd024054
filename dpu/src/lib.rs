//! The kvdock node: shards of the core, each on its own thread, behind real memory and sockets.

mod acceptor;
mod arena;
mod audit;
mod budget;
mod cold;
pub mod config;
mod control;
mod daemon;
mod data_dir;
mod direct;
mod doctor;
mod doorbell;
pub mod flash;
mod gate;
mod latency;
mod layout;
mod ledger;
mod lingering;
mod listener;
mod machine;
mod node;
mod peer;
mod recorder;
mod storage;
mod tcp;
mod throttle;
mod tiers;
mod turns;
mod worker;

pub use budget::Budget;
pub use cold::S3;
pub use daemon::run;
pub use node::Node;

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
