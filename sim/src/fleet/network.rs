//! Byte streams between hosts and nodes. A partition holds bytes back, and loses none.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::rc::Rc;

use kvdock::router::Stream;

use super::context::Context;
use super::plan::HOSTS;

/// Small, so that a handover finds transfers half-way.
const SOCKET_BYTES: usize = 3000;

/// Bytes going one way.
#[derive(Debug, Default)]
struct Lane {
    bytes: VecDeque<u8>,
    arrived: usize,
    is_closed: bool,
    /// Whether the reader can tell that it is closed.
    has_ended: bool,
}

/// One end of a connection. Dropping it closes it.
#[derive(Debug)]
pub struct End {
    incoming: Rc<RefCell<Lane>>,
    outgoing: Rc<RefCell<Lane>>,
    pub host: usize,
}

impl End {
    pub fn is_readable(&self) -> bool {
        let lane = self.incoming.borrow();
        lane.has_ended || lane.arrived > 0
    }
}

impl Stream for End {
    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        if !self.is_readable() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let Lane { bytes, arrived, .. } = &mut *self.incoming.borrow_mut();
        let count = (&bytes.make_contiguous()[..*arrived]).read_vectored(into)?;
        bytes.drain(..count);
        *arrived -= count;
        Ok(count)
    }

    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        let bytes = &mut self.outgoing.borrow_mut().bytes;
        let before = bytes.len();
        match (self.incoming.borrow().has_ended, before) {
            (true, _) => return Err(ErrorKind::BrokenPipe.into()),
            (_, SOCKET_BYTES) => return Err(ErrorKind::WouldBlock.into()),
            _ => {}
        }
        for slice in from {
            bytes.extend(&slice[..slice.len().min(SOCKET_BYTES - bytes.len())]);
        }
        Ok(bytes.len() - before)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.outgoing.borrow_mut().is_closed = true;
    }
}

#[derive(Debug)]
struct Connection {
    host: usize,
    node: usize,
    lanes: [Rc<RefCell<Lane>>; 2],
}

#[derive(Debug)]
pub struct Network {
    connections: Vec<Connection>,
    /// By node and host.
    pub cut_until: Vec<[u64; HOSTS]>,
}

impl Network {
    pub fn new(nodes: usize) -> Self {
        Self { connections: Vec::new(), cut_until: vec![[0; HOSTS]; nodes] }
    }

    /// Gives the host's end, and the node's.
    pub fn connect(&mut self, host: usize, node: usize) -> (End, End) {
        let lanes: [Rc<RefCell<Lane>>; 2] = Default::default();
        let end = |from: usize| End {
            incoming: lanes[1 - from].clone(),
            outgoing: lanes[from].clone(),
            host,
        };
        let ends = (end(0), end(1));
        self.connections.push(Connection { host, node, lanes });
        ends
    }

    pub fn carry(&mut self, context: &mut Context) {
        self.connections.retain(|Connection { host, node, lanes }| {
            let is_open = self.cut_until[*node][*host] <= context.now;
            for lane in lanes.iter().filter(|_| is_open) {
                let lane = &mut *lane.borrow_mut();
                let unsent = lane.bytes.len() - lane.arrived;
                let is_slow = unsent > 0 && context.one_in(8);
                lane.arrived += if is_slow { context.below(unsent) } else { unsent };
                lane.has_ended = lane.is_closed && !is_slow;
            }
            !lanes.iter().all(|lane| lane.borrow().is_closed)
        });
    }
}
