//! Tenants, changed while a node runs.

use std::net::TcpStream;

use kvdock::{CacheIdentity, Client, Error, Namespace, Outcome, RefusalCode, Status};
use kvdock_proto::Op;
use serde_json::{Value, json};

use crate::support::fleet::under_load;
use crate::support::node::Node;
use crate::support::raw::Raw;
use crate::support::{assert_contains, assert_loads, assert_stores, chain, hits, ids, wait_until};

const DENIED: [Outcome; 1] = [Outcome::Refused(Status::Denied)];

fn cache(client: &Client, model: &str) -> Namespace {
    client.namespace(CacheIdentity::opaque(client.tenant(), model)).unwrap()
}

fn is_shut_out(client: &Client) -> bool {
    matches!(client.stats(), Err(Error::Refused(refusal)) if refusal.code == RefusalCode::BadToken)
}

fn audit(node: &Node) -> Vec<Value> {
    let text = std::fs::read_to_string(node.path("audit.log")).unwrap_or_default();
    assert!(!text.contains("kvdock1:") && !text.contains("nonce"));
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn on_each_link(test: impl Fn(Node)) {
    for link in [kvdock::Link::Tcp, kvdock::Link::Shm] {
        let mut node = Node::start("");
        node.link = Some(link);
        test(node);
    }
}

#[test]
fn rights_and_model_lists_hold() {
    on_each_link(|node| {
        node.ask("tenant add Search -o writer --rights WRITE --model llama");
        node.ask("tenant add search -o reader --rights read");
        let [writer, reader] = ["writer", "reader"].map(|file| node.client_as(file));
        let (writes, reads) = (cache(&writer, "llama"), cache(&reader, "llama"));
        let (blocks, more) = (chain(&writes, 1, 1, 1000), chain(&writes, 2, 1, 1000));
        assert_stores(&writes, &blocks);
        assert_eq!(
            (hits(&writes, &blocks), writes.lookup(&ids(&blocks)).outcomes()),
            (0, &DENIED[..])
        );
        assert_eq!(
            [reads.store(&more).outcomes(), reads.invalidate(&ids(&blocks)).outcomes()],
            [DENIED; 2]
        );
        assert_loads(&reads, &blocks);
        let other = cache(&writer, "other");
        assert_eq!(other.store(&chain(&other, 1, 1, 1000)).outcomes(), DENIED);
        let is_denial = |line: &Value| {
            line["event"] == "refused"
                && line["tenant"] == "search"
                && line["details"]["cause"] == "denied"
        };
        wait_until("the denials are in the audit log", || {
            audit(&node).iter().filter(|line| is_denial(line)).count() >= 4
        });
    });
}

#[test]
fn only_an_operator_changes_tenants_and_an_admin_its_own() {
    let node = Node::start("");
    node.ask("tenant add search -o admin --rights admin,read");
    node.ask("tenant add default -o user");
    for (token, command) in [
        ("admin", "purge default"),
        ("admin", "set search --cap 0"),
        ("admin", "add search -o new"),
        ("user", "purge default"),
    ] {
        node.kvdock(&format!("--token-file {token} tenant {command}"))
            .assert_fails_with("with the admin right");
    }
    assert!(!node.path("new").exists());
    node.ask("--token-file admin tenant purge search");
    assert_eq!(node.ask("--token-file admin tenant list")["tenants"].as_array().unwrap().len(), 1);
    node.kvdock("tenant retire default").assert_fails_with("lock the operators out");
    node.kvdock("tenant add other -o admin").assert_fails_with("never replaced");
    node.kvdock("tenant set search --guaranteed 1TiB").assert_fails_with("this node has");
    let events: Vec<_> =
        audit(&node).iter().map(|line| line["event"].as_str().unwrap().to_owned()).collect();
    assert_eq!(events.join(" "), "admin admin refused refused refused refused admin admin admin");
}

#[test]
fn an_admin_gets_no_more_than_it_has() {
    let node = Node::start("");
    let full = node.ask("tenant add search -o full")["credential"].as_str().unwrap().to_owned();
    let own = node.ask("tenant add search -o admin --rights admin,read --model m --expires 1d");
    let own = own["credential"].as_str().unwrap();
    let as_admin = |command: String| node.kvdock(&format!("--token-file admin tenant {command}"));
    as_admin(format!("rotate search -o new --credential {full}")).assert_fails_with("token lacks");
    as_admin(format!("rotate search -o new --credential {own} --expires 2d"))
        .assert_fails_with("token lacks");
    as_admin("purge search".into()).assert_fails_with("only its own models");
    as_admin(format!("purge search --model {}", "x".repeat(5000)))
        .assert_fails_with("only its own");
    cache(&node.client_as("admin"), "m").lookup(&ids(&chain(&node.cache(), 1, 1, 1)));
    node.ask("--token-file admin tenant purge search --model m");
    node.ask(&format!("--token-file admin tenant rotate search -o new --credential {own}"));
    assert!(audit(&node).iter().all(|line| line.to_string().len() < 2000));
}

#[test]
fn a_change_reaches_every_node_that_is_named_without_a_table() {
    let first = Node::start("");
    let second = Node::start_in(first.sibling_dir(), "");
    let both = format!("--server {},{}", first.address, second.address);
    let blocks = chain(&second.cache(), 1, 3, 1000);
    assert_stores(&second.cache(), &blocks);
    first.ask(&format!("{both} tenant purge default"));
    assert_eq!(hits(&second.cache(), &blocks), 0);

    first.ask(&format!("{both} tenant add search -o search"));
    first.ask("tenant retire search");
    first.ask(&format!("{both} tenant retire search"));
    second.kvdock("tenant purge search").assert_fails_with("no tenant");
}

#[test]
fn a_rotated_credential_works_until_it_is_retired_or_expires() {
    on_each_link(|mut node| {
        let id = node.ask("tenant add search -o old")["credential"].as_str().unwrap().to_owned();
        let old = node.client_as("old");
        let (before, blocks) = (cache(&old, "m"), chain(&cache(&old, "m"), 1, 1, 1000));
        assert_stores(&before, &blocks);
        node.ask("tenant rotate search -o new");
        assert_loads(&before, &blocks);
        assert_stores(&before, &chain(&before, 2, 1, 1000));
        node.ask(&format!("tenant retire search --credential {id}"));
        assert_eq!(hits(&before, &blocks), 0);
        assert!(is_shut_out(&node.client_as("old")));

        node.restart("");
        assert!(is_shut_out(&node.client_as("old")));
        let new = node.client_as("new");
        assert_stores(&cache(&new, "m"), &blocks);
        node.ask("tenant rotate search -o newest --grace 1s");
        wait_until("the grace is over", || hits(&cache(&new, "m"), &blocks) == 0);
        assert_loads(&cache(&node.client_as("newest"), "m"), &blocks);
    });
}

#[test]
fn a_purge_outlasts_a_restart_and_a_reused_name_finds_nothing() {
    const FLASH: &str = "--flash=flash --flash-size 64MiB";
    let mut node = Node::start(FLASH);
    node.ask("tenant add search -o first");
    let models =
        |node: &Node, token: &str| ["a", "b"].map(|model| cache(&node.client_as(token), model));
    let held = |node: &Node, token: &str| {
        models(node, token).map(|cache| hits(&cache, &chain(&cache, 1, 5, 9000)))
    };
    for cache in ["first", "token"].into_iter().flat_map(|token| models(&node, token)) {
        assert_stores(&cache, &chain(&cache, 1, 5, 9000));
    }
    node.kvdock("tenant purge search --namespace a").assert_fails_with("pass --model");
    node.ask("tenant purge search --model a");
    assert_eq!(held(&node, "first"), [0, 5]);
    node.stop();
    node.restart(FLASH);
    assert_eq!(held(&node, "first"), [0, 5]);
    node.ask("tenant retire search");
    node.ask("tenant add search -o second");
    assert_eq!([held(&node, "second"), held(&node, "token")], [[0, 0], [5, 5]]);
}

#[test]
fn a_rotation_for_a_leak_does_not_guess_which_credential_has_leaked() {
    let node = Node::start("");
    node.ask("tenant add search -o first");
    let second = node.ask("tenant rotate search -o second");
    node.kvdock("tenant rotate search -o third --grace 0s").assert_fails_with("has 2 credentials");
    let id = second["credential"].as_str().unwrap();
    node.ask(&format!("tenant rotate search -o third --grace 0s --credential {id}"));
    assert!(node.client_as("second").stats().is_err() && node.client_as("third").stats().is_ok());
}

#[test]
fn a_running_host_follows_its_token_file_and_loses_no_call() {
    on_each_link(|mut node| {
        let (cache, mut seeds) = (node.cache(), 0..);
        let mut work = || {
            let blocks = chain(&cache, 100 * seeds.next().unwrap(), 8, 1000);
            assert_stores(&cache, &blocks);
            assert_loads(&cache, &blocks);
        };
        work();
        under_load(&cache, || node.ask("tenant rotate default -o new --grace 0s"));
        work();
        node.stop();
        for name in ["token", "fleet"] {
            std::fs::remove_file(node.path(name)).unwrap();
        }
        node.restart("");
        wait_until("it has the new node's token", || {
            cache.lookup(&ids(&chain(&cache, 1, 1, 1))).error().is_none()
        });
        work();
    });
}

#[test]
fn a_purge_takes_a_name_says_what_it_matched_and_disturbs_no_other_model() {
    let mut node = Node::start("--flash=flash --flash-size 64MiB");
    let client = node.client();
    let caches = [("a", "Org/Llama"), ("b", "Org/Llama"), ("c", "Org/Qwen")]
        .map(|(weights, name)| cache(&client, weights).with_model_name(name).unwrap());
    let blocks = chain(&caches[0], 1, 5, 1000);
    caches.iter().for_each(|cache| assert_stores(cache, &blocks));
    node.stop();
    node.restart("--flash=flash");
    node.kvdock("tenant purge default --model Org/Lama").assert_fails_with("\"Org/Llama\"");
    wait_until("the host is back", || hits(&caches[0], &blocks) == 5);
    let purged = under_load(&caches[2], || node.ask("tenant purge default --model org/llama"));
    let mut matched = [0, 1].map(|at| caches[at].keys().identity().weights.clone());
    matched.sort();
    assert_eq!(purged["matched"], json!(matched));
    assert_eq!(caches.each_ref().map(|cache| hits(cache, &blocks)), [0, 0, 5]);
    assert_stores(&caches[0], &blocks);
}

#[test]
fn a_flood_leaves_guaranteed_blocks_in_place() {
    on_each_link(|node| {
        node.ask("tenant add quiet -o quiet --guaranteed 16MiB");
        let (quiet, flood) = (cache(&node.client_as("quiet"), "m"), node.cache());
        let blocks = chain(&quiet, 1, 80, 100_000);
        assert_stores(&quiet, &blocks);
        (0..20).for_each(|round| drop(flood.store(&chain(&flood, round * 100, 100, 100_000))));
        assert!(node.stat("evictions") > 1000);
        assert_loads(&quiet, &blocks);
        node.ask("tenant set default --cap 8MiB");
        wait_until("it is within its cap", || node.stat("used_bytes") <= 8 << 20);
    });
}

#[test]
fn limits_on_rate_and_connections_hold() {
    on_each_link(|node| {
        node.ask("tenant set default --rate 2MiB");
        let (cache, started) = (node.cache(), std::time::Instant::now());
        (0..8).for_each(|round| assert_stores(&cache, &chain(&cache, round * 100, 10, 50_000)));
        // It takes 1.7 s at that rate, and only longer on a slow machine.
        assert!(started.elapsed().as_millis() > 1400 && node.stat("throttled_requests") > 0);
    });
    let node = Node::start("--shards 1");
    node.ask("tenant set default --connections 2");
    let _held = [Raw::connect(&node), Raw::connect(&node)];
    node.kvdock("stats").assert_fails_with("limit");
    assert_eq!(
        node.ask("tenant set default --connections 0"),
        json!({"tenant": "default", "behind": []})
    );
    node.ask("stats");
}

#[test]
fn it_holds_8192_connections_in_the_stated_memory_whatever_strangers_do() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )
    .unwrap();
    let node = Node::start("--shards 1 --max-connections 8200");
    let _strangers: Vec<_> =
        (0..1500).map(|_| TcpStream::connect(&node.address).unwrap()).collect();
    let blocks = chain(&node.cache(), 1, 1, 20_000);
    assert_stores(&node.cache(), &blocks);
    let mut hosts: Vec<_> = (0..8192).map(|_| Raw::connect(&node)).collect();
    for host in &mut hosts {
        let request = host.request(Op::Get, &blocks[0]);
        host.write(&request);
        assert!(host.reply().1 == blocks[0].1);
    }
    assert!(node.stat("connections") >= 8192);
    let peak = node.process.peak_resident_bytes();
    println!("the peak was {} MiB", peak >> 20);
    assert!(peak <= ((64 + 8 + 1) << 20) + 8192 * (64 << 10), "{peak}");
    assert_contains(&node.process.log(), "are in their handshake");
}
