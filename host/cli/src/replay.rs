//! `kvdock replay`: does for each prompt of a trace what an engine would.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::{anyhow, ensure};
use indicatif::ProgressBar;
use kvdock::{BlockId, Namespace, Outcome, Report, Status};
use kvdock_proto::size;

use crate::node::Node;
use crate::output::{Output, Value, progress};
use crate::trace::{Trace, chain};
use crate::{pattern, workers};

/// A prompt moves through a buffer of this size, or of one block if that is more.
const WINDOW_BYTES: usize = 8 << 20;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// JSON lines, each with the `hash_ids` of one prompt's blocks
    trace: PathBuf,
    /// Bytes in each block, such as 16KiB
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    block_size: u64,
    /// Requests in progress at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = workers::count())]
    pub concurrency: u16,
}

#[derive(Debug, Default)]
struct Tally {
    requests: u64,
    blocks: u64,
    hits: u64,
    stored: u64,
    /// Passed as hits with other bytes than their key's.
    wrong: u64,
    failed: u64,
    first_failure: Option<String>,
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.requests += other.requests;
        self.blocks += other.blocks;
        self.hits += other.hits;
        self.stored += other.stored;
        self.wrong += other.wrong;
        self.failed += other.failed;
        self.first_failure = self.first_failure.take().or(other.first_failure);
    }

    fn hit_ratio(&self) -> f64 {
        self.hits as f64 / self.blocks.max(1) as f64
    }

    fn count_failures(&mut self, report: &Report) {
        for &outcome in report.outcomes() {
            // A block that another request is storing is as good as stored.
            if !outcome.is_ok()
                && !matches!(outcome, Outcome::Absent | Outcome::Refused(Status::Busy))
            {
                self.failed += 1;
                let cause = || report.error().map_or(outcome.to_string(), ToString::to_string);
                self.first_failure.get_or_insert_with(cause);
            }
        }
    }
}

struct Replay {
    cache: Namespace,
    block_size: usize,
    /// The trace is `None` once a line of it has been refused.
    shared: Mutex<(Option<Trace>, Tally)>,
    bar: ProgressBar,
}

pub fn run(node: &Node, arguments: &Arguments) -> anyhow::Result<Output> {
    let block_size = node.block_size(arguments.block_size)?;
    let trace = Trace::open(&arguments.trace)?;
    let replay = Replay {
        cache: node.blocks(&format!("replay {block_size}"))?,
        block_size,
        bar: progress("replaying", trace.length),
        shared: Mutex::new((Some(trace), Tally::default())),
    };
    let started = Instant::now();
    workers::run(arguments.concurrency, |_| replay.work())?;
    let seconds = started.elapsed().as_secs_f64();

    let (_, tally) = replay.shared.into_inner().unwrap_or_else(PoisonError::into_inner);
    ensure!(tally.requests > 0, "trace {:?} has no requests", arguments.trace);
    let bytes = (tally.hits + tally.stored) * arguments.block_size;
    let error = match (tally.wrong, &tally.first_failure) {
        (0, None) => None,
        (0, Some(cause)) => {
            Some(anyhow!("{} blocks failed, the first because {cause}", tally.failed))
        }
        (wrong, _) => Some(anyhow!("{wrong} hits had wrong bytes; do not use this node")),
    };
    let output = Output::table([
        ("link", node.link()),
        ("requests", Value::Count(tally.requests)),
        ("blocks", Value::Count(tally.blocks)),
        ("hit_blocks", Value::Count(tally.hits)),
        ("hit_ratio", Value::Number(tally.hit_ratio(), 4)),
        ("stored_blocks", Value::Count(tally.stored)),
        ("wrong_blocks", Value::Count(tally.wrong)),
        ("failed_blocks", Value::Count(tally.failed)),
        ("bytes", Value::Bytes(bytes)),
        ("seconds", Value::Number(seconds, 2)),
        ("bytes_per_s", Value::BytesPerSecond(bytes as f64 / seconds)),
    ]);
    Ok(output.with_error(error))
}

impl Replay {
    fn work(&self) -> anyhow::Result<()> {
        let mut window = vec![0; (WINDOW_BYTES / self.block_size).max(1) * self.block_size];
        let mut done = Tally::default();
        while let Some(names) = self.swap_tallies(done)? {
            done = self.play(&chain(self.cache.keys(), &names), &mut window);
        }
        Ok(())
    }

    /// Adds one request's figures to the total, and takes the next request.
    fn swap_tallies(&self, done: Tally) -> anyhow::Result<Option<Vec<i128>>> {
        let (trace, total) = &mut *self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        total.add(done);
        let Some(open) = trace else { return Ok(None) };
        if !self.bar.is_hidden() {
            self.bar.set_position(open.position);
            self.bar.set_message(format!("hit ratio {:.3}", total.hit_ratio()));
        }
        open.next_request().inspect_err(|_| *trace = None)
    }

    /// Loads the cached prefix, then "computes" and stores the rest.
    fn play(&self, ids: &[BlockId], window: &mut [u8]) -> Tally {
        let mut tally = Tally { requests: 1, blocks: ids.len() as u64, ..Tally::default() };
        let batch = window.len() / self.block_size;
        let found = self.cache.lookup(ids);
        tally.count_failures(&found);

        let mut loaded = 0;
        for ids in ids[..found.prefix()].chunks(batch) {
            let mut blocks = self.pair(ids, window);
            let report = self.cache.load(&mut blocks);
            tally.count_failures(&report);
            let hits = &blocks[..report.prefix()];
            let right = hits.iter().filter(|(id, bytes)| pattern::matches(id, bytes)).count();
            tally.hits += right as u64;
            tally.wrong += (hits.len() - right) as u64;
            loaded += hits.len();
            if hits.len() < ids.len() {
                break;
            }
        }
        if found.error().is_some() {
            return tally;
        }
        for ids in ids[loaded..].chunks(batch) {
            let mut blocks = self.pair(ids, window);
            blocks.iter_mut().for_each(|(id, bytes)| pattern::fill(id, bytes));
            let report = self.cache.store(&blocks);
            tally.count_failures(&report);
            tally.stored +=
                report.outcomes().iter().filter(|&&o| o == Outcome::Done).count() as u64;
        }
        tally
    }

    fn pair<'a>(&self, ids: &[BlockId], window: &'a mut [u8]) -> Vec<(BlockId, &'a mut [u8])> {
        ids.iter().copied().zip(window.chunks_exact_mut(self.block_size)).collect()
    }
}
