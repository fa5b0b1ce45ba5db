//! The thread that owns the consumer. It goes on polling whatever the pipeline does, so a slow
//! commit never costs it its place in the group.

mod ending;
mod loss;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{BorrowedMessage, Message};
use rdkafka::{Offset, TopicPartitionList};

use super::batch::{self, Builder, Clock};
use super::beginning::first_positions;
use super::client::{self, Client, Rebalance};
use super::partitions::{Check, Partitions};
use super::position::{PartitionId, Position};
use super::{Command, Outbox, Settings};
use crate::model::{Batch, Positions, Timestamp};
use crate::runtime::World;
use crate::source::{Beginning, Event, Rationed};

const BATCH_BYTES: usize = 1 << 20;
/// Messages are gathered for this long, since decoding a few at a time is slow.
const GATHERING: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(20);
/// Pausing throws away what the client has fetched, so a full buffer first only holds up the polls.
const BEFORE_PAUSING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    Reading,
    Paused,
}

pub struct Poller<'a> {
    client: &'a Client,
    settings: &'a Settings,
    world: World,
    outbox: Arc<Outbox>,
    partitions: Partitions,
    /// A partition with no position skips the messages before this.
    start: Timestamp,
    gathered: BTreeMap<PartitionId, Builder>,
    gathered_bytes: usize,
    rebalanced_at: Option<Instant>,
    looked_at: Instant,
    pace: Pace,
    /// An offset was out of range, or a check failed. It is judged once the table's latest positions have come.
    is_in_doubt: bool,
    has_ends: bool,
    has_ended: bool,
    warnings: Rationed,
}

impl<'a> Poller<'a> {
    pub fn start(
        client: &'a Client,
        settings: &'a Settings,
        mut stored: Positions,
        world: World,
        outbox: Arc<Outbox>,
    ) -> Result<Self> {
        let found = client::partitions(client, settings)?;
        let first = first_positions(client, &found, &stored, settings)?;
        stored.extend(first.clone());
        if !first.is_empty() {
            outbox.send(Ok(Event::Batch(Batch::of_positions(first))), 0);
            // "Latest" is stored at once, so that a restart skips nothing.
            matches!(settings.beginning, Beginning::Latest).then(|| outbox.send(Ok(Event::Flush), 0));
        }
        let start = Timestamp(stored.get(&settings.keys.start()).map_or(0, |millis| millis.saturating_mul(1000)));
        let mut partitions = Partitions::new(settings.keys.clone(), stored);
        found.iter().for_each(|id| _ = partitions.get(id));
        client.subscribe(&client::subscription(settings)?.iter().map(String::as_str).collect::<Vec<_>>())?;
        Ok(Self {
            client,
            settings,
            world,
            outbox,
            partitions,
            start,
            gathered: BTreeMap::new(),
            gathered_bytes: 0,
            rebalanced_at: None,
            looked_at: Instant::now(),
            pace: Pace::Reading,
            is_in_doubt: false,
            has_ends: false,
            has_ended: false,
            warnings: Rationed::default(),
        })
    }

    /// Ends when the source has gone.
    pub fn run(&mut self, commands: &Receiver<Command>) -> Result<()> {
        let mut full_since = None::<Instant>;
        loop {
            full_since = self.outbox.is_full().then(|| full_since.unwrap_or_else(Instant::now));
            let is_held_up = full_since.is_some_and(|since| since.elapsed() < BEFORE_PAUSING);
            let wait = if is_held_up || self.has_ended { POLL } else { Duration::ZERO };
            match commands.recv_timeout(wait) {
                Ok(Command::Taken) => continue,
                Ok(Command::Committed(positions)) => self.committed(positions),
                Ok(Command::Seek(positions)) => self.seek(positions)?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    self.report(CommitMode::Sync);
                    return Ok(());
                }
            }
            if !is_held_up {
                self.pace(if full_since.is_some() { Pace::Paused } else { Pace::Reading })?;
                self.find_ends()?;
                self.gather()?;
                self.end_if_done();
            }
        }
    }

    fn pace(&mut self, pace: Pace) -> Result<()> {
        if std::mem::replace(&mut self.pace, pace) != pace {
            let reading = self.partitions.assigned().filter(|(_, partition)| !partition.is_done);
            let reading = client::list(reading.map(|(id, _)| (id.clone(), Offset::Invalid)))?;
            self.client.context().news().forget_ends();
            if pace == Pace::Paused { self.client.pause(&reading)? } else { self.client.resume(&reading)? }
        }
        Ok(())
    }

    fn gather(&mut self) -> Result<()> {
        let (until, client, mut is_idle) =
            (Instant::now() + if self.has_ended { POLL } else { GATHERING }, self.client, false);
        let mut ends = client.context().news().ends.clone();
        let mut current = None;
        for count in 0u32.. {
            let polled_at = (count % 64 == 0 || current.is_none()).then(Instant::now);
            if polled_at.is_some_and(|now| now >= until) || self.gathered_bytes >= 4 * BATCH_BYTES {
                break;
            }
            let polled = client.poll(POLL);
            if client.context().take_new_topic_id() {
                self.put_back(current.take());
                self.check_again()?;
                // A message may be the new topic's, and comes again if the check passes.
                if matches!(polled, Some(Ok(_))) {
                    continue;
                }
            }
            match polled {
                Some(Ok(message)) => self.take(&message, &mut current)?,
                Some(Err(error)) => {
                    self.put_back(current.take());
                    self.failed(&error)?;
                }
                None => {
                    self.put_back(current.take());
                    let rebalance = client.context().news().rebalance.take();
                    is_idle |= rebalance.is_none() && polled_at.is_some_and(|since| since.elapsed() >= POLL);
                    rebalance.map_or(Ok(()), |rebalance| self.rebalance(rebalance))?;
                    if self.has_ends
                        && self.partitions.assigned().all(|(_, partition)| partition.is_done || partition.is_read())
                    {
                        break;
                    }
                }
            }
        }
        self.put_back(current);
        let passed = self.pass_markers();
        let oldest = self.hand_on_with(passed);
        let trouble = client.context().news().trouble.take();
        if let Some(why) = trouble {
            self.warnings.warn(&format!("Kafka: {why}; trying again, and nothing is lost meanwhile"));
            self.outbox.troubled(self.world.now());
        }
        let is_caught_up = is_idle && self.pace == Pace::Reading && self.rebalanced_at.is_some();
        oldest.into_iter().for_each(|oldest| self.outbox.reached(oldest));
        if is_caught_up {
            self.outbox.caught_up(self.world.now());
        }
        ends.retain(|id, _| is_caught_up && client.context().news().ends.contains_key(id));
        self.finish_ended(ends)?;
        if self.partitions.assigned().any(|(_, partition)| partition.check == Check::Failed) {
            self.doubt();
        }
        Ok(())
    }

    /// A transaction's marker takes an offset and is never delivered. A position that stayed before it
    /// would look like loss once retention took the marker.
    fn pass_markers(&mut self) -> BTreeMap<PartitionId, Positions> {
        let mut passed = BTreeMap::new();
        for element in self.client.position().unwrap_or_default().elements() {
            let id = (element.topic().into(), element.partition());
            let partition = self.partitions.get(&id);
            if let (Offset::Offset(next), Some(last)) = (element.offset(), partition.last)
                && partition.is_flowing
                && !partition.is_done
                && next > last.offset
            {
                partition.end_check();
                passed.extend(partition.pass(next - 1).map(|positions| (id, positions)));
            }
        }
        passed
    }

    /// `current` is the partition that the last message came from. They come in long runs.
    #[inline]
    fn take(&mut self, message: &BorrowedMessage, current: &mut Option<Current>) -> Result<()> {
        let is_same = |current: &Current| {
            current.id.1 == message.partition()
                && *current.id.0 == *message.topic()
                && current.builder.size() < BATCH_BYTES
        };
        if !current.as_ref().is_some_and(is_same) {
            self.put_back(current.take());
            let partition = self.partitions.get(&(message.topic().into(), message.partition()));
            partition.is_flowing = true;
            if partition.check != Check::Passed {
                partition.compare(batch::fingerprint(message));
            }
            if partition.check != Check::Passed {
                return Ok(());
            }
        }
        let Current { id, builder, last, is_done, .. } = current.get_or_insert_with(|| {
            let id = (message.topic().into(), message.partition());
            let partition = self.partitions.get(&id);
            let builder = self
                .gathered
                .remove(&id)
                .unwrap_or_else(|| Builder::new(&id, partition.keys.clone(), partition.epoch()));
            Current {
                last: partition.last.map(|last| last.offset),
                is_done: partition.is_done,
                counted: builder.size(),
                id,
                builder,
            }
        });
        let (arrived, clock) = batch::time(message).unwrap_or_else(|| (self.world.now(), Clock::Ours));
        if *is_done || Some(message.offset()) <= *last || (last.is_none() && arrived < self.start) {
            return Ok(());
        }
        if self.settings.until.is_some_and(|until| arrived > until) {
            *is_done = true;
            return self.finish(&id.clone());
        }
        builder.push(message, arrived, clock);
        *last = Some(message.offset());
        Ok(())
    }

    fn put_back(&mut self, current: Option<Current>) {
        let Some(Current { id, builder, last, counted, .. }) = current else { return };
        let partition = self.partitions.get(&id);
        partition.last = last.map(|offset| Position { epoch: partition.epoch(), offset });
        partition.fingerprint = builder.fingerprint().or(partition.fingerprint);
        self.gathered_bytes += builder.size() - counted;
        match builder.size() {
            0 => {}
            size @ BATCH_BYTES.. => self.outbox.send(Ok(Event::Batch(builder.finish())), size),
            _ => _ = self.gathered.insert(id, builder),
        }
    }

    fn hand_on(&mut self) {
        self.hand_on_with(BTreeMap::new());
    }

    /// Each of the `passed` positions goes with its partition's messages, so that no commit parts them.
    /// Gives the time of the latest message of the partition that is furthest behind.
    fn hand_on_with(&mut self, mut passed: BTreeMap<PartitionId, Positions>) -> Option<Timestamp> {
        self.gathered_bytes = 0;
        let hand_on = |(id, builder): (PartitionId, Builder)| {
            let (size, mut batch) = (builder.size(), builder.finish());
            batch.positions.extend(passed.remove(&id).unwrap_or_default());
            let latest = batch.messages.last().map(|last| batch.provenance(last).arrived);
            self.outbox.send(Ok(Event::Batch(batch)), size);
            latest
        };
        let oldest = std::mem::take(&mut self.gathered).into_iter().filter_map(hand_on).min();
        passed.into_values().for_each(|positions| self.store(positions));
        oldest
    }

    fn store(&self, positions: Positions) {
        self.outbox.send(Ok(Event::Batch(Batch::of_positions(positions))), 0);
    }

    fn failed(&mut self, error: &KafkaError) -> Result<()> {
        match error.rdkafka_error_code() {
            Some(Code::AutoOffsetReset | Code::OffsetOutOfRange) => {
                let why = self.client.context().news().trouble.take();
                if why.is_some_and(|why| why.contains("log truncation")) {
                    self.check_again()?;
                }
                self.doubt();
            }
            Some(
                Code::TopicAuthorizationFailed | Code::GroupAuthorizationFailed | Code::ClusterAuthorizationFailed,
            ) => {
                bail!(
                    "Kafka refused: {error}; allow Read and Describe on the topics, and Read on the group {:?}",
                    self.settings.group
                )
            }
            _ if matches!(error, KafkaError::MessageConsumptionFatal(_)) => {
                bail!("Kafka's client cannot go on: {error}")
            }
            _ => _ = self.client.context().news().trouble.get_or_insert_with(|| error.to_string()),
        }
        Ok(())
    }

    /// What has been fetched is kept either way. If a partition's new owner commits it first, the log says so.
    fn rebalance(&mut self, rebalance: Rebalance) -> Result<()> {
        self.rebalanced_at = Some(Instant::now());
        self.hand_on();
        match rebalance {
            Rebalance::Revoke(ids) => {
                ids.iter().for_each(|id| self.partitions.get(id).is_assigned = false);
                self.client.context().news().forget_ends();
                self.outbox.send(Ok(Event::Flush), 0);
            }
            Rebalance::Assign(ids) => {
                self.assign(ids)?;
                self.outbox.send(Ok(Event::Realign), 0);
            }
        }
        Ok(())
    }

    fn assign(&mut self, ids: Vec<PartitionId>) -> Result<()> {
        ids.iter().for_each(|id| self.partitions.get(id).is_assigned = true);
        let list = client::list(ids.iter().map(|id| (id.clone(), self.partitions.get(id).restart())))?;
        if client::is_cooperative(self.client) {
            self.client.incremental_assign(&list)?
        } else {
            self.client.assign(&list)?
        }
        // A pause outlasts a revocation.
        let (paused, resumed): (Vec<_>, Vec<_>) =
            ids.into_iter().partition(|id| self.pace == Pace::Paused || self.partitions.get(id).is_done);
        let list = |ids: Vec<PartitionId>| client::list(ids.into_iter().map(|id| (id, Offset::Invalid)));
        self.client.pause(&list(paused)?)?;
        Ok(self.client.resume(&list(resumed)?)?)
    }

    fn committed(&mut self, positions: Positions) {
        let overtaken = self.partitions.follow(positions);
        self.report(CommitMode::Async);
        // What a seek that fails leaves to be read again is dropped by its offset.
        for id in overtaken {
            self.client.context().news().forget_ends();
            let _ = self.client.seek(&id.0, id.1, self.partitions.get(&id).restart(), Duration::from_secs(1));
        }
    }

    /// Only for lag tools. Nothing is ever read back from the group, so a failure does no harm.
    fn report(&self, mode: CommitMode) {
        let landed = client::list(self.partitions.landed()).unwrap_or_else(|_| TopicPartitionList::new());
        if landed.count() > 0 {
            let _ = self.client.commit(&landed, mode);
        }
    }

    fn seek(&mut self, positions: Positions) -> Result<()> {
        self.committed(positions);
        if self.rebalanced_at.is_some() && std::mem::take(&mut self.is_in_doubt) {
            self.judge()?;
        }
        Ok(())
    }
}

struct Current {
    id: PartitionId,
    builder: Builder,
    /// The builder's size that has been counted as gathered.
    counted: usize,
    last: Option<i64>,
    is_done: bool,
}
