//! Which links a node has besides TCP, and each shard's ports on them.

#![allow(unsafe_code)]

use std::io;

use anyhow::anyhow;
use kvdock_links::{NodePort, doca, rdma, shm};
use kvdock_proto::{Endpoint, Link};

use crate::common::arena::Arena;
use crate::config::LinkSettings;

pub(crate) type Ports = Vec<(Link, Box<dyn NodePort>)>;

#[derive(Clone, Debug)]
pub(crate) struct Hardware {
    settings: LinkSettings,
    device_ports: Vec<rdma::DevicePort>,
    /// The offer that names the Unix socket.
    shm: Option<Vec<u8>>,
}

impl Hardware {
    pub fn open(settings: &LinkSettings, shm: Option<Vec<u8>>) -> anyhow::Result<Self> {
        let mut hardware = Self { settings: settings.clone(), device_ports: Vec::new(), shm };
        if settings.tried.contains(&Link::Rdma) {
            match rdma::Devices::default().device_ports(&settings.rdma, settings.traffic_class) {
                Ok(device_ports) => hardware.device_ports = device_ports,
                Err(error) if settings.required.contains(&Link::Rdma) => {
                    return Err(failure(Link::Rdma, &error));
                }
                Err(error) => tracing::debug!("not offering RDMA: {error}"),
            }
        }
        Ok(hardware)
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
        if !self.device_ports.is_empty() {
            // SAFETY: the caller's promise.
            let port = unsafe { rdma::Port::new(&self.device_ports, arena.mapping()) };
            keep(Link::Rdma, port.map(|port| Box::new(port) as _));
        }
        if let Some(settings) = &self.settings.doca {
            // SAFETY: the caller's promise.
            let port = unsafe { doca::Port::new(settings, arena.mapping()) };
            keep(Link::Doca, port.map(|port| Box::new(port) as _));
        }
        (ports, failed)
    }

    /// What to tell hosts, given the links that some shard could not open.
    pub fn offers(&self, failed: &[&(Link, io::Error)]) -> anyhow::Result<Vec<Endpoint>> {
        let offer = |link| move |details| Endpoint { link, details };
        let mut offers: Vec<_> = self.shm.clone().map(offer(Link::Shm)).into_iter().collect();
        offers.extend(self.settings.doca.iter().map(|_| Vec::new()).map(offer(Link::Doca)));
        offers.extend(rdma::offers(&self.device_ports).into_iter().map(offer(Link::Rdma)));
        for (link, error) in failed {
            if self.settings.required.contains(link) {
                return Err(failure(*link, error));
            }
            if offers.iter().any(|offer| offer.link == *link) {
                tracing::warn!("not offering {link}: {error}");
                offers.retain(|offer| offer.link != *link);
            }
        }
        if offers.iter().any(|offer| offer.link == Link::Rdma) {
            self.device_ports
                .iter()
                .for_each(|device_port| tracing::info!("RDMA on {device_port}"));
        }
        Ok(offers)
    }
}

fn failure(link: Link, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot offer {link}: {error}; `kvdockd doctor` tells more")
}
