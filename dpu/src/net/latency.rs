//! How long requests take, from when their frame is in until their reply is out.

use std::time::Instant;

use kvdock_core::TenantId;
use kvdock_core::stream::{Finished, StreamServer};
use kvdock_proto::Op;
use kvdock_proto::counters::Histogram;

#[derive(Debug)]
pub(crate) struct Latencies {
    /// Stamps are microseconds since then.
    origin: Instant,
    by_tenant: Vec<[Histogram; Histogram::OPS.len()]>,
    /// When the latest was answered.
    pub last_lookup: Option<Instant>,
}

impl Latencies {
    pub fn new() -> Self {
        Self { origin: Instant::now(), by_tenant: Vec::new(), last_lookup: None }
    }

    /// A request that is found now has waited since the thread woke, at least.
    pub fn handle_wake(&self, now: Instant, server: &mut StreamServer) {
        server.set_stamp(self.stamp(now));
    }

    /// Called after each step of a connection.
    pub fn observe(&mut self, server: &mut StreamServer) {
        while let Some(Finished { tenant, op, arrived }) = server.poll_finished() {
            let Some(kind) = Histogram::OPS.iter().position(|&timed| timed == op) else { continue };
            if self.by_tenant.len() <= tenant {
                self.by_tenant.resize(tenant + 1, Default::default());
            }
            let now = Instant::now();
            let micros = self.stamp(now) - arrived;
            self.by_tenant[tenant][kind].observe(micros);
            if op == Op::Lookup {
                self.last_lookup = Some(now);
            }
        }
    }

    /// The tenant's histograms, by name.
    pub fn counters(&self, tenant: TenantId) -> impl Iterator<Item = (String, u64)> {
        let histograms = self.by_tenant.get(tenant).into_iter().flatten().zip(Histogram::OPS);
        histograms.flat_map(|(histogram, op)| histogram.pairs(op))
    }

    fn stamp(&self, time: Instant) -> u64 {
        (time - self.origin).as_micros().try_into().unwrap_or(u64::MAX)
    }
}
