//! Valkey and memcached, with the least work that a client of theirs can do.
//!
//! Their libraries copy each value out of a buffer of their own. This sends a whole batch in one
//! gathered write, and scatters the reply that all hits would make straight into the blocks. Any
//! other reply is an error.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::Client;
use crate::tls::{self, Stream};

const END: &[u8] = b"\r\n";
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(20));

#[derive(Clone, Copy, Debug)]
pub enum Dialect {
    /// A counting lookup is one `EXISTS` of all keys, which gives the prefix only if all are there.
    Valkey {
        is_counting: bool,
    },
    Memcached,
}

pub struct Text {
    stream: Box<dyn Stream>,
    dialect: Dialect,
}

impl Text {
    pub fn connect(address: &str, dialect: Dialect) -> anyhow::Result<Self> {
        let stream: Box<dyn Stream> = if address.starts_with('/') {
            let stream = UnixStream::connect(address)?;
            stream.set_read_timeout(TIMEOUT)?;
            Box::new(stream)
        } else {
            let stream = TcpStream::connect(address)?;
            stream.set_read_timeout(TIMEOUT)?;
            stream.set_nodelay(true)?;
            match std::env::var_os("KVDOCK_TLS_CA") {
                Some(ca) => tls::connect(stream, ca.as_ref())?,
                None => Box::new(stream),
            }
        };
        Ok(Self { stream, dialect })
    }

    /// Sends `before`, the key and `after` for each key.
    fn send_each(&mut self, before: &str, keys: &[String], after: &str) -> anyhow::Result<()> {
        Ok(self.stream.write_all(each(before, keys, after).as_bytes())?)
    }

    fn receive(&mut self, mut parts: &mut [IoSliceMut<'_>]) -> anyhow::Result<()> {
        while !parts.is_empty() {
            let length = self.stream.read_vectored(parts).context("the reply is short")?;
            ensure!(length > 0, "the server closed the connection");
            IoSliceMut::advance_slices(&mut parts, length);
        }
        Ok(())
    }

    fn expect(&mut self, expected: &str) -> anyhow::Result<()> {
        let mut reply = vec![0; expected.len()];
        self.receive(&mut [IoSliceMut::new(&mut reply)])?;
        ensure!(reply == expected.as_bytes(), "the reply is {}", reply.escape_ascii());
        Ok(())
    }
}

fn each(before: &str, keys: &[String], after: &str) -> String {
    let mut text = String::with_capacity(keys.len() * (before.len() + keys[0].len() + after.len()));
    keys.iter().for_each(|key| text.extend([before, key, after]));
    text
}

impl Client for Text {
    type Key = String;

    fn key(&self, name: &str) -> String {
        match self.dialect {
            Dialect::Valkey { .. } => format!("${}\r\n{name}\r\n", name.len()),
            Dialect::Memcached => name.into(),
        }
    }

    fn store(&mut self, keys: &[String], blocks: &[u8]) -> anyhow::Result<()> {
        let size = blocks.len() / keys.len();
        let (heads, stored) = match self.dialect {
            Dialect::Valkey { .. } => {
                (each("*3\r\n$3\r\nSET\r\n", keys, &format!("${size}\r\n")), "+OK\r\n")
            }
            Dialect::Memcached => (each("ms ", keys, &format!(" {size}\r\n")), "HD\r\n"),
        };
        let items = heads.as_bytes().chunks(heads.len() / keys.len()).zip(blocks.chunks(size));
        let mut parts: Vec<_> =
            items.flat_map(|(head, block)| [head, block, END].map(IoSlice::new)).collect();
        let mut parts = &mut parts[..];
        while !parts.is_empty() {
            let length = self.stream.write_vectored(parts)?;
            IoSlice::advance_slices(&mut parts, length);
        }
        self.expect(&stored.repeat(keys.len()))
    }

    fn load(&mut self, keys: &[String], blocks: &mut [u8]) -> anyhow::Result<()> {
        let size = blocks.len() / keys.len();
        let frame = match self.dialect {
            Dialect::Valkey { .. } => {
                self.send_each("*2\r\n$3\r\nGET\r\n", keys, "")?;
                format!("${size}\r\n\r\n")
            }
            Dialect::Memcached => {
                self.send_each("mg ", keys, " v\r\n")?;
                format!("VA {size}\r\n\r\n")
            }
        };
        let mut frames = vec![0; frame.len() * keys.len()];
        let items = frames.chunks_mut(frame.len()).zip(blocks.chunks_mut(size));
        let parts = items.flat_map(|(frame, block)| {
            let (head, end) = frame.split_at_mut(frame.len() - END.len());
            [head, block, end].map(IoSliceMut::new)
        });
        self.receive(&mut parts.collect::<Vec<_>>())?;
        ensure!(frames.chunks(frame.len()).all(|got| got == frame.as_bytes()), "a block missed");
        Ok(())
    }

    fn lookup(&mut self, keys: &[String]) -> anyhow::Result<()> {
        match self.dialect {
            Dialect::Valkey { is_counting: true } => {
                let request = format!("*{}\r\n$6\r\nEXISTS\r\n{}", keys.len() + 1, keys.concat());
                self.stream.write_all(request.as_bytes())?;
                self.expect(&format!(":{}\r\n", keys.len()))
            }
            Dialect::Valkey { is_counting: false } => {
                self.send_each("*2\r\n$6\r\nEXISTS\r\n", keys, "")?;
                self.expect(&":1\r\n".repeat(keys.len()))
            }
            Dialect::Memcached => {
                self.send_each("mg ", keys, "\r\n")?;
                self.expect(&"HD\r\n".repeat(keys.len()))
            }
        }
    }
}
