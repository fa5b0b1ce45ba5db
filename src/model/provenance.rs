//! Where a message came from.

use std::borrow::Cow;

use super::{DeadLetter, Order, Timestamp, Wrapping};

#[derive(Clone, Copy, Default)]
pub struct Provenance<'a> {
    /// The file, queue or stream.
    pub source: &'a str,
    /// When the source got the message.
    pub arrived: Timestamp,
    /// A Kafka broker, and not the producer, set that time.
    pub has_broker_time: bool,
    pub order: Order,
    pub key: Option<&'a [u8]>,
    pub topic: Option<&'a str>,
    pub attributes: Attributes<'a>,
    /// The message's length at the source, if the batch holds less of it.
    pub size: Option<u64>,
    /// It shares its position with the message before it, so no commit may part them.
    pub continues: bool,
    /// It was cut from a file's or a pipe's text, together with its neighbours.
    pub is_from_text: bool,
    /// The header of the Avro container that it is a block of.
    pub header: Option<&'a [u8]>,
    /// The dead letter that it is redriven from, without its bytes.
    pub letter: Option<&'a DeadLetter>,
}

#[derive(Clone, Copy, Default)]
pub enum Attributes<'a> {
    #[default]
    None,
    /// An object of strings.
    Json(&'a [u8]),
    PartitionKey(&'a str),
}

impl<'a> Provenance<'a> {
    /// When the message was sent, if it came through a queue. This fills a `ds` column.
    pub fn sent(&self) -> Option<Timestamp> {
        self.source.starts_with("sqs://").then_some(self.arrived)
    }

    pub fn wrapping(&self) -> Wrapping {
        self.letter.map_or(Wrapping::AsSent, |letter| letter.wrapping)
    }

    /// As a JSON object of strings.
    pub fn attributes(&self) -> Option<Cow<'a, str>> {
        match self.attributes {
            Attributes::None | Attributes::Json([]) => None,
            Attributes::Json(json) => Some(String::from_utf8_lossy(json)),
            Attributes::PartitionKey(key) => Some(serde_json::json!({"partitionKey": key}).to_string().into()),
        }
    }
}
