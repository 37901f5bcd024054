//! What a kvdock host and node agree on. Nothing here does I/O.
//!
//! `docs/protocol.md` gives the byte layouts.

#![forbid(unsafe_code)]

mod checksum;
mod codec;
mod codes;
pub mod counters;
pub mod defaults;
#[doc(hidden)]
pub mod fault_points;
mod frame;
pub mod handshake;
mod identity;
mod key;
mod link;
mod message;
mod routes;
pub mod size;
mod spans;
mod token;
mod wire;

pub use checksum::{Checksum, Checksummer};
pub use codes::{Link, Op, RefusalCode, Status};
pub use frame::{FrameError, HEADER_LEN, Header, MAX_BODY, VERSION};
pub use identity::{CacheIdentity, IdentityError, Share, TenantTag, tenant_tag};
pub use key::{BlockId, BlockKey, KeySpace, SaltTag, retention_name};
pub use link::{Endpoint, MAX_REGION, MAX_SG_ENTRIES, REGION_SLOTS, Registration, SgEntry, SgList};
pub use message::{
    CONTROL_SHARD, Challenge, Deferral, Hello, Item, LONGEST_REMOVAL, Limits, MAX_BLOCK, MAX_ITEMS,
    Message, Move, NAMESPACE_SLOTS, Refusal, ReplyHead, RequestHead, Resume, Retained, Welcome,
};
pub use routes::{Layout, MAX_LAYOUTS, MAX_NODES, Placement, Route, Routes};
pub use spans::{PlacementKeys, Spans};
pub use token::{CredentialId, Token, TokenError};
