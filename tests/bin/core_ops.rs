//! Runs one of the core's hot operations on a full shard, for callgrind to count.
//!
//! Only `counted` is to be counted. No payload moves. It prints how many blocks that handled.

use anyhow::{Context, bail, ensure};
use clap::{Parser, ValueEnum};
use kvdock_core::{Action, Cursor, LinkId, LinkMode, MemoryPlan, SessionHandle};
use kvdock_core::{Shard, ShardConfig, TenantConfig, TransferEnd};
use kvdock_proto::{BlockKey, CacheIdentity, Checksum, Hello, Item, Limits, Message, Op};
use kvdock_proto::{RequestHead, Status, Token, VERSION};

const BLOCK: u32 = 64 << 10;
const CAPACITY: u32 = 16_384;
const COUNTED: u64 = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Work {
    /// 256 blocks a request, all present
    Lookup,
    /// 256 blocks a request, all absent
    LookupMiss,
    /// 16 blocks a request
    Get,
    /// 16 blocks a request, each committed and evicting another
    Put,
}

#[derive(Debug, Parser)]
struct Arguments {
    #[arg(value_enum)]
    work: Work,
}

struct Host {
    shard: Shard,
    session: SessionHandle,
    requests: u64,
}

impl Host {
    fn new() -> anyhow::Result<Self> {
        let credential = Token::new("a", [0; 32])?.id();
        let tenant = TenantConfig::new("a", [credential]);
        let memory = MemoryPlan::of_pages(CAPACITY * (BLOCK / 4096));
        let mut shard = Shard::new(ShardConfig::new(memory, vec![tenant]));
        let hello = Hello {
            min_version: VERSION,
            max_version: VERSION,
            shard: 0,
            credential,
            nonce: [0; 32],
            limits: Limits::WIDEST,
            resume: None,
        };
        let link = shard.handle_link_up(LinkId(0), LinkMode::NodeInitiated, &hello);
        let (session, _) = link.ok().context("the shard refused the session")?;
        shard.handle_register(session, 0, &CacheIdentity::opaque("a", "model"));
        Ok(Self { shard, session, requests: 0 })
    }

    /// Takes one request through to its reply, and gives the items' statuses to `visit`.
    fn run(&mut self, op: Op, items: &[Item], visit: impl FnMut(Status)) -> anyhow::Result<()> {
        self.requests += 1;
        let (id, ack_watermark, epoch, budget_ms) = (self.requests, self.requests, 1, 1000);
        let (reserve_ms, namespace, flag) = (0, 0, false);
        let head =
            RequestHead { id, ack_watermark, epoch, budget_ms, reserve_ms, namespace, op, flag };
        ensure!(self.shard.handle_request(self.session, head, items).is_ok(), "it was refused");
        loop {
            match self.shard.poll_action().context("the shard did not reply")?.1 {
                Action::Receive(id) | Action::Send(id) => {
                    let mut cursor = Cursor::default();
                    while self.shard.next_range(id, &mut cursor, u32::MAX).is_some() {}
                    self.shard.handle_transfer_end(id, TransferEnd::Complete);
                }
                Action::Reply(id) => {
                    if let Message::Reply(_, items) = self.shard.reply(id) {
                        items.iter().map(|item| item.status).for_each(visit);
                    }
                    self.shard.handle_replied(id);
                    return Ok(());
                }
                other => bail!("the shard asked for {other:?}"),
            }
        }
    }
}

fn items(names: impl Iterator<Item = u64>) -> Vec<Item> {
    let item = |name| {
        let mut key = BlockKey::default();
        fastrand::Rng::with_seed(name).fill(&mut key.0);
        Item { length: BLOCK, checksum: Checksum { value: 0, algorithm: 1 }, ..Item::new(key) }
    };
    names.map(item).collect()
}

/// Gives how many items had the status `expected`.
#[inline(never)]
fn counted(host: &mut Host, op: Op, items: &[Item], expected: Status) -> anyhow::Result<usize> {
    let mut count = 0;
    for batch in items.chunks(if op == Op::Lookup { 256 } else { 16 }) {
        host.run(op, batch, |status| count += usize::from(status == expected))?;
    }
    Ok(count)
}

fn main() -> anyhow::Result<()> {
    let Arguments { work } = Arguments::parse();
    let mut host = Host::new()?;
    // Several times over, so that the policy's history is in use too.
    let stored = 4 * u64::from(CAPACITY);
    for batch in items(0..stored).chunks(16) {
        host.run(Op::Put, batch, drop)?;
    }
    let (mut present, new) = (items(stored - COUNTED..stored), items(stored..stored + COUNTED));
    fastrand::Rng::with_seed(0).shuffle(&mut present);
    let (op, items, expected) = match work {
        Work::Lookup => (Op::Lookup, present, Status::Ok),
        Work::LookupMiss => (Op::Lookup, new, Status::Absent),
        Work::Get => (Op::Get, present, Status::Ok),
        Work::Put => (Op::Put, new, Status::Ok),
    };
    let count = counted(&mut host, op, &items, expected)?;
    ensure!(count == items.len(), "only {count} of {} blocks were {expected:?}", items.len());
    println!("{count}");
    Ok(())
}
