//! Keeps the flash devices' labels in step with the node's history.

use std::sync::Arc;

use anyhow::Context;
use kvdock_core::flash::{Label, PAGE};
use kvdock_history::{Stamp, Store};

use crate::storage::device_history::{DeviceHistory, flash_name};
use crate::storage::flash::{Blocking, Devices, UsedDevice, describe, write_label};

#[derive(Clone, Debug)]
pub(crate) struct Stamps {
    pub devices: Devices,
    pub in_use: Vec<UsedDevice>,
    pub device_history: Arc<DeviceHistory>,
}

impl Stamps {
    /// Writes the stamp into each working device's label, and blocks until that is done. Each
    /// device must have applied the journal up to the stamp.
    pub fn write(&self, stamp: Stamp, salts: Option<&[u8]>) -> anyhow::Result<()> {
        let mut io = Blocking::new(&self.devices, PAGE).context("cannot start flash I/O")?;
        let (note, stores) = (note(stamp, salts), self.device_history.history().stores);
        let mut stamped = Vec::new();
        for UsedDevice { device, path, label } in &self.in_use {
            let name = flash_name(label);
            if stores.get(&name) != Some(&Store::Failed) {
                match write_label(&mut io, *device, label, &note) {
                    Ok(()) => stamped.push(name),
                    Err(error) => tracing::warn!("cannot label {}: {error}", describe(path)),
                }
            }
        }
        self.device_history.update(|saved| {
            stamped.iter().for_each(|name| saved.history.note(name, stamp.position))
        })
    }
}

/// The note in a device's label: the stamp, then the salts. Salts that do not fit are left out, and
/// such a device is then of use only with its data directory.
pub(crate) fn note(stamp: Stamp, salts: Option<&[u8]>) -> Vec<u8> {
    let salts = salts.filter(|salts| Stamp::LEN + salts.len() <= Label::NOTE_LEN);
    [&stamp.encode(), salts.unwrap_or_default()].concat()
}
