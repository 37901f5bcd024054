//! One simulated connection, and all that can go wrong with the messages on it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::rc::Rc;

use kvdock::router::Stream;
use kvdock_proto::{HEADER_LEN, Message, Op, Status};

use crate::packet::Packet;
use crate::plan::Fault;
use crate::world::Context;

/// What the host's kernel holds.
#[derive(Debug, Default)]
struct Socket {
    written: Vec<u8>,
    /// How much more it takes before a write would block.
    room: usize,
    readable: VecDeque<u8>,
    has_ended: bool,
    is_closed_by_host: bool,
}

/// The host's end. Dropping it closes it.
#[derive(Debug)]
pub struct HostEnd(Rc<RefCell<Socket>>);

impl HostEnd {
    pub fn is_readable(&self) -> bool {
        let socket = self.0.borrow();
        socket.has_ended || !socket.readable.is_empty()
    }
}

impl Stream for HostEnd {
    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        if !self.is_readable() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let readable = &mut self.0.borrow_mut().readable;
        let count = (&*readable.make_contiguous()).read_vectored(into)?;
        readable.drain(..count);
        Ok(count)
    }

    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket = &mut *self.0.borrow_mut();
        let room = socket.room;
        match (socket.has_ended, room) {
            (true, _) => return Err(ErrorKind::BrokenPipe.into()),
            (_, 0) => return Err(ErrorKind::WouldBlock.into()),
            _ => {}
        }
        for slice in from {
            let taken = slice.len().min(socket.room);
            socket.written.extend_from_slice(&slice[..taken]);
            socket.room -= taken;
        }
        Ok(room - socket.room)
    }
}

impl Drop for HostEnd {
    fn drop(&mut self) {
        self.0.borrow_mut().is_closed_by_host = true;
    }
}

/// Messages going one way.
#[derive(Debug, Default)]
pub struct Lane {
    pub packets: VecDeque<Packet>,
    /// How much of the first has been delivered.
    pub offset: usize,
    paused_until: u64,
    /// The first packet's offset at which the lane pauses, or the connection is cut.
    trap: Option<(usize, Fault)>,
}

#[derive(Debug)]
pub struct Wire {
    socket: Rc<RefCell<Socket>>,
    pub up: Lane,
    down: Lane,
    is_cut: bool,
    is_closed_by_node: bool,
    /// The last request id from an honest host, which the oracle follows.
    last_request: Option<u64>,
    is_honest: bool,
}

impl Wire {
    pub fn new(is_honest: bool) -> (Self, HostEnd) {
        let socket = Rc::new(RefCell::new(Socket { room: usize::MAX, ..Socket::default() }));
        let (up, down, end) = (Lane::default(), Lane::default(), HostEnd(socket.clone()));
        let (is_cut, is_closed_by_node, last_request) = (false, false, None);
        (Self { socket, up, down, is_cut, is_closed_by_node, last_request, is_honest }, end)
    }

    pub fn cut(&mut self) {
        self.is_cut = true;
        self.up.packets.clear();
        self.down.packets.clear();
        self.socket.borrow_mut().has_ended = true;
    }

    /// Whether nothing more will come from the host.
    pub fn has_host_left(&self) -> bool {
        self.is_cut || (self.socket.borrow().is_closed_by_host && self.up.packets.is_empty())
    }

    pub fn close_by_node(&mut self) {
        self.is_closed_by_node = true;
    }

    pub fn is_finished(&self) -> bool {
        self.is_closed_by_node && self.socket.borrow().has_ended
    }

    /// Whether the node can write. A host that does not read holds it up.
    pub fn has_room(&self) -> bool {
        self.down.packets.len() < 3
    }

    /// Takes in what the host has written.
    pub fn collect(&mut self, context: &mut Context) {
        let mut socket = self.socket.borrow_mut();
        if self.up.packets.len() < 8 {
            socket.room = context.chunk();
        }
        while let Some(mut packet) = Packet::cut(&mut socket.written).filter(|_| !self.is_cut) {
            if self.is_honest {
                context.oracle.host_sends(&packet, &mut self.last_request);
            }
            damage(&mut packet, context);
            if context.strikes(Fault::DuplicatedRequest) {
                self.up.packets.push_back(packet.clone());
            }
            self.up.packets.push_back(packet);
        }
    }

    /// How many bytes of the first packet from the host have reached the node by now.
    pub fn arrived(&mut self, context: &mut Context) -> usize {
        let arrived = self.up.deliverable(context, Fault::StalledHost);
        arrived.unwrap_or_else(|| {
            self.cut();
            0
        })
    }

    /// The next whole message from the host, if it has arrived.
    pub fn peek_whole(&mut self, context: &mut Context) -> Option<&Packet> {
        self.up.offset += self.arrived(context);
        self.up.packets.front().filter(|packet| packet.bytes.len() == self.up.offset)
    }

    /// Sends a message from the node.
    pub fn send(&mut self, mut packet: Packet, context: &mut Context) {
        if self.is_cut || context.strikes(Fault::LostReply) {
            return;
        }
        if context.strikes(Fault::ForgedReply) {
            forge(&mut packet, context);
        }
        damage(&mut packet, context);
        if context.strikes(Fault::MisdirectedReply) {
            context.stray = Some(packet);
            return;
        }
        if context.strikes(Fault::DuplicatedReply) {
            self.down.packets.push_back(packet.clone());
        }
        self.down.packets.push_back(packet);
    }

    pub fn accept_stray(&mut self, packet: Packet) {
        if !self.is_cut {
            self.down.packets.push_back(packet);
        }
    }

    /// Moves what has arrived from the node into the host's socket.
    pub fn deliver(&mut self, context: &mut Context) {
        loop {
            let Some(count) = self.down.deliverable(context, Fault::DelayedReply) else {
                return self.cut();
            };
            let Some(packet) = self.down.packets.front().filter(|_| count > 0) else { break };
            let bytes = &packet.bytes[self.down.offset..][..count];
            self.socket.borrow_mut().readable.extend(bytes);
            if self.down.advance(count).is_none() {
                break;
            }
        }
        if self.is_closed_by_node && self.down.packets.is_empty() {
            self.socket.borrow_mut().has_ended = true;
        }
    }
}

impl Lane {
    /// `None` if the connection is to be cut here.
    fn deliverable(&mut self, context: &mut Context, delay: Fault) -> Option<usize> {
        let Some(packet) = self.packets.front().filter(|_| context.now >= self.paused_until) else {
            return Some(0);
        };
        let length = packet.bytes.len();
        if self.offset == 0 && self.trap.is_none() {
            let fault = [delay, Fault::PartialMessage].into_iter().find(|&f| context.strikes(f));
            self.trap = fault.map(|fault| (context.below(length), fault));
        }
        match self.trap.take_if(|(at, _)| *at == self.offset) {
            Some((_, Fault::PartialMessage)) => return None,
            Some(_) => self.paused_until = context.now + context.rng.u64(..1000),
            None => {}
        }
        let end = self.trap.map_or(length, |(at, _)| at);
        Some(if context.now < self.paused_until {
            0
        } else {
            (end - self.offset).min(context.chunk())
        })
    }

    /// Gives the first packet once all of it has been delivered.
    pub fn advance(&mut self, count: usize) -> Option<Packet> {
        self.offset += count;
        if self.offset < self.packets.front()?.bytes.len() {
            return None;
        }
        self.offset = 0;
        self.packets.pop_front()
    }
}

/// The header's lengths stay right, so that the network can still tell messages apart.
fn damage(packet: &mut Packet, context: &mut Context) {
    let parts = [
        (Fault::CorruptFrame, HEADER_LEN - 4..packet.frame_len),
        (Fault::CorruptPayload, packet.frame_len..packet.bytes.len()),
    ];
    for (fault, part) in parts {
        if !part.is_empty() && context.strikes(fault) {
            packet.bytes[part.start + context.below(part.len())] ^= context.rng.u8(1..);
        }
    }
}

/// Also marks every item, so that the oracle can tell if the host believes the reply.
fn forge(packet: &mut Packet, context: &mut Context) {
    let mut items = Vec::new();
    let Some(Message::Reply(mut head, _)) = packet.message(&mut items) else { return };
    let mut payload = packet.payload().to_vec();
    items.iter_mut().for_each(|item| item.sg_entry = u32::MAX);
    let Some(last) = items.last_mut() else { return };
    match context.rng.u8(..8) {
        0 => head.session ^= 1 << 20,
        1 => head.id ^= 1 << 20,
        2 => head.incarnation ^= 1 << 20,
        3 => head.epoch ^= 1 << 20,
        4 => last.key.0[31] ^= 1,
        5 if head.op != Op::Lookup => last.length += 1,
        6 => drop(items.pop()),
        _ => head.op = if head.op == Op::Reserve { Op::Recheck } else { Op::Reserve },
    }
    let hits = items.iter().filter(|item| head.op == Op::Get && item.status == Status::Ok);
    payload.resize(hits.map(|item| item.length as usize).sum(), 0);
    *packet = Packet::of(&Message::Reply(head, &items));
    packet.bytes.extend(payload);
}
