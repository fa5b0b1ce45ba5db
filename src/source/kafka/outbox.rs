//! What the consumer's thread has fetched and the pipeline has not yet taken.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Notify;

use crate::meter::Backlog;
use crate::model::Timestamp;
use crate::source::Event;

pub struct Outbox {
    limit: usize,
    state: Mutex<State>,
    filled: Notify,
}

struct State {
    events: VecDeque<(Result<Event>, usize)>,
    bytes: usize,
    /// Everything that arrived before this has been fetched.
    fetched_through: Timestamp,
    /// With no broker, nothing to poll is not the same as caught up.
    troubled_at: Option<Timestamp>,
}

/// The client repeats a complaint about this often.
const TROUBLE: Duration = Duration::from_secs(35);

impl Outbox {
    pub fn new(limit: usize, now: Timestamp) -> Self {
        Self {
            limit,
            state: Mutex::new(State { events: VecDeque::new(), bytes: 0, fetched_through: now, troubled_at: None }),
            filled: Notify::new(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn send(&self, event: Result<Event>, bytes: usize) {
        let mut state = self.lock();
        if let Ok(Event::Batch(batch)) = &event
            && let Some(last) = batch.messages.last()
        {
            (state.fetched_through, state.troubled_at) = (batch.provenance(last).arrived, None);
        }
        state.bytes += bytes;
        state.events.push_back((event, bytes));
        self.filled.notify_one();
    }

    /// Dropping the future loses nothing.
    pub async fn take(&self) -> Result<Event> {
        loop {
            if let Some(event) = self.pop() {
                return event;
            }
            self.filled.notified().await;
        }
    }

    fn pop(&self) -> Option<Result<Event>> {
        let mut state = self.lock();
        let (event, bytes) = state.events.pop_front()?;
        state.bytes -= bytes;
        Some(event)
    }

    pub fn is_full(&self) -> bool {
        self.lock().bytes > self.limit
    }

    pub fn is_empty(&self) -> bool {
        self.lock().events.is_empty()
    }

    /// The time that the slowest partition has come to.
    pub fn reached(&self, time: Timestamp) {
        self.lock().fetched_through = time;
    }

    pub fn troubled(&self, now: Timestamp) {
        self.lock().troubled_at = Some(now);
    }

    /// A round of polls has found nothing more.
    pub fn caught_up(&self, now: Timestamp) {
        let mut state = self.lock();
        if state.troubled_at.is_none_or(|time| now.since(time) >= TROUBLE) {
            state.fetched_through = now;
        }
    }

    pub fn backlog(&self, now: Timestamp) -> Backlog {
        let state = self.lock();
        let oldest = |(event, _): &(Result<Event>, usize)| match event {
            Ok(Event::Batch(batch)) => batch.messages.first().map(|first| batch.provenance(first).arrived),
            _ => None,
        };
        Backlog {
            fetch_lag: now.since(state.fetched_through),
            oldest: state.events.iter().filter_map(oldest).min(),
            bytes: state.bytes,
            limit: self.limit,
        }
    }
}
