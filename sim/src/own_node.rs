//! A `kvdockd` process that lasts as long as its handle.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, bail};
use tempfile::TempDir;

#[derive(Debug)]
pub struct OwnNode {
    process: Child,
    pub directory: TempDir,
    pub address: String,
}

/// The `kvdockd` beside the program that was started by this name, if there is one.
pub fn kvdockd_beside(name: &Path) -> Option<PathBuf> {
    // The wheel's command is a script, so the running program is only its interpreter.
    let own = if name.iter().count() > 1 { name.canonicalize() } else { std::env::current_exe() };
    Some(own.ok()?.with_file_name("kvdockd")).filter(|path| path.exists())
}

impl OwnNode {
    /// It has one shard. By default the program is the one on PATH.
    pub fn start(
        program: Option<&Path>,
        directory: TempDir,
        flags: &[String],
    ) -> anyhow::Result<Self> {
        let program = program.unwrap_or("kvdockd".as_ref());
        let mut command = Command::new(program);
        command.args(["--shards=1", "--log-level=error", "--data-dir"]).arg(directory.path());
        let process = command.args(flags).stderr(Stdio::piped()).spawn();
        let process =
            process.with_context(|| format!("cannot start {program:?}; pass --kvdockd"))?;
        let (mut node, mut said) =
            (Self { process, directory, address: String::new() }, String::new());
        let log = BufReader::new(node.process.stderr.take().context("no log")?);
        let address = log.lines().map_while(Result::ok).find_map(|line| {
            said.extend([&line, "\n"]);
            Some(line.split_once("kvdockd ready address=")?.1.to_owned())
        });
        let Some(address) = address else {
            bail!("{program:?} did not start: {}", said.trim_end())
        };
        node.address = address;
        Ok(node)
    }
}

impl Drop for OwnNode {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
