//! A host that sets shared memory up by hand, from `docs/protocol.md`, so that it can do so badly.

use std::fs::File;
use std::io::{IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use kvdock_proto::handshake::HostHandshake;
use kvdock_proto::{
    Endpoint, Header, Item, Limits, Link, Message, Op, Registration, SgEntry, SgList,
};
use kvdock_proto::{Refusal, RequestHead};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::node::Node;
use super::raw::{Raw, encode};
use super::{TIMEOUT, identity, read_message, wait_until};

const RING: u64 = 65_536;
pub const RINGS_LEN: usize = 4096 + 2 * 65_536;
pub const HOST_WRITTEN: u64 = 0;
pub const HOST_READ: u64 = 128;
const NODE_WRITTEN: u64 = 512;

pub struct RawRings {
    socket: UnixStream,
    pub rings: File,
    written: u32,
    read: u32,
    next_id: u64,
}

pub fn memfd(bytes: &[u8], is_sealed: bool) -> File {
    let mut file = File::from(memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap());
    file.write_all(bytes).unwrap();
    if is_sealed {
        fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
    }
    file
}

pub fn attach(details: Vec<u8>) -> Vec<u8> {
    encode(&Message::Attach(Endpoint { link: Link::Shm, details }))
}

impl RawRings {
    pub fn dial(node: &Node) -> (UnixStream, Vec<u8>) {
        let mut tcp = Raw::dial(node);
        tcp.write(&encode(&Message::LinkQuery));
        let (frame, mut items) = (read_message(&tcp.socket).unwrap().0, Vec::new());
        let Ok(Message::Offers(offers)) = Message::decode(&frame, &mut items) else { panic!() };
        let socket =
            UnixStream::connect_addr(&kvdock_links::shm::address(&offers[0].details).unwrap())
                .unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        (socket, attach(offers[0].details.clone()))
    }

    /// Gets as far as passing `rings`.
    pub fn attach(node: &Node, rings: File) -> (Self, HostHandshake) {
        let (mut socket, asked) = Self::dial(node);
        let mut out = asked.clone();
        let mut host =
            HostHandshake::start(node.token(), 0, Limits::WIDEST, None, [1; 32], &mut out);
        host.cover(&asked);
        socket.write_all(&std::mem::take(&mut out)).unwrap();
        host.handle_frame(&read_message(&socket).unwrap().0, &mut out).unwrap();
        socket.write_all(&out).unwrap();
        assert_eq!(read_message(&socket).unwrap().0, attach(vec![]));
        let raw = Self { socket, rings, written: 0, read: 0, next_id: 0 };
        raw.pass(&raw.rings);
        (raw, host)
    }

    /// A session with shard 0, with the tests' identity in slot 0.
    pub fn connect(node: &Node) -> Self {
        let (mut raw, mut host) = Self::attach(node, memfd(&[0; RINGS_LEN], true));
        host.handle_frame(&raw.frame(), &mut Vec::new()).unwrap().unwrap();
        raw.send(&Message::Register(0, Box::new(identity())));
        raw
    }

    pub fn share(&mut self, file: &File, length: u64) {
        self.pass(file);
        self.send(&Message::Region(Registration { slot: 0, length, key: Vec::new() }));
    }

    /// Asks for one item, which lies at each offset and length of slot 0.
    pub fn request(&mut self, op: Op, item: Item, sg_list: &[(u64, u32)]) {
        let sg_list: Vec<_> =
            sg_list.iter().map(|&(offset, length)| SgEntry { slot: 0, offset, length }).collect();
        self.send(&Message::SgList(SgList::new(&sg_list, &mut Vec::new())));
        self.next_id += 1;
        let (id, ack_watermark, epoch, budget_ms) = (self.next_id, self.next_id, 0, 60_000);
        let (reserve_ms, namespace, flag) = (0, 0, false);
        let head =
            RequestHead { id, ack_watermark, epoch, budget_ms, reserve_ms, namespace, op, flag };
        self.send(&Message::Request(head, &[item]));
    }

    pub fn send(&mut self, message: &Message<'_>) {
        let frame = encode(message);
        self.rings.write_all_at(&frame, 4096 + u64::from(self.written)).unwrap();
        self.written += u32::try_from(frame.len()).unwrap();
        self.set(HOST_WRITTEN, self.written);
    }

    /// Writes a word, and rings the bell.
    pub fn set(&mut self, word: u64, value: u32) {
        self.rings.write_all_at(&value.to_le_bytes(), word).unwrap();
        let _ = self.socket.write(&[0]);
    }

    pub fn frame(&mut self) -> Vec<u8> {
        let mut written = [0; 4];
        wait_until("the node has written", || {
            self.rings.read_exact_at(&mut written, NODE_WRITTEN).unwrap();
            u32::from_le_bytes(written) > self.read
        });
        let mut frame = vec![0; (u32::from_le_bytes(written) - self.read) as usize];
        self.rings.read_exact_at(&mut frame, 4096 + RING + u64::from(self.read)).unwrap();
        frame.truncate(Header::bytes_wanted(&frame).unwrap());
        self.read += u32::try_from(frame.len()).unwrap();
        self.set(HOST_READ, self.read);
        frame
    }

    pub fn refusal(&mut self) -> Refusal {
        let mut said = Vec::new();
        let _ = std::io::Read::read_to_end(&mut self.socket, &mut said);
        let frame: Vec<u8> = said.into_iter().skip_while(|&bell| bell == 0).collect();
        match Message::decode(&frame, &mut Vec::new()) {
            Ok(Message::Refusal(refusal)) => refusal,
            other => panic!("{other:?}"),
        }
    }

    fn pass(&self, file: &File) {
        let (mut space, files) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(&self.socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).unwrap();
    }
}
