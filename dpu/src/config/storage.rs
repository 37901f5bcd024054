//! The settings of flash.

use std::path::PathBuf;

pub(crate) const NO_SPDK: &str = "this kvdockd was built without SPDK; build it with --features spdk, \
    or leave --spdk-config out and give --flash a file or block device, for io_uring";

#[derive(Clone, Debug)]
pub(crate) struct FlashSettings {
    pub devices: Vec<PathBuf>,
    pub size: Option<u64>,
    pub overwrite: bool,
    pub index: Option<u64>,
    pub write_budget: Option<u64>,
    pub spdk_config: Option<PathBuf>,
}
