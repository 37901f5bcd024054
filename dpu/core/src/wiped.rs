//! Blocks' bytes outside the arena, where no scrub comes.

use std::ops::{Deref, DerefMut};

/// Zeroes its bytes when it is dropped. Give it all its room first, since growth leaves a copy.
///
/// `Zeroizing` writes a byte at a time, which is too slow for payloads.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Wiped(pub Vec<u8>);

impl Drop for Wiped {
    fn drop(&mut self) {
        self.0.fill(0);
        zeroize::optimization_barrier(self.0.as_slice());
    }
}

impl Deref for Wiped {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for Wiped {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

impl AsRef<[u8]> for Wiped {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
