//! A database's rows and changes as a batch.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use futures::future::BoxFuture;

use super::{Cursor, Place, Rows};
use crate::model::{Batch, DatabaseOrigin, Entry, KeyValues, Message, Order, Origin, Positions, Provenance, Relation};

/// A batch ends with the first transaction that brings it to half of either, and inside one that passes them.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_MESSAGES: usize = 4096;

/// As [`DatabaseOrigin::reread`].
pub type Rereader = Arc<
    dyn Fn(Arc<Relation>, Vec<usize>, Vec<KeyValues>) -> BoxFuture<'static, Result<Option<Vec<Batch>>>> + Send + Sync,
>;

#[derive(Default)]
pub struct Entries {
    data: Vec<u8>,
    messages: Vec<Message>,
    /// Each with its place, if it is from the log. A copy's rows share one.
    entries: Vec<(Entry, Option<Place>)>,
    /// The last one's transaction goes on.
    pub is_in_transaction: bool,
    /// They are of a copy that gives no key twice.
    pub is_first_copy: bool,
}

/// What all of one reader's batches have in common.
#[derive(Clone)]
pub(super) struct Sender {
    pub source: Arc<str>,
    pub pipeline: Arc<str>,
    pub rereader: Option<Rereader>,
}

impl Entries {
    pub fn of_rows(entry: Entry, Rows { data, ends, .. }: Rows) -> Self {
        let starts = [0].into_iter().chain(ends.iter().copied());
        let messages = starts.zip(&ends).map(|(start, end)| Message { start, end: *end, tag: 0 }).collect();
        Self { data, messages, entries: vec![(entry, None)], ..Self::default() }
    }

    /// `write` adds its message's bytes.
    #[inline]
    pub fn push(&mut self, entry: Entry, place: Option<Place>, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.data.len();
        write(&mut self.data);
        // A copy's messages are told apart by their ends.
        if self.data.len() == start {
            self.data.push(0);
        }
        self.messages.push(Message {
            start: start as u32,
            end: self.data.len() as u32,
            tag: self.entries.len() as u32,
        });
        self.entries.push((entry, place));
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.data.len() >= BATCH_BYTES || self.messages.len() >= BATCH_MESSAGES
    }

    pub fn is_half_full(&self) -> bool {
        self.data.len() >= BATCH_BYTES / 2 || self.messages.len() >= BATCH_MESSAGES / 2
    }

    pub(super) fn bytes(&self) -> usize {
        self.data.len()
    }

    /// Rows that were asked for, and so move no position.
    pub fn into_reread(self, source: Arc<str>) -> Batch {
        let sender = Sender { source, pipeline: "".into(), rereader: None };
        self.into_batch(sender, Cursor::default(), Positions::new())
    }

    /// `before` is the cursor without any of them.
    pub(super) fn into_batch(self, sender: Sender, before: Cursor, positions: Positions) -> Batch {
        let Self { mut data, messages, entries, is_in_transaction, is_first_copy } = self;
        data.shrink_to(data.len() + data.len() / 8);
        let origin = Origins { sender, before, entries, is_in_transaction, is_first_copy, table: Mutex::default() };
        Batch { data: data.into(), messages, origin: Arc::new(origin), positions }
    }
}

struct Origins {
    sender: Sender,
    before: Cursor,
    entries: Vec<(Entry, Option<Place>)>,
    is_in_transaction: bool,
    is_first_copy: bool,
    /// The positions that were last asked about, as a cursor.
    table: Mutex<(Positions, Cursor)>,
}

impl Origins {
    fn of(&self, message: &Message) -> &(Entry, Option<Place>) {
        &self.entries[message.tag as usize]
    }

    fn copied_bytes(&self, message: &Message) -> i64 {
        self.before.copied_bytes + i64::from(message.end)
    }
}

impl Origin for Origins {
    fn provenance(&self, message: &Message) -> Provenance<'_> {
        let (entry, place) = self.of(message);
        let previous = message.tag.checked_sub(1).map(|tag| &self.entries[tag as usize].0);
        Provenance {
            source: &self.sender.source,
            arrived: entry.time,
            order: Order::Exact,
            continues: place.is_some() && previous.is_some_and(|previous| previous.position == entry.position),
            ..Provenance::default()
        }
    }

    fn place(&self, message: &Message, _: usize) -> String {
        let Entry { relation, position, .. } = &self.of(message).0;
        format!("{} at {}", relation.full_name(), relation.engine.spell(*position))
    }

    fn positions_after(&self, message: &Message) -> Positions {
        let cursor = match self.of(message) {
            (entry, Some(place)) => Cursor { place: place.clone(), time: entry.time, ..self.before.clone() },
            (_, None) => Cursor { copied_bytes: self.copied_bytes(message), ..self.before.clone() },
        };
        cursor.positions(&self.sender.pipeline)
    }

    fn is_covered(&self, message: &Message, positions: &Positions) -> bool {
        let (known, table) = &mut *self.table.lock().unwrap_or_else(PoisonError::into_inner);
        if !known.values().eq(positions.values()) {
            (*known, *table) = (positions.clone(), Cursor::of(positions, &self.sender.pipeline));
        }
        table.log == self.before.log
            && match &self.of(message).1 {
                Some(place) => *place <= table.place,
                None => table.copy == self.before.copy && self.copied_bytes(message) <= table.copied_bytes,
            }
    }

    fn database(&self) -> Option<&dyn DatabaseOrigin> {
        Some(self)
    }

    fn is_in_transaction(&self, message: &Message) -> bool {
        self.is_in_transaction && message.tag as usize + 1 == self.entries.len()
    }

    fn overhead(&self) -> usize {
        if self.entries.len() > 1 { size_of::<(Entry, Option<Place>)>() } else { 0 }
    }
}

impl DatabaseOrigin for Origins {
    #[inline]
    fn entry(&self, message: &Message) -> &Entry {
        &self.of(message).0
    }

    fn first_copy(&self) -> Option<i64> {
        self.is_first_copy.then_some(self.before.copy)
    }

    fn is_known_to(&self, positions: &Positions) -> bool {
        Cursor::of(positions, &self.sender.pipeline).log == self.before.log
    }

    fn is_overtaken_in(&self, positions: &Positions) -> bool {
        Cursor::of(positions, &self.sender.pipeline).copy > self.before.copy
    }

    fn reread(
        &self,
        relation: Arc<Relation>,
        key: Vec<usize>,
        keys: Vec<KeyValues>,
    ) -> BoxFuture<'static, Result<Option<Vec<Batch>>>> {
        match &self.sender.rereader {
            Some(reread) => reread(relation, key, keys),
            None => Box::pin(std::future::ready(Ok(Some(Vec::new())))),
        }
    }
}
