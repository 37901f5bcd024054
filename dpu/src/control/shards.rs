//! Has the shards' threads do things, and collects what they say.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::mpsc::TrySendError;
use std::time::Duration;

use kvdock_core::{Curve, ShardConfig};
use kvdock_fleet::admin::{CurvePoint, Usage};
use tokio::sync::mpsc;

use super::tenants::{Room, tenant_id};
use crate::shard::{Job, Jobs, Worker};

const WEIGHT_UNIT: u64 = 64 << 20;

#[derive(Debug)]
pub(crate) struct Shards {
    jobs: Vec<Jobs>,
    pub(super) room: Room,
    /// In proportion to the node's capacity.
    pub(super) weight: u32,
    curve: RefCell<Curve>,
}

impl Shards {
    /// Any shard's config will do.
    pub fn new(config: &ShardConfig) -> Self {
        let room = Room::of(config);
        let flash: u64 =
            config.flash.iter().flat_map(|flash| &flash.devices).map(|label| label.size).sum();
        let weight = (room.bytes + flash).div_ceil(WEIGHT_UNIT).try_into().unwrap_or(u32::MAX);
        let curve = Curve::new(config, config.sampler.clone().unwrap_or_default()).into();
        Self { jobs: Vec::new(), room, weight, curve }
    }

    pub(super) fn update_curve(&self) {
        self.curve.borrow_mut().update();
    }

    pub(super) fn curve(&self) -> Vec<CurvePoint> {
        self.update_curve();
        let point =
            |kvdock_core::CurvePoint { times, capacity, used, blocks, misses }| CurvePoint {
                times,
                capacity_bytes: capacity,
                used_bytes: used.min(capacity),
                blocks,
                misses,
            };
        self.curve.borrow().points().map(point).collect()
    }

    pub fn add(&mut self, jobs: Jobs) {
        self.jobs.push(jobs);
    }

    /// The answers are in no order, and lack those of shards that are stopping.
    pub(super) async fn ask<T: Send + 'static>(
        &self,
        job: impl Fn(&mut Worker) -> T + Send + Sync + 'static,
    ) -> Vec<T> {
        Self::ask_some(&self.jobs, job).await
    }

    /// `None` if it is stopping.
    pub(super) async fn ask_one<T: Send + 'static>(
        &self,
        shard: u16,
        job: impl Fn(&mut Worker) -> T + Send + Sync + 'static,
    ) -> Option<T> {
        Self::ask_some(self.jobs.get(shard.into()..=shard.into())?, job).await.pop()
    }

    async fn ask_some<T: Send + 'static>(
        shards: &[Jobs],
        job: impl Fn(&mut Worker) -> T + Send + Sync + 'static,
    ) -> Vec<T> {
        let (job, (sender, mut answers)) = (Arc::new(job), mpsc::unbounded_channel());
        for (jobs, doorbell) in shards {
            let (job, sender) = (job.clone(), sender.clone());
            let mut job: Job = Box::new(move |worker| drop(sender.send(job(worker))));
            while let Err(TrySendError::Full(unsent)) = jobs.try_send(job) {
                job = unsent;
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            doorbell.ring();
        }
        drop(sender);
        let mut all = Vec::new();
        while let Some(answer) = answers.recv().await {
            all.push(answer);
        }
        all
    }

    pub(super) async fn usage(&self, tenants: Vec<String>) -> Usage {
        let of_each = move |worker: &mut Worker| -> Vec<_> {
            let of = |name: &String| {
                Some((name.clone(), worker.usage(tenant_id(worker.server.shard(), name)?)))
            };
            tenants.iter().filter_map(of).collect()
        };
        let mut usage = Usage::new();
        for (tenant, counters) in self.ask(of_each).await.into_iter().flatten() {
            let sums = usage.entry(tenant).or_default();
            counters.into_iter().for_each(|(name, value)| *sums.entry(name).or_default() += value);
        }
        usage
    }
}
