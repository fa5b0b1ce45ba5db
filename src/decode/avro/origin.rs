//! The origin of records that were decoded from Avro: their messages', with keys that are JSON too.

use std::sync::Arc;

use bytes::Bytes;

use crate::record::{Identity, Message, Order, Origin, Positions, TimeUnit, Timestamp, Types, Wrapping};

pub struct Decoded {
    pub inner: Arc<dyn Origin>,
    pub records: Vec<Record>,
}

#[derive(Clone)]
pub struct Record {
    pub message: Message,
    pub continues: bool,
    pub key: Option<Bytes>,
    pub types: Option<Arc<Types>>,
    pub fault: Option<String>,
}

impl Decoded {
    fn record(&self, message: &Message) -> &Record {
        &self.records[message.tag as usize]
    }

    fn sent_as(&self, message: &Message) -> &Message {
        &self.record(message).message
    }
}

impl Origin for Decoded {
    fn source(&self, message: &Message) -> &str {
        self.inner.source(self.sent_as(message))
    }

    fn place(&self, message: &Message, _: usize) -> String {
        self.inner.place(self.sent_as(message), 0)
    }

    fn arrived(&self, message: &Message) -> Timestamp {
        self.inner.arrived(self.sent_as(message))
    }

    fn has_broker_time(&self, message: &Message) -> bool {
        self.inner.has_broker_time(self.sent_as(message))
    }

    fn sent(&self, message: &Message) -> Option<Timestamp> {
        self.inner.sent(self.sent_as(message))
    }

    fn positions_after(&self, message: &Message) -> Positions {
        self.inner.positions_after(self.sent_as(message))
    }

    fn is_covered(&self, message: &Message, positions: &Positions) -> bool {
        self.inner.is_covered(self.sent_as(message), positions)
    }

    fn continues(&self, message: &Message) -> bool {
        self.record(message).continues || self.inner.continues(self.sent_as(message))
    }

    fn order(&self, message: &Message) -> Order {
        self.inner.order(self.sent_as(message))
    }

    fn key(&self, message: &Message) -> Option<&[u8]> {
        self.record(message).key.as_deref().or_else(|| self.inner.key(self.sent_as(message)))
    }

    fn topic(&self, message: &Message) -> Option<&str> {
        self.inner.topic(self.sent_as(message))
    }

    fn types(&self, message: &Message) -> Option<&Arc<Types>> {
        self.record(message).types.as_ref()
    }

    fn fault(&self, message: &Message) -> Option<&str> {
        self.record(message).fault.as_deref().or_else(|| self.inner.fault(self.sent_as(message)))
    }

    /// A dead letter with no bytes is told from an empty message by its size.
    fn size(&self, message: &Message) -> u64 {
        match (message.end - message.start, self.sent_as(message)) {
            (0, sent) if sent.start == sent.end => self.inner.size(sent),
            (length, _) => length.into(),
        }
    }

    fn identity(&self, message: &Message) -> Option<Identity> {
        self.inner.identity(self.sent_as(message))
    }

    fn attributes(&self, message: &Message) -> Option<&str> {
        self.inner.attributes(self.sent_as(message))
    }

    fn wrapping(&self, message: &Message) -> Wrapping {
        self.inner.wrapping(self.sent_as(message))
    }

    fn time_unit(&self, message: &Message) -> TimeUnit {
        self.inner.time_unit(self.sent_as(message))
    }

    fn overhead(&self) -> usize {
        self.inner.overhead() + size_of::<Record>()
    }

    fn rejected(&self, message: &Message) -> Option<Timestamp> {
        self.inner.rejected(self.sent_as(message))
    }
}
