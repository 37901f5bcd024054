//! The host's end.

use std::any::Any;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::channel::{Channel, Limits};
use super::device::{Device, Role};
use super::engine::{ContextState, Engine, Event};
use super::memory::Map;
use super::stream::{Sender, Stream};
use super::wire::{self, Answer, Ticket};
use crate::{ControlSocket, End, Fence, HostEnd, Region, Wants};

/// A node speaks only when it has been asked, so an idle connection can look seldom.
const LONGEST_POLL_GAP: Duration = Duration::from_millis(100);

/// `device` is a PCI address. Without one it takes the first device that can do the job.
pub fn dial(
    device: Option<&str>,
    control_socket: &Arc<ControlSocket>,
) -> io::Result<(Box<dyn HostEnd>, Vec<u8>)> {
    let device = Device::open(device, Role::Host)?;
    let (limits, engine) = (Limits::of(&device)?, Rc::new(Engine::new()?));
    let host = Host { line: None, engine, device, limits, control_socket: control_socket.clone() };
    Ok((Box::new(host), wire::details(limits.message)))
}

#[derive(Debug)]
struct Host {
    line: Option<Line>,
    engine: Rc<Engine>,
    device: Arc<Device>,
    limits: Limits,
    control_socket: Arc<ControlSocket>,
}

// SAFETY: DOCA's objects are tied to no thread, and every holder of the engine is in here.
unsafe impl Send for Host {}

#[derive(Debug)]
struct Line {
    client: Channel,
    stream: Stream,
    /// Until it has been sent.
    ticket: Option<Ticket>,
}

impl Line {
    fn can_write(&self) -> bool {
        self.ticket.is_none() && self.stream.can_write() && self.client.pause().is_none()
    }

    fn pump(&mut self, engine: &Engine) {
        let mut has_sent = false;
        engine.progress(|event| match event {
            Event::Message(_, message) => self.stream.receive(message),
            Event::Sent(_, result) => {
                has_sent = true;
                self.stream.sent(result);
            }
            _ => {}
        });
        self.client.resume(has_sent);
        match self.client.context.state() {
            ContextState::Starting => {}
            ContextState::Running => self.speak(),
            ContextState::Stopping | ContextState::Idle => {
                let cause = "the Comch connection to the node has ended, or was refused";
                self.stream.fail(&io::Error::new(ErrorKind::ConnectionAborted, cause));
            }
        }
    }

    /// Sends what the link itself has to say.
    fn speak(&mut self) {
        let Some(ticket) = self.ticket else {
            return self.stream.pay(sender(&mut self.client));
        };
        match sender(&mut self.client)(ticket.into()) {
            Ok(is_sent) => self.ticket = self.ticket.filter(|_| !is_sent),
            Err(error) => _ = self.stream.fail(&error),
        }
    }
}

fn sender(client: &mut Channel) -> impl Sender {
    move |message| {
        let peer = client.server_peer().ok_or(ErrorKind::ConnectionAborted)?;
        // SAFETY: the client has only now given its peer.
        unsafe { client.send(peer, 0, message) }
    }
}

impl End for Host {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let line = self.line.as_mut().ok_or(ErrorKind::WouldBlock)?;
        if !line.stream.can_read() {
            line.pump(&self.engine);
        }
        let result = line.stream.read(into);
        line.stream.pay(sender(&mut line.client));
        result
    }

    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        let line = self.line.as_mut().ok_or(ErrorKind::WouldBlock)?;
        if !line.can_write() {
            line.pump(&self.engine);
        }
        if line.ticket.is_some() {
            return line.stream.check().and(Err(ErrorKind::WouldBlock.into()));
        }
        self.engine.expect_news();
        line.stream.write(from, sender(&mut line.client))
    }

    fn signal(&self) -> Option<BorrowedFd<'_>> {
        Some(self.engine.signal())
    }

    fn acknowledge(&mut self) {
        self.engine.disarm();
    }

    fn arm(&mut self, wants: Wants) -> bool {
        let Some(line) = &mut self.line else { return false };
        line.pump(&self.engine);
        let has_news = line.stream.check().is_err()
            || (wants.read && line.stream.can_read())
            || (wants.write && line.can_write());
        if !has_news {
            let gap = self.engine.poll_gap(LONGEST_POLL_GAP);
            self.engine.arm(Some(line.client.pause().map_or(gap, |pause| pause.min(gap))));
        }
        has_news
    }
}

impl HostEnd for Host {
    fn connect(&mut self, answer: &[u8]) -> io::Result<()> {
        let answer = Answer::decode(answer, self.limits.message, self.limits.name)?;
        let client = Channel::client(&self.engine, self.device.clone(), &answer.server)?;
        let address = &self.device.address;
        client.context.start(&format!("reach the node through {address} (is it on that card?)"))?;
        self.engine.expect_news();
        let (stream, ticket) = (Stream::new(answer.message), Some(answer.ticket));
        self.line = Some(Line { client, stream, ticket });
        Ok(())
    }

    fn share(&mut self, region: &Region) -> io::Result<Vec<u8>> {
        region.key_on(&format!("doca {}", self.device.address), |memory| {
            // SAFETY: the region drops the map before its memory goes.
            let (map, descriptor) = unsafe { Map::export(&self.device, memory) }?;
            Ok((wire::key(memory.addr(), &descriptor), Box::new(map) as Box<dyn Any + Send>))
        })
    }

    /// The exports outlive the link, so only the node can say that its copies have ended.
    fn revoke(self: Box<Self>) -> Option<Fence> {
        let control_socket = self.control_socket.clone();
        drop(self);
        Some(Box::new(move || control_socket.has_peer_left()))
    }
}
