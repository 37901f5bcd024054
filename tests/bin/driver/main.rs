//! One native client of kvdock, Valkey or memcached, so that all three get the same loop, keys
//! and buffers. `scripts/lib/compare/driver` is its Python twin.
//!
//! It reads a job as a line of JSON, prints `ready`, waits for an empty line, and prints a result.

#[path = "../common/memory.rs"]
mod memory;
#[path = "../common/payload.rs"]
mod payload;
mod shim;
mod text;
#[path = "../common/tls.rs"]
mod tls;

use std::io::{self, BufRead};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::shim::Shim;
use crate::text::{Dialect, Text};

/// A store that does not replace first removes this share of its blocks at once.
const REMOVALS_PER_PASS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Kind {
    Kvdock,
    KvdockSharedBuffers,
    Valkey,
    ValkeyCounting,
    Memcached,
}

#[derive(Debug, Parser)]
struct Arguments {
    #[arg(value_enum)]
    kind: Kind,
    /// HOST:PORT, or the path of a Unix socket
    address: String,
}

/// Each call fails unless all of its blocks succeed. `blocks` divides equally among the keys.
trait Client {
    type Key;

    fn key(&self, name: &str) -> Self::Key;
    fn store(&mut self, keys: &[Self::Key], blocks: &[u8]) -> anyhow::Result<()>;
    fn load(&mut self, keys: &[Self::Key], blocks: &mut [u8]) -> anyhow::Result<()>;
    fn lookup(&mut self, keys: &[Self::Key]) -> anyhow::Result<()>;
    /// Sees to it that the next store of these keys moves their bytes.
    fn make_way(&mut self, _keys: &[Self::Key]) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Op {
    Fill,
    Verify,
    Load,
    Store,
    Lookup,
}

#[derive(Debug, Deserialize)]
struct Job {
    op: Op,
    block_size: usize,
    /// The numbers of this client's blocks.
    first: u64,
    count: u64,
    batch: usize,
    seconds: f64,
    /// The least seconds from the start of one call to that of the next.
    period: f64,
}

#[derive(Debug, Default, Serialize)]
struct Done {
    blocks: usize,
    seconds: f64,
    /// Of each lookup, in seconds.
    latencies: Vec<f64>,
}

fn main() -> anyhow::Result<()> {
    let Arguments { kind, address } = Arguments::parse();
    let text = |dialect| serve(Text::connect(&address, dialect)?, false);
    match kind {
        Kind::Kvdock => serve(Shim::connect(&address)?, false),
        Kind::KvdockSharedBuffers => serve(Shim::connect(&address)?, true),
        Kind::Valkey => text(Dialect::Valkey { is_counting: false }),
        Kind::ValkeyCounting => text(Dialect::Valkey { is_counting: true }),
        Kind::Memcached => text(Dialect::Memcached),
    }
}

fn serve<C: Client>(mut client: C, has_shared_buffers: bool) -> anyhow::Result<()> {
    let mut lines = io::stdin().lock().lines();
    while let Some(line) = lines.next() {
        let job: Job = serde_json::from_str(&line?)?;
        let numbers = job.first..job.first + job.count;
        let keys: Vec<_> = numbers.map(|number| client.key(&format!("{number:032x}"))).collect();
        let mut buffer = memory::buffer(job.batch * job.block_size, has_shared_buffers)?;
        let buffer = (*buffer).as_mut();
        if matches!(job.op, Op::Load | Op::Store | Op::Lookup) {
            // This opens the connections, and registers the buffer.
            repeat(&mut client, &Job { seconds: job.seconds / 20.0, ..job }, &keys, buffer)?;
        }
        println!("ready");
        lines.next().transpose()?;
        let done = match job.op {
            Op::Fill | Op::Verify => pass(&mut client, &job, &keys, buffer)?,
            _ => repeat(&mut client, &job, &keys, buffer)?,
        };
        println!("{}", serde_json::to_string(&done)?);
    }
    Ok(())
}

/// Stores every block with its own bytes, or loads every block and compares them.
fn pass<C: Client>(
    client: &mut C,
    job: &Job,
    keys: &[C::Key],
    buffer: &mut [u8],
) -> anyhow::Result<Done> {
    for (keys, first) in keys.chunks(job.batch).zip((job.first..).step_by(job.batch)) {
        let blocks = &mut buffer[..keys.len() * job.block_size];
        if job.op == Op::Fill {
            let numbered = blocks.chunks_mut(job.block_size).zip(first..);
            numbered.for_each(|(block, number)| payload::fill(number, block));
            client.store(keys, blocks)?;
        } else {
            client.load(keys, blocks)?;
            for (block, number) in blocks.chunks(job.block_size).zip(first..) {
                ensure!(payload::matches(number, block), "block {number} has wrong bytes");
            }
        }
    }
    Ok(Done::default())
}

/// Reads pick their batch at random, and stores go round the set.
fn repeat<C: Client>(
    client: &mut C,
    job: &Job,
    keys: &[C::Key],
    buffer: &mut [u8],
) -> anyhow::Result<Done> {
    let batches = keys.len() / job.batch;
    ensure!(batches > 0, "the working set is too small to give each client a batch");
    let per_removal = batches.div_ceil(REMOVALS_PER_PASS);
    let (mut done, started) = (Done::default(), Instant::now());
    for turn in 0.. {
        let position =
            if job.op == Op::Store { turn % batches } else { fastrand::usize(..batches) };
        let ahead = &keys[position * job.batch..batches * job.batch];
        let before = Instant::now();
        // A run ends only with every block back in the cache.
        if job.op != Op::Store || position % per_removal == 0 {
            done.seconds = (before - started).as_secs_f64();
            if turn > 0 && done.seconds >= job.seconds {
                break;
            }
            if job.op == Op::Store {
                client.make_way(&ahead[..ahead.len().min(per_removal * job.batch)]);
            }
        }
        match job.op {
            Op::Load => client.load(&ahead[..job.batch], buffer)?,
            Op::Store => client.store(&ahead[..job.batch], buffer)?,
            _ => {
                client.lookup(&ahead[..job.batch])?;
                done.latencies.push(before.elapsed().as_secs_f64());
            }
        }
        done.blocks += job.batch;
        if job.period > 0.0 {
            thread::sleep(
                Duration::try_from_secs_f64(job.period)?.saturating_sub(before.elapsed()),
            );
        }
    }
    Ok(done)
}
