//! What a seed draws: the fleet's size, and how often each fault strikes.

use fastrand::Rng;
use kvdock_proto::Token;

use super::Arguments;

pub const HOSTS: usize = 3;
pub const TENANTS: [&str; 2] = [kvdock_fleet::DEFAULT_TENANT, "limited"];
pub const MODELS: [&str; 2] = ["small", "large"];
pub const LOOK_BACK_S: u64 = 12;
/// A drive takes far more memory than the rest of a shard.
const MOST_SHARDS_WITH_FLASH: usize = 32;

/// What can happen to a fleet. The first five are part of an operator's planned changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Add,
    Drain,
    Remove,
    Spans,
    Rollback,
    Purge,
    Erase,
    /// The limited tenant's rate and connections are cut, or restored.
    Limit,
    Crash,
    /// A node loses some hosts, the store, or both.
    Partition,
    StoreOutage,
    DelayedWatch,
    /// A block reaches its new node long after the sender has given up.
    DelayedMove,
    /// The store or a node fails while a table is pending.
    InterruptedChange,
    CancelledCall,
    HostRestart,
    /// Two nodes trade devices, buckets or data directories, or all three, and so their names.
    Swap,
    /// A stopped node's parts are backed up.
    Copy,
    /// A running node's stores are copied, and later put back.
    Snapshot,
    /// New parts take the place of some or all.
    StandIn,
    /// Parts that were backed up or taken out are put into any node.
    Restore,
    /// One start lacks the device, or the bucket.
    LeaveOut,
    SharePrefix,
}

/// Each with its name. At its most frequent it strikes one in so many of its chances.
pub const FAULTS: [(Fault, &str, u32); 23] = [
    (Fault::Add, "add", 80),
    (Fault::Drain, "drain", 200),
    (Fault::Remove, "remove", 200),
    (Fault::Spans, "spans", 600),
    (Fault::Rollback, "rollback", 200),
    (Fault::Purge, "purge", 300),
    (Fault::Erase, "erase", 200),
    (Fault::Limit, "limit", 300),
    (Fault::Crash, "crash", 300),
    (Fault::Partition, "partition", 300),
    (Fault::StoreOutage, "store_outage", 800),
    (Fault::DelayedWatch, "delayed_watch", 20),
    (Fault::DelayedMove, "delayed_move", 2),
    (Fault::InterruptedChange, "interrupted_change", 60),
    (Fault::CancelledCall, "cancelled_call", 100),
    (Fault::HostRestart, "host_restart", 200),
    (Fault::Swap, "swap", 700),
    (Fault::Copy, "copy", 700),
    (Fault::Snapshot, "snapshot", 500),
    (Fault::StandIn, "stand_in", 500),
    (Fault::Restore, "restore", 300),
    (Fault::LeaveOut, "leave_out", 500),
    (Fault::SharePrefix, "share_prefix", 1000),
];

#[derive(Clone, Debug)]
pub struct Plan {
    pub nodes: usize,
    pub shards: u16,
    pub has_flash: bool,
    pub has_bucket: bool,
    /// With planned changes only, no host may see an error.
    pub is_calm: bool,
    /// Zero for a fault that is off.
    pub rarities: [u32; FAULTS.len()],
}

impl Plan {
    pub fn draw(rng: &mut Rng, arguments: &Arguments) -> Self {
        let nodes = usize::from(arguments.nodes.unwrap_or(rng.u16(2..=6)));
        let shards = arguments.shards.unwrap_or(rng.u16(1..=3));
        let has_flash = rng.bool() && nodes * usize::from(shards) <= MOST_SHARDS_WITH_FLASH;
        let has_bucket = rng.bool() && nodes * usize::from(shards) <= MOST_SHARDS_WITH_FLASH;
        let is_calm = rng.u8(..4) == 0;
        let rarities = FAULTS.map(|(fault, _, rarity)| {
            let is_planned = fault as usize <= Fault::Rollback as usize;
            let is_on = is_planned || (!is_calm && rng.u8(..3) > 0);
            if is_on { rarity * rng.u32(1..=3) } else { 0 }
        });
        Self { nodes, shards, has_flash, has_bucket, is_calm, rarities }
    }
}

pub fn token(tenant: usize) -> Token {
    Token::new(TENANTS[tenant], [0xa0; 32]).expect("the name is valid")
}

/// It is the node's address too.
pub fn name(node: usize) -> String {
    format!("node{node}")
}

pub fn number(name: &str) -> usize {
    name.trim_start_matches("node").parse().expect("it is a simulated node's name")
}
