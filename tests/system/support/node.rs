//! A `kvdockd` process, and the `kvdock` command aimed at it.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};

use kvdock::{Client, Link, Namespace, Options, Token};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tempfile::TempDir;

use super::{TIMEOUT, cache_of, wait_until};

pub const KVDOCKD: &str = env!("CARGO_BIN_EXE_test-kvdockd");

/// Runs one of the built programs, under the emulator that `KVDOCK_TEST_RUNNER` names, if any.
pub fn program(path: &str) -> Command {
    let Some(runner) = std::env::var_os("KVDOCK_TEST_RUNNER") else { return Command::new(path) };
    let mut command = Command::new(runner);
    command.arg(path);
    command
}

pub fn sim(arguments: &str) -> Ran {
    Ran::of(program(env!("CARGO_BIN_EXE_test-kvdock-sim")).args(arguments.split_whitespace()))
}

/// A loopback address of its own, so that a restarted node finds its port still free.
pub fn fresh_address() -> String {
    format!("127.{}.{}.{}:0", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}

/// For what must know its port before it starts.
pub fn free_address() -> String {
    std::net::TcpListener::bind(fresh_address()).unwrap().local_addr().unwrap().to_string()
}

/// A process whose stderr is collected. It is killed when dropped.
pub struct Process {
    child: Child,
    log: Arc<Mutex<String>>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (log, stderr) = (Arc::<Mutex<String>>::default(), child.stderr.take().unwrap());
        let written = log.clone();
        std::thread::spawn(move || {
            for line in BufReader::new(stderr).lines() {
                *written.lock().unwrap() += &(line.unwrap() + "\n");
            }
            *written.lock().unwrap() += "(end of log)";
        });
        Self { child, log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Waits for `text` in the log, and gives the rest of its line.
    #[track_caller]
    pub fn logged(&self, text: &str) -> String {
        let started = std::time::Instant::now();
        loop {
            let log = self.log();
            if let Some((_, rest)) = log.split_once(text) {
                return rest.lines().next().unwrap_or("").into();
            }
            let is_hopeless = log.ends_with("(end of log)") || started.elapsed() > TIMEOUT;
            assert!(!is_hopeless, "{text:?} is not in the log:\n{log}");
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }

    #[track_caller]
    pub fn ready_at(&self) -> String {
        self.logged("kvdockd ready address=")
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        }
    }

    pub fn exit_status(&mut self) -> ExitStatus {
        wait_until("the process exits", || self.child.try_wait().unwrap().is_some());
        self.logged("(end of log)");
        self.child.wait().unwrap()
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        self.child.wait().unwrap();
    }

    /// Less its code, of which a debug build has much more.
    pub fn peak_resident_bytes(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let kib = |name| {
            let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            line.split_whitespace().next().unwrap().parse::<u64>().unwrap()
        };
        (kib("VmHWM:") - kib("RssFile:")) * 1024
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

pub struct Node {
    pub process: Process,
    pub address: String,
    pub dir: TempDir,
    /// What its clients force. If `--links` names just one, it is that.
    pub link: Option<Link>,
}

impl Node {
    /// Two shards in 64 MiB, unless `flags` say otherwise.
    pub fn start(flags: &str) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), flags)
    }

    pub fn start_in(dir: TempDir, flags: &str) -> Self {
        Self::start_with(program(KVDOCKD), dir, flags)
    }

    pub fn start_with(command: Command, dir: TempDir, flags: &str) -> Self {
        Self::start_at(command, dir, &fresh_address(), flags)
    }

    pub fn start_at(command: Command, dir: TempDir, address: &str, flags: &str) -> Self {
        let process = spawn(command, dir.path(), address, flags);
        let link =
            flags.split_once("--links ").and_then(|(_, rest)| Link::named(rest.split(' ').next()?));
        Self { address: process.ready_at(), process, dir, link }
    }

    /// Kills it if it runs, and starts it again at the same address.
    pub fn restart(&mut self, flags: &str) {
        self.restart_with(program(KVDOCKD), flags);
    }

    pub fn restart_with(&mut self, command: Command, flags: &str) {
        self.process.kill();
        self.process = spawn(command, self.dir.path(), &self.address, flags);
        self.process.ready_at();
    }

    /// Stops it with SIGTERM, which must go well.
    pub fn stop(&mut self) {
        self.process.signal(Signal::TERM);
        assert!(self.process.exit_status().success(), "{}", self.process.log());
    }

    /// Another node on this one's directory, if this one has stopped, must refuse to start.
    #[track_caller]
    pub fn assert_refuses(&self, flags: &str, cause: &str) {
        let mut process = self.spawn_again(flags);
        process.logged(cause);
        assert_eq!(process.exit_status().code(), Some(2));
    }

    /// Another node on this one's directory, which may never get ready.
    pub fn spawn_again(&self, flags: &str) -> Process {
        spawn(program(KVDOCKD), self.dir.path(), &fresh_address(), flags)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// A data directory for another node that takes this one's token.
    pub fn sibling_dir(&self) -> TempDir {
        let dir = tempfile::tempdir().unwrap();
        std::fs::copy(self.path("token"), dir.path().join("token")).unwrap();
        dir
    }

    /// The lines of its audit log that say which blocks it has had to drop.
    pub fn losses(&self) -> Vec<String> {
        let log = std::fs::read_to_string(self.path("audit.log")).unwrap_or_default();
        log.lines().filter(|line| line.contains(r#""event":"emptied""#)).map(Into::into).collect()
    }

    pub fn token(&self) -> Token {
        self.options().token
    }

    pub fn options(&self) -> Options {
        let mut options = Options::locate(Some(&self.address), Some(&self.path("token"))).unwrap();
        (options.timeout, options.connect_timeout) = (TIMEOUT, TIMEOUT);
        options.link = self.link.or(options.link);
        options
    }

    /// With the token in that file of its directory.
    pub fn client_as(&self, token_file: &str) -> Client {
        let mut options = self.options();
        options.token = Token::parse(&std::fs::read(self.path(token_file)).unwrap()).unwrap();
        Client::new(options).unwrap()
    }

    pub fn client(&self) -> Client {
        Client::new(self.options()).unwrap()
    }

    pub fn cache(&self) -> Namespace {
        cache_of(&self.client())
    }

    pub fn stat(&self, name: &str) -> u64 {
        self.client().stats().unwrap().counters.get(name).copied().unwrap_or(0)
    }

    /// Runs `kvdock` in the node's directory.
    pub fn kvdock(&self, arguments: &str) -> Ran {
        Ran::of(&mut self.command(arguments))
    }

    /// The JSON of a `kvdock` command that must succeed.
    #[track_caller]
    pub fn ask(&self, arguments: &str) -> serde_json::Value {
        self.kvdock(&format!("--json {arguments}")).json(0)
    }

    /// The status and the body of a page of the admin listener.
    pub fn page(&self, path: &str) -> (u16, String) {
        super::http(&self.process.logged("admin listener address="), &format!("GET {path}"), "")
            .unwrap()
    }

    /// The value of a series, which is given without `kvdock_`.
    pub fn metric(&self, series: &str) -> Option<u64> {
        let (page, start) = (self.page("/metrics").1, format!("kvdock_{series} "));
        page.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = kvdock(arguments);
        command.env("KVDOCK_SERVER", &self.address).env("KVDOCK_TOKEN_FILE", self.path("token"));
        command
            .current_dir(self.dir.path())
            .envs(self.link.map(|link| ("KVDOCK_LINK", link.name())));
        command
    }
}

fn spawn(mut command: Command, dir: &Path, address: &str, flags: &str) -> Process {
    command.args(["--listen", address, "--data-dir"]).arg(dir).args(flags.split_whitespace());
    for (flag, value) in [("--memory", "64MiB"), ("--shards", "2")] {
        // Flash that is formatted has its own number of shards.
        if !(flags.contains(flag) || (flag == "--shards" && flags.contains("--flash="))) {
            command.args([flag, value]);
        }
    }
    Process::spawn(command.current_dir(dir))
}

pub fn kvdock(arguments: &str) -> Command {
    let mut command = program(env!("CARGO_BIN_EXE_test-kvdock"));
    command.env_remove("KVDOCK_SERVER").env_remove("KVDOCK_TOKEN_FILE");
    command.args(arguments.split_whitespace());
    command
}

/// A command that has run.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
        Self { code: output.status.code().unwrap(), stdout, stderr }
    }

    #[track_caller]
    pub fn json(&self, code: i32) -> serde_json::Value {
        assert_eq!(self.code, code, "{self:?}");
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn assert_fails_with(&self, cause: &str) {
        assert!(self.code == 2 && self.stderr.contains(cause), "expected {cause:?} from {self:?}");
    }
}
