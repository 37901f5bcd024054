//! The host's end.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::rings::{self, Rings, Side};
use crate::mapping::Mapping;
use crate::{ControlSocket, End, Fence, HostEnd, Region, Wants};

#[derive(Debug)]
struct Host {
    rings: Rings,
    /// The rings, until the node has been given them.
    file: Option<OwnedFd>,
    control_socket: Arc<ControlSocket>,
}

/// The details for the node are its own offer.
pub fn dial(control_socket: &Arc<ControlSocket>) -> io::Result<Box<dyn HostEnd>> {
    let (mapping, file) = Mapping::create(rings::LEN)?;
    let rings = Rings::new(mapping, control_socket.clone(), Side::Host);
    Ok(Box::new(Host { rings, file: Some(file), control_socket: control_socket.clone() }))
}

impl End for Host {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.rings.read(into)
    }

    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        self.rings.write(from)
    }

    fn arm(&mut self, wants: Wants) -> bool {
        self.rings.arm(wants)
    }
}

impl HostEnd for Host {
    fn connect(&mut self, _: &[u8]) -> io::Result<()> {
        self.file.take().map_or(Ok(()), |file| self.control_socket.send_file(file.as_fd()))
    }

    fn share(&mut self, region: &Region) -> io::Result<Vec<u8>> {
        self.control_socket.send_file(region.file()?).map(|()| Vec::new())
    }

    fn revoke(self: Box<Self>) -> Option<Fence> {
        self.rings.set_flag(true);
        let is_quiet =
            move || !self.rings.is_other_flag_set() || self.control_socket.has_peer_left();
        if is_quiet() { None } else { Some(Box::new(is_quiet)) }
    }
}
