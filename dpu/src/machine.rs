//! What the machine lets this process have.

use std::fs::read_to_string;
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Bytes that can be taken without swapping or an out-of-memory kill, if the kernel tells.
pub(crate) fn available_memory() -> Option<u64> {
    let ordinary = (meminfo("MemAvailable:")? * 1024).min(cgroup_limit().unwrap_or(u64::MAX));
    Some(ordinary + free_huge_pages() * meminfo("Hugepagesize:").unwrap_or(0) * 1024)
}

pub(crate) fn free_huge_pages() -> u64 {
    meminfo("HugePages_Free:").unwrap_or(0)
}

fn meminfo(field: &str) -> Option<u64> {
    let text = read_to_string("/proc/meminfo").ok()?;
    text.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?.parse().ok()
}

/// The lowest limit from this process's cgroup up to the root.
fn cgroup_limit() -> Option<u64> {
    let membership = read_to_string("/proc/self/cgroup").ok()?;
    let own = membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or("");
    let root = Path::new("/sys/fs/cgroup");
    let version_2 = Path::new(own).ancestors().map(|group| root.join(group).join("memory.max"));
    let files = version_2.chain([root.join("memory/memory.limit_in_bytes")]);
    files.filter_map(|file| read_to_string(file).ok()?.trim().parse().ok()).min()
}

/// Raises the limit on open files as far as allowed, and returns it.
pub(crate) fn raise_file_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // On a refusal the old limit stands, and is what gets reported.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
