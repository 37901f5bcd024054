//! Stores and loads the KV blocks of prompts on a kvdock node, or a fleet of them.
//!
//! Every call has a deadline and returns a [`Report`], never an error: a failure is a miss. A
//! block counts as loaded only once its checksum has been verified in the caller's own buffer.
//!
//! ```no_run
//! use kvdock::{CacheIdentity, Client, Options};
//!
//! let client = Client::new(Options::locate(None, None)?)?;
//! let cache = client.namespace(CacheIdentity::opaque(client.tenant(), "my-model-v1"))?;
//! let ids = cache.keys().chain(&[101, 2023, 2003], &[]);
//!
//! let computed: Vec<_> = ids.iter().map(|&id| (id, vec![7u8; 4096])).collect();
//! cache.store(&computed);
//!
//! let cached = cache.lookup(&ids).prefix();
//! let mut blocks: Vec<_> = ids[..cached].iter().map(|&id| (id, vec![0u8; 4096])).collect();
//! let usable = cache.load(&mut blocks).prefix();
//! println!("compute from block {usable} on");
//! # Ok::<(), kvdock::Error>(())
//! ```

#![warn(missing_docs)]

mod buffer;
mod client;
mod completion;
#[doc(hidden)]
pub mod control;
mod defer;
mod dial;
mod direct;
mod driver;
mod error;
mod hints;
mod lane;
mod lent;
mod link_backoff;
mod namespace;
mod options;
mod pending;
mod readiness;
mod registration;
mod report;
#[doc(hidden)]
pub mod router;
mod setup;
mod shared;
mod socket;
mod transfers;
mod verify;

pub use buffer::{Destination, Scattered, Source};
pub use client::Client;
pub use error::Error;
pub use kvdock_proto::{BlockId, BlockKey, CacheIdentity, IdentityError, KeySpace, Share};
pub use kvdock_proto::{Link, Refusal, RefusalCode, Status, Token, TokenError};
pub use namespace::Namespace;
pub use options::{Options, Tls};
pub use pending::Pending;
pub use registration::Registration;
pub use report::{Outcome, Report, Stats};
pub use shared::SharedBuffer;
