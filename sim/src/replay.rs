//! `kvdock-sim replay`: a trace through the real core and its eviction, with no payloads.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use kvdock_cli::trace::{Trace, chain};
use kvdock_proto::{BlockId, CacheIdentity, KeySpace, Op, Status, size};
use serde_json::{Value, json};

use crate::bare::{BareNode, Shape, TENANT};
use crate::command::Verdict;
use crate::{Map, curve, model};

const MAX_CAPACITY: u64 = 4_000_000;
const USUAL_SIZE: u64 = 256 << 10;
/// A longer block is simulated at the usual size, which is quicker and evicts the same.
const LONGEST_SIMULATED: u64 = 4 << 20;
const MAX_BLOCK_SIZE: u64 = 1 << 40;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// JSON lines, each with the `hash_ids` of one prompt's blocks
    trace: PathBuf,
    /// The node's size, up to 4,000,000. Give several, with commas, for a curve
    #[arg(long, value_name = "N", required_unless_present = "capacity", value_delimiter = ',', num_args = 1, value_parser = clap::value_parser!(u64).range(1..=MAX_CAPACITY))]
    capacity_blocks: Vec<u64>,
    /// The same in bytes, such as 100GiB,1TiB
    #[arg(long, value_name = "SIZE", value_delimiter = ',', num_args = 1, value_parser = size::parse, conflicts_with = "capacity_blocks", requires = "size")]
    capacity: Vec<u64>,
    /// The model's config.json or its folder, which gives the bytes of each hash id
    #[arg(long, value_name = "PATH", group = "size")]
    model: Option<PathBuf>,
    /// The tokens that each hash id stands for, with --model
    #[arg(long, value_name = "N", default_value_t = 512, requires = "model", value_parser = clap::value_parser!(u64).range(1..=1 << 20))]
    tokens_per_id: u64,
    /// The bytes of each KV value, with --model: 1 for an FP8 cache [default: 2]
    #[arg(long, value_name = "N", requires = "model", value_parser = clap::value_parser!(u64).range(1..=4))]
    kv_bytes: Option<u64>,
    /// Shards that the capacity is divided among
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    shards: u16,
    /// The capacity is a flash device's, overheads included, behind a little DRAM
    #[arg(long)]
    flash: bool,
    /// The bytes of each hash id [default: 256KiB]
    #[arg(long, value_name = "SIZE", value_parser = size::parse, group = "size")]
    block_size: Option<u64>,
    /// Release each conversation's last prompt. Prompts with the same first id are one conversation
    #[arg(long)]
    release: bool,
    /// Draw the hit ratio over the capacities into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

/// One capacity's result.
#[derive(Clone, Debug)]
pub struct Point {
    pub capacity_blocks: u64,
    /// The capacity in bytes, if the size of a block was given.
    pub label: String,
    pub hit_ratio: f64,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<Verdict> {
    let per_token =
        arguments.model.as_ref().map(|path| model::bytes_per_token(path, arguments.kv_bytes));
    let per_token = per_token.transpose()?;
    let given = per_token
        .map(|bytes| bytes.saturating_mul(arguments.tokens_per_id))
        .or(arguments.block_size);
    let block_size = given.unwrap_or(USUAL_SIZE);
    ensure!(
        (4096..=MAX_BLOCK_SIZE).contains(&block_size),
        "a hash id must stand for 4KiB to 1TiB; see --block-size"
    );
    let length =
        u32::try_from(if block_size > LONGEST_SIMULATED { USUAL_SIZE } else { block_size })?;
    let mut capacities = arguments.capacity_blocks.clone();
    for &bytes in &arguments.capacity {
        let (blocks, [all, each]) = (bytes / block_size, [bytes, block_size].map(size::format));
        ensure!(
            (1..=MAX_CAPACITY).contains(&blocks),
            "{all} holds {blocks} ids of {each}, and it must be 1 to 4,000,000"
        );
        capacities.push(blocks);
    }
    let prompts = read(&arguments.trace)?;
    let blocks: usize = prompts.iter().map(Vec::len).sum();
    let lasts = prompts.iter().enumerate().filter(|_| arguments.release);
    let lasts: Map<_, _> = lasts.map(|(at, prompt)| (prompt.first(), at)).collect();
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
        let capacity_bytes = given.map(|bytes| bytes * capacity_blocks);
        let label = capacity_bytes.map_or(capacity_blocks.to_string(), size::format);
        points.push(Point { capacity_blocks, label, hit_ratio });
        let mut result =
            json!({"capacity_blocks": capacity_blocks, "hit_blocks": hits, "hit_ratio": hit_ratio});
        capacity_bytes.inspect(|bytes| result["capacity_bytes"] = json!(bytes));
        if let Some(amplification) = node.write_amplification() {
            result["write_amplification"] = json!(rounded(amplification));
            result["bytes_written_per_request"] = json!(
                u128::from(node.device_bytes_written()) * u128::from(block_size)
                    / u128::from(length)
                    / prompts.len() as u128
            );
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
    per_token.inspect(|bytes| fields["bytes_per_token"] = json!(bytes));
    if results.len() > 1 {
        fields["curve"] = Value::Array(results);
    }
    Ok(Verdict { fields, failures: Vec::new() })
}

fn read(path: &Path) -> anyhow::Result<Vec<Vec<BlockId>>> {
    read_after(0, path)
}

/// The trace's prompts, each after the same `shared` blocks.
pub fn read_after(shared: usize, path: &Path) -> anyhow::Result<Vec<Vec<BlockId>>> {
    let keys = KeySpace::new(CacheIdentity::opaque(TENANT, "replay"))?;
    let (mut trace, mut prompts) = (Trace::open(path)?, Vec::new());
    while let Some(names) = trace.next_request()? {
        prompts.push(chain(&keys, &[vec![i128::MIN; shared], names].concat()));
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
