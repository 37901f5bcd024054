//! The cold tier's thread: it runs the archive on S3, and talks to the shards over channels.

mod credentials;
mod s3;

use std::path::PathBuf;
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use kvdock_cold::{Archive, ColdConfig, Report, ShardEnd, ToArchive, ToShard};
use kvdock_core::{Memory, Shard};
use tokio::sync::mpsc as bounded;

pub use self::s3::S3;
use crate::data_dir::{read_if_there, write_durably};
use crate::doorbell::Doorbell;
use crate::ledger::Ledger;
use crate::milliseconds;
use crate::throttle::Throttle;

const CHANNEL_LEN: usize = 16_384;
const TICK: Duration = Duration::from_millis(100);

/// A shard's number, and its message. `None` says that it is stopping.
type Incoming = (u16, Option<ToArchive>);

/// A shard's end of the channels.
#[derive(Debug)]
pub(crate) struct ShardPort {
    shard: u16,
    end: ShardEnd,
    up: bounded::Sender<Incoming>,
    down: mpsc::Receiver<ToShard>,
    is_leaving: bool,
    is_dismissed: bool,
}

impl ShardPort {
    pub fn pump(&mut self, shard: &mut Shard, memory: &mut impl Memory) {
        let receive = || {
            let received = self.down.try_recv();
            self.is_dismissed = matches!(received, Err(TryRecvError::Disconnected));
            received.ok()
        };
        let send = |message| match self.up.try_send((self.shard, Some(message))) {
            Err(bounded::error::TrySendError::Full((_, message))) => message,
            _ => None,
        };
        self.end.pump(shard, memory, receive, send);
    }

    /// True once the shard has answered the archive's last message.
    pub fn leave(&mut self) -> bool {
        self.is_leaving = self.is_leaving || self.up.try_send((self.shard, None)).is_ok();
        self.is_dismissed
    }
}

/// All that the thread starts from.
#[derive(Debug)]
pub(crate) struct Cold {
    config: ColdConfig,
    bucket: S3,
    journal_path: PathBuf,
    journal: Option<Vec<u8>>,
    incoming: bounded::Receiver<Incoming>,
    shards: Vec<Option<(mpsc::Sender<ToShard>, Doorbell)>>,
}

impl Cold {
    /// The `purged` tenants' blocks are durably withdrawn when this returns.
    pub fn new(
        config: ColdConfig,
        bucket: S3,
        (journal_path, purged): (PathBuf, &[String]),
        doorbells: &[Doorbell],
    ) -> anyhow::Result<(Self, Vec<ShardPort>)> {
        let unusable = || format!("node state {journal_path:?}");
        let mut journal = read_if_there(&journal_path).with_context(unusable)?;
        let archive = Archive::new(config.clone(), bucket.clone(), journal.as_deref());
        let mut archive = archive.with_context(unusable)?;
        purged.iter().for_each(|tenant| archive.purge(tenant));
        archive.save_journal(|bytes| {
            journal = Some(bytes.into());
            true
        });
        if let Some(bytes) = &journal {
            write_durably(&journal_path, bytes).with_context(unusable)?;
        }

        let (up, incoming) = bounded::channel(CHANNEL_LEN);
        let channel = |(shard, doorbell): (u16, &Doorbell)| {
            let ((sender, down), up, end) = (mpsc::channel(), up.clone(), ShardEnd::default());
            let port = ShardPort { shard, end, up, down, is_leaving: false, is_dismissed: false };
            (Some((sender, doorbell.clone())), port)
        };
        let (shards, ports) = (0..).zip(doorbells).map(channel).unzip();
        Ok((Self { config, bucket, journal_path, journal, incoming, shards }, ports))
    }

    /// Returns once every shard has gone, and the bucket has all or `drain_timeout` has passed.
    pub fn run(self, is_empty: bool, ledger: &Ledger, drain_timeout: Duration) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let served = runtime.map_err(Into::into).and_then(|runtime| {
            let served = runtime.block_on(self.serve(is_empty, ledger, drain_timeout));
            runtime.shutdown_background();
            served
        });
        if let Err(error) = served {
            tracing::error!("the cold tier cannot go on: {error:#}");
        }
    }

    async fn serve(
        mut self,
        is_empty: bool,
        ledger: &Ledger,
        drain: Duration,
    ) -> anyhow::Result<()> {
        let warm_bytes = if is_empty { self.config.warm_bytes } else { 0 };
        let config = ColdConfig { warm_bytes, ..self.config.clone() };
        let mut archive = Archive::new(config, self.bucket.clone(), self.journal.as_deref())?;
        let (started, mut stopped, mut warnings) = (Instant::now(), None, Throttle::new());
        let (mut jobs, mut messages) = (FuturesUnordered::new(), Vec::new());
        loop {
            let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            archive.set_time(milliseconds(started.elapsed()), milliseconds(wall));
            let mut leaving = Vec::new();
            for (shard, message) in messages.drain(..) {
                match message {
                    Some(message) => archive.handle(shard, message),
                    None => leaving.push(shard),
                }
            }
            let ledger = Some(ledger).filter(|_| archive.has_new_invalidations());
            archive.save_journal(|bytes| {
                let saved = self.save_journal(bytes, ledger);
                saved.map_err(|error| warnings.warn(format_args!("{error:#}"))).is_ok()
            });
            self.send_messages(&mut archive, &leaving);
            jobs.extend(std::iter::from_fn(|| archive.poll_job()));
            log_reports(&archive, &mut warnings);
            if stopped.is_some() && archive.is_flushed() {
                return Ok(());
            } else if stopped.is_some_and(|at: Instant| at.elapsed() > drain) {
                tracing::warn!(
                    "the bucket lacks some blocks; invalidations reach it at the next start"
                );
                return Ok(());
            }
            tokio::select! {
                count = self.incoming.recv_many(&mut messages, CHANNEL_LEN), if stopped.is_none() => {
                    if count == 0 {
                        archive.flush();
                        stopped = Some(Instant::now());
                    }
                }
                Some(()) = jobs.next() => {}
                () = tokio::time::sleep(TICK) => {}
            }
        }
    }

    fn save_journal(&self, bytes: &[u8], ledger: Option<&Ledger>) -> anyhow::Result<()> {
        let path = &self.journal_path;
        write_durably(path, bytes).with_context(|| format!("cannot write {path:?}"))?;
        ledger.map_or(Ok(()), Ledger::record_invalidation)
    }

    fn send_messages(&mut self, archive: &mut Archive<S3>, leaving: &[u16]) {
        while let Some((shard, message)) = archive.poll_message() {
            match (&self.shards[usize::from(shard)], message) {
                (Some((sender, doorbell)), message) => {
                    let _ = sender.send(message);
                    doorbell.ring();
                }
                (None, ToShard::Want(address)) => {
                    archive.handle(shard, ToArchive::Copy(address, None))
                }
                (None, _) => {}
            }
        }
        for &shard in leaving {
            if let Some((sender, doorbell)) = self.shards[usize::from(shard)].take() {
                drop(sender);
                doorbell.ring();
            }
        }
    }
}

fn log_reports(archive: &Archive<S3>, warnings: &mut Throttle) {
    while let Some(report) = archive.poll_report() {
        match report {
            Report::Loaded { packs, blocks } => tracing::info!(packs, blocks, "cold tier ready"),
            Report::Trouble(trouble) => warnings.warn(format_args!("cold tier: {trouble}")),
        }
    }
}
