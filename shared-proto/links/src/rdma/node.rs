//! The node's end.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvdock_proto::Registration;

use super::DevicePort;
use super::address::{Address, Keys};
use super::memory::Registered;
use super::queue::{Local, Verb};
use super::stream::{Stream, end_over_stream};
use crate::{Direction, NodeEnd, Task, invalid};

/// How long a last reply gets to arrive.
const LINGER: Duration = Duration::from_millis(500);
/// After so long with no flush, destroying the queue pair is the proof that its work has ended.
const FLUSH: Duration = Duration::from_secs(3);

/// Gives the end, and the answer for its host. It blocks while the host's address is resolved.
pub(super) fn connect(
    device_port: &DevicePort,
    arena: Arc<Registered>,
    host: &Address,
) -> io::Result<(Node, Vec<u8>)> {
    let stream = Stream::new(device_port, false)?;
    stream.queue.connect(host, device_port.address.traffic_class)?;
    let answer = Address { device_port: host.device_port, ..stream.queue.address }.encode();
    let largest_message = host.largest_message.min(device_port.address.largest_message);
    Ok((Node { stream, arena, regions: Vec::new(), largest_message, stopped: None }, answer))
}

#[derive(Debug)]
pub(super) struct Node {
    stream: Stream,
    arena: Arc<Registered>,
    regions: Vec<Option<Keys>>,
    largest_message: u32,
    stopped: Option<Instant>,
}
end_over_stream!(Node);

impl NodeEnd for Node {
    fn register(&mut self, region: &Registration) -> io::Result<()> {
        let slot = usize::from(region.slot);
        self.regions.resize(self.regions.len().max(slot + 1), None);
        self.regions[slot] = Some(Keys::decode(&region.key)?);
        Ok(())
    }

    unsafe fn copy(&mut self, task: Task) -> io::Result<usize> {
        self.stream.check()?;
        if !self.stream.has_room_to_copy() {
            return Ok(0);
        }
        let region = self.regions.get(usize::from(task.slot)).and_then(Option::as_ref);
        let remote = region.and_then(|keys| keys.locate(task.offset));
        let local =
            self.arena.keys.locate((task.arena.addr() as u64).wrapping_sub(self.arena.keys.start));
        let ((address, key, remote_left), (own_address, own_key, local_left)) =
            remote
                .zip(local)
                .ok_or_else(|| invalid("a scatter-gather entry is outside its region"))?;
        let length = (task.arena.len() as u64).min(remote_left).min(local_left);
        let length = u32::try_from(length).unwrap_or(u32::MAX).min(self.largest_message);
        let verb = match task.direction {
            Direction::FromHost => Verb::Read(address, key),
            Direction::ToHost => Verb::Write(address, key),
        };
        // SAFETY: the arena is registered, and the caller waits for `settle` or `stop`.
        unsafe { self.stream.push_copy(verb, Local(own_address, own_key, length)) };
        Ok(length as usize)
    }

    fn settle(&mut self) -> io::Result<bool> {
        self.stream.post()?;
        self.stream.reap();
        self.stream.check().map(|()| self.stream.copies == 0)
    }

    fn stop(&mut self) -> bool {
        let is_first = self.stopped.is_none();
        let waited = self.stopped.get_or_insert_with(Instant::now).elapsed();
        if is_first && self.stream.copies > 0 {
            self.stream.queue.flush();
            // Whatever was counted must be posted, to be flushed.
            let _ = self.stream.post();
        }
        self.stream.reap();
        let waits = match self.stream.copies {
            0 => self.stream.is_sending() && self.stream.check().is_ok() && waited < LINGER,
            _ => waited < FLUSH,
        };
        !waits && (self.stream.queue.destroy() || self.stream.copies == 0)
    }
}
