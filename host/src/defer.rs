//! Has the fleet keep an invalidation for the nodes that did not answer.

use std::io::ErrorKind;

use kvdock_proto::{BlockKey, CacheIdentity, Deferral, Message, Route, Routes};
use tokio::net::{TcpStream, lookup_host};

use crate::control::ControlConnection;
use crate::dial::Dialer;
use crate::router::unexpected;
use crate::{Error, Outcome, Report};

/// An invalidation that some nodes have not acknowledged.
#[derive(Debug)]
pub(crate) struct Unacknowledged {
    pub identity: CacheIdentity,
    pub routes: Routes,
    /// What the other nodes said.
    pub answered: Vec<Option<Outcome>>,
}

impl Unacknowledged {
    /// Mends the report if no silent node can serve before it has applied the invalidation. A node
    /// that is only cut off may be serving other hosts, so silence alone is not enough.
    pub async fn defer(self, report: &mut Report, dialer: &Dialer) {
        let keys: Vec<_> = report.items.iter().map(|item| item.key).collect();
        let Some(Error::Unacknowledged { nodes, .. }) = &mut report.error else { return };
        let (silent, mut others): (Vec<_>, Vec<_>) =
            self.routes.nodes.iter().partition(|route| nodes.contains(&route.name));
        others.sort_by_key(|route| route.is_down);
        for absent in silent {
            for via in &others {
                let Ok(answer) = self.ask(dialer, via, absent, &keys).await else { continue };
                // One that starts after the fleet has the invalidation applies it first.
                if answer.is_kept && (answer.has_stopped || is_refusing(absent).await) {
                    nodes.retain(|name| *name != absent.name);
                }
                break;
            }
        }
        if nodes.is_empty() {
            let settled = |outcome: &Option<Outcome>| outcome.unwrap_or(Outcome::Failed);
            (report.outcomes, report.error) = (self.answered.iter().map(settled).collect(), None);
        }
    }

    async fn ask(
        &self,
        dialer: &Dialer,
        via: &Route,
        absent: &Route,
        keys: &[BlockKey],
    ) -> Result<Answer, Error> {
        let mut frames = Vec::new();
        for keys in keys.chunks(Deferral::MAX_KEYS).chain([&[][..]]) {
            let (identity, node, keys) = (self.identity.clone(), absent.name.clone(), keys.into());
            let epoch = self.routes.epoch;
            Message::Defer(Box::new(Deferral { identity, node, epoch, keys })).encode(&mut frames);
        }
        let mut control =
            ControlConnection::open(&dialer.options, dialer.token(), &via.address).await?;
        control.send(&frames).await?;
        let frame = control.receive().await?;
        match Message::decode(&frame, &mut Vec::new()).map_err(Error::from_frame)? {
            Message::Deferred { is_kept, has_stopped } => Ok(Answer { is_kept, has_stopped }),
            other => Err(unexpected(other)),
        }
    }
}

struct Answer {
    /// Whether the fleet keeps the invalidation.
    is_kept: bool,
    /// Whether the absent node has said that it has stopped.
    has_stopped: bool,
}

/// Whether its machine says that nothing listens there.
async fn is_refusing(node: &Route) -> bool {
    let Ok(addresses) = lookup_host(&node.address).await else { return false };
    for address in addresses {
        let tried = TcpStream::connect(address).await;
        if !tried.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
            return false;
        }
    }
    true
}
