//! A compare-and-swap store with leases and watches, as etcd is to a fleet.

use std::collections::BTreeMap;
use std::rc::Rc;

use kvdock_fleet::{FleetState, Report, Reports};

use super::context::Context;

pub const RESERVE_MS: u64 = 5000;

/// What a watch brings.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub revision: u64,
    pub state: Rc<FleetState>,
    pub reports: Rc<Reports>,
}

#[derive(Debug, Default)]
pub struct Store {
    pub view: View,
    pub out_until: u64,
    lease_ends: BTreeMap<String, u64>,
}

impl Store {
    /// Replaces the state, unless that has changed since `next` was made from it.
    pub fn swap(&mut self, mut next: FleetState, context: &mut Context) -> bool {
        let wins = next.serial == self.view.state.serial;
        if wins {
            next.serial += 1;
            let stored = FleetState::decode(&next.encode());
            let stored = stored.expect("a state can be stored");
            context.oracle.store_takes(&stored, &mut context.tally);
            (self.view.state, self.view.revision) = (stored.into(), self.view.revision + 1);
        }
        wins
    }

    /// Also renews the node's lease.
    pub fn report(&mut self, name: &str, report: &Report, now: u64) {
        self.lease_ends.insert(name.into(), now + RESERVE_MS);
        if self.view.reports.get(name) != Some(report) {
            Rc::make_mut(&mut self.view.reports).insert(name.into(), report.clone());
            self.view.revision += 1;
        }
    }

    pub fn end_leases(&mut self, now: u64) {
        self.lease_ends.retain(|name, &mut end| {
            if end <= now {
                Rc::make_mut(&mut self.view.reports).remove(name);
                self.view.revision += 1;
            }
            end > now
        });
    }
}
