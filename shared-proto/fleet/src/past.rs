//! Where a fleet's earlier tables put the blocks, so that hosts can look there too.

use std::collections::BTreeMap;
use std::ops::Range;

use kvdock_proto::{Layout, MAX_LAYOUTS, Routes, fault_point};
use serde::{Deserialize, Serialize};

use crate::table::spans;
use crate::{Member, Table};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct PastTable {
    has_short_spans: bool,
    /// Of the nodes that served, by name.
    weights: BTreeMap<String, u32>,
    /// When hosts stop looking there, in seconds since 1970.
    until: u64,
}

impl PastTable {
    fn of(table: &Table, until: u64) -> Self {
        let serving = table.members.iter().filter(|member| member.is_serving());
        let weights = serving.map(|member| (member.name.clone(), member.weight)).collect();
        Self { has_short_spans: table.has_short_spans, weights, until }
    }

    fn places_like(&self, other: &Self) -> bool {
        (self.has_short_spans, &self.weights) == (other.has_short_spans, &other.weights)
    }
}

impl Table {
    /// Makes this the table that takes the place of `old`. `look_back` is from now until hosts stop
    /// looking where `old` put the blocks, in seconds since 1970.
    pub fn follow(&mut self, old: &Table, look_back: Range<u64>) {
        let continues_term = old.term > 0 && self.only_marks_down(old);
        self.term = if continues_term { old.term } else { self.epoch };
        let (present, mut past) = (PastTable::of(self, 0), Vec::<PastTable>::new());
        for mut table in old.past.iter().cloned().chain([PastTable::of(old, look_back.end)]) {
            // A node that was removed has no blocks to find.
            table.weights.retain(|name, _| self.member(name).is_some());
            let is_of_use = !table.weights.is_empty() && !table.places_like(&present);
            if is_of_use && table.until > look_back.start {
                past.retain(|earlier| !earlier.places_like(&table));
                past.push(table);
            }
        }
        // The table that was in force for the shortest time has placed the fewest blocks.
        let life = |&at: &usize| past[at].until.saturating_sub(past[at - 1].until);
        if let Some(at) = (1..past.len()).min_by_key(life).filter(|_| past.len() > MAX_LAYOUTS) {
            past.remove(at);
        }
        self.past = past;
    }

    /// What hosts are told at `now`, in seconds since 1970.
    pub fn routes_at(&self, now: u64) -> Routes {
        let layout = |table: &PastTable| {
            let weight = |member: &Member| table.weights.get(&member.name).copied().unwrap_or(0);
            let lasts_s = table.until.checked_sub(now).filter(|&left| left > 0)?;
            Some(Layout {
                spans: spans(table.has_short_spans),
                lasts_s: lasts_s.try_into().unwrap_or(u32::MAX),
                weights: self.members.iter().map(weight).collect(),
            })
        };
        let past = self.past.iter().rev().filter(|_| !fault_point!(ForgetPastTables));
        self.routes().with_past(past.filter_map(layout))
    }

    /// Whether hosts still look back at `now`.
    pub fn looks_back(&self, now: u64) -> bool {
        self.past.iter().any(|table| table.until > now)
    }

    /// For how many seconds from `now` hosts will still look for blocks that this node once held.
    pub fn looks_back_to(&self, name: &str, now: u64) -> u64 {
        let own = self.past.iter().filter(|table| table.weights.contains_key(name));
        own.map(|table| table.until.saturating_sub(now)).max().unwrap_or(0)
    }

    fn only_marks_down(&self, old: &Table) -> bool {
        let is_same_or_down = |(new, old): (&Member, &Member)| {
            *new == Member { is_down: old.is_down || new.is_down, ..old.clone() }
        };
        (self.members != old.members && self.members.len() == old.members.len())
            && self.members.iter().zip(&old.members).all(is_same_or_down)
    }
}
