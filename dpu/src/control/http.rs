//! The admin listener. It only reads; changes go over a control connection, with a token.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::metrics;
use super::plane::Plane;

/// Past this the oldest is dropped, so that idlers shut no probe out.
const MAX_CONNECTIONS: usize = 256;
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(250);
const SHARD_TIME: Duration = Duration::from_secs(3);

pub(super) fn adopt(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    tracing::info!(address = %listener.local_addr()?, "admin listener");
    TcpListener::from_std(listener)
}

pub(super) async fn serve(plane: Rc<Plane>, listener: TcpListener) {
    let is_remote = listener.local_addr().is_ok_and(|own| !own.ip().to_canonical().is_loopback());
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS {
            open.pop_front().iter().for_each(JoinHandle::abort);
        }
        open.push_back(spawn_local(timeout(
            CONNECTION_TIME,
            secure(plane.clone(), socket, is_remote),
        )));
    }
}

async fn secure(plane: Rc<Plane>, socket: TcpStream, is_remote: bool) {
    let tls = plane.admin_tls.borrow().clone().filter(|_| is_remote);
    match tls {
        None => converse(&plane, socket).await,
        Some(config) => {
            if let Ok(stream) = TlsAcceptor::from(config).accept(socket).await {
                converse(&plane, stream).await;
            }
        }
    }
}

async fn converse(plane: &Plane, stream: impl AsyncRead + AsyncWrite + Unpin) {
    let service = hyper::service::service_fn(|request: hyper::Request<_>| async move {
        let answer =
            timeout(SHARD_TIME, answer(plane, request.method(), request.uri().path())).await;
        let (status, text) =
            answer.unwrap_or((StatusCode::SERVICE_UNAVAILABLE, "a shard does not answer\n".into()));
        let mut response = Response::new(text);
        *response.status_mut() = status;
        response.headers_mut().insert(
            CONTENT_TYPE,
            HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"),
        );
        Ok::<_, Infallible>(response)
    });
    let _ = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(16 << 10)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

async fn answer(plane: &Plane, method: &Method, path: &str) -> (StatusCode, String) {
    let (status, text) = match path {
        _ if ![Method::GET, Method::HEAD].contains(method) => {
            (StatusCode::METHOD_NOT_ALLOWED, "only GET is served")
        }
        "/metrics" => {
            return match metrics::render(plane).await {
                Ok(page) => (StatusCode::OK, page),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
            };
        }
        "/readyz" if !plane.has_started() => (StatusCode::SERVICE_UNAVAILABLE, "it is starting"),
        "/readyz" if !plane.is_ready() => {
            (StatusCode::SERVICE_UNAVAILABLE, "it is not in the route table")
        }
        "/healthz" | "/readyz" => {
            plane.shards.ask(|_| ()).await;
            (StatusCode::OK, "ok")
        }
        _ => (StatusCode::NOT_FOUND, "there are /metrics, /healthz and /readyz"),
    };
    (status, format!("{text}\n"))
}
