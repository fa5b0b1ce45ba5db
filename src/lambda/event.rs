//! The events that the function is invoked with.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::model::Timestamp;
use crate::source::kinesis::{self, Sequence};
use crate::source::sqs::Received;

#[derive(Deserialize)]
struct Event<R> {
    #[serde(rename = "Records")]
    records: Vec<R>,
}

#[derive(Deserialize)]
struct StreamRecord {
    /// `SHARD:SEQUENCE-NUMBER`.
    #[serde(rename = "eventID")]
    id: String,
    #[serde(rename = "eventSourceARN")]
    arn: String,
    kinesis: StreamData,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StreamData {
    data: String,
    partition_key: Option<String>,
    sequence_number: String,
    approximate_arrival_timestamp: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    message_id: String,
    body: Option<String>,
    attributes: Option<BTreeMap<String, String>>,
    message_attributes: Option<BTreeMap<String, Attribute>>,
    #[serde(rename = "eventSourceARN")]
    event_source_arn: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Attribute {
    string_value: Option<String>,
    binary_value: Option<String>,
}

pub enum Trigger {
    Queue(Messages),
    Stream(kinesis::Trigger),
    /// Time for upkeep.
    Schedule,
}

#[derive(Default)]
pub struct Messages {
    /// The name of the queue, if the event gives it.
    pub queue: Option<String>,
    pub messages: Vec<Received>,
}

pub fn parse(payload: &RawValue) -> Result<Trigger> {
    match serde_json::from_str(payload.get()) {
        Ok(event) => Ok(Trigger::Queue(messages(event))),
        Err(_) if is_scheduled(payload) => Ok(Trigger::Schedule),
        Err(error) => {
            let event = serde_json::from_str(payload.get()).map_err(|_| error);
            records(
                event
                    .context("this is not an SQS, a Kinesis or a scheduled event; give the function such a trigger")?,
            )
            .map(Trigger::Stream)
        }
    }
}

/// As an EventBridge rule or schedule sends by default.
fn is_scheduled(payload: &RawValue) -> bool {
    #[derive(Deserialize)]
    struct Scheduled {
        #[serde(rename = "detail-type")]
        kind: String,
    }
    serde_json::from_str(payload.get()).is_ok_and(|event: Scheduled| event.kind == "Scheduled Event")
}

fn records(event: Event<StreamRecord>) -> Result<kinesis::Trigger> {
    fn shard(record: &StreamRecord) -> (&str, &str) {
        // With fan-out the ARN is the consumer's, which starts with the stream's.
        (record.arn.split('/').nth(1).unwrap_or_default(), record.id.split(':').next().unwrap_or_default())
    }
    let record = |StreamRecord { id, kinesis, .. }: &StreamRecord| {
        let parts = Sequence::parse(&kinesis.sequence_number).zip(STANDARD.decode(&kinesis.data).ok());
        let (sequence, data) = parts.with_context(|| format!("the record {id} is not as Kinesis sends them"))?;
        let arrived =
            Timestamp(((kinesis.approximate_arrival_timestamp * 1e3).round() as i64).clamp(0, 1 << 46) * 1000);
        Ok(kinesis::Record {
            sequence,
            arrived,
            key: kinesis.partition_key.clone().unwrap_or_default(),
            data: data.into(),
        })
    };
    let mut trigger = kinesis::Trigger::default();
    for records in event.records.chunk_by(|a, b| shard(a) == shard(b)) {
        let (stream, shard) = shard(&records[0]);
        trigger.add(stream, shard, records.iter().map(record).collect::<Result<_>>()?);
    }
    Ok(trigger)
}

fn messages(event: Event<Record>) -> Messages {
    let queue =
        event.records.first().and_then(|record| Some(record.event_source_arn.as_ref()?.rsplit(':').next()?.to_owned()));
    let received = |record: Record| {
        let time = |name: &str| Received::time(record.attributes.as_ref()?.get(name));
        let attributes = record.message_attributes.into_iter().flatten();
        Received {
            sent: time("SentTimestamp"),
            first_received: time("ApproximateFirstReceiveTimestamp"),
            attributes: attributes
                .filter_map(|(name, value)| Some((name, value.string_value.or(value.binary_value)?)))
                .collect(),
            id: record.message_id,
            receipt: None,
            body: record.body.unwrap_or_default(),
        }
    };
    Messages { queue, messages: event.records.into_iter().map(received).collect() }
}
