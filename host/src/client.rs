//! A process's handle on a node or a fleet.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvdock_proto::{CacheIdentity, Item, KeySpace, Op, RefusalCode, SaltTag};

use crate::dial::PREFERENCE;
use crate::lane::Lanes;
use crate::router::{Ask, Call};
use crate::{Error, Namespace, Options, Stats};

/// Each shard looks through its whole index before it answers an erase.
const TIME_TO_ERASE: Duration = Duration::from_secs(60);

/// Keeps connections to a node, or to each node of its fleet. Clones share them, and any thread may use it.
///
/// Once the node fails to answer, calls miss at once until a reconnection in the background
/// succeeds. Dropping the last handle waits for unfinished calls, at most until their deadlines.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) lanes: Arc<Lanes>,
    pub(crate) options: Arc<Options>,
}

impl Client {
    /// Connects on first use, so it succeeds while the node is down.
    pub fn new(options: Options) -> Result<Self, Error> {
        if let Some(absence) = options.link.and_then(kvdock_links::absence) {
            return Err(Error::Setup(absence));
        }
        let options = Arc::new(options);
        let lanes = Lanes::new(&options);
        let lanes =
            lanes.map_err(|error| Error::Setup(format!("cannot start a client: {error}")))?;
        Ok(Self { lanes: Arc::new(lanes), options })
    }

    /// The tenant that the token names.
    pub fn tenant(&self) -> &str {
        self.options.token.tenant()
    }

    /// A handle on the blocks of `identity`, which must name this client's tenant.
    pub fn namespace(&self, identity: CacheIdentity) -> Result<Namespace, Error> {
        let keys = KeySpace::new(identity)?;
        if keys.identity().tenant != self.tenant() {
            let (named, own) = (&keys.identity().tenant, self.tenant());
            let problem =
                format!("identity field `tenant` is {named:?}, but the token is {own:?}'s");
            return Err(Error::Setup(problem));
        }
        Ok(Namespace::new(self.lanes.clone(), keys, self.options.timeout))
    }

    /// Erases all the tenant's blocks that were stored [with](Namespace::with_cache_salt) these
    /// salts, of every model. Once it has succeeded no tier serves them again, and each goes on to
    /// overwrite their bytes. It reaches a fleet's nodes as an [invalidation](Namespace::invalidate) does,
    /// and may take a minute even if the client's timeout is shorter.
    pub fn erase(&self, cache_salts: &[impl AsRef<[u8]>]) -> Result<(), Error> {
        let namespace = self.namespace(CacheIdentity::of_erase(self.tenant()))?;
        let namespace = namespace.with_timeout(self.options.timeout.max(TIME_TO_ERASE));
        let mut call = namespace.call(Op::Erase, cache_salts.len());
        for cache_salt in cache_salts.iter().map(AsRef::as_ref) {
            if cache_salt.is_empty() {
                return Err(Error::Setup("a cache salt to erase is empty".into()));
            }
            call.push_item(Item::new(SaltTag::of_salt(cache_salt).key()));
        }
        self.lanes.run(call).into_result()
    }

    /// Asks every shard for the tenant's counters.
    pub fn stats(&self) -> Result<Stats, Error> {
        self.stats_within(self.options.timeout)
    }

    /// Waits until the node answers. A node that rejects the token is not waited for.
    pub fn wait_ready(&self, timeout: Duration) -> Result<Stats, Error> {
        const PAUSE: Duration = Duration::from_millis(10);
        let started = Instant::now();
        let left = || timeout.saturating_sub(started.elapsed());
        loop {
            match self.stats_within(left()) {
                Err(Error::Refused(refusal)) if refusal.code == RefusalCode::BadToken => {
                    return Err(refusal.into());
                }
                Err(_) if left() > 2 * PAUSE => std::thread::sleep(PAUSE),
                result => return result,
            }
        }
    }

    fn stats_within(&self, timeout: Duration) -> Result<Stats, Error> {
        let report = self.lanes.run(Call::new(Ask::Stats, self.lanes.deadline(timeout)));
        let mut stats = Stats { passed_over: self.lanes.dialer.passed_over(), ..report.stats };
        stats.links.sort_by_key(|link| PREFERENCE.iter().position(|known| known == link));
        report.error.map_or(Ok(stats), Err)
    }
}
