//! Makes a change to the fleet's state that a request has asked for.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use kvdock_fleet::admin::{Changed, MAYBE_MADE};
use kvdock_fleet::{FleetState, MAX_MISSED_KEYS, Reports, Right};
use kvdock_proto::{Deferral, Message, Token};

use super::etcd::Etcd;
use super::plane::Plane;
use super::watch_cache::WatchCache;
use crate::common::events::Event;
use crate::common::{random, wall_time};

/// How long a change waits for every node to apply it.
const TIME_TO_SPREAD: Duration = Duration::from_secs(3);
const ATTEMPTS: usize = 16;

/// Has etcd keep an invalidation for a node that has missed it.
pub(super) async fn defer(plane: &Plane, token: &Token, deferral: &Deferral) -> Message<'static> {
    let (loser, has_stopped) = (RefCell::new(None), Cell::new(false));
    let change = |state: &mut FleetState, reports: &Reports| {
        let grant = &state.credential(token, wall_time()).context("the token was retired")?.grant;
        let is_allowed = deferral.identity.tenant == token.tenant()
            && grant.rights.contains(&Right::Invalidate)
            && grant.has_weights(&deferral.identity.weights);
        ensure!(is_allowed, "the token has no right to that");
        ensure!(state.can_keep_runs(reports), "a node runs an earlier release");
        has_stopped.set(state.runs.get(&deferral.node).is_some_and(|run| run.has_stopped));
        loser.replace(state.defer(deferral, random()?)?);
        Ok(())
    };
    let kept = match &plane.etcd {
        Some(etcd) => swap_state(plane, etcd, change).await,
        None => Err(anyhow!("the fleet has no etcd")),
    };
    match (&kept, loser.take()) {
        (Err(error), _) => tracing::debug!("an invalidation is not kept for a node: {error:#}"),
        (Ok(_), Some((node, tenant))) => {
            let what = format!("tenant {tenant} on node {node}");
            tracing::warn!(
                "the blocks of {what} are dropped, because over {MAX_MISSED_KEYS} invalidations \
                 wait for nodes that are away"
            );
            plane.take(Event::Emptied(what, kvdock_history::Doubt::TooFarBehind.name()));
        }
        (Ok(_), None) => {}
    }
    Message::Deferred { is_kept: kept.is_ok(), has_stopped: has_stopped.get() }
}

pub(super) async fn change_state(
    plane: &Plane,
    change: impl Fn(&mut FleetState, &Reports) -> anyhow::Result<()>,
) -> anyhow::Result<Changed> {
    let Some(etcd) = &plane.etcd else {
        plane.change_locally(|state| change(state, &Reports::new())).await?;
        return Ok(Changed { epoch: plane.state().table.epoch, behind: Vec::new() });
    };
    let (serial, epoch) = swap_state(plane, etcd, change).await?;
    Ok(spread(plane, serial, epoch).await)
}

/// Gives the serial of a state that has the change, and the epoch of its next table.
async fn swap_state(
    plane: &Plane,
    etcd: &Etcd,
    change: impl Fn(&mut FleetState, &Reports) -> anyhow::Result<()>,
) -> anyhow::Result<(u64, u64)> {
    let _turn = plane.etcd_turn.lock().await;
    let unreachable =
        || format!("etcd at {} failed, and {MAYBE_MADE}; it is safe to repeat", etcd.endpoint());
    for _ in 0..ATTEMPTS {
        let known = plane.state().serial;
        let (watch_cache, _) = WatchCache::read(etcd).await.with_context(|| {
            format!("nothing is changed, for lack of etcd at {}", etcd.endpoint())
        })?;
        let is_whole = |stored: &&std::rc::Rc<FleetState>| stored.fleet == plane.state().fleet;
        let old = watch_cache
            .state
            .as_ref()
            .filter(is_whole)
            .context("etcd does not have this fleet's state; see the node's log")?;
        ensure!(
            old.serial >= known,
            "etcd has an older state than this node, which is putting its own back; try again"
        );
        let mut next = FleetState::clone(old);
        change(&mut next, &watch_cache.reports)?;
        let epoch = next.next_table().epoch;
        let serial = if next == **old {
            Some(old.serial)
        } else {
            watch_cache.replace_state(etcd, next).await.with_context(unreachable)?
        };
        if let Some(serial) = serial {
            return Ok((serial, epoch));
        }
    }
    bail!("the fleet's state keeps changing; try again")
}

async fn spread(plane: &Plane, serial: u64, epoch: u64) -> Changed {
    let started = Instant::now();
    loop {
        let (state, reports) = (plane.state(), plane.reports.borrow().clone());
        let has_it = |name: &str| {
            reports.get(name).is_some_and(|report| report.serial >= serial && report.epoch >= epoch)
        };
        let is_spread = reports.keys().all(|name| has_it(name))
            && state.serial >= serial
            && state.table.epoch >= epoch;
        if is_spread || started.elapsed() >= TIME_TO_SPREAD {
            let behind = state
                .next_table()
                .members
                .iter()
                .map(|member| member.name.clone())
                .filter(|name| !has_it(name));
            return Changed { epoch, behind: behind.collect() };
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
