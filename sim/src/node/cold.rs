//! The real archive, on a simulated bucket and with delays between it and the shards.

use std::collections::VecDeque;
use std::task::{self, Waker};

use kvdock_cold::{Archive, ColdConfig, Job, ShardEnd, ToArchive, ToShard};
use kvdock_core::Shard;

use crate::bucket::SimulatedBucket;
use crate::world::Context;

#[derive(Debug, Default)]
struct Channel {
    end: ShardEnd,
    up: VecDeque<ToArchive>,
    down: VecDeque<ToShard>,
}

#[derive(Default)]
pub(super) struct Cold {
    bucket: SimulatedBucket,
    journal: Option<Vec<u8>>,
    archive: Option<Archive<SimulatedBucket>>,
    jobs: Vec<Job>,
    channels: Vec<Channel>,
}

impl std::fmt::Debug for Cold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.archive.fmt(f)
    }
}

impl Cold {
    /// The bucket and the journal are all that is left.
    pub fn crash(&mut self) {
        (self.archive, self.jobs, self.channels) = (None, Vec::new(), Vec::new());
    }

    pub fn start(&mut self, config: ColdConfig) {
        self.channels.resize_with(config.shards.into(), Channel::default);
        let archive = Archive::new(config, self.bucket.clone(), self.journal.as_deref());
        self.archive = Some(archive.expect("the journal is as it was written"));
    }

    pub fn pump(&mut self, number: u16, shard: &mut Shard, memory: &mut Vec<u8>) {
        if let Some(Channel { end, up, down }) = self.channels.get_mut(usize::from(number)) {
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

    pub fn turn(&mut self, context: &mut Context) {
        self.bucket.turn(context);
        let Some(archive) = self.archive.as_mut().filter(|_| !context.one_in(3)) else { return };
        archive.set_time(context.now, context.now);
        for (number, channel) in (0..).zip(&mut self.channels) {
            channel.up.drain(..).for_each(|message| archive.handle(number, message));
        }
        archive.save_journal(|bytes| {
            let is_saved = !context.one_in(10);
            self.journal = if is_saved { Some(bytes.into()) } else { self.journal.take() };
            is_saved
        });
        self.jobs.extend(std::iter::from_fn(|| archive.poll_job()));
        let mut waking = task::Context::from_waker(Waker::noop());
        self.jobs.retain_mut(|job| job.as_mut().poll(&mut waking).is_pending());
        while let Some((number, message)) = archive.poll_message() {
            self.channels[usize::from(number)].down.push_back(message);
        }
    }
}
