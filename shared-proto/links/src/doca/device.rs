//! Finds and opens devices and representors.

use std::ffi::{CStr, c_char};
use std::io::{self, ErrorKind};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use kvdock_doca_sys as sys;

use super::{Settings, ask, check};
use crate::lock;

/// Openings of one device share a count, and DOCA does not say that it guards that.
static OPENING: Mutex<()> = Mutex::new(());
/// The process that has used DOCA. Its child would share its queues, and perhaps a held lock.
static OWNER: AtomicU32 = AtomicU32::new(0);

const _: () = assert!(sys::DOCA_DEVINFO_PCI_ADDR_SIZE <= 32);
const _: () = assert!(sys::DOCA_DEVINFO_REP_PCI_ADDR_SIZE <= 32);

#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    Host,
    Node,
}

#[derive(Debug)]
pub(super) struct Device {
    pub raw: *mut sys::doca_dev,
    pub address: String,
}

// SAFETY: a device is tied to no thread, and is only named to the objects that are made on it.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// The first that can play the role, among those at `wanted` if that is given.
    pub fn open(wanted: Option<&str>, role: Role) -> io::Result<Arc<Self>> {
        let process = std::process::id();
        if OWNER.compare_exchange(0, process, Relaxed, Relaxed).is_err_and(|owner| owner != process)
        {
            return Err(io::Error::other(
                "DOCA was in use before this process was forked; spawn it instead, or have the \
                 parent use another link",
            ));
        }
        let (wanted, _opening) = (wanted.map(normal), lock(&OPENING));
        // SAFETY: these two calls make and destroy such a list.
        let list = unsafe {
            let make = |items, count| sys::doca_devinfo_create_list(items, count);
            List::new("list its devices", make, sys::doca_devinfo_destroy_list)
        }?;
        let mut others = Vec::new();
        for &info in list.items() {
            // SAFETY: the list is alive, and the text has room for an address.
            let address = address(|text| unsafe { sys::doca_devinfo_get_pci_addr_str(info, text) });
            // SAFETY: the list is alive.
            let Some(address) = address.filter(|_| unsafe { can_play(info, role) }) else {
                continue;
            };
            if wanted.as_ref().is_none_or(|wanted| *wanted == address) {
                let doing = format!("open the device {address}");
                // SAFETY: the list is alive, and the call gives the device.
                let raw = unsafe { ask(&doing, |out| sys::doca_dev_open(info, out)) }?;
                return Ok(Arc::new(Self { raw, address }));
            }
            others.push(address);
        }
        let (what, remedy) = match role {
            Role::Host => ("Comch client and PCI export", "use another link"),
            Role::Node => ("Comch server and DMA", "run the node on a BlueField in DPU mode"),
        };
        Err(missing(&format!("device with {what}"), wanted.as_deref(), &others, remedy))
    }

    pub fn info(&self) -> *mut sys::doca_devinfo {
        // SAFETY: the device is open.
        unsafe { sys::doca_dev_as_devinfo(self.raw) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let _opening = lock(&OPENING);
        // SAFETY: everything that was made on it has held it until now.
        unsafe { sys::doca_dev_close(self.raw) };
    }
}

#[derive(Debug)]
pub(super) struct Representor {
    pub raw: *mut sys::doca_dev_rep,
    pub address: String,
    device: Arc<Device>,
}

impl Representor {
    pub fn open(settings: &Settings) -> io::Result<Self> {
        let device = Device::open(Some(&settings.device), Role::Node)?;
        let (wanted, _opening) = (normal(&settings.representor), lock(&OPENING));
        // SAFETY: the device is open, and these two calls make and destroy such a list.
        let list = unsafe {
            #[allow(clippy::cast_possible_wrap)] // It is a small flag.
            let filter = sys::DOCA_DEVINFO_REP_FILTER_NET as _;
            let make =
                |all, count| sys::doca_devinfo_rep_create_list(device.raw, filter, all, count);
            List::new("list the representors", make, sys::doca_devinfo_rep_destroy_list)
        }?;
        let mut others = Vec::new();
        for &info in list.items() {
            // SAFETY: the list is alive, and the text has room for an address.
            match address(|text| unsafe { sys::doca_devinfo_rep_get_pci_addr_str(info, text) }) {
                Some(address) if address == wanted => {
                    let doing = format!("open the representor {address}");
                    // SAFETY: the list is alive, and the call gives the representor.
                    let raw = unsafe { ask(&doing, |out| sys::doca_dev_rep_open(info, out)) }?;
                    return Ok(Self { raw, address, device });
                }
                other => others.extend(other),
            }
        }
        Err(missing("representor", Some(&wanted), &others, "check that the card is in DPU mode"))
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }
}

impl Drop for Representor {
    fn drop(&mut self) {
        let _opening = lock(&OPENING);
        // SAFETY: its server has held it until now.
        unsafe { sys::doca_dev_rep_close(self.raw) };
    }
}

type Destroy<T> = unsafe extern "C" fn(*mut *mut T) -> sys::doca_error_t;

struct List<T> {
    items: *mut *mut T,
    count: u32,
    destroy: Destroy<T>,
}

impl<T> List<T> {
    /// # Safety
    /// `make` gives a list and its length, and `destroy` frees that.
    unsafe fn new(
        doing: &str,
        make: impl FnOnce(*mut *mut *mut T, *mut u32) -> sys::doca_error_t,
        destroy: Destroy<T>,
    ) -> io::Result<Self> {
        let (mut items, mut count) = (null_mut(), 0);
        check(make(&raw mut items, &raw mut count), doing)?;
        Ok(Self { items, count, destroy })
    }

    fn items(&self) -> &[*mut T] {
        if self.items.is_null() {
            return &[];
        }
        // SAFETY: the promise to `new`.
        unsafe { std::slice::from_raw_parts(self.items, self.count as usize) }
    }
}

impl<T> Drop for List<T> {
    fn drop(&mut self) {
        if !self.items.is_null() {
            // SAFETY: the promise to `new`.
            unsafe { (self.destroy)(self.items) };
        }
    }
}

/// # Safety
/// `info` is alive.
unsafe fn can_play(info: *mut sys::doca_devinfo, role: Role) -> bool {
    let mut can_map = 0;
    // SAFETY: the caller's promise.
    let answers: &[_] = unsafe {
        match role {
            Role::Host => &[
                sys::doca_comch_cap_client_is_supported(info),
                sys::doca_mmap_cap_is_export_pci_supported(info, &raw mut can_map),
            ],
            Role::Node => &[
                sys::doca_comch_cap_server_is_supported(info),
                sys::doca_dma_cap_task_memcpy_is_supported(info),
                sys::doca_mmap_cap_is_create_from_export_pci_supported(info, &raw mut can_map),
            ],
        }
    };
    can_map != 0 && answers.iter().all(|&answer| answer == sys::DOCA_SUCCESS)
}

fn address(get: impl FnOnce(*mut c_char) -> sys::doca_error_t) -> Option<String> {
    let mut text = [0_u8; 32];
    (get(text.as_mut_ptr().cast()) == sys::DOCA_SUCCESS).then_some(())?;
    Some(normal(CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?))
}

fn normal(address: &str) -> String {
    let domain = if address.matches(':').count() == 1 { "0000:" } else { "" };
    format!("{domain}{}", address.trim().to_ascii_lowercase())
}

fn missing(what: &str, wanted: Option<&str>, others: &[String], remedy: &str) -> io::Error {
    let place = wanted.map(|wanted| format!(" at {wanted:?}")).unwrap_or_default();
    let remedy = match others {
        [] => remedy.into(),
        _ => format!("use {}", others.join(" or ")),
    };
    io::Error::new(ErrorKind::NotFound, format!("DOCA has no {what}{place}; {remedy}"))
}
