//! The job that takes the prefix for this node, and keeps its head current.
//!
//! The head is the one object that matters and is rewritten. Each write is conditional on the last,
//! so one that lands late does nothing, and of two nodes only one goes on.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use kvdock_history::{Doubt, Stamp};

use crate::format::{self, FormatError, HEAD, Head, SALTS};
use crate::owner::{BEATS_TO_WAIT, Claim, Owner, Past};
use crate::state::ArchiveState;
use crate::{Bucket, BucketError, Job, Report, Tag};

const RETRY_MS: u64 = 1000;

pub(crate) fn poll_job(shared: &Rc<RefCell<ArchiveState>>, bucket: &impl Bucket) -> Option<Job> {
    let state = &mut *shared.borrow_mut();
    let (owner, now) = (&mut state.owner, state.now);
    let is_beat_due =
        |(head, at): &(Head, u64)| head.is_running && now - at >= state.config.beat_ms;
    let sealed = state.sealed.as_ref().map_or(0, |pack| pack.object.stamp);
    let is_due = !owner.is_settled()
        || owner.written.as_ref().is_some_and(|own| is_beat_due(own) || own.0.last_stamp < sealed);
    if !is_due || owner.is_lost() || owner.busy_since.is_some() || now < owner.not_before {
        return None;
    }
    owner.busy_since = Some(now);
    let (shared, bucket) = (shared.clone(), bucket.clone());
    Some(Box::pin(async move {
        let outcome = run(&shared, &bucket).await;
        let state = &mut *shared.borrow_mut();
        (state.owner.busy_since, state.owner.is_in_doubt) = (None, outcome.is_err());
        if outcome.is_err() || state.owner.is_watching() {
            state.owner.not_before = state.now + RETRY_MS.min(state.config.beat_ms);
        }
        outcome.err().into_iter().for_each(|trouble| state.report(Report::Trouble(trouble)));
    }))
}

async fn run(shared: &RefCell<ArchiveState>, bucket: &impl Bucket) -> Result<(), String> {
    let failed = |verb, name, error: BucketError| format!("cannot {verb} {name}: {error}");
    let needs_reading = |owner: &Owner| owner.claim != Claim::Taken || owner.is_in_doubt;
    if needs_reading(&shared.borrow().owner) {
        let found = bucket.read(HEAD).await.map_err(|error| failed("read", HEAD, error))?;
        let state = &mut *shared.borrow_mut();
        state.examine(found)?;
        if state.owner.claim != Claim::Taken {
            return Ok(());
        }
    }
    let (head, salts, tag, began) = {
        let ArchiveState { owner, last_stamp, now, wall, config, .. } = &mut *shared.borrow_mut();
        // Stamps are reserved ahead, so that a pack need not wait for a write of the head.
        let ahead =
            if owner.wanted.is_running { *wall + BEATS_TO_WAIT * config.beat_ms } else { 0 };
        (owner.wanted.beat, owner.wanted.last_stamp) =
            (owner.wanted.beat + 1, ahead.max(*last_stamp));
        let has_salts = owner.written().is_some_and(|head| head.salts == owner.wanted.salts);
        (owner.wanted.clone(), owner.salts.clone().filter(|_| !has_salts), owner.tag.clone(), *now)
    };
    if let Some(salts) = salts {
        let put = bucket.put(SALTS, format::encode_salts(&salts).into()).await;
        put.map_err(|error| failed("write", SALTS, error))?;
    }
    let swapped = bucket.swap(HEAD, head.encode().into(), tag).await;
    let tag = swapped.map_err(|error| failed("write", HEAD, error))?;
    let owner = &mut shared.borrow_mut().owner;
    (owner.tag, owner.written, owner.past.journal) = (Some(tag), Some((head, began)), Vec::new());
    Ok(())
}

impl ArchiveState {
    fn examine(&mut self, found: Option<(Bytes, Tag)>) -> Result<(), String> {
        let (bytes, tag) = found.unzip();
        let head = match bytes.as_deref().map(Head::decode) {
            Some(Err(error @ FormatError::Version(_))) => return Err(format!("{HEAD}: {error}")),
            other => other,
        };
        let owner = &mut self.owner;
        let has_changed = std::mem::replace(&mut owner.tag, tag) != owner.tag;
        let Past { history, name, .. } = &owner.past;
        let (whole, run) = (head.clone().and_then(Result::ok), owner.wanted.stamp.run);
        let is_others = |head: &Head| head.stamp.run != run && !history.is_own(head.stamp);
        let is_this_runs = whole.as_ref().is_some_and(|head| head.stamp.run == run);
        let verdict = match (&head, &whole) {
            (Some(_), None) => Err(Doubt::Failed),
            _ => history.judge_bucket(name, whole.as_ref().map(|h| (h.stamp, !h.is_open, h.salts))),
        };
        let waited = |since| self.now - since >= BEATS_TO_WAIT * self.config.beat_ms;
        match owner.claim {
            Claim::Taken if !has_changed || is_this_runs => {}
            Claim::Taken if whole.as_ref().is_some_and(is_others) => self.lose(),
            // What this run has read stays true, whatever was put in the head's place.
            Claim::Taken if owner.written.is_some() => {}
            Claim::Watching(_) if has_changed => self.lose(),
            Claim::Watching(since) if !waited(since) => {}
            _ if verdict == Err(Doubt::Foreign) => self.lose(),
            Claim::Unread
                if whole.as_ref().is_some_and(|head| head.is_running && is_others(head)) =>
            {
                owner.claim = Claim::Watching(self.now);
                self.report(Report::Waiting(BEATS_TO_WAIT * self.config.beat_ms));
            }
            _ => self.take(whole.unwrap_or_default(), verdict),
        }
        Ok(())
    }

    fn take(&mut self, found: Head, verdict: Result<u64, Doubt>) {
        let Owner { past: Past { history, journal, .. }, wanted, claim, .. } = &mut self.owner;
        let position = verdict.unwrap_or(history.journal.end);
        let skipped = usize::try_from(position - history.journal.start).unwrap_or(usize::MAX);
        let missed: Vec<_> = journal.iter().skip(skipped).cloned().collect();
        wanted.stamp = Stamp { position, ..wanted.stamp };
        (wanted.void_below, wanted.links) = match verdict {
            Ok(_) => (found.void_below, found.links),
            Err(_) => (u64::MAX, Vec::new()),
        };
        (*claim, self.doubt) = (Claim::Taken, verdict.err());
        self.last_stamp = self.last_stamp.max(found.last_stamp);
        self.owner.wanted.is_open |= missed.iter().any(|entry| !entry.tenant.is_empty());
        missed.iter().for_each(|entry| self.invalidate(entry));
    }

    fn lose(&mut self) {
        self.owner.claim = Claim::Lost;
        self.catalogue.clear();
        (self.unsent, self.open_packs) = Default::default();
        self.report(Report::Lost);
    }
}
