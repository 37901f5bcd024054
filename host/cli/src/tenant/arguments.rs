//! The command line of `kvdock tenant`.

use std::path::PathBuf;
use std::time::Duration;

use kvdock_fleet::{Limits, Right};
use kvdock_proto::size;

use crate::erase::Wait;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Show the tenants, their limits and their credentials
    List,
    /// Make a credential, and its tenant if that is new
    Add {
        #[arg(value_parser = tenant_name)]
        tenant: String,
        #[command(flatten)]
        new: NewToken,
        /// Some of read, write, invalidate and admin
        #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = right, default_value = "read,write,invalidate")]
        rights: Vec<Right>,
        /// A model that it may use, by its weights' content id or a namespace's name [default: any]
        #[arg(long = "model", value_name = "MODEL")]
        models: Vec<String>,
        #[command(flatten)]
        limits: LimitFlags,
    },
    /// Change a tenant's limits
    Set {
        #[arg(value_parser = tenant_name)]
        tenant: String,
        #[command(flatten)]
        limits: LimitFlags,
    },
    /// Replace a credential. The old one keeps every right but admin for a time
    Rotate {
        #[arg(value_parser = tenant_name)]
        tenant: String,
        #[command(flatten)]
        new: NewToken,
        /// Which one [default: the only one, or the only one that can do more than read]
        #[arg(long, value_name = "ID")]
        credential: Option<String>,
        /// How long the old one goes on working, less its admin right. For a leaked one, give 0s
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, default_value = "1h")]
        grace: Duration,
    },
    /// End a credential and its sessions, or a whole tenant and its blocks
    Retire {
        #[arg(value_parser = tenant_name)]
        tenant: String,
        /// Only this one
        #[arg(long, value_name = "ID")]
        credential: Option<String>,
    },
    /// Put a tenant's blocks out of reach for good, on every node
    Purge {
        #[arg(value_parser = tenant_name)]
        tenant: String,
        /// Only this model's, by its weights' content id or a namespace's name
        #[arg(long, value_name = "MODEL")]
        model: Option<String>,
        #[command(flatten)]
        wait: Wait,
    },
}

#[derive(Debug, clap::Args)]
pub struct NewToken {
    /// Where the new token goes
    #[arg(long, short, value_name = "FILE")]
    pub output: PathBuf,
    /// How long it lasts, such as 90d
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub expires: Option<Duration>,
    /// Finish the change that failed and gave this id
    #[arg(long, value_name = "ID", value_parser = nonce)]
    pub resume: Option<[u8; 32]>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Limits on each node, where 0 lifts one")]
pub struct LimitFlags {
    /// Memory that other tenants cannot take
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    guaranteed: Option<u64>,
    /// The most memory that it can use
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    cap: Option<u64>,
    /// Bytes a second, stored and loaded
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    rate: Option<u64>,
    /// Open connections
    #[arg(long, value_name = "N")]
    connections: Option<u64>,
    /// Bytes of transfers under way
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    bytes_in_flight: Option<u64>,
    /// How long a block may be kept after it was first stored, such as 24h
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    max_age: Option<u64>,
}

impl LimitFlags {
    pub fn limits(&self) -> Limits {
        let Self { guaranteed, cap, rate, connections, bytes_in_flight, max_age } = *self;
        Limits { guaranteed, cap, bytes_per_s: rate, connections, bytes_in_flight, max_age }
    }
}

pub fn tenant_name(text: &str) -> Result<String, kvdock::TokenError> {
    kvdock::Token::new(text.trim(), [0; 32]).map(|token| token.tenant().into())
}

fn seconds(text: &str) -> Result<u64, String> {
    let time = crate::time::parse(text)?;
    let is_lost = time.as_secs() == 0 && !time.is_zero();
    if is_lost { Err("the least is 1s".into()) } else { Ok(time.as_secs()) }
}

fn right(text: &str) -> Result<Right, &'static str> {
    let named = Right::ALL.into_iter().find(|right| right.name().eq_ignore_ascii_case(text.trim()));
    named.ok_or("the rights are read, write, invalidate and admin")
}

fn nonce(text: &str) -> Result<[u8; 32], &'static str> {
    hex::FromHex::from_hex(text.trim()).map_err(|_| "it has 64 hex digits")
}
