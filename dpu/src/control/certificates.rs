//! Reads the node's TLS files again when they change. Connections that are open stay so.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use kvdock_links::tls::{self, ServerConfig};

use super::plane::Plane;
use crate::config::TlsFiles;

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
        if plane.admin_tls.replace(Some(for_admin)).is_some() {
            tracing::info!("certificate reloaded");
        }
        Ok(())
    }
}
