//! A queue's messages as a batch.

use std::sync::Arc;

use super::{Received, is_fifo};
use crate::model::{
    Attributes, Batch, Identity, Message, MessageId, Order, Origin, Positions, Provenance, Receipt, Timestamp,
};

struct Deliveries {
    source: Arc<str>,
    details: Vec<Details>,
}

struct Details {
    id: String,
    identity: Identity,
    attributes: Option<String>,
}

pub fn of(received: Vec<Received>, source: Arc<str>, now: Timestamp) -> Batch {
    let mut data = Vec::with_capacity(received.iter().map(|message| message.body.len()).sum());
    let (mut messages, mut details) = (Vec::new(), Vec::new());
    for (tag, message) in (0..).zip(received) {
        messages.push(Message { start: data.len() as u32, end: (data.len() + message.body.len()) as u32, tag });
        data.extend_from_slice(message.body.as_bytes());
        let sent = message.sent.unwrap_or(now);
        let identity =
            Identity { id: MessageId::of(&message.id), sent, first_received: message.first_received.unwrap_or(sent) };
        let attributes =
            (!message.attributes.is_empty()).then(|| serde_json::Value::from_iter(message.attributes).to_string());
        details.push(Details { id: message.id, identity, attributes });
    }
    Batch { data: data.into(), messages, origin: Arc::new(Deliveries { source, details }), positions: Positions::new() }
}

impl Origin for Deliveries {
    fn provenance(&self, message: &Message) -> Provenance<'_> {
        let Details { identity, attributes, .. } = &self.details[message.tag as usize];
        Provenance {
            source: &self.source,
            arrived: identity.sent,
            order: if is_fifo(&self.source) { Order::Kept } else { Order::Lost(identity.sent) },
            attributes: Attributes::Json(attributes.as_deref().unwrap_or_default().as_bytes()),
            ..Provenance::default()
        }
    }

    fn place(&self, message: &Message, _: usize) -> String {
        self.details[message.tag as usize].id.clone()
    }

    fn receipt(&self, message: &Message) -> Option<Receipt> {
        Some(Receipt::Message(self.details[message.tag as usize].identity))
    }

    /// The receipt handle, which is some 400 bytes on AWS, is most of it.
    fn overhead(&self) -> usize {
        let attributes: usize = self.details.iter().flat_map(|details| &details.attributes).map(String::len).sum();
        700 + attributes / self.details.len().max(1)
    }
}
