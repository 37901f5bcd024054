//! Tells each shard when the bucket has no bytes left of the blocks that ended before its barrier.
//!
//! A round waits only for the packs that had such bytes when it began, so it ends however many
//! blocks are removed meanwhile.

use std::collections::BTreeSet;

use kvdock_core::FIRST_ERASURE;
use kvdock_proto::fault_point;

use crate::catalogue::PackId;
use crate::format::{Kind, Object};
use crate::state::ArchiveState;

#[derive(Debug)]
pub(crate) struct Barriers {
    /// By shard, the last that it has sent, and the last that it has been told is passed.
    pub sent: Vec<u64>,
    passed: Vec<u64>,
    round: Option<Round>,
}

#[derive(Debug)]
struct Round {
    barriers: Vec<u64>,
    packs: BTreeSet<PackId>,
}

impl Barriers {
    pub fn new(shards: u16) -> Self {
        let [sent, passed] = [FIRST_ERASURE, FIRST_ERASURE - 1].map(|n| vec![n; shards.into()]);
        Self { sent, passed, round: None }
    }
}

impl ArchiveState {
    /// A shard, and a barrier of its that has been passed.
    pub fn poll_barrier(&mut self) -> Option<(u16, u64)> {
        if !self.is_loaded || self.owner.is_lost() {
            return None;
        }
        loop {
            let mut round = self.barriers.round.take().or_else(|| self.begin_round())?;
            while round.packs.first().is_some_and(|&pack| !self.is_unclean(pack)) {
                round.packs.pop_first();
            }
            let mut pairs = (0..).zip(round.barriers.iter().zip(&mut self.barriers.passed));
            let told = match pairs.find(|(_, (due, passed))| *due > *passed) {
                None => continue,
                Some((shard, (&due, passed))) => round.packs.is_empty().then(|| {
                    *passed = due;
                    (shard, due)
                }),
            };
            self.barriers.round = Some(round);
            return told;
        }
    }

    /// A pack that a shard waits for, and that has still to be written again.
    pub fn awaited_pack(&self) -> Option<PackId> {
        let mut packs = self.barriers.round.iter().flat_map(|round| &round.packs);
        packs.find(|pack| self.catalogue.soiled.contains(pack)).copied()
    }

    pub fn is_awaited(&self) -> bool {
        self.barriers.round.is_some()
    }

    fn begin_round(&self) -> Option<Round> {
        let Barriers { sent, passed, .. } = &self.barriers;
        (sent != passed).then(|| {
            let id = |object: &Object| {
                let tenant = self.config.tenants.iter().position(|name| *name == object.tenant);
                Some((object.stamp, tenant.filter(|_| object.kind != Kind::Tombstones)?))
            };
            let soiled = self.catalogue.soiled.iter().filter(|_| !fault_point!(SkipRepack));
            let packs = soiled.copied().chain(self.doomed.iter().filter_map(id)).collect();
            Round { barriers: sent.clone(), packs }
        })
    }

    fn is_unclean(&self, pack @ (stamp, tenant): PackId) -> bool {
        let object = |kind| Object::new(kind, stamp, &self.config.tenants[tenant]);
        self.catalogue.soiled.contains(&pack)
            || [Kind::Manifest, Kind::Pack].iter().any(|&kind| self.doomed.contains(&object(kind)))
    }
}
