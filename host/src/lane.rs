//! Decides which thread moves a call's bytes.
//!
//! A lane is a [`Driver`] that one thread at a time may hold. A blocking caller that finds it free
//! runs its own call, with no switch of threads. Everything else falls to the lane's own thread.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::completion::{Completion, Ticket, lock};
use crate::dial::Dialer;
use crate::driver::{Driver, LaneMessage};
use crate::lent::Lent;
use crate::router::{Call, Dial};
use crate::socket::Doorbell;
use crate::{Error, Options, Report};

const MAX_BLOCKS_PER_CALL: usize = 65_536;
const MAX_CALLS_PER_LANE: usize = 4096;

#[derive(Debug)]
struct Mailbox {
    /// `None` while a thread holds it.
    driver: Option<Box<Driver>>,
    messages: Vec<LaneMessage>,
    is_closing: bool,
}

#[derive(Debug)]
struct Lane {
    mailbox: Mutex<Mailbox>,
    /// Wakes the lane's thread, when the driver is free and has work.
    wanted: Condvar,
    /// Wakes the thread that holds the driver.
    doorbell: Doorbell,
    load: Arc<AtomicUsize>,
    /// Such a lane fails at once, so it would always look the least busy.
    is_shut_out: AtomicBool,
    dialer: Arc<Dialer>,
    clock: Instant,
}

/// All of a client's lanes.
#[derive(Debug)]
pub(crate) struct Lanes {
    lanes: Vec<(Arc<Lane>, JoinHandle<()>)>,
    pub dialer: Arc<Dialer>,
    clock: Instant,
}

impl Lanes {
    pub fn new(options: &Arc<Options>) -> io::Result<Self> {
        let dialer = Arc::new(Dialer::new(options.clone())?);
        let mut all = Self { lanes: Vec::new(), dialer, clock: Instant::now() };
        for _ in 0..options.lanes.get() {
            let driver = Some(Driver::new(options, all.clock));
            let lane = Arc::new(Lane {
                mailbox: Mutex::new(Mailbox { driver, messages: Vec::new(), is_closing: false }),
                wanted: Condvar::new(),
                doorbell: Doorbell::new()?,
                load: Arc::default(),
                is_shut_out: AtomicBool::new(false),
                dialer: all.dialer.clone(),
                clock: all.clock,
            });
            let own = lane.clone();
            let thread = thread::Builder::new().name("kvdock".into()).spawn(move || own.serve())?;
            all.lanes.push((lane, thread));
        }
        Ok(all)
    }

    /// When a call that starts now must end, on the drivers' clock.
    pub fn deadline(&self, timeout: Duration) -> Duration {
        self.clock.elapsed().saturating_add(timeout)
    }

    pub fn run(&self, call: Call<Lent>) -> Report {
        let completion = Arc::default();
        self.start(call, &completion, Duration::MAX);
        completion.take()
    }

    /// If the lane is free, this thread runs the call for at most `attended`.
    pub fn start(&self, call: Call<Lent>, completion: &Arc<Completion>, attended: Duration) {
        let Some((lane, message)) = self.assign(call, completion) else { return };
        let mut mailbox = lock(&lane.mailbox);
        mailbox.messages.push(message);
        match mailbox.driver.take_if(|_| !attended.is_zero()) {
            Some(driver) => {
                let until = self.deadline(attended);
                drop(lane.drive(mailbox, driver, Some(until), &|_, _| completion.is_done()));
            }
            None => lane.alert(mailbox),
        }
    }

    pub fn cancel(&self, completion: &Arc<Completion>) {
        for (lane, _) in &self.lanes {
            lane.post(LaneMessage::Cancel(completion.clone()));
        }
    }

    /// Picks the least busy lane for a call, or completes the call if it is over a limit.
    fn assign(
        &self,
        call: Call<Lent>,
        completion: &Arc<Completion>,
    ) -> Option<(&Arc<Lane>, LaneMessage)> {
        let (lane, load) = loop {
            let loads =
                self.lanes.iter().map(|(lane, _)| (lane, lane.load.load(Ordering::Relaxed)));
            let best =
                loads.min_by_key(|&(lane, load)| (lane.is_shut_out.load(Ordering::Relaxed), load));
            let (lane, load) = best.expect("there is a lane");
            if lane
                .load
                .compare_exchange(load, load + 1, Ordering::Relaxed, Ordering::Relaxed)
                .is_ok()
            {
                break (lane, load);
            }
        };
        let blocks = call.items.len();
        let ticket = Ticket::new(completion.clone(), blocks, lane.load.clone());
        let excess = if blocks > MAX_BLOCKS_PER_CALL {
            "a call takes at most 65,536 blocks; split it"
        } else if load >= MAX_CALLS_PER_LANE {
            "4,096 calls are unfinished on every lane; wait for some before starting more"
        } else {
            return Some((lane, LaneMessage::Call(Box::new(call), ticket)));
        };
        drop(call);
        ticket.complete(Report::failed(blocks, Error::OverLimit(excess)));
        None
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        for (lane, _) in &self.lanes {
            let mut mailbox = lock(&lane.mailbox);
            mailbox.is_closing = true;
            lane.alert(mailbox);
        }
        for (_, thread) in self.lanes.drain(..) {
            // A buffer or a waker that is dropped on a lane's thread may hold the last handle.
            if thread.thread().id() != thread::current().id() {
                let _ = thread.join();
            }
        }
    }
}

impl Lane {
    fn post(&self, message: LaneMessage) {
        let mut mailbox = lock(&self.mailbox);
        mailbox.messages.push(message);
        self.alert(mailbox);
    }

    /// Makes sure that some thread looks at the mailbox.
    fn alert(&self, mailbox: MutexGuard<'_, Mailbox>) {
        let is_free = mailbox.driver.is_some();
        drop(mailbox);
        if is_free { self.wanted.notify_one() } else { self.doorbell.ring() }
    }

    /// The body of the lane's thread.
    fn serve(self: Arc<Self>) {
        let is_over = |driver: &Driver, is_closing| is_closing && !driver.has_calls();
        let mut mailbox = lock(&self.mailbox);
        loop {
            let (has_messages, is_closing) = (!mailbox.messages.is_empty(), mailbox.is_closing);
            mailbox = match mailbox
                .driver
                .take_if(|driver| has_messages || is_closing || !driver.is_idle())
            {
                None => self.wanted.wait(mailbox).unwrap_or_else(PoisonError::into_inner),
                Some(driver) if !has_messages && is_over(&driver, is_closing) => {
                    return driver.close();
                }
                Some(driver) => self.drive(mailbox, driver, None, &|driver, is_closing| {
                    driver.is_idle() || is_over(driver, is_closing)
                }),
            };
        }
    }

    /// Runs the driver until `is_enough`, then puts it back. A caller also gives the time, on the
    /// driver's clock, until which it attends.
    fn drive<'a>(
        self: &'a Arc<Self>,
        mut mailbox: MutexGuard<'a, Mailbox>,
        mut driver: Box<Driver>,
        attended: Option<Duration>,
        is_enough: &dyn Fn(&Driver, bool) -> bool,
    ) -> MutexGuard<'a, Mailbox> {
        let (until, mut has_stopped) = (attended.unwrap_or(Duration::MAX), false);
        while !has_stopped {
            let (messages, is_closing) =
                (std::mem::take(&mut mailbox.messages), mailbox.is_closing);
            drop(mailbox);
            let turn = catch_unwind(AssertUnwindSafe(|| {
                driver.advance(messages, &self.dialer, |dial| self.dial(dial));
                self.is_shut_out.store(driver.is_shut_out(), Ordering::Relaxed);
                has_stopped = is_enough(&driver, is_closing) || self.clock.elapsed() >= until;
                if !has_stopped {
                    driver.wait(&self.doorbell, until, attended.is_some());
                }
            }));
            if turn.is_err() {
                // Dropping the old driver fails its calls, so that a bug costs only misses.
                driver = Driver::new(&self.dialer.options, self.clock);
            }
            mailbox = lock(&self.mailbox);
        }
        if !driver.is_idle() || !mailbox.messages.is_empty() || mailbox.is_closing {
            self.wanted.notify_one();
        }
        mailbox.driver = Some(driver);
        mailbox
    }

    fn dial(self: &Arc<Self>, dial: Dial) {
        let lane = self.clone();
        self.dialer.spawn(async move {
            let dialed = lane.dialer.dial(&dial).await;
            lane.post(LaneMessage::Dialed(dial, dialed));
        });
    }
}
