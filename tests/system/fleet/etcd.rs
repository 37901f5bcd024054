//! A fleet on a real etcd.

mod certificates;
mod cluster;

use kvdock::{CacheIdentity, Client};
use rustix::process::Signal;
use serde_json::json;

use crate::support::etcd::Etcd;
use crate::support::fleet::{
    epoch, flags, long_prompts, members, states, under_load, wait_for_states,
};
use crate::support::node::{Node, Ran, free_address, kvdock};
use crate::support::{
    assert_contains, assert_loads, assert_stores, hits, ids, model_of, scattered, stored_in,
    wait_until,
};

const FLASH: &str = "--flash=flash --flash-size 64MiB";

#[test]
#[ignore = "needs etcd"]
fn add_drain_remove_and_rollback_under_load_with_no_looking_back() {
    let etcd = Etcd::start();
    let nodes = ["a", "b", "c"]
        .map(|name| Node::start(&(flags(&etcd, name) + " --admin 0 --look-back 0s")));
    let (a, cache) = (&nodes[0], nodes[1].cache());
    assert_eq!((&*states(a), nodes[1].page("/readyz").0), ("a:serving b:spare c:spare", 503));
    let change = |command: &str| under_load(&cache, || a.ask(&format!("cluster {command}")));
    assert_eq!(change(&format!("add B {}", nodes[2].address)), json!({"epoch": 2, "behind": []}));
    assert_eq!((change("add b")["epoch"].as_u64(), nodes[1].page("/readyz").0), (Some(2), 200));
    let blocks = scattered(&cache, 0, 300);
    assert_stores(&cache, &blocks);

    change("drain c");
    let kept = hits(&cache, &blocks);
    assert!((170..230).contains(&kept) && states(a) == "a:serving b:serving c:drained", "{kept}");
    assert_eq!((change("rollback")["epoch"].as_u64(), hits(&cache, &blocks)), (Some(4), 300));
    change("remove c");
    assert_eq!(states(a), "a:serving b:serving c:spare");
    assert_eq!((change("rollback")["epoch"].as_u64(), hits(&cache, &blocks)), (Some(6), kept));

    a.kvdock("cluster drain a b c").assert_fails_with("no node would hold blocks");
    a.kvdock("cluster add d").assert_fails_with("no such node");
    assert_contains(&std::fs::read_to_string(a.path("audit.log")).unwrap(), r#"{"drain":["c"]}"#);
}

#[test]
#[ignore = "needs etcd"]
fn from_3_to_10_nodes_no_hit_is_lost_and_little_more_than_the_least_moves() {
    let etcd = Etcd::start();
    let old = members(&etcd, 3, "");
    let _new = ["d", "e", "f", "g", "h", "i", "j"].map(|name| Node::start(&flags(&etcd, name)));
    let cache = old[0].cache();
    let blocks = scattered(&cache, 0, 2000);
    assert_stores(&cache, &blocks);
    under_load(&cache, || old[0].ask("cluster add d e f g h i j"));
    wait_until("the blocks have moved", || {
        assert_loads(&cache, &blocks);
        let asked = old[0].stat("get.absent");
        assert_loads(&cache, &blocks);
        old[0].stat("get.absent") == asked
    });
    let moved = old[0].stat("moved_in");
    assert!((1260..1600).contains(&moved), "{moved}");
}

#[test]
#[ignore = "needs etcd"]
fn a_drain_hands_over_flash_that_nobody_uses() {
    let etcd = Etcd::start();
    let mut nodes = members(&etcd, 3, FLASH);
    let blocks = long_prompts(&nodes[0].cache(), 4, 64 << 10);
    assert_stores(&nodes[0].cache(), &blocks);
    nodes[1].stop();
    nodes[1].restart(&format!("{} {FLASH}", flags(&etcd, "b")));
    wait_until("b serves", || states(&nodes[0]).contains("b:serving"));
    assert_eq!(nodes[0].ask("cluster drain b --wait --at-most 60s")["blocks_left"], 0);
    assert!(nodes[0].stat("moved_in") > 0);
    nodes[1].process.kill();
    assert_loads(&nodes[0].cache(), &blocks);
}

#[test]
#[ignore = "needs etcd"]
fn a_drain_hands_over_memory_at_once_and_small_blocks_on_flash_as_they_are_used() {
    let etcd = Etcd::start();
    let mut nodes = members(&etcd, 3, FLASH);
    let cache = nodes[0].cache();
    let blocks = long_prompts(&cache, 8, 4096);
    assert_stores(&cache, &blocks);
    // After a restart b has its blocks on flash alone.
    nodes[1].stop();
    nodes[1].restart(&format!("{} {FLASH}", flags(&etcd, "b")));
    wait_until("b serves", || states(&nodes[0]).contains("b:serving"));
    let drained = nodes[0].ask("cluster drain b");
    assert!(drained["safe_to_stop"] == false && drained["blocks_left"].as_u64() > Some(0));
    nodes[0].kvdock("cluster drain b --wait --at-most 1ms").assert_fails_with("to hand over");
    wait_until("it is safe to stop b", || {
        assert_loads(&cache, &blocks);
        nodes[0].ask("cluster status")["nodes"][1]["safe_to_stop"] == true
    });
    nodes[1].process.kill();
    assert_loads(&nodes[0].cache(), &blocks);

    nodes[0].ask("cluster spans long");
    assert_loads(&cache, &blocks);
    let drained = nodes[0].ask("cluster drain c --wait");
    assert_eq!((&drained["safe_to_stop"], &drained["blocks_left"]), (&json!(true), &json!(0)));
    nodes[2].process.kill();
    assert_loads(&nodes[0].cache(), &blocks);
}

#[test]
#[ignore = "needs etcd"]
fn a_dead_node_is_routed_around_and_applies_a_purge_before_it_serves_again() {
    let etcd = Etcd::start();
    let mut nodes = members(&etcd, 3, FLASH);
    let client = nodes[0].client();
    let caches = ["purged", "kept"]
        .map(|name| client.namespace(CacheIdentity::opaque("default", name)).unwrap());
    let blocks = [0, 1].map(|at| scattered(&caches[at], 0, 90));
    (0..2).for_each(|at| assert_stores(&caches[at], &blocks[at]));
    nodes[1].stop();
    nodes[2].process.signal(Signal::STOP);
    wait_for_states(&nodes[0], "a:serving b:down c:down");
    assert_eq!(nodes[0].ask("tenant purge default --model purged")["behind"], json!(["b", "c"]));
    assert_stores(&caches[1], &scattered(&caches[1], 1000, 50));

    nodes[1].restart(&format!("{} {FLASH}", flags(&etcd, "b")));
    nodes[2].process.signal(Signal::CONT);
    wait_until("the others' blocks are back", || {
        assert_eq!(hits(&caches[0], &blocks[0]), 0);
        hits(&caches[1], &blocks[1]) == 90
    });
    assert_eq!(
        (hits(&caches[0], &blocks[0]), &*states(&nodes[0])),
        (0, "a:serving b:serving c:serving")
    );
}

#[test]
#[ignore = "needs etcd"]
fn an_invalidation_succeeds_and_holds_while_a_node_is_away() {
    let etcd = Etcd::start();
    let mut nodes = members(&etcd, 3, FLASH);
    let (cache, blocks) = (nodes[0].cache(), stored_in(&nodes[0].client(), "model", 120));
    let start = |node: &mut Node, name| node.restart(&format!("{} {FLASH}", flags(&etcd, name)));
    nodes[2].stop();
    start(&mut nodes[2], "c");
    wait_for_states(&nodes[0], "a:serving b:serving c:serving");
    nodes[1].stop();
    assert_eq!(cache.invalidate(&ids(&blocks)[..30]).error(), None);
    nodes[2].process.kill();
    assert_eq!(cache.invalidate(&ids(&blocks)[30..60]).error(), None);
    nodes[0].ask("put name state");
    start(&mut nodes[1], "b");
    start(&mut nodes[2], "c");
    wait_until("the rest are back", || {
        assert_eq!(hits(&cache, &blocks[..60].to_vec()), 0);
        hits(&cache, &blocks) == 60
    });
}

#[test]
#[ignore = "needs etcd"]
fn a_node_serves_nothing_old_after_a_stand_in_has_had_its_name() {
    let etcd = Etcd::start();
    let mut nodes = members(&etcd, 2, FLASH);
    let (cache, blocks) = (nodes[0].cache(), stored_in(&nodes[0].client(), "model", 40));
    nodes[1].stop();
    let mut stand_in = Node::start(&flags(&etcd, "b"));
    wait_for_states(&nodes[0], "a:serving b:serving");
    assert_eq!(cache.invalidate(&ids(&blocks)).error(), None);
    stand_in.stop();
    nodes[1].restart(&format!("{} {FLASH}", flags(&etcd, "b")));
    wait_for_states(&nodes[0], "a:serving b:serving");
    assert_eq!(hits(&nodes[1].cache(), &blocks), 0);
    wait_until("the audit log says why", || !nodes[1].losses().is_empty());
}

#[test]
#[ignore = "needs etcd"]
fn a_lone_node_founds_a_fleet_with_its_blocks_and_its_purges() {
    let (etcd, mut node) = (Etcd::start(), Node::start(FLASH));
    let blocks = ["purged", "model"].map(|model| stored_in(&node.client(), model, 20));
    node.ask("tenant purge default --model purged");
    node.stop();
    node.restart(&format!("{} {FLASH}", flags(&etcd, "a")));
    let purged = model_of(&node.client(), "purged");
    assert_eq!((hits(&purged, &blocks[0]), hits(&node.cache(), &blocks[1])), (0, 20));
    assert_eq!(node.losses(), [""; 0]);
}

#[test]
#[ignore = "needs etcd"]
fn the_status_names_a_node_that_this_host_cannot_use() {
    let etcd = Etcd::start();
    let a = Node::start(&flags(&etcd, "a"));
    let _b = Node::start(&format!("{} --join --advertise {}", flags(&etcd, "b"), free_address()));
    wait_for_states(&a, "a:serving b:unreachable");
    assert_contains(a.ask("cluster status")["nodes"][1]["problem"].as_str().unwrap(), "refused");
}

#[test]
#[ignore = "needs etcd"]
fn tenants_change_on_every_node() {
    let etcd = Etcd::start();
    let nodes = members(&etcd, 2, "");
    nodes[0].ask("tenant add search -o search");
    let client = nodes[0].client_as("search");
    let cache = client.namespace(CacheIdentity::opaque("search", "model")).unwrap();
    let blocks = scattered(&cache, 0, 50);
    assert_stores(&cache, &blocks);
    assert!(client.stats().unwrap().unreachable.is_empty());
    nodes[1].ask("tenant retire search");
    assert_eq!(hits(&cache, &blocks), 0);
    nodes[1].ask("tenant rotate default -o new --grace 0s");
    let tokens =
        [nodes[1].path("new"), nodes[0].path("token")].map(|path| std::fs::read(path).unwrap());
    assert!(tokens[0] == tokens[1]);
}

#[test]
#[ignore = "needs etcd"]
fn without_etcd_the_last_table_serves_and_a_lost_state_is_restored() {
    let mut etcd = Etcd::start();
    let nodes = members(&etcd, 2, "--admin 0");
    let (a, cache, before) = (&nodes[0], nodes[0].cache(), epoch(&nodes[0]));
    let blocks = scattered(&cache, 0, 50);
    assert_stores(&cache, &blocks);
    under_load(&cache, || {
        etcd.process.kill();
        a.process.logged("serving the last route table");
    });
    assert_eq!(hits(&nodes[1].cache(), &blocks), 50);
    assert_contains(&a.page("/metrics").1, "\nkvdock_etcd_up 0\n");
    a.kvdock("cluster drain b").assert_fails_with("nothing is changed");

    std::fs::remove_dir_all(etcd.dir.path().join("data")).unwrap();
    etcd.restart();
    nodes.iter().for_each(|node| drop(node.process.logged("in touch with etcd again")));
    assert_eq!((hits(&cache, &blocks), epoch(a)), (50, before));
    assert_eq!(a.ask("cluster drain b")["epoch"], before + 1);
}

#[test]
#[ignore = "needs etcd"]
fn lost_leases_and_a_compaction_are_got_over() {
    let etcd = Etcd::start();
    let nodes = members(&etcd, 2, "");
    for lease in etcd.call("lease/leases", json!({}))["leases"].as_array().unwrap() {
        etcd.call("lease/revoke", lease.clone());
    }
    nodes.iter().for_each(|node| drop(node.process.logged("in touch with etcd again")));
    wait_for_states(&nodes[0], "a:serving b:serving");

    // All that b misses is compacted away.
    let mut etcd = etcd;
    nodes[1].process.signal(Signal::STOP);
    etcd.restart();
    wait_until("a change is made", || {
        nodes[0].kvdock("tenant set default --connections 900").code == 0
    });
    let revision = etcd.call("kv/put", json!({"key": "eA=="}))["header"]["revision"].clone();
    etcd.call("kv/compaction", json!({"revision": revision, "physical": true}));
    nodes[1].process.signal(Signal::CONT);
    wait_until("b has the change", || {
        nodes[1].ask("tenant list")["tenants"][0]["connections"] == 900
    });
    wait_for_states(&nodes[1], "a:serving b:serving");
}

#[test]
#[ignore = "needs etcd"]
fn the_others_finish_a_change_whose_node_died() {
    let etcd = Etcd::start();
    let mut nodes = members(&etcd, 4, "");
    // While d does not stop, the new table waits.
    nodes[3].process.signal(Signal::STOP);
    let mut change = nodes[0].command("cluster drain c").spawn().unwrap();
    wait_until("the change has begun", || {
        let status = nodes[1].ask("cluster status");
        status["pending_epoch"] == 5 || status["epoch"] == 5
    });
    nodes[0].process.kill();
    change.wait().unwrap();
    nodes[3].process.signal(Signal::CONT);
    wait_for_states(&nodes[1], "a:down b:serving c:drained d:serving");
    assert_contains(&nodes[1].kvdock("cluster drain c").stdout, "was so already");
}

#[test]
#[ignore = "needs etcd"]
fn a_host_outlives_the_node_that_it_started_from() {
    let etcd = Etcd::start();
    let mut nodes = members(&etcd, 2, "");
    let mut options = nodes[0].options();
    options.server = format!("{}, {}", free_address(), nodes[0].address);
    let cache = crate::support::cache_of(&Client::new(options).unwrap());
    let blocks = scattered(&cache, 0, 50);
    assert_stores(&cache, &blocks);
    under_load(&cache, || {
        nodes[0].stop();
        wait_for_states(&nodes[1], "a:down b:serving");
    });
    assert_stores(&cache, &blocks);
}

#[test]
#[ignore = "needs etcd"]
fn etcd_is_reached_with_tls_and_a_password() {
    let (dir, address) = (tempfile::tempdir().unwrap(), free_address());
    let (certs, host) = (dir.path().display(), address.split(':').next().unwrap());
    Ran::of(&mut kvdock(&format!("--json tls init {certs} --host {host}"))).json(0);
    let _secure = Etcd::start_at(
        &address,
        &format!("--cert-file {certs}/node.pem --key-file {certs}/node.key"),
    );
    assert_eq!(epoch(&Node::start(&format!("--etcd {address} --etcd-ca {certs}/ca.pem"))), 1);

    let etcd = Etcd::start();
    etcd.call("auth/user/add", json!({"name": "root", "password": "not: secret"}));
    etcd.call("auth/role/add", json!({"name": "root"}));
    etcd.call("auth/user/grant", json!({"user": "root", "role": "root"}));
    etcd.call("auth/enable", json!({}));
    std::fs::write(dir.path().join("user"), "\u{feff}root:not: secret\r\n").unwrap();
    let nodes = members(&etcd, 2, &format!("--etcd-user-file {certs}/user"));
    assert_eq!(nodes[0].ask("cluster drain b")["epoch"], 3);
}
