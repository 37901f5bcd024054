//! The node's end.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kvdock_proto::Registration;

use super::copy;
use super::rings::{self, Rings, Side};
use crate::mapping::Mapping;
use crate::{Accepting, ControlSocket, Direction, End, NodeEnd, NodePort, Task, Wants, invalid};

/// A host that revokes its regions waits for no more than this.
const BYTES_PER_COPY: usize = 256 << 10;
/// A smaller region is likely to be in the CPU's cache, and its host to read it from there.
const UNCACHED_REGION: usize = 16 << 20;
/// Less than this does not pay for the fence that follows a copy past the caches.
const LEAST_UNCACHED_COPY: usize = 16 << 10;
/// Half of what Linux allows a process by default. The allocator needs the rest.
const MOST_MAPPINGS: usize = 32_768;
const SLOW_TO_FREE: usize = 16 << 20;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug)]
pub struct Port {
    pub offer: Vec<u8>,
}

impl NodePort for Port {
    fn accept(
        &mut self,
        _: usize,
        control_socket: &Arc<ControlSocket>,
        details: &[u8],
    ) -> io::Result<Box<dyn Accepting>> {
        if details != self.offer {
            return Err(invalid("on the host's machine, that socket is another node's"));
        }
        let (control_socket, regions, _allowance) =
            (control_socket.clone(), Vec::new(), Allowance::take()?);
        let node: Box<dyn NodeEnd> =
            Box::new(Node { control_socket, rings: None, regions, _allowance });
        Ok(Box::new(Some((node, Vec::new()))))
    }
}

/// The right to one mapping.
#[derive(Debug)]
struct Allowance;

impl Allowance {
    fn take() -> io::Result<Self> {
        let (is_within, taken) = (MAPPINGS.fetch_add(1, Ordering::Relaxed) < MOST_MAPPINGS, Self);
        is_within.then_some(taken).ok_or_else(|| invalid("the node has mapped too many regions"))
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Ordering::Relaxed);
    }
}

#[derive(Debug, Default)]
struct Slot(Option<(Mapping, Allowance)>);

impl Drop for Slot {
    fn drop(&mut self) {
        // After a host's death this frees all of its pages, which must not hold up the shard.
        if let Some(large) = self.0.take_if(|(mapping, _)| mapping.bytes().len() > SLOW_TO_FREE) {
            let _ = std::thread::Builder::new().name("unmap".into()).spawn(|| drop(large));
        }
    }
}

#[derive(Debug)]
struct Node {
    control_socket: Arc<ControlSocket>,
    rings: Option<Rings>,
    regions: Vec<Slot>,
    _allowance: Allowance,
}

impl Node {
    /// The first descriptor that the host sends.
    fn rings(&mut self) -> io::Result<&mut Rings> {
        if self.rings.is_none()
            && let Some(file) = self.control_socket.take_file()?
        {
            let mapping = Mapping::accept(file, rings::LEN as u64)?;
            self.rings = Some(Rings::new(mapping, self.control_socket.clone(), Side::Node));
        }
        self.rings.as_mut().ok_or(ErrorKind::WouldBlock.into())
    }
}

impl End for Node {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.rings()?.read(into)
    }

    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        self.rings()?.write(from)
    }

    fn arm(&mut self, wants: Wants) -> bool {
        match &self.rings {
            Some(rings) => rings.arm(wants),
            None => self.control_socket.has_file(),
        }
    }
}

impl NodeEnd for Node {
    fn register(&mut self, region: &Registration) -> io::Result<()> {
        let file =
            self.control_socket.take_file()?.ok_or_else(|| invalid("a region has no memfd"))?;
        let slot = usize::from(region.slot);
        self.regions.resize_with(self.regions.len().max(slot + 1), Slot::default);
        self.regions[slot] =
            Slot(Some((Mapping::accept(file, region.length)?, Allowance::take()?)));
        Ok(())
    }

    unsafe fn copy(&mut self, task: Task) -> io::Result<usize> {
        let (arena, length) = (task.arena.cast::<u8>(), task.arena.len().min(BYTES_PER_COPY));
        let region = self.regions.get(usize::from(task.slot)).and_then(|slot| slot.0.as_ref());
        let is_large = region.is_some_and(|(mapping, _)| mapping.bytes().len() >= UNCACHED_REGION);
        let host = region.and_then(|(mapping, _)| mapping.at(task.offset, length));
        let host = host.ok_or_else(|| invalid("a scatter-gather entry is outside its region"))?;
        let (from, to, is_cold) = match task.direction {
            Direction::FromHost => (host, arena, true),
            Direction::ToHost => (arena, host, is_large),
        };
        let rings = self.rings()?;
        rings.set_flag(true);
        if !rings.is_other_flag_set() {
            // SAFETY: the caller vouches for the arena. The region is mapped apart from it and
            // cannot shrink; if the host writes there meanwhile, it spoils only its own block.
            unsafe {
                if is_cold && length >= LEAST_UNCACHED_COPY {
                    copy::past_caches(from, to, length);
                } else {
                    from.copy_to_nonoverlapping(to, length);
                }
            }
        }
        rings.set_flag(false);
        // A host that has given up may already have changed what was read.
        if rings.is_other_flag_set() {
            Err(ErrorKind::ConnectionAborted.into())
        } else {
            Ok(length)
        }
    }

    fn settle(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    fn stop(&mut self) -> bool {
        true
    }
}
