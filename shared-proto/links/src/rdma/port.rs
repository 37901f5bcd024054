//! One shard's way onto the fabric. Connecting a queue pair waits for the host's address to resolve,
//! for a second or more if it never does, so other threads do that.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};

use rustix::event::{EventfdFlags, eventfd};

use super::address::Address;
use super::device::Device;
use super::memory::{Reach, Registered};
use super::{Fabric, node};
use crate::{Accepted, Accepting, ControlSocket, NodePort, lock};

/// More connections wait for a thread.
const MOST_THREADS: usize = 16;

/// The arena, on each device that has been used.
#[derive(Debug)]
struct Arena {
    memory: *mut [u8],
    registered: Mutex<Vec<Arc<Registered>>>,
}

// SAFETY: the memory is only named to devices, and the port joins the threads that share this.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    fn on(&self, device: &Arc<Device>) -> io::Result<Arc<Registered>> {
        let mut registered = lock(&self.registered);
        if let Some(known) = registered.iter().find(|own| Arc::ptr_eq(&own.device, device)) {
            return Ok(known.clone());
        }
        // A device whose driver has been reloaded comes back as another.
        registered.retain(|own| own.device.name != device.name);
        // SAFETY: the promise to `Port::new`.
        let new = Arc::new(unsafe { Registered::new(device, self.memory, Reach::Local) }?);
        registered.push(new.clone());
        Ok(new)
    }
}

type Slot = Arc<Mutex<Option<io::Result<(node::Node, Vec<u8>)>>>>;

#[derive(Debug)]
struct Connecting(Slot);

impl Accepting for Connecting {
    fn poll(&mut self) -> Option<io::Result<Accepted>> {
        Some(lock(&self.0).take()?.map(|(end, answer)| (Box::new(end) as _, answer)))
    }
}

#[derive(Debug)]
pub struct Port {
    fabric: Arc<Fabric>,
    arena: Arc<Arena>,
    waiting: VecDeque<(usize, Address, Slot)>,
    /// Each with the id of its end.
    threads: Vec<(usize, JoinHandle<()>)>,
    done: (mpsc::Sender<thread::ThreadId>, mpsc::Receiver<thread::ThreadId>),
    signal: Arc<OwnedFd>,
}

impl Port {
    /// # Safety
    /// The arena outlives the port and its ends.
    pub unsafe fn new(fabric: &Arc<Fabric>, memory: *mut [u8]) -> io::Result<Self> {
        let arena = Arc::new(Arena { memory, registered: Mutex::default() });
        fabric.active_ports().iter().try_for_each(|port| arena.on(&port.device).map(drop))?;
        let signal = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (waiting, threads, done) = (VecDeque::new(), Vec::new(), mpsc::channel());
        Ok(Self { fabric: fabric.clone(), arena, waiting, threads, done, signal })
    }

    fn start(&mut self, id: usize, host: Address, slot: &Slot) -> io::Result<()> {
        let (fabric, arena, slot) = (self.fabric.clone(), self.arena.clone(), slot.clone());
        let (done, signal) = (self.done.0.clone(), self.signal.clone());
        let thread = thread::Builder::new().name("rdma-connect".into()).spawn(move || {
            let port = fabric.port(host.device_port);
            let end = port.and_then(|port| node::connect(&port, arena.on(&port.device)?, &host));
            *lock(&slot) = Some(end);
            // If the host has left meanwhile, this closes its queue pair.
            drop(slot);
            let _ = (done.send(thread::current().id()), rustix::io::write(&signal, &[1; 8]));
        })?;
        self.threads.push((id, thread));
        Ok(())
    }

    /// Gives the id of an end whose thread has ended, and has rung the signal.
    fn join_one(&mut self) -> Option<usize> {
        let ended = self.done.1.try_recv().ok()?;
        let position = self.threads.iter().position(|(_, own)| own.thread().id() == ended)?;
        let (id, thread) = self.threads.swap_remove(position);
        let _ = thread.join();
        Some(id)
    }
}

impl NodePort for Port {
    fn accept(
        &mut self,
        id: usize,
        _: &Arc<ControlSocket>,
        details: &[u8],
    ) -> io::Result<Box<dyn Accepting>> {
        let slot = Slot::default();
        self.waiting.push_back((id, Address::decode(details)?, slot.clone()));
        Ok(Box::new(Connecting(slot)))
    }

    fn signal(&self) -> Option<BorrowedFd<'_>> {
        Some(self.signal.as_fd())
    }

    fn turn(&mut self, wake: &mut dyn FnMut(usize)) {
        let mut may_have_rung = !self.threads.is_empty();
        while std::mem::take(&mut may_have_rung) {
            let _ = rustix::io::read(&self.signal, &mut [0; 8]);
            while let Some(id) = self.join_one() {
                may_have_rung = true;
                wake(id);
            }
        }
        while self.threads.len() < MOST_THREADS
            && let Some((id, host, slot)) = self.waiting.pop_front()
        {
            let is_awaited = Arc::strong_count(&slot) > 1;
            if is_awaited && let Err(error) = self.start(id, host, &slot) {
                *lock(&slot) = Some(Err(error));
                wake(id);
            }
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.threads.drain(..).for_each(|(_, thread)| _ = thread.join());
    }
}
