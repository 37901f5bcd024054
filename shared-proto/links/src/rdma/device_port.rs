//! Chooses devices, ports and GIDs.

use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use rdma_mummy_sys::{IBV_LINK_LAYER_ETHERNET, ibv_port_state};

use super::address::Address;
use super::device::{Device, List};
use crate::lock;

/// An active port, with one of its GIDs.
#[derive(Clone, Debug)]
pub struct DevicePort {
    pub(super) device: Arc<Device>,
    pub(super) port: u8,
    pub(super) gid_index: u8,
    /// Whether that index was named, and not found.
    is_gid_chosen: bool,
    pub(super) address: Address,
}

impl DevicePort {
    pub(super) fn is_same_choice(&self, other: &Self) -> bool {
        (&self.device.name, self.port, self.chosen_gid())
            == (&other.device.name, other.port, other.chosen_gid())
    }

    /// `None` unless it is still active.
    pub(super) fn reread(&self) -> Option<Self> {
        let mut now = device_port(&self.device, self.port, self.chosen_gid())?;
        now.address.traffic_class = self.address.traffic_class;
        Some(now)
    }

    fn chosen_gid(&self) -> Option<u8> {
        self.is_gid_chosen.then_some(self.gid_index)
    }
}

impl fmt::Display for DevicePort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Address { is_ethernet, gid, mtu, .. } = self.address;
        let (kind, gid) = (if is_ethernet { "RoCE" } else { "InfiniBand" }, Ipv6Addr::from(gid));
        let (name, gid, mtu) = (&self.device.name, gid.to_canonical(), 128u32 << mtu.min(5));
        write!(f, "{name}:{}:{} ({kind}, {gid}, MTU {mtu})", self.port, self.gid_index)
    }
}

/// Keeps each device open once it has been used, so that memory is registered on it once.
#[derive(Debug)]
pub struct Devices {
    open: Mutex<Vec<Arc<Device>>>,
    largest_region: u64,
}

impl Default for Devices {
    fn default() -> Self {
        Self::with_largest_region(u64::MAX)
    }
}

impl Devices {
    /// As if no device could register more than this at once.
    pub fn with_largest_region(bytes: u64) -> Self {
        Self { open: Mutex::default(), largest_region: bytes }
    }

    /// The active ports of each `DEVICE[:PORT[:GID]]`, or with none chosen, of every device. It fails
    /// if there is none.
    pub fn device_ports(
        &self,
        chosen: &[String],
        traffic_class: u8,
    ) -> io::Result<Vec<DevicePort>> {
        let (list, mut device_ports) = (List::new()?, Vec::new());
        let mut last_failure = io::Error::other("there is no RDMA device; see `ibv_devices`");
        for choice in if chosen.is_empty() { list.names() } else { chosen.into() } {
            match self.choose(&list, &choice) {
                Ok(found) => device_ports.extend(found),
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => return Err(error),
                Err(error) => last_failure = error,
            }
        }
        if device_ports.is_empty() {
            return Err(last_failure);
        }
        device_ports.truncate(u8::MAX.into());
        device_ports
            .iter_mut()
            .for_each(|device_port| device_port.address.traffic_class = traffic_class);
        Ok(device_ports)
    }

    fn choose(&self, list: &List, choice: &str) -> io::Result<Vec<DevicePort>> {
        let describe = |why: &str| format!("RDMA device {:?} {why}", choice.trim());
        let fail = |why: &str| io::Error::new(io::ErrorKind::InvalidInput, describe(why));
        let mut fields = choice.split(':').map(str::trim);
        let (name, names) = (fields.next().unwrap_or(""), list.names());
        let numbers: Result<Vec<u8>, _> = fields.map(str::parse).collect();
        let numbers = numbers.ok().filter(|numbers| numbers.len() <= 2);
        let numbers = numbers.ok_or_else(|| fail("is not of the form DEVICE[:PORT[:GID]]"))?;
        let name = names.iter().find(|own| own.eq_ignore_ascii_case(name));
        let name = name.ok_or_else(|| fail(&format!("is not among {names:?}")))?;
        let device = self.open(list, name)?;
        let ports =
            (1..=device.limits.ports).filter(|port| numbers.first().is_none_or(|p| p == port));
        let device_ports: Vec<DevicePort> =
            ports.filter_map(|port| device_port(&device, port, numbers.get(1).copied())).collect();
        if device_ports.is_empty() {
            return Err(io::Error::other(describe(
                "has no such active port and GID; see `ibv_devinfo -v`",
            )));
        }
        Ok(device_ports)
    }

    fn open(&self, list: &List, name: &str) -> io::Result<Arc<Device>> {
        let mut open = lock(&self.open);
        // One whose driver has been reloaded answers no more.
        open.retain(|device| device.name != name || device.port(1).is_ok());
        if let Some(device) = open.iter().find(|device| device.name == name) {
            return Ok(device.clone());
        }
        let device = Arc::new(list.open(name, self.largest_region)?);
        open.push(device.clone());
        Ok(device)
    }
}

fn device_port(device: &Arc<Device>, port: u8, gid_index: Option<u8>) -> Option<DevicePort> {
    let is_gid_chosen = gid_index.is_some();
    let has = device.port(port).ok().filter(|has| has.state == ibv_port_state::IBV_PORT_ACTIVE)?;
    let indexes = (0..=u8::MAX).take(has.gid_tbl_len.try_into().ok()?);
    let indexes = indexes.filter(|&index| gid_index.is_none_or(|chosen| chosen == index));
    let gids = indexes.filter_map(|index| Some((index, device.gid(port, index)?)));
    // RoCE v2 crosses routers, and IPv4 is what most fabrics route.
    let (gid_index, (gid, _)) = gids.min_by_key(|&(_, (gid, is_version_2))| {
        let address = Ipv6Addr::from(gid);
        (!is_version_2, address.to_ipv4_mapped().is_none(), address.is_unicast_link_local())
    })?;
    let address = Address {
        is_ethernet: has.link_layer == IBV_LINK_LAYER_ETHERNET,
        mtu: has.active_mtu.try_into().ok()?,
        reads: device.limits.reads,
        gid,
        lid: has.lid,
        largest_message: has.max_msg_sz,
        ..Address::default()
    };
    Some(DevicePort { device: device.clone(), port, gid_index, is_gid_chosen, address })
}
