//! Decodes a fold's final rows. If one is bad, its step becomes a dead letter and the fold is redone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow_array::{ArrayRef, BooleanArray, Int64Array, RecordBatch, TimestampMicrosecondArray};
use arrow_schema::Schema;
use bytes::Bytes;
use foldhash::HashSet;

use super::fold::{Fold, Known, Lookup};
use super::mongo;
use super::steps::{Action, Steps, is_rank_column};
use crate::decode::json::{Certainty, Extras, Refusal, Rows, members};
use crate::decode::{BATCH_CELLS, Target};
use crate::record::{
    ARRIVAL, Column, Format, Keying, Letter, OVERLAP, POSITION, Partition, Rank, SNAPSHOT, Style, Type, UTC, Upsert,
    arrow_fields, fold_name,
};

const BATCH_ROWS: usize = 8192;

pub enum Outcome {
    Folded(Box<Folded>),
    /// Ask MongoDB for these keys' documents, and fold again.
    NeedsLookup(BTreeMap<usize, Lookup>),
}

pub struct Folded {
    pub upsert: Upsert,
    /// The table's, as it will be.
    pub columns: Vec<Column>,
    pub partitions: Vec<Partition>,
    pub keying: Keying,
    /// Each with its change's index.
    pub letters: Vec<(usize, Letter)>,
    pub rescued: usize,
    pub ignored: BTreeSet<String>,
    /// What the user is to be warned of.
    pub notices: Vec<String>,
    /// The changes that were applied, or found to be out of date.
    pub applied: usize,
    pub outdated: usize,
    /// A key change's create has come without its delete.
    pub is_overtaken: bool,
}

impl Folded {
    pub fn bad_records(&self) -> usize {
        self.letters.len() + self.rescued
    }

    pub fn changes_nothing(&self) -> bool {
        let Upsert { rows, replaced, truncated, .. } = &self.upsert;
        rows.is_empty() && replaced.is_empty() && truncated.is_none() && self.letters.is_empty()
    }
}

#[derive(Default)]
struct Decoded {
    batches: Vec<RecordBatch>,
    refused: Vec<(usize, String)>,
    rescued: usize,
    ignored: BTreeSet<String>,
}

impl Steps {
    pub fn fold(&mut self, known: &Known) -> Result<Outcome> {
        let mut doubted = HashSet::default();
        loop {
            let fold = if self.table.options.is_keyed() { self.fold_once(known, &doubted) } else { self.append_all() };
            if !fold.lookups.is_empty() {
                return Ok(Outcome::NeedsLookup(fold.lookups));
            }
            let rows: Vec<_> = fold.rows.iter().map(|(index, row, _)| (*index, row.clone())).collect();
            let mut target = self.target.clone();
            if self.table.keying.style == Some(Style::Documents) {
                target.suggest(rows.iter().flat_map(|(_, row)| mongo::columns(row)).collect());
            }
            let decoded = self.decode(&rows, &mut target)?;
            if decoded.refused.is_empty() {
                return self.finish(fold, decoded, target, known).map(|folded| Outcome::Folded(Box::new(folded)));
            }
            for (index, why) in decoded.refused.into_iter().chain(self.decode(&fold.trials, &mut target)?.refused) {
                doubted.extend(self.steps[index].key);
                self.steps[index].action = Action::Refuse(why);
            }
        }
    }

    /// Whether a row has the values of a change's `before`, as the table's columns would hold them.
    pub(super) fn was_before(&self, index: usize, row: &Bytes) -> bool {
        let compare = || {
            let before = self.before(index)?;
            let decoded =
                self.decode(&[(index, before.clone()), (index, row.clone())], &mut self.target.clone()).ok()?;
            let both = decoded.batches.first().filter(|both| both.num_rows() == 2)?;
            let sent: HashSet<_> = members(&before).ok()?.iter().map(|member| fold_name(&member.name)).collect();
            let is_sent = |name: &String| sent.contains(&fold_name(name)) && self.table.options.keeps_as_sent(name);
            let mut columns = both.schema_ref().fields().iter().zip(both.columns());
            Some(columns.all(|(field, values)| !is_sent(field.name()) || *values.slice(0, 1) == *values.slice(1, 1)))
        };
        compare().unwrap_or(false)
    }

    fn append_all(&self) -> Fold {
        let mut fold = Fold::default();
        for (index, (step, change)) in self.steps.iter().zip(&self.changes).enumerate() {
            match &step.action {
                Action::Put(row) => fold.rows.push((index, row.clone(), change.rank)),
                Action::Refuse(why) => drop(fold.refused.insert(index, (change.rank, why.clone()))),
                _ => {}
            }
        }
        fold
    }

    /// Grows the target as the rows need.
    fn decode(&self, rows: &[(usize, Bytes)], target: &mut Target) -> Result<Decoded> {
        let mut certainty = Certainty::Tentative;
        loop {
            match self.attempt(rows, target, certainty)? {
                Ok(decoded) => {
                    let count = (rows.len() - decoded.refused.len()) as u64;
                    if !self.table.columns.is_empty() || count == 0 || !target.complete(count)? {
                        return Ok(decoded);
                    }
                }
                Err(Refusal::NeedsRescueColumn) => target.add_rescue_column()?,
                Err(_) => {
                    target.survey_records(rows.iter().map(|(_, row)| &row[..]));
                    certainty = Certainty::Surveyed;
                }
            }
        }
    }

    fn attempt(
        &self,
        rows: &[(usize, Bytes)],
        target: &Target,
        certainty: Certainty,
    ) -> Result<Result<Decoded, Refusal>> {
        let (mut decoded, mut rows, options) = (Decoded::default(), rows.iter(), &target.options);
        while rows.len() > 0 {
            let capacity = rows.len().min(BATCH_ROWS).min(BATCH_CELLS / target.columns.len().max(1));
            let (mut batch, mut cells) = (Rows::new(target, certainty, capacity), 0);
            while batch.len() < capacity.max(1)
                && cells < BATCH_CELLS
                && let Some((index, row)) = rows.next()
            {
                let (change, message) = (&self.changes[*index], self.changes[*index].message());
                let source = options.metadata.then(|| options.source_json(&change.batch, message));
                let sent = batch.has_ds().then(|| change.batch.origin.sent(message)).flatten();
                let extras = self.extras(*index, Extras { source, sent, ..Extras::default() });
                match if options.format == Format::Raw {
                    batch.push_raw(row, &extras)
                } else {
                    batch.push_json(row, &extras)
                } {
                    Ok(()) => cells += row.len() / 8,
                    Err(Refusal::Bad(why)) => decoded.refused.push((*index, why)),
                    Err(refusal) => return Ok(Err(refusal)),
                }
                cells += batch.take_cells();
            }
            let (batch, rescued, ignored) = batch.finish()?;
            decoded.batches.push(batch);
            decoded.rescued += rescued;
            decoded.ignored.extend(ignored);
        }
        Ok(Ok(decoded))
    }

    fn finish(&self, fold: Fold, decoded: Decoded, mut target: Target, known: &Known) -> Result<Folded> {
        let Fold { rows, refused, mut upsert, is_overtaken, outdated, .. } = fold;
        if rows.is_empty() && self.table.columns.is_empty() {
            let sent = self.steps.iter().filter_map(|step| self.table.options.drop.try_apply(step.action.row()?).ok());
            target.survey_records(sent.collect::<Vec<_>>().iter().map(AsRef::as_ref));
        }
        let ranks: Vec<Rank> = rows.into_iter().map(|(.., rank)| rank).collect();
        let columns = self.layout(&target.columns, &ranks)?;
        let (schema, mut ranks) = (Arc::new(Schema::new(arrow_fields(&columns))), &ranks[..]);
        for batch in decoded.batches {
            let own = ranks.split_off(..batch.num_rows()).unwrap_or_default();
            let values = |column: &Column| {
                batch.column_by_name(&column.name).cloned().unwrap_or_else(|| rank_values(&column.name, own))
            };
            upsert.rows.push(RecordBatch::try_new(schema.clone(), columns.iter().map(values).collect())?);
        }
        let letter = |(index, (rank, why)): (usize, (Rank, String))| {
            (index, self.changes[index].letter(rank, why, &self.table.options))
        };
        let skipped = self.steps[..self.given].iter().filter(|step| matches!(step.action, Action::Skip)).count();
        let restarts = upsert.timeline.ended.iter().skip(known.timeline.ended.len());
        let restarts = restarts.filter_map(|(head, _)| head.logged.time).map(|time| {
            format!(
                "the database's log has started over, as after a failover or a restore, so the changes made after {time} \
                 now rank above all earlier ones; if the database has lost rows or changes, snapshot it into a new table"
            )
        });
        Ok(Folded {
            notices: restarts.chain(self.notice.clone()).collect(),
            upsert,
            columns,
            partitions: target.partitions,
            keying: self.table.keying.clone(),
            applied: self.given - skipped - refused.len(),
            outdated,
            letters: refused.into_iter().map(letter).collect(),
            rescued: decoded.rescued,
            ignored: decoded.ignored,
            is_overtaken,
        })
    }

    /// The table's columns in their order, then the new ones, then any rank columns that it lacks.
    fn layout(&self, decoded: &[Column], ranks: &[Rank]) -> Result<Vec<Column>> {
        if !self.table.options.is_keyed() {
            return Ok(decoded.to_vec());
        }
        let mut decoded = decoded.iter().cloned();
        let stored = self.table.columns.iter();
        let stored =
            stored.filter_map(|column| if is_rank_column(column) { Some(column.clone()) } else { decoded.next() });
        let mut columns: Vec<_> = stored.collect();
        columns.extend(decoded);
        let has_positions = ranks.iter().any(|rank| rank.position.is_some());
        for (name, kind, is_needed) in [
            (POSITION, Type::Long, has_positions),
            (OVERLAP, Type::Long, has_positions),
            (SNAPSHOT, Type::Boolean, has_positions),
            (ARRIVAL, Type::Timestamp, true),
        ] {
            match Column::find(&columns, name).map(|index| &columns[index]) {
                Some(found) => ensure!(
                    found.name == name && found.kind == kind && Column::find(&self.table.columns, name).is_some(),
                    "a keyed table needs the name {name:?} for a column of its own; rename yours"
                ),
                None if is_needed => columns.push(Column::new(name, kind)),
                None => {}
            }
        }
        Ok(columns)
    }
}

fn rank_values(name: &str, ranks: &[Rank]) -> ArrayRef {
    match name {
        POSITION => Arc::new(ranks.iter().map(|rank| rank.position).collect::<Int64Array>()),
        OVERLAP => Arc::new(Int64Array::from_iter_values(ranks.iter().map(|rank| rank.overlap.into()))),
        SNAPSHOT => Arc::new(ranks.iter().map(|rank| Some(rank.is_snapshot)).collect::<BooleanArray>()),
        _ => Arc::new(
            TimestampMicrosecondArray::from_iter_values(ranks.iter().map(|rank| rank.arrival)).with_timezone(UTC),
        ),
    }
}
