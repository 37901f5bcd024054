//! The control plane's thread: the fleet's state, admin requests, metrics and the audit log.
//!
//! It may touch etcd, the routes file, its peers, the admin listener and the data directory. It
//! reaches a shard only by sending it a job, and nothing on the data path waits for it.
//!
//! [`Bootstrap`] settles the state to start from. Then the tasks share one `Plane`: `member`
//! follows etcd, or `routes_file` and `peers` follow a file; `sessions` and `http` answer requests;
//! `moves` carries blocks to other nodes.

pub(crate) mod audit;
mod bootstrap;
mod by_model;
mod certificates;
mod changes;
mod erasures;
mod etcd;
mod http;
mod member;
mod metrics;
mod models;
mod moves;
mod own_run;
mod peer_link;
mod peer_status;
mod peers;
mod plane;
mod requests;
mod routes_file;
mod salts;
mod sessions;
mod shards;
mod tenants;
mod watch_cache;

use std::net::TcpListener;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use tokio::net::unix::pipe;
use tokio::sync::mpsc as bounded;
use tokio::task::{LocalSet, spawn_local};

pub(crate) use self::bootstrap::Bootstrap;
use self::certificates::Certificates;
use self::models::Directory;
pub(crate) use self::own_run::OwnRun;
use self::plane::Plane;
pub(crate) use self::shards::Shards;
use crate::common::doorbell::Doorbell;
use crate::common::events::Event;
use crate::common::runtime;
use crate::config::Fleet;
use crate::net::auth::AuthTable;
use crate::net::peer::Arrival;

const REQUESTS_LEN: usize = 256;
const TICK: Duration = Duration::from_millis(250);

/// The other threads' handles on the control plane.
#[derive(Debug)]
pub(crate) struct Control {
    pub auth_table: AuthTable,
    pub requests: bounded::Sender<Arrival>,
    /// Gives the outcome of the start, once the shards have the fleet's present state. They must
    /// not serve before that.
    pub is_ready: mpsc::Receiver<anyhow::Result<()>>,
}

impl Control {
    /// Gives the handles, and the thread's body, which ends when `stop` rings.
    pub fn prepare(
        (bootstrap, own): (Bootstrap, OwnRun),
        shards: Shards,
        admin: Option<TcpListener>,
        mut events: bounded::Receiver<Event>,
        stop: Doorbell,
    ) -> anyhow::Result<(Self, impl FnOnce() + Send + use<>)> {
        let parts = bootstrap.into_parts();
        let (runtime, models) = (runtime()?, Directory::open(parts.data_dir.file("models"))?);
        let (auth_table, (requests, arrivals), (ready, is_ready)) =
            (AuthTable::default(), bounded::channel(REQUESTS_LEN), mpsc::channel());
        let control = Self { auth_table: auth_table.clone(), requests, is_ready };
        let run = move || {
            let plane = Rc::new(Plane::new((parts, own, models), shards, auth_table, ready));
            let ended = LocalSet::new().block_on(&runtime, async {
                // The doorbell is no pipe, but waiting for it to be readable works for any
                // descriptor.
                let stop =
                    pipe::Receiver::from_owned_fd_unchecked(stop.as_fd().try_clone_to_owned()?)?;
                let mut certificates = Certificates::new(plane.config.security.tls.clone());
                certificates.refresh(&plane)?;
                if let Some(listener) = admin {
                    spawn_local(http::serve(plane.clone(), http::adopt(listener)?));
                }
                spawn_local(sessions::serve(plane.clone(), arrivals));
                tokio::select! {
                    _ = stop.readable() => Ok(()),
                    failed = follow(&plane) => failed,
                    () = moves::send(&plane) => Ok(()),
                    () = keep_house(&plane, certificates, &mut events) => Ok(()),
                }
            });
            plane.announce(ended);
            runtime.block_on(member::leave(&plane));
            while let Ok(event) = events.try_recv() {
                plane.take(event);
            }
            plane.audit.borrow_mut().end_period();
            plane.save_models(true);
            // A DNS lookup may hang, so the stop does not wait for blocking tasks.
            runtime.shutdown_background();
        };
        Ok((control, run))
    }
}

/// Keeps the shards in step with the fleet. It returns only if the start fails.
async fn follow(plane: &Plane) -> anyhow::Result<()> {
    if let Some(etcd) = &plane.etcd {
        return member::attend(plane, etcd).await;
    }
    if let Fleet::RoutesFile(path) = &plane.config.fleet.fleet {
        return routes_file::follow(plane, path).await;
    }
    plane.change_locally(|_| Ok(())).await?;
    plane.announce(Ok(()));
    std::future::pending().await
}

async fn keep_house(
    plane: &Plane,
    mut certificates: Certificates,
    events: &mut bounded::Receiver<Event>,
) {
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(event) = events.recv() => plane.take(event),
            _ = ticks.tick() => {
                plane.audit.borrow_mut().tick();
                plane.save_models(false);
                plane.shards.update_curve();
                plane.expire_credentials().await;
                if let Err(error) = certificates.refresh(plane) {
                    tracing::warn!("keeping the certificate that it has: {error}");
                }
            }
        }
    }
}
