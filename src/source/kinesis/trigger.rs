//! A Lambda trigger's records.
//!
//! Retries may cut a shard's batches differently, and parallel ones overtake each other. So no
//! position says what has landed, and each record goes by its id, as a queue's messages do.

use std::collections::VecDeque;

use anyhow::{Result, bail};
use async_trait::async_trait;

use super::batch::{self, Label};
use super::position::has_positions;
use super::service::Record;
use crate::model::{Batch, MessageId, Positions};
use crate::source::{Event, Source};

#[derive(Default)]
pub struct Trigger(VecDeque<Batch>);

impl Trigger {
    pub fn add(&mut self, stream: &str, shard: &str, records: Vec<Record>) {
        let label = Label { source: format!("kinesis://{stream}").into(), shard: shard.into(), keys: None };
        self.0.extend(batch::of(records, &label));
    }

    /// A worker's positions and a trigger's ids tell nothing of each other, so a record could land by both.
    pub fn check_no_worker(&self, positions: &Positions, pipeline: &str) -> Result<()> {
        let mut streams = self.0.iter().filter_map(|batch| batch.provenance(batch.messages.first()?).topic);
        if let Some(stream) = streams.find(|stream| has_positions(positions, pipeline, stream)) {
            bail!(
                "a worker has landed kinesis://{stream} in this table, and a trigger would land its records again; \
                 stop the worker, start the trigger after its last record, and set ALLUVIUM_NAME to a new name"
            );
        }
        Ok(())
    }

    pub fn ids(&self) -> impl Iterator<Item = MessageId> {
        let messages = self.0.iter().flat_map(|batch| batch.messages.iter().map(move |message| (batch, message)));
        messages.filter_map(|(batch, message)| Some(batch.origin.receipt(message)?.id()))
    }
}

#[async_trait]
impl Source for Trigger {
    async fn seek(&mut self, _: &Positions) -> Result<()> {
        Ok(())
    }

    async fn next(&mut self) -> Result<Event> {
        Ok(self.0.pop_front().map_or(Event::End, Event::Batch))
    }

    fn stop(&mut self) {}

    async fn check(&mut self, _: &Positions) -> Result<String> {
        Ok(format!("a trigger's {} messages", self.ids().count()))
    }
}
