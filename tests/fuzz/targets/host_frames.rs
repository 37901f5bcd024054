//! A node's bytes, through the shim's frame decoder and router.

#![no_main]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use arbitrary::Arbitrary;
use kvdock::Outcome;
use kvdock::router::{Ask, Call, Handshake, Router, Stream};
use kvdock_fuzz::{Request, edited, token};
use kvdock_proto::{CacheIdentity, Checksummer, KeySpace, Limits, Message, Op, ReplyHead, Welcome};

#[derive(Arbitrary, Debug)]
enum Step {
    Call(Request),
    Cancel(u8),
    Bytes(Vec<u8>),
    Handshake(Vec<u8>),
    Reply(Request, Vec<(u16, u8)>),
    Stats(u8, Vec<(u16, u8)>),
}

/// Bytes to the host, and bytes from it.
#[derive(Clone, Default)]
struct Pipe(Rc<RefCell<(VecDeque<u8>, Vec<u8>)>>);

impl Stream for Pipe {
    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let incoming = &mut self.0.borrow_mut().0;
        if incoming.is_empty() {
            Err(io::ErrorKind::WouldBlock.into())
        } else {
            incoming.read_vectored(into)
        }
    }

    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        io::Write::write_vectored(&mut self.0.borrow_mut().1, from)
    }
}

type Host = Router<Pipe, Vec<u8>>;

impl Pipe {
    fn send(&self, bytes: Vec<u8>, host: &mut Host) {
        self.0.borrow_mut().0.extend(bytes);
        host.handle_readable((0, 0));
        host.handle_writable((0, 0));
    }
}

libfuzzer_sys::fuzz_target!(|input: ((u8, u8, u16, u16), Vec<Step>)| {
    let (mut host, pipe) = (Host::new(vec!["node".into()], Duration::MAX), Pipe::default());
    let deadline = Duration::from_secs(1);
    let mut calls = vec![host.submit(Call::new(Ask::Stats, deadline))];
    let dial = host.poll_dial().unwrap();
    let (window, max_items, max_block, max_payload) = input.0;
    let (window, max_items) = (window.into(), max_items.into());
    let limits =
        Limits { window, max_items, max_block: max_block.into(), max_payload: max_payload.into() };
    let (incarnation, epoch, session) = (1, 0, 1);
    // The handshake refuses any others.
    let Ok(limits) = Limits::WIDEST.agree(limits) else { return };
    let welcome = Welcome { incarnation, epoch, session, shards: 1, limits, resumed: false };
    host.handle_dialed(&dial, Ok((pipe.clone(), welcome)));

    let keys = Arc::new(KeySpace::new(CacheIdentity::opaque("a", "model")).unwrap());
    for step in input.1 {
        let mut bytes = Vec::new();
        match step {
            Step::Call(request) => {
                let mut call = Call::new(Ask::blocks(request.head().op, keys.clone()), deadline);
                for item in request.items() {
                    call.push_item(kvdock_proto::Item { length: 0, ..item });
                    call.push_piece(vec![1; item.length as usize]);
                }
                calls.push(host.submit(call));
            }
            Step::Cancel(call) => host.cancel(call.into()),
            Step::Bytes(raw) => bytes = raw,
            Step::Handshake(raw) => {
                let mut other = Pipe(Rc::new(RefCell::new((raw.into(), Vec::new()))));
                let step = Handshake::new(token(0), 0, None, [1; 32], None).advance(&mut other);
                assert!(!matches!(step, Ok(kvdock::router::Step::Welcomed(_))));
            }
            Step::Reply(reply, edits) => {
                let head = ReplyHead {
                    incarnation,
                    epoch,
                    session,
                    id: reply.head().id,
                    op: reply.head().op,
                };
                bytes = edited(&Message::Reply(head, &reply.items()), &edits);
            }
            Step::Stats(id, edits) => {
                let counters = vec![("blocks".into(), u64::MAX); 2];
                bytes = edited(&Message::Stats { session, id: id.into(), counters }, &edits);
            }
        }
        pipe.send(bytes, &mut host);
    }

    // Every call ends by its deadline, and no hit fails its checksum.
    host.handle_time(deadline);
    while let Some((id, call)) = host.poll_finished() {
        calls.retain(|&other| other != id);
        for (block, item) in call.items.iter().enumerate() {
            if call.ask.op() == Some(Op::Get) && call.outcomes[block].is_some_and(Outcome::is_ok) {
                let mut checksummer = Checksummer::new(&item.key, item.length);
                checksummer.update(&call.pieces[call.pieces_of(block)].concat());
                assert_eq!(checksummer.finish(), item.checksum);
            }
        }
    }
    assert!(calls.is_empty());
});
