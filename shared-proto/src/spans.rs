//! How a chain is cut into spans. All the blocks of a span go to one node.

use crate::FrameError;
use crate::wire::Wire;

/// Long spans end after so many tokens, four times as many, and so on.
pub(crate) const FIRST_LONG_SPAN: u64 = 512;
const LEAST_SHORT_SPAN: u64 = 2048;

/// A fleet's choice between even load and the hits that outlast a dead node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Spans {
    /// A chain lies on few nodes, but a prefix that many prompts share loads one of them.
    #[default]
    Long,
    /// The long spans, cut up so that there are four to each doubling of a chain's length.
    Short,
}

impl Spans {
    pub const ALL: [Self; 2] = [Self::Long, Self::Short];

    /// The name used in commands and JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Long => "long",
            Self::Short => "short",
        }
    }

    /// Where the span starts that has the token at this position.
    pub(crate) fn start(self, token: u64) -> u64 {
        match self {
            Self::Long => (token / FIRST_LONG_SPAN)
                .checked_ilog(4)
                .map_or(0, |span| FIRST_LONG_SPAN << (2 * span)),
            Self::Short if token < LEAST_SHORT_SPAN => Self::Long.start(token),
            Self::Short => token - token % LEAST_SHORT_SPAN.max((1 << (token | 1).ilog2()) / 4),
        }
    }
}

impl Wire for Spans {
    fn put(&self, out: &mut Vec<u8>) {
        (*self == Self::Short).put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, FrameError> {
        Ok(if bool::take(input)? { Self::Short } else { Self::Long })
    }
}

/// What picks a block's node, under each kind of [`Spans`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlacementKeys(pub(crate) [u64; 2]);

impl PlacementKeys {
    pub fn under(self, spans: Spans) -> u64 {
        self.0[spans as usize]
    }
}
