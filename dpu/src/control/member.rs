//! A node's part in a fleet on etcd: it holds a lease, follows the state, and helps to keep it.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use kvdock_fleet::{FleetState, Missed, Reconciler, Report, Run, TableChange};
use kvdock_proto::BlockKey;
use tokio::time::sleep;

use super::etcd::Etcd;
use super::plane::Plane;
use super::tenants::tenant_id;
use super::watch_cache::WatchCache;
use crate::common::{milliseconds, random};

const LEASE_SECONDS: u64 = 5;
const RENEWAL: Duration = Duration::from_secs(1);
/// A node cannot know what was purged while it was away, so it does not serve without etcd.
const TIME_TO_START: Duration = Duration::from_secs(15);
const ATTEMPTS_TO_STOP: usize = 8;
const RETRY: Duration = Duration::from_millis(250);

/// Reads the fleet's state from etcd, or founds the fleet with `first` if there is none. The flag
/// is true if this node founded it. `own` is the node's name and its report's id.
pub(super) async fn first_state(
    etcd: &Etcd,
    own: (&str, u64),
    saved: &FleetState,
    first: impl Fn() -> anyhow::Result<FleetState>,
) -> anyhow::Result<(FleetState, bool)> {
    let (started, fleet) = (Instant::now(), random()? | 1);
    let attempt = async || {
        etcd.connect().await?;
        loop {
            let (watch_cache, _) = WatchCache::read(etcd).await?;
            check_name(&watch_cache, own)?;
            match &watch_cache.state {
                Some(state) if !is_behind(state, saved) => {
                    return anyhow::Ok(FleetState::clone(state));
                }
                _ if saved.fleet != 0 => restore(etcd, &watch_cache, saved).await?,
                _ => drop(watch_cache.replace_state(etcd, FleetState { fleet, ..first()? }).await?),
            }
        }
    };
    // Each member may have a fault of its own, and the start's error names only the last.
    let mut told = BTreeSet::new();
    loop {
        match attempt().await {
            Ok(state) => {
                let has_founded = state.fleet == fleet;
                return Ok((state, has_founded));
            }
            Err(error) if started.elapsed() > TIME_TO_START => {
                return Err(cannot_start(etcd, &error));
            }
            Err(error) => {
                if told.insert(etcd.endpoint().clone()) {
                    tracing::warn!("waiting for etcd at {}: {error:#}", etcd.endpoint());
                }
                etcd.try_the_next_endpoint();
            }
        }
        sleep(RETRY).await;
    }
}

/// Follows the fleet, and connects again after each failure. It returns only if the start fails.
pub(super) async fn attend(plane: &Plane, etcd: &Etcd) -> anyhow::Result<()> {
    let wants_to_join = etcd.settings.joins || plane.state().table.epoch == 0;
    let mut member = Member {
        plane,
        etcd,
        started: Instant::now(),
        wants_to_join,
        stopping_for: 0,
        stopped_for: 0,
        installed: None,
        applied: Applied::default(),
    };
    loop {
        let Err(error) = member.keep_in_touch().await;
        if !plane.has_started() && member.started.elapsed() > TIME_TO_START {
            return Err(cannot_start(etcd, &error));
        }
        if plane.is_current.replace(false) && plane.has_started() {
            tracing::warn!(
                "serving the last route table, without etcd at {}: {error:#}",
                etcd.endpoint()
            );
        }
        etcd.try_the_next_endpoint();
        sleep(RETRY).await;
    }
}

/// Gives up the node's lease at a stop, so that the others need not wait for it to lapse.
pub(super) async fn leave(plane: &Plane) {
    if let Some((etcd, lease)) =
        plane.etcd.as_ref().and_then(|etcd| Some((etcd, etcd.lease.get()?)))
    {
        if plane.is_current.get() {
            let _ = say_stopped(plane, etcd).await;
        }
        let _ = etcd.revoke(lease).await;
    }
}

/// Records that this run has stopped. From then on an invalidation need not reach this node, which
/// applies it before it serves again.
async fn say_stopped(plane: &Plane, etcd: &Etcd) -> anyhow::Result<()> {
    let (name, run) = (plane.name(), Run { has_stopped: true, ..plane.run.record() });
    for _ in 0..ATTEMPTS_TO_STOP {
        let (watch_cache, _) = WatchCache::read(etcd).await?;
        let is_own =
            |state: &&Rc<FleetState>| state.runs.get(&name).is_some_and(|last| last.id == run.id);
        let Some(mut next) =
            watch_cache.state.as_ref().filter(is_own).map(|own| FleetState::clone(own))
        else {
            break;
        };
        next.record_run(&name, run.clone());
        if watch_cache.replace_state(etcd, next).await?.is_some() {
            break;
        }
    }
    Ok(())
}

fn check_name(watch_cache: &WatchCache, (name, id): (&str, u64)) -> anyhow::Result<()> {
    let rival = watch_cache.reports.get(name).filter(|other| other.id != id);
    rival.map_or(Ok(()), |Report { address, .. }| {
        Err(anyhow!("the running node at {address:?} is named {name} too; pass another --name"))
    })
}

/// What the shards have been given of the invalidations that the fleet kept for this node.
#[derive(Default)]
struct Applied {
    /// The shards have all the invalidations of the state with this serial.
    serial: u64,
    /// By shard, the number of its last invalidation. Empty once the fleet has dropped them.
    numbers: BTreeMap<u16, u64>,
}

struct Member<'a> {
    plane: &'a Plane,
    etcd: &'a Etcd,
    started: Instant,
    /// Only at the start, so that a node that is removed stays out.
    wants_to_join: bool,
    stopping_for: u64,
    stopped_for: u64,
    installed: Option<Rc<FleetState>>,
    applied: Applied,
}

impl Member<'_> {
    async fn keep_in_touch(&mut self) -> anyhow::Result<Infallible> {
        let etcd = self.etcd;
        etcd.connect().await?;
        let (mut watch_cache, revision) = WatchCache::read(etcd).await?;
        let mut watch = etcd.watch(revision).await?;
        let (lease, mut renewed) = (etcd.grant(LEASE_SECONDS).await?, Instant::now());
        let mut reconciler =
            Reconciler::new(milliseconds(self.started.elapsed()), LEASE_SECONDS * 1000);
        // An earlier report went with the earlier lease, so the node must report again.
        let mut reported = None;
        loop {
            self.step(&watch_cache, &mut reconciler, &mut reported).await?;
            let nap = match () {
                () if self.stopped_for < self.stopping_for => Duration::from_millis(2),
                () if reconciler.is_waiting() || !self.applied.numbers.is_empty() => {
                    Duration::from_millis(50)
                }
                () => RENEWAL.saturating_sub(renewed.elapsed()),
            };
            if let Ok(changes) = tokio::time::timeout(nap, etcd.changes(&mut watch)).await {
                watch_cache.update(changes?)?;
            }
            // What has come already is taken in at once, so that no step acts on old news.
            while let Ok(changes) =
                tokio::time::timeout(Duration::ZERO, etcd.changes(&mut watch)).await
            {
                watch_cache.update(changes?)?;
            }
            if renewed.elapsed() >= RENEWAL {
                renewed = Instant::now();
                etcd.renew(lease).await?;
            }
        }
    }

    async fn step(
        &mut self,
        watch_cache: &WatchCache,
        reconciler: &mut Reconciler,
        reported: &mut Option<Report>,
    ) -> anyhow::Result<()> {
        let (plane, etcd, own) = (self.plane, self.etcd, self.plane.state());
        let Some(state) = watch_cache.state.as_ref().filter(|state| !is_behind(state, &own)) else {
            return restore(etcd, watch_cache, &own).await;
        };
        ensure!(
            state.fleet == own.fleet,
            "it now has another fleet's state; restart this node to join that"
        );
        plane.reports.replace(watch_cache.reports.clone());
        self.follow(state).await;

        let (report, name) =
            (Report { stopped_for: self.stopped_for, ..plane.report() }, &plane.name());
        let listed = watch_cache.reports.get(name);
        check_name(watch_cache, (name, report.id))?;
        if self.record_run(watch_cache, state).await? {
            return Ok(());
        }
        if (reported.as_ref() != Some(&report) || listed.is_none())
            && watch_cache.replace_report(etcd, name, &report).await?
        {
            *reported = Some(report);
        }
        if !plane.is_current.replace(true) && plane.has_started() {
            tracing::info!("in touch with etcd again");
        }
        self.wants_to_join &= state.next_table().member(name).is_none()
            && (etcd.settings.joins || state.table.epoch == 0);
        if self.wants_to_join && listed.is_some() {
            let mut next = FleetState::clone(state);
            // The first member keeps the blocks that it had alone.
            let salt = if state.table.epoch == 0 { 0 } else { random()? };
            next.change_table(&TableChange::Add(vec![name.clone()]), &watch_cache.reports, salt)
                .context("cannot join; if this node had another name, first `kvdock cluster remove` that")?;
            if watch_cache.replace_state(etcd, next).await?.is_some() {
                plane.audit.borrow_mut().record("join", None, serde_json::json!({"node": name}));
            }
        } else if let Some(next) = reconciler.review(
            state,
            &watch_cache.reports,
            milliseconds(self.started.elapsed()),
            plane.config.fleet.look_back(),
        ) {
            watch_cache.replace_state(etcd, next).await?;
        } else if listed.is_some() && state.pending.is_none() {
            plane.announce(Ok(()));
            self.settle_missed(watch_cache, state).await?;
        }
        Ok(())
    }

    /// Records this run under the node's name, unless it is there. True if the state is about to
    /// change, by this node's doing or another's.
    async fn record_run(
        &self,
        watch_cache: &WatchCache,
        state: &FleetState,
    ) -> anyhow::Result<bool> {
        let (name, run) = (self.plane.name(), self.plane.run.record());
        let last = state.runs.get(&name);
        if last.is_some_and(|last| last.id == run.id)
            || state.next_table().member(&name).is_none()
            || !state.can_keep_runs(&watch_cache.reports)
        {
            return Ok(false);
        }
        let (mut next, is_stale) =
            (state.clone(), last.is_some_and(|last| !self.plane.run.follows(last)));
        let own = next.record_run(&name, run);
        if is_stale {
            own.salt = random()?;
        }
        if watch_cache.replace_state(self.etcd, next).await?.is_some() && is_stale {
            self.plane.note_succession();
        }
        Ok(true)
    }

    async fn apply_missed(&mut self, state: &FleetState) {
        let (name, since) =
            (self.plane.name(), std::mem::replace(&mut self.applied.serial, state.serial));
        let own = state.missed.iter().filter(|missed| missed.node == name && missed.serial > since);
        let own: Vec<Missed> = own.cloned().collect();
        if own.is_empty() {
            return;
        }
        let numbers = self.plane.shards.ask(move |worker| {
            worker.server.with_shard(|shard| {
                let (number, mut last) = (shard.number(), 0);
                for Missed { tenant, weights, identity, keys, .. } in &own {
                    let Some(tenant) = tenant_id(shard, tenant) else { continue };
                    for key in keys {
                        last = shard.invalidate(tenant, (weights, identity.0), BlockKey(key.0));
                    }
                }
                (number, last)
            })
        });
        for (shard, last) in numbers.await {
            let known = self.applied.numbers.entry(shard).or_default();
            *known = last.max(*known);
        }
    }

    /// Removes this node's missed invalidations from the fleet's state, once its journal has them.
    async fn settle_missed(
        &mut self,
        watch_cache: &WatchCache,
        state: &FleetState,
    ) -> anyhow::Result<()> {
        let numbers = self.applied.numbers.clone();
        if numbers.is_empty() {
            return Ok(());
        }
        let has_all = move |shard: &kvdock_core::Shard| {
            numbers.get(&shard.number()).is_none_or(|&last| shard.has_recorded(last))
        };
        let answers = self.plane.shards.ask(move |worker| has_all(worker.server.shard())).await;
        if answers.into_iter().filter(|&has| has).count()
            == usize::from(self.plane.shards.room.shards)
        {
            let mut next = state.clone();
            next.settle_missed(&self.plane.name(), self.applied.serial);
            if watch_cache.replace_state(self.etcd, next).await?.is_some() {
                self.applied.numbers.clear();
            }
        }
        Ok(())
    }

    async fn follow(&mut self, state: &Rc<FleetState>) {
        if self
            .installed
            .as_ref()
            .is_none_or(|installed| !Rc::ptr_eq(installed, state) && installed != state)
        {
            let plane = self.plane;
            let _turn = plane.follow_turn.lock().await;
            if let Err(error) = plane.adopt(state.clone()).await {
                tracing::warn!("{error:#}");
            }
            self.apply_missed(state).await;
            self.installed = Some(state.clone());
        }
        let Some(pending) = &state.pending else {
            self.stopping_for = self.stopped_for;
            return;
        };
        if self.stopping_for < pending.epoch {
            self.stopping_for = pending.epoch;
            self.plane.begin_handover().await;
        }
        if self.stopped_for < pending.epoch && self.plane.has_finished_reads().await {
            self.stopped_for = pending.epoch;
        }
    }
}

/// Whether etcd has an older state than the node, as after etcd was restored from a backup.
fn is_behind(stored: &FleetState, own: &FleetState) -> bool {
    stored.fleet == own.fleet && stored.serial < own.serial
}

/// Puts this node's copy of the state into etcd. Epochs and purges must never go back, so the
/// newest copy that any node has is the state.
async fn restore(etcd: &Etcd, watch_cache: &WatchCache, own: &FleetState) -> anyhow::Result<()> {
    // The write adds one, so the serial stays the same, and a node with a newer copy can still
    // tell.
    if watch_cache
        .replace_state(etcd, FleetState { serial: own.serial.saturating_sub(1), ..own.clone() })
        .await?
        .is_some()
    {
        tracing::warn!(
            "etcd had lost the fleet's state, or had an old one; it has this node's copy now"
        );
    }
    Ok(())
}

fn cannot_start(etcd: &Etcd, cause: &anyhow::Error) -> anyhow::Error {
    anyhow!("cannot start with etcd at {}: {cause:#}", etcd.endpoint())
}
