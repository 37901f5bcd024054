//! Turns the blocks that a device has checksummed into hits.
//!
//! The stored checksums never leave the report, so only the right bytes can give a hit.

use kvdock_proto::{Checksummer, Op};

use crate::{Namespace, Outcome, Report};

impl Namespace {
    /// Settles the blocks of [`Self::start_load_unverified`] by the plain CRC-32 of each one's
    /// bytes, where they will be used. A block past the end of `crcs` stays unverified. The node is
    /// asked to check its copy of any that fails. It is not stable.
    #[doc(hidden)]
    #[must_use = "a buffer holds its block only if the report says so"]
    pub fn verify(&self, mut report: Report, crcs: &[u32]) -> Report {
        let mut recheck = self.call(Op::Recheck, 0);
        let blocks = report.outcomes.iter_mut().zip(&report.items);
        let blocks = blocks.zip(report.deferred.placement_keys.iter().zip(crcs));
        for ((outcome, item), (&placement_keys, &crc)) in blocks {
            if *outcome == Outcome::Unverified {
                let mut sum = Checksummer::new(&item.key, item.length);
                sum.update_by_crc(crc, item.length);
                if sum.finish() == item.checksum {
                    *outcome = Outcome::Done;
                } else {
                    *outcome = Outcome::Corrupt;
                    recheck.push(*item, placement_keys);
                }
            }
        }
        if !recheck.items.is_empty() {
            drop(self.start(recheck, ()));
        }
        report
    }
}

impl Report {
    /// Whether a block has landed in its buffer's twin, and not in the buffer. It is not stable.
    #[doc(hidden)]
    pub fn is_on_device(&self, block: usize) -> bool {
        self.deferred.on_device.as_ref().and_then(|all| all.get(block)) == Some(&true)
    }
}
