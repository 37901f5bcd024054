//! Metrics, health, `kvdock top` and `kvdock explain`.

use std::collections::BTreeSet;
use std::path::Path;

use kvdock::{CacheIdentity, Namespace};
use serde_json::json;

use crate::support::fleet::under_load;
use crate::support::node::{Node, sim};
use crate::support::{
    Blocks, assert_contains, assert_loads, assert_stores, chain, hits, http, identity, wait_until,
};

fn metric_names(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("kvdock_")).map(Into::into).collect()
}

#[test]
fn metrics_count_by_tenant_tier_and_cause() {
    const FLAGS: &str = "--admin 0 --flash=flash --flash-size 64MiB";
    let mut node = Node::start(FLAGS);
    let blocks = chain(&node.cache(), 1, 5, 10_000);
    assert_stores(&node.cache(), &blocks[..3].to_vec());
    node.stop();
    node.restart(FLAGS);
    assert_stores(&node.cache(), &blocks[3..4].to_vec());
    assert_eq!(hits(&node.cache(), &blocks), 4);
    let (status, page) = node.page("/metrics");
    for line in [
        r#"hits_total{tenant="default",op="get",tier="flash"} 3"#,
        r#"hits_total{tenant="default",op="get",tier="dram"} 1"#,
        r#"misses_total{tenant="default",op="get",cause="absent"} 1"#,
        r#"served_bytes_total{tenant="default"} 40000"#,
        r#"request_duration_seconds_count{tenant="default",op="put"} 1"#,
    ] {
        assert_contains(&page, &format!("\nkvdock_{line}\n"));
    }
    let deploy = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy");
    let files =
        ["grafana", "prometheus"].into_iter().flat_map(|dir| deploy.join(dir).read_dir().unwrap());
    let used = metric_names(
        &files
            .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap())
            .collect::<String>(),
    );
    assert!(status == 200 && used.len() > 10);
    assert_eq!(&used - &metric_names(&page), BTreeSet::new());
}

#[test]
fn the_admin_listener_is_local_and_only_reads() {
    let mut node = Node::start("--admin 0");
    let address = node.process.logged("admin listener address=");
    assert!(address.starts_with("127.0.0.1:"));
    let _idlers: Vec<_> =
        (0..300).map(|_| std::net::TcpStream::connect(&address).unwrap()).collect();
    assert_eq!(["/healthz", "/readyz", "/other"].map(|path| node.page(path).0), [200, 200, 404]);
    assert_eq!(http(&address, "POST /metrics", "").unwrap().0, 405);
    node.stop();
    node.assert_refuses("--admin 0.0.0.0:0", "--trusted-fabric");
}

#[test]
fn top_shows_rates_by_node_and_tenant() {
    let node = Node::start("");
    node.ask("tenant add idle -o idle");
    let view = under_load(&node.cache(), || node.ask("top"));
    let rate = |rows: &str, at: usize| view[rows][at]["load_bytes_per_s"].as_f64().unwrap();
    assert!(
        rate("nodes", 0) > 0.0
            && rate("tenants", 0) == rate("nodes", 0)
            && rate("tenants", 1) == 0.0,
        "{view}"
    );
    assert_contains(&node.kvdock("top --interval 100ms").stdout, "HIT RATIO");
}

#[test]
fn explain_tells_a_block_that_was_evicted_from_one_never_stored() {
    let node = Node::start("--shards 1 --memory 16MiB");
    std::fs::write(node.path("block"), vec![7; 3 << 20]).unwrap();
    (0..7).for_each(|name| drop(node.ask(&format!("put {name} block"))));
    let cause = |name: &str, code| {
        node.kvdock(&format!("--json explain {name}")).json(code)["cause"].clone()
    };
    assert_eq!([cause("6", 0), cause("0", 1), cause("9", 1)], ["none", "evicted", "never_stored"]);
}

#[test]
fn explain_names_the_identity_field_that_differs() {
    let node = Node::start("");
    let with = |dtype: &str| -> Namespace {
        node.client()
            .namespace(CacheIdentity { dtype: dtype.into(), tokens_per_block: 2, ..identity() })
            .unwrap()
    };
    let store = |cache: Namespace, tokens: &[u32]| {
        let blocks: Blocks = cache
            .keys()
            .chain(tokens, &[b"pepper"])
            .into_iter()
            .map(|id| (id, vec![1; 100]))
            .collect();
        assert_stores(&cache, &blocks);
        assert_loads(&cache, &blocks);
    };
    store(with("float16"), &[1, 2, 3, 4]);
    std::fs::write(node.path("prompt"), "\u{feff}[1, 2,\r\n 3, 4, 5]\r\n").unwrap();
    const EXPLAIN: &str = "--json explain --tokens prompt --salt pepper";
    assert_eq!(node.kvdock(EXPLAIN).json(0)["hit_blocks"], 2);
    store(with("bfloat16"), &[1, 2]);
    node.kvdock(EXPLAIN).assert_fails_with("has 2 identities");
    let known = node.ask("explain --identities");
    let own = known["identities"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["dtype"] == "bfloat16")
        .unwrap();
    let found =
        node.kvdock(&format!("{EXPLAIN} --identity {}", own["id"].as_str().unwrap())).json(1);
    assert_eq!(
        found["differences"],
        json!([{"field": "dtype", "asked": "bfloat16", "stored": "float16"}])
    );
    assert_eq!((&found["hit_blocks"], &found["cause"]), (&json!(1), &json!("identity_differs")));
}

#[test]
fn an_operator_explains_another_tenants_prompt_and_no_tenant_can() {
    let node = Node::start("");
    node.ask("tenant add team -o team");
    let own = CacheIdentity { tenant: "team".into(), tokens_per_block: 1, ..identity() };
    let (cache, tokens) = (node.client_as("team").namespace(own).unwrap(), Vec::from_iter(0..900));
    let ids = cache.keys().chain(&tokens[..700], &[]);
    assert_stores(&cache, &ids.into_iter().map(|id| (id, vec![1])).collect());
    std::fs::write(node.path("prompt"), json!({"count": 900, "tokens": tokens}).to_string())
        .unwrap();
    let found = node.kvdock("--json explain --tenant Team --tokens prompt").json(1);
    assert_eq!((&found["hit_blocks"], &found["cause"]), (&json!(700), &json!("never_stored")));
    node.kvdock("--token-file team explain --tenant default --identities")
        .assert_fails_with("admin right");
}

#[test]
fn explain_names_blocks_as_the_vllm_connector_does() {
    let node = Node::start("");
    let cache = node
        .client()
        .namespace(CacheIdentity { layout: "vllm x".into(), tokens_per_block: 1, ..identity() })
        .unwrap();
    let keys = cache.keys().with_cache_salt("é".as_bytes());
    let first = keys.named(None, b"\x07\0\0\0");
    assert_stores(
        &cache,
        &vec![(first, vec![1]), (keys.named(Some(&first), b"\x08\0\0\0"), vec![2])],
    );
    std::fs::write(node.path("prompt"), "7 8").unwrap();
    assert_eq!(node.ask("explain --tokens prompt --salt é")["hit_blocks"], 2);
}

#[test]
fn explain_adds_the_next_token_to_a_name_under_a_draft() {
    let node = Node::start("");
    let drafted = CacheIdentity { layout: "vllm+1 x".into(), tokens_per_block: 1, ..identity() };
    let cache = node.client().namespace(drafted).unwrap();
    assert_stores(&cache, &vec![(cache.keys().named(None, b"\x07\0\0\0\x08\0\0\0"), vec![1])]);
    std::fs::write(node.path("prompt"), "7 8").unwrap();
    assert_eq!(node.ask("explain --tokens prompt")["hit_blocks"], 1);
}

#[test]
fn models_are_shown_by_name_and_an_operator_sees_any_tenant() {
    const FLAGS: &str = "--admin 0 --flash=flash --flash-size 64MiB";
    let mut node = Node::start(FLAGS);
    node.ask("tenant add team -o team");
    let client = node.client_as("team");
    let part = |weights: &str, first, name: &str| {
        let heads = kvdock::Share { first, count: 1, total: 2 };
        let identity =
            CacheIdentity { tokens_per_block: 16, heads, ..CacheIdentity::opaque("team", weights) };
        client.namespace(identity).unwrap().with_model_name(name).unwrap()
    };
    let name = "org/\"llama\"";
    for cache in [part("a", 0, name), part("a", 1, name), part("b", 0, name)] {
        let ids = cache.keys().chain(&[7; 64], &[]);
        let blocks: Blocks = ids[..3].iter().map(|&id| (id, vec![1; 8192])).collect();
        assert_stores(&cache, &blocks);
        assert_eq!(cache.lookup(&ids).prefix(), 3);
        assert_loads(&cache, &blocks);
        assert_loads(&cache.as_replica(), &blocks);
    }
    let own = |node: &Node| node.ask("stats --tenant Team")["models"][0].clone();
    let expected = json!({
        "model": name, "memory_bytes": 9 * 8192, "flash_bytes": 9 * 8192, "hit_ratio": 0.75,
        "lookups": 12, "hits": 9, "tokens_saved": 2 * 48,
    });
    wait_until("flash has them", || own(&node) == expected);
    assert_eq!(node.ask("stats --tenant team")["blocks"], 9);
    assert_eq!(node.ask("top --interval 100ms")["models"][0]["model"], name);
    node.kvdock("stats --tenant default --token-file team").assert_fails_with("operator's token");

    for number in 0..40 {
        let cache = part(&number.to_string(), 0, &format!("x{number}"));
        cache.lookup(&cache.keys().chain(&[7; 16], &[]));
    }
    wait_until("the names are bounded", || {
        let page = node.page("/metrics").1;
        assert_contains(
            &page,
            r#"model_tokens_saved_total{tenant="team",model="org/\"llama\""} 96"#,
        );
        page.matches("\nkvdock_model_hits_total{").count() == 33
            && page.contains("model_lookups_total{tenant=\"team\",model=\"other\"} 9\n")
    });
    node.stop();
    node.restart(FLAGS);
    assert_eq!([&own(&node)["memory_bytes"], &own(&node)["flash_bytes"]], [0, 9 * 8192]);
}

#[test]
fn the_live_curve_agrees_with_a_replay_at_each_capacity() {
    let node = Node::start("--memory 16MiB --shards 1 --admin 0");
    let (mut rng, mut chats) = (fastrand::Rng::with_seed(1), Vec::<Vec<u32>>::new());
    let line = |turn: u32| {
        // Chats begin all the time, and the younger ones are likelier to go on.
        if turn.is_multiple_of(4) {
            chats.push(vec![0]);
        }
        let newest = chats.len() - 1;
        let chat = &mut chats[newest.saturating_sub(rng.usize(..20) * rng.usize(..20))];
        chat.extend(turn * 5 + 1..turn * 5 + 6);
        format!("{}\n", json!({"hash_ids": chat}))
    };
    std::fs::write(node.path("trace"), (0..2000).map(line).collect::<String>()).unwrap();
    node.ask("replay trace --block-size 8KiB");
    let curve = node.ask("curve")["curve"].as_array().unwrap().clone();
    let sizes: Vec<_> = curve.iter().map(|point| point["capacity_bytes"].to_string()).collect();
    let trace = node.path("trace").display().to_string();
    let replay =
        sim(&format!("replay --json {trace} --block-size 8KiB --capacity {}", sizes.join(",")));
    let ratios = |points: &[serde_json::Value]| -> Vec<f64> {
        points.iter().map(|point| point["hit_ratio"].as_f64().unwrap()).collect()
    };
    let (live, replayed) = (ratios(&curve), ratios(replay.json(0)["curve"].as_array().unwrap()));
    let agrees = live.iter().zip(&replayed).all(|(live, replayed)| (live - replayed).abs() < 0.02);
    assert!(agrees && replayed[4] > replayed[0] + 0.3, "{live:?} and {replayed:?}");
    assert_contains(&node.page("/metrics").1, "kvdock_curve_misses_total{times=\"0.25\"}");
    node.ask("tenant add team -o team");
    node.kvdock("curve --token-file team").assert_fails_with("with the admin right");
}
