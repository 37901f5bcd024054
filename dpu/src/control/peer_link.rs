//! Connections to another node's control plane.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use kvdock_fleet::admin::{Answer, MAX_ANSWER, Request};
use kvdock_links::tls;
use kvdock_proto::handshake::{HandshakeError, HostHandshake};
use kvdock_proto::{CONTROL_SHARD, Header, Limits, Message, RefusalCode, Token};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::config::Security;

/// Hosts wait a second for a node that is behind.
const TIMEOUT: Duration = Duration::from_millis(700);

pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Socket for S {}

pub(super) type Link = Box<dyn Socket>;

#[derive(Debug)]
pub(super) enum Failure {
    /// It does not take the token.
    Refused,
    Other(anyhow::Error),
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Refused => f.write_str(RefusalCode::BadToken.name()),
            Self::Other(error) => write!(f, "{}", format!("{error:#}").escape_debug()),
        }
    }
}

pub(super) async fn ask<T: DeserializeOwned>(
    security: &Security,
    token: Token,
    address: &str,
    request: &Request,
) -> Result<T, Failure> {
    let asked = tokio::time::timeout(TIMEOUT, converse(security, token, address, request)).await;
    let answer = asked.unwrap_or_else(|_| Err(anyhow!("it did not answer in time")));
    let answer = answer
        .and_then(|text| serde_json::from_slice::<Answer<T>>(&text)?.map_err(|why| anyhow!(why)));
    answer.map_err(|error| match error.downcast_ref() {
        Some(HandshakeError::Refused(why)) if why.code == RefusalCode::BadToken => Failure::Refused,
        _ => Failure::Other(error.context(address.to_owned())),
    })
}

/// A control connection whose handshake is over.
pub(super) async fn open(security: &Security, token: Token, address: &str) -> anyhow::Result<Link> {
    let (mut socket, mut nonce, mut out) = (dial(security, address).await?, [0; 32], Vec::new());
    getrandom::fill(&mut nonce)?;
    let mut handshake =
        HostHandshake::start(token, CONTROL_SHARD, Limits::WIDEST, None, nonce, &mut out);
    while !out.is_empty() {
        socket.write_all(&std::mem::take(&mut out)).await?;
        handshake.handle_frame(&receive(&mut socket).await?, &mut out)?;
    }
    Ok(socket)
}

async fn dial(security: &Security, address: &str) -> anyhow::Result<Link> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let Some(files) = security.tls.as_ref().filter(|_| !security.takes_plain()) else {
        return Ok(Box::new(socket));
    };
    // As `kvdock tls init` lays them out.
    let ca =
        files.client_ca.clone().unwrap_or_else(|| files.own.certificate.with_file_name("ca.pem"));
    let config = tls::client_config(&ca, files.client_ca.as_ref().map(|_| &files.own))?;
    let host = address.rsplit_once(':').context("it has no port")?.0.trim_matches(['[', ']']);
    let socket = TlsConnector::from(std::sync::Arc::new(config))
        .connect(host.to_owned().try_into()?, socket)
        .await?;
    Ok(Box::new(socket))
}

async fn converse(
    security: &Security,
    token: Token,
    address: &str,
    request: &Request,
) -> anyhow::Result<Vec<u8>> {
    let (mut socket, mut out, mut answer) =
        (open(security, token, address).await?, Vec::new(), Vec::new());
    Message::encode_text(&serde_json::to_vec(request)?, &mut out);
    socket.write_all(&out).await?;
    loop {
        match Message::decode(&receive(&mut socket).await?, &mut Vec::new())? {
            Message::Text([]) => return Ok(answer),
            Message::Text(piece) => answer.extend_from_slice(piece),
            _ => bail!("it is not an answer"),
        }
        ensure!(answer.len() <= MAX_ANSWER, "its answer is too long");
    }
}

pub(super) async fn receive(socket: &mut Link) -> anyhow::Result<Vec<u8>> {
    socket.flush().await?;
    let mut frame = Vec::new();
    while let (had, wanted) = (frame.len(), Header::bytes_wanted(&frame)?)
        && had < wanted
    {
        frame.resize(wanted, 0);
        socket.read_exact(&mut frame[had..]).await?;
    }
    Ok(frame)
}
