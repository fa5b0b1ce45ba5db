//! A first copy's rows. No two have one key and the table has no others, so they need no index and no fold.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::RecordBatch;

use super::postgres::spell_row;
use crate::format::change::folded::{layout, with_rank};
use crate::format::change::{Action, Body, ChangeEvent, Destination, Events};
use crate::format::postgres::Tuple;
use crate::format::rows::{Extras, Refusal, Rows};
use crate::format::unpack::Place;
use crate::format::{Certainty, Remark};
use crate::model::{Column, Keying, Operation, Partition, Rank, Relation};
use crate::schema::{RESCUED, Target};

#[derive(Clone)]
pub struct Copied {
    table: Arc<Destination>,
    target: Arc<Target>,
    relation: Arc<Relation>,
    /// The table's, as it will be.
    pub columns: Arc<[Column]>,
    /// Of every row.
    pub rank: Rank,
}

impl Events {
    /// The copy's id, if each stands for a whole batch of it.
    pub fn first_copy(&self) -> Option<i64> {
        self.iter().find(|event| matches!(event.body, Body::Batch))?.batch.origin.database()?.first_copy()
    }
}

impl Copied {
    /// `None` if the options need each row to be an event.
    pub fn new(events: &Events, mut table: Destination) -> Result<Option<Self>> {
        let (Some(first), Some(relation)) = (events.iter().next(), events.relation()) else { return Ok(None) };
        table.keying = table.keying_of(relation)?;
        if !table.options.rules.is_empty() || table.keying.key != relation.key {
            return Ok(None);
        }
        table.check_options()?;
        let mut target = table.target_for([(first, &Action::Skip)].into_iter(), [].into_iter(), false)?;
        target.of_key(&table.keying.key)?;
        if table.columns.is_empty() {
            target.complete(1)?;
        }
        let latest = table.latest_arrival.map_or(i64::MIN, |latest| latest.saturating_add(1));
        let position = events.iter().filter_map(|event| event.rank.position).max();
        let arrival = Rank::writer_arrival(first.rank.arrival.max(latest));
        let (columns, rank) =
            (layout(&table, &target, true)?, Rank { position, is_snapshot: true, arrival, ..first.rank });
        let (table, target) = (Arc::new(table), Arc::new(target));
        Ok(Some(Self { table, target, relation: relation.clone(), columns: columns.into(), rank }))
    }

    pub fn keying(&self) -> &Keying {
        &self.table.keying
    }

    pub fn partitions(&self) -> &[Partition] {
        &self.target.partitions
    }

    /// False if it has one already.
    pub fn add_rescue_column(&mut self) -> Result<bool> {
        if Column::find(&self.columns, RESCUED).is_some() {
            return Ok(false);
        }
        Arc::make_mut(&mut self.target).add_rescue_column()?;
        self.columns = layout(&self.table, &self.target, true)?.into();
        Ok(true)
    }

    /// The rows of an event's batch. The error is true if a value needs rescuing, and false if a row is bad.
    pub fn decode(&self, event: &ChangeEvent) -> Result<Result<(RecordBatch, BTreeSet<Remark>), bool>> {
        let (batch, options, fields) = (&*event.batch, &self.table.options, &self.relation.fields);
        let has_rows = event.entry().is_some_and(|entry| entry.operation == Operation::Copied);
        let messages = if has_rows { &batch.messages[..] } else { &[] };
        let mut rows = Rows::new(&self.target, Certainty::Inferred, messages.len());
        let (columns, is_plain) = (rows.columns_of(fields), self.table.takes_as_they_are(&self.relation));
        let (mut extras, takes_extras) = (Extras::default(), rows.takes_extras());
        for (index, message) in messages.iter().enumerate() {
            let Some(row) = Tuple::copied(batch.bytes(message)) else { return Ok(Err(false)) };
            if takes_extras {
                extras = options.extras(&Place::of(batch, index));
            }
            let outcome = if is_plain {
                rows.push_tuple(fields, &columns, row, &extras)
            } else {
                let text = spell_row(fields, row, false);
                options.drop.try_apply(&text).map_err(Refusal::Bad).and_then(|text| rows.push(&text, &extras))
            };
            if let Err(refusal) = outcome {
                return Ok(Err(refusal == Refusal::NeedsRescueColumn));
            }
            rows.take_cells();
        }
        let (rows, remarks) = rows.finish()?;
        // A key that has been rescued leaves its row with none.
        let mut key = self.table.keying.key.iter().filter_map(|name| Column::find(&self.target.columns, name));
        if key.any(|index| rows.column(index).null_count() > 0) {
            return Ok(Err(false));
        }
        Ok(Ok((with_rank(&rows, &self.columns, std::iter::repeat_n(&self.rank, rows.num_rows()))?, remarks)))
    }
}
