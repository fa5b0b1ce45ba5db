//! A stream on AWS.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::config::http::HttpResponse;
use aws_sdk_kinesis::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_kinesis::primitives::DateTime;
use aws_sdk_kinesis::types::{self, ConsumerStatus, ShardIteratorType, StartingPosition, SubscribeToShardEventStream};
use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::Address;
use super::position::Sequence;
use super::service::{Description, Fault, Record, Reply, Service, Shard, Start};
use crate::meter::Meter;
use crate::model::Timestamp;
use crate::source::aws::{self, Failure};

pub struct AwsStream {
    client: Client,
    address: Address,
    /// As the service gives it.
    arn: OnceLock<String>,
    meter: Arc<Meter>,
}

impl AwsStream {
    pub async fn connect(address: &Address, base: &SdkConfig, role: Option<&str>, meter: Arc<Meter>) -> Result<Self> {
        let client = Client::new(&aws::configure(base, address.region.as_deref(), role).await?);
        Ok(Self { client, address: address.clone(), arn: OnceLock::new(), meter })
    }

    /// A call names the stream in one way only.
    fn name(&self) -> Option<String> {
        self.address.arn.is_none().then(|| self.address.name.clone())
    }

    fn failure<E>(&self, error: &SdkError<E, HttpResponse>, action: &str) -> Failure
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        Failure::of(error, &format!("kinesis:{action}"), &format!("kinesis://{}", self.address.name))
    }

    fn fault<E>(&self, error: &SdkError<E, HttpResponse>, action: &str) -> Fault
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let failure = self.failure(error, action);
        match error.code().unwrap_or_default() {
            "ProvisionedThroughputExceededException"
            | "KMSThrottlingException"
            | "LimitExceededException"
            | "ThrottlingException" => Fault::Throttled,
            "ExpiredIteratorException" => Fault::Expired,
            "InvalidArgumentException" => Fault::Invalid(failure.into_error()),
            // A key can be mended, and another subscription ends, while the position is held.
            code if code.starts_with("KMS") || code == "ResourceInUseException" => {
                Fault::Failed(Failure::Transient(failure.into_error()))
            }
            _ => Fault::Failed(failure),
        }
    }
}

fn timestamp(time: &DateTime) -> Timestamp {
    // The wire has seconds as a double, so a time can come out just under its millisecond.
    Timestamp(((time.as_nanos() + 500_000) / 1_000_000).clamp(0, 1 << 46) as i64 * 1000)
}

fn position(start: &Start) -> (ShardIteratorType, Option<String>, Option<DateTime>) {
    match start {
        Start::Oldest => (ShardIteratorType::TrimHorizon, None, None),
        Start::Time(time) => (ShardIteratorType::AtTimestamp, None, Some(DateTime::from_millis(time.millis()))),
        Start::At(sequence) => (ShardIteratorType::AtSequenceNumber, Some(sequence.to_string()), None),
        Start::After(sequence) => (ShardIteratorType::AfterSequenceNumber, Some(sequence.to_string()), None),
    }
}

fn malformed(what: &str) -> Failure {
    Failure::Transient(anyhow!("Kinesis answered without {what}"))
}

fn reply(records: Vec<types::Record>, next: Option<String>, behind: Option<i64>) -> Result<Reply, Fault> {
    let record = |record: types::Record| {
        Some(Record {
            sequence: Sequence::parse(&record.sequence_number)?,
            arrived: timestamp(record.approximate_arrival_timestamp.as_ref()?),
            key: record.partition_key.unwrap_or_default(),
            data: record.data.into_inner().into(),
        })
    };
    let records = records.into_iter().map(record).collect::<Option<_>>();
    Ok(Reply {
        records: records.ok_or_else(|| Fault::Failed(malformed("a record's sequence number or time")))?,
        next: next.filter(|next| !next.is_empty()),
        behind: behind.map(|millis| Duration::from_millis(millis.max(0) as u64)),
    })
}

#[async_trait]
impl Service for AwsStream {
    async fn describe(&self) -> Result<Description, Failure> {
        self.meter.request("kinesis", "describe_stream_summary");
        let request =
            self.client.describe_stream_summary().set_stream_name(self.name()).set_stream_arn(self.address.arn.clone());
        let reply = request.send().await.map_err(|error| self.failure(&error, "DescribeStreamSummary"))?;
        let summary = reply.stream_description_summary.ok_or_else(|| malformed("a description"))?;
        self.arn.get_or_init(|| summary.stream_arn);
        let retention = Duration::from_secs(summary.retention_period_hours.max(1) as u64 * 3600);
        Ok(Description { created: timestamp(&summary.stream_creation_timestamp), retention })
    }

    async fn shards(&self) -> Result<Vec<Shard>, Failure> {
        let mut request =
            self.client.list_shards().set_stream_name(self.name()).set_stream_arn(self.address.arn.clone());
        let mut shards = Vec::new();
        loop {
            self.meter.request("kinesis", "list_shards");
            let page = request.send().await.map_err(|error| self.failure(&error, "ListShards"))?;
            shards.extend(page.shards.into_iter().flatten().map(|shard| Shard {
                id: shard.shard_id,
                parents: shard.parent_shard_id.into_iter().chain(shard.adjacent_parent_shard_id).collect(),
                is_closed: shard.sequence_number_range.is_some_and(|range| range.ending_sequence_number.is_some()),
            }));
            match page.next_token {
                Some(token) => request = self.client.list_shards().next_token(token),
                None => return Ok(shards),
            }
        }
    }

    async fn iterator(&self, shard: &str, start: &Start) -> Result<String, Fault> {
        self.meter.request("kinesis", "get_shard_iterator");
        let (kind, sequence, time) = position(start);
        let request =
            self.client.get_shard_iterator().set_stream_name(self.name()).set_stream_arn(self.address.arn.clone());
        let request = request
            .shard_id(shard)
            .shard_iterator_type(kind)
            .set_starting_sequence_number(sequence)
            .set_timestamp(time);
        let reply = request.send().await.map_err(|error| self.fault(&error, "GetShardIterator"))?;
        reply.shard_iterator.ok_or_else(|| Fault::Failed(malformed("an iterator")))
    }

    async fn records(&self, iterator: &str, limit: usize) -> Result<Reply, Fault> {
        self.meter.request("kinesis", "get_records");
        let request = self.client.get_records().shard_iterator(iterator).limit(limit as i32);
        let found = request
            .set_stream_arn(self.address.arn.clone())
            .send()
            .await
            .map_err(|error| self.fault(&error, "GetRecords"))?;
        reply(found.records, found.next_shard_iterator, found.millis_behind_latest)
    }

    async fn consumer(&self, name: &str) -> Result<Option<String>, Failure> {
        self.meter.request("kinesis", "describe_stream_consumer");
        let stream = self.arn.get().cloned();
        match self.client.describe_stream_consumer().set_stream_arn(stream.clone()).consumer_name(name).send().await {
            Ok(found) => {
                let active =
                    found.consumer_description.filter(|consumer| consumer.consumer_status == ConsumerStatus::Active);
                return Ok(active.map(|consumer| consumer.consumer_arn));
            }
            Err(error) if error.code() == Some("ResourceNotFoundException") => {}
            Err(error) => return Err(self.failure(&error, "DescribeStreamConsumer")),
        }
        self.meter.request("kinesis", "register_stream_consumer");
        match self.client.register_stream_consumer().set_stream_arn(stream).consumer_name(name).send().await {
            Err(error) if error.code() != Some("ResourceInUseException") => {
                Err(self.failure(&error, "RegisterStreamConsumer"))
            }
            _ => Ok(None),
        }
    }

    async fn subscribe(
        &self,
        consumer: &str,
        shard: &str,
        start: &Start,
    ) -> Result<BoxStream<'static, Result<Reply, Fault>>, Fault> {
        self.meter.request("kinesis", "subscribe_to_shard");
        let (kind, sequence, time) = position(start);
        let start =
            StartingPosition::builder().r#type(kind).set_sequence_number(sequence).set_timestamp(time).build().ok();
        let request =
            self.client.subscribe_to_shard().consumer_arn(consumer).shard_id(shard).set_starting_position(start);
        let events = request.send().await.map_err(|error| self.fault(&error, "SubscribeToShard"))?.event_stream;
        let replies = stream::unfold(events, |mut events| async move {
            loop {
                let reply = match events.recv().await {
                    Ok(Some(SubscribeToShardEventStream::SubscribeToShardEvent(event))) => {
                        reply(event.records, Some(event.continuation_sequence_number), Some(event.millis_behind_latest))
                    }
                    Ok(Some(_)) => continue,
                    Ok(None) => return None,
                    Err(error) => {
                        let why = error.code().map_or_else(|| error.to_string(), str::to_owned);
                        Err(Fault::Failed(Failure::Transient(anyhow!("a subscription broke off: {why}"))))
                    }
                };
                return Some((reply, events));
            }
        });
        Ok(replies.boxed())
    }
}
