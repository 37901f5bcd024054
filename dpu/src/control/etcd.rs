//! The few calls of etcd's v3 API that a node makes, through its JSON gateway.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kvdock_links::tls;
use reqwest::{Client, Response, Url};
use serde_json::{Value, json};
use zeroize::Zeroizing;

use crate::config::EtcdSettings;
use crate::storage::data_dir::read_small;

const TIMEOUT: Duration = Duration::from_millis(1500);
/// etcd sends a watcher that is behind up to a thousand revisions at once.
const MAX_ANSWER: usize = 64 << 20;

/// Keys are given without the fleet's prefix.
pub(super) struct Etcd {
    pub settings: EtcdSettings,
    client: RefCell<Client>,
    endpoint: Cell<usize>,
    token: RefCell<Option<Zeroizing<String>>>,
    /// The last that was granted.
    pub lease: Cell<Option<i64>>,
}

impl std::fmt::Debug for Etcd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Etcd").field("settings", &self.settings).finish_non_exhaustive()
    }
}

/// A key's value, or none if it was deleted, and the revision of that.
pub(super) struct Entry {
    pub key: String,
    pub value: Option<Vec<u8>>,
    pub revision: i64,
}

pub(super) struct Watch {
    response: Response,
    unread: Vec<u8>,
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
        if let Some(user) = read_user(&self.settings)? {
            let answer = self.call("auth/authenticate", user).await?;
            self.token.replace(answer["token"].as_str().map(|token| Zeroizing::new(token.into())));
        }
        Ok(())
    }

    /// Every key of the fleet, and the revision that they were read at.
    pub async fn list(&self) -> anyhow::Result<(Vec<Entry>, i64)> {
        let answer = self.call("kv/range", self.range()).await?;
        let entries =
            answer["kvs"].as_array().into_iter().flatten().map(|pair| self.entry(pair, false));
        Ok((entries.collect::<Result<_, _>>()?, number(&answer["header"]["revision"])))
    }

    /// Puts each value, or deletes the key that has none. False, with nothing done, if `key` is no
    /// longer at `revision`, where zero stands for absent.
    pub async fn swap(
        &self,
        (key, revision): (&str, i64),
        changes: &[(String, Option<&[u8]>)],
        lease: Option<i64>,
    ) -> anyhow::Result<bool> {
        let encode = |key: &str| BASE64_STANDARD.encode(self.settings.prefix.clone() + key);
        let change = |(key, value): &(String, Option<&[u8]>)| match value {
            Some(value) => json!({"request_put": {
                "key": encode(key),
                "value": BASE64_STANDARD.encode(value),
                "lease": lease.unwrap_or(0).to_string(),
            }}),
            None => json!({"request_delete_range": {"key": encode(key)}}),
        };
        let changes: Vec<_> = changes.iter().map(change).collect();
        let compare = json!({"key": encode(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision.to_string()});
        let answer = self.call("kv/txn", json!({"compare": [compare], "success": changes})).await?;
        Ok(answer["succeeded"] == true)
    }

    pub async fn grant(&self, seconds: u64) -> anyhow::Result<i64> {
        let lease = number(&self.call("lease/grant", json!({"TTL": seconds})).await?["ID"]);
        ensure!(lease != 0, "it granted no lease");
        self.lease.set(Some(lease));
        Ok(lease)
    }

    pub async fn renew(&self, lease: i64) -> anyhow::Result<()> {
        let answer = self.call("lease/keepalive", json!({"ID": lease.to_string()})).await?;
        ensure!(number(&answer["result"]["TTL"]) > 0, "the node's lease has lapsed");
        Ok(())
    }

    pub async fn revoke(&self, lease: i64) -> anyhow::Result<()> {
        self.call("lease/revoke", json!({"ID": lease.to_string()})).await.map(drop)
    }

    pub async fn watch(&self, after: i64) -> anyhow::Result<Watch> {
        let mut range = self.range();
        range["start_revision"] = json!((after + 1).to_string());
        let response = in_time(self.post("watch", json!({"create_request": range}))).await?;
        Ok(Watch { response, unread: Vec::new() })
    }

    /// It can be cancelled, and loses nothing. After an error, such as a compaction, list again.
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
        let result = parse(watch.unread.drain(..=end).as_slice())?["result"].take();
        ensure!(result["canceled"] != true, "the watch was cancelled, as after a compaction");
        let events = result["events"].as_array().into_iter().flatten();
        events.map(|event| self.entry(&event["kv"], event["type"] == "DELETE")).collect()
    }

    fn range(&self) -> Value {
        let prefix = &self.settings.prefix;
        // The character after the slash.
        let end = format!("{}0", &prefix[..prefix.len() - 1]);
        json!({"key": BASE64_STANDARD.encode(prefix), "range_end": BASE64_STANDARD.encode(end)})
    }

    fn entry(&self, pair: &Value, is_deleted: bool) -> anyhow::Result<Entry> {
        let bytes = |field: &str| {
            BASE64_STANDARD
                .decode(pair[field].as_str().unwrap_or(""))
                .context("its answer is not etcd's")
        };
        let key = String::from_utf8_lossy(&bytes("key")?).into_owned();
        let key = key.strip_prefix(&self.settings.prefix).unwrap_or("").into();
        Ok(Entry {
            key,
            value: Some(bytes("value")?).filter(|_| !is_deleted),
            revision: number(&pair["mod_revision"]),
        })
    }

    async fn call(&self, path: &str, request: Value) -> anyhow::Result<Value> {
        in_time(async { parse(&body(self.post(path, request).await?).await?) }).await
    }

    async fn post(&self, path: &str, request: Value) -> anyhow::Result<Response> {
        let mut post = self.client.borrow().post(self.endpoint().join(&format!("/v3/{path}"))?);
        // A member that is cut off from its leader then says so, and does not just fall silent.
        post = post.header("Grpc-Metadata-Hasleader", "true");
        if let Some(token) = &*self.token.borrow() {
            post = post.header("Authorization", token.as_str());
        }
        let response =
            post.body(request.to_string()).send().await.map_err(reqwest::Error::without_url)?;
        if let status = response.status()
            && !status.is_success()
        {
            parse(&body(response).await?).with_context(|| format!("it answered {status}"))?;
            bail!("it answered {status}");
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
            .tls_backend_preconfigured(tls::client_config(ca, settings.own.as_ref())?)
            .build()?,
        None => client.tls_certs_only([]).build()?,
    })
}

fn read_user(settings: &EtcdSettings) -> anyhow::Result<Option<Value>> {
    let read = |path| {
        let bytes = read_small(path)?.context("it does not exist")?;
        let text =
            str::from_utf8(&bytes).ok().map(|text| text.trim_start_matches('\u{feff}').trim());
        let (name, password) =
            text.and_then(|text| text.split_once(':')).context("it must hold USER:PASSWORD")?;
        anyhow::Ok(json!({"name": name, "password": password}))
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

fn parse(bytes: &[u8]) -> anyhow::Result<Value> {
    let answer = serde_json::from_slice(bytes).ok().filter(Value::is_object);
    let answer = answer.context(
        "its answer is not JSON; it must be etcd 3.4 or later, with its gRPC gateway on",
    )?;
    // Versions, and streams, put it in different places.
    let places = [&answer["error"]["message"], &answer["message"], &answer["error"]];
    if let Some(message) = places.into_iter().find_map(Value::as_str) {
        bail!("{}", message.escape_debug());
    }
    Ok(answer)
}

/// The gateway writes 64-bit numbers as text, and leaves zero out.
fn number(value: &Value) -> i64 {
    value.as_str().and_then(|text| text.parse().ok()).or(value.as_i64()).unwrap_or(0)
}
