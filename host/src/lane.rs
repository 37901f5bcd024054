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
use crate::dial::{Dialer, Target};
use crate::driver::{Driver, Mail};
use crate::engine::{Call, NodeId};
use crate::lent::Lent;
use crate::socket::Doorbell;
use crate::{Error, Options, Report};

const MAX_BLOCKS_PER_CALL: usize = 65_536;
const MAX_CALLS_PER_LANE: usize = 4096;

#[derive(Debug)]
struct Mailbox {
    /// `None` while a thread holds it.
    driver: Option<Box<Driver>>,
    mail: Vec<Mail>,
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
        let dialer = Arc::new(Dialer::new(options.clone()));
        let mut all = Self { lanes: Vec::new(), dialer, clock: Instant::now() };
        for _ in 0..options.lanes.get() {
            let driver = Some(Driver::new(options, all.clock));
            let lane = Arc::new(Lane {
                mailbox: Mutex::new(Mailbox { driver, mail: Vec::new(), is_closing: false }),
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
        let Some((lane, mail)) = self.assign(call, completion) else { return };
        let mut mailbox = lock(&lane.mailbox);
        mailbox.mail.push(mail);
        match mailbox.driver.take_if(|_| !attended.is_zero()) {
            Some(driver) => {
                let until = self.deadline(attended);
                drop(lane.drive(mailbox, driver, until, &|_, _| completion.is_done()));
            }
            None => lane.alert(mailbox),
        }
    }

    pub fn cancel(&self, completion: &Arc<Completion>) {
        for (lane, _) in &self.lanes {
            lane.post(Mail::Cancel(completion.clone()));
        }
    }

    /// Picks the least busy lane for a call, or completes the call if it is over a limit.
    fn assign(&self, call: Call<Lent>, completion: &Arc<Completion>) -> Option<(&Arc<Lane>, Mail)> {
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
            return Some((lane, Mail::Call(Box::new(call), ticket)));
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
    fn post(&self, mail: Mail) {
        let mut mailbox = lock(&self.mailbox);
        mailbox.mail.push(mail);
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
            let (has_mail, is_closing) = (!mailbox.mail.is_empty(), mailbox.is_closing);
            mailbox = match mailbox
                .driver
                .take_if(|driver| has_mail || is_closing || !driver.is_idle())
            {
                None => self.wanted.wait(mailbox).unwrap_or_else(PoisonError::into_inner),
                Some(driver) if !has_mail && is_over(&driver, is_closing) => return driver.close(),
                Some(driver) => {
                    self.drive(mailbox, driver, Duration::MAX, &|driver, is_closing| {
                        driver.is_idle() || is_over(driver, is_closing)
                    })
                }
            };
        }
    }

    /// Runs the driver until `is_enough`, or `until` on its clock, then puts it back.
    fn drive<'a>(
        self: &'a Arc<Self>,
        mut mailbox: MutexGuard<'a, Mailbox>,
        mut driver: Box<Driver>,
        until: Duration,
        is_enough: &dyn Fn(&Driver, bool) -> bool,
    ) -> MutexGuard<'a, Mailbox> {
        let mut has_stopped = false;
        while !has_stopped {
            let (mail, is_closing) = (std::mem::take(&mut mailbox.mail), mailbox.is_closing);
            drop(mailbox);
            let turn = catch_unwind(AssertUnwindSafe(|| {
                driver.advance(mail, &self.dialer, |node, target| self.dial(node, target));
                self.is_shut_out.store(driver.is_shut_out(), Ordering::Relaxed);
                has_stopped = is_enough(&driver, is_closing) || self.clock.elapsed() >= until;
                if !has_stopped {
                    driver.wait(&self.doorbell, until);
                }
            }));
            if turn.is_err() {
                // Dropping the old driver fails its calls, so that a bug costs only misses.
                driver = Driver::new(&self.dialer.options, self.clock);
            }
            mailbox = lock(&self.mailbox);
        }
        if !driver.is_idle() || !mailbox.mail.is_empty() || mailbox.is_closing {
            self.wanted.notify_one();
        }
        mailbox.driver = Some(driver);
        mailbox
    }

    /// Looking a name up can block for long, so each dial has a thread of its own.
    fn dial(self: &Arc<Self>, node: NodeId, target: Target) {
        let (lane, own) = (self.clone(), target.clone());
        let dial = move || {
            let dialed = lane.dialer.dial(&own);
            lane.post(Mail::Dialed(node, own, dialed));
        };
        if let Err(error) = thread::Builder::new().name("kvdock-dial".into()).spawn(dial) {
            let error = Error::Setup(format!("cannot start a thread to connect: {error}"));
            self.post(Mail::Dialed(node, target, Err(error)));
        }
    }
}
