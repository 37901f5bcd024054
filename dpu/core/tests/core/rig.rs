//! A shard with a real arena, driven by hand so that a test can stop a transfer half-way.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use kvdock_core::{Action, Cursor, InFlightId, LinkId, LinkMode, MemoryPlan, SessionHandle};
use kvdock_core::{ArenaRange, Rejected, Shard, ShardConfig, TenantConfig, TransferEnd};
use kvdock_proto::{BlockKey, CacheIdentity, Checksummer, CredentialId, Hello, Item, Limits};
use kvdock_proto::{
    Message, Op, Refusal, RefusalCode, RequestHead, Resume, SaltTag, Status, Token,
};
use kvdock_proto::{Route, Routes, VERSION, Welcome};

pub const PAGE: u32 = 4096;
pub const TENANTS: [&str; 2] = ["a", "b"];

pub fn token(tenant: usize) -> Token {
    Token::new(TENANTS[tenant], [7; 32]).unwrap()
}

pub fn credential(tenant: usize) -> CredentialId {
    token(tenant).id()
}

/// Two tenants that share `pages` times 4 KiB, with no guarantee and no cap.
pub fn config(pages: u16) -> ShardConfig {
    let tenant = |n: usize| TenantConfig::new(TENANTS[n], [credential(n)]);
    let config = ShardConfig::new(MemoryPlan::of_pages(pages.into()), vec![tenant(0), tenant(1)]);
    ShardConfig { reservations_per_tenant: 64, ..config }
}

pub fn table(epoch: u64) -> Arc<Routes> {
    let route = Route { name: "a".into(), address: "a:1".into(), weight: 1, is_down: false };
    Arc::new(Routes { epoch, nodes: vec![route], ..Routes::default() })
}

pub fn key(name: u64) -> BlockKey {
    let mut key = BlockKey::default();
    fastrand::Rng::with_seed(name).fill(&mut key.0);
    key
}

#[derive(Clone, Debug)]
pub struct Block {
    pub item: Item,
    pub bytes: Vec<u8>,
}

/// A block whose bytes follow from its name and `version`.
pub fn block_version(name: u64, length: u32, version: u64) -> Block {
    let mut bytes = vec![0; length as usize];
    fastrand::Rng::with_seed(name ^ (version << 32)).fill(&mut bytes);
    let mut checksummer = Checksummer::new(&key(name), length);
    checksummer.update(&bytes);
    Block { item: Item { length, checksum: checksummer.finish(), ..Item::new(key(name)) }, bytes }
}

/// A block of one page.
pub fn block(name: u64) -> Block {
    block_version(name, PAGE, 0)
}

impl Block {
    pub fn with_salt(&self, cache_salt: &str) -> Self {
        let key = SaltTag::of_salt(cache_salt.as_bytes()).put_in(self.item.key);
        let mut checksummer = Checksummer::new(&key, self.item.length);
        checksummer.update(&self.bytes);
        let item = Item { key, checksum: checksummer.finish(), ..self.item };
        Self { item, bytes: self.bytes.clone() }
    }

    pub fn with_generation(&self, generation: u64) -> Self {
        Self { item: Item { generation, ..self.item }, bytes: self.bytes.clone() }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Host {
    pub tenant: usize,
    pub link: LinkId,
    pub handle: SessionHandle,
    pub welcome: Welcome,
    next_id: u64,
}

impl Host {
    /// The head of a new request, with every earlier one answered.
    pub fn head(&mut self, op: Op) -> RequestHead {
        self.next_id += 1;
        let reserve_ms = if op == Op::Reserve { 5000 } else { 0 };
        let (id, epoch) = (self.next_id, self.welcome.epoch);
        let (budget_ms, namespace, flag) = (2000, 0, false);
        RequestHead { id, ack_watermark: id, epoch, budget_ms, reserve_ms, namespace, op, flag }
    }
}

/// A request that the shard has taken in.
#[derive(Debug)]
pub struct Started {
    pub action: Action,
    pub blocks: Vec<Block>,
}

impl Started {
    pub fn in_flight(&self) -> InFlightId {
        match self.action {
            Action::Receive(id)
            | Action::Send(id)
            | Action::Recheck(id)
            | Action::Reply(id)
            | Action::Wait(id) => id,
            Action::Close(cause) => panic!("closed: {cause}"),
        }
    }
}

pub struct Rig {
    pub shard: Shard,
    pub arena: Vec<u8>,
    pub clock: u64,
    closed: Vec<(LinkId, RefusalCode)>,
    links: usize,
}

impl Rig {
    pub fn new(config: ShardConfig) -> Self {
        let arena = vec![0; usize::try_from(config.driver_bytes()).unwrap()];
        let mut shard = Shard::new(config);
        shard.handle_time(0);
        Self { shard, arena, clock: 0, closed: Vec::new(), links: 0 }
    }

    /// A rig, and a host of tenant 0.
    pub fn with_host(config: ShardConfig) -> (Self, Host) {
        let mut rig = Self::new(config);
        let host = rig.connect(0);
        (rig, host)
    }

    pub fn connect(&mut self, tenant: usize) -> Host {
        self.try_connect(tenant, None).unwrap()
    }

    pub fn resume(&mut self, old: &Host) -> Host {
        Host { next_id: old.next_id, ..self.try_connect(old.tenant, Some(old)).unwrap() }
    }

    pub fn try_connect(&mut self, tenant: usize, old: Option<&Host>) -> Result<Host, Refusal> {
        let hello = Hello {
            min_version: VERSION,
            max_version: VERSION,
            shard: 0,
            credential: credential(tenant),
            nonce: [0; 32],
            limits: Limits::WIDEST,
            resume: old.map(|old| Resume {
                incarnation: old.welcome.incarnation,
                session: old.welcome.session,
            }),
        };
        self.links += 1;
        let link = LinkId(self.links);
        let (handle, welcome) = self.shard.handle_link_up(link, LinkMode::NodeInitiated, &hello)?;
        self.shard.handle_register(handle, 0, &CacheIdentity::opaque(TENANTS[tenant], "model"));
        Ok(Host { tenant, link, handle, welcome, next_id: 0 })
    }

    /// Lets `ms` pass, a tick at a time.
    pub fn pass(&mut self, ms: u64) {
        for _ in 0..ms.div_ceil(Shard::TICK_MS) {
            self.clock += Shard::TICK_MS;
            self.shard.handle_time(self.clock);
        }
    }

    pub fn work(&mut self) {
        while self.shard.has_work() {
            self.shard.work(&mut self.arena);
        }
    }

    /// Why the shard closed the host's link, if it did.
    pub fn closed(&mut self, host: &Host) -> Option<RefusalCode> {
        assert_eq!(self.next_action(), None);
        self.closed.iter().find(|(link, _)| *link == host.link).map(|&(_, cause)| cause)
    }

    pub fn next_action(&mut self) -> Option<Action> {
        loop {
            match self.shard.poll_action()? {
                (link, Action::Close(cause)) => self.closed.push((link, cause)),
                (_, action) => return Some(action),
            }
        }
    }

    /// Waits for memory if need be.
    pub fn start(&mut self, host: &Host, head: RequestHead, blocks: &[Block]) -> Started {
        let items: Vec<Item> = blocks.iter().map(|block| block.item).collect();
        while let Err(refusal) = self.shard.handle_request(host.handle, head, &items) {
            assert_eq!(refusal, Rejected::Backpressure);
            self.pass(100);
        }
        Started { action: self.next_action().unwrap(), blocks: blocks.to_vec() }
    }

    pub fn begin(&mut self, host: &mut Host, op: Op, blocks: &[Block]) -> Started {
        let head = host.head(op);
        self.start(host, head, blocks)
    }

    pub fn ranges(&self, started: &Started) -> Vec<ArenaRange> {
        let mut cursor = Cursor::default();
        let next = || self.shard.next_range(started.in_flight(), &mut cursor, u32::MAX);
        std::iter::from_fn(next).collect()
    }

    /// Does the copying, as a DMA engine would whether or not anyone still waits for it.
    pub fn move_bytes(&mut self, started: &mut Started) {
        for range in self.ranges(started) {
            let start = range.arena.unwrap();
            let node = &mut self.arena[as_usize(start..start + u64::from(range.length))];
            let host = &mut started.blocks[range.item].bytes[range.offset as usize..][..node.len()];
            match started.action {
                Action::Receive(_) => node.copy_from_slice(host),
                _ => host.copy_from_slice(node),
            }
        }
    }

    /// Ends the request. Gives the reply's items with the host's buffers, unless no reply comes.
    pub fn end(&mut self, mut started: Started, end: TransferEnd) -> Option<Vec<Block>> {
        let id = started.in_flight();
        match started.action {
            Action::Reply(_) => {}
            Action::Recheck(_) => {
                self.shard.handle_recheck(id, &self.arena);
                self.next_action()?;
            }
            _ => {
                self.move_bytes(&mut started);
                self.shard.handle_transfer_end(id, end);
                self.next_action()?;
            }
        }
        let Message::Reply(_, items) = self.shard.reply(id) else { unreachable!() };
        for (block, item) in started.blocks.iter_mut().zip(items) {
            block.item = *item;
        }
        self.shard.handle_replied(id);
        Some(started.blocks)
    }

    pub fn finish(&mut self, started: Started) -> Vec<Block> {
        self.end(started, TransferEnd::Complete).unwrap()
    }

    pub fn send(&mut self, host: &Host, head: RequestHead, blocks: &[Block]) -> Vec<Block> {
        let started = self.start(host, head, blocks);
        self.finish(started)
    }

    /// Runs one operation on one block.
    pub fn run(&mut self, host: &mut Host, op: Op, block: &Block) -> Item {
        let head = host.head(op);
        self.send(host, head, std::slice::from_ref(block))[0].item
    }

    pub fn status(&mut self, host: &mut Host, op: Op, block: &Block) -> Status {
        self.run(host, op, block).status
    }

    pub fn reserve(&mut self, host: &mut Host, block: &Block, reserve_ms: u32) -> Item {
        let head = RequestHead { reserve_ms, ..host.head(Op::Reserve) };
        self.send(host, head, std::slice::from_ref(block))[0].item
    }

    /// Starts a read that has all the time it may, so the block stays pinned until that is finished.
    pub fn pin(&mut self, host: &mut Host, block: &Block) -> Started {
        let head = RequestHead { budget_ms: u32::MAX, ..host.head(Op::Get) };
        self.start(host, head, &[blank(block)])
    }

    /// Stores the one-page blocks with these names.
    pub fn fill(&mut self, host: &mut Host, names: Range<u64>) {
        for name in names {
            assert_eq!(self.status(host, Op::Put, &block(name)), Status::Ok);
        }
    }

    /// The bytes that a get of `block` brings.
    pub fn load(&mut self, host: &mut Host, block: &Block) -> Result<Vec<u8>, Status> {
        let head = host.head(Op::Get);
        let got = self.send(host, head, &[blank(block)]).remove(0);
        if got.item.status == Status::Ok { Ok(got.bytes) } else { Err(got.item.status) }
    }

    pub fn stats(&self, tenant: usize) -> BTreeMap<String, u64> {
        self.shard.stats(tenant).into_iter().collect()
    }

    pub fn stat(&self, tenant: usize, name: &str) -> u64 {
        self.stats(tenant).get(name).copied().unwrap_or(0)
    }

    /// Every item that came in has been counted once.
    pub fn assert_counts_add_up(&self, tenant: usize) {
        let stats = self.stats(tenant);
        let is_outcome = |name: &str| name.contains('.') && !name.starts_with("closed.");
        let outcomes: u64 = stats.iter().filter(|(name, _)| is_outcome(name)).map(|s| s.1).sum();
        let placed = outcomes + stats["items_replayed"] + stats["items_moving"];
        assert_eq!(stats["items_received"], placed, "{stats:?}");
    }

    pub fn assert_at_rest(&self, tenant: usize) {
        self.assert_counts_add_up(tenant);
        for gauge in ["pinned_bytes", "quarantined_bytes", "items_moving", "holds"] {
            assert_eq!(self.stat(tenant, gauge), 0, "{gauge}");
        }
    }
}

/// A destination for `block`.
pub fn blank(block: &Block) -> Block {
    Block { item: block.item, bytes: vec![0; block.bytes.len()] }
}

pub fn statuses(blocks: &[Block]) -> Vec<Status> {
    blocks.iter().map(|block| block.item.status).collect()
}

pub fn as_usize(range: Range<u64>) -> Range<usize> {
    usize::try_from(range.start).unwrap()..usize::try_from(range.end).unwrap()
}
