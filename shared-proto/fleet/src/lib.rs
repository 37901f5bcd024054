//! What the nodes of a fleet agree on, and the rules that change it.
//!
//! All of it is one [`FleetState`], which is replaced whole. A node on its own has one too. The crate
//! has no I/O, clock or randomness: callers pass in times and random salts, and store the result in
//! etcd or a file. The node, the command and the simulator all use it.

#![forbid(unsafe_code)]

pub mod admin;
mod missed;
mod past;
mod reconciler;
mod runs;
mod salts;
mod state;
mod stored;
mod table;
mod tenant;

pub use missed::{MAX_MISSED_KEYS, Missed};
pub use past::PastTable;
pub use reconciler::{HANDOVER_MS, Reconciler, Report, Reports};
pub use runs::Run;
pub use salts::PurgeSalts;
pub use state::FleetState;
pub use stored::{Pages, VERSION};
pub use table::{Member, Table, TableChange};
pub use tenant::{Credential, Grant, Limits, Right, Tenant, TenantChange, model_ids};

/// The tenant that every fleet has. Its admins are the fleet's operators.
pub const DEFAULT_TENANT: &str = "default";

/// Why a change is not made, and what to do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub String);

macro_rules! require {
    ($holds:expr, $($why:tt)*) => {
        if !$holds {
            return Err($crate::Refused(format!($($why)*)));
        }
    };
}
use require;
