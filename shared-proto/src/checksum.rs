//! The end-to-end checksum: computed by the writer, verified by the reader.

use crate::BlockKey;
use crate::wire::wire_struct;

const CRC_32: u8 = 1;

/// A checksum over a block's key, length and payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Checksum {
    /// The result, zero-extended.
    pub value: u64,
    /// 1 is CRC-32; 0 stands for no checksum.
    pub algorithm: u8,
}
wire_struct!(Checksum { value, algorithm });

impl Checksum {
    /// Whether this build can verify the checksum.
    pub fn is_known(self) -> bool {
        self.algorithm == CRC_32
    }
}

/// Computes a [`Checksum`] piece by piece.
#[derive(Clone, Debug)]
pub struct Checksummer(crc32fast::Hasher);

impl Checksummer {
    /// Starts the checksum of the `length`-byte block stored under `key`.
    pub fn new(key: &BlockKey, length: u32) -> Self {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&key.0);
        hasher.update(&length.to_le_bytes());
        Self(hasher)
    }

    /// Adds the next bytes of the payload.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// Adds the next `length` bytes of the payload, of which only the plain CRC-32 is at hand.
    pub fn update_by_crc(&mut self, crc: u32, length: u32) {
        self.0.combine(&crc32fast::Hasher::new_with_initial_len(crc, length.into()));
    }

    /// The checksum of what was added.
    pub fn finish(self) -> Checksum {
        Checksum { value: self.0.finalize().into(), algorithm: CRC_32 }
    }
}
