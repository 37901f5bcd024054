//! How `kvdockd` starts, or says why it cannot.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use kvdock::{CacheIdentity, Client, Options, Outcome, Status};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::node::{KVDOCKD, Node, Process, Ran, fresh_address, kvdock};
use crate::support::raw::Raw;
use crate::support::{assert_contains, assert_loads, assert_stores, chain, wait_until};

/// Runs a `kvdockd` that is expected not to start, with `dir` as its home and working directory.
pub fn refusal(dir: &Path, flags: &str) -> Ran {
    let mut command = Command::new(KVDOCKD);
    if !flags.contains("--listen") {
        command.args(["--listen", &fresh_address()]);
    }
    command.args(flags.split_whitespace()).current_dir(dir).env("XDG_STATE_HOME", dir);
    let mut process = Process::spawn(&mut command);
    let code = process.exit_status().code().unwrap();
    Ran { code, stdout: String::new(), stderr: process.log() }
}

fn assert_serves(node: &Node) {
    let blocks = chain(&node.cache(), 1, 4, 2 << 20);
    assert_stores(&node.cache(), &blocks);
    assert_loads(&node.cache(), &blocks);
}

#[test]
fn the_command_finds_the_token_of_a_node_with_no_data_dir() {
    let home = tempfile::tempdir().unwrap();
    let at_home = |command: &mut Command| {
        command.env("HOME", home.path()).env_remove("XDG_STATE_HOME");
    };
    let mut daemon = Command::new(KVDOCKD);
    at_home(daemon.args(["--listen", &fresh_address(), "--memory", "8m", "--log-level", "ERROR"]));
    let node = Process::spawn(&mut daemon);
    let mut stats = kvdock(&format!("stats --json --server {}", node.ready_at()));
    at_home(&mut stats);
    assert_eq!(Ran::of(&mut stats).json(0)["tenant"], "default");
    let token = fs::metadata(home.path().join(".local/state/kvdock/token")).unwrap();
    assert_eq!(token.permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_restart_keeps_the_token_and_repeats_no_id() {
    let mut node = Node::start("--shards 1");
    let (token, block) = (node.token(), chain(&node.cache(), 1, 1, 0).remove(0));
    let mut next_ids = || {
        let welcome = Raw::dial(&node).handshake(token.clone(), 0).unwrap();
        let mut raw = Raw::connect(&node);
        let put = raw.request(kvdock_proto::Op::Put, &block);
        raw.write(&put);
        let ids = [welcome.incarnation, welcome.session, raw.reply().0.generation];
        node.restart("--shards 1");
        ids
    };
    let (before, after) = (next_ids(), next_ids());
    assert!(before.iter().zip(after).all(|(&before, after)| after > before + 1));
}

#[test]
fn node_state_of_format_1_opens() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("state"), "version = 1\nstarts = 41\n").unwrap();
    fs::write(dir.path().join("token"), format!("kvdock1:default:{}\n", "0f".repeat(32))).unwrap();
    let mut node = Node::start_with(Command::new(KVDOCKD), dir, "");
    let token = kvdock::Token::new("default", [0x0f; 32]).unwrap();
    assert_eq!(Raw::dial(&node).handshake(token, 0).unwrap().session, 42 << 44);
    assert_eq!(fs::read_to_string(node.path("state")).unwrap(), "version = 1\nstarts = 42\n");

    node.process.kill();
    for (state, cause) in [
        ("version = 2\n", "format version 2"),
        ("", "damaged"),
        ("version = 1\nstarts = 4294967295\n", "used up its ids"),
    ] {
        fs::write(node.path("state"), state).unwrap();
        refusal(node.dir.path(), "--data-dir .").assert_fails_with(cause);
    }
}

#[test]
fn a_config_file_sets_tenants_and_flags_override_it() {
    let dir = tempfile::tempdir().unwrap();
    let config = "\u{feff}memory = \"16 mib\"\nshards = 7\ndata_dir = \"~/state\"\nio = \"EPOLL\"\n\n\
                  [[tenant]]\nname = \"Acme\"\ncap = \"2MiB\"\nguaranteed = 1048576\n";
    let file = dir.path().join("node.toml");
    fs::write(&file, config.replace('\n', "\r\n")).unwrap();
    let mut command = Command::new(KVDOCKD);
    command.args(["--listen", &fresh_address(), "--shards", "1", "--config"]).arg(file);
    command.env("HOME", dir.path());
    let node = Process::spawn(&mut command);
    let token = dir.path().join("state/tokens/acme");
    let client =
        Client::new(Options::locate(Some(&node.ready_at()), Some(&token)).unwrap()).unwrap();
    assert_contains(&node.log(), "links=shm,tcp shards=1 memory=\"16 MiB\"");

    let counters = client.stats().unwrap().counters;
    assert_eq!((counters["capacity_bytes"], counters["guaranteed_bytes"]), (2 << 20, 1 << 20));
    let cache = client.namespace(CacheIdentity::opaque("acme", "model")).unwrap();
    let outcome = cache.store(&chain(&cache, 1, 1, 3 << 20)).outcomes()[0];
    assert_eq!(outcome, Outcome::Refused(Status::TooLarge));
}

#[test]
fn a_flag_replaces_only_its_own_setting() {
    let dir = tempfile::tempdir().unwrap();
    let config = "join = true\netcd = \"ftp://old\"\nflash = [\"first\"]\nflash_size = \"64MiB\"\n";
    fs::write(dir.path().join("joins.toml"), "join = true\n").unwrap();
    fs::write(dir.path().join("node.toml"), config).unwrap();
    for (flags, cause) in [
        ("--config joins.toml --shards 1", "need --etcd"),
        ("--config node.toml --shards 1", "an etcd endpoint must look like"),
        ("--config node.toml --etcd https://localhost", "needs --etcd-ca"),
    ] {
        refusal(dir.path(), flags).assert_fails_with(cause);
    }
    let mut doctor = Command::new(KVDOCKD);
    doctor.args("doctor --config node.toml --etcd localhost --flash second".split(' '));
    let report = String::from_utf8(doctor.current_dir(&dir).output().unwrap().stdout).unwrap();
    assert!(report.contains("second\" will be made") && !report.contains("first\""), "{report}");
}

#[test]
fn a_mistake_in_the_settings_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let tenant = |rest: &str| format!("memory = \"8m\"\n[[tenant]]\nname = {rest}");
    for (config, cause) in [
        ("shards = 1\nmemroy = \"1GiB\"\n".into(), "line 2: unknown field `memroy`"),
        ("\nmemory = \"lots\"".into(), "line 2: \"lots\" is not a size"),
        ("memory = 1GiB".into(), "line 1"),
        ("stall_timeout = 10".into(), "write it like 500ms or 10s"),
        ("[tenant]\nname = \"a\"".into(), "write [[tenant]] and [[node]] with two brackets"),
        ("#".repeat(2 << 20), "larger than 1 MiB"),
        (tenant("\"../x\""), "a tenant name is"),
        (tenant("\"a\"\nguaranteed = \"9m\""), "tenants are guaranteed 9 MiB"),
        (tenant("\"a\"\n[[tenant]]\nname = \"A\""), "listed twice"),
    ] {
        fs::write(dir.path().join("node.toml"), config).unwrap();
        refusal(dir.path(), "--config node.toml").assert_fails_with(cause);
    }
    fs::write(dir.path().join("utf16.toml"), b"\xff\xfe#\0").unwrap();
    for (flags, cause) in [
        ("--config missing.toml", "No such file"),
        ("--config utf16.toml", "it is not UTF-8"),
        ("--listen 0.0.0.0:0", "--trusted-fabric"),
        ("--listen 7460", "give HOST:PORT"),
        ("--memory 1PiB", "lower --memory"),
        ("--memory 1MiB --shards 4", "a shard would get 256 KiB"),
        ("--shards 0", "shards must be"),
        ("--data-dir node.toml", "cannot use data directory"),
    ] {
        refusal(dir.path(), flags).assert_fails_with(cause);
    }
}

#[test]
fn a_port_or_data_directory_in_use_is_named() {
    let node = Node::start("");
    let same_port = format!("--listen {}", node.address);
    refusal(node.dir.path(), &same_port).assert_fails_with("already in use");
    refusal(node.dir.path(), "--data-dir .").assert_fails_with("another kvdockd is using");
    assert_serves(&node);
}

const FLASH: &str = "--flash f --flash-size 256MiB";

#[test]
fn threads_take_over_where_a_filter_refuses_the_ring() {
    for call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter] {
        // The filter binds this thread and its children, as Docker's default profile would.
        let filtered = std::thread::spawn(move || {
            let (refuse, arch) = (SeccompAction::Errno(1), std::env::consts::ARCH.try_into());
            let rules = BTreeMap::from([(call, Vec::new())]);
            let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, arch.unwrap());
            seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();

            assert!(!Node::start("").process.log().contains("io_uring"));
            let node = Node::start(FLASH);
            assert_contains(&node.process.log(), "flash uses threads, because io_uring is not");
            assert_serves(&node);
            let flags = "--io io_uring --flash other --flash-size 64MiB";
            refusal(node.dir.path(), flags).assert_fails_with("pass --io auto");
        });
        filtered.join().unwrap();
    }
}

mod io_uring {
    use super::*;

    #[test]
    fn it_is_chosen_for_an_ordinary_user_with_little_locked_memory() {
        let dir = tempfile::tempdir().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", r#"ulimit -l 8192 2>/dev/null; exec "$0" "$@""#]);
        if rustix::process::geteuid().is_root() {
            // The build directory may be closed to other users. A copy made by this process
            // could still be open in a child that another test is forking.
            let copy = dir.path().join("kvdockd");
            assert!(Command::new("cp").arg(KVDOCKD).arg(&copy).status().unwrap().success());
            std::os::unix::fs::chown(dir.path(), Some(65_534), Some(65_534)).unwrap();
            command.uid(65_534).gid(65_534).arg(copy);
        } else {
            command.arg(KVDOCKD);
        }
        let node = Node::start_with(command, dir, &format!("--shards 8 {FLASH}"));
        assert_contains(&node.process.log(), "flash ready driver=io_uring");
        assert_serves(&node);
    }
}

#[test]
fn resident_memory_stays_within_the_setting_and_the_stated_overhead() {
    const MIB: u64 = 1 << 20;
    // Memory that a host shares would count as the node's too.
    let node = Node::start("--memory 256MiB --links tcp");
    let cache = node.cache();
    // The smallest blocks fill the index to its limit.
    for seed in 0..3 {
        assert_stores(&cache, &chain(&cache, seed, 40_000, 100));
    }
    for seed in 3..20 {
        assert_stores(&cache, &chain(&cache, seed, 8, 3 << 20));
    }
    let peak = node.process.peak_resident_bytes();
    assert!((240 * MIB..=(256 + 8 + 2 + 20) * MIB).contains(&peak), "{} MiB", peak / MIB);
}

#[test]
fn a_node_out_of_descriptors_says_so_and_blames_no_host() {
    let mut limited = Command::new("bash");
    limited.args(["-c", r#"ulimit -n 64; exec "$@""#, "-", KVDOCKD]);
    let node = Node::start_with(limited, tempfile::tempdir().unwrap(), "--shards 1");
    let dial = |_| std::net::TcpStream::connect(&node.address).unwrap();
    let waiting: Vec<_> = (0..100).map(dial).collect();
    node.process.logged("descriptors");
    assert!(!node.process.log().contains("stall"), "{}", node.process.log());
    drop(waiting);
    let open = || fs::read_dir(format!("/proc/{}/fd", node.process.id())).unwrap().count();
    wait_until("it has closed them", || open() < 32 && node.client().stats().is_ok());
    assert_serves(&node);
}

#[test]
#[ignore = "needs namespaces"]
fn a_nested_memory_limit_must_leave_room_for_the_overhead() {
    for (membership, file) in [
        ("4:cpu,memory:/pod/own", "memory/pod/memory.limit_in_bytes"),
        ("0::/pod/own", "pod/memory.max"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let limit = dir.path().join("groups").join(file);
        fs::create_dir_all(limit.parent().unwrap()).unwrap();
        fs::write(limit, format!("{}\n", 256 << 20)).unwrap();
        fs::write(dir.path().join("own"), membership).unwrap();
        let confined = || {
            let script = r#"mount --bind groups /sys/fs/cgroup && mount --bind own /proc/$$/cgroup && exec "$@""#;
            let mut command = Command::new("unshare");
            command.args(["--map-root-user", "--mount", "sh", "-c", script, "-", KVDOCKD]);
            command
        };
        let flags = ["--listen", &fresh_address(), "--data-dir", ".", "--memory", "256MiB"];
        Process::spawn(confined().args(flags).current_dir(&dir)).logged("lower --memory");
        assert_serves(&Node::start_with(confined(), dir, "--memory 192MiB"));
    }
}
