//! A real S3 server on loopback, with one bucket.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::Duration;

use kvdock_cold::Bucket;
use kvdock_dpu::S3;
use kvdock_dpu::config::ColdSettings;
use tempfile::TempDir;

use super::node::{Process, free_address};
use super::wait_until;

pub const SECRET: &str = "not-a-real-secret";

pub struct Minio {
    pub process: Process,
    pub endpoint: String,
    dir: TempDir,
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

impl Minio {
    pub fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(dir.path().join("data/bucket")).unwrap();
        let credentials = format!(
            "\u{feff}[default]\r\nAWS_Access_Key_Id = tester\r\n\r\naws_secret_access_key={SECRET}\r\n"
        );
        std::fs::write(dir.path().join("credentials"), credentials).unwrap();
        let address = free_address();
        let mut command = Command::new("minio");
        command.args(["server", "--quiet", "--address", &address, "--certs-dir", "certs", "data"]);
        command.envs([("MINIO_ROOT_USER", "tester"), ("MINIO_ROOT_PASSWORD", SECRET)]);
        command.envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off")]).current_dir(dir.path());
        let minio = Self {
            process: Process::spawn(&mut command),
            endpoint: format!("http://{address}"),
            dir,
        };
        wait_until("the server answers", || block_on(minio.bucket().list()).is_ok());
        minio
    }

    /// One whose every answer takes a twentieth of a second, as a distant service's does.
    pub fn start_distant() -> Self {
        let (mut minio, listener) = (Self::start(), TcpListener::bind("127.0.0.1:0").unwrap());
        let own = format!("http://{}", listener.local_addr().unwrap());
        let target = std::mem::replace(&mut minio.endpoint, own).replace("http://", "");
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&target) else { return };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || {
                        let mut bytes = vec![0; 1 << 20];
                        while let Ok(length @ 1..) = from.read(&mut bytes) {
                            thread::sleep(Duration::from_millis(25));
                            _ = to.write_all(&bytes[..length]);
                        }
                        _ = to.shutdown(Shutdown::Both);
                    });
                }
            }
        });
        minio
    }

    fn credentials(&self) -> PathBuf {
        self.dir.path().join("credentials")
    }

    /// A client for one runtime.
    pub fn bucket(&self) -> S3 {
        let settings = ColdSettings {
            url: "s3://bucket/some/prefix".into(),
            endpoint: Some(self.endpoint.clone()),
            region: None,
            credentials_file: self.credentials(),
            keep: None,
            retention: None,
            max_blocks: None,
        };
        S3::new(&settings).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        block_on(self.bucket().list()).unwrap().into_iter().map(|(name, _)| name).collect()
    }

    /// An object that is deleted meanwhile is left out.
    pub fn objects(&self) -> Vec<Vec<u8>> {
        let read = |name: &String| block_on(self.bucket().read(name)).unwrap();
        self.names().iter().filter_map(read).map(|(bytes, _)| bytes.into()).collect()
    }

    pub fn put(&self, name: &str, bytes: Vec<u8>) {
        block_on(self.bucket().put(name, bytes.into())).unwrap();
    }

    /// The flag for a config file with this bucket and `more` lines.
    pub fn flag(&self, more: &str) -> String {
        let (endpoint, path) =
            (&self.endpoint, self.dir.path().join(format!("{}.toml", fastrand::u64(..))));
        let table = format!(
            "[cold]\nurl = 's3://bucket/some/prefix/'\nendpoint = '{endpoint}'\ncredentials_file = 'credentials'\n"
        );
        std::fs::write(&path, table + more).unwrap();
        format!("--config {}", path.display())
    }
}
