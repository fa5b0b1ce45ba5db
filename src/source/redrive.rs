//! Dead letters as a source.
//!
//! A redrive commits to the main table first, and that commit's note says which letters it has
//! consumed. One that fails again becomes a new letter in the same commit. Every redrive moves one
//! position, so of two that run at once, one starts over on what the other has left.

use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;

use super::file::objects::OBJECT;
use crate::delta::Store;
use crate::model::{Attributes, Batch, Message, Order, Origin, Positions, Provenance, Receipt, Timestamp};
use crate::sink::{DeadLetters, Letters, REDRIVE_FENCE, StoredLetter, Tables};
use crate::source::{Event, Source, sqs};

pub struct Redrive {
    store: Store,
    /// Where the main table is, or the tables' prefix, if the dead letters may be shared with others.
    owner: Option<Owner>,
    times: RangeInclusive<Timestamp>,
    pipelines: Pipelines,
    letters: Option<Letters>,
    /// A letter that has failed again since then is not tried once more when the redrive starts over.
    started: Timestamp,
    fence: i64,
    is_stopped: bool,
    /// It takes the letters that stand for whole objects, and no others.
    pub takes_objects: bool,
}

/// Whose letters are taken.
#[derive(Clone)]
pub enum Pipelines {
    Only(String),
    AllBut(Vec<String>),
}

enum Owner {
    Table(String),
    Prefix(String),
}

impl Redrive {
    pub fn new(tables: &Tables, times: RangeInclusive<Timestamp>, pipelines: Pipelines) -> Self {
        let (letters, place, is_prefix) = (tables.dead_letters(), tables.place(), tables.template().is_some());
        let (store, name) = (letters.clone(), place.identity().to_owned());
        let owner = if is_prefix { Owner::Prefix(name + "/") } else { Owner::Table(name) };
        let is_inside = place.child(DeadLetters::FOLDER).is_ok_and(|inside| inside.identity() == store.identity());
        Self {
            started: store.world.now(),
            store,
            owner: (!is_inside).then_some(owner),
            times,
            pipelines,
            letters: None,
            fence: 0,
            is_stopped: false,
            takes_objects: false,
        }
    }

    pub async fn has_any(&mut self) -> Result<bool> {
        self.seek(&Positions::new()).await?;
        Ok(matches!(self.next().await?, Event::Batch(_)))
    }

    fn wants(&self, stored: &StoredLetter) -> bool {
        let is_ours = match (&self.owner, &stored.table) {
            (None, _) | (_, None) => true,
            (Some(Owner::Table(own)), Some(table)) => table == own,
            (Some(Owner::Prefix(prefix)), Some(table)) => table.starts_with(prefix),
        };
        let is_chosen = match &self.pipelines {
            Pipelines::Only(name) => stored.pipeline.as_ref() == Some(name),
            Pipelines::AllBut(names) => stored.pipeline.as_ref().is_none_or(|name| !names.contains(name)),
        };
        is_ours
            && is_chosen
            && (stored.letter.position == OBJECT) == self.takes_objects
            && stored.redriven < Some(self.started)
            && self.times.contains(&stored.letter.rejected.unwrap_or_default())
    }
}

#[async_trait]
impl Source for Redrive {
    fn starts_over(&self, _: &Positions) -> bool {
        true
    }

    async fn seek(&mut self, positions: &Positions) -> Result<()> {
        self.fence = positions.get(&REDRIVE_FENCE).copied().unwrap_or(0);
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
    fn provenance(&self, message: &Message) -> Provenance<'_> {
        let letter = &self.stored(message).letter;
        let arrival = letter.arrival.unwrap_or(letter.arrived.0);
        let is_unordered = letter.source.starts_with("sqs://") && !sqs::is_fifo(&letter.source);
        Provenance {
            source: &letter.source,
            arrived: letter.arrived,
            order: if is_unordered { Order::Lost(Timestamp(arrival)) } else { Order::Recorded(arrival) },
            key: letter.key.as_deref(),
            topic: letter.topic.as_deref(),
            attributes: Attributes::Json(letter.attributes.as_deref().unwrap_or_default().as_bytes()),
            size: Some(letter.size),
            letter: Some(letter),
            ..Provenance::default()
        }
    }

    fn place(&self, message: &Message, _: usize) -> String {
        self.stored(message).letter.position.clone()
    }

    fn positions_after(&self, message: &Message) -> Positions {
        Positions::from([(REDRIVE_FENCE, self.fence + i64::from(message.tag) + 1)])
    }

    fn receipt(&self, message: &Message) -> Option<Receipt> {
        Some(Receipt::Letter(self.stored(message).id))
    }

    fn overhead(&self) -> usize {
        size_of::<StoredLetter>() + 512
    }
}
