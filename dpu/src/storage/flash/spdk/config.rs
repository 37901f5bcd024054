//! SPDK's own JSON config, with the settings that kvdock cannot do without.

use std::path::Path;

use anyhow::Context;
use kvdock_spdk_sys as sys;
use serde_json::{Value, json};

const MAX_LEN: u64 = 16 << 20;
const ATTACH: &str = "bdev_nvme_attach_controller";
const SET_OPTIONS: &str = "bdev_nvme_set_options";
/// A command that hangs then fails, after a reset and SPDK's retries. By default it waits for ever.
const TIMEOUT_US: u64 = 10_000_000;

#[derive(Debug)]
pub(super) struct Config(Value);

impl Config {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let text = kvdock_text::read(path, MAX_LEN)?;
        let mut config = Self(serde_json::from_str(&text).context("it is not JSON")?);
        config.set_nvme_options();
        Ok(config)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.to_string().into()
    }

    /// Those that bdevs are made of.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.calls().filter_map(|call| call["params"]["filename"].as_str())
    }

    pub fn has_pcie_drive(&self) -> bool {
        let mut attached = self.calls().filter(|call| call["method"] == ATTACH);
        attached.any(|call| {
            call["params"]["trtype"].as_str().is_some_and(|kind| kind.eq_ignore_ascii_case("pcie"))
        })
    }

    fn calls(&self) -> impl Iterator<Item = &Value> {
        let subsystems = self.0["subsystems"].as_array().into_iter().flatten();
        subsystems.filter_map(|subsystem| subsystem["config"].as_array()).flatten()
    }

    /// A timeout of the user's own stays, but not the zero that SPDK's `save_config` writes.
    fn set_nvme_options(&mut self) -> Option<()> {
        let subsystems = self.0.get_mut("subsystems")?.as_array_mut()?.iter_mut();
        let mut lists = subsystems.filter_map(|own| own.get_mut("config")?.as_array_mut());
        let calls = lists.find(|calls| calls.iter().any(|call| call["method"] == ATTACH))?;
        if calls.iter().all(|call| call["method"] != SET_OPTIONS) {
            calls.insert(0, json!({"method": SET_OPTIONS}));
        }
        let call = calls.iter_mut().find(|call| call["method"] == SET_OPTIONS)?.as_object_mut()?;
        let options = call.entry("params").or_insert(json!({})).as_object_mut()?;
        if options.get("timeout_us").is_none_or(|own| own == 0) {
            options.insert("timeout_us".into(), TIMEOUT_US.into());
            options.insert("action_on_timeout".into(), "reset".into());
        }
        if sys::NVME_CAN_FLUSH {
            options.insert("enable_flush".into(), true.into());
        }
        Some(())
    }
}
