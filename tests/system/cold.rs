//! The cold tier. The tests in `s3` need `minio` on the path.

mod credentials;
mod listing;
mod servers;

use std::future::poll_fn;
use std::pin::pin;

use futures_util::StreamExt;
use kvdock_cold::{Bucket, BucketError, Bytes};
use kvdock_sim::bucket::SimulatedBucket;

use crate::support::node::Node;
use crate::support::s3::block_on;

/// The conformance suite of the cold seam.
async fn conforms(bucket: impl Bucket) {
    assert_eq!(bucket.get("a/x", 0..1).await, Err(BucketError::NotFound));
    bucket.delete("a/x").await.unwrap();
    bucket.put("a/x", "0123456789".into()).await.unwrap();
    bucket.put("a/empty", Bytes::new()).await.unwrap();
    assert_eq!(bucket.get("a/x", 2..5).await.unwrap(), "234");
    assert!(bucket.get("a/x", 8..20).await.ok().is_none_or(|bytes| bytes == "89"));
    assert_eq!(bucket.list().await.unwrap(), [("a/empty".into(), 0), ("a/x".into(), 10)]);
    bucket.delete("a/x").await.unwrap();
    assert_eq!(bucket.read("head").await, Ok(None));
    let first = bucket.swap("head", "1".into(), None).await.unwrap();
    assert!(bucket.swap("head", "2".into(), None).await.is_err());
    // A server may close the connection of a put that it refuses, and only a read is tried again.
    assert_eq!(bucket.read("head").await, Ok(Some(("1".into(), first.clone()))));
    let second = bucket.swap("head", "3".into(), Some(first.clone())).await.unwrap();
    assert!(bucket.swap("head", "4".into(), Some(first)).await.is_err());
    assert_eq!(bucket.read("head").await, Ok(Some(("3".into(), second))));
    bucket.delete("head").await.unwrap();
    // S3 lists a thousand at a time.
    let put = async |n| bucket.put(&format!("b/{n}"), "x".into()).await.unwrap();
    futures_util::stream::iter(0..1100).for_each_concurrent(16, put).await;
    assert_eq!(bucket.list().await.unwrap().len(), 1101);
}

#[test]
fn the_simulated_bucket_conforms() {
    let bucket = SimulatedBucket::default();
    let mut suite = pin!(conforms(bucket.clone()));
    block_on(poll_fn(|context| {
        bucket.serve();
        suite.as_mut().poll(context)
    }));
}

#[test]
fn a_cold_tier_that_cannot_work_is_refused_by_cause() {
    let mut node = Node::start("");
    node.stop();
    let refuses = |url: &str, endpoint: &str, credentials: &str, cause: &str| {
        let table =
            format!("[cold]\nurl = '{url}'\nendpoint = '{endpoint}'\ncredentials_file = 'keys'");
        std::fs::write(node.path("cold.toml"), table).unwrap();
        std::fs::write(node.path("keys"), credentials).unwrap();
        node.assert_refuses("--config cold.toml", cause);
    };
    let (good, here) =
        ("aws_access_key_id=a\naws_secret_access_key=b", &format!("http://{}", node.address));
    refuses("bucket/prefix", here, good, "must look like s3://bucket/prefix");
    refuses("s3://bucket/{name}", here, good, "needs --name");
    refuses("s3://bucket", &node.address, good, "must start with https://");
    refuses("s3://bucket", here, "aws_access_key_id=a", "no line `aws_secret_access_key");
    refuses("s3://bucket", here, &format!("[other]\n{good}"), "no line `aws_access_key_id");
    refuses("s3://bucket", here, &format!("{good} c"), "has a space");
}

mod s3 {
    use std::io::{Read, Write};
    use std::time::Duration;

    use kvdock::Outcome;
    use rustix::process::Signal;

    use super::*;
    use crate::support::node::{KVDOCKD, fresh_address};
    use crate::support::s3::{S3Server, SECRET};
    use crate::support::{
        Blocks, assert_contains, assert_loads, assert_stores, chain, golden, hits, ids, model_of,
        stored_in, wait_until,
    };

    fn count(minio: &S3Server, suffix: &str) -> usize {
        minio.names().iter().filter(|name| name.ends_with(suffix)).count()
    }

    fn packed_bytes(minio: &S3Server) -> u64 {
        let objects = block_on(minio.bucket().list()).unwrap().into_iter();
        objects.filter(|(name, _)| name.ends_with(".pack")).map(|(_, size)| size).sum()
    }

    /// Stores blocks through a node that then stops.
    fn archived(minio: &S3Server, count: u32) -> (Node, Blocks) {
        let mut node = Node::start(&minio.flag("keep = 'all'"));
        let blocks = chain(&node.cache(), 1, count, 100_000);
        assert_stores(&node.cache(), &blocks);
        node.stop();
        (node, blocks)
    }

    fn blocks_in(minio: &S3Server) -> u64 {
        let node = Node::start(&minio.flag(""));
        node.process.logged("cold tier ready").split_once("blocks=").unwrap().1.parse().unwrap()
    }

    #[test]
    #[ignore = "needs minio"]
    fn conforms_too() {
        let minio = S3Server::start();
        block_on(conforms(minio.bucket()));
    }

    #[test]
    #[ignore = "needs minio"]
    fn a_new_node_starts_warm_with_the_blocks_that_were_reused() {
        let minio = S3Server::start();
        let mut node = Node::start(&minio.flag(""));
        let [reused, once] = [1, 100].map(|seed| chain(&node.cache(), seed, 20, 100_000));
        [&reused, &once].into_iter().for_each(|blocks| assert_stores(&node.cache(), blocks));
        assert_loads(&node.cache(), &reused);
        node.stop();
        assert_eq!((count(&minio, ".pack"), count(&minio, ".manifest")), (1, 1));

        let new = Node::start(&format!("--shards 3 {}", minio.flag("")));
        wait_until("they are restored unasked", || new.stat("cold_restored") == 20);
        assert_loads(&new.cache(), &reused);
        assert_eq!(new.cache().lookup(&ids(&once)).prefix(), 0);
    }

    #[test]
    #[ignore = "needs minio"]
    fn a_miss_brings_a_block_back() {
        let minio = S3Server::start();
        let (_, blocks) = archived(&minio, 100);
        let small = Node::start(&format!("--memory 4MiB {}", minio.flag("")));
        for some in blocks.chunks(5).map(Vec::from) {
            wait_until("they are back", || small.cache().lookup(&ids(&some)).prefix() == 5);
        }
        assert!(small.stat("cold_restored") >= 100);
    }

    #[test]
    #[ignore = "needs minio"]
    fn a_long_chain_that_is_hit_on_flash_is_kept_whole_and_is_then_on_its_way() {
        let minio = S3Server::start();
        let flags = format!("--memory 32MiB --flash f --flash-size 256MiB {}", minio.flag(""));
        let mut node = Node::start(&flags);
        let blocks = chain(&node.cache(), 1, 128, 1 << 20);
        assert_stores(&node.cache(), &blocks);
        node.stop();
        node.restart(&flags);
        assert_loads(&node.cache(), &blocks);
        wait_until("all of it is packed", || packed_bytes(&minio) == 128 << 20);
        node.stop();

        let new = Node::start(&format!("--memory 16MiB {}", minio.flag("")));
        new.process.logged("cold tier ready");
        // The first few may be restored unasked, or looked up before their shards have been told.
        let cache = new.cache();
        let is_announced = |block: &&[_]| cache.lookup(&ids(&block.to_vec())).is_on_its_way(0);
        let announced = blocks.chunks(1).find(is_announced).unwrap().to_vec();
        wait_until("it is back", || hits(&cache, &announced) == 1);
    }

    #[test]
    #[ignore = "needs minio"]
    fn an_outage_stalls_nothing_and_loses_no_invalidation() {
        let minio = S3Server::start();
        let (mut node, blocks) = archived(&minio, 10);
        minio.process.signal(Signal::STOP);
        let flags = minio.flag("keep = 'all'");
        node.restart(&flags);
        let cache = node.cache();
        assert_eq!(cache.invalidate(&ids(&blocks)[4..]).outcomes(), [Outcome::Absent; 6]);
        let more = chain(&cache, 500, 100, 100_000);
        assert_stores(&cache, &more);
        assert_loads(&cache, &more);
        node.process.kill();

        minio.process.signal(Signal::CONT);
        node.restart(&flags);
        assert_contains(&node.process.logged("cold tier ready"), "blocks=4");
        node.stop();
        assert_eq!(blocks_in(&minio), 4);
    }

    #[test]
    #[ignore = "needs minio"]
    fn a_metric_shows_an_outage_of_an_idle_bucket_and_its_end() {
        let minio = S3Server::start();
        let node = Node::start(&(minio.flag("") + " --admin 0"));
        // A frozen server fails no request.
        for (signal, is_up) in [(Signal::CONT, 1), (Signal::STOP, 0), (Signal::CONT, 1)] {
            minio.process.signal(signal);
            wait_until("the metric follows", || node.metric("cold_tier_up") == Some(is_up));
        }
    }

    #[test]
    #[ignore = "needs minio"]
    fn damaged_objects_are_misses() {
        let minio = S3Server::start();
        let (mut node, blocks) = archived(&minio, 10);
        let pack = minio.names().into_iter().find(|name| name.ends_with(".pack")).unwrap();
        let mut bytes = block_on(minio.bucket().get(&pack, 0..750_000)).unwrap().to_vec();
        bytes[0] ^= 1;
        minio.put(&pack, bytes);
        node.restart(&minio.flag(""));
        node.process.logged("is missing or damaged");
        wait_until("the whole ones are back", || node.stat("cold_restored") == 6);
        let found = node.cache().lookup(&ids(&blocks));
        let whole = blocks.iter().zip(found.outcomes()).filter(|(_, outcome)| outcome.is_ok());
        assert_loads(&node.cache(), &whole.map(|(block, _)| block.clone()).collect());
        node.stop();

        // Tombstones that cannot be read may have named any block.
        let tombstones = minio.names().into_iter().find(|name| name.ends_with(".tombstones"));
        minio.put(&tombstones.unwrap(), b"KVDOCKCD".into());
        assert_eq!(blocks_in(&minio), 0);
    }

    #[test]
    #[ignore = "needs minio"]
    fn orphans_and_expired_packs_go_and_other_objects_stay() {
        let minio = S3Server::start();
        let (mut node, _) = archived(&minio, 3);
        let others = ["default/notes.txt", "default/12.pack", "other/9000000000000000.pack"];
        for name in others.iter().chain(&["default/0000000000000001.pack"]) {
            minio.put(name, vec![1]);
        }
        node.restart(&minio.flag(""));
        let names = || minio.names().into_iter().filter(|name| name.contains('/'));
        wait_until("the orphan is gone", || names().count() == 5);
        node.restart(&minio.flag("retention = '1s'"));
        wait_until("the pack has expired", || names().count() == 3);
        assert!(names().all(|name| others.contains(&name.as_str())));
    }

    #[test]
    #[ignore = "needs minio"]
    fn a_purge_empties_the_bucket() {
        let minio = S3Server::start();
        let (mut node, _) = archived(&minio, 3);
        node.restart(&(minio.flag("") + " --purge-tenant default"));
        assert_contains(&node.process.logged("cold tier ready"), "blocks=0");
        node.stop();
        assert_eq!((count(&minio, ".pack"), count(&minio, ".manifest")), (0, 0));
    }

    #[test]
    #[ignore = "needs minio"]
    fn a_bucket_that_was_left_out_loses_only_what_was_invalidated() {
        let minio = S3Server::start();
        let (mut node, blocks) = archived(&minio, 3);
        node.restart("");
        node.cache().invalidate(&ids(&blocks)[..1]);
        node.restart(&minio.flag(""));
        assert_contains(&node.process.logged("cold tier ready"), "blocks=2");
        node.stop();
        assert_eq!(blocks_in(&minio), 2);
    }

    #[test]
    #[ignore = "needs minio"]
    fn purges_move_with_the_bucket() {
        let minio = S3Server::start();
        let mut node = Node::start(&minio.flag("keep = 'all'"));
        node.ask("tenant purge default");
        let blocks = ["purged", "kept"].map(|model| stored_in(&node.client(), model, 10));
        node.stop();
        node.restart(&minio.flag("keep = 'all'"));
        node.ask("tenant purge default --model purged");
        node.stop();
        let heir = Node::start(&minio.flag(""));
        let [purged, kept] = ["purged", "kept"].map(|model| model_of(&heir.client(), model));
        wait_until("the others are back", || hits(&kept, &blocks[1]) == 10);
        assert_eq!(hits(&purged, &blocks[0]), 0);
    }

    #[test]
    #[ignore = "needs minio"]
    fn flash_that_has_missed_what_the_bucket_saw_serves_no_old_value() {
        for is_heir_first in [true, false] {
            let minio = S3Server::start();
            let (dir, cold) = (tempfile::tempdir().unwrap(), minio.flag("keep = 'all'"));
            let both = format!("{cold} --flash-size 16MiB --flash {}/f", dir.path().display());
            let mut node = Node::start(&both);
            node.stop();
            node.restart(&both);
            node.process.logged("cold tier ready");
            let blocks = stored_in(&node.client(), "model", 10);
            node.stop();
            let start = |node: &mut Node, is_new, flags: &str| {
                if is_new {
                    *node = Node::start(flags)
                } else {
                    node.restart(flags)
                }
                node.process.logged("cold tier ready");
            };
            start(&mut node, is_heir_first, &cold);
            node.cache().invalidate(&ids(&blocks)[..4]);
            node.stop();
            start(&mut node, !is_heir_first, &both);
            wait_until("the rest are hits", || hits(&node.cache(), &blocks[4..].to_vec()) == 6);
            assert_eq!(hits(&node.cache(), &blocks), 6);
        }
    }

    #[test]
    #[ignore = "needs minio"]
    fn a_second_node_leaves_a_prefix_that_is_in_use_alone() {
        let minio = S3Server::start();
        let (mut first, blocks) = archived(&minio, 3);
        first.restart(&minio.flag(""));
        first.process.logged("cold tier ready");
        let second = Node::start(&(minio.flag("keep = 'all'") + " --admin 0"));
        second.process.logged("a prefix of its own");
        assert_eq!(hits(&second.cache(), &blocks), 0);
        wait_until("a metric says so", || second.page("/metrics").1.contains("cold_tier_owned 0"));
        assert_stores(&second.cache(), &chain(&second.cache(), 50, 5, 1000));
        first.stop();
        assert_eq!(blocks_in(&minio), 3);
    }

    #[test]
    #[ignore = "needs minio"]
    fn tombstones_that_have_gone_missing_revive_nothing() {
        let minio = S3Server::start();
        let (mut node, blocks) = archived(&minio, 10);
        node.restart(&minio.flag(""));
        node.process.logged("cold tier ready");
        node.cache().invalidate(&ids(&blocks)[..1]);
        node.stop();
        for name in minio.names().iter().filter(|name| name.ends_with(".tombstones")) {
            block_on(minio.bucket().delete(name)).unwrap();
        }
        assert_eq!(blocks_in(&minio), 0);
    }

    #[test]
    #[ignore = "needs minio"]
    fn a_burst_of_invalidations_leaves_other_blocks_alone() {
        let minio = S3Server::start();
        let (mut node, _) = archived(&minio, 3);
        node.restart(&minio.flag(""));
        node.process.logged("cold tier ready");
        let cache = node.cache();
        for seed in 1..6 {
            assert!(
                cache.invalidate(&ids(&chain(&cache, seed << 20, 60_000, 0))).error().is_none()
            );
        }
        node.stop();
        assert_eq!(blocks_in(&minio), 3);
    }

    #[test]
    #[ignore = "needs minio"]
    fn the_same_url_at_another_endpoint_is_another_bucket() {
        let [first, second] = [(); 2].map(|()| S3Server::start());
        let (mut node, blocks) = archived(&first, 3);
        node.restart(&second.flag(""));
        node.process.logged("is away");
        node.cache().invalidate(&ids(&blocks)[1..]);
        node.restart(&first.flag(""));
        assert_contains(&node.process.logged("cold tier ready"), "blocks=1");
    }

    #[test]
    #[ignore = "needs minio"]
    fn throttling_is_waited_out_and_no_credential_comes_from_elsewhere_or_is_logged() {
        let mut minio = S3Server::start();
        let throttler = std::net::TcpListener::bind(fresh_address()).unwrap();
        minio.endpoint = format!("http://{}", throttler.local_addr().unwrap());
        let mut command = std::process::Command::new(KVDOCKD);
        command.envs([("AWS_ACCESS_KEY_ID", "intruder"), ("AWS_SECRET_ACCESS_KEY", "intruder")]);
        let flags = format!("--log-level debug {}", minio.flag(""));
        let node = Node::start_with(command, tempfile::tempdir().unwrap(), &flags);
        while !node.process.log().contains("cannot read head: SlowDown") {
            let (mut socket, mut request) = (throttler.accept().unwrap().0, [0; 4096]);
            socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
            let length = socket.read(&mut request).unwrap();
            let request = String::from_utf8_lossy(&request[..length]);
            assert_contains(&request, "Credential=tester/");
            let body = format!("<Error><Code>SlowDown</Code><Echo>{request}</Echo></Error>");
            let head = format!(
                "HTTP/1.1 503 Slow Down\r\nconnection: close\r\ncontent-length: {}",
                body.len()
            );
            // The start may have stopped waiting for the purge marks.
            let _ = write!(socket, "{head}\r\n\r\n{body}");
            assert_stores(&node.cache(), &chain(&node.cache(), fastrand::u32(..1 << 30), 2, 100));
        }
        assert!(!node.process.log().contains("Signature") && !node.process.log().contains(SECRET));
    }

    #[test]
    #[ignore = "needs minio"]
    fn a_bucket_and_a_journal_of_format_1_open_whole() {
        let minio = S3Server::start();
        assert_format_1_is_whole(&node_on_format_1(&minio));
    }

    pub fn node_on_format_1(minio: &S3Server) -> Node {
        let dir = tempfile::tempdir().unwrap();
        for object in std::fs::read_dir(golden("v1/bucket")).unwrap().map(Result::unwrap) {
            let name = format!("default/{}", object.file_name().display());
            minio.put(&name, std::fs::read(object.path()).unwrap());
        }
        let name = format!("s3://bucket/some/prefix at {}", minio.endpoint);
        let journal = format!("cold-{:08x}", crc32fast::hash(name.as_bytes()));
        std::fs::copy(golden("v1/journal"), dir.path().join(journal)).unwrap();
        std::fs::write(dir.path().join("tiers"), format!("version = 1\ncurrent = [{name:?}]"))
            .unwrap();
        Node::start_in(dir, &(minio.flag("retention = '500y'") + " --admin 0"))
    }

    pub fn assert_format_1_is_whole(node: &Node) {
        assert_contains(&node.process.logged("cold tier ready"), "blocks=2");
        for (name, text) in [("kept", "first\n"), ("replaced", "second\n")] {
            wait_until("it is back", || node.kvdock(&format!("get {name} --output out")).code == 0);
            assert_eq!(std::fs::read_to_string(node.path("out")).unwrap(), text);
        }
    }

    /// Of its three blocks, one was invalidated and one is of a model that was purged.
    #[test]
    #[ignore = "needs minio"]
    fn a_bucket_with_a_head_opens_whole_under_a_new_node() {
        let minio = S3Server::start();
        for object in std::fs::read_dir(golden("v3/bucket")).unwrap().map(Result::unwrap) {
            let name = object.file_name().display().to_string();
            let folder = if name.contains('.') { "default/" } else { "" };
            minio.put(&format!("{folder}{name}"), std::fs::read(object.path()).unwrap());
        }
        let node = Node::start(&minio.flag("retention = '500y'"));
        // A block whose time were lost would count as stored in 1970.
        node.ask("tenant set default --max-age 50y");
        let get = |name: &str| node.kvdock(&format!("get {name} --output out")).code;
        wait_until("it is back", || get("kept --cache-salt bob") == 0);
        assert_eq!(
            ["withdrawn", "kept --namespace purged", "kept --cache-salt ann"].map(get),
            [1; 3]
        );
    }
}
