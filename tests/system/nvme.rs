//! SPDK's NVMe bdev, against SPDK's own NVMe-oF target on loopback TCP.

use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::flash::an_invalidation_outlives_a_crash;
use crate::support::node::{KVDOCKD, Node, Process, Ran, free_address, program};
use crate::support::{assert_contains, assert_loads, assert_stores, chain, hits, wait_until};

const NAME: &str = "nqn.2016-06.io.spdk:kvdock";

fn write_config(path: &Path, subsystems: &[(&str, Value)]) {
    let all = subsystems.iter().map(|(name, calls)| json!({"subsystem": name, "config": calls}));
    std::fs::write(path, json!({"subsystems": Vec::from_iter(all)}).to_string()).unwrap();
}

/// A drive that says that it has a volatile cache.
struct Target {
    process: Process,
    directory: tempfile::TempDir,
    port: String,
}

impl Target {
    fn start(fails_flushes: bool) -> Self {
        let (directory, address) = (tempfile::tempdir().unwrap(), free_address());
        let port = address.rsplit(':').next().unwrap().to_owned();
        let errors =
            json!({"name": "EE_m", "io_type": "flush", "error_type": "failure", "num": 1000});
        let mut bdevs = vec![
            json!({"method": "bdev_malloc_create", "params": {"name": "m", "num_blocks": 16_384, "block_size": 4096}}),
            json!({"method": "bdev_error_create", "params": {"base_name": "m"}}),
        ];
        bdevs.extend(
            fails_flushes.then(|| json!({"method": "bdev_error_inject_error", "params": errors})),
        );
        let listen =
            json!({"trtype": "tcp", "adrfam": "ipv4", "traddr": "127.0.0.1", "trsvcid": port});
        let nvmf = json!([
            {"method": "nvmf_create_transport", "params": {"trtype": "tcp"}},
            {"method": "nvmf_create_subsystem", "params": {"nqn": NAME, "allow_any_host": true}},
            {"method": "nvmf_subsystem_add_ns", "params": {"nqn": NAME, "namespace": {"bdev_name": "EE_m"}}},
            {"method": "nvmf_subsystem_add_listener", "params": {"nqn": NAME, "listen_address": listen}},
        ]);
        write_config(
            &directory.path().join("target.json"),
            &[("bdev", bdevs.into()), ("nvmf", nvmf)],
        );
        let mut command = Command::new("nvmf_tgt");
        command.args(
            "--no-huge --no-pci -s 1024 --disable-cpumask-locks --json target.json -r".split(' '),
        );
        let process =
            Process::spawn(command.arg(directory.path().join("rpc")).current_dir(&directory));
        process.logged("Target Listening");
        Self { process, directory, port }
    }

    /// For a node whose config attaches it as `Nvme0n1`, and then makes `more`.
    fn flags(&self, bdev: &str, more: &[Value]) -> String {
        let attach = json!({"method": "bdev_nvme_attach_controller", "params": {
            "name": "Nvme0", "trtype": "tcp", "adrfam": "ipv4", "traddr": "127.0.0.1",
            "trsvcid": self.port, "subnqn": NAME,
        }});
        let path = self.directory.path().join("spdk.json");
        write_config(&path, &[("bdev", [&[attach], more].concat().into())]);
        format!("--memory 16MiB --flash {bdev} --spdk-config {}", path.display())
    }

    fn doctor(&self, flags: &str) -> Ran {
        let mut command = program(KVDOCKD);
        command.args(["doctor", "--listen=127.0.0.1:0", "--data-dir=data"]).args(flags.split(' '));
        Ran::of(command.current_dir(&self.directory))
    }
}

#[test]
fn blocks_and_invalidations_outlive_a_crash() {
    let target = Target::start(false);
    let flags = target.flags("Nvme0n1", &[]);
    assert_contains(&target.doctor(&flags).stdout, "take a flush");
    an_invalidation_outlives_a_crash((Node::start(&flags), flags));
}

#[test]
fn a_flush_reaches_the_drive() {
    let target = Target::start(true);
    assert_contains(&target.doctor(&target.flags("Nvme0n1", &[])).stdout, "fails a flush");
}

#[test]
fn a_stacked_bdev_passes_its_flushes_on_or_is_refused() {
    let target = Target::start(true);
    let stack = json!({"method": "bdev_passthru_create", "params": {"base_bdev_name": "Nvme0n1", "name": "top"}});
    let found = target.doctor(&target.flags("top", &[stack])).stdout;
    assert!(found.contains("fails a flush") || found.contains("volatile cache"), "{found}");
}

#[test]
fn a_command_that_hangs_is_a_miss_and_times_out() {
    let target = Target::start(false);
    let flags = target.flags("Nvme0n1", &[]);
    let mut node = Node::start(&flags);
    let blocks = chain(&node.cache(), 1, 4, 300_000);
    assert_stores(&node.cache(), &blocks);
    node.stop();
    node.restart(&flags);
    target.process.signal(Signal::STOP);
    assert_eq!(hits(&node.cache(), &blocks), 0);
    node.process.logged("Read failed");
    target.process.signal(Signal::CONT);
    let fresh = chain(&node.cache(), 100, 4, 300_000);
    wait_until("the node serves", || node.cache().store(&fresh).prefix() == 4);
    assert_loads(&node.cache(), &fresh);
}

#[test]
fn a_pcie_drive_is_refused_memory_that_can_move() {
    let mut node = Node::start("");
    node.stop();
    let attach = json!([{"method": "bdev_nvme_attach_controller", "params": {
        "name": "Nvme0", "trtype": "PCIe", "traddr": "ffff:ff:1f.7",
    }}]);
    write_config(&node.path("spdk.json"), &[("bdev", attach)]);
    let has_huge_pages =
        std::fs::read_to_string("/proc/sys/vm/nr_hugepages").unwrap().trim() != "0";
    let cause = if has_huge_pages { "SPDK refused it" } else { "reserved huge pages" };
    node.assert_refuses(
        &format!("--flash Nvme0n1 --spdk-config {}", node.path("spdk.json").display()),
        cause,
    );
}
