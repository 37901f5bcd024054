//! The host's end.

use std::io;
use std::sync::Arc;

use super::Devices;
use super::address::Address;
use super::memory::{Reach, Registered};
use super::stream::{Stream, end_over_stream};
use crate::{Fence, HostEnd, Region};

#[derive(Debug)]
struct Host {
    stream: Stream,
}
end_over_stream!(Host);

impl Devices {
    /// Opens an end on whichever of the `chosen` ports is nearest to the one on offer.
    pub fn dial(&self, chosen: &[String], offer: &[u8]) -> io::Result<(Box<dyn HostEnd>, Vec<u8>)> {
        let (offer, mut device_ports) = (Address::decode(offer)?, self.device_ports(chosen, 0)?);
        device_ports.retain(|device_port| device_port.address.is_ethernet == offer.is_ethernet);
        // Ports on one subnet differ only by chance, so they take turns with the node's.
        let subnet_bits = if offer.is_ethernet { 120 } else { 64 };
        let turn = usize::from(offer.device_port) % device_ports.len().max(1);
        device_ports.rotate_left(turn);
        let device_port = device_ports
            .iter()
            .rev()
            .max_by_key(|device_port| device_port.address.nearness(&offer).min(subnet_bits));
        let device_port = device_port
            .ok_or_else(|| io::Error::other("one side has RoCE, the other InfiniBand"))?;
        let stream = Stream::new(device_port, true)?;
        let details = Address { device_port: offer.device_port, ..stream.queue.address }.encode();
        Ok((Box::new(Host { stream }), details))
    }
}

impl HostEnd for Host {
    fn connect(&mut self, answer: &[u8]) -> io::Result<()> {
        let node = Address::decode(answer)?;
        self.stream.queue.connect(&node, node.traffic_class)?;
        self.stream.greet()
    }

    fn share(&mut self, region: &Region) -> io::Result<Vec<u8>> {
        let device = &self.stream.queue.device_port.device;
        // The registration keeps the device alive, so its address names nothing else.
        region.key_on(&format!("rdma {:p}", Arc::as_ptr(device)), |memory| {
            // SAFETY: the region drops the registration before the memory.
            let registered =
                unsafe { Registered::within(device, memory, region.dma_buf(), Reach::Remote) }?;
            Ok((registered.keys.encode(), Box::new(registered)))
        })
    }

    fn revoke(mut self: Box<Self>) -> Option<Fence> {
        if self.stream.queue.destroy() { None } else { Some(Box::new(|| false)) }
    }
}
