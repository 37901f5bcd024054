//! Starts SPDK on a thread of its own, which SPDK pins to a core, and opens the bdevs.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CString, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use kvdock_core::flash::PAGE;
use kvdock_spdk_sys as sys;
use serde_json::Value;

use super::Thread;
use crate::config::machine;
use crate::storage::flash::MAX_SPDK_CONFIG_LEN;

/// SPDK's default pools need half of this.
const MIB_WITHOUT_HUGE_PAGES: c_int = 1024;
const IDLE_POLL: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct Bdev {
    pub descriptor: *mut sys::spdk_bdev_desc,
    pub size: u64,
    pub can_flush: bool,
}

// SAFETY: SPDK lets any of its threads use a descriptor. Only the one that opened it closes it.
unsafe impl Send for Bdev {}
// SAFETY: as above.
unsafe impl Sync for Bdev {}

/// A running SPDK. A process can have one, once.
#[derive(Debug)]
pub struct Spdk {
    pub(super) bdevs: Vec<Bdev>,
    stop: Option<Sender<()>>,
    thread: Option<JoinHandle<()>>,
    _locks: Vec<File>,
}

struct Setup {
    file: PathBuf,
    json: Vec<u8>,
    needs_pci: bool,
    names: Vec<PathBuf>,
}

impl Spdk {
    /// Loads SPDK's own JSON config, and opens the bdevs with these names.
    pub fn start(config: &Path, names: &[PathBuf]) -> anyhow::Result<Self> {
        let json = kvdock_text::read(config, MAX_SPDK_CONFIG_LEN)?.as_bytes().to_vec();
        let parsed: Value = serde_json::from_slice(&json).context("it is not JSON")?;
        let subsystems = parsed["subsystems"].as_array().into_iter().flatten();
        let calls: Vec<&Value> =
            subsystems.filter_map(|s| s["config"].as_array()).flatten().collect();
        // SPDK does not keep a second node away from a bdev that is a file.
        let files = calls.iter().filter_map(|call| call["params"]["filename"].as_str());
        let lock = |name: &str| {
            let locked =
                File::open(name).map_err(Into::into).and_then(crate::storage::flash::files::lock);
            locked.with_context(|| format!("file {name:?}"))
        };
        let locks = files.map(lock).collect::<Result<_, _>>()?;
        let needs_pci = calls.iter().any(|call| call["method"] == "bdev_nvme_attach_controller");
        let setup = Setup { file: config.into(), json, needs_pci, names: names.into() };

        let ((stop, stopped), (report, started)) = (mpsc::channel(), mpsc::channel());
        let thread = std::thread::Builder::new().name("spdk".into());
        let thread = Some(thread.spawn(move || run(setup, &report, &stopped))?);
        Ok(Self { bdevs: started.recv()??, stop: Some(stop), thread, _locks: locks })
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

fn run(mut setup: Setup, report: &Sender<anyhow::Result<Vec<Bdev>>>, stopped: &Receiver<()>) {
    let started = start(&mut setup).and_then(|thread| {
        let open = |name: &PathBuf| open(name).with_context(|| format!("bdev {name:?}"));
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
fn start(setup: &mut Setup) -> anyhow::Result<&'static Thread> {
    let has_huge_pages = machine::free_huge_pages() > 0;
    let options = sys::env_options(has_huge_pages);
    let mut options =
        options.context("this SPDK needs huge pages; reserve some (vm.nr_hugepages)")?;
    let cores = CString::new(format!("[{}]", rustix::thread::sched_getcpu()))?;
    (options.name, options.core_mask) = (c"kvdockd".as_ptr(), cores.as_ptr());
    options.no_pci = !setup.needs_pci;
    if !has_huge_pages {
        (options.mem_size, options.iova_mode) = (MIB_WITHOUT_HUGE_PAGES, c"va".as_ptr());
    }
    // SAFETY: the options' strings outlive the call, and this runs once in a process.
    let is_up = unsafe {
        sys::spdk_env_init(&raw const options) == 0 && sys::spdk_thread_lib_init(None, 0) == 0
    };
    ensure!(is_up, "SPDK's environment did not start; its own message above says why");

    let (thread, directory) = (Box::leak(Box::new(Thread::new()?)), tempfile::tempdir()?);
    let (file, socket) = (c_path(&setup.file)?, c_path(&directory.path().join("rpc"))?);
    // SAFETY: this is the first SPDK thread, and nothing has been started.
    unsafe { sys::start_subsystems(&file, &mut setup.json, &socket, |step| wait(thread, step)) }
        .map_err(|_| anyhow!("SPDK refused it; its own message above says why"))?;
    Ok(thread)
}

fn open(name: &Path) -> anyhow::Result<Bdev> {
    // A bdev that is removed fails its I/O, which takes it out of use.
    extern "C" fn ignore(_: sys::spdk_bdev_event_type, _: *mut sys::spdk_bdev, _: *mut c_void) {}
    let (name, none) = (c_path(name)?, std::ptr::null_mut());
    let mut descriptor = std::ptr::null_mut();
    // SAFETY: this is an SPDK thread, and the name outlives the call.
    match unsafe {
        sys::spdk_bdev_open_ext(name.as_ptr(), true, Some(ignore), none, &raw mut descriptor)
    } {
        0 => {}
        code if code == -libc::ENODEV => bail!("the config makes no bdev of this name"),
        code => return Err(io::Error::from_raw_os_error(-code).into()),
    }
    // SAFETY: the open descriptor keeps its bdev alive.
    let (block, blocks, can_flush) = unsafe {
        let bdev = sys::spdk_bdev_desc_get_bdev(descriptor);
        let can_flush = sys::spdk_bdev_io_type_supported(bdev, sys::SPDK_BDEV_IO_TYPE_FLUSH);
        (sys::spdk_bdev_get_block_size(bdev), sys::spdk_bdev_get_num_blocks(bdev), can_flush)
    };
    let fits = PAGE.is_multiple_of(block.into());
    ensure!(fits, "its blocks have {block} bytes; format it with 512 or 4096, and no metadata");
    Ok(Bdev { descriptor, size: u64::from(block) * blocks, can_flush })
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
