//! Opens files and block devices for direct I/O, for one node at a time.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail, ensure};
use kvdock_proto::size;
use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::{Errno, retry_on_intr};

const BUSY_WAIT: Duration = Duration::from_secs(3);
pub(crate) const IN_USE: &str = "another kvdockd is using it, or it is listed twice";

/// Makes the file if it is missing and `may_create`.
pub(super) fn open(path: &Path, may_create: bool) -> anyhow::Result<File> {
    let kind = std::fs::metadata(path).ok().map(|metadata| metadata.file_type());
    let is_device = kind.is_some_and(|kind| kind.is_block_device());
    ensure!(
        kind.is_none_or(|kind| kind.is_file() || is_device),
        "it is neither a file nor a block device; name a file, such as one in this directory"
    );
    let mut options = OpenOptions::new();
    // A drive that has vanished must not become a file in memory.
    let is_among_devices = path.parent().is_some_and(|parent| parent == Path::new("/dev"))
        || path.starts_with("/dev/disk");
    options.read(true).write(true).create(may_create && !is_among_devices);
    // The kernel then refuses a device that is mounted, or is part of an array.
    options.mode(0o600).custom_flags(if is_device { libc::O_EXCL } else { 0 });
    let opened = while_busy(|| options.open(path), |error| error.kind() == ErrorKind::ResourceBusy);
    let file = opened.map_err(|error| match error.kind() {
        ErrorKind::ResourceBusy => anyhow!("it is mounted, or {IN_USE}"),
        ErrorKind::NotFound if !(may_create || is_among_devices) => {
            anyhow!(error).context("it does not exist; --flash-size makes a file")
        }
        _ => error.into(),
    })?;
    if rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_err() {
        tracing::warn!("{path:?} refuses O_DIRECT, so its blocks will also be in the page cache");
    }
    lock(file)
}

/// Whether `open` failed as it does for a drive that has died.
pub(super) fn is_gone(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(io::Error::raw_os_error);
    matches!(code, Some(libc::ENOENT | libc::ENODEV | libc::ENXIO | libc::EIO | libc::EROFS))
}

pub(super) fn lock(file: File) -> anyhow::Result<File> {
    match while_busy(|| file.try_lock(), |error| matches!(error, TryLockError::WouldBlock)) {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!(IN_USE),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// A node that was killed holds its devices until the kernel has ended its I/O.
fn while_busy<T, E>(attempt: impl Fn() -> Result<T, E>, is_busy: fn(&E) -> bool) -> Result<T, E> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(error) if is_busy(&error) && started.elapsed() < BUSY_WAIT => {
                std::thread::sleep(Duration::from_millis(10));
            }
            outcome => return outcome,
        }
    }
}

pub(super) fn size(mut file: &File) -> io::Result<u64> {
    file.seek(SeekFrom::End(0))
}

pub(super) fn is_regular(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.is_file())
}

/// The first run at or after `from` that is not a hole.
pub(super) fn next_data(file: &File, from: u64) -> io::Result<Option<Range<u64>>> {
    use rustix::fs::SeekFrom::{Data, Hole};
    match rustix::fs::seek(file, Data(from)) {
        Ok(start) => Ok(Some(start..rustix::fs::seek(file, Hole(start))?)),
        Err(Errno::NXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Takes a file's room now, so that no write finds the file system full.
pub(super) fn allocate(file: &File, bytes: u64, is_blank: bool) -> anyhow::Result<()> {
    let (had, space) = (file.metadata()?, rustix::fs::fstatvfs(file)?);
    let (lacks, free) =
        (bytes.saturating_sub(had.blocks() * 512), space.f_bavail.saturating_mul(space.f_frsize));
    let remedy = || {
        let [lacks, free] = [lacks, free].map(size::format);
        anyhow!("it needs {lacks} more, and its file system has {free} free; lower --flash-size")
    };
    ensure!(space.f_blocks == 0 || lacks <= free, remedy());
    if lacks == 0 && had.len() >= bytes {
        return Ok(());
    }
    // On tmpfs the end of an io_uring interrupts it, as a signal would.
    match retry_on_intr(|| rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes)) {
        Err(Errno::OPNOTSUPP) => file.set_len(bytes.max(had.len()))?,
        Err(error @ (Errno::NOSPC | Errno::DQUOT)) => {
            // The file system keeps what it had taken by then.
            file.set_len(if is_blank { 0 } else { had.len() })?;
            file.set_len(had.len())?;
            return Err(remedy().context(error));
        }
        other => other?,
    }
    Ok(file.sync_all()?)
}
