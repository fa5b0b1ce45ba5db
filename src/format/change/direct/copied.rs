//! A first copy's rows. No two have one key and the table has no others, so they need no index and no fold.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::RecordBatch;

use super::postgres::spell_row;
use super::{push_document, special_columns, spell_document};
use crate::format::change::folded::{layout, with_rank};
use crate::format::change::{Action, Body, ChangeEvent, Destination, Events};
use crate::format::postgres::Tuple;
use crate::format::rows::{Extras, Refusal, Rows};
use crate::format::unpack::Place;
use crate::format::{Certainty, Remark};
use crate::model::{Column, Engine, Keying, Operation, Partition, Rank, Relation};
use crate::schema::{RESCUED, Target};

const SAMPLED_DOCUMENTS: usize = 1000;

#[derive(Clone)]
pub struct Copied {
    table: Arc<Destination>,
    target: Arc<Target>,
    relation: Arc<Relation>,
    /// The table's, as it will be.
    pub columns: Arc<[Column]>,
    /// Of every row, but for the position, which is its batch's.
    pub rank: Rank,
    certainty: Certainty,
}

/// Why a batch has not been decoded.
pub enum Hitch {
    NeedsInference,
    NeedsRescueColumn,
    /// Its rows must be events, so that it can be a dead letter.
    BadRow,
}

/// The messages of a batch that are rows.
fn rows_of(event: &ChangeEvent) -> impl ExactSizeIterator<Item = &[u8]> {
    let has_rows = event.entry().is_some_and(|entry| entry.operation == Operation::Copied);
    let messages = if has_rows { &event.batch.messages[..] } else { &[] };
    messages.iter().map(|message| event.batch.bytes(message))
}

/// Lets inference see these documents.
fn infer<'a>(target: &mut Target, documents: impl Iterator<Item = &'a [u8]>) {
    let documents = Vec::from_iter(documents);
    let mut met = BTreeSet::new();
    let mut special = Vec::from_iter(documents.iter().flat_map(|document| special_columns(document)));
    special.retain(|it| Column::find(&target.columns, it.field()).is_none() && met.insert(it.name.clone()));
    target.suggest(special.iter());
    documents.iter().flat_map(|document| spell_document(document)).for_each(|row| _ = target.observe(&row));
    target.refresh();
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
        table.adopt_marks()?;
        let (options, has_documents) = (&table.options, relation.engine == Engine::Mongo);
        let is_chosen_by_fields = table.shares_options && !(options.schema.is_empty() && table.partitions.is_empty());
        let needs_text = has_documents && (options.hides_fields() || is_chosen_by_fields);
        // A hashed field's column is inferred.
        let is_hashed = relation.fields.iter().any(|field| options.hash.touches(&field.name));
        if !options.rules.is_empty()
            || options.keeps_history
            || is_hashed
            || needs_text
            || table.keying.key != relation.key
        {
            return Ok(None);
        }
        table.check_options()?;
        let mut target = table.target_for([(first, &Action::Skip)].into_iter(), [].into_iter(), false)?;
        target.of_key(&table.keying.key)?;
        if has_documents {
            infer(&mut target, events.iter().flat_map(rows_of).take(SAMPLED_DOCUMENTS));
        }
        if table.columns.is_empty() {
            if has_documents && target.clone().complete(1).is_err() {
                return Ok(None);
            }
            target.complete(1)?;
        }
        let latest = table.latest_arrival.map_or(i64::MIN, |latest| latest.saturating_add(1));

        let arrival = Rank::writer_arrival(first.rank.arrival.max(latest));
        let (columns, rank) = (layout(&table, &target, true)?, Rank { is_snapshot: true, arrival, ..first.rank });
        let (table, target) = (Arc::new(table), Arc::new(target));
        let certainty = if has_documents { Certainty::Tentative } else { Certainty::Inferred };
        Ok(Some(Self { table, target, relation: relation.clone(), columns: columns.into(), rank, certainty }))
    }

    pub fn keying(&self) -> &Keying {
        &self.table.keying
    }

    pub fn partitions(&self) -> &[Partition] {
        &self.target.partitions
    }

    /// False if the rows must be events, one by one.
    pub fn overcome(&mut self, hitch: Hitch, events: &Events) -> Result<bool> {
        match hitch {
            Hitch::NeedsRescueColumn if Column::find(&self.columns, RESCUED).is_none() => {
                Arc::make_mut(&mut self.target).add_rescue_column()?
            }
            Hitch::NeedsInference if self.certainty == Certainty::Tentative => {
                let mut target = self.table.target_for([].into_iter(), [].into_iter(), false)?;
                infer(&mut target, events.iter().flat_map(rows_of));
                if self.table.columns.is_empty() {
                    target.complete(1)?;
                }
                (self.target, self.certainty) = (Arc::new(target), Certainty::Inferred);
            }
            _ => return Ok(false),
        }
        self.columns = layout(&self.table, &self.target, true)?.into();
        Ok(true)
    }

    /// The rows of an event's batch.
    pub fn decode(&self, event: &ChangeEvent) -> Result<Result<(RecordBatch, BTreeSet<Remark>), Hitch>> {
        let (batch, options, fields) = (&*event.batch, &self.table.options, &self.relation.fields);
        let mut rows = Rows::new(&self.target, self.certainty, rows_of(event).len());
        let (columns, is_plain) = (rows.columns_of(fields), self.table.takes_as_they_are(&self.relation));
        let (mut extras, takes_extras, ours) = (Extras::default(), rows.takes_extras(), rows.document_columns());
        for (index, message) in rows_of(event).enumerate() {
            if takes_extras {
                extras = options.extras(&Place::of(batch, index));
            }
            let outcome = if self.relation.engine == Engine::Mongo {
                extras.time_unit = options.time_unit.unwrap_or_default();
                push_document(&mut rows, message, ours, &extras)
            } else {
                let Some(row) = Tuple::copied(message) else { return Ok(Err(Hitch::BadRow)) };
                if is_plain {
                    rows.push_tuple(fields, &columns, row, &extras)
                } else {
                    let text = spell_row(fields, row, false);
                    options.drop.try_apply(&text).map_err(Refusal::Bad).and_then(|text| rows.push(&text, &extras))
                }
            };
            match outcome {
                Ok(()) => _ = rows.take_cells(),
                Err(Refusal::NeedsRescueColumn) => return Ok(Err(Hitch::NeedsRescueColumn)),
                Err(Refusal::NeedsInference) => return Ok(Err(Hitch::NeedsInference)),
                Err(Refusal::Bad(_)) => return Ok(Err(Hitch::BadRow)),
            }
        }
        let (rows, remarks) = rows.finish()?;
        // A key that has been rescued leaves its row with none.
        let mut key = self.table.keying.key.iter().filter_map(|name| Column::find(&self.target.columns, name));
        if key.any(|index| rows.column(index).null_count() > 0) {
            return Ok(Err(Hitch::BadRow));
        }
        let rank = Rank { position: event.rank.position, ..self.rank };
        Ok(Ok((with_rank(&rows, &self.columns, std::iter::repeat_n(&rank, rows.num_rows()), false)?, remarks)))
    }
}
