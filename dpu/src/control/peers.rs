//! With a routes file there is no etcd to remember for a node, so its peers do: which credentials
//! were retired, and who last served under its name.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures_util::future::join_all;
use kvdock_fleet::admin::{Peer, Request, Status};
use kvdock_fleet::{FleetState, Member, Run, Table};
use kvdock_proto::Token;

use super::peer_link::{self, Failure};
use super::peer_status::{Obstacle, PeerStatus};
use super::plane::Plane;
use crate::common::random;
use crate::config::{DEFAULT_TENANT, Fleet};

const RETRY: Duration = Duration::from_secs(1);

/// Marks the node as unconfirmed until it hears from a peer. A run whose id is zero stands for
/// that.
pub(super) fn await_peers(state: &mut FleetState, name: &str) {
    state.record_run(name, Run::default());
}

/// Records a made-up run under the name of each node that `next` leaves out. If such a node
/// returns, it finds that it was not the last under its name, and drops its blocks.
pub(super) fn note_departures(state: &mut FleetState, next: &Table, own: &str) {
    let members = state.table.members.iter().map(|member| member.name.clone());
    let gone: Vec<_> = members.filter(|name| name != own && next.member(name).is_none()).collect();
    gone.iter()
        .for_each(|name| _ = state.record_run(name, Run { id: next.epoch, ..Run::default() }));
}

/// For a node that has seen no earlier table: the latest that a peer has, up to its own. Without it,
/// the hosts that ask this node would not look back.
pub(super) async fn known_table(plane: &Plane) -> Option<Table> {
    let (state, name) = (plane.state(), plane.name());
    let token =
        own_token(&state).filter(|_| state.table.epoch > 1 && state.table.past.is_empty())?;
    let ask = |peer: &Member| {
        let (token, address) = (token.clone(), peer.address.clone());
        async move {
            peer_link::ask::<Status>(&plane.config.security, token, &address, &Request::Status)
                .await
        }
    };
    let answers =
        join_all(state.table.members.iter().filter(|peer| peer.name != name).map(ask)).await;
    let tables = answers.into_iter().flatten().map(|status| status.table);
    let tables = tables.filter(|table| table.epoch <= state.table.epoch);
    tables.max_by_key(|table| {
        (table.epoch < state.table.epoch || !table.past.is_empty(), table.epoch)
    })
}

fn is_confirmed(state: &FleetState, name: &str) -> bool {
    state.runs.get(name).is_none_or(|run| run.id != 0)
}

pub(super) async fn answer(
    plane: &Plane,
    node: &str,
    told: Option<&(Run, Peer)>,
) -> anyhow::Result<Peer> {
    ensure!(matches!(plane.config.fleet.fleet, Fleet::RoutesFile(_)), "it has no routes file");
    ensure!(node != plane.name(), "it has that name itself");
    let view = view_of(plane, node);
    if let Some((run, theirs)) = told {
        crate::config::check_name(node)?;
        plane.change_locally(|state| Ok(_ = state.record_run(node, run.clone()))).await?;
        // So that two nodes that start in turn both serve once the second is ready.
        if plane.obstacle.get() == Some(Obstacle::Unvouched) && theirs.is_confirmed {
            take(plane, std::iter::once(theirs)).await?;
            set_obstacle(plane, None).await?;
        }
    }
    Ok(view)
}

fn view_of(plane: &Plane, node: &str) -> Peer {
    let state = plane.state();
    let (run, retired) = (state.runs.get(node).cloned(), state.retired.clone());
    let own = plane.obstacle.get().is_none().then(|| (plane.name(), plane.run.record()));
    Peer { run, own, is_confirmed: is_confirmed(&state, &plane.name()), retired }
}

/// Whether the node must wait for a peer before it serves. Another node may have served under its
/// name and replaced blocks that its stores hold, and only a peer that records runs could know.
fn needs_vouching(plane: &Plane, table: &Table) -> bool {
    let (state, name) = (plane.state(), plane.name());
    let keeps_runs = |peer: &Member| peer.name != name && state.runs.contains_key(&peer.name);
    let has_stores = plane.run.new_salts.is_some();
    has_stores && !plane.peer_status.is_vouched.get() && table.members.iter().any(keeps_runs)
}

/// Sets why the node must not serve, and gives true if that is a change. With no obstacle, the node
/// also records that this run has its name.
async fn set_obstacle(plane: &Plane, obstacle: Option<Obstacle>) -> anyhow::Result<bool> {
    let (name, run) = (plane.name(), Run { position: 0, ..plane.run.record() });
    let is_change = plane.obstacle.replace(obstacle) != obstacle;
    let is_recorded = plane.state().runs.get(&name).is_some_and(|last| last.id == run.id);
    if is_change || (obstacle.is_none() && !is_recorded) {
        let record = |state: &mut FleetState| {
            if obstacle.is_none() {
                state.record_run(&name, run);
            }
            Ok(())
        };
        plane.change_locally(record).await?;
    }
    Ok(is_change)
}

async fn take(plane: &Plane, answers: impl Iterator<Item = &Peer> + Clone) -> anyhow::Result<()> {
    let (name, old, PeerStatus { is_vouched, displaced }) =
        (plane.name(), plane.state(), &plane.peer_status);
    let is_news = |run: &&Run| !plane.run.follows(run) && !displaced.borrow().contains(&run.id);
    let others: Vec<_> = answers.clone().flat_map(|peer| &peer.run).filter(is_news).collect();
    let (mut next, salt) = (FleetState::clone(&old), random()?);
    let change = |state: &mut FleetState| {
        answers.clone().for_each(|peer| state.merge_retired(&peer.retired));
        for (peer, run) in answers.clone().flat_map(|peer| peer.own.clone()) {
            state.runs.entry(peer).or_insert(run);
        }
        if !others.is_empty() {
            state.runs.entry(name.clone()).or_insert_with(|| plane.run.record()).salt = salt;
        }
        anyhow::Ok(())
    };
    change(&mut next)?;
    if next != *old {
        plane.change_locally(change).await?;
    }
    if !others.is_empty() {
        plane.note_succession();
        displaced.borrow_mut().extend(others.iter().map(|run| run.id));
    }
    is_vouched.set(is_vouched.get() || answers.clone().any(|peer| peer.is_confirmed));
    Ok(())
}

#[derive(Debug, Default)]
pub(super) struct Peers {
    epoch: u64,
    /// The peers that have been told of this run, in that epoch.
    told: BTreeSet<String>,
    not_before: Option<Instant>,
}

impl Peers {
    /// Asks each peer that it has not told yet, acts on the answers, and then tells it.
    pub async fn consult(&mut self, plane: &Plane, table: &Table) -> anyhow::Result<()> {
        let name = plane.name();
        if std::mem::replace(&mut self.epoch, table.epoch) != table.epoch {
            (self.told, self.not_before) = Default::default();
        }
        let is_untold = |peer: &&Member| peer.name != name && !self.told.contains(&peer.name);
        let untold: Vec<_> = table.members.iter().filter(is_untold).collect();
        let is_due = self.not_before.is_none_or(|at| Instant::now() >= at);
        let is_clear = is_confirmed(&plane.state(), &name) && plane.obstacle.get().is_none();
        let is_done = untold.is_empty() && is_clear;
        if !is_due || is_done || table.member(&name).is_none() {
            return Ok(());
        }
        let token = own_token(&plane.state());
        let ask = async |peer: &Member, run: Option<(Run, Peer)>| {
            let request = Request::Peer { node: name.clone(), run };
            let token = token.clone().ok_or(Failure::Refused)?;
            peer_link::ask::<Peer>(&plane.config.security, token, &peer.address, &request).await
        };
        let answers = join_all(untold.iter().map(|peer| ask(peer, None))).await;
        take(plane, answers.iter().flatten()).await?;
        let obstacle = match is_confirmed(&plane.state(), &name) {
            true => needs_vouching(plane, table).then_some(Obstacle::Unvouched),
            false => obstacle(&answers, table),
        };
        if set_obstacle(plane, obstacle).await?
            && let Some(obstacle) = obstacle
        {
            let cause = answers.iter().find_map(|answer| answer.as_ref().err());
            let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
            tracing::error!("this node serves nothing, because {obstacle}{cause}");
        }
        self.not_before = Some(Instant::now() + RETRY);
        if obstacle.is_none() {
            let heard = untold.into_iter().zip(&answers).filter(|(_, answer)| answer.is_ok());
            let tell = async |(peer, _): (&Member, _)| {
                let own = (plane.run.record(), view_of(plane, &peer.name));
                ask(peer, Some(own)).await.map(|_| peer.name.clone())
            };
            let told: Vec<_> = join_all(heard.map(tell)).await.into_iter().flatten().collect();
            self.told.extend(told);
        }
        Ok(())
    }
}

/// Why an unconfirmed node must not serve, given its peers' answers. It may if all are as new as it
/// is, or in the first epoch, since then nobody could know of a retired credential.
fn obstacle(answers: &[Result<Peer, Failure>], table: &Table) -> Option<Obstacle> {
    if answers.iter().flatten().any(|peer| peer.is_confirmed) {
        None
    } else if answers.iter().any(|answer| matches!(answer, Err(Failure::Refused))) {
        Some(Obstacle::Refused)
    } else {
        (table.epoch > 1 && answers.iter().any(Result::is_err)).then_some(Obstacle::Unconfirmed)
    }
}

pub(super) fn own_token(state: &FleetState) -> Option<Token> {
    let mut credentials = state.tenants.get(DEFAULT_TENANT)?.credentials.iter();
    credentials.find(|credential| credential.is_filed).map(|credential| credential.token.clone())
}
