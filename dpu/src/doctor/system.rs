//! Checks of the kernel, memory and cores.

use std::fs::read_to_string;

use kvdock_proto::{Link, size};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities, sched_getaffinity};

use super::{Check, Status};
use crate::config::machine;
use crate::config::{Config, Io};
use crate::storage::flash;

pub(super) fn kernel() -> Check {
    let system = rustix::system::uname();
    let (release, machine) =
        (system.release().to_string_lossy(), system.machine().to_string_lossy());
    let page = size::format(rustix::param::page_size() as u64);
    let found = format!("Linux {release} on {machine}, with pages of {page}");
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    if version[..] >= [5, 11][..] {
        Check::ok("kernel", found)
    } else {
        Check::amiss(
            "kernel",
            Status::Warn,
            found,
            "run Linux 5.11 or later, for flash on io_uring",
        )
    }
}

pub(super) fn io_uring(config: &Config) -> Check {
    let Err(error) = flash::probe_uring() else { return Check::ok("io_uring", "it works") };
    let status = match config.io {
        _ if config.flash.is_none() => Status::Unused,
        Io::IoUring => Status::Fail,
        Io::Auto => Status::Warn,
        Io::Epoll => Status::Unused,
    };
    let fix = "allow io_uring in the seccomp profile, and set the sysctl kernel.io_uring_disabled \
               to 0; with --io auto flash uses threads meanwhile";
    Check::amiss("io_uring", status, format!("it is not usable: {error}"), fix)
}

/// Each RDMA device counts the memory against the limit anew.
pub(super) fn locked_memory(config: &Config, rdma_devices: u64) -> Check {
    const NAME: &str = "locked memory";
    let may_lock_all =
        capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK));
    let Some(limit) = getrlimit(Resource::Memlock).current.filter(|_| !may_lock_all) else {
        return Check::ok(NAME, "there is no limit");
    };
    let has_spdk = config.flash.as_ref().is_some_and(|flash| flash.spdk_config.is_some());
    let others = u64::from(config.links.doca.is_some()) + u64::from(has_spdk);
    let needed = config.memory.saturating_mul(rdma_devices + others);
    let found = format!(
        "the limit is {}, and these settings lock {}",
        size::format(limit),
        size::format(needed)
    );
    if needed <= limit {
        return Check::ok(NAME, found);
    }
    let is_fatal = others > 0 || config.links.required.contains(&Link::Rdma);
    let fix = "run `ulimit -l unlimited` first; the packaged service has no limit";
    Check::amiss(NAME, if is_fatal { Status::Fail } else { Status::Warn }, found, fix)
}

pub(super) fn huge_pages(config: &Config) -> Check {
    const NAME: &str = "huge pages";
    let reserved = machine::reserved_huge_bytes();
    let mode = read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    let found = format!(
        "{} are reserved and free, for {} of memory",
        size::format(reserved),
        size::format(config.memory)
    );
    if reserved >= config.memory {
        Check::ok(NAME, found)
    } else if mode.contains("[always]") || mode.contains("[madvise]") {
        Check::ok(NAME, format!("{found}; transparent ones serve the rest"))
    } else {
        // Each shard rounds up.
        let pages = config.memory.div_ceil(2 << 20) + 64;
        let fix = format!(
            "write {pages} to {}/nr_hugepages, or turn transparent ones on",
            machine::HUGE_POOL
        );
        Check::amiss(NAME, Status::Warn, found, fix)
    }
}

pub(super) fn cores(config: &Config) -> Check {
    let Ok(allowed) = sched_getaffinity(None) else { return Check::ok("cores", "any") };
    // A thread may move to an isolated core, though it never starts there.
    let is_reachable =
        |core| std::thread::spawn(move || machine::pin_to(core).is_ok()).join().unwrap_or(false);
    match config.cores.iter().find(|&&core| !allowed.is_set(core) && !is_reachable(core)) {
        Some(core) => {
            let found = format!("core {core} cannot be used");
            Check::amiss("cores", Status::Fail, found, "change --cores")
        }
        None => Check::ok("cores", format!("{} are available", allowed.count())),
    }
}
