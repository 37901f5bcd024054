//! The recorder's thread. It journals the shards' invalidations, stamps each store with how much of
//! the journal that store has applied, and runs the cold tier.
//!
//! It writes the journal, the history, the devices' labels and the bucket. It reaches a shard only
//! through that shard's [`ShardPort`].

mod port;
mod stamps;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use kvdock_cold::{Archive, Bytes, ColdConfig, Past, Report, ToArchive, ToShard};
use kvdock_core::Invalidation;
use kvdock_history::{Doubt, Stamp};
use tokio::sync::{mpsc as bounded, oneshot};

use self::port::Incoming;
pub(crate) use self::port::ShardPort;
pub(crate) use self::stamps::{Stamps, note};
use crate::common::doorbell::Doorbell;
use crate::common::events::{BucketHealth, Event, Reporter};
use crate::common::{milliseconds, runtime};
use crate::storage::device_history::{DeviceHistory, flash_name};
use crate::storage::s3::S3;

const CHANNEL_LEN: usize = 16_384;
const TICK: Duration = Duration::from_millis(100);
const HEALTH_INTERVAL: Duration = Duration::from_secs(1);
/// The labels lag behind the journal by at most about so long, or so many entries.
const LABEL_LAG: (Duration, u64) = (Duration::from_secs(5), 16_384);

/// Says that the node's purge salts have changed: the encoded salts, the serial of the state that
/// has them, and whom to tell once the stores have them.
pub(crate) type NewSalts = (Bytes, u64, oneshot::Sender<()>);

/// All that the thread starts from.
#[derive(Debug)]
pub(crate) struct Recorder {
    device_history: Arc<DeviceHistory>,
    stamps: Option<Stamps>,
    cold: Option<(ColdConfig, S3, Past)>,
    /// The purge salts to store beside the blocks. `None` if etcd keeps them.
    salts: Option<Bytes>,
    incoming: bounded::Receiver<Incoming>,
    new_salts: bounded::UnboundedReceiver<NewSalts>,
    shards: Vec<Option<(mpsc::Sender<ToShard>, Doorbell)>>,
}

impl Recorder {
    pub fn new(
        device_history: Arc<DeviceHistory>,
        (stamps, cold): (Option<Stamps>, Option<(ColdConfig, S3, Past)>),
        salts: Option<Bytes>,
        doorbells: &[Doorbell],
    ) -> (Self, Vec<ShardPort>, bounded::UnboundedSender<NewSalts>) {
        let ((up, incoming), (sender, new_salts)) =
            (bounded::channel(CHANNEL_LEN), bounded::unbounded_channel());
        let channel = |(shard, doorbell): (u16, &Doorbell)| {
            let (port, down) = ShardPort::new(shard, up.clone());
            (Some((down, doorbell.clone())), port)
        };
        let (shards, ports) = (0..).zip(doorbells).map(channel).unzip();
        (Self { device_history, stamps, cold, salts, incoming, new_salts, shards }, ports, sender)
    }

    /// Stamps the devices. Call it once the shards have caught them up, and before any host is let
    /// in.
    pub fn begin(&mut self, is_flash_empty: bool) -> anyhow::Result<()> {
        self.cold.iter_mut().filter(|_| !is_flash_empty).for_each(|cold| cold.0.warm_bytes = 0);
        let stamp = self.device_history.history().stamp();
        self.stamps.iter().try_for_each(|stamps| stamps.write(stamp, self.salts.as_deref()))
    }

    /// Returns once every shard has gone, and the bucket has all or `drain_timeout` has passed.
    pub fn run(mut self, reporter: Reporter, drain_timeout: Duration) {
        let runtime = match runtime() {
            Ok(runtime) => runtime,
            Err(error) => return tracing::error!("no invalidation can be recorded: {error}"),
        };
        let bucket = self.cold.as_ref().map(|(.., past)| past.name.clone()).unwrap_or_default();
        let archive = self.cold.take().map(|(config, s3, past)| Archive::new(config, s3, past));
        archive.iter().for_each(|archive| archive.set_salts(self.salts.clone()));
        let stamp = self.device_history.history().stamp();
        let mut running = Running {
            counts: vec![(0, 0); self.shards.len()],
            own: self,
            archive,
            bucket,
            reporter,
            stamp,
            unwritten: Vec::new(),
            waiting: Vec::new(),
            labelled: (stamp.position, Instant::now()),
            bucket_position: None,
            bucket_errors: 0,
            health_told: Instant::now(),
        };
        runtime.block_on(running.serve(drain_timeout));
        runtime.shutdown_background();
    }
}

struct Running {
    own: Recorder,
    archive: Option<Archive<S3>>,
    /// The history's name for the bucket.
    bucket: String,
    reporter: Reporter,
    /// The durable end of the history.
    stamp: Stamp,
    unwritten: Vec<Invalidation>,
    /// Each shard's invalidations: how many have come, and how many it knows are durable.
    counts: Vec<(u64, u64)>,
    /// For new salts: the position that the labels must reach, and who waits.
    waiting: Vec<(u64, oneshot::Sender<()>)>,
    /// The position that the labels have, and since when.
    labelled: (u64, Instant),
    bucket_position: Option<u64>,
    bucket_errors: u64,
    health_told: Instant,
}

impl Running {
    async fn serve(&mut self, drain: Duration) {
        let (started, mut stopped) = (Instant::now(), None::<Instant>);
        let (mut jobs, mut labelling) = (FuturesUnordered::new(), FuturesUnordered::new());
        let mut messages = Vec::new();
        loop {
            let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            if let Some(archive) = &self.archive {
                archive.set_time(milliseconds(started.elapsed()), milliseconds(wall));
            }
            let leaving = self.take_in(messages.drain(..));
            if let Err(error) = self.record() {
                self.reporter.warnings.warn(format_args!("{error:#}"));
            }
            jobs.extend(self.archive.iter().flat_map(|own| std::iter::from_fn(|| own.poll_job())));
            self.acknowledge();
            self.tell_health();
            self.send_messages(&leaving);
            if labelling.is_empty() && self.are_labels_due(stopped.is_some()) {
                let (stamps, stamp, salts) =
                    (self.own.stamps.clone(), self.stamp, self.own.salts.clone());
                labelling.push(tokio::task::spawn_blocking(move || {
                    (stamp, stamps.iter().try_for_each(|own| own.write(stamp, salts.as_deref())))
                }));
            }
            if let Some(stopped) = stopped.filter(|_| labelling.is_empty()) {
                if self.archive.as_ref().is_none_or(Archive::is_flushed) {
                    return;
                } else if stopped.elapsed() > drain {
                    return tracing::warn!(
                        "the bucket lacks some blocks; invalidations reach it at the next start"
                    );
                }
            }
            tokio::select! {
                count = self.own.incoming.recv_many(&mut messages, CHANNEL_LEN), if stopped.is_none() => {
                    if count == 0 {
                        self.archive.iter().for_each(Archive::flush);
                        stopped = Some(Instant::now());
                    }
                }
                Some(salts) = self.own.new_salts.recv() => self.take_salts(salts),
                Some(Ok((stamp, written))) = labelling.next() => {
                    self.labelled = (stamp.position, Instant::now());
                    written.unwrap_or_else(|error| self.reporter.warnings.warn(format_args!("{error:#}")));
                }
                Some(()) = jobs.next() => {}
                () = tokio::time::sleep(TICK) => {}
            }
        }
    }

    /// Gives the shards that are leaving.
    fn take_in(&mut self, messages: impl Iterator<Item = Incoming>) -> Vec<u16> {
        let mut leaving = Vec::new();
        for (shard, message) in messages {
            if let Some(ToArchive::Invalidated(entry)) = &message {
                self.counts[usize::from(shard)].0 += 1;
                self.unwritten.push(entry.clone());
            }
            match (message, &mut self.archive) {
                (None, _) => leaving.push(shard),
                (Some(message), Some(archive)) => archive.handle(shard, message),
                (Some(_), None) => {}
            }
        }
        leaving
    }

    /// Journals an entry that invalidates nothing. It moves the position on, so that a store's
    /// stamp shows whether it has the new salts or the old.
    fn take_salts(&mut self, (salts, serial, reply): NewSalts) {
        self.unwritten.push(Invalidation { tenant: String::new(), block: None, before: 0 });
        self.waiting.push((self.stamp.position + self.unwritten.len() as u64, reply));
        self.own.salts = Some(salts);
        self.archive.iter().for_each(|archive| archive.set_salts(self.own.salts.clone()));
        if let Err(error) = self.own.device_history.update(|saved| saved.serial = serial) {
            self.reporter.warnings.warn(format_args!("{error:#}"));
        }
    }

    fn record(&mut self) -> anyhow::Result<()> {
        while let Some(report) = self.archive.as_ref().and_then(Archive::poll_report) {
            self.tell(report)?;
        }
        let (device_history, bucket) = (&self.own.device_history, &self.bucket);
        if !self.unwritten.is_empty() {
            self.stamp.position = device_history.append(&self.unwritten)?;
            self.unwritten.clear();
            self.archive.iter().for_each(|archive| archive.set_position(self.stamp.position));
            let in_use = self.own.stamps.iter().flat_map(|stamps| &stamps.in_use);
            let is_away = |name: &&String| {
                *name != bucket && in_use.clone().all(|used| flash_name(&used.label) != **name)
            };
            for name in device_history.trim()?.iter().filter(is_away) {
                self.reporter.emptied(&format!("{name}, which is away,"), Doubt::TooFarBehind);
            }
        }
        if let Some(Stamp { position, .. }) = self.archive.as_ref().and_then(Archive::stamp)
            && self.bucket_position != Some(position)
        {
            device_history.update(|saved| {
                saved.history.stores.remove(bucket);
                saved.history.note(bucket, position);
                saved.history.bequest = None;
            })?;
            self.bucket_position = Some(position);
        }
        Ok(())
    }

    fn tell(&mut self, report: Report) -> anyhow::Result<()> {
        let bucket = &self.bucket;
        match report {
            Report::Loaded { packs, blocks } => tracing::info!(packs, blocks, "cold tier ready"),
            Report::Trouble(why) => {
                self.bucket_errors += 1;
                self.reporter.warnings.warn(format_args!("cold tier: {why}"));
            }
            Report::Waiting(ms) => tracing::info!(
                "{bucket} was last used by another node, which has {} s to show that it still runs",
                ms / 1000
            ),
            Report::Emptied(None, doubt) => self.reporter.emptied(bucket, doubt),
            Report::Emptied(Some(tenant), doubt) => {
                self.reporter.emptied(&format!("tenant {tenant} in {bucket}"), doubt);
            }
            Report::Lost => {
                tracing::error!(
                    "the cold tier is off, because {bucket} is another node's; give this node a \
                     prefix of its own in cold.url, or delete those objects, and restart it"
                );
                self.reporter.tell(Event::BucketLost);
                self.own.device_history.update(|saved| saved.history.renounce(bucket))?;
            }
        }
        Ok(())
    }

    fn tell_health(&mut self) {
        if let Some(archive) = &self.archive
            && self.health_told.elapsed() >= HEALTH_INTERVAL
        {
            let health = BucketHealth { is_up: archive.is_up(), errors: self.bucket_errors };
            self.reporter.tell(Event::Bucket(health));
            self.health_told = Instant::now();
        }
    }

    fn acknowledge(&mut self) {
        if !self.unwritten.is_empty() || !self.archive.as_ref().is_none_or(Archive::may_acknowledge)
        {
            return;
        }
        for (shard, (count, durable)) in self.own.shards.iter().zip(&mut self.counts) {
            if let Some((sender, doorbell)) = shard.as_ref().filter(|_| durable < count) {
                *durable = *count;
                let _ = sender.send(ToShard::Invalidated(*count));
                doorbell.ring();
            }
        }
        let done = self.waiting.extract_if(.., |(position, _)| *position <= self.labelled.0);
        done.for_each(|(_, reply)| _ = reply.send(()));
    }

    fn are_labels_due(&self, is_stopping: bool) -> bool {
        let (lag, since) = (self.stamp.position - self.labelled.0, self.labelled.1.elapsed());
        let is_awaited = is_stopping || !self.waiting.is_empty();
        lag > 0 && (is_awaited || since >= LABEL_LAG.0 || lag >= LABEL_LAG.1)
    }

    fn send_messages(&mut self, leaving: &[u16]) {
        let mut has_mail = vec![false; self.own.shards.len()];
        while let Some(archive) = &mut self.archive
            && let Some((shard, message)) = archive.poll_message()
        {
            match (&self.own.shards[usize::from(shard)], message) {
                (Some((sender, _)), message) => {
                    has_mail[usize::from(shard)] |= sender.send(message).is_ok();
                }
                (None, ToShard::Want(address)) => {
                    archive.handle(shard, ToArchive::Copy(address, None))
                }
                (None, _) => {}
            }
        }
        let addressed = self.own.shards.iter().zip(has_mail).filter(|(_, has_mail)| *has_mail);
        addressed.flat_map(|(shard, _)| shard).for_each(|(_, doorbell)| doorbell.ring());
        for &shard in leaving {
            if let Some((sender, doorbell)) = self.own.shards[usize::from(shard)].take() {
                drop(sender);
                doorbell.ring();
            }
        }
    }
}
