//! A progress engine and the life of its contexts. Callbacks only queue [`Event`]s, so none of the
//! driver runs inside DOCA.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use kvdock_doca_sys as sys;
use rustix::event::epoll;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use rustix::time::{timerfd_create, timerfd_settime};

use super::channel::Peer;
use super::dma::Job;
use super::{ask, check};

/// How often to look again at what DOCA may not notify of: a full queue, or a change of state.
pub(super) const RETRY: Duration = Duration::from_millis(1);
/// Comch need not notify of anything, so it is polled. The gap between two looks is this part of the
/// time since anything last happened, which is then also the most that polling adds to a wait.
const POLL_DIVISOR: u32 = 8;
/// A peer that never pauses must not hold the thread.
const STEPS: usize = 256;
const TIME_TO_STOP: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) enum Event {
    Connected(Peer),
    Disconnected(Peer),
    Message(Peer, Vec<u8>),
    /// With the sender's name for its link.
    Sent(u64, io::Result<()>),
    Copied(Job, io::Result<()>),
}

#[derive(Debug)]
pub(super) struct Engine {
    raw: *mut sys::doca_pe,
    handle: sys::doca_notification_handle_t,
    events: RefCell<VecDeque<Event>>,
    timer: OwnedFd,
    /// Watches the handle and the timer.
    signal: OwnedFd,
    is_armed: Cell<bool>,
    is_timed: Cell<bool>,
    has_more: Cell<bool>,
    last_news: Cell<Instant>,
}

impl Engine {
    pub fn new() -> io::Result<Self> {
        let doing = "make a progress engine";
        let mut engine = Self {
            timer: timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
            signal: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            // SAFETY: the call gives the engine.
            raw: unsafe { ask(doing, |out| sys::doca_pe_create(out)) }?,
            handle: -1,
            events: RefCell::default(),
            is_armed: Cell::default(),
            is_timed: Cell::default(),
            has_more: Cell::default(),
            last_news: Cell::new(Instant::now()),
        };
        let raw = engine.raw;
        // SAFETY: the engine is alive, and its handle is a descriptor that lives as long.
        let handle = unsafe {
            // The thread also wakes for other reasons, and then progress must cover every context.
            check(sys::doca_pe_set_event_mode(raw, sys::DOCA_PE_EVENT_MODE_PROGRESS_ALL), doing)?;
            engine.handle = ask(doing, |out| sys::doca_pe_get_notification_handle(raw, out))?;
            BorrowedFd::borrow_raw(engine.handle)
        };
        for source in [handle, engine.timer.as_fd()] {
            let data = epoll::EventData::new_u64(0);
            epoll::add(&engine.signal, source, data, epoll::EventFlags::IN)?;
        }
        Ok(engine)
    }

    pub fn signal(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }

    /// Hands over what has happened. A connection may be gone already at an event that comes
    /// before its `Disconnected`, so `handle` must not use it.
    pub fn progress(&self, mut handle: impl FnMut(Event)) {
        self.has_more.set((0..STEPS).all(|_| {
            let has_moved = self.step();
            if has_moved {
                self.expect_news();
            }
            std::iter::from_fn(|| self.events.borrow_mut().pop_front()).for_each(&mut handle);
            has_moved
        }));
    }

    pub fn expect_news(&self) {
        self.last_news.set(Instant::now());
    }

    /// How long until Comch is to be looked at again.
    pub fn poll_gap(&self, longest: Duration) -> Duration {
        (self.last_news.get().elapsed() / POLL_DIVISOR).min(longest)
    }

    /// Makes the signal readable when a copy ends, or after `nap`. Progress undoes that.
    pub fn arm(&self, nap: Option<Duration>) {
        // SAFETY: the engine is alive.
        let status = unsafe { sys::doca_pe_request_notification(self.raw) };
        self.is_armed.set(status == sys::DOCA_SUCCESS);
        let has_more = self.has_more.get() || !self.events.borrow().is_empty();
        let naps =
            [nap, has_more.then_some(Duration::ZERO), (!self.is_armed.get()).then_some(RETRY)];
        self.set_timer(naps.into_iter().flatten().min());
    }

    /// Makes the signal stop being readable.
    pub fn disarm(&self) {
        if self.is_armed.replace(false) {
            // SAFETY: the engine is alive, and this is its handle.
            unsafe { sys::doca_pe_clear_notification(self.raw, self.handle) };
        }
        self.set_timer(None);
    }

    fn step(&self) -> bool {
        self.disarm();
        // SAFETY: the engine is alive, and no callback comes here.
        unsafe { sys::doca_pe_progress(self.raw) != 0 }
    }

    fn set_timer(&self, nap: Option<Duration>) {
        if self.is_timed.replace(nap.is_some()) || nap.is_some() {
            // Zero turns it off.
            let nap = nap.map_or(Duration::ZERO, |nap| nap.max(Duration::from_nanos(1)));
            let (it_value, it_interval) = (nap.try_into().unwrap_or_default(), Timespec::default());
            let time = Itimerspec { it_interval, it_value };
            let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time);
        }
    }

    /// # Safety
    /// `data` is the user data of a [`Context`], which is making a callback.
    pub unsafe fn queue(data: sys::doca_data, event: Event) {
        // SAFETY: a context's user data is its engine, which it holds.
        unsafe { &*data.ptr.cast::<Self>() }.events.borrow_mut().push_back(event);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // SAFETY: its contexts have held it until now.
        unsafe { sys::doca_pe_destroy(self.raw) };
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ContextState {
    Idle,
    Starting,
    Running,
    Stopping,
}

pub(super) struct Context {
    pub raw: *mut sys::doca_ctx,
    engine: Rc<Engine>,
    destroy: Option<Box<dyn FnOnce()>>,
}

impl Context {
    /// # Safety
    /// The context is new. `destroy` destroys it, and holds what it was made on.
    pub unsafe fn new(
        engine: &Rc<Engine>,
        raw: *mut sys::doca_ctx,
        destroy: Box<dyn FnOnce()>,
    ) -> io::Result<Self> {
        let context = Self { raw, engine: engine.clone(), destroy: Some(destroy) };
        let data = sys::doca_data { ptr: Rc::as_ptr(engine).cast_mut().cast() };
        // SAFETY: both are alive, and the context is idle.
        unsafe {
            check(sys::doca_ctx_set_user_data(raw, data), "set up a context")?;
            check(sys::doca_pe_connect_ctx(engine.raw, raw), "set up a context")?;
        }
        Ok(context)
    }

    pub fn state(&self) -> ContextState {
        // SAFETY: the context is alive, and the call gives its state.
        match unsafe { ask("give a state", |out| sys::doca_ctx_get_state(self.raw, out)) } {
            Ok(sys::DOCA_CTX_STATE_IDLE) => ContextState::Idle,
            Ok(sys::DOCA_CTX_STATE_STARTING) => ContextState::Starting,
            Ok(sys::DOCA_CTX_STATE_RUNNING) => ContextState::Running,
            _ => ContextState::Stopping,
        }
    }

    /// Does nothing unless it is idle, and does not wait until it runs.
    pub fn start(&self, doing: &str) -> io::Result<()> {
        if self.state() != ContextState::Idle {
            return Ok(());
        }
        // SAFETY: the context is alive and idle.
        match unsafe { sys::doca_ctx_start(self.raw) } {
            sys::DOCA_ERROR_IN_PROGRESS => Ok(()),
            status => check(status, doing),
        }
    }

    /// Does not wait until it is idle.
    pub fn stop(&self) {
        if matches!(self.state(), ContextState::Starting | ContextState::Running) {
            // SAFETY: the context is alive and started. Its state tells how this went.
            unsafe { sys::doca_ctx_stop(self.raw) };
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.stop();
        let started = Instant::now();
        while self.state() != ContextState::Idle {
            if started.elapsed() > TIME_TO_STOP {
                // It cannot be destroyed, and may yet use what it holds.
                return std::mem::forget((self.destroy.take(), self.engine.clone()));
            }
            if !self.engine.step() {
                std::thread::sleep(Duration::from_micros(20));
            }
        }
        self.destroy.take().into_iter().for_each(|destroy| destroy());
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.state().fmt(out)
    }
}
