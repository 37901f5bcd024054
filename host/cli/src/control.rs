//! Requests to the control planes of a node, or of a fleet's nodes.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, ensure};
use kvdock::control::ControlConnection;
use kvdock::router::unexpected;
use kvdock::{Error, Options};
use kvdock_fleet::Member;
use kvdock_fleet::admin::{Answer, MAX_ANSWER, Request, Status};
use kvdock_proto::Message;
use serde::de::DeserializeOwned;

use crate::node::at_node;

/// A node's own word that it will not do what was asked.
#[derive(Debug)]
pub struct Declined(String);

impl std::fmt::Display for Declined {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.chars().try_for_each(|c| {
            if c.is_control() { write!(f, "{}", c.escape_debug()) } else { write!(f, "{c}") }
        })
    }
}

impl std::error::Error for Declined {}

#[derive(Debug)]
pub struct Control {
    pub options: Options,
    /// Of the node that gave `status`.
    address: String,
    pub status: Status,
}

impl Control {
    /// Takes the first of the given nodes that answers.
    pub fn open(options: Options) -> anyhow::Result<Self> {
        let seeds = options.seeds();
        Self::open_at(options, seeds)
    }

    /// Reads the status again, from any node that it knows of.
    pub fn reopen(&self) -> anyhow::Result<Self> {
        let members = self.status.table.members.iter().map(|member| member.address.clone());
        Self::open_at(
            self.options.clone(),
            [self.address.clone()].into_iter().chain(members).collect(),
        )
    }

    fn open_at(options: Options, addresses: Vec<String>) -> anyhow::Result<Self> {
        let mut first_error = None;
        for address in addresses {
            match ask(&options, &address, &Request::Status) {
                Ok(status) => return Ok(Self { options, address, status }),
                Err(error) => drop(first_error.get_or_insert(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| anyhow!("no node is named; pass --server")))
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> anyhow::Result<T> {
        ask(&self.options, &self.address, request)
    }

    /// By name, the answer of every node of the table. With no table, hosts spread their blocks over
    /// the nodes that they are given, so it is those.
    pub fn ask_each<T: DeserializeOwned + Send>(
        &self,
        request: &Request,
    ) -> Vec<(String, anyhow::Result<T>)> {
        self.ask_each_for(|_| request.clone())
    }

    /// The same, but it fails if no node answers.
    pub fn ask_any<T: DeserializeOwned + Send>(
        &self,
        request: &Request,
    ) -> anyhow::Result<Vec<(String, anyhow::Result<T>)>> {
        let mut answers = self.ask_each(request);
        if answers.iter().all(|(_, answer)| answer.is_err()) {
            answers.remove(0).1?;
        }
        Ok(answers)
    }

    /// As [`Self::ask_each`], with a request for each name.
    pub fn ask_each_for<T: DeserializeOwned + Send>(
        &self,
        request: impl Fn(&str) -> Request + Sync,
    ) -> Vec<(String, anyhow::Result<T>)> {
        let Status { node, table, .. } = &self.status;
        let seeds = self.options.seeds();
        let listed = table.members.iter().map(|one| (&one.name, &one.address, one.is_down));
        let members: Vec<_> = match seeds.len() {
            _ if !table.members.is_empty() => listed.collect(),
            1 => return vec![(node.clone(), self.ask(&request(node)))],
            _ => seeds.iter().map(|seed| (seed, seed, false)).collect(),
        };
        let ask_member = |(name, address, is_down): (&String, &String, bool)| match () {
            () if name == node => self.ask(&request(name)),
            () if is_down => Err(anyhow!("it is down")),
            () => ask(&self.options, address, &request(name)),
        };
        let names = members.iter().map(|(name, ..)| (*name).clone());
        names.zip(at_once(&members, ask_member)).collect()
    }

    /// By name, what each member says at the address that hosts are given for it.
    pub fn probe_members(&self) -> BTreeMap<String, anyhow::Result<Status>> {
        let members: Vec<_> = self.status.table.members.iter().filter(|one| !one.is_down).collect();
        let probe = |Member { name, address, .. }: &Member| {
            let status: Status = ask(&self.options, address, &Request::Status)?;
            ensure!(status.node == *name, "the node at {address:?} is {:?}", status.node);
            status.obstacle.clone().map_or(Ok(status), |obstacle| Err(Declined(obstacle).into()))
        };
        members.iter().map(|member| member.name.clone()).zip(at_once(&members, probe)).collect()
    }
}

fn at_once<M: Copy + Send, T: Send>(
    members: &[M],
    ask: impl Fn(M) -> anyhow::Result<T> + Sync,
) -> Vec<anyhow::Result<T>> {
    let ask = &ask;
    std::thread::scope(|scope| {
        let start = |&member| std::thread::Builder::new().spawn_scoped(scope, move || ask(member));
        let asking: Vec<_> = members.iter().map(start).collect();
        let answers = asking.into_iter().map(|thread| {
            let thread = thread.context("cannot start a thread")?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        answers.collect()
    })
}

fn ask<T: DeserializeOwned>(
    options: &Options,
    address: &str,
    request: &Request,
) -> anyhow::Result<T> {
    let request = serde_json::to_vec(request)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let answer = runtime.block_on(async {
        let answer = tokio::time::timeout(options.timeout, send(options, address, &request));
        answer.await.unwrap_or(Err(Error::TimedOut))
    });
    let answer: Answer<T> = serde_json::from_slice(
        &answer.map_err(|error| at_node(address, error))?,
    )
    .with_context(|| format!("the answer of node {address:?} is not understood; upgrade kvdock"))?;
    Ok(answer.map_err(Declined)?)
}

/// Gives the text of the answer.
async fn send(options: &Options, address: &str, request: &[u8]) -> Result<Vec<u8>, Error> {
    let mut control = ControlConnection::open(options, options.token.clone(), address).await?;
    let (mut frames, mut answer) = (Vec::new(), Vec::new());
    Message::encode_text(request, &mut frames);
    control.send(&frames).await?;
    while answer.len() <= MAX_ANSWER {
        match Message::decode(&control.receive().await?, &mut Vec::new()) {
            Ok(Message::Text([])) => return Ok(answer),
            Ok(Message::Text(piece)) => answer.extend_from_slice(piece),
            Ok(other) => return Err(unexpected(other)),
            Err(error) => return Err(Error::Protocol(error.to_string())),
        }
    }
    Err(Error::Protocol("it is too long".into()))
}
