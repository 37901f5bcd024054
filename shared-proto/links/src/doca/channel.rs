//! A Comch server or client.

use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvdock_doca_sys as sys;

use super::device::{Device, Representor};
use super::engine::{Context, ContextState, Engine, Event, RETRY};
use super::{ask, check, check_room};

/// Send tasks, and receive queue entries. A client's queue holds all that its credits let come.
const SERVER_DEPTH: u32 = 1024;
const CLIENT_DEPTH: u32 = 128;

/// It is valid until it is disconnected, from either side, or its context stops running.
pub(super) type Peer = *mut sys::doca_comch_connection;

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub message: u32,
    pub sends: u32,
    /// Zero for no limit.
    pub clients: u32,
    /// With its final zero.
    pub name: u32,
    queue: u32,
}

impl Limits {
    pub fn of(device: &Device) -> io::Result<Self> {
        let (doing, info) = ("give the limits of Comch", device.info());
        // SAFETY: the device is open, and each call gives a number.
        unsafe {
            Ok(Self {
                message: ask(doing, |out| sys::doca_comch_cap_get_max_msg_size(info, out))?,
                sends: ask(doing, |out| sys::doca_comch_cap_get_max_send_tasks(info, out))?,
                clients: ask(doing, |out| sys::doca_comch_cap_get_max_clients(info, out))?,
                name: ask(doing, |out| sys::doca_comch_cap_get_max_name_len(info, out))?,
                queue: ask(doing, |out| sys::doca_comch_cap_get_max_recv_queue_size(info, out))?,
            })
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Side {
    Server(*mut sys::doca_comch_server),
    Client(*mut sys::doca_comch_client),
}

/// What a send task owns, since DOCA may read the message until the task ends.
struct Parcel {
    link: u64,
    bytes: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct Channel {
    pub context: Context,
    side: Side,
    busy_until: Option<Instant>,
}

impl Channel {
    /// It is idle.
    pub fn server(engine: &Rc<Engine>, at: Representor, name: &CStr) -> io::Result<Self> {
        let (doing, limits) = ("make a Comch server", Limits::of(at.device())?);
        let (sends, queue) = (limits.sends.min(SERVER_DEPTH), limits.queue.min(SERVER_DEPTH));
        // SAFETY: the server is new and idle, and its context holds the representor.
        unsafe {
            let (device, name) = (at.device().raw, name.as_ptr());
            let raw = ask(doing, |out| sys::doca_comch_server_create(device, at.raw, name, out))?;
            let destroy = Box::new(move || {
                sys::doca_comch_server_destroy(raw);
                drop(at);
            });
            let context = Context::new(engine, sys::doca_comch_server_as_ctx(raw), destroy)?;
            for status in [
                sys::doca_comch_server_set_max_msg_size(raw, limits.message),
                sys::doca_comch_server_set_recv_queue_size(raw, queue),
                sys::doca_comch_server_task_send_set_conf(raw, Some(sent), Some(sent), sends),
                sys::doca_comch_server_event_msg_recv_register(raw, Some(received)),
                sys::doca_comch_server_event_connection_status_changed_register(
                    raw,
                    Some(connected),
                    Some(disconnected),
                ),
            ] {
                check(status, doing)?;
            }
            Ok(Self { context, side: Side::Server(raw), busy_until: None })
        }
    }

    /// It is idle.
    pub fn client(engine: &Rc<Engine>, device: Arc<Device>, name: &CStr) -> io::Result<Self> {
        let (doing, limits) = ("make a Comch client", Limits::of(&device)?);
        let (sends, queue) = (limits.sends.min(CLIENT_DEPTH), limits.queue.min(CLIENT_DEPTH));
        // SAFETY: the client is new and idle, and its context holds the device.
        unsafe {
            let raw =
                ask(doing, |out| sys::doca_comch_client_create(device.raw, name.as_ptr(), out))?;
            let destroy = Box::new(move || {
                sys::doca_comch_client_destroy(raw);
                drop(device);
            });
            let context = Context::new(engine, sys::doca_comch_client_as_ctx(raw), destroy)?;
            for status in [
                sys::doca_comch_client_set_max_msg_size(raw, limits.message),
                sys::doca_comch_client_set_recv_queue_size(raw, queue),
                sys::doca_comch_client_task_send_set_conf(raw, Some(sent), Some(sent), sends),
                sys::doca_comch_client_event_msg_recv_register(raw, Some(received)),
            ] {
                check(status, doing)?;
            }
            Ok(Self { context, side: Side::Client(raw), busy_until: None })
        }
    }

    /// A running client's connection.
    pub fn server_peer(&self) -> Option<Peer> {
        let (Side::Client(raw), ContextState::Running) = (self.side, self.context.state()) else {
            return None;
        };
        // SAFETY: the client is running, and the call gives its connection.
        unsafe { ask("connect", |out| sys::doca_comch_client_get_connection(raw, out)) }.ok()
    }

    /// False if there is no room for now. Otherwise an [`Event::Sent`] follows, with `link`.
    ///
    /// # Safety
    /// The peer is this channel's, and has not been disconnected.
    pub unsafe fn send(&mut self, peer: Peer, link: u64, bytes: Vec<u8>) -> io::Result<bool> {
        if self.context.state() != ContextState::Running {
            return Err(io::Error::new(ErrorKind::ConnectionAborted, "Comch has stopped"));
        }
        let (at, length) =
            (bytes.as_ptr().cast(), bytes.len().try_into().map_err(io::Error::other)?);
        let (parcel, mut task) = (Box::into_raw(Box::new(Parcel { link, bytes })), null_mut());
        // SAFETY: the caller's promise. A submitted task owns the parcel, and `sent` frees both.
        let status = unsafe {
            let out = &raw mut task;
            let mut status = match self.side {
                Side::Server(raw) => {
                    sys::doca_comch_server_task_send_alloc_init(raw, peer, at, length, out)
                }
                Side::Client(raw) => {
                    sys::doca_comch_client_task_send_alloc_init(raw, peer, at, length, out)
                }
            };
            if status == sys::DOCA_SUCCESS {
                let task = sys::doca_comch_task_send_as_task(task);
                sys::doca_task_set_user_data(task, sys::doca_data { ptr: parcel.cast() });
                status = sys::doca_task_submit(task);
                if status == sys::DOCA_SUCCESS {
                    return Ok(true);
                }
                sys::doca_task_free(task);
            }
            drop(Box::from_raw(parcel));
            status
        };
        check_room(status, "send a message")
            .inspect(|_| self.busy_until = Some(Instant::now() + RETRY))
    }

    /// How long until a send is worth trying again, if the last one found no room.
    pub fn pause(&self) -> Option<Duration> {
        self.busy_until.map(|end| end.saturating_duration_since(Instant::now()))
    }

    /// Ends the pause if its time is up, or if a send has ended and so made room.
    pub fn resume(&mut self, has_sent: bool) {
        self.busy_until.take_if(|end| has_sent || *end <= Instant::now());
    }

    /// False if it must be tried again.
    ///
    /// # Safety
    /// The peer is this running server's, and has not been disconnected.
    pub unsafe fn disconnect(&self, peer: Peer) -> bool {
        let Side::Server(raw) = self.side else { return true };
        // SAFETY: the caller's promise.
        unsafe { sys::doca_comch_server_disconnect(raw, peer) != sys::DOCA_ERROR_AGAIN }
    }
}

unsafe extern "C" fn sent(
    task: *mut sys::doca_comch_task_send,
    parcel: sys::doca_data,
    engine: sys::doca_data,
) {
    // SAFETY: DOCA hands back a task of `Channel::send`, once.
    unsafe {
        let task = sys::doca_comch_task_send_as_task(task);
        let result = check(sys::doca_task_get_status(task), "send a message");
        sys::doca_task_free(task);
        let Parcel { link, bytes: _bytes } = *Box::from_raw(parcel.ptr.cast());
        Engine::queue(engine, Event::Sent(link, result));
    }
}

unsafe extern "C" fn received(
    _: *mut sys::doca_comch_event_msg_recv,
    bytes: *mut u8,
    length: u32,
    peer: Peer,
) {
    // SAFETY: the bytes and the peer are valid during the callback.
    unsafe {
        let bytes = std::slice::from_raw_parts(bytes, length as usize).to_vec();
        queue(peer, Event::Message(peer, bytes));
    }
}

type Change = *mut sys::doca_comch_event_connection_status_changed;

unsafe extern "C" fn connected(_: Change, peer: Peer, has_succeeded: u8) {
    if has_succeeded != 0 {
        // SAFETY: the peer is valid during the callback.
        unsafe { queue(peer, Event::Connected(peer)) };
    }
}

unsafe extern "C" fn disconnected(_: Change, peer: Peer, _: u8) {
    // SAFETY: the peer is valid during the callback.
    unsafe { queue(peer, Event::Disconnected(peer)) };
}

unsafe fn queue(peer: Peer, event: Event) {
    // SAFETY: the caller's peer belongs to a server or to a client, and so to a `Context`.
    unsafe {
        let context = match sys::doca_comch_server_get_server_ctx(peer) {
            server if !server.is_null() => sys::doca_comch_server_as_ctx(server),
            _ => sys::doca_comch_client_as_ctx(sys::doca_comch_client_get_client_ctx(peer)),
        };
        if let Ok(engine) = ask("find a context", |out| sys::doca_ctx_get_user_data(context, out)) {
            Engine::queue(engine, event);
        }
    }
}
