//! The commands on one named block.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use kvdock::{BlockId, Namespace, Outcome, Report, Status};
use kvdock_proto::size;

use crate::node::Node;
use crate::output::{Output, Value};

/// How often to start over when another writer changes the block between two steps.
const ATTEMPTS: usize = 20;

#[derive(Debug, clap::Args)]
pub struct Name {
    name: OsString,
    #[command(flatten)]
    user: EndUser,
}

#[derive(Debug, clap::Args)]
pub struct EndUser {
    /// The end user whose block it is, for `kvdock erase`
    #[arg(long, value_name = "SALT")]
    cache_salt: Option<OsString>,
}

impl EndUser {
    /// The namespace of the named blocks.
    pub fn blocks(&self, node: &Node) -> anyhow::Result<Namespace> {
        let cache_salt = self.cache_salt.as_deref().unwrap_or_default();
        Ok(node.blocks("named")?.with_cache_salt(cache_salt.as_bytes()))
    }
}

struct Block<'a> {
    cache: Namespace,
    id: BlockId,
    name: &'a OsStr,
}

impl<'a> Block<'a> {
    fn new(node: &Node, Name { name, user }: &'a Name) -> anyhow::Result<Self> {
        ensure!(!name.is_empty(), "the block's name is empty");
        let cache = user.blocks(node)?;
        Ok(Self { id: cache.keys().named(None, name.as_bytes()), cache, name })
    }

    /// Its length, or what to say of the miss.
    fn look_up(&self) -> anyhow::Result<Result<usize, &'static str>> {
        let report = self.cache.lookup(&[self.id]);
        let why = match report.is_on_its_way(0) {
            true => "is not cached, but is on its way from the cold tier",
            false => "is not cached",
        };
        Ok(is_present(&report)?.then(|| report.length(0)).flatten().ok_or(why))
    }

    fn remove(&self) -> anyhow::Result<bool> {
        is_present(&self.cache.invalidate(&[self.id]))
    }

    fn output(&self, verb: &str, flag: (&'static str, bool), length: Option<usize>) -> Output {
        let length = length.map(|length| length as u64);
        let fields = [
            ("name", Value::Text(self.name.to_string_lossy().into())),
            ("key", Value::Text(self.id.key().to_string())),
            (flag.0, Value::Flag(flag.1)),
        ];
        let size = length.map_or(String::new(), |length| format!(" ({})", size::format(length)));
        Output::table(fields.into_iter().chain(length.map(|n| ("bytes", Value::Bytes(n)))))
            .with_sentence(format!("{:?} {verb}{size}", self.name))
    }

    fn miss(&self, verb: &str) -> Output {
        self.output(verb, ("hit", false), None).into_miss()
    }
}

pub fn put(node: &Node, name: &Name, file: &Path) -> anyhow::Result<Output> {
    let block @ Block { name, .. } = &Block::new(node, name)?;
    let mut bytes = Vec::new();
    let read =
        File::open(file).and_then(|f| f.take(node.largest_block() + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {file:?}"))?;
    node.check_size(bytes.len() as u64).with_context(|| format!("{file:?} is too large"))?;
    let mut loss = "";
    for _ in 0..ATTEMPTS {
        if block.remove()? {
            loss = ", and the earlier block of that name is gone";
        }
        match outcome(&block.cache.store(&[(block.id, &bytes)]))? {
            Outcome::Done => {
                return Ok(block.output("stored", ("stored", true), Some(bytes.len())));
            }
            Outcome::Exists | Outcome::Refused(Status::Busy | Status::Cancelled) => {}
            other => bail!("{name:?} was not stored{loss}: {other}"),
        }
    }
    bail!("{name:?} was not stored: other writers keep replacing it")
}

pub fn get(node: &Node, name: &Name, output: &Path, json: bool) -> anyhow::Result<Output> {
    ensure!(!(json && is_stdout(output)), "the block and --json cannot both go to stdout");
    let block @ Block { name, .. } = &Block::new(node, name)?;
    for _ in 0..ATTEMPTS {
        let length = match block.look_up()? {
            Ok(length) => length,
            Err(why) => return Ok(block.miss(why)),
        };
        node.check_size(length as u64)?;
        let mut bytes = vec![0; length];
        match outcome(&block.cache.load(&mut [(block.id, &mut bytes)]))? {
            Outcome::Done => {
                write_whole(output, &bytes).with_context(|| format!("cannot write {output:?}"))?;
                return Ok(block.output("loaded", ("hit", true), Some(length)));
            }
            Outcome::Absent | Outcome::Refused(Status::WrongLength) => {}
            Outcome::Corrupt => return Ok(block.miss("failed its checksum, so it is a miss")),
            other => bail!("{name:?} was not loaded: {other}"),
        }
    }
    Ok(block.miss("is not cached"))
}

pub fn lookup(node: &Node, name: &Name) -> anyhow::Result<Output> {
    let block = Block::new(node, name)?;
    Ok(match block.look_up()? {
        Err(why) => block.miss(why),
        Ok(length) => block.output("is cached", ("hit", true), Some(length)),
    })
}

pub fn invalidate(node: &Node, name: &Name) -> anyhow::Result<Output> {
    let block = Block::new(node, name)?;
    let removed = block.remove()?;
    Ok(block.output(if removed { "removed" } else { "was not cached" }, ("removed", removed), None))
}

fn outcome(report: &Report) -> anyhow::Result<Outcome> {
    report.error().map_or(Ok(report.outcomes()[0]), |error| Err(error.clone().into()))
}

fn is_present(report: &Report) -> anyhow::Result<bool> {
    match outcome(report)? {
        Outcome::Done => Ok(true),
        Outcome::Absent => Ok(false),
        other => bail!("{other}"),
    }
}

fn is_stdout(path: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    path != Path::new("/dev/null")
        && identity(path).is_some_and(|file| Some(file) == identity(Path::new("/dev/stdout")))
}

/// A file appears whole or not at all. A stream is added to, and never replaced.
fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if is_stdout(path) {
        return io::stdout().write_all(bytes).and_then(|()| io::stdout().flush());
    }
    let existing = fs::metadata(path).ok();
    let is_descriptor = ["/dev/fd", "/dev/stderr", "/proc"].iter().any(|dir| path.starts_with(dir));
    if is_descriptor || existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
        return File::options().append(true).open(path)?.write_all(bytes);
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let permissions = existing.map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let directory = path.parent().unwrap_or(&path);
    let file = tempfile::Builder::new().permissions(permissions).tempfile_in(directory);
    // The full message would name a temporary file that the user has never heard of.
    let mut file = file.map_err(|error| error.kind())?;
    file.write_all(bytes)?;
    file.persist(&path)?;
    Ok(())
}
