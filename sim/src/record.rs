//! What runs have done, and which of the rare states they have reached.

use std::collections::BTreeMap;

use kvdock_proto::{Op, RefusalCode, Status};
use sha2::{Digest, Sha256};

use crate::plan::Fault;

macro_rules! marks {
    ($($mark:ident = $name:literal;)*) => {
        /// A rare state that no counter of the node shows.
        #[derive(Clone, Copy, Debug)]
        pub enum Mark { $($mark),* }

        const MARKS: &[&str] = &[$($name),*];
    };
}

marks! {
    Hit = "host.hit";
    BadChecksum = "host.bad_checksum";
    RejectedReply = "host.rejected_reply";
    TimedOut = "host.timed_out";
    Resumed = "session.resumed";
    Replayed = "session.replayed";
    Reshaped = "node.reshaped";
    Overlapped = "node.requests_overlapped";
    Evicted = "node.evicted";
    EvictedByOther = "node.evicted_by_another_tenant";
    Fragmented = "node.block_in_several_extents";
    LandedAfterClose = "node.landed_after_close";
    Quarantined = "node.quarantined";
    LapsedReservation = "node.lapsed_hold";
    HeldBack = "node.held_back";
    FlashRead = "flash.read";
    FlashRewrite = "flash.rewritten";
    FlashEviction = "flash.evicted";
    FlashSkip = "flash.skipped";
    FlashBadRecord = "flash.bad_record";
    FlashFailure = "flash.failed_log";
    WarmStart = "flash.warm_start";
    Erased = "erased";
    FlashErased = "flash.erased";
    Scrubbed = "scrubbed";
    ColdRestore = "cold.restored";
    ColdStart = "cold.warm_start";
}

/// The simulator has no TLS, and only an earlier release's node ends a session at a purge or a new table.
/// A connection holds a repeated put back until the first has ended, so `in_progress` is left to the
/// core's own tests.
const OUT_OF_REACH: [&str; 4] =
    ["refusal.tls_required", "refusal.purged", "refusal.epoch_ended", "status.in_progress"];

#[derive(Clone, Debug)]
pub struct Record {
    pub calls: u64,
    /// Operations on blocks that hosts have seen through to an outcome.
    pub operations: u64,
    pub faults: Vec<u64>,
    marks: Vec<u64>,
    successes: Vec<u64>,
    statuses: Vec<u64>,
    refusals: Vec<u64>,
    digest: Sha256,
}

impl Record {
    pub fn new() -> Self {
        Self {
            calls: 0,
            operations: 0,
            faults: vec![0; Fault::ALL.len()],
            marks: vec![0; MARKS.len()],
            successes: vec![0; Op::ALL.len()],
            statuses: vec![0; Status::ALL.len()],
            refusals: vec![0; RefusalCode::ALL.len()],
            digest: Sha256::new(),
        }
    }

    pub fn mark(&mut self, mark: Mark) {
        self.marks[mark as usize] += 1;
    }

    pub fn status(&mut self, op: Op, status: Status) {
        self.statuses[status as usize] += 1;
        self.successes[op as usize] += u64::from(status == Status::Ok);
    }

    pub fn refusal(&mut self, code: RefusalCode) {
        self.refusals[code as usize] += 1;
    }

    /// Adds to the digest, which is equal only for runs that went the same way.
    pub fn witness(&mut self, bytes: &[u8]) {
        self.digest.update(bytes);
    }

    pub fn digest(&self) -> String {
        self.digest.clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// How often each state has been reached, zeroes included.
    pub fn reached(&self) -> BTreeMap<String, u64> {
        let faults = Fault::ALL.iter().map(|fault| format!("fault.{}", fault.name()));
        let successes = Op::ALL.iter().map(|op| format!("ok.{}", op.name()));
        let statuses = Status::ALL.iter().map(|status| format!("status.{}", status.name()));
        let refusals = RefusalCode::ALL.iter().map(|code| format!("refusal.{}", code.name()));
        let marks = MARKS.iter().map(|&name| name.into());
        let counts = [&self.faults, &self.successes, &self.statuses, &self.refusals, &self.marks];
        let names = faults.chain(successes).chain(statuses).chain(refusals).chain(marks);
        let all = names.zip(counts.into_iter().flatten().copied());
        all.filter(|(name, _)| !OUT_OF_REACH.contains(&name.as_str())).collect()
    }
}
