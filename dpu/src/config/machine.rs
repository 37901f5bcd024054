//! What the machine lets this process have.

use std::fs::read_to_string;
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};

pub(crate) const HUGE_POOL: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";

/// Bytes that can be taken without swapping or an out-of-memory kill, if the kernel tells.
pub(crate) fn available_memory() -> Option<u64> {
    let ordinary = (meminfo("MemAvailable:")? * 1024).min(cgroup_limit().unwrap_or(u64::MAX));
    Some(ordinary + reserved_huge_bytes())
}

/// Free bytes in the pool that arenas come from. With 64 KiB pages that is not the default one.
pub(crate) fn reserved_huge_bytes() -> u64 {
    let free = read_to_string(format!("{HUGE_POOL}/free_hugepages")).unwrap_or_default();
    free.trim().parse::<u64>().unwrap_or(0) * (2 << 20)
}

/// The free huge pages of the default size, which SPDK uses.
#[cfg(feature = "spdk")]
pub(crate) fn free_huge_pages() -> u64 {
    meminfo("HugePages_Free:").unwrap_or(0)
}

fn meminfo(field: &str) -> Option<u64> {
    let text = read_to_string("/proc/meminfo").ok()?;
    text.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?.parse().ok()
}

/// The lowest limit from this process's cgroup up to the root, under either version.
fn cgroup_limit() -> Option<u64> {
    let membership = read_to_string("/proc/self/cgroup").ok()?;
    let groups = membership.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let is_memory = controllers.split(',').any(|controller| controller == "memory");
        match controllers {
            "" => Some(("/sys/fs/cgroup", path, "memory.max")),
            _ => is_memory.then_some(("/sys/fs/cgroup/memory", path, "memory.limit_in_bytes")),
        }
    });
    // A container has its own group at the root, and none of the path.
    let files = groups.flat_map(|(root, path, file)| {
        Path::new(path).ancestors().map(move |group| Path::new(root).join(group).join(file))
    });
    files.filter_map(|file| read_to_string(file).ok()?.trim().parse().ok()).min()
}

/// Raises the limit on open files as far as allowed, and returns it.
pub(crate) fn raise_file_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // On a refusal the old limit stands, and is what gets reported.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Keeps the calling thread on one core.
pub(crate) fn pin_to(core: usize) -> std::io::Result<()> {
    let mut only = CpuSet::new();
    only.set(core);
    Ok(sched_setaffinity(None, &only)?)
}
