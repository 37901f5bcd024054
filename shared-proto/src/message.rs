//! The typed messages. Each `wire_struct!` line is that type's byte layout.

use std::fmt;
use std::time::Duration;

use crate::wire::wire_struct;
use crate::{BlockKey, CacheIdentity, Checksum, CredentialId, FrameError, Op, RefusalCode, Status};
use crate::{Endpoint, Registration, Routes, SgList};

/// The largest block.
pub const MAX_BLOCK: u32 = 64 << 20;
/// The most items in one request.
pub const MAX_ITEMS: u16 = 256;
/// How many identities a connection can have registered at once.
pub const NAMESPACE_SLOTS: u16 = 64;
/// What a hello names in place of a shard, to administer the node.
pub const CONTROL_SHARD: u16 = u16::MAX;
/// A host gives up on an invalidation or an erase by then, so that a node knows when all that it has forgotten
/// in a restart must have ended.
pub const LONGEST_REMOVAL: Duration = Duration::from_secs(120);

/// What one side can handle. A session uses the lesser of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Requests that may be unanswered at once.
    pub window: u16,
    /// Items in a request.
    pub max_items: u16,
    /// Bytes in a block.
    pub max_block: u32,
    /// Bytes of blocks in one request or reply.
    pub max_payload: u32,
}
wire_struct!(Limits { window, max_items, max_block, max_payload });

impl Limits {
    /// The most that this build handles.
    pub const WIDEST: Self =
        Self { window: 32, max_items: MAX_ITEMS, max_block: MAX_BLOCK, max_payload: MAX_BLOCK };

    /// The limits that suit both sides.
    pub fn agree(self, other: Self) -> Result<Self, FrameError> {
        let max_payload = self.max_payload.min(other.max_payload);
        let agreed = Self {
            window: self.window.min(other.window),
            max_items: self.max_items.min(other.max_items),
            max_block: self.max_block.min(other.max_block).min(max_payload),
            max_payload,
        };
        if agreed.window == 0 || agreed.max_items == 0 || agreed.max_block == 0 {
            return Err(FrameError::Invalid("a limit is zero"));
        }
        Ok(agreed)
    }
}

/// The session that a host wants to continue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resume {
    pub incarnation: u64,
    pub session: u64,
}
wire_struct!(Resume { incarnation, session });

/// The host's first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub min_version: u8,
    pub max_version: u8,
    pub shard: u16,
    pub credential: CredentialId,
    pub nonce: [u8; 32],
    pub limits: Limits,
    pub resume: Option<Resume>,
}
wire_struct!(Hello { min_version, max_version, shard, credential, nonce, limits, resume });

/// The node's answer to a [`Hello`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Challenge {
    pub version: u8,
    pub nonce: [u8; 32],
}
wire_struct!(Challenge { version, nonce });

/// The terms of an open session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// Differs on every start of every node.
    pub incarnation: u64,
    pub epoch: u64,
    pub session: u64,
    pub shards: u16,
    pub limits: Limits,
    /// Whether this is the session asked for, with its dedup records.
    pub resumed: bool,
}
wire_struct!(Welcome { incarnation, epoch, session, shards, limits, resumed });

/// The node's last message on a connection.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Refusal {
    pub code: RefusalCode,
    /// Particulars for a person; may be empty.
    pub detail: String,
}
wire_struct!(Refusal { code, detail });

impl From<RefusalCode> for Refusal {
    fn from(code: RefusalCode) -> Self {
        Self { code, detail: String::new() }
    }
}

impl From<FrameError> for Refusal {
    fn from(error: FrameError) -> Self {
        let code = match error {
            FrameError::UnknownVersion(_) => RefusalCode::UnsupportedVersion,
            _ => RefusalCode::BadFrame,
        };
        Self { code, detail: error.to_string() }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.code)?;
        if !self.detail.is_empty() {
            // The detail is the peer's text, so it must not be able to forge log lines.
            write!(f, " ({})", self.detail.replace(char::is_control, "\u{fffd}"))?;
        }
        Ok(())
    }
}

/// What a request says apart from its items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestHead {
    pub id: u64,
    /// The lowest id still unanswered. The node frees the dedup records below it.
    pub ack_watermark: u64,
    pub epoch: u64,
    /// How long the host will still wait.
    pub budget_ms: u32,
    /// How long a reservation or a retention lasts. It has a lookup [reorder](Self::reorders).
    pub reserve_ms: u32,
    pub namespace: u16,
    pub op: Op,
    /// It has a lookup [refresh](Self::refreshes), a retain pin, and a release end a retention.
    /// A get with it loads tokens that another get counts.
    pub flag: bool,
}
wire_struct!(RequestHead { id, ack_watermark, epoch, budget_ms, reserve_ms, namespace, op, flag });

impl RequestHead {
    /// Whether it is a lookup that counts as a use of each block that it finds.
    pub fn refreshes(&self) -> bool {
        self.flag && self.op == Op::Lookup
    }

    /// Whether it is a lookup that gives a chain's order, which was lost when the chain was moved
    /// on several connections at once. It counts as no use, and is in no counter.
    pub fn reorders(&self) -> bool {
        self.op == Op::Lookup && !self.flag && self.reserve_ms != 0
    }

    /// Whether running the request twice could differ from running it once.
    pub fn is_mutation(&self) -> bool {
        matches!(self.op, Op::Reserve | Op::Put) || self.op.is_removal()
    }
}

/// Ties a reply to its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplyHead {
    pub incarnation: u64,
    /// The node's, when it took the request in.
    pub epoch: u64,
    pub session: u64,
    pub id: u64,
    pub op: Op,
}
wire_struct!(ReplyHead { incarnation, epoch, session, id, op });

/// One block in a request or a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item {
    pub key: BlockKey,
    /// One writing of the block. In a get or an invalidation, zero means any. In a retain or a
    /// release it names the retention.
    pub generation: u64,
    pub length: u32,
    /// The block's position in its chain.
    pub depth: u32,
    /// Where the node moves the bytes: the position of the block's first [`SgEntry`](crate::SgEntry).
    pub sg_entry: u32,
    pub checksum: Checksum,
    pub status: Status,
}

impl Item {
    /// The generation that a lookup gives an absent block which the cold tier is bringing back.
    pub const ON_ITS_WAY: u64 = u64::MAX;

    /// An item that names `key` and nothing else.
    pub fn new(key: BlockKey) -> Self {
        let checksum = Checksum::default();
        Self { key, generation: 0, length: 0, depth: 0, sg_entry: 0, checksum, status: Status::Ok }
    }

    /// The field in which a request may give the block's placement key, which is one that the
    /// operation has no other use for. Zero gives none.
    #[inline]
    pub fn placement_key_in(&mut self, op: Op) -> Option<&mut u64> {
        match op {
            Op::Put => Some(&mut self.generation),
            Op::Get | Op::Lookup if self.checksum.algorithm == 0 => Some(&mut self.checksum.value),
            _ => None,
        }
    }
}

/// An invalidation, and the name of a node that has missed it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Deferral {
    pub identity: CacheIdentity,
    pub node: String,
    /// That of the table under which the other nodes have applied it.
    pub epoch: u64,
    pub keys: Vec<BlockKey>,
}

impl Deferral {
    /// As many as fit in a frame beside the longest identity.
    pub const MAX_KEYS: usize = 400;
}

/// A block that one node gives to another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    /// The sender's, when it read the block.
    pub epoch: u64,
    pub tenant: String,
    /// The identity's weights, and its digest.
    pub weights: String,
    pub identity: [u8; 32],
    pub key: BlockKey,
    pub placement_key: u64,
    pub length: u32,
    pub checksum: Checksum,
    /// When a host first stored it, in seconds since 1970.
    pub stored: u32,
    /// What the sender's purges have made of the tenant's and the model's salts.
    pub purge_salt: u64,
    pub retentions: Vec<Retained>,
}
wire_struct!(Move {
    epoch,
    tenant,
    weights,
    identity,
    key,
    placement_key,
    length,
    checksum,
    stored,
    purge_salt,
    retentions
});

/// A retention or a pin that goes with its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retained {
    pub name: u64,
    pub depth: u32,
    /// Zero for a pin.
    pub lasts_ms: u32,
}
wire_struct!(Retained { name, depth, lasts_ms });

impl Retained {
    /// In one move.
    pub const MOST: usize = 16;
}

/// Anything that a frame can carry.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Message<'a> {
    Hello(Hello),
    Challenge(Challenge),
    /// The host's HMAC over the handshake so far.
    Proof([u8; 32]),
    /// The terms, and the node's HMAC over them and the handshake.
    Welcome(Welcome, [u8; 32]),
    Refusal(Refusal),
    /// Ends the session for good.
    Goodbye,
    /// Binds a namespace slot, for the requests that follow on this connection.
    Register(u16, Box<CacheIdentity>),
    Request(RequestHead, &'a [Item]),
    Reply(ReplyHead, &'a [Item]),
    /// Asks for the tenant's counters on this shard.
    StatsQuery {
        id: u64,
    },
    Stats {
        session: u64,
        id: u64,
        counters: Vec<(String, u64)>,
    },
    /// Asks, before the hello, which other links the node has.
    LinkQuery,
    Offers(Vec<Endpoint>),
    /// Before a hello, the host's end of the link that the session is to use. After the proof,
    /// the node's.
    Attach(Endpoint),
    /// Binds a region slot, for the requests that follow on this connection.
    Region(Registration),
    /// Where the host has the blocks of the request that follows.
    SgList(SgList<'a>),
    /// Asks for the nodes of the shard's table. Only older hosts send it.
    RoutesQuery {
        id: u64,
    },
    Routes {
        session: u64,
        id: u64,
        routes: Routes,
    },
    /// Asks for the whole table.
    TableQuery {
        id: u64,
    },
    Table {
        session: u64,
        id: u64,
        routes: Routes,
    },
    /// On a control connection, with the block's bytes as the text that follows.
    Move(Box<Move>),
    Moved(Status),
    /// A piece of a control connection's request or answer. An empty one ends it.
    Text(&'a [u8]),
    /// The host has read every reply below this id. A node does nothing about it.
    Receipt {
        ack_watermark: u64,
    },
    /// What people call the model in a namespace slot.
    ModelName(u16, String),
    /// On a control connection: has the fleet keep an invalidation for a node that missed it. One
    /// with no keys ends the request.
    Defer(Box<Deferral>),
    Deferred {
        is_kept: bool,
        /// Whether the node has said that it has stopped.
        has_stopped: bool,
    },
}

impl Message<'_> {
    /// Bytes of block data that go with this message.
    pub fn payload_len(&self) -> u64 {
        let length = |item: &Item| u64::from(item.length);
        match self {
            Self::Request(head, items) if head.op == Op::Put => items.iter().map(length).sum(),
            Self::Reply(head, items) if head.op == Op::Get => {
                items.iter().filter(|item| item.status == Status::Ok).map(length).sum()
            }
            _ => 0,
        }
    }
}
