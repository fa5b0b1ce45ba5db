//! Counts what a pipeline does and what that costs, and knows how far behind it is.

mod health;
pub mod planner;
mod prices;
mod prometheus;
mod summary;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use self::prometheus::render;
use crate::model::Timestamp;
pub use health::{Backlog, Health};
pub use prices::{Extras, Prices};
pub use summary::{Counts, Summary};

/// Request counts by service and kind.
pub type Requests = BTreeMap<&'static str, BTreeMap<&'static str, u64>>;

type Probe = Arc<dyn Fn(Timestamp) -> Backlog + Send + Sync>;

#[derive(Default)]
pub struct Meter {
    prices: Prices,
    tally: Mutex<Tally>,
    health: Mutex<Health>,
    probe: Mutex<Option<Probe>>,
    /// Bytes of the input that have been read, and how many there are, where that is known.
    pub input_read: AtomicU64,
    pub input_size: AtomicU64,
}

#[derive(Clone, Default)]
struct Tally {
    requests: Requests,
    extras: Extras,
    counts: Counts,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Meter {
    pub fn new(prices: Prices) -> Self {
        Self { prices, ..Self::default() }
    }

    pub fn request(&self, service: &'static str, kind: &'static str) {
        *lock(&self.tally).requests.entry(service).or_default().entry(kind).or_default() += 1;
    }

    /// In dollars.
    pub fn price(&self, service: &'static str, kind: &'static str, count: u64) -> f64 {
        self.prices.cost(&[(service, [(kind, count)].into())].into(), Extras::default())
    }

    pub fn billed(&self, add: impl FnOnce(&mut Extras)) {
        add(&mut lock(&self.tally).extras);
    }

    pub fn landed(&self, counts: Counts) {
        lock(&self.tally).counts += counts;
    }

    pub fn counts(&self) -> Counts {
        lock(&self.tally).counts
    }

    pub fn update(&self, change: impl FnOnce(&mut Health)) {
        change(&mut lock(&self.health));
    }

    pub fn health(&self) -> Health {
        lock(&self.health).clone()
    }

    /// Sets how the source's backlog is found, when it is asked for.
    pub fn watch(&self, probe: impl Fn(Timestamp) -> Backlog + Send + Sync + 'static) {
        *lock(&self.probe) = Some(Arc::new(probe));
    }

    pub fn backlog(&self, now: Timestamp) -> Backlog {
        let probe = lock(&self.probe).clone();
        probe.map(|probe| probe(now)).unwrap_or_default()
    }

    pub fn input_progress(&self) -> (u64, u64) {
        (self.input_read.load(Ordering::Relaxed), self.input_size.load(Ordering::Relaxed))
    }

    pub fn summary(&self, seconds: f64) -> Summary {
        self.summarise(lock(&self.tally).clone(), seconds)
    }

    /// What was counted since this was last called.
    pub fn take_summary(&self, seconds: f64) -> Summary {
        self.summarise(std::mem::take(&mut lock(&self.tally)), seconds)
    }

    fn summarise(&self, Tally { requests, extras, counts }: Tally, seconds: f64) -> Summary {
        Summary::new(counts, seconds, self.prices.cost(&requests, extras), requests)
    }
}

impl std::fmt::Debug for Meter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.counts().fmt(f)
    }
}
