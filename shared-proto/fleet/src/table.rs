//! The route table, and an operator's changes to it.

use kvdock_proto::{Route, Routes, Spans};
use serde::{Deserialize, Serialize};

use crate::{FleetState, PastTable, Refused, Reports, require};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Member {
    pub name: String,
    pub address: String,
    pub weight: u32,
    pub is_drained: bool,
    pub is_down: bool,
    /// The member gets a new salt each time that it joins, which puts the blocks that it held
    /// before out of reach.
    #[serde(rename = "mark")]
    pub salt: u64,
}

impl Member {
    pub fn is_serving(&self) -> bool {
        !self.is_drained && !self.is_down
    }

    /// A stable name, for metrics and JSON.
    pub fn phase(&self) -> &'static str {
        match self {
            Self { is_drained: true, .. } => "drained",
            Self { is_down: true, .. } => "down",
            _ => "serving",
        }
    }
}

/// Epoch 0 has no members.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Table {
    pub epoch: u64,
    pub members: Vec<Member>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_short_spans: bool,
    /// The last epoch that did more than mark nodes down, or zero if that is not known. A node
    /// remembers the removals of a term, so that no moved block undoes one.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub term: u64,
    /// The oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub past: Vec<PastTable>,
}

impl Table {
    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == name)
    }

    /// Where blocks belong now.
    pub fn routes(&self) -> Routes {
        let route = |member: &Member| Route {
            name: member.name.clone(),
            address: member.address.clone(),
            weight: if member.is_serving() { member.weight } else { 0 },
            is_down: member.is_down,
        };
        let nodes = self.members.iter().map(route).collect();
        Routes { epoch: self.epoch, nodes, spans: spans(self.has_short_spans), past: Vec::new() }
    }

    pub fn validate(&self) -> Result<(), Refused> {
        self.routes().validate().map_err(|error| {
            let cause = error.to_string();
            Refused(cause.split_once(": ").map_or(&*cause, |(_, cause)| cause).into())
        })
    }
}

/// Each names its nodes, and changes nothing if it has been made already.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TableChange {
    /// It also puts a drained node back to work.
    Add(Vec<String>),
    Drain(Vec<String>),
    Remove(Vec<String>),
    /// Undoes the operator's last change, if this is still the epoch.
    Rollback(u64),
    /// Cuts chains into short spans, or else into long ones.
    ShortSpans(bool),
}

impl FleetState {
    /// Applies an operator's change. `salt` must be random; the members that join get theirs from
    /// it.
    pub fn change_table(
        &mut self,
        change: &TableChange,
        reports: &Reports,
        salt: u64,
    ) -> Result<(), Refused> {
        let old = self.next_table();
        let mut members = old.members.clone();
        match change {
            TableChange::Add(names) => {
                for name in names {
                    if let Some(member) = members.iter_mut().find(|member| member.name == *name) {
                        member.is_drained = false;
                    } else {
                        let Some(report) = reports.get(name) else { return Err(unknown(name)) };
                        let (name, address, weight) =
                            (name.clone(), report.address.clone(), report.weight);
                        // Each has its own, in case that two later trade names. Zero stays zero.
                        let salt = salt.wrapping_mul(2 * members.len() as u64 + 1);
                        members.push(Member {
                            name,
                            address,
                            weight,
                            is_drained: false,
                            is_down: false,
                            salt,
                        });
                    }
                }
            }
            TableChange::Drain(names) | TableChange::Remove(names) => {
                let is_drain = matches!(change, TableChange::Drain(_));
                let is_unknown = |name: &&String| {
                    let was_removed = reports.contains_key(*name)
                        || self.previous.iter().flatten().any(|m| m.name == **name);
                    old.member(name).is_none() && (is_drain || !was_removed)
                };
                if let Some(name) = names.iter().find(is_unknown) {
                    return Err(unknown(name));
                }
                members.retain_mut(|member| {
                    member.is_drained |= names.contains(&member.name);
                    is_drain || !names.contains(&member.name)
                });
            }
            TableChange::Rollback(epoch) => {
                require!(
                    *epoch == old.epoch,
                    "the table has just changed; look at it, and try again"
                );
                let Some(previous) = &self.previous else {
                    return Err(Refused("there is no change to roll back".into()));
                };
                let restore = |before: &Member| match old.member(&before.name) {
                    Some(now) => Member { is_drained: before.is_drained, ..now.clone() },
                    None => Member {
                        is_down: !reports.contains_key(&before.name),
                        salt,
                        ..before.clone()
                    },
                };
                members = previous.iter().map(restore).collect();
            }
            &TableChange::ShortSpans(are_short) if are_short != old.has_short_spans => {
                self.propose(members)?.has_short_spans = are_short;
                self.previous = None;
                return Ok(());
            }
            TableChange::ShortSpans(_) => {}
        }
        if members != old.members {
            let previous = Some(old.members.clone()).filter(|members| !members.is_empty());
            self.propose(members)?;
            self.previous = previous;
        }
        Ok(())
    }

    /// The first table needs no handover. One that replaces a pending table has an epoch of its own,
    /// so that an epoch names one table.
    pub(crate) fn propose(&mut self, members: Vec<Member>) -> Result<&mut Table, Refused> {
        let epoch = self
            .next_table()
            .epoch
            .checked_add(1)
            .ok_or(Refused("the epochs are used up".into()))?;
        let has_short_spans = epoch == 1 || self.next_table().has_short_spans;
        let table = Table { epoch, members, has_short_spans, ..Table::default() };
        table.validate()?;
        if epoch > 1 {
            return Ok(self.pending.insert(table));
        }
        self.table = table;
        Ok(&mut self.table)
    }
}

fn unknown(name: &str) -> Refused {
    Refused(format!("there is no such node as {name:?} to change; see `kvdock cluster status`"))
}

pub(crate) fn spans(are_short: bool) -> Spans {
    if are_short { Spans::Short } else { Spans::Long }
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}
