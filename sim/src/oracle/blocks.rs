//! What the node may serve. This looks at the bytes as they leave it, since further on a host's
//! checksum would turn the core's mistakes into misses.

use kvdock_proto::{BlockKey, Item, Op, SaltTag, Status};

use super::{Asked, Scope, fingerprint, promise};
use crate::Map;
use crate::packet::blocks;

/// A payload that arrived whole.
#[derive(Debug)]
struct Landing {
    checksum: u64,
    fingerprint: u64,
    order: u64,
    wall_time: u64,
    is_of_its_epoch: bool,
    had_credential: bool,
}

#[derive(Debug, Default)]
struct History {
    landings: Vec<Landing>,
    /// The orders of each invalidation's first sending, and of the one that was answered.
    invalidations: Vec<(u64, u64)>,
    /// Generations that were invalidated by name, and the order of the request.
    withdrawn: Vec<(u64, u64)>,
}

/// An erase that a shard has answered.
#[derive(Debug)]
struct Erase {
    tenant: usize,
    salt: SaltTag,
    shard: (u16, u16),
    /// As for an invalidation.
    orders: (u64, u64),
}

#[derive(Debug, Default)]
pub struct Blocks {
    erases: Vec<Erase>,
    pub trusts_payloads: bool,
    histories: Map<(Scope, BlockKey), History>,
    /// Each with the order of the last request before it, its tenant, and its scope unless it is
    /// of all.
    pub purges: Vec<(u64, usize, Option<Scope>)>,
    /// Generations that have been given out, and the order of their request.
    issued: Map<u64, u64>,
    /// The checksum that each generation has been seen with.
    contents: Map<u64, u64>,
}

impl Blocks {
    pub fn put_lands(
        &mut self,
        asked: &Asked,
        payload: &[u8],
        (is_of_its_epoch, had_credential): (bool, bool),
        wall_time: u64,
    ) {
        let Some(scope) = asked.scope else { return };
        for (item, bytes) in blocks(asked.items.iter(), payload) {
            self.histories.entry((scope, item.key)).or_default().landings.push(Landing {
                checksum: item.checksum.value,
                fingerprint: fingerprint(bytes),
                order: asked.order,
                wall_time,
                is_of_its_epoch,
                had_credential,
            });
        }
    }

    pub fn node_replies(&mut self, asked: &Asked, items: &[Item], payload: &[u8], is_repeat: bool) {
        let Some(scope) = asked.scope else { return };
        let mut bytes = blocks(items.iter().filter(|item| item.status == Status::Ok), payload);
        for (wanted, item) in asked.items.iter().zip(items) {
            let (op, is_ok) = (asked.head.op, item.status == Status::Ok);
            if op == Op::Invalidate && (is_ok || item.status == Status::Absent) {
                let history = self.histories.entry((scope, item.key)).or_default();
                if wanted.generation == 0 {
                    history.invalidations.push((asked.first_order, asked.order));
                } else if self
                    .issued
                    .get(&wanted.generation)
                    .is_some_and(|&at| at < asked.first_order)
                {
                    history.withdrawn.push((wanted.generation, asked.order));
                }
            }
            if !is_ok {
                continue;
            }
            if matches!(op, Op::Put | Op::Reserve) && !is_repeat {
                let is_fresh = item.generation != 0
                    && self.issued.insert(item.generation, asked.order).is_none();
                promise!("monotonic_ids", is_fresh, "generation {} came again", item.generation);
            }
            if matches!(op, Op::Put | Op::Get) {
                let seen = *self.contents.entry(item.generation).or_insert(item.checksum.value);
                let is_asked_for =
                    op == Op::Put || wanted.generation == 0 || wanted.generation == item.generation;
                let is_bound = is_asked_for && seen == item.checksum.value;
                promise!("no_future_slots", is_bound, "{wanted:?} got {item:?}");
            }
            match op {
                Op::Erase => self.erases.push(Erase {
                    tenant: scope.0,
                    salt: SaltTag::of_key(&item.key),
                    shard: asked.shard,
                    orders: (asked.first_order, asked.order),
                }),
                Op::Get => self.check_hit(scope, asked, item, bytes.next().map(|(_, bytes)| bytes)),
                Op::Lookup if !is_repeat => self.check_hit(scope, asked, item, None),
                _ => {}
            }
        }
    }

    /// Narrows the writes of this key down to those that could be served, one promise at a time.
    fn check_hit(&self, scope: Scope, asked: &Asked, item: &Item, bytes: Option<&[u8]>) {
        let history = self.histories.get(&(scope, item.key));
        let mut writes: Vec<&Landing> =
            history.iter().flat_map(|history| &history.landings).collect();
        if let Some(bytes) = bytes {
            writes.retain(|write| write.checksum == item.checksum.value);
            promise!(
                "whole_or_miss",
                !writes.is_empty(),
                "{item:?} was never written in its scope"
            );
            writes.retain(|write| write.fingerprint == fingerprint(bytes) || !self.trusts_payloads);
        }
        promise!("whole_or_miss", !writes.is_empty(), "{item:?} is not a whole, committed block");
        writes.retain(|write| write.is_of_its_epoch);
        promise!("epoch_fence", !writes.is_empty(), "{item:?} was written across an epoch's end");
        writes.retain(|write| write.had_credential);
        promise!("credentials_retire", !writes.is_empty(), "{item:?} has a retired writer");
        for &(order, tenant, only) in &self.purges {
            let applies =
                order < asked.first_order && tenant == scope.0 && only.unwrap_or(scope) == scope;
            writes.retain(|write| !applies || write.order > order);
        }
        promise!("whole_or_miss", !writes.is_empty(), "{item:?} was served after its purge");
        let mut withdrawn = history.iter().flat_map(|history| &history.withdrawn);
        let is_withdrawn =
            withdrawn.any(|&(named, at)| named == item.generation && at < asked.first_order);
        promise!("whole_or_miss", !is_withdrawn, "{item:?} was served after its invalidation");
        let invalidations = history.iter().flat_map(|history| &history.invalidations);
        let earlier = invalidations.filter(|&&(_, answered)| answered < asked.first_order);
        let since = earlier.map(|&(first_sent, _)| first_sent).max().unwrap_or(0);
        writes.retain(|write| write.order > since);
        promise!("whole_or_miss", !writes.is_empty(), "{item:?} was served after its invalidation");
        for &Erase { tenant, salt, shard: (shard, shards), orders } in &self.erases {
            let applies = (tenant, salt, shard)
                == (scope.0, SaltTag::of_key(&item.key), item.key.shard(shards));
            writes.retain(|write| {
                !applies || orders.1 >= asked.first_order || write.order > orders.0
            });
        }
        promise!("whole_or_miss", !writes.is_empty(), "{item:?} was served after its erase");
        let is_young = writes.iter().any(|write| write.wall_time > asked.expired);
        promise!("max_age", is_young, "{item:?} was served past its tenant's maximum age");
    }
}
