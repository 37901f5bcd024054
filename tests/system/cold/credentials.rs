//! Each source of the bucket's credentials, against mocks on loopback.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use kvdock_cold::{Bucket, BucketError};
use kvdock_dpu::S3;
use kvdock_dpu::config::Settings;
use tempfile::TempDir;

use crate::support::node::Node;
use crate::support::s3::block_on;
use crate::support::web::{Request, Web, answer};
use crate::support::{assert_contains, wait_until};

struct Rig {
    dir: TempDir,
    store: Web,
    bucket: S3,
}

impl Rig {
    /// The file `secret` starts out with that text, as a person might save it.
    fn new(keys: &str, secret: &str) -> Self {
        let (dir, store) = (tempfile::tempdir().unwrap(), Web::start(|_| answer("404 No", "")));
        let table = format!("[cold]\nurl = 's3://bucket'\nendpoint = '{}'\n{keys}", store.url);
        std::fs::write(dir.path().join("config"), table).unwrap();
        save(dir.path(), secret);
        let settings = Settings::read(&dir.path().join("config")).unwrap();
        Self { bucket: S3::new(&settings.cold.unwrap()).unwrap(), dir, store }
    }

    /// The key and the session token that the bucket's next request is signed with.
    fn signer(&self) -> Result<String, BucketError> {
        block_on(self.bucket.read("head"))?;
        let request = self.store.requests().pop().unwrap();
        let key = request.header("authorization").split(['=', '/']).nth(1).unwrap();
        Ok(format!("{key} {}", request.header("x-amz-security-token")))
    }

    /// For an [`issuer`].
    fn assert_renews(&self) {
        assert_eq!(self.signer().unwrap(), "key1 session1");
        save(self.dir.path(), "second");
        wait_until("they are renewed", || self.signer().unwrap() == "key2 session2");
        let since = std::time::Instant::now();
        wait_until("the library could have asked again", || {
            assert_eq!(self.signer().unwrap(), "key2 session2");
            since.elapsed() > Duration::from_millis(250)
        });
    }
}

fn save(dir: &Path, secret: &str) {
    std::fs::write(dir.join("secret"), format!("\u{feff}{secret}\r\n")).unwrap();
}

/// A service whose first credentials end in a minute, and whose later ones last an hour.
fn issuer() -> Web {
    let count = AtomicUsize::new(0);
    Web::start(move |request: &Request| {
        match &*request.line {
            "PUT /latest/api/token" => return answer("200 OK", "pass"),
            "GET /latest/meta-data/iam/security-credentials/" => return answer("200 OK", "role"),
            _ => {}
        }
        let n = count.fetch_add(1, SeqCst) + 1;
        let end = SystemTime::now() + Duration::from_secs(if n == 1 { 60 } else { 3600 });
        let end = humantime::format_rfc3339_seconds(end);
        let body = match &*request.line {
            "POST /" => format!(
                "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
                 <AccessKeyId>key{n}</AccessKeyId><SecretAccessKey>s</SecretAccessKey>\
                 <SessionToken>session{n}</SessionToken><Expiration>{end}</Expiration>\
                 </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
            ),
            _ => json(&format!("key{n}"), &format!("session{n}"), &end.to_string()),
        };
        answer("200 OK", body)
    })
}

fn json(key: &str, token: &str, end: &str) -> String {
    serde_json::json!({"AccessKeyId": key, "SecretAccessKey": "s", "Token": token, "Expiration": end}).to_string()
}

fn container(agent: &Web) -> Rig {
    let url = format!("container_credentials_url = '{}/v1/credentials'", agent.url);
    Rig::new(&format!("container_token_file = 'secret'\n{url}"), "first")
}

#[test]
fn a_file_is_followed_and_a_broken_one_changes_nothing() {
    let keys = |n| {
        format!("aws_access_key_id=key{n}\naws_secret_access_key=s\naws_session_token=session{n}")
    };
    let rig = Rig::new("credentials_file = 'secret'", &keys(1));
    save(rig.dir.path(), "aws_access_key_id=half");
    let since = std::time::Instant::now();
    wait_until("the broken file has been read", || {
        let is_read = since.elapsed() > Duration::from_secs(1);
        assert_eq!(rig.signer().unwrap(), "key1 session1");
        is_read
    });
    save(rig.dir.path(), &keys(2));
    wait_until("the new token is used", || rig.signer().unwrap() == "key2 session2");
}

#[test]
fn a_web_identity_is_sent_in_a_form_and_renewed_with_the_latest_token() {
    let sts = issuer();
    let keys = format!(
        "web_identity_token_file = 'secret'\nrole_arn = 'arn:r/1'\nsts_endpoint = '{}'",
        sts.url
    );
    Rig::new(&keys, "fir+st").assert_renews();
    let [first, second] = &sts.requests()[..] else { panic!("{:?}", sts.requests()) };
    assert_eq!(first.header("content-type"), "application/x-www-form-urlencoded");
    assert_eq!(
        String::from_utf8_lossy(&first.body),
        "Action=AssumeRoleWithWebIdentity&DurationSeconds=3600&RoleArn=arn%3Ar%2F1&\
         RoleSessionName=kvdock&Version=2011-06-15&WebIdentityToken=fir%2Bst"
    );
    assert!(second.body.ends_with(b"&WebIdentityToken=second"));
}

#[test]
fn a_containers_agent_is_asked_again_with_the_latest_token() {
    let agent = issuer();
    container(&agent).assert_renews();
    let show = |request: &Request| format!("{} {}", request.line, request.header("authorization"));
    let asked: Vec<_> = agent.requests().iter().map(show).collect();
    assert_eq!(asked, ["GET /v1/credentials first", "GET /v1/credentials second"]);
}

#[test]
fn instance_metadata_is_asked_with_a_session_and_renewed() {
    let metadata = issuer();
    let keys = format!("instance_metadata = true\nmetadata_endpoint = '{}'", metadata.url);
    Rig::new(&keys, "").assert_renews();
    let last = metadata.requests().pop().unwrap();
    assert!(last.line.ends_with("/role") && last.header("x-aws-ec2-metadata-token") == "pass");
}

#[test]
fn a_bad_answer_is_named_without_a_secret_or_a_panic() {
    let end = "2999-01-01T00:00:00Z";
    for (status, body, cause) in [
        ("403 Forbidden", "no use: first".into(), "it answered 403 Forbidden"),
        ("400 Bad", "<Code>ExpiredToken</Code><Message>first</Message>".into(), "ExpiredToken"),
        ("200 OK", "\"first\"".into(), "its answer is not understood"),
        (
            "200 OK",
            json("key", "first\nline", end),
            "they have a space or a character outside ASCII",
        ),
        ("200 OK", json("ke\ny", "first", end), "they have a space or a character outside ASCII"),
    ] {
        let agent = Web::start(move |_| answer(status, &*body));
        let wanted = format!("no credentials from {}: {cause}", agent.url);
        assert_eq!(container(&agent).signer(), Err(BucketError::Other(wanted)));
    }
    let rig = container(&issuer());
    std::fs::remove_file(rig.dir.path().join("secret")).unwrap();
    assert_contains(&rig.signer().unwrap_err().to_string(), "token file");
}

/// Each is refused before anything is sent. In case one is not, every address is a mock's.
#[test]
fn no_source_is_used_unless_the_config_names_it_and_no_other() {
    let (mut node, mock) = (Node::start(""), issuer());
    node.stop();
    let (url, by_name) = (&mock.url, mock.url.replace("127.0.0.1", "other.localhost"));
    let web = "web_identity_token_file = 'token'";
    for (keys, cause) in [
        (format!("metadata_endpoint = '{url}'"), "needs cold.instance_metadata = true"),
        (format!("metadata_endpoint = '{url}'\ninstance_metadata = true\n{web}"), "exactly one of"),
        (format!("sts_endpoint = '{url}'"), "needs cold.web_identity_token_file"),
        (format!("{web}\nsts_endpoint = '{by_name}'"), "use https in cold.sts_endpoint"),
        (format!("{web}\nsts_endpoint = '{url}'").replace("'token'", "'absent'"), "token file"),
        ("container_token_file = 'token'".into(), "needs cold.container_credentials_url"),
        (format!("{web}\nsts_endpoint = '{url}'\naddressing = 'virtual'"), "needs a name"),
        (format!("{web}\nsts_endpoint = '{url}'\naddressing = 'dns'"), "path or virtual"),
    ] {
        let table = format!("[cold]\nurl = 's3://bucket'\nendpoint = '{url}'\n{keys}");
        std::fs::write(node.path("cold.toml"), table).unwrap();
        node.assert_refuses("--config cold.toml", cause);
    }
    // Only making a client sends nothing, whatever it would ask later.
    for (keys, cause) in [("", "exactly one of"), (web, "needs cold.sts_endpoint")] {
        let table = format!("[cold]\nurl = 's3://bucket'\nendpoint = '{url}'\n{keys}");
        std::fs::write(node.path("cold.toml"), table).unwrap();
        let settings = Settings::read(&node.path("cold.toml")).unwrap().cold.unwrap();
        assert_contains(&S3::new(&settings).unwrap_err().to_string(), cause);
    }
    assert!(mock.requests().is_empty());
}
