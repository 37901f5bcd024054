//! The limit that a cache is held against: loopback TCP, or TLS, with no protocol or index.
//!
//! The server's end of each stream walks over its part of the working set, and the client's end
//! reuses one buffer. It prints `{"bytes_per_s": N, "server_cpu_s_per_byte": N}`.

#[path = "common/memory.rs"]
mod memory;
#[path = "common/tls.rs"]
mod tls;

use std::hint::black_box;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use clap::{Parser, ValueEnum};
use kvdock_links::tls::{KeyPair, server_config};
use kvdock_proto::{BlockKey, Checksummer, size};
use rustix::time::{ClockId, clock_gettime};
use rustls::ServerConnection;

use crate::tls::Stream;

/// The most that a client moves before or after it checksums it, so that it is still in cache.
const CHUNK: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Op {
    /// From the working set to the reused buffer
    Load,
    /// From the reused buffer to the working set
    Store,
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
    /// Checksum each block at the client's end, as the shim does
    #[arg(long)]
    checksum: bool,
    /// Use TLS, with the files that `kvdock tls init` has made here
    #[arg(long)]
    certificates: Option<PathBuf>,
}

fn main() -> anyhow::Result<()> {
    let Arguments { op, block_size, working_set, streams, seconds, checksum, certificates } =
        Arguments::parse();
    let length = Duration::try_from_secs_f64(seconds)?;
    let (block, working_set) = (usize::try_from(block_size)?, usize::try_from(working_set)?);
    let share = working_set.checked_div(streams).context("--streams is 0")?;
    ensure!((1..=share).contains(&block), "each stream needs room for a block");
    let mut memory = memory::working_set(share * streams)?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut ends = Vec::new();
    for part in memory.chunks_exact_mut(share) {
        let client = TcpStream::connect(listener.local_addr()?)?;
        let (server, _) = listener.accept()?;
        [&client, &server].iter().try_for_each(|end| end.set_nodelay(true))?;
        let (client, server): (Box<dyn Stream>, Box<dyn Stream>) = match &certificates {
            None => (Box::new(client), Box::new(server)),
            Some(at) => {
                let own = KeyPair { certificate: at.join("node.pem"), key: at.join("node.key") };
                let accepting = ServerConnection::new(server_config(&own, None)?)?;
                (tls::connect(client, &at.join("ca.pem"))?, tls::wrap(accepting, server))
            }
        };
        ends.push((server, part, client, memory::buffer(block, false)?));
    }

    let started = Instant::now();
    let deadline = started + length;
    let (mut bytes, mut cpu) = (0, Duration::ZERO);
    thread::scope(|scope| {
        let mut servers = Vec::new();
        for (server, part, client, mut buffer) in ends {
            servers.push(scope.spawn(move || serve(server, op, part, block, deadline)));
            scope.spawn(move || ask(client, op, (*buffer).as_mut(), checksum, deadline));
        }
        for server in servers {
            let (moved, spent) = server.join().map_err(|_| anyhow!("a stream failed"))??;
            (bytes, cpu) = (bytes + moved, cpu + spent);
        }
        anyhow::Ok(())
    })?;
    let rate = bytes as f64 / started.elapsed().as_secs_f64();
    let cost = cpu.as_secs_f64() / bytes as f64;
    println!(r#"{{"bytes_per_s": {rate}, "server_cpu_s_per_byte": {cost}}}"#);
    Ok(())
}

/// Gives the bytes moved and this thread's CPU time. The sender stops, and the reader drains.
fn serve(
    mut stream: Box<dyn Stream>,
    op: Op,
    part: &mut [u8],
    block: usize,
    deadline: Instant,
) -> anyhow::Result<(usize, Duration)> {
    let (blocks, mut bytes) = (part.len() / block, 0);
    while op == Op::Store || bytes == 0 || Instant::now() < deadline {
        let stored = &mut part[fastrand::usize(..blocks) * block..][..block];
        match if op == Op::Load { stream.write_all(stored) } else { stream.read_exact(stored) } {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
            moved => moved?,
        }
        bytes += block;
    }
    Ok((bytes, clock_gettime(ClockId::ThreadCPUTime).try_into()?))
}

fn ask(
    mut stream: Box<dyn Stream>,
    op: Op,
    buffer: &mut [u8],
    has_checksum: bool,
    deadline: Instant,
) -> io::Result<()> {
    let chunk = if has_checksum { CHUNK } else { buffer.len() };
    loop {
        let mut sum = Checksummer::new(&BlockKey::default(), 0);
        for chunk in buffer.chunks_mut(chunk) {
            if op == Op::Load {
                stream.read_exact(chunk)?;
            }
            if has_checksum {
                sum.update(chunk);
            }
            if op == Op::Store {
                stream.write_all(chunk)?;
            }
        }
        black_box(sum.finish());
        if op == Op::Store && Instant::now() >= deadline {
            return Ok(());
        }
    }
}
