//! Reads the node's TLS files again when they change, and says when its certificates end.
//! Connections that are open stay so.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use kvdock_links::tls::{self, ServerConfig};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;

use super::plane::Plane;
use crate::config::TlsFiles;

const MAX_FILE_LEN: u64 = 1 << 20;

/// By a file's setting, when the first of its certificates ends, in seconds since 1970.
pub(super) type Ends = Vec<(&'static str, u64)>;

/// A file's inode, length and time of change.
type Stamp = Option<(u64, u64, i64, i64)>;

#[derive(Debug)]
pub(super) struct Certificates {
    files: Option<TlsFiles>,
    tried: Vec<Stamp>,
}

impl Certificates {
    pub fn new(files: Option<TlsFiles>) -> Self {
        Self { files, tried: Vec::new() }
    }

    pub fn refresh(&mut self, plane: &Plane) -> io::Result<()> {
        let Some(TlsFiles { own, client_ca }) = &self.files else { return Ok(()) };
        let paths = [&own.certificate, &own.key].into_iter().chain(client_ca);
        let stamp =
            |file: std::fs::Metadata| (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
        let stamps: Vec<Stamp> = paths.map(|path| path.metadata().ok().map(stamp)).collect();
        if std::mem::replace(&mut self.tried, stamps) == self.tried {
            return Ok(());
        }
        let for_hosts = tls::server_config(own, client_ca.as_deref())?;
        // A probe or a scraper has no certificate, and can change nothing.
        let for_admin: Arc<ServerConfig> = tls::server_config(own, None)?;
        plane.auth_table.lock().tls = Some(for_hosts);
        plane.tls_ends.replace(read_ends([
            ("tls_cert", Some(&own.certificate)),
            ("tls_client_ca", client_ca.as_ref()),
        ]));
        if plane.admin_tls.replace(Some(for_admin)).is_some() {
            tracing::info!("certificate reloaded");
        }
        Ok(())
    }
}

/// etcd's files are read for each new connection, so it is the present ones that count.
pub(super) fn ends(plane: &Plane) -> Ends {
    let etcd = plane.etcd.as_ref().map(|etcd| &etcd.settings);
    let for_etcd = read_ends([
        ("etcd_cert", etcd.and_then(|etcd| Some(&etcd.own.as_ref()?.certificate))),
        ("etcd_ca", etcd.and_then(|etcd| etcd.ca.as_ref())),
    ]);
    [plane.tls_ends.borrow().clone(), for_etcd].concat()
}

fn read_ends(files: [(&'static str, Option<&PathBuf>); 2]) -> Ends {
    let end = |der: CertificateDer<'_>| {
        let seconds =
            x509_parser::parse_x509_certificate(&der).ok()?.1.validity().not_after.timestamp();
        Some(seconds.try_into().unwrap_or(0))
    };
    let first_end = |(setting, path): (_, Option<&PathBuf>)| {
        let text = kvdock_text::read(path?, MAX_FILE_LEN).ok()?;
        let all = CertificateDer::pem_slice_iter(text.as_bytes()).map_while(Result::ok);
        Some((setting, all.filter_map(end).min()?))
    };
    files.into_iter().filter_map(first_end).collect()
}
