//! A process's handle on a node or a fleet.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvdock_proto::{CacheIdentity, KeySpace, RefusalCode};

use crate::dial::PREFERENCE;
use crate::lane::Lanes;
use crate::router::{Ask, Call};
use crate::{Error, Namespace, Options, Stats};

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
