//! A host that speaks the protocol by hand, so that it can speak it badly.

use std::io::Write;
use std::net::TcpStream;

use kvdock_proto::handshake::{HandshakeError, HostHandshake};
use kvdock_proto::{BlockId, Checksummer, Item, Limits, Message, Op, Refusal, RequestHead};
use kvdock_proto::{Token, Welcome};

use super::node::Node;
use super::{TIMEOUT, identity, read_message};

pub struct Raw {
    pub socket: TcpStream,
    next_id: u64,
}

impl Raw {
    pub fn dial(node: &Node) -> Self {
        let socket = TcpStream::connect(&node.address).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self { socket, next_id: 0 }
    }

    /// A session with shard 0, with the tests' identity in slot 0.
    pub fn connect(node: &Node) -> Self {
        let mut raw = Self::dial(node);
        raw.handshake(node.token(), 0).unwrap();
        raw.write(&encode(&Message::Register(0, Box::new(identity()))));
        raw
    }

    pub fn handshake(&mut self, token: Token, shard: u16) -> Result<Welcome, HandshakeError> {
        let mut out = Vec::new();
        let mut host = HostHandshake::start(token, shard, Limits::WIDEST, None, [1; 32], &mut out);
        loop {
            self.write(&std::mem::take(&mut out));
            let (frame, _) = read_message(&self.socket).unwrap();
            if let Some(welcome) = host.handle_frame(&frame, &mut out)? {
                return Ok(welcome);
            }
        }
    }

    /// The node may close before it has read everything, so a failure is not one of the test's.
    pub fn write(&mut self, bytes: &[u8]) {
        let _ = self.socket.write_all(bytes);
    }

    /// The frame of a request for one block.
    pub fn request(&mut self, op: Op, (id, bytes): &(BlockId, Vec<u8>)) -> Vec<u8> {
        let length = bytes.len().try_into().unwrap();
        let mut checksummer = Checksummer::new(&id.key(), length);
        checksummer.update(bytes);
        self.frame(op, &[Item { length, checksum: checksummer.finish(), ..Item::new(id.key()) }])
    }

    pub fn frame(&mut self, op: Op, items: &[Item]) -> Vec<u8> {
        self.next_id += 1;
        let (id, ack_watermark, epoch, budget_ms) = (self.next_id, self.next_id, 0, 60_000);
        let (reserve_ms, namespace, flag) = (0, 0, false);
        let head =
            RequestHead { id, ack_watermark, epoch, budget_ms, reserve_ms, namespace, op, flag };
        encode(&Message::Request(head, items))
    }

    pub fn reply(&mut self) -> (Item, Vec<u8>) {
        let (frame, payload) = read_message(&self.socket).unwrap();
        match Message::decode(&frame, &mut Vec::new()).unwrap() {
            Message::Reply(_, items) => (items[0], payload),
            other => panic!("{other:?}"),
        }
    }

    pub fn refusal(&mut self) -> Refusal {
        let (frame, _) = read_message(&self.socket).expect("closed with no reason given");
        match Message::decode(&frame, &mut Vec::new()).unwrap() {
            Message::Refusal(refusal) => refusal,
            other => panic!("{other:?}"),
        }
    }
}

pub fn encode(message: &Message<'_>) -> Vec<u8> {
    let mut frame = Vec::new();
    message.encode(&mut frame);
    frame
}
