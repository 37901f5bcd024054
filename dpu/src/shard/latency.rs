//! How long requests take, from when their frame is in until their reply is out.

use std::time::Instant;

use kvdock_core::TenantId;
use kvdock_core::stream::{Finished, StreamServer};
use kvdock_proto::Op;

pub(crate) const TIMED: [Op; 3] = [Op::Lookup, Op::Get, Op::Put];
pub(crate) const BOUNDS_US: [u64; 14] =
    [25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 1_000_000];

#[derive(Clone, Copy, Debug, Default)]
struct Histogram {
    counts: [u64; BOUNDS_US.len() + 1],
    sum_us: u64,
}

#[derive(Debug)]
pub(crate) struct Latencies {
    /// Stamps are microseconds since then.
    origin: Instant,
    by_tenant: Vec<[Histogram; TIMED.len()]>,
}

impl Latencies {
    pub fn new() -> Self {
        Self { origin: Instant::now(), by_tenant: Vec::new() }
    }

    /// A request that is found now has waited since the thread woke, at least.
    pub fn handle_wake(&self, now: Instant, server: &mut StreamServer) {
        server.set_stamp(self.stamp(now));
    }

    /// Called after each step of a connection.
    pub fn observe(&mut self, server: &mut StreamServer) {
        while let Some(Finished { tenant, op, arrived }) = server.poll_finished() {
            let Some(kind) = TIMED.iter().position(|&timed| timed == op) else { continue };
            if self.by_tenant.len() <= tenant {
                self.by_tenant.resize(tenant + 1, Default::default());
            }
            let micros = self.stamp(Instant::now()) - arrived;
            let histogram = &mut self.by_tenant[tenant][kind];
            histogram.counts[BOUNDS_US.partition_point(|&bound| bound < micros)] += 1;
            histogram.sum_us += micros;
        }
    }

    /// Named as in [`kvdock_fleet::admin::Usage`].
    pub fn counters(&self, tenant: TenantId) -> impl Iterator<Item = (String, u64)> {
        let histograms = self.by_tenant.get(tenant).into_iter().flatten().zip(TIMED);
        histograms.flat_map(|(histogram, op)| {
            let names = BOUNDS_US.iter().map(u64::to_string).chain(["inf".into(), "sum".into()]);
            let values = histogram.counts.into_iter().chain([histogram.sum_us]);
            names.map(move |name| format!("latency.{}.{name}", op.name())).zip(values)
        })
    }

    fn stamp(&self, time: Instant) -> u64 {
        (time - self.origin).as_micros().try_into().unwrap_or(u64::MAX)
    }
}
