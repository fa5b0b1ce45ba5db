//! The one buffer that all shards fetch into. It is bounded in bytes, and fair.
//!
//! A shard reserves room before it fetches. It may hold an equal share of the buffer among the
//! shards that hold anything, with one share kept for a newcomer. Batches leave in turn.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::batch::OVERHEAD;
use crate::meter::Backlog;
use crate::model::{Batch, Timestamp};

/// A reply can be larger than was reserved for it, so the calls under way are bounded too.
const PARALLEL_CALLS: usize = 48;

pub struct Buffer {
    limit: usize,
    /// Nothing is fetched unless the pipeline is waiting for it.
    is_in_turn: bool,
    state: Mutex<State>,
    calls: Arc<Semaphore>,
    pub filled: Notify,
    freed: Notify,
}

#[derive(Default)]
struct State {
    queues: BTreeMap<usize, Queue>,
    /// Held and reserved.
    bytes: usize,
    /// The queues that hold or have reserved anything.
    busy: usize,
    last_served: usize,
    is_wanted: bool,
}

#[derive(Default)]
struct Queue {
    batches: VecDeque<Batch>,
    bytes: usize,
    /// How far behind the last reply was, and when the next is due.
    progress: Option<(Duration, Timestamp)>,
}

pub struct Reservation {
    buffer: Arc<Buffer>,
    shard: usize,
    pub bytes: usize,
    _call: Option<OwnedSemaphorePermit>,
}

fn size(batch: &Batch) -> usize {
    batch.payload_size() + batch.messages.len() * OVERHEAD
}

impl State {
    fn resize(&mut self, shard: usize, added: usize, removed: usize) {
        let queue = self.queues.entry(shard).or_default();
        let was_busy = queue.bytes > 0;
        queue.bytes = queue.bytes + added - removed;
        self.busy = self.busy + usize::from(queue.bytes > 0) - usize::from(was_busy);
        self.bytes = self.bytes + added - removed;
    }
}

impl Buffer {
    /// With `prefetch` 0, `least` bounds one round of replies.
    pub fn new(prefetch: usize, least: usize) -> Arc<Self> {
        Arc::new(Self {
            limit: if prefetch == 0 { least } else { prefetch }.max(1),
            is_in_turn: prefetch == 0,
            state: Mutex::default(),
            calls: Arc::new(Semaphore::new(PARALLEL_CALLS)),
            filled: Notify::new(),
            freed: Notify::new(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn grant(&self, shard: usize, wanted: usize) -> Option<usize> {
        let mut state = self.lock();
        let own = state.queues.get(&shard).map_or(0, |queue| queue.bytes);
        let share = (self.limit / (state.busy + 1 + usize::from(own == 0))).max(1);
        let granted = wanted.max(1).min(share.saturating_sub(own)).min(self.limit.saturating_sub(state.bytes));
        // A sliver of room is not worth one of the shard's five calls a second.
        let is_worthwhile = granted >= wanted.min(share / 3).max(1);
        (is_worthwhile && (!self.is_in_turn || (state.is_wanted && own == 0))).then(|| {
            state.resize(shard, granted, 0);
            granted
        })
    }

    /// Waits for room for up to `wanted` bytes.
    pub async fn reserve(self: &Arc<Self>, shard: usize, wanted: usize) -> Reservation {
        loop {
            let freed = self.freed.notified();
            let call = self.calls.clone().acquire_owned().await.ok();
            if let Some(bytes) = self.grant(shard, wanted) {
                return Reservation { buffer: self.clone(), shard, bytes, _call: call };
            }
            drop(call);
            freed.await;
        }
    }

    pub fn push(&self, shard: usize, batches: impl IntoIterator<Item = Batch>) {
        let mut state = self.lock();
        for batch in batches {
            state.resize(shard, size(&batch), 0);
            state.queues.entry(shard).or_default().batches.push_back(batch);
            self.filled.notify_one();
        }
    }

    pub fn report(&self, shard: usize, progress: Option<(Duration, Timestamp)>) {
        self.lock().queues.entry(shard).or_default().progress = progress;
    }

    /// The next batch in turn, with no more than `room` gives for its shard, except to finish a record.
    pub fn take(&self, room: impl Fn(usize) -> usize) -> Option<(usize, Batch)> {
        let mut state = self.lock();
        let in_turn = state.queues.range(state.last_served + 1..).chain(state.queues.range(..=state.last_served));
        let found = in_turn
            .filter(|(_, queue)| !queue.batches.is_empty())
            .map(|(shard, _)| *shard)
            .find(|shard| room(*shard) > 0);
        if std::mem::replace(&mut state.is_wanted, found.is_none()) != found.is_none() || found.is_some() {
            self.freed.notify_waiters();
        }
        let shard = found?;
        let batches = &mut state.queues.get_mut(&shard)?.batches;
        let mut batch = batches.pop_front()?;
        batch.split_after(room(shard)).into_iter().for_each(|rest| batches.push_front(rest));
        state.last_served = shard;
        state.resize(shard, 0, size(&batch));
        Some((shard, batch))
    }

    pub fn holds(&self, shard: usize) -> bool {
        self.lock().queues.get(&shard).is_some_and(|queue| !queue.batches.is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.lock().queues.values().all(|queue| queue.batches.is_empty())
    }

    /// Forgets a shard that has ended and holds nothing.
    pub fn close(&self, shard: usize) {
        self.lock().queues.remove(&shard);
    }

    pub fn backlog(&self, now: Timestamp) -> Backlog {
        let state = self.lock();
        let lag = |(behind, due): (Duration, Timestamp)| behind + now.since(due);
        let oldest = |queue: &Queue| queue.batches.iter().find_map(Batch::oldest);
        Backlog {
            fetch_lag: state.queues.values().filter_map(|queue| queue.progress).map(lag).max().unwrap_or_default(),
            oldest: state.queues.values().filter_map(oldest).min(),
            bytes: state.queues.values().flat_map(|queue| &queue.batches).map(Batch::payload_size).sum(),
            limit: self.limit,
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.buffer.lock().resize(self.shard, 0, self.bytes);
        self.buffer.freed.notify_waiters();
    }
}
