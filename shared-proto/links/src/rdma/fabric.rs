//! A node's ports, as they come, go and change their addresses.

use std::io;
use std::sync::Mutex;

use super::address::Address;
use super::{DevicePort, Devices};
use crate::lock;

/// A port keeps its number for the life of the process, since hosts name it by that.
#[derive(Debug)]
pub struct Fabric {
    devices: Devices,
    chosen: Vec<String>,
    traffic_class: u8,
    /// Each as it was last seen, and whether it was active then.
    ports: Mutex<Vec<(DevicePort, bool)>>,
}

impl Fabric {
    /// It has no port until it is [refreshed](Self::refresh).
    pub fn new(devices: Devices, chosen: &[String], traffic_class: u8) -> Self {
        Self { devices, chosen: chosen.into(), traffic_class, ports: Mutex::default() }
    }

    /// Asks the devices again, which can block. It fails if no port is active.
    pub fn refresh(&self) -> io::Result<()> {
        let ports_of = |chosen| self.devices.device_ports(chosen, self.traffic_class);
        let found = ports_of(&self.chosen).or_else(|error| {
            // At a start an unknown name is a mistake. Later its driver is being reloaded.
            let others = self.chosen.chunks(1).filter(|_| !lock(&self.ports).is_empty());
            let others: Vec<_> = others.flat_map(ports_of).flatten().collect();
            if others.is_empty() { Err(error) } else { Ok(others) }
        });
        let mut ports = lock(&self.ports);
        ports.iter_mut().for_each(|(_, is_active)| *is_active = false);
        for new in found? {
            match ports.iter().position(|(old, _)| old.is_same_choice(&new)) {
                Some(number) => ports[number] = (new, true),
                None if ports.len() < u8::MAX.into() => ports.push((new, true)),
                None => {}
            }
        }
        Ok(())
    }

    pub fn active_ports(&self) -> Vec<DevicePort> {
        self.numbered().into_iter().map(|(_, port)| port).collect()
    }

    /// One for each active port.
    pub fn offers(&self) -> Vec<Vec<u8>> {
        let offer =
            |(number, port): (u8, DevicePort)| Address { device_port: number, ..port.address };
        self.numbered().into_iter().map(|port| offer(port).encode()).collect()
    }

    /// The port as it is at this moment. After a flap its GID can be at another index.
    pub(super) fn port(&self, number: u8) -> io::Result<DevicePort> {
        let known = lock(&self.ports).get(usize::from(number)).map(|(port, _)| port.clone());
        let known = known.ok_or_else(|| crate::invalid("no such RDMA port"))?;
        known.reread().ok_or_else(|| io::Error::other(format!("the port {known} is down")))
    }

    fn numbered(&self) -> Vec<(u8, DevicePort)> {
        let ports = lock(&self.ports);
        (0..)
            .zip(&*ports)
            .filter(|(_, port)| port.1)
            .map(|(at, port)| (at, port.0.clone()))
            .collect()
    }
}
