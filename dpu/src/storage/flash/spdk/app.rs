//! Starts SPDK on a thread of its own, which SPDK pins to a core, and opens the bdevs.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CString, c_int, c_void};
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use kvdock_spdk_sys as sys;

use super::Thread;
use super::bdev::Bdev;
use super::config::Config;
use crate::config::machine;

/// SPDK's default pools need half of this.
const MIB_WITHOUT_HUGE_PAGES: c_int = 1024;
pub(super) const NEEDS_HUGE_PAGES: &str = "a PCIe drive needs all the node's memory in reserved huge \
    pages of 2 MiB, because the kernel can move any others under its DMA; raise vm.nr_hugepages";
const IDLE_POLL: Duration = Duration::from_millis(10);

/// A running SPDK. A process can have one, once.
#[derive(Debug)]
pub struct Spdk {
    pub(super) bdevs: Vec<Bdev>,
    pub(super) has_pcie_drive: bool,
    stop: Option<Sender<()>>,
    thread: Option<JoinHandle<()>>,
    _locks: Vec<File>,
}

struct Setup {
    config: Config,
    names: Vec<PathBuf>,
}

impl Spdk {
    /// Loads SPDK's own JSON config, and opens the bdevs with these names.
    pub fn start(config: &Path, names: &[PathBuf]) -> anyhow::Result<Self> {
        let config = Config::read(config)?;
        let has_pcie_drive = config.has_pcie_drive();
        ensure!(!has_pcie_drive || machine::free_huge_pages() > 0, NEEDS_HUGE_PAGES);
        // SPDK does not keep a second node away from a bdev that is a file.
        let lock = |name: &str| {
            let locked =
                File::open(name).map_err(Into::into).and_then(crate::storage::flash::files::lock);
            locked.with_context(|| format!("file {name:?}"))
        };
        let locks = config.files().map(lock).collect::<Result<_, _>>()?;
        let setup = Setup { config, names: names.into() };

        let ((stop, stopped), (report, started)) = (mpsc::channel(), mpsc::channel());
        let thread = std::thread::Builder::new().name("spdk".into());
        let thread = Some(thread.spawn(move || run(&setup, &report, &stopped))?);
        Ok(Self {
            bdevs: started.recv()??,
            has_pcie_drive,
            stop: Some(stop),
            thread,
            _locks: locks,
        })
    }

    pub fn size(&self, device: usize) -> u64 {
        self.bdevs[device].size
    }
}

impl Drop for Spdk {
    fn drop(&mut self) {
        self.stop = None;
        self.thread.take().map(JoinHandle::join);
    }
}

fn run(setup: &Setup, report: &Sender<anyhow::Result<Vec<Bdev>>>, stopped: &Receiver<()>) {
    let started = start(&setup.config).and_then(|thread| {
        // SAFETY: this thread has just started the subsystems.
        let open =
            |name: &PathBuf| unsafe { Bdev::open(name) }.with_context(|| format!("bdev {name:?}"));
        Ok((thread, setup.names.iter().map(open).collect::<anyhow::Result<Vec<_>>>()?))
    });
    let (thread, bdevs) = match started {
        Ok(started) => started,
        Err(error) => return drop(report.send(Err(error))),
    };
    let descriptors: Vec<_> = bdevs.iter().map(|bdev| bdev.descriptor).collect();
    let _ = report.send(Ok(bdevs));
    while thread.poll() || stopped.recv_timeout(IDLE_POLL) == Err(RecvTimeoutError::Timeout) {}

    extern "C" fn finished(result: *mut c_void) {
        done(0, result);
    }
    // SAFETY: this thread opened them, and each channel holds the `Spdk` that has now gone.
    descriptors.into_iter().for_each(|descriptor| unsafe { sys::spdk_bdev_close(descriptor) });
    // SAFETY: this is the app thread, and `wait` keeps the argument alive until the callback.
    let _ =
        wait(thread, &mut |_, result| unsafe { sys::spdk_subsystem_fini(Some(finished), result) });
}

/// The app thread lives as long as the process, as SPDK's libraries expect.
fn start(config: &Config) -> anyhow::Result<&'static Thread> {
    let has_huge_pages = machine::free_huge_pages() > 0;
    let options = sys::env_options(has_huge_pages);
    let mut options =
        options.context("this SPDK needs huge pages; reserve some (vm.nr_hugepages)")?;
    let cores = CString::new(format!("[{}]", rustix::thread::sched_getcpu()))?;
    (options.name, options.core_mask) = (c"kvdockd".as_ptr(), cores.as_ptr());
    options.no_pci = !config.has_pcie_drive();
    if !has_huge_pages {
        (options.mem_size, options.iova_mode) = (MIB_WITHOUT_HUGE_PAGES, c"va".as_ptr());
    }
    // SAFETY: the options' strings outlive the call, and this runs once in a process.
    let is_up = unsafe {
        sys::spdk_env_init(&raw const options) == 0 && sys::spdk_thread_lib_init(None, 0) == 0
    };
    ensure!(is_up, "SPDK's environment did not start; its own message above says why");

    let (thread, directory) = (Box::leak(Box::new(Thread::new()?)), tempfile::tempdir()?);
    let (mut json, file) = (config.to_bytes(), directory.path().join("config"));
    File::options().write(true).create_new(true).mode(0o600).open(&file)?.write_all(&json)?;
    let (file, socket) = (c_path(&file)?, c_path(&directory.path().join("rpc"))?);
    // SAFETY: this is the first SPDK thread, and nothing has been started.
    unsafe { sys::start_subsystems(&file, &mut json, &socket, |step| wait(thread, step)) }
        .map_err(|_| anyhow!("SPDK refused it; its own message above says why"))?;
    Ok(thread)
}

extern "C" fn done(code: c_int, result: *mut c_void) {
    // SAFETY: `wait` gave this pointer, and is polling on this thread until the cell is set.
    unsafe { &*result.cast::<Cell<Option<c_int>>>() }.set(Some(code));
}

fn wait(
    thread: &Thread,
    step: &mut dyn FnMut(sys::spdk_subsystem_init_fn, *mut c_void),
) -> Result<(), c_int> {
    let result = Cell::new(None);
    step(Some(done), std::ptr::from_ref::<Cell<Option<c_int>>>(&result).cast_mut().cast());
    while result.get().is_none() {
        thread.poll();
    }
    result.get().filter(|&code| code != 0).map_or(Ok(()), Err)
}

fn c_path(path: &Path) -> anyhow::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}
