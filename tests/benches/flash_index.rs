//! What the flash index costs as it grows: memory, the time of a lookup, the time of a start, and the
//! longest turn of a purge.
//!
//! The device is in memory and keeps tables alone, so a start's time leaves its reads out.

use std::collections::HashMap;
use std::process::Command;
use std::time::{Duration, Instant};

use kvdock_core::flash::{FlashConfig, INDEX_BYTES_PER_BLOCK, IoKind, Label, PAGE};
use kvdock_core::{Action, LinkId, LinkMode, Memory, MemoryPlan, SessionHandle};
use kvdock_core::{Shard, ShardConfig, TenantConfig, TransferEnd};
use kvdock_proto::{BlockKey, CacheIdentity, Checksum, Hello, Item, Limits, Message, Op};
use kvdock_proto::{RequestHead, Status, Token, VERSION};

const BATCH: u64 = 256;
const LOOKUP_BATCHES: u64 = 4000;

type Device = HashMap<u64, Vec<u8>>;

struct Node {
    shard: Shard,
    session: SessionHandle,
    memory: Vec<u8>,
    arena_bytes: u64,
    requests: u64,
}

impl Node {
    fn start(entries: u64, device: &mut Device) -> Self {
        let credential = Token::new("a", [0; 32]).unwrap().id();
        let tenant = TenantConfig::new("a", [credential]);
        let flash = Some(FlashConfig {
            devices: vec![Label::new([1; 16], entries * 8 * PAGE, 1)],
            index_bytes: entries * INDEX_BYTES_PER_BLOCK,
            ..FlashConfig::default()
        });
        let generations = if device.is_empty() { 1 } else { 1 << 40 }..u64::MAX;
        let config = ShardConfig::new(MemoryPlan::of_pages(2048), vec![tenant]);
        let config = ShardConfig { flash, generations, reservations_per_tenant: 1, ..config };
        let memory = vec![0; config.driver_bytes().try_into().unwrap()];
        let (arena_bytes, mut shard) = (config.memory.arena_bytes(), Shard::new(config));
        let hello = Hello {
            min_version: VERSION,
            max_version: VERSION,
            shard: 0,
            credential,
            nonce: [0; 32],
            limits: Limits::WIDEST,
            resume: None,
        };
        let session = shard.handle_link_up(LinkId(0), LinkMode::NodeInitiated, &hello).unwrap().0;
        shard.handle_register(session, 0, &CacheIdentity::opaque("a", "model"));
        let mut node = Self { shard, session, memory, arena_bytes, requests: 0 };
        node.settle(device);
        node
    }

    /// Gives the longest turn.
    fn settle(&mut self, device: &mut Device) -> Duration {
        let mut longest = Duration::ZERO;
        loop {
            let started = Instant::now();
            self.shard.work(&mut self.memory);
            let has_ended = self.run_flash(device);
            longest = longest.max(started.elapsed());
            if !has_ended && !self.shard.has_work() {
                return longest;
            }
        }
    }

    /// Ends the I/O that has been started. False if there was none.
    fn run_flash(&mut self, device: &mut Device) -> bool {
        let started: Vec<_> =
            std::iter::from_fn(|| self.shard.poll_flash(&mut self.memory)).collect();
        let has_any = !started.is_empty();
        for io in started {
            let staged = io.pieces.into_iter().filter(|piece| piece.start >= self.arena_bytes);
            let pages = staged.flat_map(|piece| piece.start / PAGE..piece.end / PAGE);
            for (number, page) in (io.offset / PAGE..).zip(pages) {
                let bytes = self.memory.bytes_mut(page * PAGE..(page + 1) * PAGE);
                match (io.kind, device.get(&number)) {
                    (IoKind::Write, _) => drop(device.insert(number, bytes.into())),
                    (_, Some(stored)) => bytes.copy_from_slice(stored),
                    (_, None) => bytes.fill(0),
                }
            }
            self.shard.handle_flash_end(io.id, true, &mut self.memory);
        }
        has_any
    }

    /// How many of the items succeed.
    fn run(&mut self, op: Op, items: &[Item]) -> usize {
        self.requests += 1;
        let (id, ack_watermark, epoch, budget_ms) = (self.requests, self.requests, 1, 1000);
        let (reserve_ms, namespace, flag) = (0, 0, false);
        let head =
            RequestHead { id, ack_watermark, epoch, budget_ms, reserve_ms, namespace, op, flag };
        self.shard.handle_request(self.session, head, items).unwrap();
        loop {
            match self.shard.poll_action().unwrap().1 {
                Action::Receive(id) => self.shard.handle_transfer_end(id, TransferEnd::Complete),
                Action::Reply(id) => {
                    let Message::Reply(_, items) = self.shard.reply(id) else { unreachable!() };
                    let done = items.iter().filter(|item| item.status == Status::Ok).count();
                    self.shard.handle_replied(id);
                    return done;
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

fn items(names: impl Iterator<Item = u64>) -> Vec<Item> {
    let item = |name| {
        let mut key = BlockKey::default();
        fastrand::Rng::with_seed(name).fill(&mut key.0);
        Item { length: 1, checksum: Checksum { value: 0, algorithm: 1 }, ..Item::new(key) }
    };
    names.map(item).collect()
}

fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.split_whitespace().next().unwrap().parse::<u64>().unwrap() * 1024
}

/// Each size has a process of its own, since the allocator keeps what an earlier one freed.
fn main() {
    if let Some(entries) = std::env::args().nth(1).and_then(|number| number.parse().ok()) {
        return measure(entries);
    }
    println!(
        "   entries  bytes each  lookup ns (least to most)    table bytes each  start ns each  longest turn of a purge, us"
    );
    for entries in ["1000000", "3000000", "14000000"] {
        let child = Command::new(std::env::current_exe().unwrap()).arg(entries).status();
        assert!(child.unwrap().success());
    }
}

fn measure(entries: u64) {
    let mut device = Device::new();
    let mut node = Node::start(entries, &mut device);
    // Twice over, so that the history is in use too.
    for first in (0..2 * entries / BATCH).map(|batch| batch * BATCH) {
        node.run(Op::Put, &items(first..first + BATCH));
        node.settle(&mut device);
    }
    node.shard.save_all();
    node.settle(&mut device);
    let with_index = resident_bytes() - node.arena_bytes;
    drop(node);
    let each = (with_index - resident_bytes()) as f64 / entries as f64;

    let started = Instant::now();
    let mut node = Node::start(entries, &mut device);
    let (start, (blocks, read)) = (started.elapsed(), node.shard.recovered());
    let recent = 2 * entries - entries * 8 / 10..2 * entries - BATCH;
    let mut round = || {
        let names = (0..LOOKUP_BATCHES * BATCH).map(|_| fastrand::u64(recent.clone()));
        let (items, started) = (items(names), Instant::now());
        let hits: usize = items.chunks(256).map(|items| node.run(Op::Lookup, items)).sum();
        assert_eq!(hits, items.len());
        started.elapsed().as_nanos() / items.len() as u128
    };
    let mut times = [(); 5].map(|()| round());
    times.sort_unstable();
    let lookup = format!("{} ({} to {})", times[2], times[0], times[4]);
    let (read, start) = (read / blocks, start.as_nanos() / u128::from(blocks));
    let purged = TenantConfig { salt: 1, ..node.shard.tenants()[0].clone() };
    node.shard.set_tenant(purged);
    let turn = node.settle(&mut device).as_micros();
    assert_eq!(node.shard.recovered().0, 0);
    println!("{entries:>10}  {each:>10.1}  {lookup:>25}  {read:>18}  {start:>13}  {turn:>27}");
}
