//! Real shards with no links and no payloads, and flash that answers at once.

use std::ops::Range;

use anyhow::{Context, ensure};
use kvdock_core::flash::{FlashConfig, INDEX_BYTES_PER_BLOCK, IoKind, Label, PAGE, PAGE_LEN};
use kvdock_core::{Action, Cursor, LinkId, LinkMode, Memory, MemoryPlan, Rejected, SessionHandle};
use kvdock_core::{Shard, ShardConfig, TenantConfig, TransferEnd};
use kvdock_proto::counters::Counter;
use kvdock_proto::{BlockId, CacheIdentity, Checksummer, Hello, Item, Limits};
use kvdock_proto::{Message, Op, RequestHead, Status, Token, VERSION};

use crate::Map;
use crate::erase_blocks::EraseBlocks;
use crate::node::narrow;

pub const TENANT: &str = "replay";
/// With flash, each shard's DRAM holds so many blocks.
const DRAM_BLOCKS: u64 = 16;
/// The index has so many entries for each block, as a card's has by default with 2 MiB blocks.
const ENTRIES_PER_BLOCK: u64 = 2;
const MS_PER_PROMPT: u64 = 10;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub capacity_blocks: u64,
    pub shards: u16,
    pub length: u32,
    pub is_flash: bool,
}

/// Only the pages that the core has written to exist. Every payload is zeros.
#[derive(Debug, Default)]
struct Sparse {
    pages: Map<u64, Vec<u8>>,
    zeros: Vec<u8>,
}

impl Memory for Sparse {
    fn bytes(&self, range: Range<u64>) -> &[u8] {
        let (page, within) = (self.pages.get(&(range.start / PAGE)), within_page(range));
        page.and_then(|page| page.get(within.clone())).unwrap_or(&self.zeros[..within.len()])
    }

    fn bytes_mut(&mut self, range: Range<u64>) -> &mut [u8] {
        let page = self.pages.entry(range.start / PAGE).or_insert_with(|| vec![0; PAGE_LEN]);
        &mut page[within_page(range)]
    }
}

#[allow(clippy::cast_possible_truncation)] // Both are at most a block.
fn within_page(range: Range<u64>) -> Range<usize> {
    let start = range.start % PAGE;
    start as usize..(start + range.end - range.start) as usize
}

#[derive(Debug)]
struct Part {
    shard: Shard,
    session: SessionHandle,
    memory: Sparse,
}

#[derive(Debug)]
pub struct BareNode {
    shape: Shape,
    parts: Vec<Part>,
    device: Sparse,
    device_bytes_written: u64,
    erase_blocks: Option<EraseBlocks>,
    requests: u64,
    clock: u64,
}

impl BareNode {
    pub fn new(shape: Shape) -> anyhow::Result<Self> {
        let Shape { capacity_blocks, shards, length, is_flash } = shape;
        let (each, block_pages) =
            (capacity_blocks / u64::from(shards), u64::from(length).div_ceil(PAGE));
        let least = if is_flash { 4 * DRAM_BLOCKS } else { 2 };
        ensure!(
            each >= least,
            "a shard needs {least} blocks; raise the capacity or lower --shards"
        );
        let pages = if is_flash { DRAM_BLOCKS } else { each } * block_pages;
        let memory = (pages * PAGE <= MemoryPlan::MAX).then(|| pages.try_into().ok()).flatten();
        let memory = memory.context("a shard would pass 512 GiB; raise --shards")?;
        let size = capacity_blocks * u64::from(length);
        let flash = is_flash.then(|| FlashConfig {
            devices: vec![Label::new([0; 16], size, shards)],
            index_bytes: ENTRIES_PER_BLOCK * each * INDEX_BYTES_PER_BLOCK,
            ..FlashConfig::default()
        });
        let credential = Token::new(TENANT, [0; 32])?.id();
        let tenant = TenantConfig::new(TENANT, [credential]);
        let config = ShardConfig::new(MemoryPlan::of_pages(memory), vec![tenant]);
        let config = ShardConfig { shards, flash, reservations_per_tenant: 1, ..config };
        let part = |shard| {
            let hello = Hello {
                min_version: VERSION,
                max_version: VERSION,
                shard,
                credential,
                nonce: [0; 32],
                limits: Limits::WIDEST,
                resume: None,
            };
            let mut shard = Shard::new(ShardConfig { shard, ..config.clone() });
            let (session, _) = shard.handle_link_up(LinkId(0), LinkMode::NodeInitiated, &hello)?;
            shard.handle_register(session, 0, &CacheIdentity::opaque(TENANT, "replay"));
            let memory =
                Sparse { zeros: vec![0; PAGE_LEN.max(length as usize)], ..Sparse::default() };
            anyhow::Ok(Part { shard, session, memory })
        };
        let (parts, device) = ((0..shards).map(part).collect::<Result<_, _>>()?, Sparse::default());
        let erase_blocks =
            is_flash.then(|| EraseBlocks::new(narrow(size / PAGE), narrow(block_pages))).flatten();
        Ok(Self {
            shape,
            parts,
            device,
            device_bytes_written: 0,
            erase_blocks,
            requests: 0,
            clock: 0,
        })
    }

    pub fn pass_time(&mut self) {
        self.clock += MS_PER_PROMPT;
        for number in 0..self.parts.len() {
            self.parts[number].shard.handle_time(self.clock);
            self.run_flash(number);
        }
    }

    pub fn run(&mut self, op: Op, id: &BlockId) -> Status {
        self.requests += 1;
        let head = RequestHead {
            id: self.requests,
            ack_watermark: self.requests,
            epoch: 1,
            budget_ms: 1000,
            reserve_ms: 0,
            namespace: 0,
            op,
            flag: false,
        };
        let length = self.shape.length;
        // Only what is read from flash is checked.
        let mut checksum = Checksummer::new(&id.key(), length);
        if self.shape.is_flash && op == Op::Put {
            checksum.update(&self.parts[0].memory.zeros[..length as usize]);
        }
        let checksum = checksum.finish();
        let item = Item { length, checksum, depth: id.depth(), ..Item::new(id.key()) };
        let number = usize::from(item.key.shard(self.shape.shards));
        while let Part { shard, session, .. } = &mut self.parts[number]
            && shard.handle_request(*session, head, &[item]) == Err(Rejected::Backpressure)
        {
            self.run_flash(number);
        }
        let mut status = Status::Aborted;
        while let Some((_, action)) = self.parts[number].shard.poll_action() {
            let Part { shard, memory, .. } = &mut self.parts[number];
            match action {
                Action::Receive(id) => {
                    let mut cursor = Cursor::default();
                    while let Some(range) = shard.next_range(id, &mut cursor, u32::MAX) {
                        let start = range.arena.filter(|_| self.shape.is_flash);
                        let pages = start
                            .map(|at| at / PAGE..(at + u64::from(range.length)).div_ceil(PAGE));
                        pages
                            .into_iter()
                            .flatten()
                            .for_each(|page| drop(memory.pages.remove(&page)));
                    }
                    shard.handle_transfer_end(id, TransferEnd::Complete);
                }
                Action::Send(id) => shard.handle_transfer_end(id, TransferEnd::Complete),
                Action::Reply(id) => {
                    if let Message::Reply(_, [item]) = shard.reply(id) {
                        status = item.status;
                    }
                    shard.handle_replied(id);
                }
                _ => {}
            }
            self.run_flash(number);
        }
        status
    }

    pub fn device_bytes_written(&self) -> u64 {
        self.device_bytes_written
    }

    pub fn drive_amplification(&self) -> Option<f64> {
        self.erase_blocks.as_ref().map(EraseBlocks::amplification)
    }

    /// Bytes written to the device, over those of the records that were new.
    pub fn write_amplification(&self) -> Option<f64> {
        let stats = self.parts.iter().flat_map(|part| part.shard.stats(0));
        let new: u64 =
            stats.filter(|(name, _)| name == Counter::FlashWrittenBytes.name()).map(|s| s.1).sum();
        self.shape.is_flash.then(|| self.device_bytes_written as f64 / new.max(1) as f64)
    }

    fn run_flash(&mut self, number: usize) {
        let Part { shard, memory, .. } = &mut self.parts[number];
        while let Some(io) = shard.poll_flash(memory).or_else(|| {
            while shard.has_work() {
                shard.work(memory);
            }
            shard.poll_flash(memory)
        }) {
            let pages = io.pieces.iter().flat_map(|piece| piece.start / PAGE..piece.end / PAGE);
            for (on_device, in_memory) in (io.offset / PAGE..).zip(pages) {
                let (from, (to, page)) = match io.kind {
                    IoKind::Read => {
                        (self.device.pages.get(&on_device).cloned(), (&mut *memory, in_memory))
                    }
                    _ => (memory.pages.remove(&in_memory), (&mut self.device, on_device)),
                };
                match from {
                    Some(bytes) => drop(to.pages.insert(page, bytes)),
                    None => drop(to.pages.remove(&page)),
                }
                if io.kind == IoKind::Write {
                    self.device_bytes_written += PAGE;
                    self.erase_blocks.iter_mut().for_each(|drive| drive.write(narrow(on_device)));
                }
            }
            shard.handle_flash_end(io.id, true, memory);
        }
    }
}
