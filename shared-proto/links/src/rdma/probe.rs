//! Tries a port out, against itself.

use std::io;
use std::time::{Duration, Instant};

use super::DevicePort;
use super::memory::{Reach, Registered};
use super::queue::{Local, Verb};
use super::stream::Stream;
use crate::Region;

const LENGTH: u32 = 4096;
const TIMEOUT: Duration = Duration::from_secs(5);

impl DevicePort {
    /// Copies a page between two queue pairs, and then makes more of them. Gives how many it could
    /// have at once, up to `most`.
    pub fn probe(&self, most: usize) -> io::Result<usize> {
        let (from, to) = (Region::new(LENGTH as usize)?, Region::new(LENGTH as usize)?);
        // SAFETY: the regions are new, and the registrations and the streams are dropped before them.
        let (own, remote) = unsafe {
            (*from.bytes()).fill(0x5a);
            let own = Registered::new(&self.device, from.bytes(), Reach::Local)?;
            (own, Registered::new(&self.device, to.bytes(), Reach::Remote)?)
        };
        let (mut node, host) = (Stream::new(self, false)?, Stream::new(self, true)?);
        node.queue.connect(&host.queue.address, self.address.traffic_class)?;
        host.queue.connect(&node.queue.address, self.address.traffic_class)?;
        let places = own.keys.locate(0).zip(remote.keys.locate(0));
        let ((address, key, _), (target, its_key, _)) = places.ok_or(io::ErrorKind::InvalidData)?;
        // SAFETY: as above.
        unsafe { node.push_copy(Verb::Write(target, its_key), Local(address, key, LENGTH)) };
        node.post()?;
        let started = Instant::now();
        while !node.reap() && started.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
        node.check()?;
        // SAFETY: the copy has ended.
        if node.copies > 0 || unsafe { *from.bytes() != *to.bytes() } {
            return Err(io::Error::other(format!("a copy on {self} does not arrive")));
        }
        let more: Vec<Stream> = (2..most).map_while(|_| Stream::new(self, false).ok()).collect();
        Ok(2 + more.len())
    }
}
