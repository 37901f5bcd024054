//! Values that read the same from a flag and from the config file.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use kvdock_proto::{Link, size};
use rustix::thread::CpuSet;
use serde::de::{Deserialize, Deserializer, Error, Visitor};
use tracing::level_filters::LevelFilter;

/// A number of bytes, such as `2GiB`.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        size::parse(text).map(Self).map_err(|error| error.to_string())
    }
}

/// A length of time, such as `10s`.
#[derive(Clone, Copy, Debug)]
pub struct Time(pub Duration);

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time = humantime::parse_duration(&text.trim().to_ascii_lowercase());
        time.map(Self).map_err(|_| format!("{text:?} is not a time; write it like 500ms or 10s"))
    }
}

/// The least severe kind of message to log.
#[derive(Clone, Copy, Debug)]
pub struct LogLevel(pub LevelFilter);

impl FromStr for LogLevel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unknown = |_| format!("{text:?} is not a log level; use error, warn, info or debug");
        text.trim().parse().map(Self).map_err(unknown)
    }
}

/// How shards reach flash files. With epoll, threads read and write them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    /// io_uring where it works, and otherwise threads.
    Auto,
    IoUring,
    Epoll,
}

impl FromStr for Io {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "io_uring" | "io-uring" => Ok(Self::IoUring),
            "epoll" => Ok(Self::Epoll),
            _ => Err(format!("{text:?} is not an I/O driver; use auto, io_uring or epoll")),
        }
    }
}

/// Which blocks go to the cold tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Reused,
    All,
}

impl FromStr for Keep {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "reused" => Ok(Self::Reused),
            "all" => Ok(Self::All),
            _ => Err(format!("{text:?} is not a choice of blocks; use reused or all")),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LinkName(pub Link);

impl FromStr for LinkName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unknown = || format!("{text:?} is not a link; use tcp, shm, rdma or doca");
        Link::named(text).map(Self).ok_or_else(unknown)
    }
}

/// Numbers of cores, such as `0,2-15`.
#[derive(Clone, Debug)]
pub struct Cores(pub Vec<usize>);

impl FromStr for Cores {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let core = |text: &str| text.trim().parse().ok().filter(|&core| core < CpuSet::MAX_CPU);
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(core(first)?..=core(last)?).filter(|range| !range.is_empty())
        };
        let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
        let ranges =
            ranges.ok_or(format!("{text:?} is not a list of cores; write it like 0,2-15"))?;
        Ok(Self(ranges.into_iter().flatten().collect::<BTreeSet<_>>().into_iter().collect()))
    }
}

/// `HOST:PORT`, or a port on loopback.
#[derive(Clone, Debug)]
pub struct Address(pub String);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let port = text.trim().trim_start_matches(':').parse::<u16>();
        Ok(Self(port.map_or(text.into(), |port| format!("127.0.0.1:{port}"))))
    }
}

pub(super) fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    #[derive(serde::Deserialize)]
    #[serde(untagged, expecting = "expected a value in quotes, or a list of them")]
    enum Values<T> {
        One(T),
        Many(Vec<T>),
    }
    Ok(match Values::deserialize(input)? {
        Values::One(value) => vec![value],
        Values::Many(values) => values,
    })
}

/// Takes a string or a whole number as text.
struct Text;

impl Visitor<'_> for Text {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value in quotes")
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }
}

macro_rules! deserialize_from_text {
    ($($type:ty),*) => {$(
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                input.deserialize_any(Text)?.parse().map_err(D::Error::custom)
            }
        }
    )*};
}
deserialize_from_text!(Size, Time, LogLevel, Io, Keep, LinkName, Cores, Address);
