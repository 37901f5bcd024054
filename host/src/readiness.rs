//! Waits for a socket on a Tokio runtime, which keeps no hold on it afterwards.

#![allow(unsafe_code)]

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::unix::AsyncFd;

use crate::Error;
use crate::socket::Socket;

/// Waits until a read, or a write, is worth trying.
pub(crate) async fn wait(socket: &mut Socket, wants_write: bool) -> Result<(), Error> {
    if socket.arm(wants_write) {
        tokio::task::yield_now().await;
        return Ok(());
    }
    let watched: Vec<_> = socket.watched(wants_write).collect();
    // SAFETY: each descriptor is borrowed, so it stays open for as long as it is registered.
    let register = |&(fd, flags)| Ok((unsafe { AsyncFd::register(fd) }?, flags));
    let registered = watched.iter().map(register).collect::<io::Result<Vec<(_, PollFlags)>>>();
    let registered = registered.map_err(|error| Error::Setup(format!("cannot poll: {error}")))?;
    poll_fn(|context| {
        let is_ready = registered.iter().any(|(fd, flags)| {
            fd.poll_read_ready(context).is_ready()
                || (flags.contains(PollFlags::OUT) && fd.poll_write_ready(context).is_ready())
        });
        if is_ready { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    drop(registered);
    let mut polled: Vec<_> = watched.iter().map(|(fd, flags)| PollFd::new(fd, *flags)).collect();
    let _ = poll(&mut polled, Some(&Timespec::default()));
    let found: Vec<_> = polled.iter().map(PollFd::revents).collect();
    socket.take_news(&mut found.into_iter());
    Ok(())
}
