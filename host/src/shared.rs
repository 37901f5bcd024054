//! Memory that a node can copy to and from by itself.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use arc_swap::ArcSwap;
use kvdock_links::Region;
use kvdock_proto::MAX_REGION;

use crate::Error;
use crate::completion::lock;

/// Tells whether a node has let go.
pub(crate) type Fence = Arc<dyn Fn() -> bool + Send + Sync>;
type Entry = (Range<usize>, Weak<Shared>);

/// The process's shared buffers by address. A lock could stay taken in a forked child.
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
    shared: Arc<Shared>,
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
        let shared = Shared::new(length).map_err(|error| fail(&error))?;
        let entry = (shared.start()..shared.start() + length, Arc::downgrade(&shared));
        ALL.rcu(|all| {
            let mut all = Vec::clone(all);
            all.insert(
                all.partition_point(|(other, _)| other.start < entry.0.start),
                entry.clone(),
            );
            all
        });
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
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        let is_other = |(range, _): &&Entry| range.start != self.shared.start();
        ALL.rcu(|all| all.iter().filter(is_other).cloned().collect::<Vec<_>>());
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

/// What links hold of a shared buffer, or of one of their own.
pub(crate) struct Shared {
    pub region: Region,
    fences: Mutex<Vec<Fence>>,
    /// Counts each retirement and each return to use, so it is odd while it is retired.
    turns: AtomicU64,
}

impl Shared {
    pub fn new(length: usize) -> std::io::Result<Arc<Self>> {
        let region = Region::new(length.max(1))?;
        Ok(Arc::new(Self { region, fences: Mutex::default(), turns: AtomicU64::new(0) }))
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

/// The shared buffers that there are now.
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
            let inherited = shared.region.is_inherited().then_some(Error::Inherited);
            inherited.or(is_retired.then_some(Error::Retired))
        })
    }
}
