//! Listings that leave objects out.

use std::ops::Range;
use std::task::{Context, Waker};

use kvdock_cold::{
    Archive, Block, Bucket, BucketError, Bytes, ColdConfig, Job, Past, Report, Tag, ToArchive,
    ToShard,
};
use kvdock_core::{Address, Invalidation, Notice, Provenance};
use kvdock_history::History;
use kvdock_proto::{BlockKey, Checksummer};
use kvdock_sim::bucket::SimulatedBucket;

const ADDRESS: Address = Address { tenant: 0, identity: [1; 32], key: BlockKey([2; 32]) };
const NOON: u64 = 1_800_000_000_000;

/// Its listing lacks the names that have this in them.
#[derive(Clone)]
struct WithGaps(SimulatedBucket, &'static str);

impl Bucket for WithGaps {
    async fn list(&self) -> Result<Vec<(String, u64)>, BucketError> {
        Ok(self.0.list().await?.into_iter().filter(|(name, _)| !name.contains(self.1)).collect())
    }
    async fn get(&self, name: &str, range: Range<u64>) -> Result<Bytes, BucketError> {
        self.0.get(name, range).await
    }
    async fn put(&self, name: &str, bytes: Bytes) -> Result<(), BucketError> {
        self.0.put(name, bytes).await
    }
    async fn read(&self, name: &str) -> Result<Option<(Bytes, Tag)>, BucketError> {
        self.0.read(name).await
    }
    async fn swap(&self, name: &str, bytes: Bytes, tag: Option<Tag>) -> Result<Tag, BucketError> {
        self.0.swap(name, bytes, tag).await
    }
    async fn delete(&self, name: &str) -> Result<(), BucketError> {
        self.0.delete(name).await
    }
}

/// One node's runs, each of which ends in a crash.
struct Runs {
    bucket: SimulatedBucket,
    past: Past,
}

impl Runs {
    fn new() -> Self {
        let past =
            Past { history: History::new(1), start: 0, name: "b".into(), journal: Vec::new() };
        Self { bucket: SimulatedBucket::default(), past }
    }

    /// Also gives the number of blocks that the start has found.
    fn start(&mut self, wall: u64, hidden: &'static str) -> (Archive<WithGaps>, usize) {
        self.past.start += 1;
        self.past.history.begin_run(self.past.start.into());
        let config = ColdConfig {
            tenants: vec!["default".into()],
            shards: 1,
            retention_ms: 1 << 30,
            max_blocks: 100,
            pack_bytes: 1 << 20,
            linger_ms: 0,
            beat_ms: 5000,
            warm_bytes: 0,
        };
        let bucket = WithGaps(self.bucket.clone(), hidden);
        let mut archive = Archive::new(config, bucket, self.past.clone());
        archive.set_time(0, wall);
        self.settle(&mut archive);
        match archive.poll_report() {
            Some(Report::Loaded { blocks, .. }) => (archive, blocks),
            other => panic!("{other:?}"),
        }
    }

    fn settle(&self, archive: &mut Archive<WithGaps>) {
        let mut jobs = Vec::<Job>::new();
        loop {
            while let Some((_, message)) = archive.poll_message() {
                if let ToShard::Want(address) = message {
                    let mut checksum = Checksummer::new(&address.key, 3);
                    checksum.update(b"old");
                    let (checksum, provenance) = (checksum.finish(), Provenance::default());
                    let block = Block { checksum, provenance, bytes: "old".into() };
                    archive.handle(0, ToArchive::Copy(address, Some(block)));
                }
            }
            // A chore that only moves the head on shows in the next poll.
            jobs.extend(archive.poll_job().or_else(|| archive.poll_job()));
            if jobs.is_empty() {
                return;
            }
            jobs.retain_mut(|job| {
                job.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
            });
            self.bucket.serve();
        }
    }
}

#[test]
fn a_pack_that_was_not_listed_is_voided_even_after_the_clock_has_gone_back() {
    // In the second case the clock had jumped past the stamps that the head reserves.
    for stored_at in [NOON, NOON + 60_000] {
        let mut runs = Runs::new();
        let (mut archive, _) = runs.start(NOON, "nothing");
        archive.set_time(1, stored_at);
        archive
            .handle(0, ToArchive::Notice(Notice::Admit { address: ADDRESS, length: 3, depth: 0 }));
        runs.settle(&mut archive);

        let (mut archive, found) = runs.start(NOON - 60_000, "default/");
        assert_eq!(found, 0);
        let block = Some((ADDRESS.identity, ADDRESS.key));
        let entry = Invalidation { tenant: "default".into(), block, before: u64::MAX };
        archive.handle(0, ToArchive::Invalidated(entry.clone()));
        runs.past.journal.push(entry);
        runs.past.history.journal.end = 1;
        archive.set_position(1);
        runs.settle(&mut archive);
        assert_eq!(archive.stamp().unwrap().position, 1);

        assert_eq!(runs.start(NOON, ".tombstones").1, 0);
    }
}

mod s3 {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use crate::cold::s3::{assert_format_1_is_whole, node_on_format_1};
    use crate::support::s3::S3Server;
    use crate::support::wait_until;
    use crate::support::web::{Request, Web};

    /// Puts a proxy before the server. Its listings end after the number of objects that `limit`
    /// gives, with no continuation token.
    fn cut(
        server: &mut S3Server,
        is_flagged: bool,
        limit: impl Fn(&Request) -> usize + Send + 'static,
    ) {
        let target = server.endpoint.replace("http://", "");
        let proxy = Web::start(move |request| {
            let (head, body) = request.forward(&target);
            let text = String::from_utf8_lossy(&body).into_owned();
            let first_lost = text.match_indices("<Contents>").nth(limit(request));
            let Some((at, _)) = first_lost.filter(|_| request.line.contains("list-type=2")) else {
                return (head, body);
            };
            let kept =
                text[..at].replace("<IsTruncated>false", &format!("<IsTruncated>{is_flagged}"));
            (head, (kept + "</ListBucketResult>").into())
        });
        server.endpoint = proxy.url;
    }

    /// That bucket's lists have no links, and its fourth object voids a block of its third.
    #[test]
    #[ignore = "needs minio"]
    fn a_listing_that_stops_early_is_taken_up_again() {
        for is_flagged in [true, false] {
            let mut server = S3Server::start();
            cut(&mut server, is_flagged, |_| 3);
            assert_format_1_is_whole(&node_on_format_1(&server));
        }
    }

    #[test]
    #[ignore = "needs minio"]
    fn nothing_is_restored_while_the_listing_cannot_be_finished() {
        let (mut server, is_mended) = (S3Server::start(), Arc::new(AtomicBool::new(false)));
        let seen = is_mended.clone();
        cut(&mut server, false, move |request| {
            if request.line.contains("start-after") && !seen.load(SeqCst) { 0 } else { 3 }
        });
        let node = node_on_format_1(&server);
        node.process.logged("its listing stops before the last object");
        assert_eq!(node.kvdock("get replaced --output out").code, 1);
        wait_until("it is counted", || node.metric("cold_tier_errors_total") > Some(0));
        assert_eq!(node.metric("cold_tier_up"), Some(0));
        is_mended.store(true, SeqCst);
        assert_format_1_is_whole(&node);
    }
}
