//! Writes a pack's remaining blocks into a new one, so that the bytes of the rest can be deleted.

use std::cell::RefCell;
use std::collections::BTreeMap;

use bytes::Bytes;
use kvdock_core::Address;

use crate::catalogue::PackId;
use crate::format::{self, Kind, Listed, Object, is_intact};
use crate::state::{ArchiveState, OpenPack};
use crate::{Bucket, BucketError};

pub(crate) async fn run(
    pack @ (stamp, tenant): PackId,
    shared: &RefCell<ArchiveState>,
    bucket: &impl Bucket,
) -> Result<(), String> {
    let [manifest, payloads] = [Kind::Manifest, Kind::Pack]
        .map(|kind| Object::new(kind, stamp, &shared.borrow().config.tenants[tenant]).name());
    let read = async |name: &str| match bucket.read(name).await {
        Ok(found) => Ok(found.unwrap_or_default().0),
        Err(BucketError::NotFound) => Ok(Bytes::new()),
        Err(error) => Err(format!("cannot read {name}: {error}")),
    };
    let listed = format::decode_manifest(&manifest, &read(&manifest).await?).unwrap_or_default();
    let payloads = read(&payloads).await?;
    shared.borrow_mut().repack(pack, &listed, &payloads);
    Ok(())
}

impl ArchiveState {
    /// What is missing or damaged is lost. The old pack is deleted once the new one is written.
    fn repack(&mut self, pack @ (stamp, tenant): PackId, listed: &[Listed], payloads: &Bytes) {
        let mut blocks = BTreeMap::new();
        for &Listed { name: name @ (identity, key), .. } in listed {
            let Some(at) = self.catalogue.find_in(pack, name) else { continue };
            let (address, start) = (Address { tenant, identity, key }, at.offset.try_into().ok());
            let bytes =
                start.and_then(|start: usize| payloads.get(start..start + at.length as usize));
            let block = bytes.map(|bytes| at.block(payloads.slice_ref(bytes)));
            blocks.extend(block.filter(|own| is_intact(&address, own)).map(|own| (name, own)));
            self.catalogue.remove(address, u64::MAX);
        }
        if self.catalogue.packs.get(&pack).is_some_and(|&left| left > 0) {
            self.catalogue.remove_where(tenant, None, |at| at.stamp == stamp);
        }
        if !blocks.is_empty() {
            self.seal(tenant, OpenPack { blocks, ..OpenPack::default() });
        }
    }
}
