//! A member of a real etcd, which as a rule is the only one.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::node::{Process, free_address};
use super::{http, wait_until};

pub struct Etcd {
    pub process: Process,
    pub address: String,
    pub dir: TempDir,
    flags: String,
}

impl Etcd {
    pub fn start() -> Self {
        Self::start_at(&free_address(), "")
    }

    pub fn start_at(address: &str, flags: &str) -> Self {
        let peer = format!("http://{}", free_address());
        let alone = format!(
            "--initial-cluster default={peer} --heartbeat-interval 20 --election-timeout 200"
        );
        let etcd = Self::spawn(address, &peer, &format!("{alone} {flags}"));
        etcd.wait();
        etcd
    }

    /// Three members, with etcd's own timeouts.
    pub fn start_cluster() -> [Self; 3] {
        let peers = [(); 3].map(|()| format!("http://{}", free_address()));
        let all = [0, 1, 2].map(|n| format!("m{n}={}", peers[n])).join(",");
        let flags = |n| format!("--name m{n} --initial-cluster {all}");
        let members = [0, 1, 2].map(|n| Self::spawn(&free_address(), &peers[n], &flags(n)));
        members.iter().for_each(Self::wait);
        members
    }

    fn spawn(address: &str, peer: &str, flags: &str) -> Self {
        let scheme = if flags.contains("--cert-file") { "https" } else { "http" };
        let (own, dir) = (format!("{scheme}://{address}"), tempfile::tempdir().unwrap());
        let flags = format!(
            "--data-dir data --listen-client-urls {own} --advertise-client-urls {own} \
             --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} {flags}"
        );
        Self { process: run(&dir, &flags), address: address.into(), dir, flags }
    }

    fn wait(&self) {
        wait_until("etcd listens", || std::net::TcpStream::connect(&self.address).is_ok());
        self.process.logged("ready to serve client requests");
    }

    pub fn is_leader(&self) -> bool {
        let status = self.call("maintenance/status", serde_json::json!({}));
        status["leader"] == status["header"]["member_id"]
    }

    pub fn restart(&mut self) {
        self.process.kill();
        self.process = run(&self.dir, &self.flags);
        self.wait();
    }

    #[track_caller]
    pub fn call(&self, path: &str, request: Value) -> Value {
        let (status, answer) =
            http(&self.address, &format!("POST /v3/{path}"), &request.to_string()).unwrap();
        assert_eq!(status, 200, "{answer}");
        serde_json::from_str(&answer).unwrap()
    }
}

fn run(dir: &TempDir, flags: &str) -> Process {
    Process::spawn(Command::new("etcd").args(flags.split_whitespace()).current_dir(dir.path()))
}
