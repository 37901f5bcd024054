//! What the targets have in common.

use arbitrary::Arbitrary;
use kvdock_core::{MemoryPlan, Shard, ShardConfig, TenantConfig};
use kvdock_proto::{BlockKey, Checksum, HEADER_LEN, Item, Message, Op, RequestHead, Status, Token};

pub const TENANTS: [&str; 2] = ["a", "b"];

pub fn token(tenant: usize) -> Token {
    Token::new(TENANTS[tenant], [7; 32]).unwrap()
}

pub fn config() -> ShardConfig {
    let tenant = |number: usize| TenantConfig {
        guaranteed: 8192,
        cap: 30_000 << number,
        ..TenantConfig::new(TENANTS[number], [token(number).id()])
    };
    let config = ShardConfig::new(MemoryPlan::of_pages(12), vec![tenant(0), tenant(1)]);
    ShardConfig {
        reservations_per_tenant: 4,
        max_in_flight: 4,
        max_sessions: 4,
        longest_pin_ms: 2000,
        ..config
    }
}

/// Once every transfer has ended and every hold has lapsed, nothing may be pinned.
pub fn assert_nothing_leaks(shard: &mut Shard) {
    (0..5).for_each(|step| shard.handle_time(step * 1000));
    for tenant in 0..TENANTS.len() {
        assert!(shard.stats(tenant).contains(&("pinned_bytes".into(), 0)));
    }
}

/// Small fields, so that the fuzzer finds values that meet.
#[derive(Arbitrary, Debug)]
pub struct Request {
    id: u8,
    ack_watermark: u8,
    epoch: u8,
    op: u8,
    reserve_ms: u8,
    flags: (bool, bool),
    items: Vec<(u8, u8, u16, u8)>,
}

impl Request {
    pub fn head(&self) -> RequestHead {
        RequestHead {
            id: self.id.into(),
            ack_watermark: self.ack_watermark.into(),
            epoch: u64::from(self.epoch) + 1,
            budget_ms: 500,
            reserve_ms: self.reserve_ms.into(),
            namespace: self.flags.0.into(),
            op: Op::ALL[usize::from(self.op) % Op::ALL.len()],
            flag: self.flags.1,
        }
    }

    pub fn items(&self) -> Vec<Item> {
        let item = |&(key, generation, length, status): &(u8, u8, u16, u8)| Item {
            generation: generation.into(),
            length: length.into(),
            depth: key.into(),
            checksum: Checksum { value: 0, algorithm: 1 },
            status: Status::ALL[usize::from(status) % Status::ALL.len()],
            ..Item::new(BlockKey([key % 16; 32]))
        };
        self.items.iter().map(item).collect()
    }
}

/// A message's frame with some bytes changed, and its CRC made right so that the edits get past it.
pub fn edited(message: &Message<'_>, edits: &[(u16, u8)]) -> Vec<u8> {
    let mut frame = Vec::new();
    message.encode(&mut frame);
    for &(at, byte) in edits {
        let at = usize::from(at) % frame.len();
        frame[at] = byte;
    }
    let crc = crc32fast::hash(&[&frame[..12], &frame[HEADER_LEN..]].concat());
    frame[12..HEADER_LEN].copy_from_slice(&crc.to_le_bytes());
    frame
}
