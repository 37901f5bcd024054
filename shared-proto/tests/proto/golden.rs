//! Version 1 as published. A failure here is a break for users, not a reason to edit the vectors.

use kvdock_proto::handshake::{HostHandshake, NodeHandshake};
use kvdock_proto::*;
use kvdock_proto::{SaltTag, retention_name};

use crate::{golden_frame, identity, token, vectors};

fn greeting() -> (BlockKey, Checksum) {
    let key = KeySpace::new(identity()).unwrap().named(None, b"greeting").key();
    let mut checksum = Checksummer::new(&key, 5);
    checksum.update(b"he");
    checksum.update(b"llo");
    (key, checksum.finish())
}

fn routes() -> Routes {
    let route = |(name, weight): (&str, u32)| Route {
        name: name.into(),
        address: format!("{name}:7"),
        weight,
        is_down: weight == 0,
    };
    let nodes = [("a", 1), ("b", 1), ("c", 3), ("d", 0)].map(route).into();
    Routes { epoch: 2, nodes, ..Routes::default() }
}

#[test]
fn keys_match_the_published_vectors() {
    let vectors = vectors();
    assert_eq!(hex::encode(identity().digest()), vectors["identity_digest"]);
    let keys = KeySpace::new(identity()).unwrap();
    for case in vectors["chains"].as_array().unwrap() {
        let tokens: Vec<u32> = serde_json::from_value(case["tokens"].clone()).unwrap();
        let extras: Vec<String> = serde_json::from_value(case["extras"].clone()).unwrap();
        let extras: Vec<&[u8]> = extras.iter().map(String::as_bytes).collect();
        let chain = keys.chain(&tokens, &extras);
        let found: Vec<String> = chain.iter().map(|id| id.key().to_string()).collect();
        assert_eq!(serde_json::json!(found), case["keys"]);
        assert_eq!(chain.iter().map(BlockId::depth).collect::<Vec<_>>(), [0, 1]);
    }
    let salted = keys.with_cache_salt(b"ann").chain(&[1, 2, 3, 4, 5, 6, 7, 8], &[]);
    let found: Vec<String> = salted.iter().map(|id| id.key().to_string()).collect();
    assert_eq!(serde_json::json!(found), vectors["with_cache_salt"]["keys"]);
    assert_eq!(SaltTag::of_salt(b"ann").key().to_string(), vectors["with_cache_salt"]["erase_key"]);
    assert_eq!(retention_name(b"chat-1"), vectors["retention"]["name"]);
    let (key, checksum) = greeting();
    assert_eq!(key.to_string(), vectors["named"]["key"]);
    assert_eq!(key.shard(16), vectors["named"]["shard_of_16"]);
    assert_eq!(checksum.value, vectors["named"]["checksum"]);
}

#[test]
fn the_token_file_matches_the_published_vector() {
    assert_eq!(token().to_file_contents().as_str(), vectors()["token"]);
    let derived = token().derive("other", &[0xcc; 32]).unwrap();
    assert_eq!(derived.to_file_contents().as_str(), vectors()["derived_token"]);
}

#[test]
fn spans_match_the_published_vectors() {
    for (spans, tokens, name) in
        [(Spans::Long, 8400, "spans"), (Spans::Short, 41_200, "short_spans")]
    {
        let chain = KeySpace::new(identity()).unwrap().chain(&Vec::from_iter(0..tokens), &[]);
        let key = |block: &BlockId| block.placement_keys().under(spans);
        let start = |span: &[BlockId]| serde_json::json!({"depth": span[0].depth(), "anchor": key(&span[0])});
        let found = chain.chunk_by(|block, next| key(block) == key(next)).map(start);
        assert_eq!(serde_json::Value::from_iter(found), vectors()[name]);
    }
}

#[test]
fn placement_matches_the_published_vector() {
    let (routes, placement) = (routes(), Placement::new(&routes()));
    let owner =
        |placement_key| &*routes.nodes[placement.owner(placement_key, |_| true).unwrap()].name;
    assert_eq!((0..200).map(owner).collect::<String>(), vectors()["owners"]);
}

#[test]
fn the_handshake_matches_the_published_bytes() {
    let limits = Limits { window: 8, max_items: 128, max_block: 1 << 20, max_payload: 2 << 20 };
    let resume = Some(Resume { incarnation: 7, session: 9 });
    let terms = Welcome { incarnation: 7, epoch: 2, session: 9, shards: 4, limits, resumed: true };
    let [mut hello, mut challenge, mut proof, mut welcome] = [const { Vec::new() }; 4];

    let mut host = HostHandshake::start(token(), 3, limits, resume, [0xaa; 32], &mut hello);
    let node = NodeHandshake::start(&hello, [0xbb; 32], &mut challenge).unwrap();
    assert_eq!(host.handle_frame(&challenge, &mut proof), Ok(None));
    node.finish(&proof, |_| Some(token())).unwrap().welcome(terms, &mut welcome);
    assert_eq!(host.handle_frame(&welcome, &mut Vec::new()), Ok(Some(terms)));

    assert_eq!(
        [hello, challenge, proof, welcome],
        ["hello", "challenge", "proof", "welcome"].map(golden_frame)
    );
}

#[test]
fn messages_match_the_published_bytes() {
    let (key, checksum) = greeting();
    let item =
        Item { generation: 11, length: 5, depth: 6, sg_entry: 13, checksum, ..Item::new(key) };
    let items = [item, Item { status: Status::Absent, ..item }];
    let request = RequestHead {
        id: 21,
        ack_watermark: 20,
        epoch: 2,
        budget_ms: 1000,
        reserve_ms: 500,
        namespace: 5,
        op: Op::Put,
        flag: true,
    };
    let reply = ReplyHead { incarnation: 7, epoch: 2, session: 9, id: 22, op: Op::Get };
    let refusal = Refusal { code: RefusalCode::Stalled, detail: "slow".into() };
    let deferral = Deferral { identity: identity(), node: "b".into(), epoch: 2, keys: vec![key] };
    let past = vec![Layout { spans: Spans::Long, lasts_s: 600, weights: vec![1, 1, 0, 2] }];
    let table = Routes { spans: Spans::Short, past, ..routes() };
    let CacheIdentity { tenant, weights, .. } = identity();
    let head = Move {
        epoch: 2,
        tenant,
        weights,
        identity: identity().digest(),
        key,
        placement_key: 77,
        length: 5,
        checksum,
        stored: 1_800_000_000,
        purge_salt: 9,
        retentions: vec![Retained { name: 8, depth: 6, lasts_ms: 500 }],
    };
    for (name, message) in [
        ("refusal", Message::Refusal(refusal)),
        ("goodbye", Message::Goodbye),
        ("receipt", Message::Receipt { ack_watermark: 24 }),
        ("register", Message::Register(5, Box::new(identity()))),
        ("request", Message::Request(request, &items[..1])),
        ("reply", Message::Reply(reply, &items)),
        ("stats_query", Message::StatsQuery { id: 23 }),
        ("stats", Message::Stats { session: 9, id: 23, counters: vec![("blocks".into(), 42)] }),
        ("routes_query", Message::RoutesQuery { id: 24 }),
        ("routes", Message::Routes { session: 9, id: 24, routes: routes() }),
        ("text", Message::Text(b"{}")),
        ("model_name", Message::ModelName(5, "org/model".into())),
        ("defer", Message::Defer(Box::new(deferral))),
        ("deferred", Message::Deferred { is_kept: true, has_stopped: false }),
        ("table_query", Message::TableQuery { id: 24 }),
        ("table", Message::Table { session: 9, id: 24, routes: table }),
        ("move", Message::Move(Box::new(head))),
        ("moved", Message::Moved(Status::Exists)),
    ] {
        let mut encoded = Vec::new();
        message.encode(&mut encoded);
        assert_eq!(encoded, golden_frame(name), "{name}");
        assert_eq!(Message::decode(&encoded, &mut Vec::new()), Ok(message));
    }
}

#[test]
fn a_move_is_refused_unless_its_weights_are_a_content_id() {
    let (frame, mut items) = (golden_frame("move"), Vec::new());
    let Ok(Message::Move(mut head)) = Message::decode(&frame, &mut items) else { panic!() };
    head.weights = format!("sha256:{}", "0".repeat(5000));
    let mut encoded = Vec::new();
    Message::Move(head).encode(&mut encoded);
    let error = Message::decode(&encoded, &mut Vec::new()).unwrap_err();
    assert!(error.to_string().contains("weights"), "{error}");
}

#[test]
fn codes_keep_their_numbers_and_names() {
    fn listed(codes: impl Iterator<Item = (u8, &'static str)>) -> String {
        codes.map(|(code, name)| format!("{code}={name}")).collect::<Vec<_>>().join(" ")
    }
    assert_eq!(
        listed(Op::ALL.iter().map(|&op| (op.code(), op.name()))),
        "0=lookup 1=reserve 2=put 4=get 7=invalidate 8=recheck 9=retain 10=release 11=prefetch 12=erase"
    );
    assert_eq!(
        listed(Status::ALL.iter().map(|&status| (status.code(), status.name()))),
        "0=ok 1=absent 2=exists 3=busy 4=wrong_length 5=too_large 6=full 7=over_quota \
         8=over_budget 11=cancelled 12=aborted 13=corrupt 14=conflict \
         15=in_progress 16=outside_window 17=wrong_epoch 18=wrong_shard 19=unknown_namespace \
         20=wrong_tenant 21=table_full 22=exhausted 23=unknown_checksum 24=not_durable \
         25=denied"
    );
    assert_eq!(
        listed(RefusalCode::ALL.iter().map(|&code| (code.code(), code.name()))),
        "0=bad_frame 1=unsupported_version 2=bad_token 3=no_such_shard 4=overloaded 5=stalled \
         6=timed_out 7=superseded 8=credential_retired 9=epoch_ended 10=shutting_down 11=exhausted \
         12=link_failed 13=purged 14=over_limit 15=tls_required"
    );
}
