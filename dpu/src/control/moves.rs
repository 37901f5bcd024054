//! Carries blocks between nodes, over control connections, after a change of table.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures_util::future::join_all;
use kvdock_core::{Departure, Shard, Ticket, Wiped};
use kvdock_fleet::admin::Handover;
use kvdock_proto::{Message, Move, Status};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use super::plane::Plane;
use super::{peer_link, peers};
use crate::common::wall_time;
use crate::shard::Worker;

/// After a round, the next blocks are being read from flash. The wait doubles while none comes.
const FIRST_INTERVAL: Duration = Duration::from_millis(1);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const IDLE_INTERVAL: Duration = Duration::from_millis(250);
/// After a round in which no block was taken.
const RETRY: Duration = Duration::from_secs(1);
/// For all that one round sends to one node.
const TIMEOUT: Duration = Duration::from_secs(10);
/// So many answers fit in any socket's buffer while this node is still writing.
const UNANSWERED: usize = 64;

/// Sends the shards' departures to their owners, for ever.
pub(super) async fn send(plane: &Plane) {
    let (mut has_complained, mut interval) = (false, POLL_INTERVAL);
    loop {
        let mut by_owner = BTreeMap::<String, Vec<Departure>>::new();
        for departure in departures(plane).await {
            by_owner.entry(departure.to.clone()).or_default().push(departure);
        }
        if by_owner.is_empty() {
            sleep(if has_past(plane) { interval } else { IDLE_INTERVAL }).await;
            interval = POLL_INTERVAL.min(2 * interval);
            continue;
        }
        interval = FIRST_INTERVAL;
        let rounds = join_all(by_owner.into_iter().map(|(to, all)| send_to(plane, to, all))).await;
        let (answers, failures): (Vec<_>, Vec<_>) = rounds.into_iter().unzip();
        let (answers, failure) = (answers.concat(), failures.into_iter().find_map(Result::err));
        if let Some(error) = failure.as_ref().filter(|_| !has_complained) {
            tracing::warn!("blocks stay here for now, and hosts still find them: {error:#}");
        }
        has_complained = failure.is_some();
        let has_moved =
            answers.iter().any(|(_, status)| matches!(status, Status::Ok | Status::Exists));
        let report = move |shard: &mut Shard| {
            answers.iter().for_each(|&(ticket, status)| shard.handle_moved(ticket, status));
        };
        plane.shards.ask(move |worker| worker.server.with_shard(&report)).await;
        if !has_moved {
            sleep(RETRY).await;
        }
    }
}

/// Gives a block that another node has sent to its shard.
pub(super) async fn receive(plane: &Plane, head: Move, bytes: Wiped) -> Status {
    let (shard, block) = (head.key.shard(plane.shards.room.shards), Arc::new((head, bytes)));
    let taken = plane.shards.ask_one(shard, move |worker| {
        worker.with_memory(|shard, memory| shard.handle_move(&block.0, &block.1, memory))
    });
    taken.await.unwrap_or(Status::Busy)
}

/// `None` unless the node is drained.
pub(super) async fn handover(plane: &Plane) -> Option<Handover> {
    let (state, name) = (plane.state(), plane.name());
    state.table.member(&name).filter(|own| own.is_drained)?;
    let held = plane.shards.ask(|worker| worker.server.shard().blocks_held()).await;
    let look_back_s = state.table.looks_back_to(&name, wall_time());
    Some(Handover { blocks_left: held.into_iter().sum(), look_back_s })
}

fn has_past(plane: &Plane) -> bool {
    plane.state().table.looks_back(wall_time())
}

async fn departures(plane: &Plane) -> Vec<Departure> {
    if !plane.is_ready() || !has_past(plane) {
        return Vec::new();
    }
    let _turn = plane.follow_turn.lock().await;
    let poll =
        |worker: &mut Worker| worker.with_memory(|shard, memory| shard.poll_departures(memory));
    plane.shards.ask(poll).await.into_iter().flatten().collect()
}

/// Gives the answers that came, and why the rest did not.
async fn send_to(
    plane: &Plane,
    address: String,
    departures: Vec<Departure>,
) -> (Vec<(Ticket, Status)>, anyhow::Result<()>) {
    let mut answers = Vec::new();
    let converse = async {
        let token = peers::own_token(&plane.state()).context("this node has no token")?;
        let mut link = peer_link::open(&plane.config.security, token, &address).await?;
        for window in departures.chunks(UNANSWERED) {
            for Departure { head, bytes, .. } in window {
                let mut frames = Wiped::default();
                Message::Move(head.clone().into()).encode(&mut frames);
                Message::encode_text(bytes, &mut frames);
                link.write_all(&frames).await?;
            }
            for departure in window {
                match Message::decode(&peer_link::receive(&mut link).await?, &mut Vec::new())? {
                    Message::Moved(status) => answers.push((departure.ticket, status)),
                    _ => bail!("it is not an answer"),
                }
            }
        }
        Ok(())
    };
    let ended = timeout(TIMEOUT, converse).await;
    let ended = ended.unwrap_or_else(|_| Err(anyhow!("it did not answer in time")));
    (answers, ended.with_context(|| format!("cannot move them to {address:?}")))
}
