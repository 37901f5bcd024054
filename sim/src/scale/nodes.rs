//! Real nodes that share a routes file.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use kvdock::Token;
use kvdock_proto::{Route, Routes};
use tempfile::TempDir;

use crate::own_node::OwnNode;

#[derive(Debug)]
pub struct Nodes {
    pub token: Token,
    pub routes: Routes,
    program: Option<PathBuf>,
    directory: TempDir,
    running: Vec<OwnNode>,
}

impl Nodes {
    /// One node, at epoch 1.
    pub fn start(program: Option<PathBuf>) -> anyhow::Result<Self> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret)
            .map_err(|error| anyhow::anyhow!("no random bytes: {error}"))?;
        let (token, directory) = (Token::new("default", secret)?, tempfile::tempdir()?);
        let mut nodes =
            Self { token, routes: Routes::default(), program, directory, running: Vec::new() };
        // The file must name it before it starts. On an address of its own, its port stays free.
        let own =
            format!("127.{}.{}.{}:0", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
        let address = TcpListener::bind(own)?.local_addr()?.to_string();
        nodes.publish(std::slice::from_ref(&address))?;
        nodes.add(&address).map(|()| nodes)
    }

    /// Starts nodes outside the table until there are `count`, and gives every node's address.
    pub fn start_spares(&mut self, count: usize) -> anyhow::Result<Vec<String>> {
        (self.running.len()..count).try_for_each(|_| self.add("127.0.0.1:0"))?;
        Ok(self.running.iter().map(|node| node.address.clone()).collect())
    }

    /// Under the next epoch.
    pub fn publish(&mut self, addresses: &[String]) -> anyhow::Result<()> {
        let route = |(at, address): (usize, &String)| Route {
            name: name(at),
            address: address.clone(),
            weight: 1,
            is_down: false,
        };
        self.routes = Routes {
            epoch: self.routes.epoch + 1,
            nodes: addresses.iter().enumerate().map(route).collect(),
            ..Routes::default()
        };
        let entry = |route: &Route| {
            format!("[[node]]\nname = {:?}\naddress = {:?}\n", route.name, route.address)
        };
        let entries: String = self.routes.nodes.iter().map(entry).collect();
        let draft = self.directory.path().join("draft");
        fs::write(&draft, format!("epoch = {}\n{entries}", self.routes.epoch))?;
        Ok(fs::rename(draft, self.file())?)
    }

    fn add(&mut self, address: &str) -> anyhow::Result<()> {
        let directory = tempfile::tempdir()?;
        let mut token = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(directory.path().join("token"))?;
        token.write_all(self.token.to_file_contents().as_bytes())?;
        let flags = [
            format!("--listen={address}"),
            format!("--name={}", name(self.running.len())),
            format!("--routes={}", self.file().display()),
            "--memory=160MiB".into(),
        ];
        self.running.push(OwnNode::start(self.program.as_deref(), directory, &flags)?);
        Ok(())
    }

    fn file(&self) -> PathBuf {
        self.directory.path().join("routes.toml")
    }
}

fn name(at: usize) -> String {
    format!("node-{}", at + 1)
}
