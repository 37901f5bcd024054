use std::collections::HashSet;

use kvdock_proto::*;

use crate::identity;

type Edit = fn(&mut CacheIdentity);

fn edited(edit: Edit) -> CacheIdentity {
    let mut identity = identity();
    edit(&mut identity);
    identity
}

#[test]
fn a_bad_field_is_refused_by_name() {
    let cases: [(Edit, &str); 13] = [
        (|i| i.tenant.clear(), "`tenant` is empty"),
        (|i| i.trust_domain = "  ".into(), "`trust_domain` is empty"),
        (|i| i.weights = "/models/llama".into(), "`weights` is not a content id"),
        (|i| i.weights = "git:main".into(), "`weights` is not a content id"),
        (|i| i.adapter = Some(String::new()), "`adapter` is empty"),
        (|i| i.model_config = format!("a:{}", "AB".repeat(16)), "`model_config` is not a content"),
        (|i| i.tokenizer.push('\n'), "`tokenizer` contains a control character"),
        (|i| i.dtype = "x".repeat(257), "`dtype` is longer than 256 bytes"),
        (|i| i.quantization = Some("a\u{85}b".into()), "`quantization` contains a control"),
        (|i| i.layout.push('\0'), "`layout` contains a control character"),
        (|i| i.tokens_per_block = 0, "`tokens_per_block` is zero"),
        (|i| i.layers.count = 0, "`layers` has a count of zero"),
        (|i| i.heads.first = u32::MAX, "`heads` reaches past its total"),
    ];
    for (edit, message) in cases {
        let error = KeySpace::new(edited(edit)).unwrap_err().to_string();
        assert!(error.contains(message), "{error:?} lacks {message:?}");
    }
    assert_eq!(edited(|i| i.dtype = "x".repeat(256)).validate(), Ok(()));
    assert_eq!(CacheIdentity::opaque("acme", "any\nname").validate(), Ok(()));
}

#[test]
fn every_field_changes_the_keys() {
    let edits: [Edit; 17] = [
        |_| {},
        |i| i.tenant.push('a'),
        |i| i.trust_domain.push('a'),
        |i| i.weights.push('a'),
        |i| i.adapter = Some(i.weights.clone()),
        |i| i.model_config.push('a'),
        |i| i.tokenizer.push('a'),
        |i| i.dtype.push('a'),
        |i| i.quantization = None,
        |i| i.layout.push('a'),
        |i| i.cache_group += 1,
        |i| i.tokens_per_block += 1,
        |i| i.layers.count -= 1,
        |i| i.layers.total += 1,
        |i| i.heads.first = 0,
        |i| i.heads.count = 1,
        |i| (i.tenant, i.trust_domain) = ("acm".into(), "eprod".into()),
    ];
    let key = |edit| KeySpace::new(edited(edit)).unwrap().named(None, b"x").key();
    assert_eq!(edits.into_iter().map(key).collect::<HashSet<_>>().len(), edits.len());
}

#[test]
fn prompts_share_keys_exactly_as_far_as_they_share_full_blocks() {
    let (keys, mut rng) = (KeySpace::new(identity()).unwrap(), fastrand::Rng::with_seed(2));
    for _ in 0..500 {
        let first: Vec<u32> = (0..rng.usize(1..40)).map(|_| rng.u32(..)).collect();
        let (mut second, changed) = (first.clone(), rng.usize(..first.len()));
        second[changed] ^= 1;
        let (a, b) = (keys.chain(&first, &[]), keys.chain(&second, &[]));
        assert_eq!(a.len(), first.len() / 4);
        assert!(a.iter().zip(&b).enumerate().all(|(i, (a, b))| (a == b) == (i < changed / 4)));
    }
}

#[test]
fn only_a_full_block_has_a_key() {
    let keys = KeySpace::new(identity()).unwrap();
    assert_eq!(keys.block(None, &[1, 2, 3], &[]), None);
    assert_eq!(keys.block(None, &[1, 2, 3, 4], &[]), keys.chain(&[1, 2, 3, 4, 5], &[]).pop());
}
