//! Time, randomness and CPU, passed in so that a seeded simulation can drive the real code.

use std::future::Future;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use chrono::Utc;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::allocator;
use crate::model::Timestamp;

/// One reader cannot feed more, and each holds memory of its own.
const MOST_WORKERS: usize = 8;

/// What the simulation switches off, one at a time, to show that it would notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Safeguard {
    OwnCommit,
    MessageIds,
    PositionFence,
}

#[derive(Clone, Debug)]
pub struct World {
    mode: Mode,
    random: Arc<Mutex<fastrand::Rng>>,
}

#[derive(Clone, Debug)]
enum Mode {
    Real(Arc<ThreadPool>),
    /// Time is tokio's paused clock and CPU work runs in place, so a seed decides everything.
    #[cfg(any(test, feature = "fuzz"))]
    Simulated {
        epoch: tokio::time::Instant,
        without: Option<Safeguard>,
        has_delays: bool,
    },
}

impl World {
    pub fn real() -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // A worker that panics fails its own job, whose result then never comes.
        let workers = ThreadPoolBuilder::new().num_threads(cores.min(MOST_WORKERS)).panic_handler(drop).build()?;
        // fastrand seeds itself from the clock, which two processes can share.
        let (seed, more) = uuid::Uuid::new_v4().as_u64_pair();
        Ok(Self::new(Mode::Real(Arc::new(workers)), seed ^ more))
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub fn simulated(seed: u64, without: Option<Safeguard>) -> Self {
        Self::new(Mode::Simulated { epoch: tokio::time::Instant::now(), without, has_delays: false }, seed)
    }

    /// Some results of CPU work come late, so that jobs overtake each other and timers fire in between.
    #[cfg(test)]
    pub fn with_delays(mut self) -> Self {
        if let Mode::Simulated { has_delays, .. } = &mut self.mode {
            *has_delays = true;
        }
        self
    }

    /// Always true outside a simulation.
    pub fn has(&self, _safeguard: Safeguard) -> bool {
        match &self.mode {
            Mode::Real(_) => true,
            #[cfg(any(test, feature = "fuzz"))]
            Mode::Simulated { without, .. } => *without != Some(_safeguard),
        }
    }

    fn new(mode: Mode, seed: u64) -> Self {
        Self { mode, random: Arc::new(Mutex::new(fastrand::Rng::with_seed(seed))) }
    }

    pub fn now(&self) -> Timestamp {
        match &self.mode {
            Mode::Real(_) => Timestamp(Utc::now().timestamp_micros()),
            #[cfg(any(test, feature = "fuzz"))]
            Mode::Simulated { epoch, .. } => Timestamp(1_800_000_000_000_000 + epoch.elapsed().as_micros() as i64),
        }
    }

    pub fn cores(&self) -> usize {
        match &self.mode {
            Mode::Real(workers) => workers.current_num_threads(),
            #[cfg(any(test, feature = "fuzz"))]
            Mode::Simulated { .. } => 2,
        }
    }

    pub fn random(&self) -> u64 {
        self.random.lock().unwrap_or_else(PoisonError::into_inner).u64(..)
    }

    pub fn uuid(&self) -> uuid::Uuid {
        let bits = u128::from(self.random()) << 64 | u128::from(self.random());
        uuid::Builder::from_random_bytes(bits.to_be_bytes()).into_uuid()
    }

    /// Starts `work` off the async threads, without waiting for the result to be awaited.
    pub fn compute<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let job = move || {
            if !sender.is_closed() {
                drop(sender.send(work()));
            }
            allocator::trim();
        };
        let ready_at: Option<tokio::time::Instant> = match &self.mode {
            Mode::Real(workers) => {
                workers.spawn_fifo(job);
                allocator::trim();
                None
            }
            #[cfg(any(test, feature = "fuzz"))]
            Mode::Simulated { has_delays, .. } => {
                job();
                has_delays
                    .then(|| self.random() % 128)
                    .and_then(|number| number.checked_sub(96))
                    .map(|millis| tokio::time::Instant::now() + Duration::from_millis(millis))
            }
        };
        async move {
            if let Some(time) = ready_at {
                tokio::time::sleep_until(time).await;
            }
            receiver.await.context("a worker thread stopped")?
        }
    }
}

/// Waits that double up to a ceiling, with full jitter.
pub struct Backoff {
    next: Duration,
    ceiling: Duration,
}

impl Backoff {
    pub fn new(first: Duration, ceiling: Duration) -> Self {
        Self { next: first, ceiling }
    }

    pub fn next_wait(&mut self, world: &World) -> Duration {
        let wait = self.next * (world.random() % 1000 + 1) as u32 / 1000;
        self.next = (self.next * 2).min(self.ceiling);
        wait
    }

    pub async fn wait(&mut self, world: &World) {
        tokio::time::sleep(self.next_wait(world)).await;
    }
}
