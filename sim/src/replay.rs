//! `kvdock-sim replay`: a trace through the real core and its eviction, with no payloads.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use kvdock_cli::trace::{Trace, chain};
use kvdock_proto::{BlockId, CacheIdentity, KeySpace, Op, Status, size};
use serde_json::{Value, json};

use crate::bare::{BareNode, Shape, TENANT};
use crate::command::Verdict;
use crate::{Map, curve};

const MAX_CAPACITY: u64 = 4_000_000;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// JSON lines, each with the `hash_ids` of one prompt's blocks
    trace: PathBuf,
    /// The node's size, up to 4,000,000. Give several, with commas, for a curve
    #[arg(long, value_name = "N", required = true, value_delimiter = ',', num_args = 1, value_parser = clap::value_parser!(u64).range(1..=MAX_CAPACITY))]
    capacity_blocks: Vec<u64>,
    /// Shards that the capacity is divided among
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    shards: u16,
    /// The capacity is a flash device's, overheads included, behind a little DRAM
    #[arg(long)]
    flash: bool,
    /// Bytes in each block. Eviction remembers more with larger ones
    #[arg(long, value_name = "SIZE", default_value = "256KiB", value_parser = size::parse)]
    block_size: u64,
    /// Release each conversation's last prompt. Prompts with the same first id are one conversation
    #[arg(long)]
    release: bool,
    /// Draw the hit ratio over the capacities into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

/// One capacity's result.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub capacity_blocks: u64,
    pub hit_ratio: f64,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<Verdict> {
    let length = u32::try_from(arguments.block_size).ok().filter(|n| (4096..=64 << 20).contains(n));
    let length = length.context("--block-size must be from 4KiB to 64MiB")?;
    let prompts = read(&arguments.trace)?;
    let blocks: usize = prompts.iter().map(Vec::len).sum();
    let lasts = prompts.iter().enumerate().filter(|_| arguments.release);
    let lasts: Map<_, _> = lasts.map(|(at, prompt)| (prompt.first(), at)).collect();
    let mut capacities = arguments.capacity_blocks.clone();
    capacities.sort_unstable();
    capacities.dedup();
    let (mut points, mut results) = (Vec::new(), Vec::new());
    for capacity_blocks in capacities {
        let Arguments { shards, flash, .. } = *arguments;
        let mut node = BareNode::new(Shape { capacity_blocks, shards, length, is_flash: flash })?;
        let hits: usize = (0..)
            .zip(&prompts)
            .map(|(at, prompt)| play(&mut node, prompt, lasts.get(&prompt.first()) == Some(&at)))
            .sum();
        let hit_ratio = rounded(hits as f64 / blocks.max(1) as f64);
        points.push(Point { capacity_blocks, hit_ratio });
        let mut result =
            json!({"capacity_blocks": capacity_blocks, "hit_blocks": hits, "hit_ratio": hit_ratio});
        if let Some(amplification) = node.write_amplification() {
            result["write_amplification"] = json!(rounded(amplification));
            result["bytes_written_per_request"] =
                json!(node.device_bytes_written() / prompts.len() as u64);
            result["drive_amplification"] = json!(node.drive_amplification().map(rounded));
        }
        results.push(result);
    }
    if let Some(path) = &arguments.svg {
        let title = arguments.trace.file_name().unwrap_or_default().to_string_lossy();
        let drawn = std::fs::write(path, curve::draw(&title, &points));
        drawn.with_context(|| format!("cannot write {path:?}"))?;
    }
    // With several capacities, the fields at the top are those of the largest.
    let mut fields = results.last().cloned().unwrap_or_default();
    fields["requests"] = json!(prompts.len());
    fields["blocks"] = json!(blocks);
    if results.len() > 1 {
        fields["curve"] = Value::Array(results);
    }
    Ok(Verdict { fields, failures: Vec::new() })
}

pub fn read(path: &Path) -> anyhow::Result<Vec<Vec<BlockId>>> {
    let keys = KeySpace::new(CacheIdentity::opaque(TENANT, "replay"))?;
    let (mut trace, mut prompts) = (Trace::open(path)?, Vec::new());
    while let Some(names) = trace.next_request()? {
        prompts.push(chain(&keys, &names));
    }
    ensure!(!prompts.is_empty(), "trace {path:?} has no requests");
    Ok(prompts)
}

/// Loads the leading run of cached blocks, and stores the rest.
fn play(node: &mut BareNode, prompt: &[BlockId], is_released: bool) -> usize {
    node.pass_time();
    let hits = prompt.iter().take_while(|id| node.run(Op::Get, id) == Status::Ok).count();
    prompt[hits..].iter().for_each(|id| _ = node.run(Op::Put, id));
    prompt.iter().filter(|_| is_released).for_each(|id| _ = node.run(Op::Release, id));
    hits
}

pub fn rounded(ratio: f64) -> f64 {
    (ratio * 10_000.0).round() / 10_000.0
}
