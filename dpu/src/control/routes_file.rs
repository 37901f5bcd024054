//! A route table that the operator keeps in a file.

use std::num::NonZeroU32;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use kvdock_fleet::{FleetState, HANDOVER_MS, Member, Table};
use serde::Deserialize;
use tokio::time::sleep;

use super::peers::{self, Peers};
use super::plane::Plane;
use super::salts::OWN_SALT;
use crate::common::random;
use crate::config::{check_address, check_name, read_toml};
use crate::storage::data_dir::check_version;

const VERSION: u32 = 1;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Listing {
    version: Option<u32>,
    epoch: NonZeroU32,
    spans: Option<Spans>,
    #[serde(default)]
    node: Vec<Listed>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Spans {
    Long,
    Short,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Listed {
    name: Option<String>,
    address: String,
    weight: Option<NonZeroU32>,
    #[serde(default)]
    drained: bool,
    #[serde(default)]
    joined: u32,
}

pub(super) fn read(path: &Path) -> anyhow::Result<Table> {
    let member = |listed: Listed| {
        let address = check_address(&listed.address)?;
        anyhow::Ok(Member {
            name: check_name(listed.name.as_ref().unwrap_or(&address))?,
            address,
            weight: listed.weight.map_or(1, Into::into),
            is_drained: listed.drained,
            is_down: false,
            salt: u64::from(listed.joined) << u32::BITS,
        })
    };
    let read = || {
        let Listing { version, epoch, spans, node } = read_toml(path)?;
        check_version(version.unwrap_or(VERSION), VERSION)?;
        let table = Table {
            epoch: epoch.get().into(),
            members: node.into_iter().map(member).collect::<Result<_, _>>()?,
            has_short_spans: spans == Some(Spans::Short),
            ..Table::default()
        };
        table.validate()?;
        anyhow::Ok(table)
    };
    read().with_context(|| format!("routes file {path:?}"))
}

/// The table to follow `old` on the node `name`. A node that was left out of `old` gets a new salt,
/// and so rejoins empty. One that has inherited stores keeps their blocks until its peers say
/// otherwise.
pub(super) fn succeed(
    path: &Path,
    old: &Table,
    mut listed: Table,
    name: &str,
    is_heir: bool,
    look_back: Range<u64>,
) -> anyhow::Result<Table> {
    let is_founder = listed.epoch == 1 || listed.members.len() == 1;
    if let Some(own) = listed.members.iter_mut().find(|member| member.name == name) {
        own.salt |= OWN_SALT
            & match old.member(name) {
                Some(before) => before.salt,
                None if old.epoch == 0 && (is_founder || is_heir) => 0,
                None => random()? | 1,
            };
    }
    if listed.epoch > old.epoch {
        listed.follow(old, look_back);
    } else {
        (listed.term, listed.past) = (old.term, old.past.clone());
    }
    ensure!(
        listed.epoch > old.epoch || listed == *old,
        "routes file {path:?} has changed; raise its epoch above {}",
        old.epoch
    );
    Ok(listed)
}

/// Reads the file again and again, and moves to each new table. It returns only if the start fails.
pub(super) async fn follow(plane: &Plane, path: &Path) -> anyhow::Result<()> {
    let (mut last_read, mut complaint, mut peers) = (None, String::new(), Peers::default());
    let known = peers::known_table(plane).await;
    let learn = |state: &mut FleetState| {
        known.iter().for_each(|known| state.table.follow(known, plane.config.fleet.look_back()));
        Ok(())
    };
    plane.change_locally(learn).await?;
    peers.consult(plane, &plane.state().table).await?;
    plane.announce(Ok(()));
    loop {
        sleep(POLL_INTERVAL).await;
        let listed = read(path);
        // A file that is being written can read as a shorter table.
        let is_settled =
            std::mem::replace(&mut last_read, listed.as_ref().ok().cloned()) == last_read;
        if !is_settled {
            continue;
        }
        let failure = async {
            let listed = listed?;
            let name = plane.name_in(&listed);
            let look_back = plane.config.fleet.look_back();
            let table = succeed(path, &plane.state().table, listed, &name, false, look_back)?;
            plane.rename(name);
            move_to(plane, table, &mut peers).await?;
            peers.consult(plane, &plane.state().table).await
        }
        .await;
        let failure = failure.err().map(|error| format!("{error:#}")).unwrap_or_default();
        if std::mem::replace(&mut complaint, failure) != complaint && !complaint.is_empty() {
            tracing::warn!("keeping the route table that it has: {complaint}");
        }
    }
}

async fn move_to(plane: &Plane, table: Table, peers: &mut Peers) -> anyhow::Result<()> {
    if table.epoch == plane.state().table.epoch {
        return Ok(());
    }
    // A node that cannot record the table must not stop serving at each try.
    plane.change_locally(|_| Ok(())).await?;
    let (old, name) = (plane.state().table.clone(), plane.name());
    if old.member(&name).is_none() && table.member(&name).is_some() {
        plane
            .change_locally(|state| {
                peers::await_peers(state, &name);
                Ok(())
            })
            .await?;
        peers.consult(plane, &table).await?;
    }
    let since = Instant::now();
    plane.begin_handover().await;
    while !plane.has_finished_reads().await
        && since.elapsed() < Duration::from_millis(HANDOVER_MS / 2)
    {
        sleep(Duration::from_millis(2)).await;
    }
    plane.audit.borrow_mut().record("routes_file", None, serde_json::json!({"epoch": table.epoch}));
    plane
        .change_locally(|state| {
            peers::note_departures(state, &table, &name);
            state.table = table;
            Ok(())
        })
        .await
}
