//! One partition's messages as a batch.

use std::sync::Arc;

use rdkafka::Timestamp as Stamp;
use rdkafka::message::{BorrowedMessage, Headers, Message as _};

use super::position::{Fingerprint, PartitionId, PartitionKeys, Position};
use crate::model::{Attributes, Batch, Message, Origin, Positions, Provenance, Timestamp};
use crate::runtime::guarded;

/// What a message holds besides its bytes.
const OVERHEAD: usize = size_of::<Details>();
/// A later time is taken for none.
const LAST_MILLIS: i64 = 1 << 47;

/// Who set a message's time.
pub enum Clock {
    Producer,
    Broker,
    Ours,
}

struct Details {
    offset: i64,
    arrived: Timestamp,
    clock: Clock,
    value_length: u32,
    /// Where its key, and then its headers as JSON, end among the extras.
    key_end: u32,
    headers_end: u32,
}

pub struct Messages {
    source: String,
    partition: i32,
    keys: Arc<PartitionKeys>,
    epoch: i64,
    details: Vec<Details>,
    extras: Vec<u8>,
}

pub struct Builder {
    data: Vec<u8>,
    messages: Vec<Message>,
    origin: Messages,
}

#[inline]
pub fn time(message: &BorrowedMessage) -> Option<(Timestamp, Clock)> {
    match message.timestamp() {
        Stamp::CreateTime(millis @ 0..LAST_MILLIS) => Some((Timestamp(millis * 1000), Clock::Producer)),
        Stamp::LogAppendTime(millis @ 0..LAST_MILLIS) => Some((Timestamp(millis * 1000), Clock::Broker)),
        _ => None,
    }
}

pub fn fingerprint(message: &BorrowedMessage) -> Fingerprint {
    let (time, key) = (time(message).map(|(time, _)| time), message.key().unwrap_or_default());
    Fingerprint::new(message.offset(), time, key, message.payload().unwrap_or_default().len() as u32)
}

fn headers(message: &BorrowedMessage) -> Option<String> {
    let headers = message.headers()?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let read =
        || serde_json::Value::from_iter(headers.iter().map(|header| (header.key, header.value.map(text)))).to_string();
    // The client panics on a name that is not UTF-8.
    guarded(read)
}

impl Builder {
    pub fn new((topic, partition): &PartitionId, keys: Arc<PartitionKeys>, epoch: i64) -> Self {
        let origin = Messages {
            source: format!("kafka://{topic}"),
            partition: *partition,
            keys,
            epoch,
            details: Vec::new(),
            extras: Vec::new(),
        };
        Self { data: Vec::new(), messages: Vec::new(), origin }
    }

    #[inline]
    pub fn push(&mut self, message: &BorrowedMessage, arrived: Timestamp, clock: Clock) {
        let (start, Messages { details, extras, .. }) = (self.data.len() as u32, &mut self.origin);
        self.data.extend_from_slice(message.payload().unwrap_or_default());
        self.messages.push(Message { start, end: self.data.len() as u32, tag: details.len() as u32 });
        extras.extend_from_slice(message.key().unwrap_or_default());
        let key_end = extras.len() as u32;
        extras.extend(headers(message).iter().flat_map(|headers| headers.bytes()));
        let (value_length, headers_end) = (self.data.len() as u32 - start, extras.len() as u32);
        details.push(Details { offset: message.offset(), arrived, clock, value_length, key_end, headers_end });
    }

    pub fn size(&self) -> usize {
        self.data.len() + self.origin.extras.len() + self.messages.len() * OVERHEAD
    }

    /// Of the last message.
    pub fn fingerprint(&self) -> Option<Fingerprint> {
        self.messages.last().map(|last| self.origin.fingerprint(last))
    }

    pub fn finish(mut self) -> Batch {
        let positions = self.messages.last().map(|last| self.origin.positions_after(last)).unwrap_or_default();
        self.data.shrink_to_fit();
        Batch { data: self.data.into(), messages: self.messages, origin: Arc::new(self.origin), positions }
    }
}

impl Messages {
    fn details(&self, message: &Message) -> &Details {
        &self.details[message.tag as usize]
    }

    fn fingerprint(&self, message: &Message) -> Fingerprint {
        let Details { offset, arrived, clock, value_length, .. } = self.details(message);
        let time = (!matches!(clock, Clock::Ours)).then_some(*arrived);
        Fingerprint::new(*offset, time, self.provenance(message).key.unwrap_or_default(), *value_length)
    }

    fn position(&self, message: &Message) -> Position {
        Position { epoch: self.epoch, offset: self.details(message).offset }
    }
}

impl Origin for Messages {
    fn provenance(&self, message: &Message) -> Provenance<'_> {
        let Details { arrived, clock, key_end, headers_end, .. } = self.details(message);
        let start = (message.tag as usize).checked_sub(1).map_or(0, |earlier| self.details[earlier].headers_end);
        Provenance {
            source: &self.source,
            arrived: *arrived,
            has_broker_time: matches!(clock, Clock::Broker),
            key: Some(&self.extras[start as usize..*key_end as usize]).filter(|key| !key.is_empty()),
            topic: self.source.strip_prefix("kafka://"),
            attributes: Attributes::Json(&self.extras[*key_end as usize..*headers_end as usize]),
            ..Provenance::default()
        }
    }

    fn place(&self, message: &Message, _: usize) -> String {
        format!("{}/{}", self.partition, self.details(message).offset)
    }

    fn positions_after(&self, message: &Message) -> Positions {
        self.keys.at(self.position(message), Some(self.fingerprint(message)))
    }

    fn is_covered(&self, message: &Message, positions: &Positions) -> bool {
        Some(self.position(message)) <= self.keys.stored(positions)
    }

    fn overhead(&self) -> usize {
        OVERHEAD + self.extras.len() / self.details.len().max(1)
    }
}
