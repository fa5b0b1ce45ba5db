//! Hands out a flush's batches, says when the flush is due, and can hand them out again.
//!
//! A flush that is due is *sealed*, and the next one opens while it lands. If it must be redone, the two become one
//! again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::config::{Cadence, Config, FlushPolicy, Memory};
use super::opener::{Opener, Tools};
use crate::format::avro;
use crate::meter::Meter;
use crate::model::{Batch, MessageId, Positions, Timestamp};
use crate::runtime::World;
use crate::source::{Event, Rereading, Source};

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
    timing: Timing,
    sealed: Option<(Handed, Timing)>,
    /// The open flush ends after this many messages, before a bad one.
    pub halt_after: Option<usize>,
    /// Messages that were taken out of the oldest flush because the table has them.
    pub duplicates: Vec<MessageId>,
    has_ended: bool,
    /// Reported once everything that came before it has been committed.
    failure: Option<anyhow::Error>,
}

/// What decides a flush's end, however often it is handed out.
#[derive(Clone, Copy, Default)]
struct Timing {
    /// When its oldest message will have waited long enough.
    deadline: Option<Instant>,
    /// Nothing more is fetched for it.
    is_due: bool,
    /// Nor for the next, until it is committed.
    is_barrier: bool,
    /// It was full before it was handed back. Fetching more would only hold it up.
    was_full: bool,
    has_lingered: bool,
    /// Its last batch has ended inside a transaction, so time does not end it.
    is_in_transaction: bool,
}

/// What a flush has been handed.
#[derive(Default)]
struct Handed {
    batches: Vec<Batch>,
    /// Some are not in `batches`.
    is_partial: bool,
    is_full: bool,
    messages: usize,
    /// As users count them: a block of an Avro file is one message, and holds many.
    records: usize,
    oldest: Option<Timestamp>,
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
            timing: Timing::default(),
            sealed: None,
            halt_after: None,
            duplicates: Vec::new(),
            has_ended: false,
            failure: None,
        }
    }

    /// The flush's next batch, of at most `most` messages, or `None` when the flush is due.
    /// Dropping the future loses nothing.
    pub async fn next(&mut self, most: usize) -> Option<Batch> {
        let records = self.policy.messages.unwrap_or(usize::MAX).saturating_sub(self.flush.records);
        let room = self
            .halt_after
            .unwrap_or(usize::MAX)
            .min(self.most_messages)
            .saturating_sub(self.flush.messages)
            .min(records);
        let can_seek = self.source.rereading() == Rereading::Cheap;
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
        let (most, mut sum) = (most.min(records), 0);
        let blocks = avro::block_counts(&batch)
            .map(|counts| counts.take_while(|count| (sum += count, sum <= most).1).count().max(1));
        batch.split_after(blocks.unwrap_or(most).min(room)).into_iter().for_each(|rest| self.backlog.push_front(rest));
        self.hold(&batch);
        self.warn_of_large_record(&batch);
        self.timing.deadline = self.timing.deadline.or_else(|| Instant::now().checked_add(self.policy.interval));
        self.timing.is_in_transaction = batch.messages.last().is_some_and(|last| batch.origin.is_in_transaction(last));
        self.flush.messages += batch.messages.len();
        self.flush.records += avro::count_messages(&batch);
        self.flush.positions += batch.positions.len();
        self.flush.bytes += batch.memory();
        self.flush.is_partial |= can_seek && self.flush.bytes > KEPT_OF_SEEKABLE;
        if self.flush.is_partial {
            self.flush.batches.clear()
        } else {
            self.flush.batches.push(batch.clone())
        }
        Some(batch)
    }

    /// How many messages the open flush has been handed.
    pub fn messages(&self) -> usize {
        self.flush.messages
    }

    /// The memory of those that are kept to be handed out again.
    pub fn kept_bytes(&self) -> usize {
        if self.flush.is_partial { 0 } else { self.flush.bytes }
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

    fn hold(&mut self, batch: &Batch) {
        let oldest = match self.source.rereading() {
            Rereading::Cheap => batch.messages.first().map(|first| batch.provenance(first).arrived),
            _ => batch.oldest(),
        };
        self.flush.oldest = self.flush.oldest.into_iter().chain(oldest).min();
        self.meter.update(|health| {
            health.oldest_held = health.oldest_held.into_iter().chain(oldest).min();
            health.stalled_at.get_or_insert_with(|| self.world.now().after(self.policy.interval).after(STALL));
        });
    }

    /// `None` if the table has all of it.
    fn uncovered(&self, mut batch: Batch) -> Option<Batch> {
        if self.source.rereading() != Rereading::Costly {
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

    /// Whether more could join the flush, which is due, if it were kept open a little longer.
    pub fn may_linger(&self) -> bool {
        self.timing.is_due
            && !self.flush.is_full
            && !self.has_ended
            && !self.timing.has_lingered
            && self.halt_after.is_none()
    }

    pub fn linger(&mut self, time: Duration) {
        self.timing = Timing { deadline: Some(Instant::now() + time), has_lingered: true, ..Timing::default() };
    }

    async fn fetch(&mut self) -> Option<Batch> {
        while !self.has_ended && !self.timing.is_due && !self.timing.was_full {
            let deadline = self.timing.deadline.or(self.wake_at).filter(|_| {
                self.sealed.is_none()
                    && !self.timing.is_in_transaction
                    && (self.policy.cadence == Cadence::Continuous || !self.is_stopping)
            });
            tokio::select! {
                biased;
                () = self.stop.cancelled(), if !self.is_stopping => {
                    self.is_stopping = true;
                    self.source.stop();
                }
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => match self.policy.cadence {
                    Cadence::Continuous => self.timing.is_due = true,
                    Cadence::Once => self.stop.cancel(),
                },
                event = self.opener.next(&mut *self.source) => match event {
                    Ok(Event::Batch(batch)) => {
                        if let Some(batch) = self.uncovered(batch) {
                            return Some(batch);
                        }
                    }
                    Ok(Event::Realign) => (self.timing.is_due, self.timing.is_barrier, self.wants_realigning) = (true, true, true),
                    Ok(Event::Flush) => (self.timing.is_due, self.timing.is_barrier) = (true, true),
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
                origin.receipt(message).is_none_or(|receipt| ids.binary_search(&receipt.id()).is_err())
            });
        }
        self.duplicates.extend(ids);
        self.unread();
    }

    fn unread(&mut self) {
        self.timing.was_full |=
            self.flush.is_full || self.policy.messages.is_some_and(|limit| self.flush.records >= limit);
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
            self.timing = Timing { has_lingered: self.timing.has_lingered, ..Timing::default() };
            (self.has_ended, self.failure) = (false, None);
        }
        if self.source.rereading() == Rereading::Costly {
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

    /// Closes the open flush, and opens the next. True if that may be read before this one has landed.
    pub fn seal(&mut self) -> bool {
        let (timing, has_rest) = (self.timing, !self.backlog.is_empty());
        // What is left over was due already, if the flush was.
        self.timing = Timing {
            is_due: timing.is_due && has_rest,
            is_barrier: timing.is_barrier && has_rest,
            ..Timing::default()
        };
        self.sealed = Some((std::mem::take(&mut self.flush), timing));
        let is_last = (self.has_ended && !has_rest) || self.stop.is_cancelled() || self.policy.cadence == Cadence::Once;
        !is_last && !timing.is_barrier && self.source.reads_ahead()
    }

    /// The sealed flush has not landed, and is the open one again. What was read ahead comes after it.
    pub fn unseal(&mut self) {
        let Some((flush, timing)) = self.sealed.take() else { return };
        let (ahead, is_barrier) =
            (std::mem::replace(&mut self.flush, flush), timing.is_barrier || self.timing.is_barrier);
        self.timing = Timing { is_due: timing.is_due || is_barrier, is_barrier, ..timing };
        self.flush.is_partial |= ahead.is_partial;
        ahead.batches.into_iter().rev().for_each(|batch| self.backlog.push_front(batch));
    }

    /// The sealed flush is in the tables.
    pub fn release(&mut self) {
        self.sealed = None;
        let stalled_at = self.timing.deadline.map(|_| self.world.now().after(self.policy.interval).after(STALL));
        self.meter.update(|health| (health.oldest_held, health.stalled_at) = (self.flush.oldest, stalled_at));
    }

    /// For when no flush is open. False if nothing more will come.
    pub fn has_more(&mut self) -> Result<bool> {
        // With small flushes, what is left of a batch could hold up a stop for minutes, and it can be read again.
        if self.stop.is_cancelled()
            && self.policy.cadence == Cadence::Continuous
            && self.source.rereading() != Rereading::Impossible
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
