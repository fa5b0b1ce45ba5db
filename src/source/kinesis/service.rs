//! The calls that a stream answers.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;

use super::position::Sequence;
use crate::model::Timestamp;
use crate::source::aws::Failure;

#[derive(Clone, Copy, Debug)]
pub struct Description {
    /// A stream that is made anew has the same name, ARN and shard ids. Only this differs.
    pub created: Timestamp,
    pub retention: Duration,
}

#[derive(Clone, Debug)]
pub struct Shard {
    pub id: String,
    pub parents: Vec<String>,
    pub is_closed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Start {
    Oldest,
    Time(Timestamp),
    At(Sequence),
    After(Sequence),
}

#[derive(Clone, Debug)]
pub struct Record {
    pub sequence: Sequence,
    pub arrived: Timestamp,
    pub key: String,
    pub data: Bytes,
}

pub struct Reply {
    pub records: Vec<Record>,
    /// The next iterator, or a subscription's continuation. `None` is the shard's end.
    pub next: Option<String>,
    /// `None` if the service does not say.
    pub behind: Option<Duration>,
}

#[derive(Debug)]
pub enum Fault {
    Throttled,
    /// The iterator is too old, or the subscription has run its five minutes.
    Expired,
    /// The service does not know the sequence number.
    Invalid(anyhow::Error),
    Failed(Failure),
}

#[async_trait]
pub trait Service: Send + Sync {
    async fn describe(&self) -> Result<Description, Failure>;

    async fn shards(&self) -> Result<Vec<Shard>, Failure>;

    async fn iterator(&self, shard: &str, start: &Start) -> Result<String, Fault>;

    async fn records(&self, iterator: &str, limit: usize) -> Result<Reply, Fault>;

    /// The ARN of the consumer with this name, once it is active. It is registered if need be.
    async fn consumer(&self, name: &str) -> Result<Option<String>, Failure>;

    async fn subscribe(
        &self,
        consumer: &str,
        shard: &str,
        start: &Start,
    ) -> Result<BoxStream<'static, Result<Reply, Fault>>, Fault>;
}
