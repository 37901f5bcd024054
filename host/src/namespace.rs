//! The calls on one identity's blocks.

use std::sync::Arc;
use std::time::Duration;

use kvdock_proto::{BlockId, KeySpace, Op};

use crate::lane::Lanes;
use crate::lent::Lent;
use crate::router::{Ask, Call};
use crate::{Error, Pending, Report};

/// The blocks of one [`CacheIdentity`](crate::CacheIdentity). Cheap to clone.
///
/// A call takes up to 65,536 blocks and goes to all their shards at once. When it returns, or its
/// [`Pending`] is done, nothing touches its buffers any more. Calls that overlap in time may take
/// effect in either order.
#[derive(Clone, Debug)]
pub struct Namespace {
    pub(crate) lanes: Arc<Lanes>,
    /// What connections register. It has no salt, so that all end users share one slot.
    registered: Arc<KeySpace>,
    keys: Arc<KeySpace>,
    timeout: Duration,
    attended: Duration,
    pub(crate) is_replica: bool,
}

impl Namespace {
    pub(crate) fn new(lanes: Arc<Lanes>, keys: KeySpace, timeout: Duration) -> Self {
        let keys = Arc::new(keys);
        Self {
            lanes,
            registered: keys.clone(),
            keys,
            timeout,
            attended: Duration::ZERO,
            is_replica: false,
        }
    }

    /// Makes the ids of this identity's blocks.
    pub fn keys(&self) -> &KeySpace {
        &self.keys
    }

    /// The same namespace, with another timeout for its calls.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// The same namespace, with what people call its model, such as `meta-llama/Llama-3.1-8B`.
    /// `kvdock tenant purge --model` then takes that name. It is no part of any key.
    pub fn with_model_name(&self, name: &str) -> Result<Self, Error> {
        let keys = Arc::new(self.keys.with_model_name(name)?);
        Ok(Self { registered: keys.clone(), keys, ..self.clone() })
    }

    /// The same namespace, whose [keys](Self::keys) belong to one end user. No other salt gives the
    /// same ids, and [`Client::erase`](crate::Client::erase) finds their blocks.
    #[must_use]
    pub fn with_cache_salt(&self, cache_salt: &[u8]) -> Self {
        Self { keys: self.keys.with_cache_salt(cache_salt).into(), ..self.clone() }
    }

    /// The same namespace, whose `start_` calls first run on the caller's thread for at most so long.
    /// It is for bindings whose blocking calls must come back now and then, and is not stable.
    #[doc(hidden)]
    #[must_use]
    pub fn attended_for(&self, attended: Duration) -> Self {
        Self { attended, ..self.clone() }
    }

    /// The same namespace, for loads whose tokens another rank's or group's load is counted for.
    /// It is not stable.
    #[doc(hidden)]
    #[must_use]
    pub fn as_replica(&self) -> Self {
        Self { is_replica: true, ..self.clone() }
    }

    /// Tells which blocks are cached now. One may be evicted before it is loaded, so the load's
    /// report is the one to act on.
    pub fn lookup(&self, ids: &[BlockId]) -> Report {
        self.lanes.run(self.call_on(Op::Lookup, ids))
    }

    /// Removes blocks, and stops any store of them that is in progress. In a fleet it goes to every
    /// node, and etcd keeps it for one that is not running. [`Error::Unacknowledged`] names any
    /// other that did not answer.
    pub fn invalidate(&self, ids: &[BlockId]) -> Report {
        self.lanes.run(self.call_on(Op::Invalidate, ids))
    }

    /// [`Self::lookup`] without blocking.
    pub fn start_lookup(&self, ids: &[BlockId]) -> Pending<()> {
        self.start(self.call_on(Op::Lookup, ids), ())
    }

    /// A lookup that counts as a use of each block that it finds. Start one for a prefix that is
    /// served from the caller's own memory, which would otherwise look unused and be evicted first.
    pub fn start_refresh(&self, ids: &[BlockId]) -> Pending<()> {
        self.start(self.call_on(Op::Lookup, ids).flagged(), ())
    }

    /// Tells the node the order of a chain that was stored or loaded in calls that overlapped, so
    /// that it evicts the tail first. It counts as no use, and is not stable.
    #[doc(hidden)]
    pub fn start_reorder(&self, ids: &[BlockId]) -> Pending<()> {
        self.start(self.call_on(Op::Lookup, ids).lasting(Duration::from_millis(1)), ())
    }

    /// [`Self::invalidate`] without blocking.
    pub fn start_invalidate(&self, ids: &[BlockId]) -> Pending<()> {
        self.start(self.call_on(Op::Invalidate, ids), ())
    }

    /// Reserves a byte under each id, so that a lookup of it says "busy" until `time` has passed.
    /// Connectors tell each other in this way of blocks that are on their way. It is not stable.
    #[doc(hidden)]
    pub fn start_reserve(&self, ids: &[BlockId], time: Duration) -> Pending<()> {
        let mut call = self.call_on(Op::Reserve, ids).lasting(time);
        call.items.iter_mut().for_each(|item| item.length = 1);
        self.start(call, ())
    }

    pub(crate) fn call(&self, op: Op, blocks: usize) -> Call<Lent> {
        let mut call =
            Call::new(Ask::blocks(op, self.registered.clone()), self.lanes.deadline(self.timeout));
        call.make_room(blocks);
        call
    }

    pub(crate) fn start<T: Send + 'static>(&self, call: Call<Lent>, buffers: T) -> Pending<T> {
        Pending::start(self.lanes.clone(), call, buffers, self.attended)
    }

    pub(crate) fn call_on(&self, op: Op, ids: &[BlockId]) -> Call<Lent> {
        let mut call = self.call(op, ids.len());
        call.push_blocks(ids);
        call
    }
}
