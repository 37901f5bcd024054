//! Reads certificates and keys from PEM files.

use std::fmt::Display;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{CipherSuite, ClientConfig, RootCertStore, ServerConfig};

const MAX_FILE_LEN: u64 = 1 << 20;

/// A certificate chain, and its private key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyPair {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl KeyPair {
    fn read(&self) -> io::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        // The library's own message could quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(read(&self.key)?.as_bytes());
        let key =
            key.map_err(|_| unusable(&self.key, "it has no unencrypted private key in PEM form"))?;
        Ok((certificates(&self.certificate)?, key))
    }
}

/// ring lacks post-quantum key exchange, but builds in seconds with no more than a C compiler.
pub fn provider() -> CryptoProvider {
    #[allow(deprecated)]
    let mut provider = rustls::crypto::ring::default_provider();
    // It has ten rounds to AES-256's fourteen, and the key exchange is no stronger.
    provider.cipher_suites.sort_by_key(|own| own.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider
}

/// Trusts only the certificates in `ca`.
pub fn client_config(ca: &Path, own: Option<&KeyPair>) -> io::Result<ClientConfig> {
    let builder =
        ClientConfig::builder_with_provider(provider().into()).with_protocol_versions(&[&TLS13]);
    let builder = builder.map_err(io::Error::other)?.with_root_certificates(roots(ca)?);
    let mut config = match own {
        Some(own) => {
            let (chain, key) = own.read()?;
            builder.with_client_auth_cert(chain, key).map_err(|error| unusable(&own.key, error))?
        }
        None => builder.with_no_client_auth(),
    };
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// With `client_ca`, a host must show a certificate of that CA.
pub fn server_config(own: &KeyPair, client_ca: Option<&Path>) -> io::Result<Arc<ServerConfig>> {
    let verifier = match client_ca {
        Some(ca) => {
            WebPkiClientVerifier::builder_with_provider(roots(ca)?.into(), provider().into())
                .build()
                .map_err(|error| unusable(ca, error))?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let builder =
        ServerConfig::builder_with_provider(provider().into()).with_protocol_versions(&[&TLS13]);
    let (builder, (chain, key)) = (builder.map_err(io::Error::other)?, own.read()?);
    let config = builder.with_client_cert_verifier(verifier).with_single_cert(chain, key);
    let mut config = config.map_err(|error| unusable(&own.key, error))?;
    // A resumed session would outlive a change of CA.
    config.send_tls13_tickets = 0;
    Ok(config.into())
}

fn roots(path: &Path) -> io::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
        roots.add(certificate).map_err(|error| unusable(path, error))?;
    }
    Ok(roots)
}

fn certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let found: Option<Vec<_>> =
        CertificateDer::pem_slice_iter(read(path)?.as_bytes()).map(Result::ok).collect();
    found
        .filter(|found| !found.is_empty())
        .ok_or_else(|| unusable(path, "it has no certificate in PEM form"))
}

fn read(path: &Path) -> io::Result<impl Deref<Target = String>> {
    kvdock_text::read(path, MAX_FILE_LEN).map_err(|error| unusable(path, error))
}

fn unusable(path: &Path, cause: impl Display) -> io::Error {
    io::Error::other(format!("cannot use {path:?} for TLS: {cause}"))
}
