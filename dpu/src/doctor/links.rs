//! Checks of the links that hosts connect over: TCP, shared memory, RDMA and DOCA.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::SocketAddr;
use std::path::PathBuf;

use kvdock_links::{Region, absence, doca, rdma};
use kvdock_proto::Link;
use kvdock_proto::defaults::MOST_LANES;

use super::{Check, Status};
use crate::config::{Config, layout};

fn status_without(link: Link, config: &Config) -> Status {
    if config.links.required.contains(&link) { Status::Fail } else { Status::Unused }
}

pub(super) fn port(config: &Config) -> Check {
    let address = config.listen;
    match TcpListener::bind(address) {
        Ok(_) => Check::ok("tcp", format!("{address} is free")),
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            let fix = "unless it is this node, stop what has it, or change --listen";
            Check::amiss("tcp", Status::Warn, format!("{address} is in use"), fix)
        }
        Err(error) => {
            let found = format!("cannot listen on {address}: {error}");
            Check::amiss("tcp", Status::Fail, found, "give --listen an address of this machine")
        }
    }
}

pub(super) fn shared_memory(config: &Config) -> Check {
    const NAME: &str = "shared memory";
    let directory =
        config.links.shm_socket.as_ref().and_then(|path| std::path::absolute(path).ok());
    let is_usable = |path: &PathBuf| {
        path.parent().is_some_and(super::storage::is_writable)
            && SocketAddr::from_pathname(path).is_ok()
            && !path.symlink_metadata().is_ok_and(|found| !found.file_type().is_socket())
    };
    if let Some(path) = directory.filter(|path| !is_usable(path)) {
        let fix = "make its directory, or give --shm-socket a short path that is free";
        return Check::amiss(
            NAME,
            status_without(Link::Shm, config),
            format!("cannot make {path:?}"),
            fix,
        );
    }
    match Region::new(1) {
        Ok(_) => Check::ok(NAME, "sealed memfds work"),
        Err(error) => {
            let fix = "allow memfd_create and fallocate in the seccomp profile";
            Check::amiss(NAME, Status::Warn, format!("cannot make a sealed memfd: {error}"), fix)
        }
    }
}

/// Also tells how many devices the node would lock its memory for.
pub(super) fn rdma(config: &Config) -> (Check, u64) {
    let settings = &config.links;
    let device_ports =
        match rdma::Devices::default().device_ports(&settings.rdma, settings.traffic_class) {
            Ok(ports) => ports,
            Err(error) => {
                let fix = "give the port's interface an address, and see `rdma link`";
                return (
                    Check::of_error(
                        "rdma",
                        status_without(Link::Rdma, config),
                        &error.to_string(),
                        fix,
                    ),
                    0,
                );
            }
        };
    let ports: Vec<_> = device_ports.iter().map(ToString::to_string).collect();
    if !settings.tried.contains(&Link::Rdma) {
        let fix = "to offer it, listen on an address other than loopback, or name it in --links";
        return (Check::amiss("rdma", Status::Unused, ports.join(", "), fix), 0);
    }
    let devices: BTreeSet<_> = ports.iter().map(|port| port.split(':').next()).collect();
    let needed = MOST_LANES.get() * usize::from(layout::count_shards(config, None).unwrap_or(1));
    let tried: io::Result<Vec<_>> = device_ports.iter().map(|port| port.probe(needed)).collect();
    let found =
        |pairs| format!("{}: a copy works, and so do {pairs} queue pairs", ports.join(", "));
    let check = match tried.map(|pairs| pairs.into_iter().min().unwrap_or(0)) {
        Ok(pairs) if pairs >= needed => Check::ok("rdma", found(pairs)),
        Ok(pairs) => {
            let fix = format!(
                "one host process can need {needed}, and takes TCP for the rest, so raise `ulimit -l` \
                 or the function's limits that `ibv_devinfo -v` shows, or lower --shards"
            );
            Check::amiss("rdma", Status::Warn, found(pairs), fix)
        }
        Err(error) => {
            let fix = "check the port's address and MTU, and that no firewall drops UDP port 4791";
            Check::of_error("rdma", Status::Warn, &error.to_string(), fix)
        }
    };
    (check, devices.len() as u64)
}

pub(super) fn doca(config: &Config) -> Check {
    let fix = "on a BlueField, set --doca-device and --doca-representor to addresses that \
               `doca_caps --list-devs` and `--list-rep-devs` show";
    match config.links.doca.as_ref().map(doca::probe) {
        Some(Ok(limits)) => Check::ok("doca", limits),
        Some(Err(error)) => Check::of_error("doca", Status::Fail, &error.to_string(), fix),
        None => {
            let found = absence(Link::Doca).unwrap_or_else(|| "no device is set".into());
            Check::of_error("doca", Status::Unused, &found, fix)
        }
    }
}
