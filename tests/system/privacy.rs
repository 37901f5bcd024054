//! Erases, purges and the maximum age, checked in the raw device, bucket and process.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use kvdock::{Error, Namespace, Status};
use kvdock_proto::Op;
use memchr::memmem;

use crate::support::etcd::Etcd;
use crate::support::fleet::{flags, members, wait_for_states};
use crate::support::node::Node;
use crate::support::raw::Raw;
use crate::support::s3::S3Server;
use crate::support::{Blocks, assert_loads, assert_stores, hits, ids, model_of, wait_until};

const FLASH: &str = "--flash=flash --flash-size 16MiB";

/// Blocks that repeat `word`, so that any piece of one can be found. Each is a chain of its own.
fn store(cache: &Namespace, word: &str, count: u32) -> Blocks {
    let block = |n: u32| {
        (
            cache.keys().named(None, &[word.as_bytes(), &n.to_le_bytes()].concat()),
            mark(word).repeat(500 + n as usize),
        )
    };
    let blocks = (0..count).map(block).collect();
    assert_stores(cache, &blocks);
    blocks
}

fn mark(word: &str) -> Vec<u8> {
    format!("<{word}'s secret>").into()
}

fn shows(bytes: &[u8], word: &str) -> bool {
    memmem::find(bytes, &mark(word)).is_some()
}

fn on_flash(node: &Node, word: &str) -> bool {
    shows(&fs::read(node.path("flash")).unwrap(), word)
}

fn in_bucket(minio: &S3Server, word: &str) -> bool {
    minio.objects().iter().any(|object| shows(object, word))
}

/// Searches all that the process can write to.
fn in_memory(node: &Node, word: &str) -> bool {
    let process = format!("/proc/{}", node.process.id());
    let memory = File::open(format!("{process}/mem")).unwrap();
    let maps = fs::read_to_string(format!("{process}/maps")).unwrap();
    maps.lines().filter(|line| line.contains(" rw")).any(|line| {
        let ends =
            line.split(['-', ' ']).take(2).map(|end| usize::from_str_radix(end, 16).unwrap());
        let ends: Vec<_> = ends.collect();
        let mut bytes = vec![0; ends[1] - ends[0]];
        memory.read_exact_at(&mut bytes, ends[0] as u64).is_ok() && shows(&bytes, word)
    })
}

#[test]
fn an_erased_end_user_leaves_memory_and_flash_with_what_was_evicted_earlier() {
    let node = Node::start(&format!("{FLASH} --links tcp"));
    let client = node.client();
    let user = |model, name: &str| model_of(&client, model).with_cache_salt(name.as_bytes());
    let (ann, more) =
        (store(&user("one", "ann"), "ann", 20), store(&user("two", "ann"), "ann", 20));
    let (bob, plain) = (store(&user("one", "bob"), "bob", 20), store(&user("one", ""), "all", 20));
    // The payload of a block that the node has goes another way.
    assert_stores(&user("one", "ann"), &ann);
    wait_until("flash has them", || node.stat("flash_blocks") == 80);
    assert_eq!(user("two", "").invalidate(&ids(&more)[..5]).prefix(), 5);
    assert!(on_flash(&node, "ann") && in_memory(&node, "ann"));

    let erased = node.ask("erase --cache-salt ann --cache-salt nobody --wait");
    assert_eq!(
        erased,
        serde_json::json!({"tenant": "default", "cache_salts": 2, "bytes_gone": true})
    );
    assert_eq!((on_flash(&node, "ann"), in_memory(&node, "ann")), (false, false));
    assert_eq!((hits(&user("one", ""), &ann), hits(&user("two", ""), &more)), (0, 0));
    [bob, plain].iter().for_each(|kept| assert_loads(&user("one", ""), kept));
    assert_loads(&user("one", ""), &store(&user("one", "ann"), "ann", 20));
}

#[test]
fn a_refused_payload_that_arrives_during_an_erase_does_not_stay() {
    let node = Node::start("--links tcp --shards 1 --stall-timeout 1h");
    let blocks = store(&node.cache().with_cache_salt(b"ann"), "ann", 1);
    let mut raw = Raw::connect(&node);
    let frame = raw.request(Op::Put, &blocks[0]);
    raw.write(&frame);
    wait_until("the put has begun", || node.stat("items_received") == 2);
    node.ask("erase --cache-salt ann --wait");
    raw.write(&blocks[0].1);
    assert_eq!(raw.reply().0.status, Status::Exists);
    assert!(!in_memory(&node, "ann"));
}

#[test]
fn any_number_of_erases_leave_no_state_behind() {
    let mut node = Node::start(FLASH);
    let client = node.client();
    let kept = store(&model_of(&client, "one").with_cache_salt(b"bob"), "bob", 20);
    let state = fs::read(node.path("fleet")).unwrap();
    let salts: Vec<_> = (0..20_000).map(|user| format!("user {user}")).collect();
    client.erase(&salts).unwrap();
    node.stop();
    node.restart(FLASH);
    assert_eq!(fs::read(node.path("fleet")).unwrap(), state);
    assert_loads(&model_of(&node.client(), "one"), &kept);
}

#[test]
fn an_erase_needs_the_right_to_invalidate_every_model() {
    let node = Node::start("");
    for (file, limit) in [("writer", "--rights read,write"), ("narrow", "--model one")] {
        node.ask(&format!("tenant add team -o {file} {limit}"));
        assert_eq!(node.client_as(file).erase(&["ann"]), Err(Error::Declined(Status::Denied)));
        node.kvdock(&format!("--token-file {file} erase --cache-salt ann"))
            .assert_fails_with("right to invalidate");
    }
    node.kvdock("erase --cache-salt=").assert_fails_with("is empty");
}

#[test]
fn a_device_that_was_away_loses_the_bytes_when_it_returns() {
    let mut node = Node::start(FLASH);
    let user =
        |node: &Node, name: &str| model_of(&node.client(), "one").with_cache_salt(name.as_bytes());
    let (ann, bob) = (store(&user(&node, "ann"), "ann", 9), store(&user(&node, "bob"), "bob", 9));
    store(&model_of(&node.client(), "old"), "old", 9);
    node.stop();
    node.restart("");
    node.ask("erase --cache-salt ann");
    node.ask("tenant purge default --model old");
    node.stop();
    node.restart(FLASH);
    node.ask("erase --wait");
    assert_eq!(["ann", "old", "bob"].map(|word| on_flash(&node, word)), [false, false, true]);
    assert_eq!([ann, bob].map(|blocks| hits(&user(&node, ""), &blocks)), [0, 9]);
}

#[test]
fn a_purge_can_wait_for_the_bytes_and_an_age_holds_across_a_restart() {
    let mut node = Node::start(FLASH);
    node.ask("tenant add team -o team");
    let [old, _, ageing] =
        [("old", node.client()), ("new", node.client()), ("team", node.client_as("team"))].map(
            |(word, client)| {
                let identity = kvdock::CacheIdentity::opaque(client.tenant(), word);
                let cache = client.namespace(identity).unwrap();
                let blocks = store(&cache, word, 9);
                (cache, blocks)
            },
        );
    node.stop();
    node.restart(FLASH);
    assert_eq!(
        node.ask("tenant purge default --model old --wait --at-most 30s")["bytes_gone"],
        true
    );
    assert_eq!(["old", "new", "team"].map(|word| on_flash(&node, word)), [false, true, true]);
    assert_eq!(hits(&old.0, &old.1), 0);

    node.ask("tenant set team --max-age 1h");
    wait_until("the host is back", || hits(&ageing.0, &ageing.1) == 9);
    node.ask("tenant set team --max-age 3s");
    node.process.kill();
    node.restart(FLASH);
    assert_eq!(node.ask("tenant list")["tenants"][1]["max_age_s"], 3);
    wait_until("they have expired and left", || !on_flash(&node, "team"));
    assert_eq!((hits(&ageing.0, &ageing.1), on_flash(&node, "new")), (0, true));
}

#[test]
fn an_erase_is_audited_without_its_salts_and_a_flood_of_them_takes_one_line() {
    let mut node = Node::start("--shards 2");
    let erases = |node: &Node| {
        let log = std::fs::read_to_string(node.path("audit.log")).unwrap_or_default();
        assert!(!log.contains("user-"));
        let lines =
            log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        let erases = lines.filter(|line| line["event"] == "erase" && line["tenant"] == "default");
        Vec::from_iter(erases.map(|line| line["details"]["cache_salts"].as_u64().unwrap()))
    };
    node.ask("erase --cache-salt user-1 --cache-salt user-2");
    wait_until("it is logged", || erases(&node) == [2]);
    let client = node.client();
    (0..20).for_each(|_| client.erase(&[b"user-3"]).unwrap());
    node.ask("tenant purge --wait default");
    node.stop();
    assert_eq!(erases(&node), [2, 20]);
}

#[test]
fn a_name_that_flash_would_confuse_with_another_tenants_is_refused() {
    let mut seen = std::collections::HashMap::new();
    let mut names = (0..).map(|number| format!("team{number}"));
    let twins = names
        .find_map(|name| Some((seen.insert(kvdock_proto::tenant_tag(&name), name.clone())?, name)));
    let (node, (first, second)) = (Node::start(""), twins.unwrap());
    node.ask(&format!("tenant add {first} -o first"));
    node.kvdock(&format!("tenant add {second} -o second")).assert_fails_with("choose another");
}

#[test]
fn a_wait_covers_what_has_expired_since_the_last_sweep() {
    let node = Node::start(FLASH);
    let cache = model_of(&node.client(), "one");
    let blocks = store(&cache, "ann", 9);
    node.ask("tenant set default --max-age 2s");
    wait_until("they have expired", || hits(&cache, &blocks) == 0);
    node.ask("erase --wait");
    assert_eq!((on_flash(&node, "ann"), node.stat("erased") >= 9), (false, true));
}

#[test]
fn the_command_retains_pins_releases_and_prefetches() {
    let node = Node::start("");
    node.ask("put one state --cache-salt ann");
    assert_eq!(node.kvdock("lookup one").code, 1);
    let explained = ["", "--cache-salt ann", "--salt bob"]
        .map(|salt| node.kvdock(&format!("explain one {salt}")).code);
    assert_eq!(explained, [1, 0, 1]);
    node.kvdock("retain one --for 50d").assert_fails_with("49 days");
    node.kvdock("tenant set default --max-age 30M").assert_fails_with("minutes or months");
    assert_eq!(node.ask("prefetch one --cache-salt ann")["blocks"], 1);
    assert_eq!(node.kvdock("prefetch one").code, 1);
    node.ask("retain one two --for 1h --session-id chat");
    node.ask("pin three");
    assert_eq!(node.stat("retained_blocks"), 3);
    node.ask("release --session-id chat");
    assert_eq!(node.stat("retained_blocks"), 1);
    node.ask("release three");
    assert_eq!(node.stat("retained_blocks"), 0);
    node.kvdock("release").assert_fails_with("name a block");
}

mod s3 {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    #[test]
    #[ignore = "needs minio"]
    fn erased_purged_and_expired_bytes_leave_the_bucket_and_the_rest_come_back() {
        let minio = S3Server::start();
        let cold = minio.flag("keep = 'all'");
        let mut node = Node::start(&cold);
        let user = |node: &Node, model, name: &str| {
            model_of(&node.client(), model).with_cache_salt(name.as_bytes())
        };
        let blocks = [("one", "ann"), ("one", "bob"), ("old", "old")]
            .map(|(model, word)| store(&user(&node, model, word), word, 9));
        node.stop();
        node.restart(&cold);
        wait_until("they are back", || hits(&user(&node, "one", ""), &blocks[0]) == 9);
        let left = || ["ann", "bob", "old"].map(|word| in_bucket(&minio, word));
        assert_eq!(left(), [true; 3]);
        node.ask("erase --cache-salt ann --wait");
        assert_eq!(left(), [false, true, true]);
        node.ask("tenant purge default --model old --wait");
        assert_eq!(left(), [false, true, false]);

        node.stop();
        let heir = Node::start(&cold);
        wait_until("the rest are back", || hits(&user(&heir, "one", ""), &blocks[1]) == 9);
        assert_eq!(hits(&user(&heir, "one", ""), &blocks[0]), 0);
        heir.ask("tenant set default --max-age 1s");
        wait_until("they have expired and left", || left() == [false; 3]);
    }

    #[test]
    #[ignore = "needs minio"]
    fn a_block_that_was_copied_for_the_bucket_leaves_memory() {
        let minio = S3Server::start();
        let node = Node::start(&format!("{} --links tcp", minio.flag("keep = 'all'")));
        // The allocator gives a larger pack back to the kernel, which would hide it.
        store(&model_of(&node.client(), "one").with_cache_salt(b"ann"), "ann", 9);
        wait_until("the bucket has them", || in_bucket(&minio, "ann"));
        node.ask("erase --cache-salt ann --wait");
        assert!(!in_memory(&node, "ann"));
    }

    #[test]
    #[ignore = "needs minio"]
    fn an_erase_ends_while_invalidations_never_stop() {
        let minio = S3Server::start_distant();
        let cold = minio.flag("keep = 'all'");
        let mut node = Node::start(&cold);
        for name in ["ann", "bob"] {
            store(&model_of(&node.client(), "one").with_cache_salt(name.as_bytes()), name, 9);
        }
        node.stop();
        node.restart(&cold);
        let (cache, is_over) = (model_of(&node.client(), "one"), AtomicBool::new(false));
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    while !is_over.load(Ordering::Relaxed) {
                        cache.invalidate(&[cache.keys().named(None, b"absent")]);
                    }
                });
            }
            let erased = node.kvdock("erase --cache-salt ann --wait --at-most 30s");
            is_over.store(true, Ordering::Relaxed);
            assert_eq!(erased.code, 0);
        });
        assert_eq!(["ann", "bob"].map(|word| in_bucket(&minio, word)), [false, true]);
    }
}

mod etcd {
    use super::*;

    #[test]
    #[ignore = "needs etcd"]
    fn a_node_that_was_away_erases_and_purges_before_it_serves() {
        let etcd = Etcd::start();
        let mut nodes = members(&etcd, 2, FLASH);
        let cache = model_of(&nodes[0].client(), "one");
        let [ann, bob] =
            ["ann", "bob"].map(|name| store(&cache.with_cache_salt(name.as_bytes()), name, 30));
        store(&model_of(&nodes[0].client(), "old"), "old", 30);
        nodes[1].stop();
        nodes[0]
            .kvdock("erase --cache-salt ann --wait")
            .assert_fails_with("node \"b\" may still have");
        nodes[0].ask("tenant purge default --model old");
        assert!(on_flash(&nodes[1], "ann") && on_flash(&nodes[1], "old"));
        nodes[1].restart(&format!("{} {FLASH}", flags(&etcd, "b")));
        wait_for_states(&nodes[0], "a:serving b:serving");
        wait_until("the rest are back", || {
            assert_eq!(hits(&cache, &ann), 0);
            hits(&cache, &bob) == 30
        });
        nodes[0].ask("erase --wait");
        assert!(nodes.iter().all(|node| !on_flash(node, "ann") && !on_flash(node, "old")));
    }

    #[test]
    #[ignore = "needs etcd"]
    fn a_block_that_has_moved_leaves_the_memory_of_both_nodes() {
        let etcd = Etcd::start();
        let nodes = members(&etcd, 2, "--links tcp");
        let cache = model_of(&nodes[0].client(), "one").with_cache_salt(b"ann");
        let blocks = store(&cache, "ann", 40);
        nodes[0].ask("cluster drain b --wait --at-most 60s");
        assert!(nodes[0].stat("moved_in") > 0 && hits(&cache, &blocks) == 40);
        nodes[0].ask("erase --cache-salt ann --wait");
        assert!(!nodes.iter().any(|node| in_memory(node, "ann")));
    }
}
