//! The real archive and history, on a simulated bucket, as `kvdockd`'s recorder runs them.

use std::collections::VecDeque;
use std::task::{self, Waker};

use kvdock_cold::{Archive, ColdConfig, Job, Past, Report, ShardEnd, ToArchive, ToShard};
use kvdock_core::{Invalidation, Shard};
use kvdock_history::History;

use crate::bucket::SimulatedBucket;

/// What a data directory holds of a history.
#[derive(Clone, Debug)]
pub struct DeviceHistory {
    pub history: History,
    pub journal: Vec<Invalidation>,
}

impl DeviceHistory {
    pub fn new(id: u64) -> Self {
        Self { history: History::new(id), journal: Vec::new() }
    }

    pub fn append(&mut self, entries: impl IntoIterator<Item = Invalidation>) {
        self.journal.extend(entries);
        self.history.journal.end = self.journal.len() as u64;
    }
}

#[derive(Debug, Default)]
struct Channel {
    end: ShardEnd,
    up: VecDeque<ToArchive>,
    down: VecDeque<ToShard>,
    /// Invalidations: how many have come, and how many it knows are durable.
    counts: (u64, u64),
}

/// A crash loses all of it.
#[derive(Default)]
pub struct Recorder {
    archive: Option<(String, Archive<SimulatedBucket>)>,
    jobs: Vec<Job>,
    channels: Vec<Channel>,
    unwritten: Vec<Invalidation>,
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.archive.fmt(f)
    }
}

impl Recorder {
    /// The device history has begun its run. A bucket comes with its name.
    pub fn new(
        shards: u16,
        device_history: &DeviceHistory,
        cold: Option<(ColdConfig, &str, SimulatedBucket)>,
    ) -> Self {
        let archive = cold.map(|(config, name, bucket)| {
            let DeviceHistory { history, journal } = device_history.clone();
            (
                name.into(),
                Archive::new(
                    config,
                    bucket,
                    Past { history, start: 0, name: name.into(), journal },
                ),
            )
        });
        let channels = (0..shards).map(|_| Channel::default()).collect();
        Self { archive, channels, ..Self::default() }
    }

    pub fn pump(&mut self, number: u16, shard: &mut Shard, memory: &mut Vec<u8>) {
        if let Some(Channel { end, up, down, .. }) = self.channels.get_mut(usize::from(number)) {
            let send = |message| {
                if up.len() >= 32 {
                    return Some(message);
                }
                up.push_back(message);
                None
            };
            end.pump(shard, memory, || down.pop_front(), send);
        }
    }

    /// Gives what the archive has reported. With no device history, the journal cannot be written just now.
    pub fn turn(&mut self, now: u64, device_history: Option<&mut DeviceHistory>) -> Vec<Report> {
        self.archive.iter().for_each(|(_, archive)| archive.set_time(now, now));
        for (number, channel) in (0..).zip(&mut self.channels) {
            for message in channel.up.drain(..) {
                if let ToArchive::Invalidated(entry) = &message {
                    channel.counts.0 += 1;
                    self.unwritten.push(entry.clone());
                }
                if let Some((_, archive)) = &mut self.archive {
                    archive.handle(number, message);
                }
            }
        }
        let mut reports = Vec::new();
        if let Some(device_history) = device_history {
            device_history.append(self.unwritten.drain(..));
            if let Some((name, archive)) = &self.archive {
                archive.set_position(device_history.history.journal.end);
                reports.extend(std::iter::from_fn(|| archive.poll_report()));
                if reports.contains(&Report::Lost) {
                    device_history.history.renounce(name);
                } else if let Some(stamp) = archive.stamp() {
                    device_history.history.note(name, stamp.position);
                    device_history.history.bequest = None;
                }
            }
        }
        let mut may_acknowledge = self.unwritten.is_empty();
        if let Some((_, archive)) = &mut self.archive {
            self.jobs.extend(std::iter::from_fn(|| archive.poll_job()));
            let mut waking = task::Context::from_waker(Waker::noop());
            self.jobs.retain_mut(|job| job.as_mut().poll(&mut waking).is_pending());
            while let Some((number, message)) = archive.poll_message() {
                self.channels[usize::from(number)].down.push_back(message);
            }
            may_acknowledge &= archive.may_acknowledge();
        }
        for Channel { down, counts: (count, durable), .. } in &mut self.channels {
            if may_acknowledge && std::mem::replace(durable, *count) < *count {
                down.push_back(ToShard::Invalidated(*count));
            }
        }
        reports
    }
}
