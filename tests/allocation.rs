//! The node's data path allocates nothing. This has its own binary, because of the allocator.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering};

use kvdock::{CacheIdentity, Client, Link, Options};
use kvdock_dpu::Node;
use kvdock_dpu::config::{Config, Settings, Size};

static ON_SHARDS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: it only counts, and leaves the rest to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut thread = [0u8; 16];
        // SAFETY: the call writes at most 16 bytes.
        unsafe { libc::prctl(libc::PR_GET_NAME, thread.as_mut_ptr()) };
        ON_SHARDS.fetch_add(thread.starts_with(b"shard-").into(), Ordering::Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn check(link: Link) {
    let dir = tempfile::tempdir().unwrap();
    let settings = Settings {
        listen: Some("127.0.0.1:0".into()),
        data_dir: Some(dir.path().into()),
        memory: Some(Size(16 << 20)),
        shards: Some(2),
        ..Settings::default()
    };
    let before_start = ON_SHARDS.load(Ordering::Relaxed);
    let node = Node::start(&Config::new(settings).unwrap()).unwrap();
    let (address, token) = (node.address().to_string(), dir.path().join("token"));
    let mut options = Options::locate(Some(&address), Some(&token)).unwrap();
    options.link = Some(link);
    let client = Client::new(options).unwrap();
    let cache = client.namespace(CacheIdentity::opaque("default", "model")).unwrap();

    let mut rng = fastrand::Rng::with_seed(1);
    let mut round = |first_token: u32| {
        let ids = cache.keys().chain(&(first_token..first_token + 16).collect::<Vec<_>>(), &[]);
        let mut blocks: Vec<_> =
            ids.iter().map(|&id| (id, vec![7; rng.usize(..100_000)])).collect();
        assert_eq!(cache.store(&blocks).prefix(), 16);
        assert_eq!(cache.store(&blocks[..2]).prefix(), 2);
        assert_eq!(cache.lookup(&ids).prefix(), 16);
        assert_eq!(cache.load(&mut blocks).prefix(), 16);
        assert_eq!(cache.invalidate(&ids[..3]).prefix(), 3);
    };
    // Until the host has as many buffers of its own as it needs.
    (0..if link == Link::Tcp { 1 } else { 30 }).for_each(|n| round(1000 + n));
    let connected = ON_SHARDS.load(Ordering::Relaxed);
    assert!(connected > before_start, "the allocator does not see the shards");
    (1..300).for_each(&mut round);
    assert_eq!(ON_SHARDS.load(Ordering::Relaxed), connected);
    assert!(client.stats().unwrap().counters["evictions"] > 1000);
}

#[test]
fn steady_traffic_allocates_nothing() {
    check(Link::Tcp);
    check(Link::Shm);
}
