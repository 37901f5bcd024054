//! A host's bytes, through the node's handshake, frame decoder and stream server.

#![no_main]

use std::io::{self, ErrorKind, Read};
use std::ops::ControlFlow;

use arbitrary::Arbitrary;
use kvdock_core::LinkMode;
use kvdock_core::stream::{DirectEnd, DmaSegment, Flow, Segment, StreamServer};
use kvdock_fuzz::{Request, assert_nothing_leaks, config, edited, token};
use kvdock_proto::handshake::{HostHandshake, NodeHandshake};
use kvdock_proto::{CacheIdentity, Limits, Message, Registration, SgEntry, SgList};

#[derive(Arbitrary, Debug)]
enum Sent {
    Bytes(Vec<u8>),
    Register(Vec<(u16, u8)>),
    Region(u8, u16),
    SgList(Vec<(u8, u16, u16)>),
    Request(Request, Vec<(u16, u8)>),
}

struct End<'a, 'b> {
    unread: &'a mut &'b [u8],
    arena_bytes: u64,
}

impl DirectEnd for End<'_, '_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        Some(self.unread.read(into)?).filter(|&count| count > 0).ok_or(ErrorKind::WouldBlock.into())
    }

    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        Ok(from.len())
    }

    fn register(&mut self, _: &Registration) -> io::Result<()> {
        Ok(())
    }

    fn copy(&mut self, dma_segment: DmaSegment) -> io::Result<usize> {
        let length = dma_segment.arena.end - dma_segment.arena.start;
        assert!(
            length > 0
                && dma_segment.arena.end <= self.arena_bytes
                && dma_segment.offset + length < 1 << 16
        );
        Ok(length as usize)
    }

    fn settle(&mut self) -> io::Result<bool> {
        Ok(true)
    }
}

libfuzzer_sys::fuzz_target!(|input: (Vec<(u16, u8)>, Vec<Sent>, bool)| {
    let [mut hello, mut challenge, mut proof] = [const { Vec::new() }; 3];
    let mut host = HostHandshake::start(token(0), 0, Limits::WIDEST, None, [1; 32], &mut hello);
    let odd_hello = edited(&Message::decode(&hello, &mut Vec::new()).unwrap(), &input.0);
    let _ = NodeHandshake::start(&odd_hello, [2; 32], &mut Vec::new());
    let node = NodeHandshake::start(&hello, [2; 32], &mut challenge).unwrap();
    host.handle_frame(&challenge, &mut proof).unwrap();
    let mut server = StreamServer::new(config(), 1000);
    let mode = if input.2 { LinkMode::NodeInitiated } else { LinkMode::Streamed };
    let link = server.admit(node.finish(&proof, |_| Some(token(0))).unwrap(), mode).unwrap();

    let mut stream = Vec::new();
    for sent in input.1 {
        match sent {
            Sent::Bytes(bytes) => stream.extend(bytes),
            Sent::Register(edits) => {
                let identity = Box::new(CacheIdentity::opaque("a", "model"));
                stream.extend(edited(&Message::Register(0, identity), &edits));
            }
            Sent::Region(slot, length) => {
                let (slot, length) = (slot.into(), length.into());
                Message::Region(Registration { slot, length, key: Vec::new() }).encode(&mut stream);
            }
            Sent::SgList(sg_list) => {
                let sg_entry = |(slot, offset, length): (u8, u16, u16)| SgEntry {
                    slot: slot.into(),
                    offset: offset.into(),
                    length: length.into(),
                };
                let sg_list: Vec<SgEntry> = sg_list.into_iter().map(sg_entry).collect();
                Message::SgList(SgList::new(&sg_list, &mut Vec::new())).encode(&mut stream);
            }
            Sent::Request(request, edits) => {
                let items = request.items();
                let message = Message::Request(request.head(), &items);
                stream.extend(edited(&message, &edits));
                let payload = if input.2 { 0 } else { message.payload_len().min(1 << 16) };
                stream.resize(stream.len() + payload as usize, 0);
            }
        }
    }
    let (mut unread, arena_bytes) = (&stream[..], config().memory.arena_bytes());
    let arena = vec![0; arena_bytes as usize];
    while let wants = server.wants(link)
        && !wants.close
    {
        if input.2 {
            if server
                .step_direct(link, &mut End { unread: &mut unread, arena_bytes }, &arena)
                .is_err()
            {
                server.handle_hang_up(link);
            }
            continue;
        }
        // Reads come first, so that requests overlap.
        let flow = if wants.read { Flow::In } else { Flow::Out };
        let mut moved = 0;
        let _ = server.segments(link, flow, |segment| {
            let (frame, length) = match segment {
                Segment::Frame(frame) => (Some(frame), 0),
                Segment::Arena(range) => {
                    assert!(range.end <= arena_bytes);
                    (None, (range.end - range.start) as usize)
                }
                Segment::Discard(length) => (None, length),
            };
            moved = frame.as_ref().map_or(length, |frame| frame.len());
            if flow == Flow::In {
                moved = moved.min(unread.len());
                let bytes = unread.split_off(..moved).unwrap();
                frame.into_iter().for_each(|frame| frame[..moved].copy_from_slice(bytes));
            }
            ControlFlow::Break(())
        });
        match (moved, flow) {
            (0, Flow::In) => server.handle_input_end(link, &arena),
            (0, Flow::Out) => server.handle_hang_up(link),
            _ => server.handle_progress(link, flow, moved, &arena),
        }
    }
    server.close(link);
    server.with_shard(assert_nothing_leaks);
});
