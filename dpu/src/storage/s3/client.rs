//! The HTTP client for the bucket and for the services that give its credentials.

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use object_store::ClientOptions;
use object_store::client::{HttpClient, HttpConnector};
use reqwest::{Certificate, Client, Url};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CA_FILE_LEN: u64 = 1 << 20;

/// Keeps the library from making its own client, which would follow a proxy from the environment.
#[derive(Debug)]
pub(super) struct Connector(pub HttpClient);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.0.clone())
    }
}

/// A client for one service. With no `ca`, it trusts the machine's certificates.
pub(super) fn for_service(
    url: &Url,
    ca: Option<&Path>,
    timeout: Duration,
) -> anyhow::Result<Client> {
    // This fails only if there is a provider already.
    let _ = kvdock_links::tls::provider().install_default();
    let mut client = Client::builder().no_proxy().http1_only();
    client = client.redirect(reqwest::redirect::Policy::none());
    client = client.connect_timeout(CONNECT_TIMEOUT).timeout(timeout);
    // RFC 6761 keeps these names for loopback, but many resolvers send them to a name server.
    if let Some(name) = url.domain().filter(|name| name.ends_with(".localhost")) {
        client = client.resolve(name, (Ipv4Addr::LOCALHOST, 0).into());
    }
    match ca {
        // Such a machine need have no certificates.
        _ if url.scheme() == "http" => Ok(client.tls_certs_only([]).build()?),
        Some(ca) => read_ca(ca)
            .and_then(|roots| Ok(client.tls_certs_only(roots).build()?))
            .with_context(|| format!("cold.ca_file {ca:?}")),
        None => client.build().context("install ca-certificates, or set cold.ca_file"),
    }
}

fn read_ca(path: &Path) -> anyhow::Result<Vec<Certificate>> {
    let text = kvdock_text::read(path, MAX_CA_FILE_LEN)?;
    let roots = Certificate::from_pem_bundle(text.as_bytes()).unwrap_or_default();
    ensure!(!roots.is_empty(), "it has no certificate in PEM form");
    Ok(roots)
}
