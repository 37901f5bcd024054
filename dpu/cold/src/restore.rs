//! The job that brings a block back by a range read, and verifies it.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use kvdock_core::Address;

use crate::catalogue::Location;
use crate::format::{Kind, Object, Tombstones, is_intact};
use crate::state::ArchiveState;
use crate::{Bucket, BucketError, Job, Report};

const PAUSE_MS: u64 = 1000;

pub(crate) fn poll_job(shared: &Rc<RefCell<ArchiveState>>, bucket: &impl Bucket) -> Option<Job> {
    let state = &mut *shared.borrow_mut();
    if !state.is_loaded
        || state.is_flushing
        || state.owner.is_lost()
        || state.now < state.restores.not_before
    {
        return None;
    }
    let unwritten = state.sealed.as_ref().map(|pack| pack.object.stamp);
    let (address, location) = state.restores.next(&state.catalogue, unwritten)?;
    let name =
        Object::new(Kind::Pack, location.stamp, &state.config.tenants[address.tenant]).name();
    let (shared, bucket) = (shared.clone(), bucket.clone());
    Some(Box::pin(async move {
        let range = location.offset..location.offset + u64::from(location.length);
        let read = if range.is_empty() { Ok(Bytes::new()) } else { bucket.get(&name, range).await };
        shared.borrow_mut().end_restore(address, location, &name, read);
    }))
}

impl ArchiveState {
    fn end_restore(
        &mut self,
        address: Address,
        location: Location,
        name: &str,
        read: Result<Bytes, BucketError>,
    ) {
        match read {
            Ok(bytes) if is_intact(&address, &location.block(bytes.clone())) => {
                return self.restores.arrived.push_back((address, location, bytes));
            }
            Err(BucketError::Other(error)) => {
                self.restores.not_before = self.now + PAUSE_MS;
                self.report(Report::Trouble(format!("cannot read {name}: {error}")));
            }
            _ if self.catalogue.blocks.get(&address) == Some(&location) => {
                let lost = Tombstones::Of([(address.identity, address.key)].into());
                self.withdraw(address.tenant, lost);
                self.report(Report::Trouble(format!("a block of {name} is missing or damaged")));
            }
            // It may have been repacked.
            _ => self.restores.ask(&address),
        }
        self.restores.finish(&address);
    }
}
