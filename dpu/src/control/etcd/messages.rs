//! The messages of etcd's v3 API that a node uses, in the JSON form of etcd's gRPC gateway.
//!
//! The gateway leaves out every field that is zero or empty, so all of a response's have defaults.

use anyhow::{anyhow, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A request, which says where it is posted and what comes back.
pub(super) trait Request: Serialize {
    /// Below `/v3/`.
    const PATH: &'static str;
    type Response: DeserializeOwned;
}

macro_rules! requests {
    ($($request:ty => $path:literal, $response:ty;)*) => {$(
        impl Request for $request {
            const PATH: &'static str = $path;
            type Response = $response;
        }
    )*};
}

requests! {
    Authenticate<'_> => "auth/authenticate", Authenticated;
    Range => "kv/range", RangeResponse;
    Txn => "kv/txn", TxnResponse;
    LeaseGrant => "lease/grant", Lease;
    LeaseKeepAlive => "lease/keepalive", Streamed<Lease>;
    LeaseRevoke => "lease/revoke", Empty;
    WatchRequest => "watch", Streamed<WatchResponse>;
}

#[derive(Serialize)]
pub(super) struct Authenticate<'a> {
    pub name: &'a str,
    pub password: &'a str,
}

#[derive(Deserialize)]
pub(super) struct Authenticated {
    pub token: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Range {
    pub key: Base64,
    pub range_end: Base64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct RangeResponse {
    pub header: Header,
    pub kvs: Vec<KeyValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Header {
    pub revision: Int64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct KeyValue {
    pub key: Base64,
    pub value: Base64,
    pub mod_revision: Int64,
}

#[derive(Serialize)]
pub(super) struct Txn {
    pub compare: [Compare; 1],
    pub success: Vec<Operation>,
}

#[derive(Serialize)]
pub(super) struct Compare {
    key: Base64,
    target: &'static str,
    result: &'static str,
    mod_revision: Int64,
}

impl Compare {
    /// Holds if the key was last changed at this revision.
    pub fn unchanged_since(key: Base64, revision: i64) -> Self {
        Self { key, target: "MOD", result: "EQUAL", mod_revision: Int64(revision) }
    }
}

#[derive(Serialize)]
pub(super) enum Operation {
    #[serde(rename = "request_put")]
    Put { key: Base64, value: Base64, lease: Int64 },
    #[serde(rename = "request_delete_range")]
    Delete { key: Base64 },
}

#[derive(Deserialize)]
pub(super) struct TxnResponse {
    #[serde(default)]
    pub succeeded: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub(super) struct LeaseGrant {
    pub ttl: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub(super) struct LeaseKeepAlive {
    pub id: Int64,
}

#[derive(Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub(super) struct LeaseRevoke {
    pub id: Int64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "UPPERCASE")]
pub(super) struct Lease {
    pub id: Int64,
    pub ttl: Int64,
}

#[derive(Serialize)]
pub(super) enum WatchRequest {
    #[serde(rename = "create_request")]
    Create { key: Base64, range_end: Base64, start_revision: Int64 },
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct WatchResponse {
    pub canceled: bool,
    pub events: Vec<Event>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Event {
    #[serde(rename = "type")]
    pub kind: EventKind,
    pub kv: KeyValue,
}

#[derive(Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(super) enum EventKind {
    #[default]
    Put,
    Delete,
}

/// One line of a streaming call's response.
#[derive(Deserialize)]
pub(super) struct Streamed<T> {
    #[serde(default)]
    pub result: T,
}

#[derive(Deserialize)]
pub(super) struct Empty {}

/// A response, or an error. Where the error's text is depends on etcd's version and on the call.
#[derive(Deserialize)]
struct Envelope<T> {
    error: Option<Failure>,
    message: Option<String>,
    #[serde(flatten)]
    response: T,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Failure {
    Text(String),
    Status { message: String },
}

/// Fails with etcd's own message if the body has one.
pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> anyhow::Result<T> {
    // The library's message could quote a tenant's secret.
    let Envelope { error, message, response } = serde_json::from_slice(body).map_err(|error| {
        anyhow!(match error.is_data() {
            true => "its answer is not etcd's",
            false =>
                "its answer is not JSON; it must be etcd 3.4 or later, with its gRPC gateway on",
        })
    })?;
    match (error, message) {
        (Some(Failure::Status { message }), _)
        | (_, Some(message))
        | (Some(Failure::Text(message)), None) => bail!("{}", message.escape_debug()),
        (None, None) => Ok(response),
    }
}

/// The gateway writes 64-bit numbers as text.
#[derive(Clone, Copy, Default)]
pub(super) struct Int64(pub i64);

impl Serialize for Int64 {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for Int64 {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Form {
            Text(String),
            Number(i64),
        }
        match Form::deserialize(input)? {
            Form::Text(text) => text.parse().map(Self).map_err(D::Error::custom),
            Form::Number(number) => Ok(Self(number)),
        }
    }
}

/// The gateway writes keys and values in Base64.
#[derive(Default)]
pub(super) struct Base64(pub Vec<u8>);

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(input)?).map(Self).map_err(D::Error::custom)
    }
}
