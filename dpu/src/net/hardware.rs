//! Which links a node has besides TCP, and each shard's ports on them.

#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use arc_swap::ArcSwap;
use kvdock_links::{NodePort, absence, doca, rdma, shm};
use kvdock_proto::{Endpoint, Link};

use crate::common::arena::Arena;
use crate::common::doorbell::Doorbell;
use crate::config::LinkSettings;

/// How often the RDMA ports are looked at.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// What hosts are told of.
pub(crate) type Offers = Arc<ArcSwap<Vec<Endpoint>>>;

pub(crate) type Ports = Vec<(Link, Box<dyn NodePort>)>;

#[derive(Clone, Debug)]
pub(crate) struct Hardware {
    settings: LinkSettings,
    fabric: Option<Arc<rdma::Fabric>>,
    /// The offer that names the Unix socket.
    shm: Option<Vec<u8>>,
}

impl Hardware {
    pub fn open(settings: &LinkSettings, shm: Option<Vec<u8>>) -> anyhow::Result<Self> {
        let is_tried = settings.tried.contains(&Link::Rdma) && absence(Link::Rdma).is_none();
        let fabric = is_tried.then(|| {
            rdma::Fabric::new(rdma::Devices::default(), &settings.rdma, settings.traffic_class)
        });
        match fabric.as_ref().map_or(Ok(()), rdma::Fabric::refresh) {
            Err(error) if settings.required.contains(&Link::Rdma) => {
                return Err(failure(Link::Rdma, &error));
            }
            Err(error) => tracing::debug!("not offering RDMA for now: {error}"),
            Ok(()) => {}
        }
        Ok(Self { settings: settings.clone(), fabric: fabric.map(Arc::new), shm })
    }

    /// The ports that could be opened, and why the others could not.
    ///
    /// # Safety
    /// The arena outlives them.
    pub unsafe fn ports(&self, arena: &Arena) -> (Ports, Vec<(Link, io::Error)>) {
        let (mut ports, mut failed) = (Ports::new(), Vec::new());
        let mut keep = |link, port: io::Result<Box<dyn NodePort>>| match port {
            Ok(port) => ports.push((link, port)),
            Err(error) => failed.push((link, error)),
        };
        if let Some(offer) = self.shm.clone() {
            keep(Link::Shm, Ok(Box::new(shm::Port { offer })));
        }
        if let Some(fabric) = &self.fabric {
            // SAFETY: the caller's promise.
            let port = unsafe { rdma::Port::new(fabric, arena.mapping()) };
            keep(Link::Rdma, port.map(|port| Box::new(port) as _));
        }
        if let Some(settings) = &self.settings.doca {
            // SAFETY: the caller's promise.
            let port = unsafe { doca::Port::new(settings, arena.mapping()) };
            keep(Link::Doca, port.map(|port| Box::new(port) as _));
        }
        (ports, failed)
    }

    /// Gives up the links that some shard could not open.
    pub fn leave_out(&mut self, failed: &[&(Link, io::Error)]) -> anyhow::Result<()> {
        for (link, error) in failed {
            if self.settings.required.contains(link) {
                return Err(failure(*link, error));
            }
            // DOCA is never tried unless it is required, and shared memory does not fail here.
            if *link == Link::Rdma && self.fabric.take().is_some() {
                tracing::warn!("not offering {link}: {error}");
            }
        }
        self.log_ports(&[]);
        Ok(())
    }

    pub fn offers(&self) -> Vec<Endpoint> {
        let offer = |link| move |details| Endpoint { link, details };
        let mut offers: Vec<_> = self.shm.clone().map(offer(Link::Shm)).into_iter().collect();
        offers.extend(self.settings.doca.iter().map(|_| Vec::new()).map(offer(Link::Doca)));
        offers.extend(self.fabric.iter().flat_map(|own| own.offers()).map(offer(Link::Rdma)));
        offers
    }

    /// The body of a thread that keeps the offers true until `stop` rings, if they can change.
    pub fn watcher(self, offers: Offers, stop: Doorbell) -> Option<impl FnOnce() + Send + 'static> {
        let fabric = self.fabric.clone()?;
        Some(move || {
            while !stop.rings_within(WATCH_INTERVAL) {
                let before = self.active_ports();
                // With no active port it offers none, and the log names each that has gone.
                let _ = fabric.refresh();
                offers.store(Arc::new(self.offers()));
                self.log_ports(&before);
            }
        })
    }

    fn active_ports(&self) -> Vec<String> {
        let ports = self.fabric.iter().flat_map(|fabric| fabric.active_ports());
        ports.map(|port| port.to_string()).collect()
    }

    fn log_ports(&self, before: &[String]) {
        let now = self.active_ports();
        for gone in before.iter().filter(|port| !now.contains(port)) {
            tracing::warn!("RDMA is no longer on {gone}");
        }
        for new in now.iter().filter(|port| !before.contains(port)) {
            tracing::info!("RDMA on {new}");
        }
    }
}

fn failure(link: Link, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot offer {link}: {error}; `kvdockd doctor` tells more")
}
