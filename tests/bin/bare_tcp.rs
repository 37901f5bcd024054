//! The limit that a cache is held against: loopback TCP with no protocol, index or checksum.
//!
//! One end of each stream walks over its part of the working set, and the other reuses one
//! buffer, as in `kvdock bench`. It prints `{"bytes_per_s": N}`.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use clap::{Parser, ValueEnum};
use kvdock_proto::size;
use memmap2::{Advice, MmapMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Op {
    /// From the working set to the reused buffer
    Get,
    /// From the reused buffer to the working set
    Put,
}

#[derive(Debug, Parser)]
struct Arguments {
    #[arg(long, value_enum)]
    op: Op,
    #[arg(long, value_parser = size::parse)]
    block_size: u64,
    #[arg(long, value_parser = size::parse)]
    working_set: u64,
    #[arg(long)]
    streams: usize,
    #[arg(long)]
    seconds: f64,
}

fn main() -> anyhow::Result<()> {
    let Arguments { op, block_size, working_set, streams, seconds } = Arguments::parse();
    let length = Duration::try_from_secs_f64(seconds)?;
    let (block, working_set) = (usize::try_from(block_size)?, usize::try_from(working_set)?);
    let share = working_set.checked_div(streams).context("--streams is 0")?;
    ensure!((1..=share).contains(&block), "each stream needs room for a block");
    let mut memory = MmapMut::map_anon(share * streams)?;
    // The node has huge pages where it can, so the limit must too.
    let _ = memory.advise(Advice::HugePage);
    memory.fill(1);

    let listener = TcpListener::bind("127.0.0.1:0")?;
    let started = Instant::now();
    let bytes = thread::scope(|scope| -> anyhow::Result<usize> {
        let mut readers = Vec::new();
        for part in memory.chunks_exact_mut(share) {
            let sender = TcpStream::connect(listener.local_addr()?)?;
            let (receiver, _) = listener.accept()?;
            sender.set_nodelay(true)?;
            let (of_sender, of_receiver) = match op {
                Op::Get => (Some(part), None),
                Op::Put => (None, Some(part)),
            };
            scope.spawn(move || {
                walk(of_sender, block, |bytes| {
                    (&sender).write_all(bytes)?;
                    Ok(started.elapsed() < length)
                })
            });
            readers.push(scope.spawn(move || {
                walk(of_receiver, block, |bytes| Ok((&receiver).read_exact(bytes).is_ok()))
            }));
        }
        readers.into_iter().map(|r| Ok(r.join().map_err(|_| anyhow!("a reader failed"))??)).sum()
    })?;
    println!(r#"{{"bytes_per_s": {}}}"#, bytes as f64 / started.elapsed().as_secs_f64());
    Ok(())
}

/// Offers `step` random blocks of `part`, or one buffer again and again, until it says stop.
fn walk(
    part: Option<&mut [u8]>,
    block: usize,
    mut step: impl FnMut(&mut [u8]) -> io::Result<bool>,
) -> io::Result<usize> {
    let mut reused = vec![1; block];
    let memory = part.unwrap_or(&mut reused);
    let (blocks, mut bytes) = (memory.len() / block, 0);
    while step(&mut memory[fastrand::usize(..blocks) * block..][..block])? {
        bytes += block;
    }
    Ok(bytes)
}
