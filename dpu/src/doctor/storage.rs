//! Checks of the data directory, SPDK and the flash devices. None changes any byte.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use kvdock_core::flash::{IoKind, PAGE};
use kvdock_proto::size;
use rustix::fs::{Access, OFlags};

use super::{Check, Status};
use crate::config::Config;
use crate::storage::flash::{Blocking, Devices, IN_USE};

pub(super) fn is_writable(directory: &Path) -> bool {
    directory.is_dir() && rustix::fs::access(directory, Access::WRITE_OK | Access::EXEC_OK).is_ok()
}

pub(super) fn data_dir(config: &Config) -> Check {
    let path = std::path::absolute(&config.data_dir).unwrap_or_default();
    if path.ancestors().find(|found| found.exists()).is_some_and(is_writable) {
        Check::ok("data directory", format!("{path:?} can be written"))
    } else {
        let fix = "run as the user who owns it, or change --data-dir";
        Check::amiss("data directory", Status::Fail, format!("{path:?} cannot be written"), fix)
    }
}

pub(super) fn spdk(config: &Config) -> Check {
    let Some((flash, file)) =
        config.flash.as_ref().and_then(|own| Some((own, own.spdk_config.as_ref()?)))
    else {
        let (found, fix) = match cfg!(feature = "spdk") {
            true => ("no config is set", "to use it, set --spdk-config"),
            false => ("this build has no SPDK", "to use it, build with --features spdk"),
        };
        return Check::amiss("spdk", Status::Unused, found, fix);
    };
    match flush_bdevs(&flash.devices, file).map_err(|error| format!("{error:#}")) {
        Ok(()) => Check::ok("spdk", format!("{:?} open, and take a flush", flash.devices)),
        Err(error) if error.contains(IN_USE) => {
            Check::amiss("spdk", Status::Warn, error, "stop the node to try its bdevs")
        }
        Err(error) => Check::of_error("spdk", Status::Fail, &error, "correct --spdk-config"),
    }
}

fn flush_bdevs(names: &[PathBuf], file: &Path) -> anyhow::Result<()> {
    let mut io = Blocking::new(&Devices::bdevs(names, file)?, PAGE)?;
    for (device, name) in names.iter().enumerate() {
        io.run((device, IoKind::Flush, 0), &[])
            .with_context(|| format!("{name:?} fails a flush"))?;
    }
    Ok(())
}

pub(super) fn devices(config: &Config) -> Vec<Check> {
    match &config.flash {
        None => vec![Check::amiss(
            "flash",
            Status::Unused,
            "no device is set",
            "to use one, set --flash",
        )],
        Some(flash) if flash.spdk_config.is_some() => Vec::new(),
        Some(flash) => flash.devices.iter().map(|path| device(path, flash.size)).collect(),
    }
}

fn device(path: &Path, wanted: Option<u64>) -> Check {
    let amiss =
        |status, found: &str, fix| Check::amiss("flash", status, format!("{path:?} {found}"), fix);
    let kind = path.metadata().ok().map(|found| found.file_type());
    let is_device = kind.is_some_and(|kind| kind.is_block_device());
    if kind.is_some_and(|kind| !kind.is_file() && !is_device) {
        return amiss(Status::Fail, "is neither a file nor a block device", "change --flash");
    }
    let exclusive = if is_device { libc::O_EXCL } else { 0 };
    let mut file =
        match OpenOptions::new().read(true).write(true).custom_flags(exclusive).open(path) {
            Ok(file) => file,
            Err(error) if error.kind() == ErrorKind::NotFound => return missing(path, wanted),
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                return amiss(
                    Status::Warn,
                    "is mounted or in use",
                    "unless it is this node's, choose another",
                );
            }
            Err(error) => {
                return amiss(
                    Status::Fail,
                    &format!("cannot be opened: {error}"),
                    "let this user read and write it",
                );
            }
        };
    let length = file.seek(SeekFrom::End(0)).unwrap_or(0);
    if is_device && wanted.is_some_and(|wanted| wanted > length) {
        amiss(Status::Fail, &format!("has only {}", size::format(length)), "lower --flash-size")
    } else if let Err(error) = file.sync_data() {
        amiss(
            Status::Fail,
            &format!("fails a flush: {error}"),
            "see the kernel's log, or choose another",
        )
    } else if rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_err() {
        amiss(Status::Warn, "refuses O_DIRECT", "put it on ext4 or XFS, or use a block device")
    } else {
        Check::ok(
            "flash",
            format!("{path:?} has {}, and takes O_DIRECT and a flush", size::format(length)),
        )
    }
}

fn missing(path: &Path, wanted: Option<u64>) -> Check {
    let amiss =
        |found: &str, fix| Check::amiss("flash", Status::Fail, format!("{path:?} {found}"), fix);
    let path = std::path::absolute(path).unwrap_or_default();
    let is_for_files =
        |parent: &&Path| *parent != Path::new("/dev") && !parent.starts_with("/dev/disk");
    let directory = path.parent().filter(is_for_files).filter(|parent| is_writable(parent));
    let free = directory.and_then(|directory| rustix::fs::statvfs(directory).ok());
    match (wanted, free.map(|space| space.f_bavail.saturating_mul(space.f_frsize))) {
        (_, None) => {
            amiss("does not exist, and cannot be made", "check the path; `lsblk` lists the drives")
        }
        (None, _) => amiss("does not exist", "--flash-size makes a file"),
        (Some(wanted), Some(free)) if wanted > free => {
            amiss(&format!("has room for {}", size::format(free)), "lower --flash-size")
        }
        _ => Check::ok("flash", format!("{path:?} will be made")),
    }
}
