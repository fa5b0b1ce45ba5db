//! Reads one shard into the buffer, to its end or to where the user asked to stop.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::Instant;

use super::Settings;
use super::batch::{self, Label};
use super::buffer::Buffer;
use super::feed::{Feed, Fetched};
use super::position::{Sequence, ShardKeys};
use super::service::{Fault, Start};
use crate::meter::Meter;
use crate::model::{Batch, Positions, Timestamp};
use crate::runtime::{Backoff, World};
use crate::source::aws::Failure;
use crate::source::{Rationed, lost};

/// An idle shard's "read through" time is stored this often. Each time costs a commit.
const IDLE_MARK: Duration = Duration::from_secs(3600);
/// Arrival times do not always rise, and our clock is not the service's.
const CLOCK_MARGIN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The shard has no more records, and its children may start.
    Finished,
    Stopped,
}

pub struct Reader {
    pub feed: Feed,
    pub label: Label,
    pub keys: ShardKeys,
    pub buffer: (Arc<Buffer>, usize),
    pub is_closed: bool,
    pub retention: Duration,
    /// The last record that has landed or is in the buffer, and where to start if there is none.
    pub last: Option<Sequence>,
    pub start: Start,
    /// All that arrived before this has been read, and what of that the table has been told.
    pub through: Timestamp,
    pub marked: Option<Timestamp>,
    /// The next reply must start with `last`, to show that nothing after it was trimmed.
    pub is_verifying: bool,
    pub settings: Settings,
    pub world: World,
    pub meter: Arc<Meter>,
    pub warnings: Arc<Rationed>,
}

impl Reader {
    pub async fn run(mut self) -> Result<Ending> {
        let ending = self.read().await;
        self.buffer.0.report(self.buffer.1, None);
        ending
    }

    async fn read(&mut self) -> Result<Ending> {
        let mut backoff = None;
        self.buffer.0.report(self.buffer.1, Some((Duration::ZERO, self.world.now())));
        loop {
            let fault = match self.feed.is_open() {
                true => match self.feed.next().await {
                    Ok(fetched) => {
                        backoff = None;
                        match self.take(fetched)? {
                            Some(ending) => return Ok(ending),
                            None => continue,
                        }
                    }
                    Err(fault) => fault,
                },
                false => {
                    let start = self.start()?;
                    let Err(fault) = self.feed.open(start).await else { continue };
                    fault
                }
            };
            match fault {
                Fault::Throttled => self.meter.update(|health| health.throttles += 1),
                Fault::Expired => {}
                Fault::Invalid(_) if std::mem::take(&mut self.is_verifying) => {
                    self.lose()?;
                    (self.last, self.start) = (None, Start::Oldest);
                }
                Fault::Invalid(error) | Fault::Failed(Failure::Permanent(error)) => {
                    bail!("{}: {error}", self.label.shard)
                }
                Fault::Failed(Failure::Transient(error)) => {
                    self.warnings
                        .warn(&format!("{}: {error}; trying again, and nothing is lost meanwhile", self.label.shard));
                    backoff
                        .get_or_insert_with(|| Backoff::new(Duration::from_millis(400), Duration::from_secs(10)))
                        .wait(&self.world)
                        .await;
                }
            }
        }
    }

    /// Kinesis says nothing of trimmed records. If some may have been, reading starts at the last
    /// record itself: while that is there, so is all that follows it.
    fn start(&mut self) -> Result<Start> {
        self.is_verifying = self.world.now().since(self.through) + CLOCK_MARGIN > self.retention;
        match &self.last {
            Some(last) if self.is_verifying => return Ok(Start::At(last.clone())),
            Some(last) => return Ok(Start::After(last.clone())),
            None if std::mem::take(&mut self.is_verifying) => self.lose()?,
            None => {}
        }
        Ok(self.start.clone())
    }

    fn lose(&mut self) -> Result<()> {
        let (Label { source, shard, .. }, through) =
            (&self.label, self.last.as_ref().map_or(self.through.to_string(), Sequence::to_string));
        let what = format!(
            "{source} no longer has what followed {through} in {shard}, so records may have been trimmed unread"
        );
        self.through = self.world.now();
        lost(self.settings.on_data_loss, &what)
    }

    fn take(&mut self, Fetched { mut reply, is_caught_up, asked_at, _room }: Fetched) -> Result<Option<Ending>> {
        let (now, has_ended) = (self.world.now(), reply.next.is_none());
        if self.is_verifying && (!reply.records.is_empty() || is_caught_up || has_ended) {
            self.is_verifying = false;
            if reply.records.first().map(|record| &record.sequence) != self.last.as_ref() {
                self.lose()?;
            }
        }
        if self.settings.consumer.is_some() {
            self.meter.billed(|extras| {
                extras.fan_out_bytes += reply.records.iter().map(|record| record.data.len() as u64).sum::<u64>()
            });
        }
        reply.records.retain(|record| self.last.as_ref().is_none_or(|last| record.sequence > *last));
        let past_until =
            self.settings.until.and_then(|until| reply.records.iter().position(|record| record.arrived > until));
        reply.records.truncate(past_until.unwrap_or(usize::MAX));
        let mut behind = reply.behind.unwrap_or_default();
        if let Some(record) = reply.records.last() {
            (self.last, self.through, self.marked) =
                (Some(record.sequence.clone()), record.arrived, Some(record.arrived));
            if !is_caught_up && !has_ended {
                behind = behind.max(now.since(record.arrived));
            }
        }
        let (buffer, number) = &self.buffer;
        buffer.push(*number, batch::of(reply.records, &self.label));
        buffer
            .report(*number, Some((behind, now.after(self.feed.expected().saturating_duration_since(Instant::now())))));
        let asked_at = now.before(asked_at.elapsed());
        // A closed shard is read to its very end, or its children would never start.
        let is_idle = is_caught_up && !has_ended && !self.is_closed;
        if let Some(until) = self.settings.until.filter(|until| past_until.is_some() || (is_idle && asked_at > *until))
        {
            // This tells another process that the shard's children have nothing for it.
            if self.marked < Some(until) && self.settings.share.count > 1 {
                buffer.push(*number, [Batch::of_positions([self.keys.read_through(until)].into())]);
            }
            return Ok(Some(Ending::Stopped));
        }
        if is_caught_up || has_ended {
            self.through = self.through.max(asked_at.before(CLOCK_MARGIN));
        }
        let mut positions = Positions::from_iter(has_ended.then(|| self.keys.finish()));
        if has_ended || (is_caught_up && self.marked.is_none_or(|marked| self.through.since(marked) >= IDLE_MARK)) {
            positions.extend([self.keys.read_through(self.through)]);
            self.marked = Some(self.through);
            buffer.push(*number, [Batch::of_positions(positions)]);
        }
        Ok(if has_ended {
            Some(Ending::Finished)
        } else {
            (self.settings.drains && is_idle).then_some(Ending::Stopped)
        })
    }
}
