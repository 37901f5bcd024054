//! TLS, with the certificates of `kvdock tls init`.

use std::path::Path;

use kvdock::{Client, Link, Tls};
use tempfile::TempDir;

use crate::support::node::{KVDOCKD, free_address, program};
use crate::support::node::{Node, Ran, kvdock};
use crate::support::{assert_contains, assert_loads, assert_stores, cache_of, chain, wait_until};

const OWN: &str = "--tls-cert certs/node.pem --tls-key certs/node.key";
const CLIENT: &str = "--tls-cert certs/client.pem --tls-key certs/client.key";

fn init(dir: &Path, arguments: &str) -> Ran {
    Ran::of(kvdock(&format!("--json tls init {arguments}")).current_dir(dir))
}

/// Its directory has its own certificates in `certs`, and another CA's in `other`.
fn start(flags: &str) -> Node {
    let (dir, address): (TempDir, _) = (tempfile::tempdir().unwrap(), free_address());
    for name in ["certs", "other --days 3"] {
        init(dir.path(), &format!("{name} --host {}", address.split(':').next().unwrap())).json(0);
    }
    let mut node = Node::start_at(program(KVDOCKD), dir, &address, &format!("{OWN} {flags}"));
    node.link = Some(Link::Tcp);
    node
}

fn client(node: &Node) -> Client {
    let mut options = node.options();
    options.tls = Some(Tls::new(node.path("certs/ca.pem"), None).unwrap());
    Client::new(options).unwrap()
}

#[test]
fn blocks_of_any_size_pass() {
    let node = start("");
    let cache = cache_of(&client(&node));
    for (seed, length) in [1, 16_383, 16_384, 100_000, 3 << 20].into_iter().enumerate() {
        let blocks = chain(&cache, 100 * u32::try_from(seed).unwrap(), 7, length);
        assert_stores(&cache, &blocks);
        assert_loads(&cache, &blocks);
    }
    node.ask("--tls-ca certs/ca.pem tenant list");
}

#[test]
fn each_side_refuses_the_wrong_peer_and_says_why() {
    let mut node = start("--tls-client-ca certs/ca.pem --admin 0");
    node.ask(&format!("--tls-ca certs/ca.pem {CLIENT} stats"));
    for (flags, cause) in [
        ("", "TLS"),
        ("--tls-ca certs/ca.pem", "CertificateRequired"),
        (
            "--tls-ca certs/ca.pem --tls-cert other/client.pem --tls-key other/client.key",
            "UnknownCA",
        ),
        (&format!("--tls-ca other/ca.pem {CLIENT}"), "UnknownIssuer"),
        ("--tls-ca token", "token"),
    ] {
        node.kvdock(&format!("{flags} stats")).assert_fails_with(cause);
    }
    for cause in ["required", "no_certificate", "bad_certificate", "rejected_by_host"] {
        let counted = format!("cause=\"tls_{cause}\"}}");
        wait_until(&counted, || node.page("/metrics").1.contains(&counted));
    }
    node.restart("");
    node.kvdock("--tls-ca certs/ca.pem stats").assert_fails_with("TLS");
    node.restart(&format!("{OWN} --trusted-fabric"));
    node.ask("stats");
    init(node.dir.path(), "elsewhere --host kv.example").json(0);
    node.restart("--tls-cert elsewhere/node.pem --tls-key elsewhere/node.key");
    node.kvdock("--tls-ca elsewhere/ca.pem stats").assert_fails_with("kv.example");
    node.stop();
    node.assert_refuses("--tls-cert certs/node.pem --tls-key other/node.key", "key");
}

#[test]
fn a_new_certificate_is_taken_without_a_restart() {
    let node = start("--admin 0");
    let days_left = || {
        let end = node.metric(r#"certificate_expiry_timestamp_seconds{file="tls_cert"}"#).unwrap();
        (end - std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()).div_ceil(24 * 60 * 60)
    };
    let cache = cache_of(&client(&node));
    let blocks = chain(&cache, 1, 8, 1000);
    assert_stores(&cache, &blocks);
    let replace = |name: &str| {
        std::fs::copy(node.path("other").join(name), node.path("certs").join(name)).unwrap()
    };
    replace("node.pem");
    node.process.logged("keeping the certificate that it has");
    node.ask("--tls-ca certs/ca.pem stats");
    assert_eq!(days_left(), 365);
    replace("node.key");
    node.process.logged("certificate reloaded");
    assert_eq!(days_left(), 3);
    node.ask("--tls-ca other/ca.pem stats");
    assert_loads(&cache, &blocks);
}

#[test]
fn a_ca_signs_again_and_no_key_is_replaced() {
    let mut node = start("");
    let (dir, host) =
        (node.dir.path().to_owned(), node.address.split(':').next().unwrap().to_owned());
    init(&dir, "certs --host a").assert_fails_with("to renew");
    init(&dir, "new --host a:7460").assert_fails_with("leave any port out");
    std::fs::create_dir(dir.join("new")).unwrap();
    std::fs::copy(dir.join("certs/ca.pem"), dir.join("new/ca.pem")).unwrap();
    std::fs::copy(dir.join("other/ca.key"), dir.join("new/ca.key")).unwrap();
    init(&dir, "new --host a").assert_fails_with("did not make");
    std::fs::copy(dir.join("certs/ca.key"), dir.join("new/ca.key")).unwrap();
    assert_contains(&init(&dir, &format!("new --host *.KV.example,{host}")).stdout, "*.kv.example");
    node.restart("--tls-cert new/node.pem --tls-key new/node.key");
    node.ask("--tls-ca certs/ca.pem stats");
}
