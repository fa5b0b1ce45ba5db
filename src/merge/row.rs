//! Rows as the fold passes them around: places in Arrow batches. No value is copied until the final rows are gathered.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type, TimestampMicrosecondType,
};
use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow_schema::DataType;
use arrow_select::interleave::interleave;
use arrow_select::take::take;
use bytes::Bytes;
use indexmap::IndexMap;

use crate::schema::RESCUED;
use crate::schema::time::{self, DAY_MICROS};

#[derive(Clone)]
pub enum Row {
    Typed(TypedRow),
    /// In its format's own form, which the fold does not open.
    Encoded(Bytes),
}

#[derive(Clone)]
pub struct TypedRow {
    batch: Arc<RecordBatch>,
    index: u32,
    /// The columns whose values are in other rows.
    borrowed: Option<Arc<Vec<(String, TypedRow)>>>,
}

impl TypedRow {
    pub fn all(batch: RecordBatch) -> impl Iterator<Item = Self> {
        let batch = Arc::new(batch);
        (0..batch.num_rows() as u32).map(move |index| Self { batch: batch.clone(), index, borrowed: None })
    }

    /// The row that holds its value for a column.
    fn holder(&self, column: &str) -> &Self {
        self.borrowed.iter().flat_map(|all| all.iter()).find(|(name, _)| name == column).map_or(self, |(_, row)| row)
    }

    fn values(&self, column: &str) -> Option<&ArrayRef> {
        self.holder(column).batch.column_by_name(column)
    }

    pub fn has_value(&self, column: &str) -> bool {
        self.values(column).is_some_and(|values| values.is_valid(self.holder(column).index as usize))
    }

    /// An integer that sorts as its value in a column does: a time's or a date's is its microseconds.
    pub fn ordinal(&self, column: &str) -> Option<i64> {
        let (values, index) =
            (self.values(column).filter(|_| self.has_value(column))?, self.holder(column).index as usize);
        Some(match values.data_type() {
            DataType::Int64 => values.as_primitive::<Int64Type>().value(index),
            DataType::Int32 => values.as_primitive::<Int32Type>().value(index).into(),
            DataType::Int16 => values.as_primitive::<Int16Type>().value(index).into(),
            DataType::Int8 => values.as_primitive::<Int8Type>().value(index).into(),
            DataType::Float64 => {
                let value = Some(values.as_primitive::<Float64Type>().value(index)).filter(|it| !it.is_nan())?;
                let size = value.abs().to_bits() as i64;
                if value < 0.0 { -size } else { size }
            }
            // Inference leaves a date, and a time with no zone, as text.
            DataType::Utf8 => {
                let text = values.as_string::<i32>().value(index);
                text.parse().ok().or_else(|| time::timestamp(text.as_bytes(), None))?
            }
            DataType::Date32 => i64::from(values.as_primitive::<Date32Type>().value(index)).checked_mul(DAY_MICROS)?,
            _ => values.as_primitive_opt::<TimestampMicrosecondType>()?.value(index),
        })
    }

    /// Its value in a string column.
    pub fn text(&self, column: &str) -> Option<&str> {
        let (values, index) = (self.values(column)?.as_string_opt::<i32>()?, self.holder(column).index as usize);
        values.is_valid(index).then(|| values.value(index))
    }

    /// With an earlier row's values for the columns that it lacks. `None` unless they can be taken as they are.
    pub(super) fn completed(&self, missing: &[String], earlier: &Row) -> Option<Self> {
        let Row::Typed(earlier) = earlier else { return None };
        let borrow = |name: &String| {
            let fits = self.values(name)?.data_type() == earlier.values(name)?.data_type();
            fits.then(|| (name.clone(), Self { borrowed: None, ..earlier.holder(name).clone() }))
        };
        let borrowed = missing.iter().map(borrow).collect::<Option<_>>().filter(|_| !earlier.has_value(RESCUED))?;
        Some(Self { borrowed: Some(Arc::new(borrowed)), ..self.clone() })
    }

    /// Those of its columns that are wanted.
    pub fn to_batch(&self, is_wanted: impl Fn(&str) -> bool) -> Result<RecordBatch> {
        let fields = self.batch.schema_ref().fields();
        let wanted: Vec<_> = (0..fields.len()).filter(|index| is_wanted(fields[*index].name())).collect();
        gather_from_one(&self.batch.project(&wanted)?, &[self])
    }
}

/// The rows, in their order.
pub fn gather(rows: &[&TypedRow]) -> Result<Vec<RecordBatch>> {
    rows.chunk_by(|a, b| Arc::ptr_eq(&a.batch, &b.batch)).map(|rows| gather_from_one(&rows[0].batch, rows)).collect()
}

/// The rows by their batches, each with what came with it.
pub fn gather_in_any_order<'r, T>(rows: impl Iterator<Item = (&'r TypedRow, T)>) -> Result<Vec<(RecordBatch, Vec<T>)>> {
    let mut batches = IndexMap::<_, (Vec<_>, Vec<_>), foldhash::fast::RandomState>::default();
    rows.for_each(|(row, item)| batches.entry(Arc::as_ptr(&row.batch)).or_default().extend([(row, item)]));
    batches.into_values().map(|(rows, items)| Ok((gather_from_one(&rows[0].batch, &rows)?, items))).collect()
}

/// For rows of one batch.
fn gather_from_one(batch: &RecordBatch, rows: &[&TypedRow]) -> Result<RecordBatch> {
    let borrows = rows.iter().any(|row| row.borrowed.is_some());
    if !borrows && rows.iter().map(|row| row.index as usize).eq(0..batch.num_rows()) {
        return Ok(batch.clone());
    }
    let indices = UInt32Array::from_iter_values(rows.iter().map(|row| row.index));
    let column = |(name, own): (&String, &ArrayRef)| {
        if !borrows || rows.iter().all(|row| std::ptr::eq(row.holder(name), *row)) {
            return take(own, &indices, None);
        }
        let sources: Vec<&dyn Array> = rows.iter().map(|row| &**row.values(name).unwrap_or(own)).collect();
        interleave(&sources, &rows.iter().map(|row| row.holder(name).index as usize).enumerate().collect::<Vec<_>>())
    };
    let columns = batch.schema_ref().fields().iter().map(|field| field.name()).zip(batch.columns());
    let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
    Ok(RecordBatch::try_new_with_options(batch.schema(), columns.map(column).collect::<Result<_, _>>()?, &options)?)
}
