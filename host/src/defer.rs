//! Has the fleet keep an invalidation for the nodes that did not answer. All of this blocks.

use std::io::ErrorKind;
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use kvdock_proto::{BlockKey, CacheIdentity, Deferral, Message, Route, Routes};

use crate::control::Control;
use crate::dial::{Dialer, unexpected};
use crate::{Error, Outcome, Report};

/// An invalidation that some nodes have not acknowledged.
#[derive(Debug)]
pub(crate) struct Unfinished {
    pub identity: CacheIdentity,
    pub routes: Routes,
    pub timeout: Duration,
    pub report: Report,
    /// What the other nodes said.
    pub answered: Vec<Option<Outcome>>,
}

impl Unfinished {
    /// It succeeds if no silent node can serve before it has applied the invalidation. A node that
    /// is only cut off may be serving other hosts, so silence alone is not enough.
    pub fn finish(mut self, dialer: &Dialer) -> Report {
        let started = Instant::now();
        let left = || self.timeout.saturating_sub(started.elapsed());
        let keys: Vec<_> = self.report.items.iter().map(|item| item.key).collect();
        let Some(Error::Unacknowledged { nodes, .. }) = &mut self.report.error else {
            return self.report;
        };
        let (silent, mut others): (Vec<_>, Vec<_>) =
            self.routes.nodes.iter().partition(|route| nodes.contains(&route.name));
        others.sort_by_key(|route| route.is_down);
        let is_held = |absent: &Route| {
            let ask =
                |via: &&Route| defer(dialer, via, absent, (&self.identity, &keys), left()).ok();
            // One that starts after the fleet has the invalidation applies it first.
            others
                .iter()
                .find_map(ask)
                .flatten()
                .is_some_and(|has_stopped| has_stopped || is_refusing(absent, left()))
        };
        *nodes = silent
            .into_iter()
            .filter(|route| !is_held(route))
            .map(|route| route.name.clone())
            .collect();
        if nodes.is_empty() {
            let settled = |outcome: Option<Outcome>| outcome.unwrap_or(Outcome::Failed);
            self.report.outcomes = self.answered.into_iter().map(settled).collect();
            self.report.error = None;
        }
        self.report
    }
}

/// Whether the absent node has said that it has stopped. `None` if the fleet does not keep it.
fn defer(
    dialer: &Dialer,
    via: &Route,
    absent: &Route,
    (identity, keys): (&CacheIdentity, &[BlockKey]),
    timeout: Duration,
) -> Result<Option<bool>, Error> {
    let mut frames = Vec::new();
    for keys in keys.chunks(Deferral::MAX_KEYS).chain([&[][..]]) {
        let (identity, node, keys) = (identity.clone(), absent.name.clone(), keys.into());
        Message::Defer(Box::new(Deferral { identity, node, keys })).encode(&mut frames);
    }
    let mut control = Control::open(&dialer.options, dialer.token(), &via.address, timeout)?;
    control.send(&frames)?;
    match Message::decode(&control.receive()?, &mut Vec::new()).map_err(Error::from_frame)? {
        Message::Deferred { is_kept, has_stopped } => Ok(is_kept.then_some(has_stopped)),
        other => Err(unexpected(other)),
    }
}

/// Whether its machine says that nothing listens there.
fn is_refusing(node: &Route, timeout: Duration) -> bool {
    let is_refused = |address| {
        let tried = TcpStream::connect_timeout(&address, timeout);
        tried.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    };
    node.address.to_socket_addrs().is_ok_and(|mut addresses| addresses.all(is_refused))
}
