//! Decodes records into rows. A record that is refused leaves no trace in the columns.

mod avro;
mod bson;
mod csv;
mod json;
mod postgres;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{RecordBatch, RecordBatchOptions};
use arrow_schema::Schema;

pub use self::json::{Certainty, Refusal, Remark};
use self::json::{MESSAGE_CELLS, Reader, Workspace, too_many_cells, unsettled_by};
use super::avro::Datum;
use crate::json::Cursor;
use crate::model::{Column, MAX_PARTITION_BYTES, TimePart, TimeUnit, Timestamp, Type, arrow_fields};
use crate::schema::{Builder, DS, Fields, Lengths, RAW_VALUE, RESCUED, SOURCE, Target, Values, time};

/// What a row takes from its message rather than from its record.
#[derive(Default)]
pub struct Extras {
    /// The JSON for `_source`.
    pub source: Option<String>,
    pub time_unit: TimeUnit,
    /// Fills `ds`.
    pub sent: Option<Timestamp>,
}

pub struct Rows<'t> {
    target: &'t Target,
    certainty: Certainty,
    fields: Fields,
    length: usize,
    workspace: Workspace,
    rescue_column: Option<usize>,
    source_column: Option<usize>,
    ds_column: Option<usize>,
    partitions: Vec<PartitionColumn>,
    lengths: Lengths,
}

struct PartitionColumn {
    index: usize,
    /// What it is derived from: the part, and the indices that lead to the time.
    derivation: Option<(TimePart, Vec<usize>)>,
}

impl<'t> Rows<'t> {
    pub fn new(target: &'t Target, certainty: Certainty, capacity: usize) -> Self {
        let columns = &target.columns;
        let mut fields = Fields::new(columns, &target.settled, String::new(), capacity);
        if certainty == Certainty::Tentative {
            fields.make_tentative(target.follows());
        }
        let rescue_column = Column::find(columns, RESCUED).filter(|index| columns[*index].kind == Type::String);
        let source_column = Column::find(columns, SOURCE).filter(|_| target.settings.has_source);
        rescue_column.iter().chain(&source_column).for_each(|index| fields.reserve(*index));

        let mut partitions = Vec::new();
        for partition in &target.partitions {
            let Some(index) = Column::find(columns, &partition.column) else { continue };
            fields.builders[index].essential = true;
            let derivation = partition
                .derivation
                .as_ref()
                .and_then(|from| Some((from.part, mark_essential(&mut fields, &from.of)?)));
            partitions.push(PartitionColumn { index, derivation });
        }
        let ds_column = Column::find(columns, DS);

        Self {
            target,
            certainty,
            fields,
            length: 0,
            workspace: Workspace::default(),
            rescue_column,
            source_column,
            ds_column,
            partitions,
            lengths: Lengths::of(columns),
        }
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// Makes room for this many times what has been added, and for no column more than `most` values or bytes.
    pub fn reserve(&mut self, times: f64, most: usize) {
        self.fields.builders.iter_mut().for_each(|builder| builder.reserve(times * 1.06, most));
    }

    /// The index of each field's column, if it has one to itself.
    pub fn columns_named<'n>(&self, names: impl Iterator<Item = &'n str>) -> Vec<Option<usize>> {
        let columns = &self.target.columns;
        let is_free = |index: &usize| ![self.rescue_column, self.source_column].contains(&Some(*index));
        let found = Vec::from_iter(names.map(|name| Column::find(columns, name).filter(is_free)));
        let mut takers = vec![0; columns.len()];
        found.iter().flatten().for_each(|index| takers[*index] += 1);
        found.into_iter().map(|index| index.filter(|index| takers[*index] == 1)).collect()
    }

    /// Whether a column is filled from a record's message.
    pub fn takes_extras(&self) -> bool {
        self.source_column.is_some() || self.ds_column.is_some()
    }

    /// The values and nulls added since the last call, which comes after each message.
    pub fn take_cells(&mut self) -> usize {
        std::mem::take(&mut self.workspace.cells)
    }

    /// Whether inference is still to see records with these columns, and would add one.
    pub fn may_need<'c>(&self, columns: impl Iterator<Item = &'c Column>) -> bool {
        self.certainty == Certainty::Tentative && self.target.lacks(columns)
    }

    pub fn truncate(&mut self, length: usize) {
        self.fields.truncate(length);
        self.length = length;
    }

    /// Adds the row for one JSON object, which must be the whole of `text`, or for one raw value.
    #[inline]
    pub fn push(&mut self, text: &[u8], extras: &Extras) -> Result<(), Refusal> {
        if self.target.settings.is_raw {
            return self.push_raw(text, extras);
        }
        self.workspace.time_unit = extras.time_unit;
        let outcome = self.read_json(text).and_then(|()| self.complete(extras));
        self.settle(outcome)
    }

    /// False, with nothing added, if the record does not plainly fit.
    #[inline]
    pub fn push_avro(&mut self, datum: Datum, extras: &Extras) -> bool {
        self.workspace.clear();
        let mut cells = self.workspace.cells + self.fields.builders.len();
        let read = avro::Reader { rest: datum.bytes, cells: &mut cells }.record(
            &datum.tree.root,
            &mut self.fields,
            self.length,
        );
        let read = read.filter(|()| cells <= MESSAGE_CELLS).ok_or(Refusal::NeedsInference);
        let outcome = read.and_then(|()| self.complete(extras)).inspect(|()| self.workspace.cells = cells);
        self.settle(outcome).is_ok()
    }

    fn push_raw(&mut self, bytes: &[u8], extras: &Extras) -> Result<(), Refusal> {
        let row = self.length;
        let column = Column::find(&self.target.columns, RAW_VALUE).map(|index| &mut self.fields.builders[index]);
        let stored = column.is_some_and(|builder| {
            builder.pad(row);
            (builder.column.kind == Type::Binary || simdutf8::basic::from_utf8(bytes).is_ok())
                && builder.push_bytes(bytes)
        });
        let outcome = match stored {
            true => self.complete(extras),
            false => Err(Refusal::Bad(format!("it is not UTF-8 text, and \"{RAW_VALUE}\" is not a binary column"))),
        };
        self.settle(outcome)
    }

    #[inline]
    fn settle(&mut self, outcome: Result<(), Refusal>) -> Result<(), Refusal> {
        match outcome {
            Ok(()) => self.length += 1,
            Err(_) => self.truncate(self.length),
        }
        outcome
    }

    #[inline]
    fn read_json(&mut self, text: &[u8]) -> Result<(), Refusal> {
        self.workspace.clear();
        self.workspace.cells += self.fields.builders.len();
        if self.workspace.cells > MESSAGE_CELLS {
            return Err(Refusal::Bad(too_many_cells()));
        }
        if simdutf8::basic::from_utf8(text).is_err() {
            return Err(Refusal::Bad(
                "it is not valid UTF-8; have it written as UTF-8, or redrive with its --encoding".to_owned(),
            ));
        }
        let mut reader = Reader {
            cursor: Cursor::new(text),
            target: self.target,
            certainty: self.certainty,
            workspace: &mut self.workspace,
        };
        reader.record(&mut self.fields, self.length).map_err(|stop| reader.refusal(stop))
    }

    /// Fills the columns that the record does not, and checks the row as a whole.
    #[inline]
    fn complete(&mut self, extras: &Extras) -> Result<(), Refusal> {
        let row = self.length;
        if !self.workspace.rescued.is_empty() {
            let Some(index) = self.rescue_column else { return Err(Refusal::NeedsRescueColumn) };
            self.workspace.rescued.push(b'}');
            self.fields.builders[index].pad(row);
            self.fields.builders[index].push_bytes(&self.workspace.rescued);
        }
        if let (Some(index), Some(json)) = (self.source_column, &extras.source) {
            let cursor = Cursor::new(json.as_bytes());
            let mut reader =
                Reader { cursor, target: self.target, certainty: Certainty::Inferred, workspace: &mut self.workspace };
            reader.member(&mut self.fields.builders[index], row).map_err(|stop| reader.refusal(stop))?;
        }
        if let (Some(index), Some(sent)) = (self.ds_column, extras.sent) {
            fill(&mut self.fields.builders[index], row, TimePart::Date, sent.0);
        }
        for partition in &self.partitions {
            partition.complete(&mut self.fields, row, extras.time_unit)?;
        }
        self.lengths.check(&self.fields, row).map_err(Refusal::Bad)?;
        match self
            .fields
            .required
            .iter()
            .map(|index| &self.fields.builders[*index])
            .find(|builder| !builder.has_value(row))
        {
            Some(builder) => Err(Refusal::Bad(builder.missing())),
            None => Ok(()),
        }
    }

    pub fn finish(self) -> Result<(RecordBatch, BTreeSet<Remark>)> {
        let schema = Arc::new(Schema::new(arrow_fields(&self.target.columns)));
        let options = RecordBatchOptions::new().with_row_count(Some(self.length));
        let rows = RecordBatch::try_new_with_options(schema, self.fields.finish(self.length)?, &options)?;
        Ok((rows, self.workspace.remarks))
    }
}

fn mark_essential(fields: &mut Fields, path: &[String]) -> Option<Vec<usize>> {
    let (name, rest) = path.split_first()?;
    let columns: Vec<Column> = fields.builders.iter().map(|builder| builder.column.clone()).collect();
    let index = Column::find(&columns, name)?;
    let builder = &mut fields.builders[index];
    builder.essential = true;
    let inner = match &mut builder.values {
        _ if rest.is_empty() => Vec::new(),
        Values::Struct(inner) => mark_essential(inner, rest)?,
        _ => return None,
    };
    Some([vec![index], inner].concat())
}

/// Gives the row a part of a time, unless it has a value of its own. False if it cannot be held.
fn fill(builder: &mut Builder, row: usize, part: TimePart, micros: i64) -> bool {
    if builder.has_value(row) {
        return true;
    }
    builder.seek(row);
    match (part, &builder.column.kind) {
        (TimePart::Date, Type::String) => {
            builder.push_bytes(Timestamp(micros).to_string().split('T').next().unwrap_or("").as_bytes())
        }
        (TimePart::Date, kind) if *kind != Type::Date => false,
        _ => time::part(part, micros).is_some_and(|value| builder.push_integer(value)),
    }
}

impl PartitionColumn {
    fn complete(&self, fields: &mut Fields, row: usize, unit: TimeUnit) -> Result<(), Refusal> {
        if let Some((part, path)) = &self.derivation {
            let mut source = &fields.builders[path[0]];
            for index in &path[1..] {
                if let Values::Struct(inner) = &source.values {
                    source = &inner.builders[*index];
                }
            }
            if source.has_value(row) {
                let micros = time_in(source, row, unit).ok_or_else(|| not_a_time(source, row, unit))?;
                let builder = &mut fields.builders[self.index];
                if !fill(builder, row, *part, micros) {
                    return Err(Refusal::Bad(format!(
                        "{:?} is {}, which cannot hold its part of a time; check --partition-by",
                        builder.path, builder.column.kind
                    )));
                }
            }
        }
        // Delta stores partition values as text, and reads empty text as null.
        let builder = &mut fields.builders[self.index];
        match builder.bytes(row) {
            Some([]) => builder.truncate(row),
            Some(bytes) if bytes.len() > MAX_PARTITION_BYTES => {
                return Err(Refusal::Bad(format!(
                    "{:?} is a partition column, and its value is longer than {MAX_PARTITION_BYTES} bytes; shorten it with --transform",
                    builder.path
                )));
            }
            Some(bytes) if builder.column.kind == Type::Binary && std::str::from_utf8(bytes).is_err() => {
                return Err(Refusal::Bad(format!(
                    "{:?} is a partition column, so its bytes must be UTF-8 text",
                    builder.path
                )));
            }
            _ => {}
        }
        Ok(())
    }
}

fn time_in(builder: &Builder, row: usize, unit: TimeUnit) -> Option<i64> {
    match builder.column.kind {
        Type::Timestamp | Type::TimestampNtz => builder.integer(row),
        Type::Date => Some(builder.integer(row)? * time::DAY_MICROS),
        Type::String => builder.time_in(builder.bytes(row)?, time::timestamp),
        _ => {
            let whole =
                builder.integer(row).or(builder.real(row).filter(|it| it.is_finite()).map(|it| it.floor() as i64));
            let whole = whole.filter(|_| builder.column.kind != Type::Boolean)?;
            builder.unit(unit)?.micros(whole).filter(|micros| time::MICROS.contains(micros))
        }
    }
}

#[cold]
fn not_a_time(source: &Builder, row: usize, unit: TimeUnit) -> Refusal {
    let is_number = matches!(source.column.kind, Type::Long | Type::Integer | Type::Double);
    let (path, text) = (&source.path, source.bytes(row).unwrap_or(b"0"));
    match unsettled_by(source, text, is_number, unit) {
        Some(_) if source.may_settle => Refusal::NeedsInference,
        Some(option) => Refusal::Bad(format!(
            "a partition is derived from {path:?}, and nothing in that shows how it is meant; redrive with {option}"
        )),
        None => Refusal::Bad(format!(
            "{path:?} is not a time, and a partition is derived from it; write it as 2024-03-25T14:05:00Z"
        )),
    }
}
