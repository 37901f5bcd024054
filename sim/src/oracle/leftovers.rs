//! Searches a tier's raw bytes for payloads that must have left it.

use kvdock_proto::BlockKey;
use kvdock_proto::counters::Tier;

use super::promise;
use crate::Set;

/// In memory and on a drive, every piece of a block starts on a multiple of this.
const UNIT: usize = 512;

/// Samples of the first tenant's payloads, which are random, each with its namespace and key.
#[derive(Debug, Default)]
pub struct Leftovers(Vec<(usize, BlockKey, [u8; 8])>);

impl Leftovers {
    pub fn writer_sends(&mut self, namespace: usize, key: BlockKey, payload: &[u8]) {
        let samples = payload.chunks(UNIT).filter_map(|unit| unit.first_chunk().copied());
        self.0.extend(samples.map(|sample| (namespace, key, sample)));
    }

    /// `is_gone` picks the blocks by their namespace and key.
    pub fn check(&self, tier: Tier, raw: &[Vec<u8>], is_gone: impl Fn(usize, &BlockKey) -> bool) {
        let gone = self.0.iter().filter(|(namespace, key, _)| is_gone(*namespace, key));
        let gone: Set<&[u8]> = gone.map(|(.., sample)| &sample[..]).collect();
        for bytes in raw {
            let mut windows =
                bytes.windows(8).enumerate().step_by(if tier == Tier::Cold { 1 } else { UNIT });
            let found = windows.find(|(_, window)| gone.contains(window)).map(|(at, _)| at);
            promise!("bytes_leave", found.is_none(), "{tier:?} has erased bytes at {found:?}");
        }
    }
}
