//! A Kinesis stream with AWS's quotas, time-outs and trimming, on the simulation's clock.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::anyhow;
use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::time::sleep;

use super::store::Connection;
use crate::model::Timestamp;
use crate::runtime::World;
use crate::source::aws::Failure;
use crate::source::kinesis::{Description, Fault, Record, Reply, Sequence, Service, Shard, Start, Trigger};

pub const RETENTION: Duration = Duration::from_secs(86_400);
const FIVE_MINUTES: Duration = Duration::from_secs(300);
const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Stored {
    parents: Vec<usize>,
    records: Vec<Record>,
    closed: Option<Timestamp>,
    calls: VecDeque<Timestamp>,
    busy_until: Timestamp,
    subscribed: Option<Timestamp>,
}

pub struct Shards {
    shards: Vec<Stored>,
    /// The open shard for each slice of the keys.
    slices: [usize; 8],
    written: u64,
    created: Timestamp,
    world: World,
    /// How many replies to each new iterator are empty, as when it starts far before any record.
    pub empty_replies: usize,
    pub refuses_subscriptions: bool,
    pub reads: usize,
    pub throttled: usize,
    pub subscriptions: usize,
}

fn id(shard: usize) -> String {
    format!("shardId-{shard:012}")
}

impl Shards {
    pub fn new(count: usize, world: &World) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            shards: (0..count).map(|_| Stored::default()).collect(),
            slices: std::array::from_fn(|slice| slice * count / 8),
            written: 0,
            created: world.now(),
            world: world.clone(),
            empty_replies: 0,
            refuses_subscriptions: false,
            reads: 0,
            throttled: 0,
            subscriptions: 0,
        }))
    }

    pub fn put(&mut self, key: u64, data: impl Into<bytes::Bytes>) {
        self.written += 1;
        let sequence = Sequence::parse(&format!("49{:054}", self.written)).unwrap();
        let record = Record { sequence, arrived: self.world.now(), key: key.to_string(), data: data.into() };
        self.shards[self.slices[key as usize % 8]].records.push(record);
    }

    /// Merges the shards of two slices, or if they are one shard, splits it between them.
    pub fn reshard(&mut self, slice: usize) {
        let mut parents = vec![self.slices[slice], self.slices[slice + 1]];
        parents.dedup();
        let first = self.shards.len();
        for (index, shard) in self.slices.iter_mut().enumerate().filter(|(_, shard)| parents.contains(shard)) {
            *shard = first + usize::from(parents.len() == 1 && index > slice);
        }
        parents.iter().for_each(|parent| self.shards[*parent].closed = Some(self.world.now()));
        self.shards.extend((parents.len()..3).map(|_| Stored { parents: parents.clone(), ..Stored::default() }));
    }

    /// Parents come before their children.
    pub fn trigger(&self) -> Trigger {
        let mut trigger = Trigger::default();
        self.shards.iter().enumerate().for_each(|(index, shard)| trigger.add("s", &id(index), shard.records.clone()));
        trigger
    }

    fn is_trimmed(&self, time: Timestamp) -> bool {
        self.world.now().since(time) > RETENTION
    }

    fn find(&self, shard: &str, start: &Start) -> (usize, usize) {
        let shard: usize = shard["shardId-".len()..].parse().unwrap();
        let is_before = |record: &Record| match start {
            Start::Oldest => false,
            Start::Time(time) => record.arrived < *time,
            Start::At(sequence) => record.sequence < *sequence,
            Start::After(sequence) => record.sequence <= *sequence,
        };
        (shard, self.shards[shard].records.partition_point(is_before))
    }

    /// The reply, less its token, and the index that follows it unless the shard has ended.
    fn read(&self, shard: usize, from: usize, limit: usize) -> (Reply, Option<usize>) {
        let stored = &self.shards[shard];
        let (from, mut bytes) = (from.max(stored.records.partition_point(|record| self.is_trimmed(record.arrived))), 0);
        let fits = |record: &&Record| (bytes += record.data.len(), bytes <= 10 << 20).1;
        let records: Vec<_> = stored.records[from..].iter().take(limit).take_while(fits).cloned().collect();
        let next = from + records.len();
        let behind =
            stored.records.get(next).map_or(Duration::ZERO, |record| self.world.now().since(record.arrived) + SECOND);
        (
            Reply { records, next: None, behind: Some(behind) },
            (stored.closed.is_none() || !behind.is_zero()).then_some(next),
        )
    }

    /// Takes from a shard's quota, as any reader does.
    pub fn charge(&mut self, shard: usize, bytes: usize) -> Result<(), Fault> {
        let (now, stored) = (self.world.now(), &mut self.shards[shard]);
        stored.calls.retain(|call| now.since(*call) < SECOND);
        if stored.calls.len() >= 5 || now < stored.busy_until {
            return Err(Fault::Throttled);
        }
        stored.calls.push_back(now);
        stored.busy_until = now.after(SECOND.mul_f64(bytes as f64 / f64::from(2 << 20)));
        Ok(())
    }
}

pub struct FakeStream {
    pub shards: Arc<Mutex<Shards>>,
    pub connection: Connection,
}

impl FakeStream {
    async fn call<T>(&self, work: impl FnOnce(&mut Shards) -> T) -> Result<T, Failure> {
        let work = async { Ok(work(&mut self.shards.lock().unwrap())) };
        self.connection.request("Kinesis".to_owned(), work).await.map_err(|error| Failure::Transient(anyhow!(error)))
    }
}

#[async_trait]
impl Service for FakeStream {
    async fn describe(&self) -> Result<Description, Failure> {
        self.call(|stream| Description { created: stream.created, retention: RETENTION }).await
    }

    async fn shards(&self) -> Result<Vec<Shard>, Failure> {
        self.call(|stream| {
            let live = stream
                .shards
                .iter()
                .enumerate()
                .filter(|(_, shard)| !shard.closed.is_some_and(|time| stream.is_trimmed(time)));
            let shard = |(index, shard): (usize, &Stored)| Shard {
                id: id(index),
                parents: shard.parents.iter().copied().map(id).collect(),
                is_closed: shard.closed.is_some(),
            };
            live.map(shard).collect()
        })
        .await
    }

    async fn iterator(&self, shard: &str, start: &Start) -> Result<String, Fault> {
        let iterator = |stream: &mut Shards| {
            let (shard, index) = stream.find(shard, start);
            format!("{shard}/{index}/{}/{}", stream.empty_replies, stream.world.now().0)
        };
        self.call(iterator).await.map_err(Fault::Failed)
    }

    async fn records(&self, iterator: &str, limit: usize) -> Result<Reply, Fault> {
        let [shard, index, empty, issued] =
            iterator.split('/').map(|part| part.parse().unwrap()).collect::<Vec<usize>>()[..]
        else {
            unreachable!()
        };
        let read = |stream: &mut Shards| {
            let now = stream.world.now();
            if now.since(Timestamp(issued as i64)) > FIVE_MINUTES {
                return Err(Fault::Expired);
            }
            let (reply, next) = match empty {
                0 => stream.read(shard, index, limit),
                _ => (Reply { records: Vec::new(), next: None, behind: Some(SECOND) }, Some(index)),
            };
            stream.reads += 1;
            stream
                .charge(shard, reply.records.iter().map(|record| record.data.len()).sum())
                .inspect_err(|_| stream.throttled += 1)?;
            Ok(Reply {
                next: next.map(|next| format!("{shard}/{next}/{}/{}", empty.saturating_sub(1), now.0)),
                ..reply
            })
        };
        self.call(read).await.map_err(Fault::Failed)?
    }

    async fn consumer(&self, name: &str) -> Result<Option<String>, Failure> {
        self.call(|_| self.connection.chance(500).then(|| name.to_owned())).await
    }

    async fn subscribe(
        &self,
        _: &str,
        shard: &str,
        start: &Start,
    ) -> Result<BoxStream<'static, Result<Reply, Fault>>, Fault> {
        let subscribe = |stream: &mut Shards| {
            let ((shard, index), now) = (stream.find(shard, start), stream.world.now());
            if stream.refuses_subscriptions {
                return Err(Fault::Failed(Failure::Permanent(anyhow!(
                    "access was denied; allow kinesis:SubscribeToShard"
                ))));
            }
            if stream.shards[shard].subscribed.is_some_and(|last| now.since(last) < 5 * SECOND) {
                stream.throttled += 1;
                return Err(Fault::Failed(Failure::Transient(anyhow!("ResourceInUseException"))));
            }
            (stream.shards[shard].subscribed, stream.subscriptions) = (Some(now), stream.subscriptions + 1);
            Ok((shard, index, now))
        };
        let (shard, index, since) = self.call(subscribe).await.map_err(Fault::Failed)??;
        let event = move |(shards, index): (Arc<Mutex<Shards>>, Option<usize>)| async move {
            sleep(SECOND).await;
            let stream = shards.lock().unwrap();
            let (reply, next) =
                stream.read(shard, index.filter(|_| stream.world.now().since(since) < FIVE_MINUTES)?, 1000);
            let last = |next: usize| {
                next.checked_sub(1)
                    .map_or("0".to_owned(), |last| stream.shards[shard].records[last].sequence.to_string())
            };
            Some((Ok(Reply { next: next.map(last), ..reply }), (shards.clone(), next)))
        };
        Ok(stream::unfold((self.shards.clone(), Some(index)), event).boxed())
    }
}
