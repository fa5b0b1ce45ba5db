//! Hands out one flush's batches, says when the flush is due, and can hand them out again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::config::{Cadence, Config, FlushPolicy, Memory};
use super::opener::{Opener, Tools};
use crate::meter::Meter;
use crate::record::{Batch, Message, MessageId, Positions, World};
use crate::source::{Delivery, Event, Source};

/// A source that can seek is asked to only when more than this must be read again.
const KEPT_OF_SEEKABLE: usize = 8 << 20;
/// A flush that is this overdue makes the pipeline unhealthy.
const STALL: Duration = Duration::from_secs(300);

pub struct Intake {
    pub source: Box<dyn Source>,
    opener: Opener,
    meter: Arc<Meter>,
    world: World,
    policy: FlushPolicy,
    /// Ends a flush before the policy would, for one whose messages need much memory later.
    pub most_messages: usize,
    kept_limit: usize,
    most_positions: usize,
    /// A larger one is warned of.
    largest_record: usize,
    stop: CancellationToken,
    is_stopping: bool,
    /// Read from the source and not yet handed out.
    backlog: VecDeque<Batch>,
    /// The positions at the last restart. A stream may still give messages that they cover.
    resumed_from: Positions,
    wants_realigning: bool,
    /// When a flush is due even if it is empty, so that the pipeline can see to other things.
    pub wake_at: Option<Instant>,
    flush: Handed,
    /// When the oldest message that is not in the table will have waited long enough.
    deadline: Option<Instant>,
    /// Nothing more is fetched for the open flush.
    is_due: bool,
    /// The open flush was full before it was handed back. Fetching more would only hold it up.
    was_full: bool,
    /// Messages that were taken out of the open flush because the table has them.
    pub duplicates: Vec<MessageId>,
    has_lingered: bool,
    has_ended: bool,
    /// Reported once everything that came before it has been committed.
    failure: Option<anyhow::Error>,
}

/// What the open flush has been handed.
#[derive(Default)]
struct Handed {
    batches: Vec<Batch>,
    /// Some are not in `batches`.
    is_partial: bool,
    is_full: bool,
    messages: usize,
    positions: usize,
    bytes: usize,
}

impl Intake {
    pub fn new(
        source: Box<dyn Source>,
        config: &Config,
        stop: CancellationToken,
        meter: Arc<Meter>,
        tools: Tools,
    ) -> Self {
        Self {
            source,
            world: tools.world.clone(),
            opener: Opener::new(tools),
            meter,
            resumed_from: Positions::new(),
            wants_realigning: false,
            wake_at: None,
            policy: config.flush,
            most_messages: usize::MAX,
            kept_limit: config.memory.kept_input(),
            largest_record: config.memory.largest_record(),
            most_positions: config.memory.positions(),
            stop,
            is_stopping: false,
            backlog: VecDeque::new(),
            flush: Handed::default(),
            deadline: None,
            is_due: false,
            was_full: false,
            duplicates: Vec::new(),
            has_lingered: false,
            has_ended: false,
            failure: None,
        }
    }

    /// The flush's next batch, of at most `most` messages, or `None` when the flush is due.
    /// Dropping the future loses nothing.
    pub async fn next(&mut self, most: usize) -> Option<Batch> {
        let room =
            self.policy.messages.unwrap_or(usize::MAX).min(self.most_messages).saturating_sub(self.flush.messages);
        let can_seek = self.source.delivery() == Delivery::Seekable;
        let is_full =
            if can_seek { self.flush.positions >= self.most_positions } else { self.flush.bytes >= self.kept_limit };
        if room == 0 || is_full {
            self.fill();
        }
        if room == 0 || self.flush.is_full {
            return None;
        }
        let mut batch = match self.backlog.pop_front() {
            Some(batch) => batch,
            None => self.fetch().await?,
        };
        batch.split_after(most.min(room)).into_iter().for_each(|rest| self.backlog.push_front(rest));
        self.hold(&batch);
        self.warn_of_large_record(&batch);
        self.deadline = self.deadline.or_else(|| Instant::now().checked_add(self.policy.interval));
        self.flush.messages += batch.messages.len();
        self.flush.positions += batch.positions.len();
        self.flush.bytes +=
            batch.payload_size() + batch.messages.len() * (size_of::<Message>() + batch.origin.overhead());
        self.flush.is_partial |= can_seek && self.flush.bytes > KEPT_OF_SEEKABLE;
        if self.flush.is_partial {
            self.flush.batches.clear()
        } else {
            self.flush.batches.push(batch.clone())
        }
        Some(batch)
    }

    /// One record cannot be cut, so it is landed whatever it takes.
    fn warn_of_large_record(&mut self, batch: &Batch) {
        let lengths = batch.messages.iter().map(|message| (message.end - message.start) as usize);
        if batch.data.len() > self.largest_record
            && let Some(length) = lengths.max().filter(|length| *length > self.largest_record)
        {
            self.largest_record = usize::MAX;
            tracing::warn!(
                "a message of {} MiB may take more than --memory allows; give each pipeline {} for such messages",
                length.div_ceil(1 << 20),
                Memory::for_record(length)
            );
        }
    }

    fn hold(&self, batch: &Batch) {
        let oldest = if self.source.delivery() == Delivery::Seekable {
            batch.messages.first().map(|first| batch.origin.arrived(first))
        } else {
            batch.oldest()
        };
        self.meter.update(|health| {
            health.oldest_held = health.oldest_held.into_iter().chain(oldest).min();
            health.stalled_at.get_or_insert_with(|| self.world.now().after(self.policy.interval).after(STALL));
        });
    }

    /// `None` if the table has all of it.
    fn uncovered(&self, mut batch: Batch) -> Option<Batch> {
        if self.source.delivery() != Delivery::Stream {
            return Some(batch);
        }
        if batch.messages.is_empty() {
            return (!self.source.is_behind(&batch.positions, &self.resumed_from)).then_some(batch);
        }
        batch.messages.drain(..batch.covered(&self.resumed_from));
        (!batch.messages.is_empty()).then_some(batch)
    }

    /// The flush can hold no more.
    pub fn fill(&mut self) {
        match self.policy.cadence {
            Cadence::Continuous => self.flush.is_full = true,
            Cadence::Once => self.stop.cancel(),
        }
    }

    /// Keeps a flush that is due open a little longer, once. False if nothing more could join it.
    pub fn linger(&mut self, time: Duration) -> bool {
        let can_linger = self.is_due && !self.flush.is_full && !self.has_ended && !self.has_lingered;
        if can_linger {
            (self.is_due, self.has_lingered, self.deadline) = (false, true, Some(Instant::now() + time));
        }
        can_linger
    }

    async fn fetch(&mut self) -> Option<Batch> {
        while !self.has_ended && !self.is_due && !self.was_full {
            let deadline = self
                .deadline
                .or(self.wake_at)
                .filter(|_| self.policy.cadence == Cadence::Continuous || !self.is_stopping);
            tokio::select! {
                biased;
                () = self.stop.cancelled(), if !self.is_stopping => {
                    self.is_stopping = true;
                    self.source.stop();
                }
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => match self.policy.cadence {
                    Cadence::Continuous => self.is_due = true,
                    Cadence::Once => self.stop.cancel(),
                },
                event = self.opener.next(&mut *self.source) => match event {
                    Ok(Event::Batch(batch)) => {
                        if let Some(batch) = self.uncovered(batch) {
                            return Some(batch);
                        }
                    }
                    Ok(Event::Realign) => (self.is_due, self.wants_realigning) = (true, true),
                    Ok(Event::Flush) => self.is_due = true,
                    Ok(Event::End) => self.has_ended = true,
                    Err(error) => (self.has_ended, self.failure) = (true, Some(error)),
                }
            }
        }
        None
    }

    /// Takes the messages with these sorted ids out of the open flush, and hands out the rest again.
    pub fn exclude(&mut self, ids: Vec<MessageId>) {
        for Batch { messages, origin, .. } in &mut self.flush.batches {
            messages.retain(|message| {
                origin.identity(message).is_none_or(|identity| ids.binary_search(&identity.id).is_err())
            });
        }
        self.duplicates.extend(ids);
        self.unread();
    }

    fn unread(&mut self) {
        self.was_full |= self.flush.is_full || self.policy.messages.is_some_and(|limit| self.flush.messages >= limit);
        for batch in std::mem::take(&mut self.flush).batches.into_iter().rev() {
            self.backlog.push_front(batch);
        }
    }

    /// Hands out the open flush's batches again. `positions` are those that it started from.
    pub async fn replay(&mut self, positions: &Positions) -> Result<()> {
        if self.flush.is_partial {
            return self.restart(positions).await;
        }
        self.unread();
        Ok(())
    }

    /// Goes to the table's positions. What cannot be read again is handed out again.
    pub async fn restart(&mut self, positions: &Positions) -> Result<()> {
        self.unread();
        if self.source.starts_over(positions) {
            self.backlog.clear();
            self.opener.clear();
            (self.deadline, self.is_due, self.has_ended, self.failure, self.was_full) =
                (None, false, false, None, false);
        }
        if self.source.delivery() == Delivery::Stream {
            self.resumed_from.clone_from(positions);
            self.backlog =
                std::mem::take(&mut self.backlog).into_iter().filter_map(|batch| self.uncovered(batch)).collect();
        }
        self.source.seek(positions).await
    }

    /// True once, when the source has asked for the table's latest positions and all that it gave is committed.
    pub fn must_realign(&mut self) -> bool {
        self.backlog.is_empty() && std::mem::take(&mut self.wants_realigning)
    }

    /// The open flush is in the table. False if nothing more will come.
    pub fn advance(&mut self) -> Result<bool> {
        // What is left over was due already, if the flush was.
        self.is_due &= !self.backlog.is_empty();
        (self.flush, self.deadline, self.was_full, self.has_lingered) = (Handed::default(), None, false, false);
        self.meter.update(|health| (health.oldest_held, health.stalled_at) = (None, None));
        // With small flushes, what is left of a batch could hold up a stop for minutes, and it can be read again.
        if self.stop.is_cancelled()
            && self.policy.cadence == Cadence::Continuous
            && matches!(self.source.delivery(), Delivery::Seekable | Delivery::Stream)
            && !self.backlog.is_empty()
        {
            self.backlog.clear();
            self.has_ended = true;
        }
        if self.has_ended && self.backlog.is_empty() {
            return self.failure.take().map_or(Ok(false), Err);
        }
        Ok(true)
    }
}
