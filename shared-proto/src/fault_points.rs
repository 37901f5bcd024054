//! Places where a bug can be switched on, to show that the simulator would find it.
//!
//! Each takes out a guard that keeps one promise. They exist only with the feature `fault-points`,
//! which `kvdock-sim guards` needs. In any other build [`fault_point!`](crate::fault_point) is the
//! constant `false`.

/// Whether this [`FaultPoint`] is switched on.
#[macro_export]
macro_rules! fault_point {
    ($name:ident) => {
        $crate::fault_points::FaultPoint::$name.is_on()
    };
}

/// Which simulation can reach a fault point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Node,
    Fleet,
}

macro_rules! fault_points {
    ($($name:ident: $scope:ident, $promise:literal, $bug:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum FaultPoint {
            $(#[doc = $bug] $name,)*
        }

        impl FaultPoint {
            /// Each with its scope, and the promise that it must break.
            pub const ALL: &[(Self, Scope, &str)] = &[$((Self::$name, Scope::$scope, $promise)),*];
        }
    };
}

fault_points! {
    ServeUncommitted: Node, "whole_or_miss", "A block is served before its commit.";
    CommitUnsettledCopy: Node, "whole_or_miss", "A put is committed while its copies are in flight.";
    SkipChecksum: Node, "whole_or_miss", "A host does not verify what it loads.";
    IgnoreRequestId: Node, "reply_correlation", "A host accepts a reply with another id.";
    IgnoreSession: Node, "reply_correlation", "A host accepts another session's reply.";
    IgnoreKey: Node, "reply_correlation", "A host accepts a reply for other keys.";
    UnboundedReply: Node, "reply_budget", "A reply has no limit.";
    SkipQuarantine: Node, "drain_before_reuse", "A lost transfer gives its memory back at once.";
    IgnoreGeneration: Node, "no_future_slots", "A get takes any generation.";
    MovePinnedBlock: Node, "pins_hold", "A removed block gives its bytes back while it is read.";
    ReuseGenerations: Node, "monotonic_ids", "Generations start again when they run out.";
    RunRepeatAgain: Node, "replay_records_live", "A repeated mutation runs twice.";
    IgnoreConflict: Node, "replay_records_live", "An id can be used again with other arguments.";
    DropLiveSession: Node, "replay_records_live", "A session with live records is dropped for room.";
    TrustClock: Node, "replay_records_live", "A clock that jumps expires sessions.";
    IgnoreGuarantee: Node, "tenant_scope", "A tenant is evicted below its guarantee.";
    ResumeAnySession: Node, "tenant_scope", "A credential can resume another's session.";
    RegisterAnyTenant: Node, "tenant_scope", "A session can name another tenant's identity.";
    IgnoreRights: Node, "tenant_scope", "A credential can do anything.";
    IgnoreModelList: Node, "tenant_scope", "A credential can use any model.";
    KeepRetiredSessions: Node, "credentials_retire", "A retired credential keeps its sessions.";
    IgnoreEpoch: Node, "epoch_fence", "A request of any epoch runs.";
    CommitAcrossEpochs: Node, "epoch_fence", "A write outlasts its epoch.";
    UncountedQuarantine: Node, "faults_add_up", "A lost transfer's items are not counted.";
    LeakQuarantine: Node, "faults_add_up", "A lost transfer keeps its pins for ever.";
    IgnoreCap: Node, "bounded", "A tenant can pass its cap.";
    IgnoreWindow: Node, "bounded", "A host sends past its window.";
    IgnoreConnectionLimit: Node, "bounded", "A tenant can open any number of connections.";
    AlwaysMiss: Node, "liveness", "Nothing is ever found, which keeps every other promise.";
    TrustFlash: Node, "no_future_slots", "What flash returns is not verified.";
    SkipTombstoneWait: Node, "whole_or_miss", "An invalidation is answered before flash has it.";
    ListDeadEntries: Node, "whole_or_miss", "A device's table keeps the blocks that were removed.";
    SkipFlush: Node, "warm_restart", "A checkpoint does not flush the device.";
    ReuseFlashUnderRead: Node, "pins_hold", "A device's room is reused while it is read.";
    RestoreOverInvalidation: Node, "whole_or_miss", "A restored block overtakes its invalidation.";
    TrustBrokenBucket: Node, "whole_or_miss", "Packs are served though later tombstones are unreadable.";
    TrustListing: Node, "whole_or_miss", "A bucket's listing is taken to be whole.";
    IgnoreModelSalt: Node, "whole_or_miss", "A model's purge changes nothing.";
    ServeErased: Node, "whole_or_miss", "An erased block is served until the scan reaches it.";
    SkipErasureWait: Node, "whole_or_miss", "An erase is answered before flash has its tombstones.";
    KeepErasedPacks: Node, "whole_or_miss", "The cold tier ignores an erase.";
    IgnoreMaxAge: Node, "max_age", "An expired block is served until the sweep reaches it.";
    ResetAge: Node, "max_age", "A block that comes back from a slower tier counts as new.";
    ReviveExpired: Node, "max_age", "Lifting a maximum age brings back blocks that had expired.";
    SkipMemoryScrub: Node, "bytes_leave", "Free memory is not zeroed.";
    SkipFlashScrub: Node, "bytes_leave", "A device's free room is not zeroed.";
    ForgetScrub: Node, "bytes_leave", "A restart forgets that free room is still to be zeroed.";
    SkipRepack: Node, "bytes_leave", "A pack keeps the bytes of its removed blocks.";
    RetainForEver: Node, "liveness", "Retained blocks are never evicted, however many they are.";
    UnboundedRetentions: Node, "bounded", "Any number of blocks can be retained.";
    IgnoreTenantSalt: Fleet, "whole_or_miss", "A tenant's purge changes nothing.";
    IgnoreMemberSalt: Fleet, "whole_or_miss", "A node that rejoins keeps its blocks.";
    SkipCatchUp: Fleet, "whole_or_miss", "A device that returns does not apply what it has missed.";
    TrustAnyDevice: Fleet, "whole_or_miss", "A device of another node's history is used.";
    TrustAnyPredecessor: Fleet, "whole_or_miss", "Any run counts as the one that a node continues.";
    SettleOthersInvalidations: Fleet, "whole_or_miss", "One node's return drops what the fleet keeps for the others.";
    SpareDrainedNodes: Fleet, "whole_or_miss", "An invalidation skips the nodes that take no new blocks.";
    TakeOlderTable: Fleet, "epoch_fence", "A host takes whichever table it is shown.";
    WriteDuringHandover: Fleet, "epoch_fence", "New requests run during a handover.";
    IgnoreDeadline: Fleet, "bounded", "A call outlives its deadline.";
    NeverPublish: Fleet, "liveness", "A pending table is never published.";
    MoveOverInvalidation: Fleet, "whole_or_miss", "A block is moved to a node that its invalidation has passed.";
    MoveOverErase: Fleet, "whole_or_miss", "A block is moved to a node that its erase has passed.";
    MoveOverPurge: Fleet, "whole_or_miss", "A block is moved to a node that its purge has passed.";
    MoveAcrossEpochs: Fleet, "whole_or_miss", "A block that was read in one epoch is taken in another.";
    MoveAfterRestart: Fleet, "whole_or_miss", "A node takes blocks though a restart has cost it its record of removals.";
    StoreBesideOldValue: Fleet, "keeps_hits", "A store does not look for the key's value on earlier nodes.";
    ForgetPastTables: Fleet, "keeps_hits", "Hosts are told of no earlier table.";
    MissMovingBlock: Fleet, "keeps_hits", "A host does not ask a block's owner again after it has looked back.";
    KeepDrainedBlocks: Fleet, "keeps_hits", "A drained node hands nothing over.";
    KeepDrainedFlash: Fleet, "keeps_hits", "A drained node hands over only what it has in memory.";
    LookBackForEver: Fleet, "bounded", "A host never stops looking back.";
}

#[cfg(feature = "fault-points")]
thread_local! {
    /// The one that is switched on for this thread.
    pub static ON: std::cell::Cell<Option<FaultPoint>> = const { std::cell::Cell::new(None) };
}

impl FaultPoint {
    #[inline(always)]
    pub fn is_on(self) -> bool {
        #[cfg(feature = "fault-points")]
        return ON.get() == Some(self);
        #[cfg(not(feature = "fault-points"))]
        false
    }
}
