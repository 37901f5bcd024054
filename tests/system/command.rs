//! The `kvdock` command, as people and scripts run it.

use std::fs;

use kvdock_proto::{Checksummer, Item, Op};
use serde_json::json;

use crate::support::node::{Node, Process};
use crate::support::proxy::Proxy;
use crate::support::{assert_contains, wait_until};

/// Ten blocks, of which 2 + 3 repeat an earlier prefix. The last `2` follows another parent.
const TRACE: &str = r#"{"timestamp": 0, "hash_ids": [1, 2]}
{"hash_ids": [1, 2, 3]}
{"hash_ids": []}
{"hash_ids": [1, 2, 3]}
{"hash_ids": [18446744073709551615, 2]}
"#;

#[test]
fn a_named_block_is_put_replaced_read_and_removed() {
    let node = Node::start("");
    assert_eq!(node.kvdock("get a --output out --json").json(1)["hit"], false);
    assert!(!node.path("out").exists());
    for contents in ["first", "the second", ""] {
        fs::write(node.path("in"), contents).unwrap();
        assert_eq!(node.kvdock("--json put a in").json(0)["bytes"], contents.len());
        assert_eq!(node.kvdock("lookup a --json").json(0)["bytes"], contents.len());
        assert_eq!(node.kvdock("get a --output out").code, 0);
        assert_eq!(fs::read_to_string(node.path("out")).unwrap(), contents);
        assert_eq!(node.kvdock("get a -o /dev/stdout").stdout, contents);
    }
    assert_eq!(node.kvdock("lookup a --namespace other").code, 1);
    assert_eq!(node.kvdock("stats --json").json(0)["blocks"], 1);
    assert_contains(&node.kvdock("stats").stdout, "4 KiB");
    assert_eq!(node.kvdock("invalidate a --json").json(0)["removed"], true);
    assert_eq!(node.kvdock("invalidate a --json").json(0)["removed"], false);
    assert_eq!(node.kvdock("lookup a").stdout, "\"a\" is not cached\n");
    assert_eq!(node.kvdock("lookup \u{1b}[2J").stdout, "\"\\u{1b}[2J\" is not cached\n");
}

#[test]
fn errors_name_their_cause_and_lose_no_block() {
    let mut node = Node::start("--memory 8MiB");
    fs::write(node.path("in"), "kept").unwrap();
    fs::write(node.path("big"), vec![0; 3 << 20]).unwrap();
    fs::write(node.path("wrong"), format!("kvdock1:default:{}", "00".repeat(32))).unwrap();
    node.kvdock("put a in --json").json(0);
    for (arguments, cause) in [
        ("put a big", "the node's largest block is 1.89 MiB"),
        ("put a /dev/zero", "too large"),
        ("put a missing", "cannot read \"missing\""),
        ("get a --output nowhere/out", "cannot write"),
        ("--token-file wrong stats", "does not accept this token"),
        ("--token-file in stats", "does not have the form"),
        ("--token-file missing stats", "cannot read token file"),
        ("replay in --block-size 1x", "is not a size"),
        ("replay in --block-size 1.5", "is not a size"),
        ("get a --output /dev/stdout --json", "cannot both go to stdout"),
        ("replay in --block-size 0", "at least 1 byte"),
        ("bench --block-size 1MiB --batch 8 --working-set 4MiB", "must hold one batch"),
        ("bench --seconds 0", "above zero"),
    ] {
        node.kvdock(arguments).assert_fails_with(cause);
    }
    assert_eq!(node.kvdock("get a -o /dev/stdout").stdout, "kept");
    node.process.kill();
    let error = node.kvdock("get a --output out --json").json(2)["error"].to_string();
    assert_contains(&error, "that kvdockd is running");
}

#[test]
fn replay_counts_prefix_hits_however_the_trace_was_saved() {
    let node = Node::start("");
    let windows = format!("\u{feff}{}", TRACE.replace('\n', "\r\n\r\n"));
    for (size, trace) in [("1001", TRACE), ("5MiB", &windows), ("7", TRACE.trim_end())] {
        fs::write(node.path("trace"), trace).unwrap();
        let report = node.kvdock(&format!("replay trace --block-size {size} --json")).json(0);
        let figures = ["requests", "blocks", "hit_blocks", "hit_ratio", "wrong_blocks"];
        assert_eq!(json!(figures.map(|name| &report[name])), json!([5, 10, 5, 0.5, 0]));
        assert!(report["bytes_per_s"].as_f64().unwrap() > 0.0);
    }
    let warm = node.kvdock("replay trace --block-size 7 --concurrency 3 --json").json(0);
    assert_eq!(warm["hit_blocks"], 10);
}

#[test]
fn replay_names_the_line_that_it_cannot_read() {
    let node = Node::start("");
    let too_long = format!("{{\"hash_ids\": [{}1]}}", "1,".repeat(65_536));
    for (line, cause) in [
        ("{\"hash_ids\": [1, 2", "line 7: EOF while parsing"),
        ("{\"hash_ids\": [1, \"x\"]}", "line 7: invalid type: string"),
        ("{\"hash_ids\": [1.0]}", "line 7: hash id 1.0 is not a whole number"),
        ("{\"ids\": [1]}", "line 7: missing field `hash_ids`"),
        ("1,2,3", "line 7: it is not a JSON object"),
        (&too_long, "at most 65,536 blocks"),
    ] {
        fs::write(node.path("trace"), format!("{TRACE}\n{line}\n{TRACE}")).unwrap();
        node.kvdock("replay trace --block-size 1k --concurrency 2").assert_fails_with(cause);
    }
    node.kvdock("replay /dev/zero --block-size 1k").assert_fails_with("longer than 4 MiB");
    node.kvdock("replay /dev/null --block-size 1k").assert_fails_with("has no requests");
}

#[test]
fn replay_catches_wrong_bytes_behind_a_valid_checksum() {
    let node = Node::start("--shards 1");
    fs::write(node.path("trace"), TRACE).unwrap();
    let proxy = Proxy::before(&node);
    proxy.meddle(|passing| {
        let mut payload = std::mem::take(&mut passing.payload);
        passing.edit_reply(|head, items| {
            if head.op == Op::Get {
                let Item { key, length, checksum, .. } = &mut items[0];
                payload[500] ^= 1;
                let mut forged = Checksummer::new(key, *length);
                forged.update(&payload[..*length as usize]);
                *checksum = forged.finish();
            }
        });
        passing.payload = payload;
    });
    let arguments =
        format!("replay trace --block-size 1k --json --link tcp --server {}", proxy.options.server);
    let report = node.kvdock(&arguments).json(2);
    assert_eq!((&report["wrong_blocks"], &report["hit_blocks"]), (&json!(2), &json!(3)));
}

#[test]
fn bench_reports_what_the_node_counted_and_leaves_nothing() {
    for op in ["get", "put", "lookup"] {
        let node = Node::start("");
        let arguments = "--block-size 16k --batch 5 --working-set 1m --seconds 0.2 --link tcp";
        let report = node.kvdock(&format!("bench --op {op} {arguments} --json")).json(0);
        let figure = |name: &str| report[name].as_f64().unwrap();
        assert!(figure("p50_us") > 0.0 && figure("p99_us") >= figure("p50_us"));
        assert_eq!((figure("misses"), node.stat("blocks")), (0.0, 0));
        let bytes_per_item = if op == "lookup" { 0.0 } else { 16_384.0 };
        assert_eq!((figure("bytes_per_s") / figure("items_per_s")).round(), bytes_per_item);
        let items = figure("calls") * 5.0;
        assert!(items >= figure("items_per_s") * 0.199, "{report}");
        assert!(node.stat(&format!("{op}.ok")) as f64 >= items, "{report}");
    }
    let small = Node::start("--memory 4MiB");
    let overfull = small.kvdock("bench --block-size 64k --working-set 16m --seconds 0.2 --json");
    assert!(overfull.json(0)["misses"].as_u64().unwrap() > 0);
}

#[test]
fn an_interrupted_bench_leaves_nothing() {
    let node = Node::start("");
    let mut bench = Process::spawn(&mut node.command("bench --working-set 16m --seconds 1000"));
    wait_until("it measures", || node.stat("get.ok") > 0);
    bench.signal(rustix::process::Signal::INT);
    assert_eq!((bench.exit_status().code(), node.stat("blocks")), (Some(2), 0));
}

#[test]
fn a_block_sent_to_a_redirected_stdout_is_added_to_it() {
    let node = Node::start("");
    fs::write(node.path("file"), "first ").unwrap();
    node.kvdock("put a file --json").json(0);
    let stdout = fs::File::options().append(true).open(node.path("file")).unwrap();
    assert!(node.command("get a -o /dev/stdout").stdout(stdout).output().unwrap().status.success());
    assert_eq!(fs::read_to_string(node.path("file")).unwrap(), "first first ");
}
