//! What the tests of fleets share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kvdock::Namespace;

use super::etcd::Etcd;
use super::node::Node;
use super::{Blocks, blanks, scattered, wait_until};

pub fn flags(etcd: &Etcd, name: &str) -> String {
    format!("--etcd {} --name {name}", etcd.address)
}

/// Members named a, b, c and so on.
pub fn members(etcd: &Etcd, count: u8, more: &str) -> Vec<Node> {
    let start = |name: u8| {
        Node::start(&format!("{} --join {more}", flags(etcd, &char::from(name).to_string())))
    };
    (b'a'..b'a' + count).map(start).collect()
}

/// Such as `a:serving b:down`.
pub fn states(node: &Node) -> String {
    let status = node.ask("cluster status");
    let state = |row: &serde_json::Value| {
        format!("{}:{}", row["name"].as_str().unwrap(), row["state"].as_str().unwrap())
    };
    status["nodes"].as_array().unwrap().iter().map(state).collect::<Vec<_>>().join(" ")
}

#[track_caller]
pub fn wait_for_states(node: &Node, wanted: &str) {
    wait_until(wanted, || {
        states(node) == wanted && node.ask("cluster status")["pending_epoch"].is_null()
    });
}

pub fn epoch(node: &Node) -> u64 {
    node.ask("cluster status")["epoch"].as_u64().unwrap()
}

/// Prompts of 32,768 tokens, in blocks of 512.
pub fn long_prompts(cache: &Namespace, count: u8, length: usize) -> Blocks {
    let mut blocks = Blocks::new();
    for (prompt, depth) in (0..count).flat_map(|prompt| (0..64).map(move |depth| (prompt, depth))) {
        let parent = blocks.last().filter(|_| depth > 0).map(|(id, _)| id);
        blocks.push((cache.keys().named(parent, &[prompt]), [prompt, depth].repeat(length / 2)));
    }
    blocks
}

/// Stores and loads while `change` runs. No call may fail, and no hit be wrong.
pub fn under_load<T>(cache: &Namespace, change: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (is_done, blocks) = (AtomicBool::new(false), scattered(cache, 1 << 30, 64));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                assert_eq!(cache.store(&blocks).error(), None);
                let mut loaded = blanks(&blocks);
                let report = cache.load(&mut loaded);
                assert_eq!(report.error(), None);
                assert!(loaded[..report.prefix()] == blocks[..report.prefix()]);
            }
        });
        let _stop = Stop(&is_done);
        change()
    })
}
