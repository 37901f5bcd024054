//! A real S3 server on loopback, with one bucket.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use kvdock_cold::Bucket;
use kvdock_dpu::S3;
use kvdock_dpu::config::ColdSettings;
use tempfile::TempDir;

use super::node::{Process, Ran, free_address, kvdock};
use super::{http, wait_until};

pub const SECRET: &str = "not-a-real-secret";
const CA: &str = "certs/ca.pem";

pub struct S3Server {
    pub process: Process,
    pub endpoint: String,
    dir: TempDir,
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

impl S3Server {
    /// MinIO, over HTTP.
    pub fn start() -> Self {
        let (dir, address) = (tempfile::tempdir().unwrap(), free_address());
        Self::wait_for(minio(dir.path(), &address), format!("http://{address}"), dir)
    }

    /// MinIO, over HTTPS and under a name, so that a bucket can be a host's too.
    pub fn start_with_tls() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let certs = make_certificates(dir.path()).with_file_name("");
        std::fs::rename(certs.join("node.pem"), certs.join("public.crt")).unwrap();
        std::fs::rename(certs.join("node.key"), certs.join("private.key")).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let endpoint = format!("https://s3.localhost:{}", address.port());
        Self::wait_for(minio(dir.path(), &address.to_string()), endpoint, dir)
    }

    pub fn start_seaweedfs() -> Self {
        let (dir, address) = (tempfile::tempdir().unwrap(), free_address());
        let ip = address.split(':').next().unwrap();
        let keys = serde_json::json!([{"accessKey": "tester", "secretKey": SECRET}]);
        let users = serde_json::json!({"identities": [{"name": "t", "credentials": keys, "actions": ["Admin"]}]});
        std::fs::write(dir.path().join("users.json"), users.to_string()).unwrap();
        let flags = format!(
            "server -dir . -ip {ip} -ip.bind {ip} -s3 -s3.config users.json -s3.port.iceberg 0 \
             -master.telemetry=false -master.volumeSizeLimitMB 64 -volume.max 32"
        );
        let process =
            Process::spawn(Command::new("weed").args(flags.split(' ')).current_dir(dir.path()));
        wait_until("the bucket is made", || {
            let made = http(&format!("{ip}:8888"), "POST /buckets/bucket/", "");
            made.is_some_and(|(status, _)| status < 300)
        });
        Self::wait_for(process, format!("http://{ip}:8333"), dir)
    }

    fn wait_for(process: Process, endpoint: String, dir: TempDir) -> Self {
        let credentials = format!(
            "\u{feff}[default]\r\nAWS_Access_Key_Id = tester\r\n\r\naws_secret_access_key={SECRET}\r\n"
        );
        std::fs::write(dir.path().join("credentials"), credentials).unwrap();
        let server = Self { process, endpoint, dir };
        wait_until("the server answers", || block_on(server.bucket().list()).is_ok());
        server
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

    pub fn settings(&self) -> ColdSettings {
        ColdSettings {
            url: "s3://bucket/some/prefix".into(),
            endpoint: Some(self.endpoint.clone()),
            credentials_file: Some(self.dir.path().join("credentials")),
            ca_file: Some(self.dir.path().join(CA)).filter(|path| path.exists()),
            ..ColdSettings::default()
        }
    }

    /// A client for one runtime.
    pub fn bucket(&self) -> S3 {
        S3::new(&self.settings()).unwrap()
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
        let ca = self.settings().ca_file.map(|_| format!("ca_file = '{CA}'\n"));
        std::fs::write(&path, table + &ca.unwrap_or_default() + more).unwrap();
        format!("--config {}", path.display())
    }
}

/// For `s3.localhost` and its buckets. Gives the path of their CA.
pub fn make_certificates(dir: &Path) -> PathBuf {
    let mut command = kvdock("--json tls init certs --host s3.localhost,*.s3.localhost");
    Ran::of(command.current_dir(dir)).json(0);
    dir.join(CA)
}

fn minio(dir: &Path, address: &str) -> Process {
    std::fs::create_dir_all(dir.join("data/bucket")).unwrap();
    let mut command = Command::new("minio");
    command.args(["server", "--quiet", "--address", address, "--certs-dir", "certs", "data"]);
    command.envs([("MINIO_ROOT_USER", "tester"), ("MINIO_ROOT_PASSWORD", SECRET)]);
    command.envs([
        ("MINIO_BROWSER", "off"),
        ("MINIO_UPDATE", "off"),
        ("MINIO_DOMAIN", "s3.localhost"),
    ]);
    Process::spawn(command.current_dir(dir))
}
