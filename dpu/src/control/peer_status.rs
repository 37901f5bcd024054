//! Where a node of a routes file stands with its peers. `peers.rs` asks them, and keeps this current.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

/// What the peers have said since the start.
#[derive(Debug, Default)]
pub(super) struct PeerStatus {
    /// Whether a peer that is itself confirmed has answered.
    pub is_vouched: Cell<bool>,
    /// The runs of other nodes under this node's name that it has already dropped its blocks for.
    pub displaced: RefCell<BTreeSet<u64>>,
}

/// Why a node serves nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    Unconfirmed,
    Refused,
    Unvouched,
}

impl std::fmt::Display for Obstacle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Unconfirmed => {
                "it is newly listed, and no other node has told it yet which credentials are retired"
            }
            Self::Unvouched => {
                "no other node has confirmed yet that it was the last under its name; start \
                 another, or take the others out of the routes file"
            }
            Self::Refused => {
                "the other nodes refuse its token; stop it, and give it a copy of a listed node's \
                 `token` and `fleet` files"
            }
        })
    }
}
