//! What happened to one tenant's items and links.

use kvdock_proto::{Item, Op, RefusalCode, Status};

/// `received` equals `replayed`, plus all of `outcomes`, plus the items still in a transfer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Counters {
    pub received: u64,
    pub replayed: u64,
    pub lapsed_holds: u64,
    pub throttled: u64,
    /// The lookups and gets among the `ok` ones that DRAM could not answer.
    pub flash_lookups: u64,
    pub flash_gets: u64,
    bytes_stored: u64,
    bytes_served: u64,
    outcomes: [[u64; Status::ALL.len()]; Op::ALL.len()],
    closed_links: [u64; RefusalCode::ALL.len()],
}

impl Counters {
    pub fn count_outcomes(&mut self, op: Op, items: &[Item]) {
        let mut bytes = 0;
        for item in items {
            self.outcomes[op as usize][item.status as usize] += 1;
            bytes += if item.status == Status::Ok { u64::from(item.length) } else { 0 };
        }
        match op {
            Op::Put => self.bytes_stored += bytes,
            Op::Get => self.bytes_served += bytes,
            _ => {}
        }
    }

    pub fn count_flash_hits(&mut self, op: Op, items: &[Item], on_flash: &[u16]) {
        let hits =
            on_flash.iter().filter(|&&at| items[usize::from(at)].status == Status::Ok).count()
                as u64;
        match op {
            Op::Lookup => self.flash_lookups += hits,
            Op::Get => self.flash_gets += hits,
            _ => {}
        }
    }

    pub fn count_closed_link(&mut self, cause: RefusalCode) {
        self.closed_links[cause as usize] += 1;
    }

    /// Every total by name, then the outcomes and causes that have occurred.
    pub fn list(&self) -> impl Iterator<Item = (String, u64)> {
        let totals = [
            ("items_received", self.received),
            ("items_replayed", self.replayed),
            ("lapsed_holds", self.lapsed_holds),
            ("throttled_requests", self.throttled),
            ("bytes_stored", self.bytes_stored),
            ("bytes_served", self.bytes_served),
        ];
        let outcomes = Op::ALL.iter().zip(&self.outcomes).flat_map(|(op, counts)| {
            Status::ALL.iter().zip(counts).map(|(status, &n)| (op.name(), status.name(), n))
        });
        let closed = RefusalCode::ALL.iter().zip(&self.closed_links);
        let causes = outcomes
            .chain(closed.map(|(cause, &n)| ("closed", cause.name(), n)))
            .filter(|&(.., n)| n > 0)
            .map(|(what, cause, n)| (format!("{what}.{cause}"), n));
        totals.into_iter().map(|(name, n)| (name.into(), n)).chain(causes)
    }
}
