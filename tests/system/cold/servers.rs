//! Other ways to reach a bucket than MinIO's paths over HTTP.

use kvdock_cold::Bucket;
use kvdock_dpu::S3;
use kvdock_dpu::config::ColdSettings;

use super::conforms;
use crate::support::node::Node;
use crate::support::s3::{S3Server, block_on};
use crate::support::web::{Web, answer};
use crate::support::{assert_contains, assert_stores, chain, hits, ids, wait_until};

/// A node fills the bucket and invalidates some blocks, and a new node gets the rest.
fn carries_blocks_to_an_heir(server: &S3Server, more: &str) {
    let flag = server.flag(&format!("keep = 'all'\n{more}")) + " --drain-timeout 25s";
    let mut node = Node::start(&flag);
    let blocks = chain(&node.cache(), 1, 10, 1 << 20);
    assert_stores(&node.cache(), &blocks);
    node.stop();
    assert!(!node.process.log().contains("cold tier: "), "{}", node.process.log());
    node.restart(&flag);
    assert_contains(&node.process.logged("cold tier ready"), "blocks=10");
    assert_eq!(node.cache().invalidate(&ids(&blocks)[6..]).error(), None);
    node.stop();
    let heir = Node::start(&flag);
    assert_contains(&heir.process.logged("cold tier ready"), "blocks=6");
    wait_until("the rest are back", || hits(&heir.cache(), &blocks) == 6);
    let packed = || {
        let objects = block_on(server.bucket().list()).unwrap().into_iter();
        objects.filter(|(name, _)| name.ends_with(".pack")).map(|(_, size)| size).sum::<u64>()
    };
    wait_until("the invalidated bytes are deleted", || packed() == 6 << 20);
}

#[test]
fn the_bucket_is_named_in_the_path_or_in_the_host() {
    let (store, dir) = (Web::start(|_| answer("404 No", "")), tempfile::tempdir().unwrap());
    let (keys, port) = (dir.path().join("keys"), store.url.rsplit(':').next().unwrap());
    std::fs::write(&keys, "aws_access_key_id=a\naws_secret_access_key=b").unwrap();
    for (style, host, line) in [
        (None, "s3.localhost", "GET /bucket/prefix/head"),
        (Some("Virtual"), "bucket.s3.localhost", "GET /prefix/head"),
    ] {
        let settings = ColdSettings {
            url: "s3://bucket/prefix".into(),
            endpoint: Some(format!("http://s3.localhost:{port}/")),
            addressing: style.map(Into::into),
            credentials_file: Some(keys.clone()),
            ..ColdSettings::default()
        };
        assert_eq!(block_on(S3::new(&settings).unwrap().read("head")), Ok(None));
        let request = store.requests().pop().unwrap();
        assert_eq!((request.header("host"), &*request.line), (&*format!("{host}:{port}"), line));
    }
}

mod s3 {
    use super::*;

    #[test]
    #[ignore = "needs minio"]
    fn https_works_in_both_styles_and_only_with_the_servers_ca() {
        for style in ["path", "virtual"] {
            carries_blocks_to_an_heir(
                &S3Server::start_with_tls(),
                &format!("addressing = '{style}'"),
            );
        }
        let (server, other) = (S3Server::start_with_tls(), tempfile::tempdir().unwrap());
        let mut settings = server.settings();
        settings.ca_file = Some(crate::support::s3::make_certificates(other.path()));
        let refusal = block_on(S3::new(&settings).unwrap().list()).unwrap_err();
        assert_contains(&refusal.to_string(), "UnknownIssuer; set cold.ca_file");
    }
}

mod seaweedfs {
    use super::*;

    #[test]
    #[ignore = "needs weed"]
    fn conforms_and_carries_blocks() {
        let server = S3Server::start_seaweedfs();
        carries_blocks_to_an_heir(&server, "");
        let settings = ColdSettings { url: "s3://bucket/other".into(), ..server.settings() };
        block_on(conforms(S3::new(&settings).unwrap()));
    }
}
