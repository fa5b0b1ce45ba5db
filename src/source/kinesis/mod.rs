//! Kinesis Data Streams.
//!
//! Each shard has a task that fetches into one shared buffer, at the pace of the shard's quotas and
//! whatever the pipeline is doing. A child starts only once its parents' last batches have left the
//! buffer, or the table shows them finished, so each key's order survives splits and merges.

mod address;
mod batch;
mod buffer;
mod client;
mod feed;
mod handover;
mod lineage;
mod pacing;
mod position;
mod reader;
mod service;
mod trigger;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use async_trait::async_trait;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

pub use self::address::Address;
use self::batch::Label;
use self::buffer::Buffer;
pub use self::client::AwsStream;
use self::feed::Feed;
use self::lineage::Lineage;
pub use self::lineage::Share;
pub use self::pacing::Quota;
pub use self::position::Sequence;
use self::position::StreamKeys;
use self::reader::{Ending, Reader};

#[cfg(test)]
pub use self::service::{Description, Reply};
pub use self::service::{Fault, Record, Service, Shard, Start};
pub use self::trigger::Trigger;
use super::aws::{self, Failure};
use super::{Beginning, Event, Rationed, Rereading, Source};
use crate::meter::Meter;
use crate::model::{Batch, MessageId, OnDataLoss, Positions, Timestamp};
use crate::runtime::{Backoff, World};

/// How often the table is looked at while a child waits for another process to finish its parent.
const WAITING_FOR_PARENTS: Duration = Duration::from_secs(2);
/// How often a process with a share of the shards looks for new ones, whose parents it may not read.
const BETWEEN_LISTINGS: Duration = Duration::from_secs(10);
const CONSUMER_ATTEMPTS: usize = 60;

#[derive(Clone)]
pub struct Settings {
    pub pipeline: String,
    pub beginning: Beginning,
    pub until: Option<Timestamp>,
    pub drains: bool,
    pub on_data_loss: OnDataLoss,
    pub prefetch: usize,
    /// The buffer when nothing is prefetched.
    pub least_buffer: usize,
    pub quota: Quota,
    pub records_a_fetch: usize,
    /// For each commit.
    pub records_a_shard: usize,
    pub share: Share,
    pub consumer: Option<String>,
}

/// A shard that is being read, or still has batches in the buffer.
struct Reading {
    stream: usize,
    shard: String,
    ending: Option<Ending>,
    /// Its messages in the open flush.
    handed: usize,
}

enum Done {
    Read(usize, Result<Ending>),
    Listed(usize, Result<Vec<Shard>>),
}

pub struct Kinesis {
    streams: Vec<Lineage>,
    settings: Settings,
    world: World,
    meter: Arc<Meter>,
    warnings: Arc<Rationed>,
    buffer: Arc<Buffer>,
    /// The table's positions, with those that are about to be its first. `None` before the first seek.
    stored: Option<Positions>,
    /// What comes before any record.
    opening: Vec<Event>,
    readings: BTreeMap<usize, Reading>,
    next_number: usize,
    tasks: JoinSet<Done>,
    listings: usize,
    listed_at: Instant,
    /// No shard has been started since the last listing, so nothing can have been missed.
    is_listing_final: bool,
    last_handed: Option<(usize, Batch)>,
    is_stopped: bool,
}

impl Kinesis {
    pub async fn open(
        services: Vec<(String, Arc<dyn Service>)>,
        settings: Settings,
        world: World,
        meter: Arc<Meter>,
    ) -> Result<Self> {
        let mut streams = Vec::new();
        for (name, service) in services {
            let description = aws::persist(&world, || service.describe()).await?;
            let keys = StreamKeys::new(&settings.pipeline, &name, description.created);
            let (shards, started, finished) = Default::default();
            streams.push(Lineage { name, service, consumer: None, description, keys, shards, started, finished });
        }
        Ok(Self {
            streams,
            buffer: Buffer::new(0, 0),
            settings,
            world,
            meter,
            warnings: Arc::default(),
            stored: None,
            opening: Vec::new(),
            readings: BTreeMap::new(),
            next_number: 0,
            tasks: JoinSet::new(),
            listings: 0,
            listed_at: Instant::now(),
            is_listing_final: false,
            last_handed: None,
            is_stopped: false,
        })
    }

    async fn consumer(&self, stream: &Lineage) -> Result<Option<Arc<str>>> {
        let Some(name) = &self.settings.consumer else { return Ok(None) };
        for _ in 0..CONSUMER_ATTEMPTS {
            match aws::persist(&self.world, || stream.service.consumer(name)).await? {
                Some(arn) => return Ok(Some(arn.into())),
                None => sleep(Duration::from_secs(1)).await,
            }
        }
        bail!(
            "the consumer {name:?} of kinesis://{} does not become active; check its status, or name another",
            stream.name
        )
    }

    /// Starts every shard that is ready.
    fn start_shards(&mut self) {
        let Some(stored) = &self.stored else { return };
        for (index, stream) in self.streams.iter_mut().enumerate() {
            let ready: Vec<_> = stream
                .unread(stored, self.settings.share)
                .filter(|shard| stream.is_ready(shard, stored))
                .cloned()
                .collect();
            for shard in ready {
                self.next_number += 1;
                let (number, keys, id) =
                    (self.next_number, stream.keys.shard(&shard.id), Arc::<str>::from(shard.id.as_str()));
                let (buffer, start) =
                    ((self.buffer.clone(), number), stream.keys.beginning(stored).map(|(start, _)| start));
                let reader = Reader {
                    feed: Feed::new(
                        stream.service.clone(),
                        stream.consumer.clone(),
                        id.clone(),
                        buffer.clone(),
                        &self.settings,
                    ),
                    label: Label {
                        source: format!("kinesis://{}", stream.name).into(),
                        shard: id,
                        keys: Some(keys.clone()),
                    },
                    buffer,
                    is_closed: shard.is_closed,
                    retention: stream.description.retention,
                    last: keys.sequence(stored),
                    start: start.filter(|start| start.0 > 0).map_or(Start::Oldest, Start::Time),
                    through: stream.read_through(&shard, stored, self.world.now()),
                    marked: keys.through(stored),
                    is_verifying: false,
                    keys,
                    settings: self.settings.clone(),
                    world: self.world.clone(),
                    meter: self.meter.clone(),
                    warnings: self.warnings.clone(),
                };
                self.tasks.spawn(async move { Done::Read(number, reader.run().await) });
                stream.started.insert(shard.id.clone());
                self.readings.insert(number, Reading { stream: index, shard: shard.id, ending: None, handed: 0 });
                self.is_listing_final = false;
            }
        }
    }

    fn relist(&mut self, streams: std::ops::Range<usize>, delay: Duration) {
        for index in streams {
            let (service, world, warnings) =
                (self.streams[index].service.clone(), self.world.clone(), self.warnings.clone());
            (self.listings, self.listed_at) = (self.listings + 1, Instant::now());
            self.tasks.spawn(async move {
                sleep(delay).await;
                let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
                loop {
                    match service.shards().await {
                        Err(Failure::Transient(error)) => warnings.warn(&format!("{error}; trying again")),
                        settled => return Done::Listed(index, settled.map_err(Failure::into_error)),
                    }
                    backoff.wait(&world).await;
                }
            });
        }
    }

    /// Lets go of a shard once it has ended and its last batch has been handed on.
    fn retire(&mut self, number: usize) {
        if self.buffer.holds(number) || self.readings.get(&number).is_none_or(|reading| reading.ending.is_none()) {
            return;
        }
        self.buffer.close(number);
        if let Some(Reading { stream, shard, ending: Some(Ending::Finished), .. }) = self.readings.remove(&number) {
            self.streams[stream].finished.insert(shard);
            if self.streams[stream].lacks_children() {
                self.relist(stream..stream + 1, Duration::ZERO);
            }
            self.start_shards();
        }
    }

    fn done(&mut self, done: Done) -> Result<()> {
        match done {
            Done::Read(number, ending) => {
                let ending = Some(ending?);
                self.readings.entry(number).and_modify(|reading| reading.ending = ending);
                self.retire(number);
            }
            Done::Listed(stream, shards) => {
                self.listings -= 1;
                self.streams[stream].list(shards?);
                self.start_shards();
                if self.streams[stream].lacks_children() && self.listings == 0 {
                    self.relist(0..self.streams.len(), Duration::from_secs(1));
                }
            }
        }
        Ok(())
    }

    /// Until then, a process with a share may yet be given shards.
    fn is_past_until(&self) -> bool {
        self.settings.until.is_some_and(|until| self.settings.share.count == 1 || self.world.now() > until)
    }

    /// Whether a child of ours waits for a parent that only the table can tell us about.
    fn awaits_others(&self) -> bool {
        let Some(stored) = self.stored.as_ref().filter(|_| self.settings.share.count > 1) else { return false };
        let is_wanted =
            |stream: &Lineage, shard| self.settings.until.is_none_or(|until| !stream.is_beyond(shard, stored, until));
        self.streams
            .iter()
            .any(|stream| stream.unread(stored, self.settings.share).any(|shard| is_wanted(stream, shard)))
    }
}

#[async_trait]
impl Source for Kinesis {
    fn rereading(&self) -> Rereading {
        Rereading::Costly
    }

    /// The limit on a shard's records counts from one commit to the next.
    fn reads_ahead(&self) -> bool {
        self.settings.records_a_shard == usize::MAX
    }

    fn starts_over(&self, positions: &Positions) -> bool {
        let Some(stored) = &self.stored else { return true };
        self.streams.iter().any(|stream| {
            let is_behind =
                |shard: &&str| stream.keys.shard(shard).sequence(positions) < stream.keys.shard(shard).sequence(stored);
            stream.keys.beginning(positions) != stream.keys.beginning(stored)
                || stream.keys.shards(stored).iter().any(is_behind)
        })
    }

    async fn seek(&mut self, positions: &Positions) -> Result<()> {
        if !self.starts_over(positions) {
            self.stored = Some(positions.clone());
            self.start_shards();
            return Ok(());
        }
        (self.tasks, self.readings, self.listings, self.last_handed) = (JoinSet::new(), BTreeMap::new(), 0, None);
        let mut first = Positions::new();
        for index in 0..self.streams.len() {
            let stream = &self.streams[index];
            let (shards, consumer) =
                (aws::persist(&self.world, || stream.service.shards()).await?, self.consumer(stream).await?);
            let stream = &mut self.streams[index];
            (stream.consumer, stream.started, stream.finished) = (consumer, Default::default(), Default::default());
            stream.list(shards);
            handover::check(stream, positions, &self.settings, &self.world).await?;
            first.extend(stream.begin(positions, &self.settings, self.world.now())?);
        }
        self.buffer = Buffer::new(self.settings.prefetch, self.settings.least_buffer);
        let buffer = self.buffer.clone();
        self.meter.watch(move |now| buffer.backlog(now));
        self.stored = Some(positions.clone().into_iter().chain(first.clone()).collect());
        // "Latest" is a time, and it is stored at once so that a restart skips nothing.
        let flush = matches!(self.settings.beginning, Beginning::Latest).then_some(Event::Flush);
        self.opening = if first.is_empty() {
            Vec::new()
        } else {
            flush.into_iter().chain([Event::Batch(Batch::of_positions(first))]).collect()
        };
        self.start_shards();
        Ok(())
    }

    async fn next(&mut self) -> Result<Event> {
        if let Some(event) = self.opening.pop() {
            return Ok(event);
        }
        let look_again = Instant::now() + WAITING_FOR_PARENTS;
        while !self.is_stopped {
            let room = |number| {
                self.settings
                    .records_a_shard
                    .saturating_sub(self.readings.get(&number).map_or(0, |reading| reading.handed))
            };
            if let Some((number, batch)) = self.buffer.take(room) {
                self.readings.entry(number).and_modify(|reading| reading.handed += batch.messages.len());
                self.last_handed = Some((number, batch.clone()));
                self.retire(number);
                return Ok(Event::Batch(batch));
            }
            if self
                .readings
                .iter()
                .any(|(number, reading)| reading.handed >= self.settings.records_a_shard && self.buffer.holds(*number))
            {
                return Ok(Event::Flush);
            }
            let awaits_others = self.awaits_others();
            if self.tasks.is_empty()
                && self.buffer.is_empty()
                && !awaits_others
                && (self.settings.drains || self.is_past_until())
            {
                if std::mem::replace(&mut self.is_listing_final, true) {
                    break;
                }
                self.relist(0..self.streams.len(), Duration::ZERO);
            }
            // With a flush open, its commit will bring the table's news anyway.
            let may_look = awaits_others && (self.last_handed.is_none() || self.readings.is_empty());
            tokio::select! {
                biased;
                Some(done) = self.tasks.join_next() => self.done(done?)?,
                () = self.buffer.filled.notified() => {}
                () = sleep_until(look_again), if may_look => return Ok(Event::Realign),
                () = sleep_until(self.listed_at + BETWEEN_LISTINGS), if self.settings.share.count > 1 && self.listings == 0 => {
                    self.relist(0..self.streams.len(), Duration::ZERO);
                }
                () = sleep(Duration::from_secs(3600)) => {}
            }
        }
        Ok(Event::End)
    }

    fn committed(&mut self, _: Vec<MessageId>, positions: &Positions) {
        self.readings.values_mut().for_each(|reading| reading.handed = 0);
        if let Some((number, batch)) = self.last_handed.take() {
            let left_over = batch.messages.len() - batch.covered(positions);
            self.readings.entry(number).and_modify(|reading| reading.handed = left_over);
        }
        if let Some(stored) = &mut self.stored {
            stored.extend(positions.clone());
        }
        self.start_shards();
    }

    /// What is in the buffer can be read again, so it is not waited for.
    fn stop(&mut self) {
        (self.is_stopped, self.tasks) = (true, JoinSet::new());
    }

    async fn check(&mut self, positions: &Positions) -> Result<String> {
        let mut findings = Vec::new();
        for stream in &mut self.streams {
            let shards = aws::persist(&self.world, || stream.service.shards()).await?;
            stream.list(shards);
            handover::check(stream, positions, &self.settings, &self.world).await?;
            stream.begin(positions, &self.settings, self.world.now())?;
            let read = || async {
                let Some(shard) = stream.shards.keys().next_back() else { return Ok(()) };
                let read =
                    async { stream.service.records(&stream.service.iterator(shard, &Start::Oldest).await?, 1).await };
                match read.await {
                    Err(Fault::Failed(failure)) => Err(failure),
                    _ => Ok(()),
                }
            };
            aws::persist(&self.world, read).await?;
            let open = stream.shards.values().filter(|shard| !shard.is_closed).count();
            findings.push(format!("kinesis://{} has {open} open shards, and can be read", stream.name));
        }
        Ok(findings.join("; "))
    }
}
