//! Reads a trace: one JSON object a line, whose `hash_ids` name a prompt's blocks in order.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use encoding_rs::UTF_8;
use kvdock::{BlockId, KeySpace};
use serde::Deserialize;

const MAX_BLOCKS: usize = 65_536;
/// Room for that many ids of any size.
const MAX_LINE: u64 = 4 << 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

#[derive(Deserialize)]
struct Request {
    hash_ids: Vec<serde_json::Number>,
}

#[derive(Debug)]
pub struct Trace {
    path: PathBuf,
    file: BufReader<File>,
    line_number: u64,
    /// Bytes read so far.
    pub position: u64,
    /// Bytes in all, unless it is a pipe.
    pub length: Option<u64>,
}

impl Trace {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot read trace {path:?}"))?;
        let length = file.metadata().ok().filter(|m| m.is_file()).map(|m| m.len());
        let (path, file) = (path.into(), BufReader::new(file));
        Ok(Self { path, file, line_number: 0, position: 0, length })
    }

    /// The next request's hash ids.
    pub fn next_request(&mut self) -> anyhow::Result<Option<Vec<i128>>> {
        self.read().with_context(|| format!("trace {:?}, line {}", self.path, self.line_number))
    }

    fn read(&mut self) -> anyhow::Result<Option<Vec<i128>>> {
        let mut line = Vec::new();
        loop {
            line.clear();
            self.line_number += 1;
            let length = (&mut self.file).take(MAX_LINE + 1).read_until(b'\n', &mut line)? as u64;
            self.position += length;
            ensure!(
                length <= MAX_LINE,
                "it is longer than 4 MiB; put each request on its own line"
            );
            ensure!(!line.starts_with(&GZIP_MAGIC), "the file is compressed; gunzip it first");
            let (text, encoding, _) = UTF_8.decode(&line);
            ensure!(encoding == UTF_8, "the file is UTF-16; save it as UTF-8");
            let text = text.trim_ascii();
            if !text.is_empty() {
                return parse(text).map(Some);
            } else if length == 0 {
                return Ok(None);
            }
        }
    }
}

pub fn chain(keys: &KeySpace, names: &[i128]) -> Vec<BlockId> {
    let mut ids: Vec<BlockId> = Vec::with_capacity(names.len());
    for name in names {
        ids.push(keys.named(ids.last(), &name.to_le_bytes()));
    }
    ids
}

fn parse(line: &str) -> anyhow::Result<Vec<i128>> {
    const EXPECTED: &str = r#"each line must look like {"hash_ids": [1, 2, 3]}"#;
    ensure!(line.starts_with('{'), "it is not a JSON object; {EXPECTED}");
    let Request { hash_ids } = serde_json::from_str(line).map_err(|error| {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        anyhow!("{cause} at column {}; {EXPECTED}", error.column())
    })?;
    ensure!(hash_ids.len() <= MAX_BLOCKS, "a prompt has at most 65,536 blocks");
    let whole = |id: &serde_json::Number| {
        id.as_i128().with_context(|| format!("hash id {id} is not a whole number of up to 64 bits"))
    };
    hash_ids.iter().map(whole).collect()
}
