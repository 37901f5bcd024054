//! The requests that hosts make: every operation, on so few keys that they meet.

use std::sync::Arc;

use fastrand::Rng;
use kvdock::router::{Ask, Call};
use kvdock_proto::{BlockKey, CacheIdentity, Item, KeySpace, Op, SaltTag};

const KEYS: u8 = 24;
/// Those with blocks. The namespace of an erase comes after them.
pub const NAMESPACES: usize = 3;
pub const SALTS: [SaltTag; 3] = [SaltTag([1; 4]), SaltTag([2; 4]), SaltTag([3; 4])];

/// A generation that an earlier call was given.
#[derive(Clone, Copy, Debug)]
pub struct Generation {
    pub namespace: usize,
    pub item: Item,
}

/// A call before it is tied to a clock.
#[derive(Clone, Debug)]
pub struct Order {
    pub namespace: usize,
    pub op: Op,
    pub reserve_ms: u32,
    pub flag: bool,
    pub blocks: Vec<(Item, Vec<Vec<u8>>)>,
}

#[derive(Debug)]
pub struct Workload {
    /// Every tenant and namespace uses the same keys, so only the node keeps them apart.
    keys: Vec<Item>,
}

pub fn keyspaces(tenant: &str, label: &str) -> Vec<Arc<KeySpace>> {
    let identity = |number| CacheIdentity::opaque(tenant, &format!("{label} {number}"));
    let identities = (0..NAMESPACES).map(identity).chain([CacheIdentity::of_erase(tenant)]);
    identities.map(|own| Arc::new(KeySpace::new(own).expect("it is valid"))).collect()
}

impl Workload {
    pub fn new(rng: &mut Rng, longest: u32) -> Self {
        let key = |depth: u8| {
            let mut key = BlockKey::default();
            rng.fill(&mut key.0);
            let key = SALTS.get(usize::from(depth % 4)).map_or(key, |salt| salt.put_in(key));
            // Most blocks are short, since what is tested does not grow with their bytes.
            let length = match rng.u8(..12) {
                0 => 0,
                1 | 2 => rng.u32(1..=longest),
                _ => rng.u32(1..=longest.min(200)),
            };
            Item { length, depth: u32::from(depth % 6), ..Item::new(key) }
        };
        Self { keys: (0..KEYS).map(key).collect() }
    }

    /// `generations` are the caller's, newest last. One that is used up is taken out.
    pub fn draw(&self, rng: &mut Rng, generations: &mut Vec<Generation>) -> Order {
        let usual =
            [Op::Get, Op::Put, Op::Lookup, Op::Get, Op::Put, Op::Get, Op::Reserve, Op::Invalidate];
        let op = match rng.u8(..20) {
            0 => pick(rng, Op::ALL),
            1 | 2 => pick(rng, &[Op::Retain, Op::Retain, Op::Release, Op::Prefetch]),
            _ => pick(rng, &usual),
        };
        let namespace = match rng.u8(..60) {
            0 => NAMESPACES,
            1..50 if op == Op::Erase => NAMESPACES,
            1..50 => 0,
            _ => rng.u8(1..3).into(),
        };
        let mut order = Order { namespace, op, reserve_ms: 0, flag: false, blocks: Vec::new() };
        let mut items: Vec<Item> = (0..rng.u8(1..=8)).map(|_| pick(rng, &self.keys)).collect();
        if rng.u8(..30) == 0 {
            items[0].length += 1;
        }
        if let Some(known) = generations.pop_if(|_| rng.u8(..3) == 0) {
            (order.namespace, order.op) =
                (known.namespace, pick(rng, &[Op::Get, Op::Invalidate, Op::Put]));
            items.truncate(rng.u8(1..=2).into());
            items[0] = Item {
                generation: known.item.generation,
                length: known.item.length,
                ..Item::new(known.item.key)
            };
        }
        if order.op == Op::Reserve {
            items.truncate(2);
            order.reserve_ms = rng.u32(1..300);
        }
        if matches!(order.op, Op::Retain | Op::Release) {
            let name = rng.u64(..4);
            items.iter_mut().for_each(|item| item.generation = name);
            order.reserve_ms = rng.u32(..1000);
        }
        if order.op == Op::Lookup && items.len() > 6 {
            // It reorders, unless it gets the flag.
            order.reserve_ms = 1;
        }
        items.truncate(if order.op == Op::Erase { 1 } else { items.len() });
        order.flag = matches!(order.op, Op::Lookup | Op::Retain | Op::Release) && rng.u8(..4) == 0;
        order.blocks =
            items.into_iter().map(|item| (item, pieces(rng, order.op, item.length))).collect();
        order
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.u32(..u32::try_from(choices.len()).unwrap_or(1)) as usize]
}

fn pieces(rng: &mut Rng, op: Op, length: u32) -> Vec<Vec<u8>> {
    if !matches!(op, Op::Put | Op::Get) {
        return Vec::new();
    }
    let mut bytes = vec![0; length as usize];
    if op == Op::Put {
        rng.fill(&mut bytes);
    }
    let rest = rng.bool().then(|| bytes.split_off(rng.u32(..=length) as usize));
    [bytes].into_iter().chain(rest).collect()
}

impl Order {
    pub fn into_call(self, keys: &Arc<KeySpace>, deadline: std::time::Duration) -> Call<Vec<u8>> {
        let Self { op, reserve_ms, flag, blocks, .. } = self;
        let mut call =
            Call::new(Ask::Blocks { op, keys: keys.clone(), reserve_ms, flag }, deadline);
        for (item, pieces) in blocks {
            call.push_item(if pieces.is_empty() { item } else { Item { length: 0, ..item } });
            pieces.into_iter().for_each(|piece| call.push_piece(piece));
        }
        call
    }
}

/// Keeps what a finished call has been given, up to a few.
pub fn keep_generations(generations: &mut Vec<Generation>, namespace: usize, call: &Call<Vec<u8>>) {
    let is_done =
        |(_, outcome): &(_, &Option<kvdock::Outcome>)| **outcome == Some(kvdock::Outcome::Done);
    if matches!(call.ask.op(), Some(Op::Put | Op::Reserve)) {
        let done = call.items.iter().zip(&call.outcomes).filter(is_done).take(2);
        generations.extend(done.map(|(&item, _)| Generation { namespace, item }));
        generations.drain(..generations.len().saturating_sub(6));
    }
}
