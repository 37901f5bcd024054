//! Control connections: each carries one request and its answer, or blocks from another node.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{bail, ensure};
use kvdock_core::Wiped;
use kvdock_fleet::admin::MAX_REQUEST;
use kvdock_proto::{
    Deferral, Header, Limits, MAX_BLOCK, Message, Move, RefusalCode, Token, Welcome,
};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::plane::Plane;
use super::{changes, moves, requests};
use crate::common::wall_time;
use crate::net::peer::{Arrival, Peer};

/// The most control connections of one tenant, so that none can shut the operators out.
const AT_ONCE: usize = 16;
/// The most keys in one deferral, which is the most that one call of a host can have.
const MAX_KEYS: usize = 65_536;
/// For the request, and again for the answer.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A node that sends blocks waits so long for its turn. It takes one of the operators' connections.
const TIME_TO_WAIT: Duration = Duration::from_secs(1);

pub(super) async fn serve(plane: Rc<Plane>, mut arrivals: mpsc::Receiver<Arrival>) {
    let open = Rc::new(RefCell::new(BTreeMap::<String, usize>::new()));
    while let Some(mut arrival) = arrivals.recv().await {
        let (plane, open, tenant) =
            (plane.clone(), open.clone(), arrival.host.token().tenant().to_owned());
        if open.borrow().get(&tenant) >= Some(&AT_ONCE) {
            arrival.peer.tell(&RefusalCode::OverLimit.into());
            continue;
        }
        *open.borrow_mut().entry(tenant.clone()).or_default() += 1;
        tokio::task::spawn_local(async move {
            if let Err(error) = converse(&plane, arrival).await {
                tracing::debug!("a control connection ended: {error}");
            }
            open.borrow_mut().entry(tenant).and_modify(|count| *count -= 1);
            open.borrow_mut().retain(|_, count| *count > 0);
        });
    }
}

async fn converse(plane: &Plane, Arrival { peer, host, .. }: Arrival) -> anyhow::Result<()> {
    let events = std::net::TcpStream::from(peer.socket.try_clone()?);
    events.set_nonblocking(true)?;
    let mut link = AdminConnection { events: TcpStream::from_std(events)?, peer };
    let (token, mut out) = (host.token().clone(), Vec::new());
    let (epoch, shards, limits) = (
        plane.state().table.epoch,
        plane.shards.room.shards,
        host.hello().limits.agree(Limits::WIDEST)?,
    );
    host.welcome(
        Welcome { incarnation: 0, epoch, session: 0, shards, limits, resumed: false },
        &mut out,
    );
    timeout(TIMEOUT, link.send(&std::mem::take(&mut out))).await??;
    match timeout(TIMEOUT, link.receive()).await?? {
        Asked::Text(request) => {
            let answer = requests::answer(plane, &link.peer.caller, &token, &request).await;
            Message::encode_text(&answer, &mut out);
        }
        Asked::Defer(deferral) => changes::defer(plane, &token, &deferral).await.encode(&mut out),
        Asked::Move(head) => return take_blocks(plane, &token, link, head).await,
    }
    Ok(timeout(TIMEOUT, link.send(&out)).await??)
}

/// Answers each block, until the other node leaves.
async fn take_blocks(
    plane: &Plane,
    token: &Token,
    mut link: AdminConnection,
    mut head: Box<Move>,
) -> anyhow::Result<()> {
    let _turn = timeout(TIME_TO_WAIT, plane.senders.acquire()).await??;
    loop {
        let state = plane.state();
        let grant = state.credential(token, wall_time()).map(|own| &own.grant);
        if !grant.is_some_and(|grant| requests::is_operator(token, grant)) {
            let details = serde_json::json!({"cause": "denied", "request": "move"});
            plane.audit.borrow_mut().refusal(&link.peer.caller, details);
            bail!("only a node may move a block");
        }
        let bytes = timeout(TIMEOUT, link.receive_block(head.length)).await??;
        let mut out = Vec::new();
        Message::Moved(moves::receive(plane, *head, bytes).await).encode(&mut out);
        timeout(TIMEOUT, link.send(&out)).await??;
        let Asked::Move(next) = timeout(TIMEOUT, link.receive()).await?? else {
            bail!("it is not a block");
        };
        head = next;
    }
}

enum Asked {
    Move(Box<Move>),
    Text(Vec<u8>),
    Defer(Box<Deferral>),
}

struct AdminConnection {
    peer: Peer,
    /// The same socket, only to wait on.
    events: TcpStream,
}

impl AdminConnection {
    /// It tries before it waits, since TLS may hold bytes that the socket does not show.
    async fn run<T>(
        &mut self,
        interest: Interest,
        mut step: impl FnMut(&mut Peer) -> io::Result<T>,
    ) -> io::Result<T> {
        match step(&mut self.peer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.events.async_io(interest, || step(&mut self.peer)).await
            }
            ended => ended,
        }
    }

    async fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.run(Interest::WRITABLE, |peer| peer.write(bytes)).await?..];
        }
        self.run(Interest::WRITABLE, Peer::flush).await
    }

    async fn receive(&mut self) -> anyhow::Result<Asked> {
        let (mut text, mut keys) = (Vec::new(), Vec::new());
        while text.len() <= MAX_REQUEST && keys.len() <= MAX_KEYS {
            match Message::decode(&self.receive_frame().await?, &mut Vec::new())? {
                Message::Text([]) => return Ok(Asked::Text(text)),
                Message::Text(piece) => text.extend_from_slice(piece),
                Message::Defer(last) if last.keys.is_empty() => {
                    return Ok(Asked::Defer(Box::new(Deferral { keys, ..*last })));
                }
                Message::Defer(piece) => keys.extend(piece.keys),
                Message::Move(head) => return Ok(Asked::Move(head)),
                _ => bail!("it is not a request"),
            }
        }
        bail!("the request is too long")
    }

    async fn receive_block(&mut self, length: u32) -> anyhow::Result<Wiped> {
        ensure!(length <= MAX_BLOCK, "the block is too long");
        let mut bytes = Wiped(Vec::with_capacity(length as usize));
        loop {
            match Message::decode(&self.receive_frame().await?, &mut Vec::new())? {
                Message::Text([]) => return Ok(bytes),
                Message::Text(piece) if bytes.len() + piece.len() <= length as usize => {
                    bytes.extend_from_slice(piece);
                }
                _ => bail!("it is not the block's bytes"),
            }
            // A read that finds bytes does not yield, and this thread also renews the node's lease.
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn receive_frame(&mut self) -> anyhow::Result<Wiped> {
        let mut frame = Wiped::default();
        while let (had, wanted) = (frame.len(), Header::bytes_wanted(&frame)?)
            && had < wanted
        {
            frame.resize(wanted, 0);
            let count = self.run(Interest::READABLE, |peer| peer.read(&mut frame[had..])).await?;
            ensure!(count > 0, "the host left");
            frame.truncate(had + count);
        }
        Ok(frame)
    }
}
