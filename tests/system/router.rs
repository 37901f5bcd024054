//! The shim's router against scripted nodes, for what depends on exact times and dead sockets.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kvdock::Error;
use kvdock::router::{Ask, Call, CallId, Router, Stream};
use kvdock_proto::{KeySpace, Limits, Message, Op, Route, Routes, Welcome};

use crate::support::identity;
use crate::support::raw::encode;

const TIMEOUT: Duration = Duration::from_secs(5);

/// What a node has sent. It takes whatever the host writes.
#[derive(Clone, Default)]
struct Pipe(Rc<RefCell<VecDeque<u8>>>);

impl Stream for Pipe {
    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let count = self.0.borrow_mut().read_vectored(into)?;
        if count == 0 { Err(ErrorKind::WouldBlock.into()) } else { Ok(count) }
    }

    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(from.iter().map(|slice| slice.len()).sum())
    }
}

impl Pipe {
    fn is_open(&self) -> bool {
        Rc::strong_count(&self.0) > 1
    }
}

struct Host(Router<Pipe, Vec<u8>>);

impl Host {
    fn new() -> Self {
        Self(Router::new(vec!["a".into()], Duration::from_secs(3)))
    }

    /// Answers the next dial, which must be to `address`.
    fn welcome(&mut self, address: &str, epoch: u64) -> Pipe {
        let (dial, pipe, limits) = (self.0.poll_dial().unwrap(), Pipe::default(), Limits::WIDEST);
        assert_eq!(dial.address, address);
        let welcome =
            Welcome { incarnation: 1, epoch, session: 1, shards: 1, limits, resumed: false };
        self.0.handle_dialed(&dial, Ok((pipe.clone(), welcome)));
        self.0.flush();
        pipe
    }

    fn receive(&mut self, node: usize, pipe: &Pipe, message: &Message<'_>) {
        pipe.0.borrow_mut().extend(encode(message));
        self.0.handle_readable((node, 0));
        self.0.flush();
    }

    fn invalidate(&mut self) -> CallId {
        let keys = Arc::new(KeySpace::new(identity()).unwrap());
        let mut call = Call::new(Ask::blocks(Op::Invalidate, keys.clone()), TIMEOUT);
        call.push_block(&keys.named(None, b"block"));
        self.0.submit(call)
    }
}

fn table(id: u64, epoch: u64, is_b_down: bool) -> Message<'static> {
    let route = |name: &str, is_down: bool| Route {
        name: name.into(),
        address: name.into(),
        weight: (!is_down).into(),
        is_down,
    };
    let nodes = vec![route("a", false), route("b", is_b_down)];
    Message::Table { session: 1, id, routes: Routes { epoch, nodes, ..Routes::default() } }
}

#[test]
fn an_idle_connection_is_dropped_if_its_node_is_down_or_may_have_been() {
    for (next, is_down, is_kept) in [(2, false, true), (2, true, false), (3, false, false)] {
        let mut host = Host::new();
        host.0.submit(Call::new(Ask::Stats, TIMEOUT));
        let a = host.welcome("a", 1);
        host.receive(0, &a, &table(0, 1, false));
        let b = host.welcome("b", 1);
        host.receive(1, &b, &Message::Stats { session: 1, id: 0, counters: Vec::new() });
        let Message::Table { routes, .. } = table(1, next, is_down) else { unreachable!() };
        host.receive(0, &a, &Message::Routes { session: 1, id: 1, routes });
        host.receive(0, &a, &table(2, next, is_down));
        assert_eq!((host.0.routes().epoch, a.is_open(), b.is_open()), (next, next == 2, is_kept));
    }
}

#[test]
fn a_node_that_never_gives_its_table_fails_a_call_before_its_deadline() {
    let mut host = Host::new();
    host.invalidate();
    host.welcome("a", 1);
    let due = host.0.next_deadline().unwrap();
    host.0.handle_time(due);
    let (_, call) = host.0.poll_finished().unwrap();
    assert!(due < TIMEOUT && matches!(call.error, Some(Error::Unreachable(_))), "{call:?}");
}

#[test]
fn a_cancelled_invalidation_is_not_deferred() {
    let mut host = Host::new();
    let id = host.invalidate();
    let a = host.welcome("a", 1);
    host.receive(0, &a, &table(0, 1, false));
    let dial = host.0.poll_dial().unwrap();
    host.0.handle_dialed(&dial, Err(Error::Unreachable("refused".into())));
    host.0.cancel(id);
    let (_, call) = host.0.poll_finished().unwrap();
    assert!(call.error.is_some() && call.answered.is_empty(), "{call:?}");
}
