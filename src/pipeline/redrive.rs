//! Dead letters as a source.
//!
//! A redrive commits to the main table first, and that commit's note says which letters it has
//! consumed. One that fails again becomes a new letter in the same commit. Every redrive moves one
//! position, so of two that run at once, one starts over on what the other has left.

use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;

use super::Tables;
use crate::record::{
    AppId, Batch, Identity, Message, Order, Origin, Positions, TableField, TimeUnit, Timestamp, Wrapping,
};
use crate::source::{Delivery, Event, Source, sqs};
use crate::table::{DeadLetters, Letters, Store, StoredLetter};

pub const FENCE: AppId = AppId::Table(TableField::Redrives);

pub struct Redrive {
    store: Store,
    /// Where the main table is, or the tables' prefix, if the dead letters may be shared with others.
    owner: Option<Owner>,
    times: RangeInclusive<Timestamp>,
    letters: Option<Letters>,
    /// A letter that has failed again since then is not tried once more when the redrive starts over.
    started: Timestamp,
    fence: i64,
    is_stopped: bool,
}

enum Owner {
    Table(String),
    Prefix(String),
}

impl Redrive {
    pub fn new(tables: &Tables, times: RangeInclusive<Timestamp>) -> Self {
        let place = tables.place().identity().to_owned();
        let owner = if tables.routes.is_some() { Owner::Prefix(place + "/") } else { Owner::Table(place) };
        let store = tables.dead_letters().clone();
        let is_inside =
            tables.place().child(DeadLetters::FOLDER).is_ok_and(|inside| inside.identity() == store.identity());
        Self {
            started: store.world.now(),
            store,
            owner: (!is_inside).then_some(owner),
            times,
            letters: None,
            fence: 0,
            is_stopped: false,
        }
    }

    fn wants(&self, stored: &StoredLetter) -> bool {
        let is_ours = match (&self.owner, &stored.table) {
            (None, _) | (_, None) => true,
            (Some(Owner::Table(own)), Some(table)) => table == own,
            (Some(Owner::Prefix(prefix)), Some(table)) => table.starts_with(prefix),
        };
        is_ours
            && stored.redriven < Some(self.started)
            && self.times.contains(&stored.letter.rejected.unwrap_or_default())
    }
}

#[async_trait]
impl Source for Redrive {
    fn delivery(&self) -> Delivery {
        Delivery::Letters
    }

    async fn seek(&mut self, positions: &Positions) -> Result<()> {
        self.fence = positions.get(&FENCE).copied().unwrap_or(0);
        self.letters = DeadLetters::read(self.store.clone()).await?;
        Ok(())
    }

    async fn next(&mut self) -> Result<Event> {
        loop {
            let Some(letters) = self.letters.as_mut().filter(|_| !self.is_stopped) else { return Ok(Event::End) };
            let Some(mut letters) = letters.next().await? else { return Ok(Event::End) };
            letters.retain(|stored| self.wants(stored));
            let (mut data, mut messages) = (Vec::new(), Vec::new());
            for (tag, stored) in (0..).zip(&mut letters) {
                let start = data.len() as u32;
                data.append(&mut std::mem::take(&mut stored.letter.bytes));
                messages.push(Message { start, end: data.len() as u32, tag });
            }
            let origin = Redriven { letters, fence: self.fence };
            if let Some(last) = messages.last() {
                self.fence += messages.len() as i64;
                let positions = origin.positions_after(last);
                return Ok(Event::Batch(Batch { data: data.into(), messages, origin: Arc::new(origin), positions }));
            }
        }
    }

    fn stop(&mut self) {
        self.is_stopped = true;
    }

    async fn check(&mut self, _: &Positions) -> Result<String> {
        Ok(format!("the dead letters in {}", self.store.name()))
    }
}

struct Redriven {
    letters: Vec<StoredLetter>,
    fence: i64,
}

impl Redriven {
    fn stored(&self, message: &Message) -> &StoredLetter {
        &self.letters[message.tag as usize]
    }
}

impl Origin for Redriven {
    fn source(&self, message: &Message) -> &str {
        &self.stored(message).letter.source
    }

    fn place(&self, message: &Message, _: usize) -> String {
        self.stored(message).letter.position.clone()
    }

    fn arrived(&self, message: &Message) -> Timestamp {
        self.stored(message).letter.arrived
    }

    fn sent(&self, message: &Message) -> Option<Timestamp> {
        self.source(message).starts_with("sqs://").then(|| self.arrived(message))
    }

    fn positions_after(&self, message: &Message) -> Positions {
        Positions::from([(FENCE, self.fence + i64::from(message.tag) + 1)])
    }

    fn order(&self, message: &Message) -> Order {
        let (letter, source) = (&self.stored(message).letter, self.source(message));
        let arrival = letter.arrival.unwrap_or(letter.arrived.0);
        let is_lost = source.starts_with("sqs://") && !sqs::is_fifo(source);
        if is_lost { Order::Lost(Timestamp(arrival)) } else { Order::Recorded(arrival) }
    }

    fn key(&self, message: &Message) -> Option<&[u8]> {
        self.stored(message).letter.key.as_deref()
    }

    fn topic(&self, message: &Message) -> Option<&str> {
        self.stored(message).letter.topic.as_deref()
    }

    fn identity(&self, message: &Message) -> Option<Identity> {
        let sent = self.arrived(message);
        Some(Identity { id: self.stored(message).id, sent, first_received: sent })
    }

    fn attributes(&self, message: &Message) -> Option<&str> {
        self.stored(message).letter.attributes.as_deref()
    }

    fn size(&self, message: &Message) -> u64 {
        self.stored(message).letter.size
    }

    fn wrapping(&self, message: &Message) -> Wrapping {
        self.stored(message).letter.wrapping
    }

    fn rejected(&self, message: &Message) -> Option<Timestamp> {
        self.stored(message).letter.rejected
    }

    fn time_unit(&self, message: &Message) -> TimeUnit {
        self.stored(message).letter.time_unit
    }

    fn fault(&self, message: &Message) -> Option<&str> {
        let letter = &self.stored(message).letter;
        (message.start == message.end && letter.is_withheld()).then_some(&letter.error)
    }

    fn overhead(&self) -> usize {
        512
    }
}
