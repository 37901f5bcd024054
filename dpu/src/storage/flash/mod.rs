//! The flash devices of a node, and the drivers that reach them: io_uring, threads and SPDK.
//!
//! It moves pages between a device and an arena, and at a start reads and writes labels and
//! migrates tables. Where a block lies is for the core's flash tier to decide.

mod blocking;
mod files;
mod labels;
mod pages;
mod queue;
#[cfg(feature = "spdk")]
mod spdk;
mod threads;
mod uring;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use kvdock_core::flash::Label;

pub use self::blocking::Blocking;
pub(crate) use self::files::IN_USE;
pub(crate) use self::labels::{Survey, write_label};
use self::queue::FlashDriver;
pub(crate) use self::queue::Queue;
use self::threads::Threads;
use self::uring::Uring;
use crate::common::arena::Arena;
use crate::common::doorbell::Doorbell;
use crate::config::Io;

#[derive(Clone, Copy, Debug)]
enum Driver {
    Uring,
    Threads,
}

#[derive(Clone, Debug)]
enum Backend {
    Files(Arc<[File]>, Driver),
    #[cfg(feature = "spdk")]
    Spdk(Arc<spdk::Spdk>),
}

/// Open devices that no other node is using.
#[derive(Clone, Debug)]
pub struct Devices {
    backend: Backend,
    pub(crate) names: Arc<[PathBuf]>,
}

/// A device that the shards use.
#[derive(Clone, Debug)]
pub(crate) struct UsedDevice {
    /// Its position among the node's devices, some of which may be out of use.
    pub device: usize,
    pub path: PathBuf,
    pub label: Label,
}

impl Devices {
    /// Files that are missing are made, empty, if `may_create`. A device that is gone is left out,
    /// unless it is the only one.
    pub fn files(paths: &[PathBuf], may_create: bool, io: Io) -> anyhow::Result<Self> {
        let (mut files, mut names, mut gone) = (Vec::new(), Vec::new(), Vec::new());
        for path in paths {
            match files::open(path, may_create).with_context(|| describe(path)) {
                Ok(file) => {
                    files.push(file);
                    names.push(path.clone());
                }
                Err(error) if files::is_gone(&error) => gone.push(error),
                Err(error) => return Err(error),
            }
        }
        if let Some(error) = gone.pop_if(|_| files.is_empty()) {
            return Err(error);
        }
        gone.iter().for_each(|error| tracing::error!("starting without {error:#}"));
        Ok(Self { backend: Backend::Files(files.into(), pick_driver(io)?), names: names.into() })
    }

    /// Starts SPDK from its JSON `config`. A process can do so once.
    pub fn bdevs(names: &[PathBuf], config: &Path) -> anyhow::Result<Self> {
        #[cfg(feature = "spdk")]
        {
            let spdk = spdk::Spdk::start(config, names);
            let spdk = spdk.with_context(|| format!("SPDK config {config:?}"))?;
            Ok(Self { backend: Backend::Spdk(Arc::new(spdk)), names: names.into() })
        }
        #[cfg(not(feature = "spdk"))]
        {
            let _ = (names, config);
            anyhow::bail!(crate::config::NO_SPDK)
        }
    }

    /// The device's file, unless it is a bdev.
    fn file(&self, device: usize) -> Option<&File> {
        match &self.backend {
            Backend::Files(files, _) => files.get(device),
            #[cfg(feature = "spdk")]
            Backend::Spdk(_) => None,
        }
    }

    fn size(&self, device: usize) -> io::Result<u64> {
        match &self.backend {
            Backend::Files(files, _) => files::size(&files[device]),
            #[cfg(feature = "spdk")]
            Backend::Spdk(spdk) => Ok(spdk.size(device)),
        }
    }

    /// A queue for the calling thread, which can have one at a time, and its driver's name.
    ///
    /// # Safety
    /// The arena outlives the queue.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn queue<T>(
        &self,
        #[cfg_attr(not(feature = "spdk"), allow(unused_variables))] arena: &Arena,
        doorbell: &Doorbell,
    ) -> io::Result<(Queue<T>, &'static str)> {
        let (driver, name): (Box<dyn FlashDriver>, _) = match &self.backend {
            Backend::Files(files, driver) => {
                // A ring can also fail for lack of locked memory, once there are many.
                match matches!(driver, Driver::Uring).then(|| Uring::new(files.clone(), doorbell)) {
                    Some(Ok(uring)) => (Box::new(uring), "io_uring"),
                    _ => (Box::new(Threads::new(files, doorbell)?), "threads"),
                }
            }
            #[cfg(feature = "spdk")]
            Backend::Spdk(spdk) => {
                // SAFETY: the caller's promise.
                (Box::new(unsafe { spdk::Channels::new(spdk.clone(), arena) }?), "spdk")
            }
        };
        Ok((Queue::new(driver), name))
    }
}

/// Whether this process may use io_uring.
pub(crate) fn probe_uring() -> io::Result<()> {
    Uring::new(Arc::new([]), &Doorbell::new()?).map(drop)
}

fn pick_driver(io: Io) -> anyhow::Result<Driver> {
    match (io != Io::Epoll).then(probe_uring) {
        None => Ok(Driver::Threads),
        Some(Ok(())) => Ok(Driver::Uring),
        Some(Err(error)) if io == Io::IoUring => {
            Err(error).context("io_uring is not usable here; pass --io auto")
        }
        Some(Err(error)) => {
            tracing::warn!("flash uses threads, because io_uring is not usable: {error}");
            Ok(Driver::Threads)
        }
    }
}

pub(crate) fn describe(name: &Path) -> String {
    format!("flash device {name:?}")
}
