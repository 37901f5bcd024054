//! The few calls of etcd's v3 API that a node makes, through its JSON gateway.
//!
//! It talks only to the configured endpoints, and knows nothing of what the keys hold.

mod messages;
mod refusals;

use std::cell::{Cell, RefCell};
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use kvdock_links::tls;
use reqwest::{Client, Response, Url};
use zeroize::Zeroizing;

use self::messages::{
    Authenticate, Base64, Compare, EventKind, Int64, KeyValue, LeaseGrant, LeaseKeepAlive,
    LeaseRevoke, Operation, Range, Request, Streamed, Txn, WatchRequest, WatchResponse, parse,
};
use crate::config::EtcdSettings;

const TIMEOUT: Duration = Duration::from_millis(1500);
/// etcd sends a watcher that is behind up to a thousand revisions at once.
const MAX_ANSWER: usize = 64 << 20;
const MAX_USER_FILE_LEN: u64 = 4096;

/// Keys are given without the fleet's prefix.
pub(super) struct Etcd {
    pub settings: EtcdSettings,
    client: RefCell<Client>,
    endpoint: Cell<usize>,
    token: RefCell<Option<Zeroizing<String>>>,
    /// The last lease that etcd granted to this node.
    pub lease: Cell<Option<i64>>,
}

impl std::fmt::Debug for Etcd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Etcd").field("settings", &self.settings).finish_non_exhaustive()
    }
}

/// A key's value, or `None` if it was deleted, and the revision of that change.
pub(super) struct Entry {
    pub key: String,
    pub value: Option<Vec<u8>>,
    pub revision: i64,
}

pub(super) struct Watch {
    response: Response,
    unread: Vec<u8>,
}

struct User {
    name: String,
    password: Zeroizing<String>,
}

impl Etcd {
    pub fn new(settings: &EtcdSettings) -> anyhow::Result<Self> {
        read_user(settings)?;
        let (endpoint, token, lease) = Default::default();
        Ok(Self {
            settings: settings.clone(),
            client: client(settings)?.into(),
            endpoint,
            token,
            lease,
        })
    }

    pub fn endpoint(&self) -> &Url {
        &self.settings.endpoints[self.endpoint.get() % self.settings.endpoints.len()]
    }

    pub fn try_the_next_endpoint(&self) {
        self.endpoint.set(self.endpoint.get() + 1);
    }

    /// Reads the certificates and the password again, and logs in.
    pub async fn connect(&self) -> anyhow::Result<()> {
        self.client.replace(client(&self.settings)?);
        self.token.replace(None);
        if let Some(User { name, password }) = &read_user(&self.settings)? {
            let answer = self.call(&Authenticate { name, password }).await?;
            self.token.replace(answer.token.map(Zeroizing::new));
        }
        Ok(())
    }

    /// Every key of the fleet, and the revision that they were read at.
    pub async fn list(&self) -> anyhow::Result<(Vec<Entry>, i64)> {
        let answer = self.call(&self.range()).await?;
        let entries = answer.kvs.into_iter().map(|pair| self.entry(pair, EventKind::Put));
        Ok((entries.collect(), answer.header.revision.0))
    }

    /// Puts each value, or deletes the key that has none. False, with nothing done, if `key` is no
    /// longer at `revision`, where zero stands for absent.
    pub async fn swap(
        &self,
        (key, revision): (&str, i64),
        changes: &[(String, Option<&[u8]>)],
        lease: Option<i64>,
    ) -> anyhow::Result<bool> {
        let encode = |key: &str| Base64((self.settings.prefix.clone() + key).into());
        let lease = Int64(lease.unwrap_or(0));
        let operation = |(key, value): &(String, Option<&[u8]>)| match *value {
            Some(value) => Operation::Put { key: encode(key), value: Base64(value.into()), lease },
            None => Operation::Delete { key: encode(key) },
        };
        let txn = Txn {
            compare: [Compare::unchanged_since(encode(key), revision)],
            success: changes.iter().map(operation).collect(),
        };
        Ok(self.call(&txn).await?.succeeded)
    }

    pub async fn grant(&self, seconds: u64) -> anyhow::Result<i64> {
        let Int64(lease) = self.call(&LeaseGrant { ttl: seconds }).await?.id;
        ensure!(lease != 0, "it granted no lease");
        self.lease.set(Some(lease));
        Ok(lease)
    }

    pub async fn renew(&self, lease: i64) -> anyhow::Result<()> {
        let answer = self.call(&LeaseKeepAlive { id: Int64(lease) }).await?;
        ensure!(answer.result.ttl.0 > 0, "the node's lease has lapsed");
        Ok(())
    }

    pub async fn revoke(&self, lease: i64) -> anyhow::Result<()> {
        self.call(&LeaseRevoke { id: Int64(lease) }).await.map(drop)
    }

    pub async fn watch(&self, after: i64) -> anyhow::Result<Watch> {
        let Range { key, range_end } = self.range();
        let start_revision = Int64(after.saturating_add(1));
        let request = WatchRequest::Create { key, range_end, start_revision };
        Ok(Watch { response: in_time(self.post(&request)).await?, unread: Vec::new() })
    }

    /// Waits for the next changes. Dropping the future loses none. After an error, such as a
    /// compaction, list again.
    pub async fn changes(&self, watch: &mut Watch) -> anyhow::Result<Vec<Entry>> {
        let mut searched = 0;
        let end = loop {
            if let Some(at) = watch.unread[searched..].iter().position(|&byte| byte == b'\n') {
                break searched + at;
            }
            searched = watch.unread.len();
            ensure!(searched <= MAX_ANSWER, "the watch is too far behind");
            watch.unread.extend(watch.response.chunk().await?.context("the watch has ended")?);
        };
        let Streamed::<WatchResponse> { result } = parse(watch.unread.drain(..=end).as_slice())?;
        ensure!(!result.canceled, "the watch was cancelled, as after a compaction");
        Ok(result.events.into_iter().map(|event| self.entry(event.kv, event.kind)).collect())
    }

    /// Every key under the fleet's prefix.
    fn range(&self) -> Range {
        let prefix = &self.settings.prefix;
        // The prefix ends in a slash, and `0` is the character after that.
        let end = format!("{}0", &prefix[..prefix.len() - 1]);
        Range { key: Base64(prefix.clone().into()), range_end: Base64(end.into()) }
    }

    fn entry(&self, pair: KeyValue, kind: EventKind) -> Entry {
        let key = String::from_utf8_lossy(&pair.key.0);
        Entry {
            key: key.strip_prefix(&self.settings.prefix).unwrap_or("").into(),
            value: (kind == EventKind::Put).then_some(pair.value.0),
            revision: pair.mod_revision.0,
        }
    }

    async fn call<R: Request>(&self, request: &R) -> anyhow::Result<R::Response> {
        in_time(async { parse(&body(self.post(request).await?).await?) }).await
    }

    async fn post<R: Request>(&self, request: &R) -> anyhow::Result<Response> {
        let mut post =
            self.client.borrow().post(self.endpoint().join(&format!("/v3/{}", R::PATH))?);
        // A member that is cut off from its leader then says so, and does not just fall silent.
        post = post.header("Grpc-Metadata-Hasleader", "true");
        if let Some(token) = &*self.token.borrow() {
            post = post.header("Authorization", token.as_str());
        }
        let response = post
            .body(serde_json::to_vec(request)?)
            .send()
            .await
            .map_err(|error| refusals::of_connection(error, &self.settings))?;
        if let status = response.status()
            && !status.is_success()
        {
            let tls = response.extensions().get().cloned();
            return Err(refusals::of_request(status, &body(response).await?, tls.as_ref()));
        }
        Ok(response)
    }
}

fn client(settings: &EtcdSettings) -> anyhow::Result<Client> {
    // This fails only if there is a provider already.
    let _ = tls::provider().install_default();
    let client =
        Client::builder().no_proxy().http1_only().redirect(reqwest::redirect::Policy::none());
    Ok(match &settings.ca {
        Some(ca) => client
            .tls_info(true)
            .tls_backend_preconfigured(tls::client_config(ca, settings.own.as_ref())?)
            .build()?,
        None => client.tls_certs_only([]).build()?,
    })
}

fn read_user(settings: &EtcdSettings) -> anyhow::Result<Option<User>> {
    let read = |path| {
        let text = match kvdock_text::read(path, MAX_USER_FILE_LEN) {
            Err(error) if error.kind() == ErrorKind::NotFound => bail!("it does not exist"),
            read => read?,
        };
        let (name, password) = text.trim().split_once(':').context("it must hold USER:PASSWORD")?;
        anyhow::Ok(User { name: name.into(), password: Zeroizing::new(password.into()) })
    };
    settings
        .user_file
        .as_deref()
        .map(|path| read(path).with_context(|| format!("etcd user file {path:?}")))
        .transpose()
}

async fn in_time<T>(call: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::time::timeout(TIMEOUT, call).await.ok().context("it did not answer in time")?
}

async fn body(mut response: Response) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        bytes.extend(chunk);
        ensure!(bytes.len() <= MAX_ANSWER, "its answer is too long");
    }
    Ok(bytes)
}
