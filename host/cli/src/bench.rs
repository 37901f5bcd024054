//! `kvdock bench`: repeats one kind of call over a working set, and removes that set afterwards.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use clap::ValueEnum;
use hdrhistogram::Histogram;
use kvdock::{BlockId, Namespace, Outcome, Report, SharedBuffer};
use kvdock_proto::size;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::node::Node;
use crate::output::{Output, Value, progress};
use crate::{pattern, workers};

const MAX_BLOCKS: u64 = 1 << 25;
const MAX_BATCH_BYTES: u64 = 1 << 30;
/// Blocks in each call that only prepares or tidies up.
const BULK: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Op {
    Get,
    Put,
    Lookup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Buffers {
    /// From the shim's allocator, unless the link is TCP
    Shared,
    /// Ordinary memory, which costs a second copy on every link but TCP
    Plain,
}

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// What to measure
    #[arg(long, value_enum, ignore_case = true, default_value = "get")]
    op: Op,
    /// Bytes in each block
    #[arg(long, value_name = "SIZE", value_parser = size::parse, default_value = "1MiB")]
    block_size: u64,
    /// Blocks in each call
    #[arg(long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=65_536))]
    batch: u32,
    /// Bytes of distinct blocks. More than the node holds gives misses
    #[arg(long, value_name = "SIZE", value_parser = size::parse, default_value = "256MiB")]
    working_set: u64,
    /// How long to measure
    #[arg(long, value_name = "S", value_parser = seconds, default_value = "5")]
    seconds: Duration,
    /// Callers, each making one call at a time [default: one per core, up to 8]
    #[arg(long, value_name = "N", value_parser = workers::count())]
    threads: Option<u16>,
    /// Where the callers keep their blocks
    #[arg(long, value_enum, ignore_case = true, default_value = "shared")]
    buffers: Buffers,
}

impl Arguments {
    pub fn threads(&self) -> u16 {
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get());
        self.threads.unwrap_or(u16::try_from(cores.min(8)).unwrap_or(1))
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = number.or_else(|| humantime::parse_duration(text).ok());
    time.filter(|time| !time.is_zero()).ok_or("give a number of seconds above zero")
}

struct Tally {
    done: u64,
    misses: u64,
    latency_ns: Histogram<u64>,
}

/// One caller, with its own part of the working set and one batch of buffers that it reuses.
struct Caller<'a> {
    cache: &'a Namespace,
    ids: &'a [BlockId],
    is_interrupted: &'a AtomicBool,
    buffers: Vec<(BlockId, &'a mut [u8])>,
}

pub fn run(node: &Node, arguments: &Arguments) -> anyhow::Result<Output> {
    let &Arguments { op, batch, working_set, seconds, .. } = arguments;
    let block_size = node.block_size(arguments.block_size)?;
    let blocks = working_set / arguments.block_size;
    let batch_bytes = u64::from(batch) * arguments.block_size;
    ensure!(batch_bytes <= MAX_BATCH_BYTES, "a batch is at most 1 GiB; lower --batch");
    ensure!(
        blocks <= MAX_BLOCKS,
        "a working set is at most {MAX_BLOCKS} blocks; lower --working-set"
    );
    ensure!(
        blocks >= batch.into(),
        "--working-set must hold one batch, which is {}",
        size::format(batch_bytes)
    );
    let threads =
        arguments.threads().min((blocks / u64::from(batch)).try_into().unwrap_or(u16::MAX));

    // New keys for each run, so that two runs at once do not meet.
    let (cache, run) = (node.blocks("bench")?, fastrand::u64(..));
    let id = |n: u64| cache.keys().named(None, [run, n].map(u64::to_le_bytes).as_flattened());
    let ids: Vec<BlockId> = (0..blocks).map(id).collect();
    // A signal must not leave the working set in the node.
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_interrupted.clone())?;
    }
    let is_shared = arguments.buffers == Buffers::Shared && !node.is_on_tcp();
    let with_caller = |thread: u16, work: &dyn Fn(&mut Caller<'_>) -> anyhow::Result<_>| {
        let edge = |thread: u16| ids.len() * usize::from(thread) / usize::from(threads);
        let (ids, bytes) = (&ids[edge(thread)..edge(thread + 1)], batch as usize * block_size);
        let mut memory: Box<dyn AsMut<[u8]>> =
            if is_shared { Box::new(SharedBuffer::new(bytes)?) } else { Box::new(vec![0; bytes]) };
        let mut buffers: Vec<_> =
            ids.iter().copied().zip((*memory).as_mut().chunks_mut(block_size)).collect();
        buffers.iter_mut().for_each(|(id, bytes)| pattern::fill(id, bytes));
        work(&mut Caller { cache: &cache, ids, is_interrupted: &is_interrupted, buffers })
    };
    let measure = || {
        if op != Op::Put {
            let bar = progress("storing the working set", Some(blocks));
            workers::run(threads, |thread| {
                with_caller(thread, &|caller| {
                    caller.store_all(|count| bar.inc(count)).map(|()| None)
                })
            })?;
        }
        let bar = progress("measuring", Some(1000));
        let show = |elapsed: Duration| {
            let permille = elapsed.as_nanos() * 1000 / seconds.as_nanos();
            bar.set_position(permille.try_into().unwrap_or(1000));
        };
        workers::run(threads, |thread| {
            with_caller(thread, &|caller| caller.measure(op, seconds, show).map(Some))
        })
    };
    let measured = measure();
    for ids in ids.chunks(BULK) {
        cache.invalidate(ids);
    }

    let mut total = Tally::new()?;
    let mut items_per_s = 0.0;
    for (tally, elapsed) in measured?.into_iter().flatten() {
        items_per_s += tally.done as f64 / elapsed.as_secs_f64();
        total.misses += tally.misses;
        total.latency_ns.add(tally.latency_ns)?;
    }
    if total.misses > 0 {
        let note = "some blocks missed, so the latencies are too low; the working set may not fit, or the route table has changed";
        let _ = writeln!(std::io::stderr(), "kvdock: {note}");
    }
    let bytes_per_item = if op == Op::Lookup { 0.0 } else { block_size as f64 };
    let micros = |quantile| total.latency_ns.value_at_quantile(quantile) as f64 / 1000.0;
    Ok(Output::table([
        ("op", Value::Text(format!("{op:?}").to_lowercase())),
        ("link", node.link()),
        ("block_size", Value::Bytes(arguments.block_size)),
        ("batch", Value::Count(batch.into())),
        ("threads", Value::Count(threads.into())),
        ("calls", Value::Count(total.latency_ns.len())),
        ("bytes_per_s", Value::BytesPerSecond(items_per_s * bytes_per_item)),
        ("items_per_s", Value::Number(items_per_s, 0)),
        ("p50_us", Value::Number(micros(0.5), 1)),
        ("p99_us", Value::Number(micros(0.99), 1)),
        ("misses", Value::Count(total.misses)),
    ]))
}

impl Tally {
    fn new() -> anyhow::Result<Self> {
        Ok(Self { done: 0, misses: 0, latency_ns: Histogram::new(3)? })
    }
}

impl Caller<'_> {
    fn call(&mut self, op: Op, ids: &[BlockId]) -> anyhow::Result<Report> {
        ensure!(!self.is_interrupted.load(Ordering::Relaxed), "the benchmark was interrupted");
        let blocks = &mut self.buffers[..ids.len()];
        blocks.iter_mut().zip(ids).for_each(|(block, &id)| block.0 = id);
        let report = match op {
            Op::Get => self.cache.load(blocks),
            Op::Put => self.cache.store(blocks),
            Op::Lookup => self.cache.lookup(ids),
        };
        match report.error() {
            Some(error) => Err(anyhow!("the benchmark stopped: {error}")),
            None => Ok(report),
        }
    }

    fn store_all(&mut self, progress: impl Fn(u64)) -> anyhow::Result<()> {
        for ids in self.ids.chunks(self.buffers.len()) {
            self.call(Op::Put, ids)?;
            progress(ids.len() as u64);
        }
        Ok(())
    }

    /// Reads pick their batch at random. Writes go round the set and, within the measured time,
    /// remove what is in their way, since a block that exists would not be written again.
    fn measure(
        &mut self,
        op: Op,
        length: Duration,
        progress: impl Fn(Duration),
    ) -> anyhow::Result<(Tally, Duration)> {
        let (all, batch) = (self.ids, self.buffers.len());
        let batches = all.len() / batch;
        let batches_per_removal = (batches / 16).min(BULK / batch).max(1);
        let mut tally = Tally::new()?;
        self.cache.lookup(&all[..all.len().min(BULK)]);
        let started = Instant::now();
        for turn in 0.. {
            let position = if op == Op::Put { turn % batches } else { fastrand::usize(..batches) };
            let ahead = &all[position * batch..];
            if op == Op::Put && turn >= batches && position % batches_per_removal == 0 {
                self.cache.invalidate(&ahead[..ahead.len().min(batches_per_removal * batch)]);
            }
            let before = Instant::now();
            let report = self.call(op, &ahead[..batch])?;
            tally.latency_ns.record(before.elapsed().as_nanos().try_into()?)?;
            let done =
                report.outcomes().iter().filter(|&&outcome| outcome == Outcome::Done).count();
            tally.done += done as u64;
            tally.misses += (batch - done) as u64;
            progress(started.elapsed());
            if started.elapsed() >= length {
                break;
            }
        }
        Ok((tally, started.elapsed()))
    }
}
