//! Memory that a node can copy to and from by itself.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};

use arc_swap::ArcSwap;
use kvdock_links::Region;
use kvdock_proto::{Link, MAX_REGION};

use crate::Error;
use crate::completion::lock;

/// Tells whether a node has let go.
pub(crate) type Fence = Arc<dyn Fn() -> bool + Send + Sync>;
type Entry = (Range<usize>, Weak<Shared>);

/// The process's shared and registered memory by address. A lock could stay taken in a forked child.
static ALL: LazyLock<ArcSwap<Vec<Entry>>> = LazyLock::new(ArcSwap::default);

/// Zeroed bytes that start on a page boundary. On every link but TCP, the node copies a block that
/// lies within one straight to or from it; other memory costs a second copy.
///
/// Any client can use any part of it. Make a few large ones and keep them: each is resident, takes a
/// descriptor, and is registered on first use. A forked child shares the bytes with its parent, so
/// the child's calls on it fail.
///
/// If a call fails while a node that does not answer is in the middle of a copy, the buffer is
/// *retired*: that copy may still land, so every call on it fails until [`Self::reclaim`] succeeds.
pub struct SharedBuffer {
    shared: Listed,
    length: usize,
}

impl SharedBuffer {
    /// Takes `length` bytes, up to 1 TiB.
    pub fn new(length: usize) -> Result<Self, Error> {
        let fail = |why: &dyn fmt::Display| {
            Error::Setup(format!("cannot make a shared buffer of {length} bytes: {why}"))
        };
        if length as u64 > MAX_REGION {
            return Err(fail(&"the most is 1 TiB"));
        }
        let region = Region::new(length.max(1)).map_err(|error| fail(&error))?;
        let shared = Listed::new(region)
            .ok_or_else(|| fail(&"registered memory was freed; drop its registration first"))?;
        Ok(Self { shared, length })
    }

    /// Whether calls can use it. A retired buffer is put back in use if its node has since
    /// answered or exited. Ask after a call has failed, and before filling the buffer again.
    pub fn reclaim(&self) -> bool {
        if self.shared.region.is_inherited() {
            return false;
        }
        let mut fences = lock(&self.shared.fences);
        if !fences.is_empty() {
            fences.retain(|has_let_go| !has_let_go());
            self.shared.turns.fetch_add(fences.is_empty().into(), Ordering::SeqCst);
        }
        fences.is_empty()
    }

    /// Its first byte, for code that keeps its own account of who uses which part.
    pub fn as_raw(&self) -> *mut u8 {
        self.shared.region.bytes().cast()
    }

    /// Gives it a twin: as many bytes of a dma-buf, which its accelerator has at `address`. A load
    /// that allows it puts a block at the same offset in the twin, where the link can. Only the
    /// first twin counts. It is not stable.
    #[doc(hidden)]
    pub fn set_twin(&self, dma_buf: OwnedFd, address: usize) {
        let _ = self.shared.twin.set(Shared::of(Region::on_device(dma_buf, address, self.length)));
    }

    /// Why its twin is no longer used, if a link has failed with it. It is not stable.
    #[doc(hidden)]
    pub fn twin_fault(&self) -> Option<&str> {
        self.shared.twin.get()?.fault.get().map(String::as_str)
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it is mapped. A node writes only to parts that a call has borrowed, or as the
        // type's description says.
        unsafe { std::slice::from_raw_parts(self.as_raw(), self.length) }
    }
}

impl DerefMut for SharedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and this is its only owner.
        unsafe { std::slice::from_raw_parts_mut(self.as_raw(), self.length) }
    }
}

impl AsRef<[u8]> for SharedBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for SharedBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for SharedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuffer").field("length", &self.length).finish_non_exhaustive()
    }
}

/// Memory that is in the [`Directory`] until this is dropped.
#[derive(Debug)]
pub(crate) struct Listed(Arc<Shared>);

impl Listed {
    /// `None` if some of it is listed already.
    pub fn new(region: Region) -> Option<Self> {
        let own = Self(Shared::of(region));
        let range = own.start()..own.start() + own.region.bytes().len();
        let mut is_apart = false;
        ALL.rcu(|all| {
            let mut all = Vec::clone(all);
            let at = all.partition_point(|(other, _)| other.end <= range.start);
            is_apart = all.get(at).is_none_or(|(next, _)| range.end <= next.start);
            if is_apart {
                all.insert(at, (range.clone(), Arc::downgrade(&own.0)));
            }
            all
        });
        is_apart.then_some(own)
    }
}

impl Deref for Listed {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let is_other = |(_, other): &&Entry| other.as_ptr() != Arc::as_ptr(&self.0);
        ALL.rcu(|all| all.iter().filter(is_other).cloned().collect::<Vec<_>>());
    }
}

/// What links hold of a shared buffer, its twin, registered memory, or a buffer of their own.
pub(crate) struct Shared {
    pub region: Region,
    fences: Mutex<Vec<Fence>>,
    /// Counts each retirement and each return to use, so it is odd while it is retired.
    turns: AtomicU64,
    pub twin: OnceLock<Arc<Shared>>,
    /// Why links pass over it. Memory that kvdock has made never has one.
    pub fault: OnceLock<String>,
    /// For a twin: a node has written to it, so a link that fails later is not its fault.
    pub has_worked: AtomicBool,
}

impl Shared {
    pub fn of(region: Region) -> Arc<Self> {
        let (fences, turns, twin, fault, has_worked) = Default::default();
        Arc::new(Self { region, fences, turns, twin, fault, has_worked })
    }

    pub fn suits(&self, link: Link) -> bool {
        self.fault.get().is_none() && self.region.suits(link)
    }

    pub fn retire(&self, fence: &Fence) {
        let mut fences = lock(&self.fences);
        self.turns.fetch_add(fences.is_empty().into(), Ordering::SeqCst);
        if !fences.iter().any(|known| Arc::ptr_eq(known, fence)) {
            fences.push(fence.clone());
        }
    }

    pub fn is_retired(&self) -> bool {
        self.turns.load(Ordering::SeqCst) % 2 == 1
    }

    pub fn start(&self) -> usize {
        self.region.bytes().addr()
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.region.fmt(f)
    }
}

/// The shared and registered memory that there is now.
pub(crate) struct Directory(arc_swap::Guard<Arc<Vec<Entry>>>);

impl Directory {
    pub fn now() -> Self {
        Self(ALL.load())
    }

    /// The one that holds all of `piece`.
    pub fn find(&self, piece: &[u8]) -> Option<&Weak<Shared>> {
        let start = piece.as_ptr().addr();
        let (range, shared) =
            self.0.get(self.0.partition_point(|(range, _)| range.end <= start))?;
        (range.start <= start && start + piece.len() <= range.end).then_some(shared)
    }
}

/// The shared buffers that a call uses, as they stood at its start.
#[derive(Debug)]
pub(crate) struct Watch(Vec<(Arc<Shared>, u64)>);

impl Watch {
    pub fn new(pieces: &[impl AsRef<[u8]>]) -> Self {
        let directory = Directory::now();
        let mut used: Vec<_> =
            pieces.iter().filter_map(|piece| directory.find(piece.as_ref())).collect();
        used.dedup_by_key(|shared| shared.as_ptr());
        let with_turns = |shared: Arc<Shared>| {
            let turns = shared.turns.load(Ordering::SeqCst);
            (shared, turns)
        };
        Self(used.into_iter().filter_map(Weak::upgrade).map(with_turns).collect())
    }

    /// Why the call's bytes cannot be trusted: another process or a late copy can change them.
    pub fn fault(&self) -> Option<Error> {
        self.0.iter().find_map(|(shared, turns)| {
            let is_retired = turns % 2 == 1 || shared.turns.load(Ordering::SeqCst) != *turns;
            let is_inherited = shared.region.is_own() && shared.region.is_inherited();
            is_inherited.then_some(Error::Inherited).or(is_retired.then_some(Error::Retired))
        })
    }
}
