//! Tells how far the shards have come with their erasures.

use anyhow::ensure;
use kvdock_core::Shard;
use kvdock_fleet::admin::{Erasing, ErasureMark};
use kvdock_proto::counters::Tier;

use super::plane::Plane;

pub(super) const TIERS: [Tier; 3] = [Tier::Dram, Tier::Flash, Tier::Cold];

/// So that a wait also covers the blocks that have expired since the last sweep.
pub(super) async fn sweep_expired(plane: &Plane) {
    plane.shards.ask(|worker| worker.server.with_shard(Shard::sweep_expired)).await;
}

/// Of the erasures up to `mark`, or else of all so far.
pub(super) async fn progress(plane: &Plane, mark: Option<ErasureMark>) -> anyhow::Result<Erasing> {
    let (start, shards) = (plane.run.start, usize::from(plane.shards.room.shards));
    ensure!(
        mark.as_ref().is_none_or(|mark| (mark.start, mark.begun.len()) == (start, shards)),
        "the node has restarted meanwhile; repeat the command"
    );
    let mut answers = plane
        .shards
        .ask(move |worker| {
            let shard = worker.server.shard();
            let marked = mark.as_ref().map(|mark| mark.begun[usize::from(shard.number())]);
            let begun = marked.unwrap_or(shard.erasures_begun());
            (
                shard.number(),
                begun,
                TIERS.map(|tier| (!shard.has_scrubbed(tier, begun)).then_some(tier)),
            )
        })
        .await;
    ensure!(answers.len() == shards, "the node is stopping; repeat the command once it is back");
    answers.sort_by_key(|&(shard, ..)| shard);
    let tiers = answers.iter().flat_map(|(.., tiers)| tiers).flatten();
    Ok(Erasing {
        mark: ErasureMark { start, begun: answers.iter().map(|&(_, begun, _)| begun).collect() },
        tiers: tiers.map(|tier| tier.name().into()).collect(),
    })
}
