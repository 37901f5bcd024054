//! A session driven by hand, which can stop half-way through a transfer.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::bail;
use kvdock::{BlockId, CacheIdentity, RefusalCode, Status, Token};
use kvdock_proto::handshake::HostHandshake;
use kvdock_proto::{Checksummer, Header, Item, Limits, Message, Op, RequestHead};

use super::TIMEOUT;

#[derive(Debug)]
pub struct Probe {
    socket: TcpStream,
    /// What its requests claim. At first it is the node's.
    pub epoch: u64,
    last_id: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    Reply(Status),
    Refusal(RefusalCode),
}

impl Probe {
    pub fn open(address: &str, token: &Token, identity: &CacheIdentity) -> anyhow::Result<Self> {
        let (mut probe, mut out) =
            (Self { socket: TcpStream::connect(address)?, epoch: 0, last_id: 0 }, Vec::new());
        probe.socket.set_read_timeout(Some(TIMEOUT))?;
        probe.socket.set_write_timeout(Some(TIMEOUT))?;
        probe.socket.set_nodelay(true)?;
        let nonce = std::array::from_fn(|_| fastrand::u8(..));
        let mut handshake =
            HostHandshake::start(token.clone(), 0, Limits::WIDEST, None, nonce, &mut out);
        probe.epoch = loop {
            probe.socket.write_all(&std::mem::take(&mut out))?;
            if let Some(welcome) = handshake.handle_frame(&probe.frame()?, &mut out)? {
                break welcome.epoch;
            }
        };
        Message::Register(0, Box::new(identity.clone())).encode(&mut out);
        probe.send(&out).map(|()| probe)
    }

    /// Sends the frame, and no payload.
    pub fn request(&mut self, op: Op, id: &BlockId, bytes: &[u8]) -> anyhow::Result<()> {
        let length = bytes.len().try_into()?;
        let mut checksummer = Checksummer::new(&id.key(), length);
        checksummer.update(bytes);
        self.last_id += 1;
        let (budget_ms, mut out) = (TIMEOUT.as_millis().try_into()?, Vec::new());
        let head = RequestHead {
            id: self.last_id,
            ack_watermark: self.last_id,
            epoch: self.epoch,
            budget_ms,
            reserve_ms: 0,
            namespace: 0,
            op,
            flag: false,
        };
        let item = Item { length, checksum: checksummer.finish(), ..Item::new(id.key()) };
        Message::Request(head, &[item]).encode(&mut out);
        self.send(&out)
    }

    pub fn send(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        Ok(self.socket.write_all(bytes)?)
    }

    /// Leaves any payload unread.
    pub fn answer(&mut self) -> anyhow::Result<Answer> {
        Ok(match Message::decode(&self.frame()?, &mut Vec::new())? {
            Message::Reply(_, [item]) => Answer::Reply(item.status),
            Message::Refusal(refusal) => Answer::Refusal(refusal.code),
            _ => bail!("the node sent neither a reply nor a refusal"),
        })
    }

    pub fn look_up(&mut self, id: &BlockId) -> anyhow::Result<Answer> {
        self.request(Op::Lookup, id, &[]).and_then(|()| self.answer())
    }

    pub fn receives(&mut self, expected: &[u8]) -> bool {
        let mut bytes = vec![0; expected.len()];
        self.socket.read_exact(&mut bytes).is_ok() && bytes == expected
    }

    fn frame(&mut self) -> anyhow::Result<Vec<u8>> {
        let mut frame = Vec::new();
        while let (had, wanted) = (frame.len(), Header::bytes_wanted(&frame)?)
            && had < wanted
        {
            frame.resize(wanted, 0);
            self.socket.read_exact(&mut frame[had..])?;
        }
        Ok(frame)
    }
}
