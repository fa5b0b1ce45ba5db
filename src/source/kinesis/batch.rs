//! A shard's records as batches, with the KPL's aggregates unpacked.

use std::sync::Arc;

use bytes::Bytes;
use md5::{Digest, Md5};
use prost::Message as _;

use super::position::{Sequence, ShardKeys};
use super::service::Record;
use crate::model::{
    Attributes, Batch, Identity, MAX_DECODED_BYTES, Message, MessageId, Origin, Positions, Provenance, RECORD_OVERHEAD,
    Receipt, Timestamp,
};

const AGGREGATE: [u8; 4] = [0xF3, 0x89, 0x9A, 0xC2];
const BATCH_BYTES: usize = 1 << 20;
/// What a message holds besides its bytes.
pub const OVERHEAD: usize = 200;

#[derive(prost::Message)]
struct Aggregate {
    #[prost(string, repeated, tag = "1")]
    keys: Vec<String>,
    #[prost(message, repeated, tag = "3")]
    parts: Vec<Part>,
}

#[derive(prost::Message)]
struct Part {
    #[prost(uint64, tag = "1")]
    key: u64,
    #[prost(bytes = "bytes", tag = "3")]
    data: Bytes,
}

impl Aggregate {
    /// Each part may become a dead letter, with its own copy of its key.
    fn decoded_bytes(&self) -> usize {
        let key = |part: &Part| self.keys.get(part.key as usize).map_or(0, String::len);
        self.parts.iter().map(|part| RECORD_OVERHEAD + key(part)).sum()
    }
}

/// `None` for an ordinary record, which is what one with a wrong checksum is, or with more parts than a message may
/// hold.
fn aggregate(data: &Bytes) -> Option<Aggregate> {
    let (body, checksum) = data.strip_prefix(&AGGREGATE)?.split_last_chunk::<16>()?;
    let aggregate = (Md5::digest(body)[..] == checksum[..]).then(|| Aggregate::decode(data.slice_ref(body)).ok())?;
    aggregate.filter(|aggregate| (1..=MAX_DECODED_BYTES).contains(&aggregate.decoded_bytes()))
}

/// A shard, as its messages name it.
#[derive(Clone)]
pub struct Label {
    /// `kinesis://NAME`.
    pub source: Arc<str>,
    pub shard: Arc<str>,
    /// `None` for a Lambda trigger's records, which are told apart by their ids.
    pub keys: Option<ShardKeys>,
}

struct Details {
    sequence: Arc<Sequence>,
    /// Its number in an aggregate.
    part: Option<u32>,
    arrived: Timestamp,
    key: Arc<str>,
}

struct Records {
    label: Label,
    details: Vec<Details>,
}

/// Each batch ends with a whole Kinesis record.
pub fn of(records: Vec<Record>, label: &Label) -> Vec<Batch> {
    let (mut batches, mut records) = (Vec::new(), records.into_iter().peekable());
    while records.peek().is_some() {
        let (mut data, mut messages, mut details) = (Vec::new(), Vec::new(), Vec::new());
        while data.len() + messages.len() * OVERHEAD < BATCH_BYTES
            && let Some(record) = records.next()
        {
            let (sequence, arrived) = (Arc::new(record.sequence), record.arrived);
            let mut add = |bytes: &[u8], key: Arc<str>, part| {
                messages.push(Message {
                    start: data.len() as u32,
                    end: (data.len() + bytes.len()) as u32,
                    tag: details.len() as u32,
                });
                data.extend_from_slice(bytes);
                details.push(Details { sequence: sequence.clone(), part, arrived, key });
            };
            let own: Arc<str> = record.key.into();
            match aggregate(&record.data) {
                None => add(&record.data, own, None),
                Some(Aggregate { keys, parts }) => {
                    let keys: Vec<Arc<str>> = keys.into_iter().map(Into::into).collect();
                    for (number, part) in (0..).zip(parts) {
                        add(&part.data, keys.get(part.key as usize).unwrap_or(&own).clone(), Some(number));
                    }
                }
            }
        }
        data.shrink_to_fit();
        let origin = Records { label: label.clone(), details };
        let positions = messages.last().map(|last| origin.positions_after(last));
        batches.push(Batch {
            data: data.into(),
            messages,
            origin: Arc::new(origin),
            positions: positions.unwrap_or_default(),
        });
    }
    batches
}

impl Records {
    fn details(&self, message: &Message) -> &Details {
        &self.details[message.tag as usize]
    }
}

impl Origin for Records {
    fn provenance(&self, message: &Message) -> Provenance<'_> {
        let Details { part, arrived, key, .. } = self.details(message);
        Provenance {
            source: &self.label.source,
            arrived: *arrived,
            key: Some(key.as_bytes()).filter(|key| !key.is_empty()),
            topic: self.label.source.strip_prefix("kinesis://"),
            attributes: Attributes::PartitionKey(key),
            continues: part.is_some_and(|part| part > 0),
            ..Provenance::default()
        }
    }

    fn place(&self, message: &Message, _: usize) -> String {
        let Details { sequence, part, .. } = self.details(message);
        format!("{}/{sequence}{}", self.label.shard, part.map(|part| format!(".{part}")).unwrap_or_default())
    }

    fn positions_after(&self, message: &Message) -> Positions {
        let (Some(keys), details) = (&self.label.keys, self.details(message)) else { return Positions::new() };
        keys.at(&details.sequence).into_iter().chain([keys.read_through(details.arrived)]).collect()
    }

    fn is_covered(&self, message: &Message, positions: &Positions) -> bool {
        let landed = self.label.keys.as_ref().and_then(|keys| keys.sequence(positions));
        landed.is_some_and(|landed| *self.details(message).sequence <= landed)
    }

    fn receipt(&self, message: &Message) -> Option<Receipt> {
        self.label.keys.is_none().then(|| {
            let id = MessageId::of(&format!("{}/{}", self.label.source, self.place(message, 0)));
            let sent = self.details(message).arrived;
            Receipt::Message(Identity { id, sent, first_received: sent })
        })
    }

    fn overhead(&self) -> usize {
        OVERHEAD
    }
}
