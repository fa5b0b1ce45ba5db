//! Messages as a source hands them over: bytes, and where they came from.

use std::sync::Arc;

use bytes::Bytes;

use super::{Column, Order, Positions, TimeUnit, Timestamp, Wrapping};

/// The identity of a message that has no position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct MessageId(pub u128);

impl MessageId {
    pub fn of(text: &str) -> Self {
        Self(xxhash_rust::xxh3::xxh3_128(text.as_bytes()))
    }
}

/// What tells a message that may be delivered again from a new one.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub id: MessageId,
    /// The same on every delivery.
    pub sent: Timestamp,
    /// No writer had the message before this.
    pub first_received: Timestamp,
}

/// A span of its batch's bytes.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub start: u32,
    pub end: u32,
    /// Lets the batch's origin find what else it knows of this message.
    pub tag: u32,
}

/// A schema's columns, and the same as a Kafka Connect schema block.
pub struct Types {
    pub columns: Vec<Column>,
    pub block: String,
}

impl Types {
    /// A record's JSON with the block, which is how a dead letter keeps its types.
    pub fn wrap(&self, record: &[u8]) -> Vec<u8> {
        [b"{\"schema\":", self.block.as_bytes(), b",\"payload\":", record, b"}"].concat()
    }
}

/// What a source knows about a batch's messages. It is asked only when the answer is needed, so
/// that a plain message costs twelve bytes and no allocation.
pub trait Origin: Send + Sync {
    /// The file, queue or stream.
    fn source(&self, message: &Message) -> &str;

    /// Where a person finds the record that starts `lines` lines into the message.
    fn place(&self, message: &Message, lines: usize) -> String;

    /// When the source got the message.
    fn arrived(&self, message: &Message) -> Timestamp;

    /// When the message was sent, if it came through a queue. This fills a `ds` column.
    fn sent(&self, _message: &Message) -> Option<Timestamp> {
        None
    }

    /// The positions to store if the table is to hold everything up to this message.
    fn positions_after(&self, _message: &Message) -> Positions {
        Positions::new()
    }

    /// Whether a table with these positions has the message.
    fn is_covered(&self, _message: &Message, _positions: &Positions) -> bool {
        false
    }

    /// Whether it shares its position with the message before it, so that no commit may part them.
    fn continues(&self, _message: &Message) -> bool {
        false
    }

    fn order(&self, _message: &Message) -> Order {
        Order::Kept
    }

    fn key(&self, _message: &Message) -> Option<&[u8]> {
        None
    }

    fn topic(&self, _message: &Message) -> Option<&str> {
        None
    }

    /// Whether a Kafka broker, and not the producer, set the time of arrival.
    fn has_broker_time(&self, _message: &Message) -> bool {
        false
    }

    /// The header of the Avro container that the message is a block of.
    fn header(&self, _message: &Message) -> Option<&[u8]> {
        None
    }

    /// The types that the message's own schema gives.
    fn types(&self, _message: &Message) -> Option<&Arc<Types>> {
        None
    }

    /// Why the message could not be opened.
    fn fault(&self, _message: &Message) -> Option<&str> {
        None
    }

    fn identity(&self, _message: &Message) -> Option<Identity> {
        None
    }

    /// The message's attributes, as a JSON object of strings.
    fn attributes(&self, _message: &Message) -> Option<&str> {
        None
    }

    /// The message's length at the source. The batch holds less of one that is too long to read.
    fn size(&self, message: &Message) -> u64 {
        u64::from(message.end - message.start)
    }

    fn wrapping(&self, _message: &Message) -> Wrapping {
        Wrapping::AsSent
    }

    fn time_unit(&self, _message: &Message) -> TimeUnit {
        TimeUnit::default()
    }

    /// About how many bytes this origin holds for each message.
    fn overhead(&self) -> usize {
        0
    }

    /// When the message first became a dead letter, if it is one.
    fn rejected(&self, _message: &Message) -> Option<Timestamp> {
        None
    }
}

#[derive(Clone)]
pub struct Batch {
    pub data: Bytes,
    pub messages: Vec<Message>,
    pub origin: Arc<dyn Origin>,
    /// The positions to store with the whole batch. A batch may hold nothing else.
    pub positions: Positions,
}

/// The origin of no message.
struct Nowhere;

impl Origin for Nowhere {
    fn source(&self, _: &Message) -> &str {
        ""
    }

    fn place(&self, _: &Message, _: usize) -> String {
        String::new()
    }

    fn arrived(&self, _: &Message) -> Timestamp {
        Timestamp::default()
    }
}

impl Batch {
    /// Whether the message has been a dead letter.
    pub fn is_redriven(&self, message: &Message) -> bool {
        self.origin.rejected(message).is_some()
    }

    pub fn of_positions(positions: Positions) -> Self {
        Self { data: Bytes::new(), messages: Vec::new(), origin: Arc::new(Nowhere), positions }
    }

    pub fn oldest(&self) -> Option<Timestamp> {
        self.messages.iter().map(|message| self.origin.arrived(message)).min()
    }

    /// How many of its first messages a table with these positions has.
    pub fn covered(&self, positions: &Positions) -> usize {
        self.messages.partition_point(|message| self.origin.is_covered(message, positions))
    }

    /// The last index up to this one at which the batch may be cut.
    pub fn cut_before(&self, index: usize) -> usize {
        (0..=index).rfind(|index| !self.origin.continues(&self.messages[*index])).unwrap_or(0)
    }

    /// Keeps `count` messages and any that continue the last, and returns the others if there are any.
    pub fn split_after(&mut self, count: usize) -> Option<Batch> {
        let cut = (count..self.messages.len()).find(|index| !self.origin.continues(&self.messages[*index]))?;
        Some(self.split_off(cut))
    }

    pub fn bytes(&self, message: &Message) -> &[u8] {
        &self.data[message.start as usize..message.end as usize]
    }

    pub fn payload_size(&self) -> usize {
        self.messages.iter().map(|message| (message.end - message.start) as usize).sum()
    }

    /// Keeps the first `count` messages and returns the others.
    pub fn split_off(&mut self, count: usize) -> Batch {
        let messages = self.messages.split_off(count);
        let kept = self.messages.last().map(|last| self.origin.positions_after(last));
        let positions = std::mem::replace(&mut self.positions, kept.unwrap_or_default());
        Batch { data: self.data.clone(), messages, origin: self.origin.clone(), positions }
    }
}
