//! The `kvdock-sim` command. The long runs are gates of `scripts/regress`.

use std::fmt::Write;

use kvdock_proto::{Op, Status};

use crate::support::node::{KVDOCKD, Node, Ran, sim};
use crate::support::proxy::Proxy;
use crate::support::{assert_contains, assert_loads, assert_stores, chain};

fn pair_with(server: &str, node: &Node) -> Ran {
    let token = node.path("token");
    sim(&format!(
        "pair --json --seeds 3 --link tcp --server {server} --token-file {}",
        token.display()
    ))
}

#[test]
fn the_same_seeds_give_the_same_digest() {
    let [first, again, other] =
        [0, 0, 1].map(|seed| sim(&format!("run --json --seeds 20 --first-seed {seed}")).json(0));
    assert_eq!((&first["digest"], &first["reached"]), (&again["digest"], &again["reached"]));
    assert_ne!(first["digest"], other["digest"]);
    assert_eq!((&first["seeds"], &first["violations"]), (&20.into(), &0.into()));
    assert!(first["operations"].as_u64() > Some(10_000) && first["faults"].as_u64() > Some(100));
}

#[test]
fn a_run_that_misses_rare_states_can_be_made_to_fail() {
    let ran = sim("run --seeds 1 --require-coverage");
    assert_eq!(ran.code, 1);
    assert_contains(&ran.stderr, "were never reached: ");
}

#[test]
fn a_node_of_its_own_matches_the_simulator_as_it_evicts() {
    let report = sim(&format!("pair --json --seeds 8 --link tcp --kvdockd {KVDOCKD}")).json(0);
    assert!(report["mismatches"] == 0 && report["operations"].as_u64() > Some(3000), "{report}");
}

#[test]
fn pairing_with_a_node_in_use_leaves_it_as_it_was() {
    let node = Node::start("--shards 3");
    let blocks = chain(&node.cache(), 1, 5, 1000);
    assert_stores(&node.cache(), &blocks);
    assert_eq!(pair_with(&node.address, &node).json(0)["mismatches"], 0);
    assert_eq!((node.stat("blocks"), node.stat("holds")), (5, 0));
    assert_loads(&node.cache(), &blocks);
}

#[test]
fn pairing_notices_a_node_that_differs() {
    let node = Node::start("");
    let proxy = Proxy::before(&node);
    proxy.meddle(|passing| {
        passing.edit_reply(|head, items| {
            if head.op == Op::Put && items[0].status == Status::Exists {
                items[0].status = Status::Busy;
            }
        });
    });
    let ran = pair_with(&proxy.options.server, &node);
    assert!(ran.json(1)["mismatches"].as_u64() > Some(0));
    assert_contains(&ran.stderr, "Refused(Busy)");
}

#[test]
fn pairing_holds_through_flash() {
    let node = Node::start("--flash f --flash-size 256MiB");
    assert_eq!(pair_with(&node.address, &node).json(0)["mismatches"], 0);
}

#[test]
fn replay_gives_the_hit_ratio_at_each_capacity_and_draws_it() {
    let dir = tempfile::tempdir().unwrap();
    let (trace, svg) = (dir.path().join("a<b&c.jsonl"), dir.path().join("curve.svg"));
    let line = |n: u32| format!("{{\"hash_ids\": [{0}, {0}]}}\r\n", n % 100);
    std::fs::write(&trace, (0..400).map(line).collect::<String>()).unwrap();
    let replay = |flags: &str| sim(&format!("replay {} --json {flags}", trace.display()));

    let report = replay(&format!("--capacity-blocks 200,20 --svg {}", svg.display())).json(0);
    assert_eq!((&report["hit_ratio"], &report["blocks"]), (&0.75.into(), &800.into()));
    assert!(
        report["curve"][0]["capacity_blocks"] == 20
            && report["curve"][0]["hit_ratio"].as_f64() < Some(0.1)
    );
    let drawn = std::fs::read_to_string(svg).unwrap();
    assert!(drawn.contains("a&lt;b&amp;c.jsonl") && drawn.matches("<circle").count() == 2);

    let report = replay("--capacity-blocks 600 --shards 2 --flash").json(0);
    assert!(
        report["hit_ratio"] == 0.75 && report["write_amplification"].as_f64() < Some(1.05),
        "{report}"
    );
    replay("--capacity-blocks 3 --shards 2").assert_fails_with("raise the capacity");
}

/// Coding agents: many long conversations, each of which grows by a little at each turn.
fn agents() -> Vec<Vec<u64>> {
    let (mut rng, mut next, mut prompts) = (fastrand::Rng::with_seed(1), 0, Vec::new());
    let mut conversations = vec![Vec::new(); 100];
    for _ in 0..1500 {
        let own = &mut conversations[rng.usize(..100).min(rng.usize(..100))];
        own.truncate(if own.len() > 200 || rng.u8(..40) == 0 { 0 } else { own.len() });
        let added = if own.is_empty() { rng.u64(20..80) } else { rng.u64(1..8) };
        own.extend(next..next + added);
        next += added;
        prompts.push(own.clone());
    }
    prompts
}

/// It evicts a chain's tail first.
fn lru_hit_ratio(prompts: &[Vec<u64>], capacity: usize) -> f64 {
    let (mut held, mut hits) = (Vec::<u64>::new(), 0);
    for prompt in prompts {
        let is_held: std::collections::HashSet<u64> = held.iter().copied().collect();
        hits += prompt.iter().take_while(|block| is_held.contains(block)).count();
        let older = held.iter().filter(|block| prompt.binary_search(block).is_err());
        held = prompt.iter().chain(older).take(capacity).copied().collect();
    }
    hits as f64 / prompts.concat().len() as f64
}

#[test]
fn flash_on_14_shards_hits_as_lru_does_with_most_of_its_room_and_so_does_a_real_node() {
    const BLOCKS: usize = 5000;
    let node = Node::start(&format!(
        "--memory 16MiB --shards 14 --flash f --flash-size {}KiB",
        BLOCKS * 16
    ));
    let (prompts, mut lines, trace) = (agents(), String::new(), node.path("agents.jsonl"));
    prompts.iter().for_each(|ids| writeln!(lines, "{{\"hash_ids\": {ids:?}}}").unwrap());
    std::fs::write(&trace, lines).unwrap();
    let replay = format!("replay {} --json --block-size 16KiB", trace.display());
    let simulated =
        sim(&format!("{replay} --flash --shards 14 --capacity-blocks {BLOCKS}")).json(0);
    let real = node.kvdock(&format!("{replay} --concurrency 1")).json(0);
    let [simulated, real] = [simulated, real].map(|report| report["hit_ratio"].as_f64().unwrap());
    let [least, unbounded] =
        [BLOCKS * 9 / 10, usize::MAX].map(|room| lru_hit_ratio(&prompts, room));
    assert!(least < unbounded - 0.05, "the workload does not fill the cache");
    assert!(simulated >= least - 0.005, "{simulated}, where LRU has {least}");
    assert!((real - simulated).abs() <= 0.02, "{real}, where the simulator has {simulated}");
}

#[test]
fn replay_takes_a_models_config_and_sizes_in_bytes() {
    let dir = tempfile::tempdir().unwrap();
    let [trace, config] = ["trace", "config.json"].map(|name| dir.path().join(name));
    std::fs::write(&trace, "{\"hash_ids\": [1, 2]}\n{\"hash_ids\": [1, 3]}\n").unwrap();
    let replay = |text: &str, flags: &str| {
        std::fs::write(&config, format!("\u{feff}{text}\r\n")).unwrap();
        sim(&format!("replay --json {} --model {} {flags}", trace.display(), dir.path().display()))
    };
    let llama_70b = r#"{"num_hidden_layers": 80, "num_attention_heads": 64, "hidden_size": 8192,
        "num_key_value_heads": 8, "head_dim": null, "torch_dtype": "bfloat16"}"#;
    let sized = replay(llama_70b, "--capacity 10TiB --flash").json(0);
    let fields =
        ["bytes_per_token", "capacity_blocks", "hit_blocks"].map(|name| sized[name].clone());
    assert_eq!(fields, [320 << 10, 65_536, 1]);
    let deepseek = r#"{"text_config": {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}}"#;
    assert_eq!(
        replay(deepseek, "--capacity 1TiB --kv-bytes 1").json(0)["bytes_per_token"],
        61 * 576
    );
    let hybrid = llama_70b.replace("null", r#"128, "layer_types": ["linear_attention"]"#);
    assert_contains(&replay(&hybrid, "--capacity 1TiB").stderr, "give --block-size");
    assert_contains(&replay(llama_70b, "--capacity 1MiB").stderr, "holds 0 ids of 160");
}
