//! What hosts do through the shim, with every hit compared byte for byte.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use kvdock::{BlockId, Namespace, Outcome, Report};

#[derive(Debug)]
pub struct Hosts {
    pub cache: Namespace,
    pub calls: AtomicU64,
    pub wrong_blocks: AtomicU64,
    pub errors: Mutex<Vec<String>>,
    pub is_done: AtomicBool,
}

/// What computing the block would give.
pub fn contents(id: &BlockId, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Rng::with_seed(id.key().placement_keys().under(kvdock_proto::Spans::Long)).fill(&mut bytes);
    bytes
}

impl Hosts {
    pub fn new(cache: Namespace) -> Self {
        let (calls, wrong_blocks, errors, is_done) = Default::default();
        Self { cache, calls, wrong_blocks, errors, is_done }
    }

    pub fn id(&self, name: &str) -> BlockId {
        self.cache.keys().named(None, name.as_bytes())
    }

    /// Loads the blocks, then computes and stores those that miss. Gives how many did.
    pub fn serve(&self, ids: &[BlockId], length: usize) -> usize {
        let mut blocks: Vec<_> = ids.iter().map(|&id| (id, vec![0; length])).collect();
        let (report, mut missed) = (self.note(self.cache.load(&mut blocks)), Vec::new());
        for ((id, loaded), outcome) in blocks.into_iter().zip(report.outcomes()) {
            let computed = contents(&id, length);
            match outcome {
                Outcome::Done => {
                    _ = self.wrong_blocks.fetch_add((loaded != computed).into(), Relaxed)
                }
                _ => missed.push((id, computed)),
            }
        }
        if !missed.is_empty() {
            self.note(self.cache.store(&missed));
        }
        missed.len()
    }

    /// Serves prompts that span several nodes, and some that must be stored again each time.
    pub fn keep_busy(&self, mut rng: Rng) {
        while !self.is_done.load(Relaxed) {
            let (prompt, mut chain) = (rng.u8(..32), Vec::new());
            for _ in 0..20 {
                chain.push(self.cache.keys().named(chain.last(), &[prompt]));
            }
            self.serve(&chain, 20_000);
            if rng.u8(..4) == 0 {
                self.note(self.cache.invalidate(&chain));
            }
        }
    }

    fn note(&self, report: Report) -> Report {
        self.calls.fetch_add(1, Relaxed);
        if let (Some(error), Ok(mut errors)) = (report.error(), self.errors.lock()) {
            errors.push(error.to_string());
        }
        report
    }
}
