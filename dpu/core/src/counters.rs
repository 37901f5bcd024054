//! What happened to one tenant's items and links.

use std::ops::{Index, IndexMut};

use kvdock_proto::counters::{Counter, Totals, closed_name, outcome_name};
use kvdock_proto::{Item, Op, RefusalCode, Status};

use crate::server::models::ModelCounters;

// The tables are indexed by code, and a code that is retired leaves a gap.
const OPS: usize = Op::ALL[Op::ALL.len() - 1] as usize + 1;
const STATUSES: usize = Status::ALL[Status::ALL.len() - 1] as usize + 1;
const CAUSES: usize = RefusalCode::ALL[RefusalCode::ALL.len() - 1] as usize + 1;

/// The items received are those repeated, plus all of `outcomes`, plus those still in a transfer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Counters {
    pub totals: Totals,
    pub models: ModelCounters,
    outcomes: [[u64; STATUSES]; OPS],
    closed_links: [u64; CAUSES],
}

impl Counters {
    pub fn count_outcomes(&mut self, op: Op, items: &[Item]) {
        let mut bytes = 0;
        for item in items {
            self.outcomes[op as usize][item.status as usize] += 1;
            bytes += if item.status == Status::Ok { u64::from(item.length) } else { 0 };
        }
        match op {
            Op::Put => self[Counter::BytesStored] += bytes,
            Op::Get => self[Counter::BytesServed] += bytes,
            _ => {}
        }
    }

    pub fn count_flash_hits(&mut self, op: Op, items: &[Item], on_flash: &[u16]) {
        let hits =
            on_flash.iter().filter(|&&at| items[usize::from(at)].status == Status::Ok).count()
                as u64;
        match op {
            Op::Lookup => self[Counter::FlashLookupHits] += hits,
            Op::Get => self[Counter::FlashGetHits] += hits,
            _ => {}
        }
    }

    pub fn count_closed_link(&mut self, cause: RefusalCode) {
        self.closed_links[cause as usize] += 1;
    }

    /// By name, the outcomes and the causes of closed links that have occurred.
    pub fn occurrences(&self) -> impl Iterator<Item = (String, u64)> {
        let outcomes = Op::ALL.iter().flat_map(move |&op| {
            Status::ALL.iter().filter_map(move |&status| {
                let count = self.outcomes[op as usize][status as usize];
                (count > 0).then(|| (outcome_name(op, status), count))
            })
        });
        let closed = RefusalCode::ALL.iter().filter_map(|&cause| {
            let count = self.closed_links[cause as usize];
            (count > 0).then(|| (closed_name(cause), count))
        });
        outcomes.chain(closed)
    }
}

impl Index<Counter> for Counters {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.totals[counter]
    }
}

impl IndexMut<Counter> for Counters {
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.totals[counter]
    }
}
