//! Which node holds a block. Integers only, so that every host agrees.

use std::cmp::Ordering;

use sha2::{Digest, Sha256};

use crate::wire::{Wire, wire_struct};
use crate::{FrameError, MAX_BODY, Spans};

/// The most nodes in a table.
pub const MAX_NODES: usize = 256;
/// The most earlier tables that hosts look back to.
pub const MAX_LAYOUTS: usize = 16;
const FRACTION_BITS: u32 = 24;

/// One node of a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// Placement follows from this, so a node keeps its blocks when its address changes.
    pub name: String,
    pub address: String,
    /// Its share of the blocks. With none it still gets invalidations.
    pub weight: u32,
    /// Whether the fleet has lost touch with it.
    pub is_down: bool,
}
wire_struct!(Route { name, address, weight, is_down });

/// Where an earlier table put the blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub spans: Spans,
    /// For how many more seconds hosts look there.
    pub lasts_s: u32,
    /// One for each node of the present table.
    pub weights: Vec<u32>,
}

impl Wire for Layout {
    fn put(&self, out: &mut Vec<u8>) {
        self.spans.put(out);
        self.lasts_s.put(out);
        Vec::from_iter(self.weights.iter().flat_map(|weight| weight.to_le_bytes())).put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, FrameError> {
        let (spans, lasts_s, bytes) =
            (Wire::take(input)?, Wire::take(input)?, Vec::<u8>::take(input)?);
        let (weights, []) = bytes.as_chunks() else { return Err(FrameError::Truncated) };
        Ok(Self {
            spans,
            lasts_s,
            weights: weights.iter().copied().map(u32::from_le_bytes).collect(),
        })
    }
}

/// A whole route table. Epoch 0 stands for nodes that belong to no fleet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routes {
    pub epoch: u64,
    pub nodes: Vec<Route>,
    pub spans: Spans,
    /// The latest first.
    pub past: Vec<Layout>,
}

impl Routes {
    /// Refuses a table that a host could not use, or that does not fit in a frame.
    pub fn validate(&self) -> Result<(), FrameError> {
        FrameError::check_limit("the node count", self.nodes.len() as u64, MAX_NODES as u64)?;
        FrameError::check_limit("the layout count", self.past.len() as u64, MAX_LAYOUTS as u64)?;
        let mut bytes = vec![0; 16];
        self.put(&mut bytes);
        FrameError::check_limit("the route table's length", bytes.len() as u64, MAX_BODY as u64)?;
        let has_twin = |(at, node): (usize, &Route)| {
            self.nodes[..at]
                .iter()
                .any(|other| other.name == node.name || other.address == node.address)
        };
        if self.nodes.iter().enumerate().any(has_twin) {
            Err(FrameError::Invalid("two nodes have one name or one address"))
        } else if self.nodes.iter().all(|node| node.weight == 0) {
            Err(FrameError::Invalid("no node would hold blocks"))
        } else if self.past.iter().any(|layout| layout.weights.len() != self.nodes.len()) {
            Err(FrameError::Invalid("a layout does not have one weight for each node"))
        } else {
            Ok(())
        }
    }

    /// The same table, with as many of these layouts as fit in its frame.
    #[must_use]
    pub fn with_past(mut self, past: impl Iterator<Item = Layout>) -> Self {
        self.past = past.take(MAX_LAYOUTS).collect();
        while self.validate().is_err() && self.past.pop().is_some() {}
        self
    }

    /// The table without its spans and its past.
    pub(crate) fn put_nodes(&self, out: &mut Vec<u8>) {
        self.epoch.put(out);
        self.nodes.iter().for_each(|node| node.put(out));
    }

    pub(crate) fn take_nodes(mut self, input: &mut &[u8]) -> Result<Self, FrameError> {
        self.epoch = Wire::take(input)?;
        while !input.is_empty() {
            self.nodes.push(Wire::take(input)?);
        }
        self.validate().map(|()| self)
    }
}

impl Wire for Routes {
    fn put(&self, out: &mut Vec<u8>) {
        self.spans.put(out);
        u8::try_from(self.past.len()).unwrap_or(u8::MAX).put(out);
        self.past.iter().for_each(|layout| layout.put(out));
        self.put_nodes(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, FrameError> {
        let spans = Wire::take(input)?;
        let past = (0..u8::take(input)?).map(|_| Wire::take(input)).collect::<Result<_, _>>()?;
        Self { spans, past, ..Self::default() }.take_nodes(input)
    }
}

/// Weighted rendezvous hashing: a node that comes or goes moves only its own share.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    seeds_and_weights: Vec<(u64, u32)>,
}

impl Placement {
    pub fn new(routes: &Routes) -> Self {
        let seed = |name: &str| {
            let digest = Sha256::new_with_prefix(b"kvdock node 1\0").chain_update(name).finalize();
            u64::from_le_bytes(digest.as_chunks().0[0])
        };
        Self {
            seeds_and_weights: routes
                .nodes
                .iter()
                .map(|node| (seed(&node.name), node.weight))
                .collect(),
        }
    }

    /// That of the same nodes in an earlier table.
    #[must_use]
    pub fn under(&self, layout: &Layout) -> Self {
        let seeds = self.seeds_and_weights.iter().map(|&(seed, _)| seed);
        Self { seeds_and_weights: seeds.zip(layout.weights.iter().copied()).collect() }
    }

    /// The position of the node for a span's [placement key](crate::PlacementKeys), among those that
    /// `is_usable` picks.
    pub fn owner(&self, placement_key: u64, is_usable: impl Fn(usize) -> bool) -> Option<usize> {
        let nodes = self.seeds_and_weights.iter().enumerate();
        let draws = nodes
            .filter(|&(at, &(_, weight))| weight > 0 && is_usable(at))
            .map(|(at, &(seed, weight))| (at, mix(placement_key ^ seed), u64::from(weight)));
        let best = draws.min_by(|&(_, draw, weight), &(_, rival, rivals_weight)| {
            let by_cost = match weight == rivals_weight {
                true => Ordering::Equal,
                false => (cost(draw) * rivals_weight).cmp(&(cost(rival) * weight)),
            };
            by_cost.then(rival.cmp(&draw))
        });
        best.map(|(at, ..)| at)
    }
}

/// SplitMix64's finaliser.
fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Minus the binary logarithm of `draw` over 2^64, in fixed point. It never rises with `draw`.
fn cost(draw: u64) -> u64 {
    let zeros = (draw | 1).leading_zeros();
    let (mut mantissa, mut fraction) = (((draw | 1) << zeros) >> 32, 0);
    for _ in 0..FRACTION_BITS {
        mantissa = (mantissa * mantissa) >> 31;
        let bit = mantissa >> 32;
        (mantissa, fraction) = (mantissa >> bit, fraction << 1 | bit);
    }
    (u64::from(zeros + 1) << FRACTION_BITS) - fraction
}
