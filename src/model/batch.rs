//! Messages as a source hands them over: bytes, and where they came from.

use std::sync::Arc;

use bytes::Bytes;

use super::{DatabaseOrigin, FileLayout, Positions, Provenance, Receipt, Timestamp};

/// A span of its batch's bytes.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub start: u32,
    pub end: u32,
    /// Lets the batch's origin find what else it knows of this message.
    pub tag: u32,
}

/// What a source knows about a batch's messages. It is asked only when the answer is needed, so
/// that a plain message costs twelve bytes and no allocation.
pub trait Origin: Send + Sync {
    fn provenance(&self, message: &Message) -> Provenance<'_>;

    /// Where a person finds the record that starts `lines` lines into the message.
    fn place(&self, message: &Message, lines: usize) -> String;

    /// The positions to store if the table is to hold everything up to this message.
    fn positions_after(&self, _message: &Message) -> Positions {
        Positions::new()
    }

    /// Whether a table with these positions has the message.
    fn is_covered(&self, _message: &Message, _positions: &Positions) -> bool {
        false
    }

    fn receipt(&self, _message: &Message) -> Option<Receipt> {
        None
    }

    /// Set if the messages are a database's own rows and changes.
    fn database(&self) -> Option<&dyn DatabaseOrigin> {
        None
    }

    /// Set if the messages are of a file that says more of them than their bytes do.
    fn layout(&self) -> Option<&FileLayout> {
        None
    }

    /// Whether the next batch goes on with the transaction that this message is of.
    fn is_in_transaction(&self, _message: &Message) -> bool {
        false
    }

    /// About how many bytes this origin holds for each message.
    fn overhead(&self) -> usize {
        0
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
    fn provenance(&self, _: &Message) -> Provenance<'_> {
        Provenance::default()
    }

    fn place(&self, _: &Message, _: usize) -> String {
        String::new()
    }
}

impl Batch {
    #[inline]
    pub fn provenance(&self, message: &Message) -> Provenance<'_> {
        self.origin.provenance(message)
    }

    /// About how many bytes it holds.
    pub fn memory(&self) -> usize {
        self.payload_size() + self.messages.len() * (size_of::<Message>() + self.origin.overhead())
    }

    pub fn of_positions(positions: Positions) -> Self {
        Self { data: Bytes::new(), messages: Vec::new(), origin: Arc::new(Nowhere), positions }
    }

    pub fn oldest(&self) -> Option<Timestamp> {
        self.messages.iter().map(|message| self.provenance(message).arrived).min()
    }

    /// How many of its first messages a table with these positions has.
    pub fn covered(&self, positions: &Positions) -> usize {
        self.messages.partition_point(|message| self.origin.is_covered(message, positions))
    }

    /// The last index up to this one at which the batch may be cut.
    pub fn cut_before(&self, index: usize) -> usize {
        (0..=index).rfind(|index| !self.provenance(&self.messages[*index]).continues).unwrap_or(0)
    }

    /// Keeps `count` messages and any that continue the last, and returns the others if there are any.
    pub fn split_after(&mut self, count: usize) -> Option<Batch> {
        let cut = (count..self.messages.len()).find(|index| !self.provenance(&self.messages[*index]).continues)?;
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
