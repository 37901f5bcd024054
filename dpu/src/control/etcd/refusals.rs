//! Says why etcd has refused a call. For faults in its certificates, etcd's own words do not.

use anyhow::anyhow;
use reqwest::StatusCode;
use reqwest::tls::TlsInfo;

use super::messages::{Empty, parse};
use crate::config::EtcdSettings;

/// Under `--client-cert-auth`, the gateway is a client of its own server.
const GATEWAY: &str = "etcd's JSON gateway connects to etcd with etcd's own certificate";

pub(super) fn of_connection(error: reqwest::Error, settings: &EtcdSettings) -> anyhow::Error {
    let error = anyhow::Error::from(error.without_url());
    let text = format!("{error:#}");
    let alert = text.split_once("received fatal alert: ").map_or("", |(_, alert)| alert);
    error.context(match &settings.own {
        _ if alert.starts_with("ProtocolVersion") => "etcd must allow TLS 1.3",
        _ if text.contains("UnknownIssuer") => "--etcd-ca is not the CA of etcd's certificate",
        _ if alert.is_empty() => "the connection failed",
        None => "etcd wants a client certificate; pass --etcd-cert and --etcd-key",
        Some(_) => {
            "etcd refuses --etcd-cert, which must be current, allow clientAuth and come from etcd's --trusted-ca-file"
        }
    })
}

pub(super) fn of_request(status: StatusCode, body: &[u8], tls: Option<&TlsInfo>) -> anyhow::Error {
    if body.starts_with(b"CommonName of client") {
        return anyhow!(
            "with authentication on, etcd's JSON gateway refuses a client certificate that has a \
             common name; give --etcd-cert one without, and pass --etcd-user-file"
        );
    }
    let said = parse::<Empty>(body).err().map(|why| format!(": {why}")).unwrap_or_default();
    // The server's own troubles, such as having no leader, come with its name.
    let is_gateways = status == StatusCode::SERVICE_UNAVAILABLE && !said.contains("etcdserver:");
    let hint = match tls.and_then(TlsInfo::peer_certificate).filter(|_| is_gateways) {
        None => String::new(),
        Some(der) if lacks_client_auth(der) => format!(
            "; {GATEWAY}, which lacks the extended key usage clientAuth; issue it with serverAuth and clientAuth"
        ),
        Some(_) => format!("; {GATEWAY}, so if this lasts, add its CA to etcd's --trusted-ca-file"),
    };
    anyhow!("it answered {status}{said}{hint}")
}

fn lacks_client_auth(der: &[u8]) -> bool {
    x509_parser::parse_x509_certificate(der).is_ok_and(|(_, certificate)| {
        let usage = certificate.extended_key_usage().ok().flatten();
        usage.is_some_and(|usage| !usage.value.client_auth && !usage.value.any)
    })
}
