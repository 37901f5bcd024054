//! Nodes in network namespaces of their own, cut off from etcd, from hosts, or from both.

use std::process::Command;
use std::time::Duration;

use kvdock::{Client, Error, Link};

use crate::support::etcd::Etcd;
use crate::support::fleet::{flags, states, wait_for_states};
use crate::support::node::{KVDOCKD, Node, Process};
use crate::support::{assert_stores, cache_of, hits, ids, scattered, wait_until};

const IS_INSIDE: &str = "KVDOCK_TEST_IS_IN_NAMESPACE";
const ETCD: &str = "10.9.0.1";

fn run(mut command: Command, arguments: &str) {
    assert!(command.args(arguments.split(' ')).status().unwrap().success(), "{arguments}");
}

/// A namespace, with a wire to this one. Its address is `10.9.N.2`, and that of hosts `10.9.N.1`.
struct Machine {
    holder: Process,
}

impl Machine {
    fn new(n: usize) -> Self {
        let holder = Process::spawn(Command::new("unshare").args([
            "--net",
            "sh",
            "-c",
            "echo made >&2; exec sleep 600",
        ]));
        holder.logged("made");
        let machine = Self { holder };
        for step in [
            format!("link add wire{n} type veth peer name wire netns {}", machine.holder.id()),
            format!("address add 10.9.{n}.1/24 dev wire{n}"),
            format!("link set wire{n} up"),
        ] {
            run(Command::new("ip"), &step);
        }
        for step in [
            &format!("address add 10.9.{n}.2/24 dev wire"),
            "link set wire up",
            &format!("route add default via 10.9.{n}.1"),
        ] {
            machine.ip(step);
        }
        machine
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &self.holder.id().to_string(), program]);
        command
    }

    fn ip(&self, arguments: &str) {
        run(self.command("ip"), arguments);
    }
}

#[test]
#[ignore = "needs etcd, ip and network namespaces"]
fn partitions_cost_only_hits() {
    if std::env::var_os(IS_INSIDE).is_none() {
        let mut again = Command::new("unshare");
        again
            .args(["--map-root-user", "--net"])
            .arg(std::env::current_exe().unwrap())
            .env(IS_INSIDE, "1");
        return run(again, "--ignored --nocapture partitions_cost_only_hits");
    }
    run(Command::new("ip"), "link set lo up");
    run(Command::new("ip"), &format!("address add {ETCD}/32 dev lo"));
    let (etcd, machines) =
        (Etcd::start_at(&format!("{ETCD}:2379"), ""), [1, 2, 3].map(Machine::new));
    let nodes = [(1, "a"), (2, "b"), (3, "c")].map(|(n, name)| {
        let flags = format!("{} --join --trusted-fabric", flags(&etcd, name));
        Node::start_at(
            machines[n - 1].command(KVDOCKD),
            tempfile::tempdir().unwrap(),
            &format!("10.9.{n}.2:7460"),
            &flags,
        )
    });
    let hasty = |node: &Node| {
        let mut options = node.options();
        (options.link, options.timeout, options.connect_timeout) =
            (Some(Link::Tcp), Duration::from_secs(2), Duration::from_secs(1));
        cache_of(&Client::new(options).unwrap())
    };
    let (a, cache) = (&nodes[0], hasty(&nodes[0]));
    let blocks = scattered(&cache, 0, 90);
    assert_stores(&cache, &blocks);

    // From hosts: the table stays, and they go round it.
    machines[1].ip("route add blackhole 10.9.2.1/32");
    let fresh = scattered(&cache, 1000, 90);
    wait_until("others take its share", || cache.store(&fresh).error().is_none());
    assert_eq!((hits(&cache, &fresh), &*states(a)), (90, "a:serving b:unreachable c:serving"));
    let report = cache.invalidate(&ids(&fresh));
    assert!(
        matches!(report.error(), Some(Error::Unacknowledged { nodes, .. }) if nodes == &["b"]),
        "{report:?}"
    );
    machines[1].ip("route del blackhole 10.9.2.1/32");
    wait_until("it is used again", || hits(&cache, &blocks) == 90);

    // From etcd: it keeps an old table, and misses a purge. A host leaves that table at its next call.
    machines[2].ip(&format!("route add blackhole {ETCD}/32"));
    wait_for_states(a, "a:serving b:serving c:down");
    assert_eq!(a.ask("tenant purge default")["behind"], serde_json::json!(["c"]));
    assert!(hits(&cache, &blocks) < 45);
    assert_eq!([hits(&cache, &blocks), hits(&hasty(a), &blocks)], [0, 0]);
    assert_stores(&cache, &fresh);

    // From both, and back.
    run(Command::new("ip"), "link set wire3 down");
    assert_eq!(hits(&cache, &fresh), 90);
    run(Command::new("ip"), "link set wire3 up");
    machines[2].ip(&format!("route del blackhole {ETCD}/32"));
    wait_for_states(a, "a:serving b:serving c:serving");
    assert_eq!([hits(&cache, &blocks), hits(&hasty(&nodes[2]), &blocks)], [0, 0]);
    wait_until("all three serve", || cache.invalidate(&ids(&fresh)).error().is_none());
}
