pub mod etcd;
pub mod fleet;
pub mod node;
pub mod proxy;
pub mod raw;
pub mod rings;
pub mod s3;
pub mod web;

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use kvdock::{BlockId, CacheIdentity, Client, Namespace};
use kvdock_proto::Header;

/// Far longer than anything should take. Only a failing test waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(30);

pub type Blocks = Vec<(BlockId, Vec<u8>)>;

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn identity() -> CacheIdentity {
    CacheIdentity::opaque("default", "model")
}

pub fn cache_of(client: &Client) -> Namespace {
    client.namespace(identity()).unwrap()
}

/// A chain of `count` blocks of random bytes. The same seed gives the same chain.
pub fn chain(cache: &Namespace, seed: u32, count: u32, length: usize) -> Blocks {
    let tokens: Vec<u32> = (0..count).map(|n| seed + n).collect();
    let mut rng = fastrand::Rng::with_seed(seed.into());
    let block = |id| {
        let mut bytes = vec![0; length];
        rng.fill(&mut bytes);
        (id, bytes)
    };
    cache.keys().chain(&tokens, &[]).into_iter().map(block).collect()
}

pub fn ids(blocks: &Blocks) -> Vec<BlockId> {
    blocks.iter().map(|&(id, _)| id).collect()
}

pub fn blanks(blocks: &Blocks) -> Blocks {
    blocks.iter().map(|(id, bytes)| (*id, vec![0; bytes.len()])).collect()
}

#[track_caller]
pub fn assert_stores(cache: &Namespace, blocks: &Blocks) {
    let report = cache.store(blocks);
    assert_eq!(report.prefix(), blocks.len(), "{report:?}");
}

#[track_caller]
pub fn assert_loads(cache: &Namespace, blocks: &Blocks) {
    let mut loaded = blanks(blocks);
    let report = cache.load(&mut loaded);
    assert_eq!(report.prefix(), blocks.len(), "{report:?}");
    assert!(loaded == *blocks, "a hit has wrong bytes");
}

#[track_caller]
pub fn assert_contains(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{wanted:?} is not in {text:?}");
}

/// The status and the body of the answer to `request`, such as `GET /`.
pub fn http(address: &str, request: &str, body: &str) -> Option<(u16, String)> {
    let (mut socket, mut answer) = (std::net::TcpStream::connect(address).ok()?, String::new());
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let request = format!("{request} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    socket.write_all(request.as_bytes()).ok()?;
    socket.read_to_string(&mut answer).ok()?;
    Some((answer.split(' ').nth(1)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.into()))
}

/// Blocks that are no chain, so that each has a place of its own in a fleet.
pub fn scattered(cache: &Namespace, first_seed: u32, count: u32) -> Blocks {
    (first_seed..first_seed + count).flat_map(|seed| chain(cache, seed, 1, 1000)).collect()
}

/// How many of them load. Each that does must be right.
#[track_caller]
pub fn hits(cache: &Namespace, blocks: &Blocks) -> usize {
    let mut loaded = blanks(blocks);
    let report = cache.load(&mut loaded);
    let hits = (0..blocks.len()).filter(|&at| report.outcomes()[at] == kvdock::Outcome::Done);
    hits.inspect(|&at| assert!(loaded[at] == blocks[at], "a hit has wrong bytes")).count()
}

/// Stores blocks under one of the default tenant's models.
pub fn stored_in(client: &Client, model: &str, count: u32) -> Blocks {
    let cache = model_of(client, model);
    let blocks = scattered(&cache, 0, count);
    assert_stores(&cache, &blocks);
    blocks
}

pub fn model_of(client: &Client, model: &str) -> Namespace {
    client.namespace(CacheIdentity::opaque("default", model)).unwrap()
}

/// The next frame and its payload, or `None` once the stream has ended.
pub fn read_message(mut stream: impl Read) -> Option<(Vec<u8>, Vec<u8>)> {
    let mut frame = Vec::new();
    loop {
        let (had, wanted) = (frame.len(), Header::bytes_wanted(&frame).unwrap());
        if had == wanted {
            let mut payload = vec![0; Header::decode(&frame).unwrap().payload_len() as usize];
            return stream.read_exact(&mut payload).ok().map(|()| (frame, payload));
        }
        frame.resize(wanted, 0);
        stream.read_exact(&mut frame[had..]).ok()?;
    }
}

/// Writes an SPDK config with the bdevs `aio`, on `file`, and `malloc`, of `size` bytes.
#[cfg(feature = "spdk")]
pub fn spdk_config(dir: &std::path::Path, file: &std::path::Path, size: u64) -> std::path::PathBuf {
    let calls = serde_json::json!([
        {"method": "bdev_aio_create", "params": {"name": "aio", "filename": file, "block_size": 4096}},
        {"method": "bdev_malloc_create", "params": {"name": "malloc", "num_blocks": size / 512, "block_size": 512}},
    ]);
    let config = serde_json::json!({"subsystems": [{"subsystem": "bdev", "config": calls}]});
    std::fs::write(dir.join("spdk.json"), config.to_string()).unwrap();
    dir.join("spdk.json")
}

/// A file that an earlier release wrote. Every later one must open it.
pub fn golden(name: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("golden").join(name)
}

/// A card's addresses are in `KVDOCK_TEST_DOCA`, as `DEVICE,REPRESENTOR`. These are the double's.
#[cfg(feature = "doca")]
pub fn doca_flags() -> String {
    let addresses = std::env::var("KVDOCK_TEST_DOCA").unwrap_or("03:00.0,3b:00.0".into());
    let (device, representor) = addresses.split_once(',').unwrap();
    format!("--links doca --doca-device {device} --doca-representor {representor}")
}
