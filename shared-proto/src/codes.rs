//! The one-byte codes of the protocol, each with a stable name and a meaning.

use std::fmt;

use crate::FrameError;
use crate::wire::Wire;

macro_rules! codes {
    ($(#[$meta:meta])* $enum:ident, $what:literal {
        $($variant:ident = $code:literal, $name:literal, $meaning:literal;)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum $enum {
            $(#[doc = $meaning] $variant,)*
        }

        impl $enum {
            /// Every value, in the order of its code. A cast to an integer gives a position in this.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The byte that stands for it in a frame.
            #[inline]
            pub fn code(self) -> u8 {
                match self { $(Self::$variant => $code,)* }
            }

            /// The name used in counters and JSON.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        impl fmt::Display for $enum {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $meaning,)* })
            }
        }

        impl Wire for $enum {
            fn put(&self, out: &mut Vec<u8>) {
                out.push(self.code());
            }

            fn take(input: &mut &[u8]) -> Result<Self, FrameError> {
                match u8::take(input)? {
                    $($code => Ok(Self::$variant),)*
                    code => Err(FrameError::UnknownCode { what: $what, code }),
                }
            }
        }
    };
}

codes! {
    /// What a request asks for each of its items. Codes 3, 5 and 6 are retired.
    Op, "operation" {
        Lookup = 0, "lookup", "tell whether a block is there";
        Reserve = 1, "reserve", "have lookups of a key say \"busy\" for a time";
        Put = 2, "put", "write a block";
        Get = 4, "get", "read a block";
        Invalidate = 7, "invalidate", "remove a block";
        Recheck = 8, "recheck", "verify the node's copy of a block, and drop it if it is bad";
        Retain = 9, "retain", "keep a block ahead of the tenant's others";
        Release = 10, "release", "have a block evicted first";
        Prefetch = 11, "prefetch", "bring a block into memory";
        Erase = 12, "erase", "remove all the blocks of a cache salt";
    }
}

codes! {
    /// The node's answer for one item. Codes 9 and 10 are retired.
    #[non_exhaustive]
    Status, "status" {
        Ok = 0, "ok", "done";
        Absent = 1, "absent", "the block is not in the cache";
        Exists = 2, "exists", "the block is already in the cache";
        Busy = 3, "busy", "another writer is storing this block";
        WrongLength = 4, "wrong_length", "the block has another length than the one asked for";
        TooLarge = 5, "too_large", "the block is larger than a shard takes; split it or, if it is within 64 MiB, raise --memory, --flash-size or the cap, or lower --shards";
        Full = 6, "full", "the cache is full of blocks that are in use or guaranteed to other tenants; retry, or give the node more --memory";
        OverQuota = 7, "over_quota", "the tenant's cap leaves no room for the block; raise the cap";
        OverBudget = 8, "over_budget", "the reply would pass the negotiated size; ask for fewer blocks at once";
        Cancelled = 11, "cancelled", "the block was invalidated before its commit";
        Aborted = 12, "aborted", "the transfer did not finish";
        Corrupt = 13, "corrupt", "the node's copy failed its checksum and was dropped";
        Conflict = 14, "conflict", "the request id was already used with other arguments";
        InProgress = 15, "in_progress", "the first request with this id has not finished";
        OutsideWindow = 16, "outside_window", "the request id is outside the session's window";
        WrongEpoch = 17, "wrong_epoch", "the node has another route table than the request, or is not in it; see `kvdock cluster status`";
        WrongShard = 18, "wrong_shard", "the key belongs to another shard";
        UnknownNamespace = 19, "unknown_namespace", "the namespace was not registered on this connection";
        WrongTenant = 20, "wrong_tenant", "the identity names another tenant than the token does";
        TableFull = 21, "table_full", "the tenant has reached the node's limit on reservations or retained blocks";
        Exhausted = 22, "exhausted", "the node has run out of ids; restart it";
        UnknownChecksum = 23, "unknown_checksum", "the node does not know the checksum algorithm; upgrade it";
        NotDurable = 24, "not_durable", "the block is out of the cache, but a slow drive has not recorded that, so a restart could bring it back; invalidate it again";
        Denied = 25, "denied", "the token has no right to this operation or model; see `kvdock tenant list`";
    }
}

codes! {
    /// Why a node ends a connection.
    #[non_exhaustive]
    RefusalCode, "refusal" {
        BadFrame = 0, "bad_frame", "the node could not accept a frame";
        UnsupportedVersion = 1, "unsupported_version", "host and node share no protocol version; upgrade the older one";
        BadToken = 2, "bad_token", "the node does not accept this token; use a current one, from its data directory or from `kvdock tenant add`";
        NoSuchShard = 3, "no_such_shard", "the node has no such shard";
        Overloaded = 4, "overloaded", "the node has no room for another connection";
        Stalled = 5, "stalled", "the host stalled in the middle of a message";
        TimedOut = 6, "timed_out", "a transfer outlasted its time budget";
        Superseded = 7, "superseded", "the session was resumed on another connection";
        CredentialRetired = 8, "credential_retired", "the token was retired; get the tenant's current one";
        EpochEnded = 9, "epoch_ended", "the route epoch has ended; connect again";
        ShuttingDown = 10, "shutting_down", "the node is shutting down";
        Exhausted = 11, "exhausted", "the node has run out of session ids; restart it";
        LinkFailed = 12, "link_failed", "the link could not be set up, or has failed";
        Purged = 13, "purged", "the tenant's blocks were purged; connect again";
        OverLimit = 14, "over_limit", "the tenant has all the connections that it may; close some, or raise its limit";
        TlsRequired = 15, "tls_required", "the node takes only TLS; check KVDOCK_TLS_CA, and KVDOCK_TLS_CERT if it is mutual";
    }
}

codes! {
    /// A way for blocks to travel between a host and a node.
    #[non_exhaustive]
    Link, "link" {
        Tcp = 0, "tcp", "TCP";
        Shm = 1, "shm", "shared memory";
        Rdma = 2, "rdma", "RDMA";
        Doca = 3, "doca", "DOCA";
    }
}

impl Op {
    /// Whether it takes blocks away for good, so that every node must hear of it.
    pub fn is_removal(self) -> bool {
        matches!(self, Self::Invalidate | Self::Erase)
    }

    /// Whether a request with this flag names no block, and goes to every shard.
    pub fn is_for_every_shard(self, flag: bool) -> bool {
        self == Self::Erase || (self == Self::Release && flag)
    }
}

impl Link {
    /// The link with this name, in any letter case.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|link| link.name().eq_ignore_ascii_case(name.trim()))
    }
}
