//! What a commit must record so that its messages never land again.

use super::{Batch, Message, Positions, Timestamp};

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

/// How a message that has no position of its own is known to have landed.
#[derive(Clone, Copy)]
pub enum Receipt {
    /// The table remembers the id.
    Message(Identity),
    /// The commit consumes the dead letter.
    Letter(MessageId),
    /// It only stands for other messages, and its source wants to hear when those have landed.
    Echo(MessageId),
}

impl Receipt {
    pub fn id(self) -> MessageId {
        match self {
            Self::Message(Identity { id, .. }) | Self::Letter(id) | Self::Echo(id) => id,
        }
    }
}

#[derive(Clone, Default)]
pub struct Progress {
    pub positions: Positions,
    pub messages: Vec<Identity>,
    pub letters: Vec<MessageId>,
    pub echoes: Vec<MessageId>,
}

impl Progress {
    pub fn add(&mut self, batch: &Batch) {
        self.positions.extend(batch.positions.clone());
        batch.messages.iter().all(|message| self.add_receipt(batch, message));
    }

    /// False if the source has no receipts. A message's records are neighbours, and share one.
    pub fn add_receipt(&mut self, batch: &Batch, message: &Message) -> bool {
        match batch.origin.receipt(message) {
            None => return false,
            Some(Receipt::Message(new)) if self.messages.last().is_none_or(|last| last.id != new.id) => {
                self.messages.push(new)
            }
            Some(Receipt::Letter(id)) if self.letters.last() != Some(&id) => self.letters.push(id),
            Some(Receipt::Echo(id)) => self.echoes.push(id),
            Some(_) => {}
        }
        true
    }

    pub fn is_empty(&self) -> bool {
        self.positions.is_empty() && self.messages.is_empty() && self.letters.is_empty()
    }
}
