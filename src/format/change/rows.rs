//! Decodes one piece of a table's events: their keys into hashes, and their rows into columns.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::Result;
use bytes::Bytes;

use super::destination::finer_than_micros;
use super::direct::{push_document, spell_document};
use super::keys::Keys;
use super::{Action, ChangeEvent};
use crate::format::rows::{Certainty, Extras, Refusal, Remark, Rows};
use crate::format::{BATCH_CELLS, Options, Retry};
use crate::merge::{Op, TypedRow};
use crate::model::{Column, KeyHash, TimeUnit, Type, fold_name};
use crate::runtime::Allowance;
use crate::schema::Target;

/// An item for each that was given.
pub type Decoded<T> = Result<(Vec<T>, BTreeSet<Remark>), Retry>;

#[derive(Clone, Copy)]
pub struct Decoding<'a> {
    pub options: &'a Options,
    pub target: &'a Target,
    pub certainty: Certainty,
    /// For what rows that are kept take beyond the size of their text.
    pub nulls: Option<&'a Allowance>,
}

impl ChangeEvent {
    /// The row to decode before the fold. One that lacks values is left until then if rules must see it whole.
    #[inline]
    pub(super) fn row_for<'a>(&self, action: &'a Action, options: &Options) -> Result<Option<Cow<'a, [u8]>>, String> {
        match action {
            _ if !options.shapes_whole_rows() => Ok(action.row().map(|row| Cow::Borrowed(&row[..]))),
            Action::Put(row) => Ok(self.shaped(row.clone(), &[], options)?.map(|row| Cow::Owned(row.into()))),
            _ => Ok(None),
        }
    }

    /// Its row as JSON, if it is a whole document in MongoDB's own form.
    pub(super) fn spelled_whole(&self, action: &Action) -> Option<Bytes> {
        (matches!(action, Action::Direct(_)) && self.is_bson()).then(|| spell_document(self.bson()).ok())?
    }

    /// Looks at its message only if `is_needed`, or it is a dead letter.
    #[inline]
    fn extras(&self, options: &Options, is_needed: bool) -> Extras {
        match is_needed || self.is_redriven {
            true => options.extras(&self.place()),
            false => Extras { time_unit: options.time_unit.unwrap_or_default(), ..Extras::default() },
        }
    }
}

impl Decoding<'_> {
    /// Each text as a row, or the words for its dead letter. An event that has no text has its database's own row.
    pub fn rows(
        self,
        mut texts: &[(&ChangeEvent, Option<impl AsRef<[u8]>>)],
    ) -> Result<Decoded<Result<TypedRow, String>>> {
        let (mut decoded, mut remarks) = (Vec::with_capacity(texts.len()), BTreeSet::new());
        let leaves = self.target.columns.iter().map(Column::leaves).sum::<usize>().max(1);
        while !texts.is_empty() {
            let capacity = texts.len().min(BATCH_CELLS / 2 / leaves + 1);
            let (mut rows, mut refusals, mut cells) =
                (Rows::new(self.target, self.certainty, capacity), Vec::with_capacity(capacity), 0);
            let (mut bytes, mut columns, mut ours) = (0, None, None);
            while cells < BATCH_CELLS
                && refusals.len() < capacity
                && let Some((event, text)) = texts.split_off_first()
            {
                let extras = event.extras(self.options, rows.takes_extras());
                let (text, outcome) = match text {
                    Some(text) => (text.as_ref(), rows.push(text.as_ref(), &extras)),
                    None if event.is_bson() => {
                        let ours = *ours.get_or_insert_with(|| rows.document_columns());
                        (event.bson(), push_document(&mut rows, event.bson(), ours, &extras))
                    }
                    None => {
                        let columns = columns.get_or_insert_with(|| rows.columns_of(event.fields()));
                        (
                            &event.sent.bytes[..],
                            rows.push_tuple(event.fields(), columns, event.images().after(), &extras),
                        )
                    }
                };
                refusals.push(match outcome {
                    Ok(()) => None,
                    Err(Refusal::Bad(why)) => Some(why),
                    Err(Refusal::NeedsInference) => return Ok(Err(Retry::Infer)),
                    Err(Refusal::NeedsRescueColumn) => return Ok(Err(Retry::AddRescueColumn)),
                });
                (cells, bytes) = (cells + text.len() / 8 + rows.take_cells(), bytes + text.len());
            }
            let (batch, fields) = rows.finish()?;
            if let Some(nulls) = self.nulls {
                nulls.take(refusals.len(), batch.get_array_memory_size().saturating_sub(bytes))?;
            }
            let mut rows = TypedRow::all(batch);
            decoded.extend(refusals.into_iter().filter_map(|why| why.map(Err).or_else(|| rows.next().map(Ok))));
            remarks.extend(fields);
        }
        Ok(Ok((decoded, remarks)))
    }

    pub fn ops(self, events: &[ChangeEvent], actions: &[Action]) -> Result<Decoded<Op>> {
        let (mut ops, mut texts, mut owners) =
            (Vec::with_capacity(events.len()), Vec::with_capacity(events.len()), Vec::with_capacity(events.len()));
        for (event, action) in events.iter().zip(actions) {
            let mut op = self.op(action);
            match event.row_for(action, self.options) {
                Ok(None) if !matches!(action, Action::Direct(_)) => {}
                Ok(text) => {
                    owners.push(ops.len());
                    texts.push((event, text));
                }
                Err(why) => op = Op::Refuse(why),
            }
            ops.push(op);
        }
        Ok(self.rows(&texts)?.map(|(rows, remarks)| {
            for (owner, row) in owners.into_iter().zip(rows) {
                match &mut ops[owner] {
                    Op::Partial(own, missing) => {
                        *own = row.ok().filter(|_| !missing.iter().any(|name| self.is_partitioned_by(name)))
                    }
                    op => *op = row.map_or_else(Op::Misfit, |row| Op::Put(Some(row))),
                }
            }
            (ops, remarks)
        }))
    }

    /// Without its row.
    fn op(self, action: &Action) -> Op {
        let columns = &self.target.columns;
        let column = |field: &String| Column::find(columns, field).map_or(field, |index| &columns[index].name).clone();
        match action {
            Action::Put(_) => Op::Put(None),
            Action::Direct(missing) if missing.is_empty() => Op::Put(None),
            Action::Complete(_, missing) | Action::Direct(missing) => {
                Op::Partial(None, missing.iter().map(column).collect())
            }
            Action::Patch => Op::Patch,
            Action::Delete => Op::Delete,
            Action::Truncate => Op::Truncate,
            Action::Skip | Action::Unwanted => Op::Skip,
            Action::Refuse(why) => Op::Refuse(why.clone()),
        }
    }

    fn is_partitioned_by(self, column: &str) -> bool {
        self.target.partitions.iter().any(|partition| {
            let source = partition.derivation.as_ref().map(|derivation| &derivation.of[0]);
            source.into_iter().chain([&partition.column]).any(|name| fold_name(name) == fold_name(column))
        })
    }

    /// Decodes the keys as their columns will hold them, so that `"1"` and `1` are one key. Refuses those that do not
    /// fit, or gives `None` if inference has not seen them.
    pub fn hashes(
        self,
        events: &[ChangeEvent],
        keys: &Keys,
        actions: &mut [Action],
    ) -> Result<Option<Vec<Option<KeyHash>>>> {
        let settled = self.target.columns.iter().find_map(|column| column.notes.time_unit);
        let is_time = |column: &&Column| matches!(column.kind, Type::Timestamp | Type::TimestampNtz);
        let times: Vec<_> = self.target.columns.iter().filter(is_time).map(|column| fold_name(&column.name)).collect();
        let (mut rows, mut decoded) =
            (Rows::new(self.target, self.certainty, events.len()), Vec::with_capacity(events.len()));
        for (index, key) in keys.iter().enumerate().filter_map(|(index, key)| Some((index, key?))) {
            let extras = Extras { time_unit: events[index].extras(self.options, false).time_unit, ..Extras::default() };
            let unit = settled.filter(|_| extras.time_unit == TimeUnit::Auto).unwrap_or(extras.time_unit);
            let finer = if times.is_empty() { Vec::new() } else { finer_than_micros(key, unit) };
            rows.take_cells();
            let why = if let Some(name) = finer.iter().find(|name| times.contains(&fold_name(name))) {
                format!(
                    "its key {name:?} is finer than a microsecond, so a timestamp column would take two keys for one; \
                     mirror to a new table with that column as a string in --schema"
                )
            } else if let Err(refusal) = rows.push(key, &extras) {
                let (Refusal::Bad(why), Certainty::Inferred) = (refusal, self.certainty) else { return Ok(None) };
                let cause = why
                    .split("; ")
                    .next()
                    .unwrap_or_default()
                    .replace("missing or null, but the column is NOT NULL", "empty, which a partition takes for null");
                let own = why.rsplit("; ").next().filter(|cure| cure.contains("redrive"));
                let cure = own.unwrap_or("correct it at its producer, or mirror to a new table");
                format!("its key does not fit: {cause}; {cure}")
            } else {
                decoded.push(index);
                continue;
            };
            actions[index] = Action::Refuse(why);
        }
        let mut hashes = vec![None; events.len()];
        KeyHash::of_rows(rows.finish()?.0.columns(), &self.target.columns, |row, hash| {
            hashes[decoded[row]] = Some(hash)
        })?;
        Ok(Some(hashes))
    }
}
