//! With a routes file there is no etcd to remember for a node, so its peers do: which credentials
//! were retired, and who last served under its name.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures_util::future::join_all;
use kvdock_fleet::admin::{Peer, Request};
use kvdock_fleet::{Member, Run, State, Table};
use kvdock_proto::Token;

use super::peer_link::{self, Failure};
use super::plane::Plane;
use crate::config::{DEFAULT_TENANT, Fleet};
use crate::random;

const RETRY: Duration = Duration::from_secs(1);

/// Why a node that is newly listed serves nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    Unconfirmed,
    Refused,
}

impl std::fmt::Display for Obstacle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Unconfirmed => {
                "it is newly listed, and no other node has told it yet which credentials are retired"
            }
            Self::Refused => {
                "the other nodes refuse its token; stop it, and give it a copy of a listed node's \
                 `token` and `fleet` files"
            }
        })
    }
}

/// A run with no id stands for one that has yet to hear from a peer.
pub(super) fn await_peers(state: &mut State, name: &str) {
    state.record_run(name, Run::default());
}

/// A node that leaves the table is succeeded by a run that never was, so it finds out if it returns.
pub(super) fn note_departures(state: &mut State, next: &Table, own: &str) {
    let members = state.table.members.iter().map(|member| member.name.clone());
    let gone: Vec<_> = members.filter(|name| name != own && next.member(name).is_none()).collect();
    gone.iter()
        .for_each(|name| _ = state.record_run(name, Run { id: next.epoch, ..Run::default() }));
}

fn is_confirmed(state: &State, name: &str) -> bool {
    state.runs.get(name).is_none_or(|run| run.id != 0)
}

pub(super) async fn answer(plane: &Plane, node: &str, run: Option<&Run>) -> anyhow::Result<Peer> {
    ensure!(matches!(plane.config.fleet.fleet, Fleet::RoutesFile(_)), "it has no routes file");
    ensure!(node != plane.name(), "it has that name itself");
    let state = plane.state();
    if let Some(run) = run {
        crate::config::check_name(node)?;
        plane.change_locally(|state| Ok(_ = state.record_run(node, run.clone()))).await?;
    }
    let (run, retired) = (state.runs.get(node).cloned(), state.retired.clone());
    Ok(Peer { run, is_confirmed: is_confirmed(&state, &plane.name()), retired })
}

#[derive(Debug, Default)]
pub(super) struct Peers {
    epoch: u64,
    /// Those that know of this run, in that epoch.
    told: BTreeSet<String>,
    /// Others' runs under this name, for which the node has dropped its blocks already.
    displaced: BTreeSet<u64>,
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
        let is_done = untold.is_empty() && is_confirmed(&plane.state(), &name);
        if !is_due || is_done || table.member(&name).is_none() {
            return Ok(());
        }
        let token = own_token(&plane.state());
        let ask = async |peer: &Member, run: Option<Run>| {
            let request = Request::Peer { node: name.clone(), run };
            let token = token.clone().ok_or(Failure::Refused)?;
            peer_link::ask::<Peer>(&plane.config.security, token, &peer.address, &request).await
        };
        let answers = join_all(untold.iter().map(|peer| ask(peer, None))).await;
        let obstacle = obstacle(&answers, table).filter(|_| !is_confirmed(&plane.state(), &name));
        if plane.obstacle.replace(obstacle) != obstacle
            && let Some(obstacle) = obstacle
        {
            let cause = answers.iter().find_map(|answer| answer.as_ref().err());
            let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
            tracing::error!("this node serves nothing, because {obstacle}{cause}");
        }
        self.take(plane, answers.iter().flatten(), obstacle.is_none()).await?;
        self.not_before = Some(Instant::now() + RETRY);
        if obstacle.is_none() {
            let heard = untold.into_iter().zip(&answers).filter(|(_, answer)| answer.is_ok());
            let tell = async |(peer, _): (&Member, _)| {
                ask(peer, Some(plane.run.record())).await.map(|_| peer.name.clone())
            };
            let told: Vec<_> = join_all(heard.map(tell)).await.into_iter().flatten().collect();
            self.told.extend(told);
        }
        Ok(())
    }

    async fn take(
        &mut self,
        plane: &Plane,
        answers: impl Iterator<Item = &Peer> + Clone,
        is_confirmed: bool,
    ) -> anyhow::Result<()> {
        let (name, old) = (plane.name(), plane.state());
        let is_news = |run: &&Run| !plane.run.follows(run) && !self.displaced.contains(&run.id);
        let others: Vec<_> = answers.clone().flat_map(|peer| &peer.run).filter(is_news).collect();
        let mut next = State::clone(&old);
        let mark = random()?;
        let change = |state: &mut State| {
            answers.clone().for_each(|peer| state.merge_retired(&peer.retired));
            if is_confirmed {
                state.record_run(&name, Run { position: 0, ..plane.run.record() });
            }
            if !others.is_empty() {
                state.runs.entry(name.clone()).or_default().mark = mark;
            }
        };
        change(&mut next);
        if next != *old || !is_confirmed {
            plane
                .change_locally(|state| {
                    change(state);
                    Ok(())
                })
                .await?;
        }
        if !others.is_empty() {
            plane.note_succession();
            self.displaced.extend(others.iter().map(|run| run.id));
        }
        Ok(())
    }
}

/// Nodes that start together have nobody to ask but each other, and a fleet's first has nobody.
fn obstacle(answers: &[Result<Peer, Failure>], table: &Table) -> Option<Obstacle> {
    if answers.iter().flatten().any(|peer| peer.is_confirmed) {
        None
    } else if answers.iter().any(|answer| matches!(answer, Err(Failure::Refused))) {
        Some(Obstacle::Refused)
    } else {
        (table.epoch > 1 && answers.iter().any(Result::is_err)).then_some(Obstacle::Unconfirmed)
    }
}

fn own_token(state: &State) -> Option<Token> {
    let mut credentials = state.tenants.get(DEFAULT_TENANT)?.credentials.iter();
    credentials.find(|credential| credential.is_filed).map(|credential| credential.token.clone())
}
