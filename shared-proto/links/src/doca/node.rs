//! The node's port and ends.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvdock_proto::Registration;

use super::copies::Tally;
use super::device::Representor;
use super::dma::Job;
use super::engine::Engine;
use super::hub::Hub;
use super::memory::{Map, Spot};
use super::{Settings, wire};
use crate::{Accepting, ControlSocket, Direction, End, NodeEnd, NodePort, Task, Wants, invalid};

const TIME_TO_DRAIN: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Port {
    hub: Rc<RefCell<Hub>>,
    engine: Rc<Engine>,
    arena: Rc<Map>,
}

impl Port {
    /// # Safety
    /// The arena outlives the port and its ends.
    pub unsafe fn new(settings: &Settings, arena: *mut [u8]) -> io::Result<Self> {
        let (representor, engine) = (Representor::open(settings)?, Rc::new(Engine::new()?));
        // SAFETY: the caller's promise.
        let arena = Rc::new(unsafe { Map::local(representor.device(), arena) }?);
        let hub = Rc::new(RefCell::new(Hub::new(engine.clone(), representor)?));
        Ok(Self { hub, engine, arena })
    }
}

impl NodePort for Port {
    fn accept(
        &mut self,
        id: usize,
        control_socket: &Arc<ControlSocket>,
        details: &[u8],
    ) -> io::Result<Box<dyn Accepting>> {
        let (key, answer) = self.hub.borrow_mut().open(id, details)?;
        let node = Node {
            key,
            hub: self.hub.clone(),
            arena: self.arena.clone(),
            regions: HashMap::new(),
            tally: Tally::new(key),
            stopped_at: None,
            _control_socket: control_socket.clone(),
        };
        Ok(Box::new(Some((Box::new(node) as Box<dyn NodeEnd>, answer.encode()))))
    }

    fn signal(&self) -> Option<BorrowedFd<'_>> {
        Some(self.engine.signal())
    }

    fn turn(&mut self, wake: &mut dyn FnMut(usize)) {
        let ids = self.hub.borrow_mut().turn();
        ids.into_iter().for_each(wake);
    }
}

/// A host's region, where and as long as the host claims. DOCA checks each copy against the export.
#[derive(Debug)]
struct Import {
    map: Rc<Map>,
    address: u64,
    length: u64,
}

impl Import {
    fn address_of(&self, offset: u64, length: usize) -> Option<usize> {
        let end = offset.checked_add(length as u64).filter(|&end| end <= self.length)?;
        Some(usize::try_from(self.address.checked_add(end)?).ok()? - length)
    }
}

#[derive(Debug)]
struct Node {
    key: u64,
    hub: Rc<RefCell<Hub>>,
    arena: Rc<Map>,
    regions: HashMap<u16, Import>,
    tally: Rc<Tally>,
    stopped_at: Option<Instant>,
    /// Its closing lifts the host's fence, so it stays open for as long as this could copy.
    _control_socket: Arc<ControlSocket>,
}

impl Node {
    fn check(&self) -> io::Result<()> {
        self.tally.check().and_then(|()| self.hub.borrow().check(self.key))
    }

    fn cancel(&self) {
        self.hub.borrow_mut().copies.fail(&self.tally, "the link has been stopped");
    }
}

impl End for Node {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.tally.check()?;
        self.hub.borrow_mut().read(self.key, into)
    }

    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        self.hub.borrow_mut().write(self.key, from)
    }

    fn arm(&mut self, wants: Wants) -> bool {
        self.stopped_at.is_none()
            && (self.tally.check().is_err() || self.hub.borrow_mut().arm(self.key, wants))
    }
}

impl NodeEnd for Node {
    fn register(&mut self, region: &Registration) -> io::Result<()> {
        self.regions.remove(&region.slot);
        let (address, descriptor) = wire::split_key(&region.key)?;
        let map = Rc::new(Map::import(self.arena.device(), descriptor)?);
        self.regions.insert(region.slot, Import { map, address, length: region.length });
        Ok(())
    }

    unsafe fn copy(&mut self, task: Task) -> io::Result<usize> {
        self.check()?;
        let region = self.regions.get(&task.slot);
        let (region, address) = region
            .and_then(|region| Some((region, region.address_of(task.offset, task.arena.len())?)))
            .ok_or_else(|| invalid("a scatter-gather entry is outside its region"))?;
        let (copies, mut taken) = (&mut self.hub.borrow_mut().copies, 0);
        while taken < task.arena.len() && self.tally.has_room() {
            let length = (task.arena.len() - taken).min(copies.longest());
            let host = Spot { map: region.map.clone(), address: address + taken };
            let address = task.arena.expose_provenance() + taken;
            let own = Spot { map: self.arena.clone(), address };
            let (from, to) = match task.direction {
                Direction::FromHost => (host, own),
                Direction::ToHost => (own, host),
            };
            // SAFETY: neither `settle` nor `stop` is true while the job can run.
            unsafe { copies.add(Job { from, to, length, tally: self.tally.clone() }) };
            taken += length;
        }
        Ok(taken)
    }

    fn settle(&mut self) -> io::Result<bool> {
        if !self.tally.is_finished() {
            self.hub.borrow_mut().pump();
        }
        self.check().map(|()| self.tally.is_finished())
    }

    fn stop(&mut self) -> bool {
        self.cancel();
        let is_late = self.stopped_at.get_or_insert_with(Instant::now).elapsed() > TIME_TO_DRAIN;
        let mut hub = self.hub.borrow_mut();
        hub.pump();
        (hub.drain(self.key) || is_late) && !self.tally.has_jobs()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.cancel();
        self.hub.borrow_mut().close(self.key);
    }
}
