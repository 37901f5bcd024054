//! A fleet whose table is a file.

use std::path::PathBuf;

use kvdock::{Client, Error, Link, Outcome};
use kvdock_proto::{CONTROL_SHARD, Message, Move, Token};

use crate::support::fleet::{epoch, long_prompts, states, under_load};
use crate::support::node::{KVDOCKD, Node, free_address, program, sim};
use crate::support::raw::{Raw, encode};
use crate::support::{
    assert_contains, assert_loads, assert_stores, cache_of, hits, ids, scattered, stored_in,
    wait_until,
};

struct Fleet {
    nodes: Vec<Node>,
    addresses: [String; 3],
    file: PathBuf,
    more_flags: &'static str,
    _dir: tempfile::TempDir,
}

impl Fleet {
    /// Nodes a, b and c run, and the table has those that are `listed`.
    fn start(listed: &str) -> Self {
        Self::start_with(listed, "")
    }

    fn start_with(listed: &str, more_flags: &'static str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut fleet = Self {
            nodes: Vec::new(),
            addresses: [(); 3].map(|()| free_address()),
            file: dir.path().join("routes.toml"),
            more_flags,
            _dir: dir,
        };
        fleet.write(1, listed);
        for (address, name) in fleet.addresses.iter().zip(["a", "b", "c"]) {
            let dir =
                fleet.nodes.first().map_or_else(|| tempfile::tempdir().unwrap(), Node::sibling_dir);
            fleet.nodes.push(Node::start_at(program(KVDOCKD), dir, address, &fleet.flags(name)));
        }
        fleet
    }

    fn flags(&self, name: &str) -> String {
        format!("--routes {} --name {name} {}", self.file.display(), self.more_flags)
    }

    /// As an editor on Windows would. A node in upper case is drained.
    fn write(&self, epoch: u64, listed: &str) {
        let entry = |name: u8| {
            format!(
                "\r\n[[node]]\r\nname = '{}'\r\naddress = '{}'\r\ndrained = {}\r\n",
                char::from(name).to_uppercase(),
                self.addresses[usize::from(name.to_ascii_lowercase() - b'a')],
                name.is_ascii_uppercase()
            )
        };
        std::fs::write(
            &self.file,
            format!("\u{feff}epoch = {epoch}\r\n{}", listed.bytes().map(entry).collect::<String>()),
        )
        .unwrap();
    }

    /// An invalidation needs every node.
    fn wait_until_all_serve(&self) {
        let cache = self.nodes[0].cache();
        let unused = ids(&scattered(&cache, 1 << 20, 1));
        wait_until("every node serves", || cache.invalidate(&unused).error().is_none());
    }

    fn move_to(&self, next: u64, listed: &str) {
        self.write(next, listed);
        wait_until("each node has the table", || self.nodes.iter().all(|node| epoch(node) == next));
    }
}

#[test]
fn it_grows_from_1_to_10_nodes_under_load() {
    for link in ["tcp", "shm"] {
        let shown = sim(&format!("--json scale --link {link} --kvdockd {KVDOCKD}")).json(0);
        let of_each =
            |name: &str| [0, 1, 2].map(|stage| shown["stages"][stage][name].as_u64().unwrap_or(0));
        assert_eq!(
            ["shards", "epoch", "round_trips"].map(of_each),
            [[1, 3, 10], [1, 2, 3], [1, 3, 10]]
        );
        assert_eq!(
            ["drained_pins", "fenced_writes", "refused_old_epochs", "kept_sessions"].map(of_each),
            [[0, 1, 3], [0, 1, 3], [0, 4, 13], [0, 1, 3]]
        );
        assert!(
            of_each("recomputed") == [0; 3]
                && shown["wrong_blocks"] == 0
                && shown["host_errors"] == 0
        );
    }
}

#[test]
fn keeps_hits_through_changes_in_a_row_and_gives_no_key_a_second_value() {
    let mut fleet = Fleet::start("a");
    let cache = fleet.nodes[0].cache();
    let blocks = long_prompts(&cache, 8, 1000);
    assert_stores(&cache, &blocks);
    fleet.move_to(2, "ab");
    // A new c has seen no earlier table.
    fleet.nodes[2].stop();
    fleet.write(3, "abc");
    let dir = fleet.nodes[0].sibling_dir();
    fleet.nodes[2] = Node::start_at(program(KVDOCKD), dir, &fleet.addresses[2], &fleet.flags("c"));
    fleet.wait_until_all_serve();
    assert_eq!(fleet.nodes[2].cache().lookup(&ids(&blocks)).prefix(), blocks.len());
    let others: Vec<_> = blocks.iter().map(|(id, _)| (*id, vec![9; 10])).collect();
    assert!(cache.store(&others).outcomes().iter().all(|&outcome| outcome == Outcome::Exists));

    fleet.move_to(4, "Abc");
    assert_eq!(fleet.nodes[1].ask("cluster drain a --wait")["blocks_left"], 0);
    fleet.nodes[0].process.kill();
    assert_loads(&fleet.nodes[1].cache(), &blocks);
}

#[test]
fn hints_and_an_erase_reach_a_blocks_old_node() {
    let mut fleet = Fleet::start("a");
    let flags = fleet.flags("a") + " --flash=flash --flash-size 16MiB";
    fleet.nodes[0].restart(&flags);
    let (a, marker) = (&fleet.nodes[0], b"a user's secret.");
    let cache = a.cache().with_cache_salt(b"user");
    let ids = ids(&scattered(&cache, 0, 20));
    let blocks: Vec<_> = ids.iter().map(|&id| (id, marker.repeat(100))).collect();
    assert_stores(&cache, &blocks);
    let is_on_flash = || {
        let flash = std::fs::read(a.path("flash")).unwrap();
        flash.chunks(4096).any(|page| page.starts_with(marker))
    };
    wait_until("flash has the blocks", is_on_flash);

    fleet.move_to(2, "ab");
    assert_eq!((cache.prefetch(&ids).prefix(), cache.pin(&ids, "chat").prefix()), (20, 20));
    assert!(a.stat("retained_blocks") > 20);
    fleet.move_to(3, "Ab");
    a.ask("cluster drain a --wait");
    assert_eq!(hits(&cache, &blocks), 20);
    a.ask("erase --cache-salt user --wait");
    assert_eq!((hits(&cache, &blocks), is_on_flash()), (0, false));
}

#[test]
fn looking_back_ends_by_itself() {
    let fleet = Fleet::start_with("a", "--look-back 1s");
    fleet.move_to(2, "ab");
    let cache = fleet.nodes[0].cache();
    let absent = ids(&scattered(&cache, 0, 40));
    wait_until("each block is asked for once", || {
        let before = fleet.nodes[0].stat("lookup.absent");
        cache.lookup(&absent);
        fleet.nodes[0].stat("lookup.absent") == before + 40
    });
}

#[test]
fn only_an_operators_token_can_move_a_block_in() {
    let fleet = Fleet::start("a");
    fleet.nodes[0].ask("tenant add search -o search");
    let token = std::fs::read_to_string(fleet.nodes[0].path("search")).unwrap();
    let mut raw = Raw::dial(&fleet.nodes[0]);
    raw.handshake(Token::parse(token.as_bytes()).unwrap(), CONTROL_SHARD).unwrap();
    let head = Move {
        purge_salt: 0,
        epoch: 1,
        tenant: "default".into(),
        weights: format!("sha256:{}", "0".repeat(64)),
        identity: [0; 32],
        key: Default::default(),
        placement_key: 1,
        length: 0,
        checksum: Default::default(),
        stored: 0,
        retentions: Vec::new(),
    };
    raw.write(&encode(&Message::Move(head.into())));
    wait_until("the audit log has the refusal", || {
        let log = std::fs::read_to_string(fleet.nodes[0].path("audit.log")).unwrap_or_default();
        log.contains(r#""request":"move""#)
    });
}

#[test]
fn a_node_that_was_left_out_comes_back_empty() {
    let fleet = Fleet::start("abc");
    // A host may start from a node that is not in the table.
    let cache = fleet.nodes[2].cache();
    let blocks = scattered(&cache, 0, 300);
    assert_stores(&cache, &blocks);
    under_load(&cache, || fleet.move_to(2, "ab"));
    let kept = hits(&fleet.nodes[2].cache(), &blocks);
    assert!((170..230).contains(&kept), "{kept}");
    under_load(&cache, || fleet.move_to(3, "abc"));
    assert_eq!(hits(&cache, &blocks), kept);
}

#[test]
fn a_host_keeps_its_connections_through_a_change_of_table() {
    let mut fleet = Fleet::start("a");
    let flags = format!("{} --log-level debug", fleet.flags("a"));
    fleet.nodes[0].restart(&flags);
    for (link, next, listed) in [(Link::Tcp, 2, "ab"), (Link::Shm, 4, "ac")] {
        let mut options = fleet.nodes[0].options();
        (options.link, options.lanes) = (Some(link), 1.try_into().unwrap());
        let (client, connected) = (Client::new(options).unwrap(), format!("over {}", link.name()));
        let (cache, shards) = (cache_of(&client), client.stats().unwrap().shards);
        under_load(&cache, || fleet.move_to(next, listed));
        assert_eq!(client.stats().unwrap().epoch, next);
        fleet.move_to(next + 1, "a");
        assert_eq!(client.stats().unwrap().nodes, 1);
        fleet.nodes[0].process.logged(&connected);
        assert_eq!(fleet.nodes[0].process.log().matches(&connected).count(), shards);
    }
}

#[test]
fn a_node_that_is_behind_is_waited_for_briefly_and_never_used() {
    let mut fleet = Fleet::start("ab");
    let late = fleet.file.with_file_name("late.toml");
    std::fs::copy(&fleet.file, &late).unwrap();
    fleet.nodes[1].stop();
    fleet.nodes[1].restart(&format!("--routes {} --name b", late.display()));
    fleet.write(2, "ab");
    wait_until("a has the table", || epoch(&fleet.nodes[0]) == 2);
    let (early, patient) = (fleet.nodes[0].cache(), fleet.nodes[0].cache());
    let ids = ids(&scattered(&early, 0, 20));
    let report = early.invalidate(&ids);
    assert!(
        matches!(report.error(), Some(Error::Unacknowledged { cause, .. }) if **cause == Error::Behind),
        "{report:?}"
    );
    std::fs::copy(&fleet.file, &late).unwrap();
    assert_eq!(patient.invalidate(&ids).error(), None);
}

#[test]
fn a_bad_file_leaves_the_table_as_it_is() {
    let mut fleet = Fleet::start("ab");
    fleet.write(1, "abc");
    fleet.nodes[0].process.logged("raise its epoch above 1");
    fleet.write(2, "aa");
    fleet.nodes[0].process.logged("two nodes have one name");
    assert_eq!((epoch(&fleet.nodes[0]), &*states(&fleet.nodes[0])), (1, "a:serving b:serving"));
    fleet.nodes[0].kvdock("cluster drain b").assert_fails_with("edit that file");
    fleet.nodes[0].stop();
    fleet.nodes[0].assert_refuses(&fleet.flags("a"), "two nodes have one name");
}

#[test]
fn a_dead_node_is_passed_over_and_named() {
    let mut fleet = Fleet::start("abc");
    let cache = fleet.nodes[0].cache();
    let blocks = scattered(&cache, 0, 100);
    assert_stores(&cache, &blocks);
    fleet.nodes[1].process.kill();
    assert!(hits(&cache, &blocks) < 100);
    wait_until("others take its share", || cache.store(&blocks).error().is_none());
    assert_eq!(hits(&cache, &blocks), 100);
    let report = cache.invalidate(&ids(&blocks));
    assert!(
        matches!(report.error(), Some(Error::Unacknowledged { nodes, .. }) if nodes == &["b"]),
        "{report:?}"
    );
    assert_eq!(hits(&cache, &blocks), 0);
    assert_eq!(states(&fleet.nodes[0]), "a:serving b:unreachable c:serving");
    assert_eq!(fleet.nodes[0].ask("stats")["unreachable"], serde_json::json!(["b"]));
}

#[test]
fn a_change_of_tenants_that_a_node_missed_is_resumed() {
    let mut fleet = Fleet::start("abc");
    fleet.nodes[1].stop();
    let failed = fleet.nodes[0].kvdock("tenant add search -o search");
    failed.assert_fails_with("not made on b,");
    let flags = fleet.flags("b");
    fleet.nodes[1].restart(&flags);
    let (_, resume) = failed.stderr.split_once("again with ").unwrap();
    fleet.nodes[0].ask(&format!("tenant add search -o search {resume}"));
    assert_contains(
        &fleet.nodes[0].kvdock("--token-file search --json stats").stdout,
        r#""unreachable":[]"#,
    );
    assert_eq!(fleet.nodes[2].ask("tenant list")["credentials"].as_array().unwrap().len(), 2);
}

#[test]
fn a_node_that_is_newly_listed_takes_no_retired_credential() {
    let mut fleet = Fleet::start("ab");
    let id = fleet.nodes[0].ask("tenant add search -o search")["credential"].clone();
    fleet.nodes[2].stop();
    std::fs::copy(fleet.nodes[0].path("fleet"), fleet.nodes[2].path("fleet")).unwrap();
    fleet.nodes[0].ask(&format!("tenant retire search --credential {}", id.as_str().unwrap()));
    fleet.write(2, "abc");
    let flags = fleet.flags("c");
    fleet.nodes[2].restart(&flags);
    let retired = format!("--token-file {} stats", fleet.nodes[0].path("search").display());
    let cache = fleet.nodes[2].cache();
    wait_until("it serves", || {
        assert_eq!(fleet.nodes[2].kvdock(&retired).code, 2);
        cache.store(&scattered(&cache, 0, 30)).error().is_none()
    });
    fleet.nodes[2].kvdock(&retired).assert_fails_with("token");
}

#[test]
fn a_node_serves_nothing_old_after_a_stand_in_has_had_its_name() {
    let mut fleet = Fleet::start("ab");
    let own = fleet.flags("b") + " --flash=flash --flash-size 16MiB";
    fleet.nodes[1].restart(&own);
    fleet.wait_until_all_serve();
    let (cache, blocks) =
        (fleet.nodes[0].cache(), stored_in(&fleet.nodes[0].client(), "model", 40));
    fleet.nodes[1].stop();
    let dir = fleet.nodes[0].sibling_dir();
    let mut stand_in =
        Node::start_at(program(KVDOCKD), dir, &fleet.addresses[1], &fleet.flags("b"));
    wait_until("it takes b's part", || cache.invalidate(&ids(&blocks)).error().is_none());
    stand_in.stop();
    // The only node that knows of it is away.
    fleet.nodes[0].stop();
    fleet.nodes[1].restart(&own);
    assert_eq!(hits(&fleet.nodes[1].cache(), &blocks), 0);
    let flags = fleet.flags("a");
    fleet.nodes[0].restart(&flags);
    fleet.wait_until_all_serve();
    let cache = fleet.nodes[1].cache();
    assert_eq!((cache.lookup(&ids(&blocks)).error(), hits(&cache, &blocks)), (None, 0));
}

#[test]
fn a_whole_fleet_restarts_with_its_blocks() {
    let mut fleet = Fleet::start("ab");
    let flags = ["a", "b"].map(|name| fleet.flags(name) + " --flash=flash --flash-size 16MiB");
    (0..2).for_each(|at| fleet.nodes[at].restart(&flags[at]));
    fleet.wait_until_all_serve();
    let blocks = stored_in(&fleet.nodes[0].client(), "model", 40);
    (0..2).for_each(|at| fleet.nodes[at].stop());
    (0..2).for_each(|at| fleet.nodes[at].restart(&flags[at]));
    fleet.wait_until_all_serve();
    assert_eq!(hits(&fleet.nodes[0].cache(), &blocks), 40);
}

#[test]
fn explain_finds_a_block_that_was_remapped_or_whose_node_is_down() {
    let mut fleet = Fleet::start_with("a", "--look-back 0s");
    let causes = |node: &Node| -> std::collections::BTreeSet<String> {
        let cause = |name| {
            serde_json::from_str::<serde_json::Value>(
                &node.kvdock(&format!("--json explain {name}")).stdout,
            )
            .unwrap()
        };
        (0..12)
            .map(cause)
            .map(|found| format!("{} {}", found["cause"], found["node"]).replace('"', ""))
            .collect()
    };
    (0..12).for_each(|name| drop(fleet.nodes[0].ask(&format!("put {name} state"))));
    fleet.move_to(2, "ab");
    assert_eq!(causes(&fleet.nodes[1]), ["none null".into(), "remapped a".into()].into());
    fleet.nodes[0].process.kill();
    assert!(causes(&fleet.nodes[1]).contains("node_down a"));
}

#[test]
fn a_host_whose_nodes_are_all_out_does_not_go_back_to_an_older_table() {
    let mut fleet = Fleet::start("c");
    let cut_off = fleet.file.with_file_name("cut-off.toml");
    std::fs::copy(&fleet.file, &cut_off).unwrap();
    fleet.nodes[2].stop();
    fleet.write(2, "a");
    wait_until("a has the table", || epoch(&fleet.nodes[0]) == 2);
    let mut options = fleet.nodes[0].options();
    options.server = format!("{},{}", fleet.addresses[0], fleet.addresses[2]);
    options.lanes = std::num::NonZeroUsize::MIN;
    let client = kvdock::Client::new(options).unwrap();
    let cache = cache_of(&client);
    let blocks = scattered(&cache, 0, 20);
    assert_stores(&cache, &blocks);
    assert_eq!(client.stats().unwrap().epoch, 2);

    fleet.nodes[2].restart(&format!("--routes {} --name c", cut_off.display()));
    assert_stores(&fleet.nodes[2].cache(), &blocks);
    fleet.nodes[0].stop();
    wait_until("the host has met c", || {
        let report = cache.lookup(&ids(&blocks));
        assert!(!report.outcomes().contains(&kvdock::Outcome::Done));
        report.error() == Some(&Error::Behind)
    });
}

#[test]
fn a_node_with_no_name_finds_itself_when_it_is_listed_later() {
    let mut fleet = Fleet::start("a");
    fleet.nodes[1].stop();
    fleet.nodes[1].restart(&format!("--routes {}", fleet.file.display()));
    fleet.move_to(2, "ab");
    assert_eq!(states(&fleet.nodes[0]), "a:serving b:serving");
    let cache = fleet.nodes[0].cache();
    assert_stores(&cache, &scattered(&cache, 0, 50));
}
