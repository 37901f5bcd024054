//! An HTTP server on loopback whose answers a test decides.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Debug)]
pub struct Request {
    /// Such as `GET /path?query`.
    pub line: String,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    /// The head and the body of another server's answer to it.
    pub fn forward(&self, address: &str) -> (String, Vec<u8>) {
        let (mut socket, mut body) = (TcpStream::connect(address).unwrap(), Vec::new());
        let headers = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n"));
        let head = format!("{} HTTP/1.0\r\n{}\r\n", self.line, headers.collect::<String>());
        socket.write_all(&[head.as_bytes(), &self.body].concat()).unwrap();
        socket.read_to_end(&mut body).unwrap();
        let end = memchr::memmem::find(&body, b"\r\n\r\n").unwrap();
        let head = String::from_utf8(body.drain(..end + 4).collect()).unwrap();
        (head.trim_end().into(), body)
    }

    fn read(socket: &TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(socket);
        let mut lines = (&mut reader).lines().map_while(Result::ok);
        let line = lines.next()?.rsplit_once(' ')?.0.into();
        let header =
            |line: String| line.split_once(": ").map(|(a, b)| (a.to_lowercase(), b.into()));
        let mut own = Self { line, headers: lines.map_while(header).collect(), body: Vec::new() };
        own.body.resize(own.header("content-length").parse().unwrap_or(0), 0);
        reader.read_exact(&mut own.body).ok().map(|()| own)
    }
}

pub fn answer(status: &str, body: impl Into<Vec<u8>>) -> (String, Vec<u8>) {
    (format!("HTTP/1.0 {status}"), body.into())
}

pub struct Web {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Web {
    pub fn start(handle: impl Fn(&Request) -> (String, Vec<u8>) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let web = Self { url, requests: Arc::default() };
        let requests = web.requests.clone();
        thread::spawn(move || {
            for mut socket in listener.incoming().flatten() {
                let Some(request) = Request::read(&socket) else { continue };
                requests.lock().unwrap().push(request.clone());
                let (head, body) = handle(&request);
                let kept = head.lines().filter(|line| !line.starts_with("Content-Length"));
                let head = kept.collect::<Vec<_>>().join("\r\n");
                let head = format!("{head}\r\nContent-Length: {}\r\n\r\n", body.len());
                _ = socket.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        web
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}
