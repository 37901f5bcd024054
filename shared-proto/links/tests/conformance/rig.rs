//! A port and its links. Every wait goes by `arm` and the descriptors, so a lost wake-up fails.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvdock_links::{
    Accepted, Accepting, ControlSocket, Direction, HostEnd, NodeEnd, NodePort, Region, Task, Wants,
};
use kvdock_proto::Registration;
use rustix::event::{PollFd, PollFlags, poll};

pub const ARENA: usize = 12 << 20;
const PATIENCE: Duration = Duration::from_secs(60);
const READ: Wants = Wants { read: true, write: false };
const WRITE: Wants = Wants { read: false, write: true };

pub type Dial = Box<dyn Fn(&Arc<ControlSocket>) -> (Box<dyn HostEnd>, Vec<u8>)>;

pub struct Rig {
    port: Box<dyn NodePort>,
    dial: Dial,
    pub arena: Region,
    links: usize,
}

pub struct Pair {
    pub host: Option<Box<dyn HostEnd>>,
    node: Box<dyn NodeEnd>,
    /// The host's and the node's.
    control_sockets: [Arc<ControlSocket>; 2],
}

#[allow(clippy::mut_from_ref)] // The tests use one slice of a region at a time.
pub fn bytes(region: &Region) -> &mut [u8] {
    // SAFETY: the region is mapped, and the tests look only when no copy should be in flight.
    unsafe { &mut *region.bytes() }
}

pub fn random(seed: u64, length: usize) -> Region {
    let region = Region::new(length).unwrap();
    fastrand::Rng::with_seed(seed).fill(bytes(&region));
    region
}

impl Rig {
    pub fn new(open: impl FnOnce(*mut [u8]) -> (Box<dyn NodePort>, Dial)) -> Self {
        let arena = random(0, ARENA);
        let (port, dial) = open(arena.bytes());
        Self { port, dial, arena, links: 0 }
    }

    /// A link on which the node has spoken first, as it does with its welcome.
    pub fn link(&mut self) -> Pair {
        let sockets: [UnixStream; 2] = UnixStream::pair().unwrap().into();
        let control_sockets = sockets.map(|socket| Arc::new(ControlSocket::new(socket.into())));
        let (mut host, details) = (self.dial)(&control_sockets[0]);
        self.links += 1;
        let mut accepting = self.port.accept(self.links, &control_sockets[1], &details).unwrap();
        let (node, answer) = self.finish(&mut *accepting).unwrap();
        host.connect(&answer).unwrap();
        let mut pair = Pair { host: Some(host), node, control_sockets };
        assert_eq!(self.carry(&mut pair, Direction::ToHost, b"welcome", 100), b"welcome");
        pair
    }

    #[cfg(feature = "rdma")]
    pub fn accept_edited(&mut self, edit: impl FnOnce(&mut [u8])) -> Box<dyn Accepting> {
        let socket = Arc::new(ControlSocket::new(UnixStream::pair().unwrap().0.into()));
        let (_, mut details) = (self.dial)(&socket);
        edit(&mut details);
        let accepting = self.port.accept(0, &socket, &details).unwrap();
        self.port.turn(&mut |_| {});
        accepting
    }

    pub fn finish(&mut self, accepting: &mut dyn Accepting) -> io::Result<Accepted> {
        loop {
            if let Some(accepted) = accepting.poll() {
                return accepted;
            }
            let mut has_news = false;
            self.port.turn(&mut |_| has_news = true);
            let mut signal = [PollFd::from_borrowed_fd(self.port.signal().unwrap(), PollFlags::IN)];
            let patience = PATIENCE.try_into().unwrap();
            assert!(has_news || poll(&mut signal, Some(&patience)) == Ok(1), "a wake-up was lost");
        }
    }

    /// Sends `sent` as far ahead as the link allows, and reads it `sip` bytes at a time.
    pub fn carry(&mut self, pair: &mut Pair, way: Direction, sent: &[u8], sip: usize) -> Vec<u8> {
        let (mut written, mut got, mut buffer) = (0, Vec::new(), vec![0; sip]);
        while got.len() < sent.len() {
            let host: &mut dyn kvdock_links::End = pair.host.as_deref_mut().unwrap();
            let node: &mut dyn kvdock_links::End = &mut *pair.node;
            let (from, to) = if way == Direction::ToHost { (node, host) } else { (host, node) };
            if written < sent.len()
                && let Some(count) = unless_blocked(from.write(&sent[written..]))
            {
                written += count;
            } else if let Some(count) = unless_blocked(to.read(&mut buffer)) {
                got.extend(&buffer[..count]);
            } else {
                let writer = if written < sent.len() { WRITE } else { Wants::default() };
                let wants = if way == Direction::ToHost { [READ, writer] } else { [writer, READ] };
                assert!(self.wait(pair, wants, PATIENCE), "a wake-up was lost");
            }
        }
        got
    }

    /// Starts every byte of a copy, and waits for no more than that needs.
    pub fn start(&mut self, pair: &mut Pair, mut task: Task) -> io::Result<()> {
        while !task.arena.is_empty() {
            // SAFETY: it is within the arena, which the tests leave alone until it has settled.
            let taken = unsafe { pair.node.copy(task) }?;
            let rest = task.arena.cast::<u8>().wrapping_add(taken);
            task.arena = std::ptr::slice_from_raw_parts_mut(rest, task.arena.len() - taken);
            task.offset += taken as u64;
            if taken == 0 {
                let _ = self.settle(pair)?;
            }
        }
        Ok(())
    }

    pub fn task(&self, direction: Direction, at: usize, length: usize, offset: usize) -> Task {
        let arena = &raw mut bytes(&self.arena)[at..at + length];
        Task { direction, arena, slot: 3, offset: offset as u64 }
    }

    pub fn copy(&mut self, pair: &mut Pair, task: Task) -> io::Result<()> {
        self.start(pair, task)?;
        self.settle(pair).map(drop)
    }

    pub fn settle(&mut self, pair: &mut Pair) -> io::Result<bool> {
        while !pair.node.settle()? {
            assert!(self.wait(pair, [Wants::default(); 2], PATIENCE), "a wake-up was lost");
        }
        Ok(true)
    }

    /// Stops the node's end, and closes its control socket.
    pub fn stop(&mut self, mut pair: Pair) {
        let started = Instant::now();
        while !pair.node.stop() {
            assert!(started.elapsed() < PATIENCE, "the end does not stop");
            self.wait(&mut pair, [Wants::default(); 2], Duration::from_millis(100));
        }
    }

    /// False if there was no news in time.
    fn wait(&mut self, pair: &mut Pair, wants: [Wants; 2], timeout: Duration) -> bool {
        let mut has_news = pair.host.as_mut().is_some_and(|host| host.arm(wants[0]));
        has_news |= pair.node.arm(wants[1]);
        self.port.turn(&mut |_| has_news = true);
        if has_news {
            return true;
        }
        let host = pair.host.as_ref().and_then(|host| host.signal());
        let control_sockets =
            pair.control_sockets.each_ref().map(|control_socket| Some(control_socket.as_fd()));
        let all =
            [host, pair.node.signal(), control_sockets[0], control_sockets[1], self.port.signal()];
        let watch = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        let mut polled: Vec<_> = all.into_iter().flatten().map(watch).collect();
        let count = poll(&mut polled, Some(&timeout.try_into().unwrap())).unwrap();
        let mut ready = polled.iter().map(|fd| !fd.revents().is_empty());
        let ready = all.map(|fd: Option<BorrowedFd<'_>>| fd.is_some() && ready.next().unwrap());
        pair.host.iter_mut().filter(|_| ready[0]).for_each(|host| host.acknowledge());
        if ready[1] {
            pair.node.acknowledge();
        }
        let _ = pair.control_sockets.each_ref().map(|control_socket| control_socket.listen());
        count > 0
    }
}

impl Pair {
    /// Shares a region in the slot that [`Rig::task`] names, after `edit` has had its way.
    pub fn share(
        &mut self,
        region: &Region,
        edit: impl FnOnce(&mut Registration),
    ) -> io::Result<()> {
        let key = self.host.as_mut().unwrap().share(region).unwrap();
        let mut registration = Registration { slot: 3, length: region.bytes().len() as u64, key };
        edit(&mut registration);
        self.node.register(&registration)
    }

    /// Submits what has been started, and does not wait.
    pub fn submit(&mut self) {
        let _ = self.node.settle();
    }
}

fn unless_blocked(result: io::Result<usize>) -> Option<usize> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        other => Some(other.unwrap()),
    }
}
