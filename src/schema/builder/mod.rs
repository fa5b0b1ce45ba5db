//! One column's values as they are decoded, in Arrow's own layout.
//!
//! A builder may lag behind its parent: absent fields are filled with nulls only when a later row
//! has a value, so a sparse record costs what it holds and not what the table holds.

mod cast;
mod fields;
mod lengths;
mod validity;

use std::sync::Arc;

use anyhow::{Result, bail};
use arrow_array::types::{Date32Type, Float32Type, Int8Type, Int16Type, Int32Type};
use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, Decimal128Array, Float64Array, Int64Array, ListArray,
    MapArray, NullArray, PrimitiveArray, StringArray, StructArray, TimestampMicrosecondArray,
};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::DataType;

pub use self::fields::{Fields, Found};
pub use self::lengths::Lengths;
use self::validity::Validity;
use crate::model::{Column, Type, UTC, arrow_fields};

/// Stands in a path for an array's index or a map's key.
pub const STEP: char = '\0';

pub struct Builder {
    pub values: Values,
    pub nulls: Validity,
    pub column: Column,
    pub leaves: usize,
    /// The names that lead here from the row.
    pub path: String,
    /// The type was inferred and is not in the table yet, so it can still change.
    pub provisional: bool,
    /// A value that does not fit cannot be rescued: the row's place depends on it.
    pub essential: bool,
    /// Inference has not seen the text, and may settle what its times leave open.
    pub may_settle: bool,
    /// Inference has not seen the text, and may widen its numbers or dates.
    pub may_widen: bool,
    /// It waits for a type in which a value that is converted now would come out differently.
    pub is_strict: bool,
    /// The last row in which its field was null.
    pub null_row: Option<usize>,
}

pub enum Values {
    /// Booleans, integers, dates and times.
    Integers(Vec<i64>),
    Reals(Vec<f64>),
    Decimals(Vec<i128>),
    Bytes {
        offsets: Vec<i32>,
        data: Vec<u8>,
    },
    Struct(Box<Fields>),
    /// An array has one child, and a map has its keys and its values.
    Repeated {
        offsets: Vec<i32>,
        children: Vec<Builder>,
    },
}

impl Builder {
    /// `settled` is the column as the table or the user has fixed it, if either has.
    pub fn new(column: &Column, settled: Option<&Column>, path: String, rows: usize) -> Self {
        let settled_children = settled.map_or(&[][..], |settled| settled.kind.children());
        let offsets = || {
            let mut offsets = Vec::with_capacity(rows + 1);
            offsets.push(0);
            offsets
        };
        let values = match &column.kind {
            Type::Float | Type::Double => Values::Reals(Vec::with_capacity(rows)),
            Type::Decimal { .. } => Values::Decimals(Vec::with_capacity(rows)),
            Type::String | Type::Binary => Values::Bytes { offsets: offsets(), data: Vec::with_capacity(rows * 8) },
            Type::Struct(_) | Type::Variant(_) => Values::Struct(Box::new(Fields::new(
                column.kind.children(),
                settled_children,
                format!("{path}."),
                rows,
            ))),
            Type::Array(_) | Type::Map(_) => {
                let children = column.kind.children().iter().enumerate();
                let child =
                    |(index, child)| Self::new(child, settled_children.get(index), format!("{path}{STEP}"), rows);
                Values::Repeated { offsets: offsets(), children: children.map(child).collect() }
            }
            _ => Values::Integers(Vec::with_capacity(rows)),
        };
        let (nulls, provisional) = (Validity::default(), settled.is_none());
        Self {
            values,
            nulls,
            column: column.clone(),
            leaves: column.leaves(),
            path,
            provisional,
            essential: !column.nullable,
            may_settle: false,
            may_widen: false,
            is_strict: (column.notes.wanted_type.as_ref())
                .is_some_and(|wanted| *wanted == Type::String || matches!(column.kind, Type::Float | Type::Date)),
            null_row: None,
        }
    }

    /// Has it refuse whatever could teach inference something. `follows` if that may change types.
    pub fn make_tentative(&mut self, follows: bool) {
        let column = &self.column;
        self.may_settle = true;
        self.may_widen = follows && !column.notes.is_fixed && super::numbers::may_widen(column);
        match &mut self.values {
            Values::Struct(fields) => fields.make_tentative(follows),
            Values::Repeated { children, .. } => {
                // A map's keys are not shown to inference.
                children.last_mut().into_iter().for_each(|child| child.make_tentative(follows))
            }
            _ => {}
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.nulls.len()
    }

    /// Makes `row` the next to be added. When a name repeats, the last value wins.
    #[inline(always)]
    pub fn seek(&mut self, row: usize) {
        if self.len() < row {
            self.pad(row);
        } else if self.len() > row {
            self.truncate(row);
        }
    }

    pub fn missing(&self) -> String {
        let path = self.path.replace(STEP, "[]");
        format!("{path:?} is missing or null, but the column is NOT NULL; give it a value or allow nulls")
    }

    /// Spares the copies that growing by doubling takes.
    pub fn reserve(&mut self, times: f64, most: usize) {
        fn grow<T>(values: &mut Vec<T>, times: f64, most: usize) {
            values.reserve_exact(((values.len() as f64 * (times - 1.0)) as usize).min(most));
        }
        match &mut self.values {
            Values::Integers(values) if self.path.contains(STEP) => grow(values, times, most / 8),
            Values::Reals(values) if self.path.contains(STEP) => grow(values, times, most / 8),
            Values::Bytes { data, .. } => grow(data, times, most),
            Values::Struct(fields) => fields.builders.iter_mut().for_each(|builder| builder.reserve(times, most)),
            Values::Repeated { children, .. } => children.iter_mut().for_each(|child| child.reserve(times, most)),
            _ => {}
        }
    }

    /// Adds nulls up to `length`.
    pub fn pad(&mut self, length: usize) {
        if self.len() >= length {
            return;
        }
        self.nulls.pad(length);
        match &mut self.values {
            Values::Integers(values) => values.resize(length, 0),
            Values::Reals(values) => values.resize(length, 0.0),
            Values::Decimals(values) => values.resize(length, 0),
            Values::Bytes { offsets, .. } | Values::Repeated { offsets, .. } => {
                offsets.resize(length + 1, offsets.last().copied().unwrap_or(0));
            }
            Values::Struct(_) => {}
        }
    }

    /// Forgets everything past `length`, a half-written value too.
    pub fn truncate(&mut self, length: usize) {
        let length = length.min(self.len());
        self.nulls.truncate(length);
        self.null_row.take_if(|row| *row >= length);
        match &mut self.values {
            Values::Integers(values) => values.truncate(length),
            Values::Reals(values) => values.truncate(length),
            Values::Decimals(values) => values.truncate(length),
            Values::Bytes { offsets, data } => {
                offsets.truncate(length + 1);
                data.truncate(offsets[length] as usize);
            }
            Values::Repeated { offsets, children } => {
                offsets.truncate(length + 1);
                children.iter_mut().for_each(|child| child.truncate(offsets[length] as usize));
            }
            Values::Struct(fields) => fields.truncate(length),
        }
    }

    /// `row` is the one being decoded.
    #[inline]
    pub fn has_value(&self, row: usize) -> bool {
        self.nulls.ends_with_value(row)
    }

    pub fn bytes(&self, row: usize) -> Option<&[u8]> {
        match &self.values {
            Values::Bytes { offsets, data } if self.has_value(row) => {
                Some(&data[offsets[row] as usize..offsets[row + 1] as usize])
            }
            _ => None,
        }
    }

    pub fn integer(&self, row: usize) -> Option<i64> {
        match &self.values {
            Values::Integers(values) if self.has_value(row) => Some(values[row]),
            _ => None,
        }
    }

    pub fn real(&self, row: usize) -> Option<f64> {
        match &self.values {
            Values::Reals(values) if self.has_value(row) => Some(values[row]),
            _ => None,
        }
    }

    pub fn finish(mut self, length: usize) -> Result<ArrayRef> {
        self.pad(length);
        let nulls = self.nulls.finish();
        Ok(match (self.values, &self.column.kind) {
            (Values::Integers(values), kind) => match kind {
                Type::Boolean => Arc::new(BooleanArray::new(values.iter().map(|value| *value != 0).collect(), nulls)),
                Type::Void => Arc::new(NullArray::new(length)),
                Type::Byte => narrow::<_, Int8Type>(&values, nulls, |value| value as i8),
                Type::Short => narrow::<_, Int16Type>(&values, nulls, |value| value as i16),
                Type::Integer => narrow::<_, Int32Type>(&values, nulls, |value| value as i32),
                Type::Date => narrow::<_, Date32Type>(&values, nulls, |value| value as i32),
                Type::Timestamp => {
                    Arc::new(TimestampMicrosecondArray::try_new(values.into(), nulls)?.with_timezone(UTC))
                }
                Type::TimestampNtz => Arc::new(TimestampMicrosecondArray::try_new(values.into(), nulls)?),
                _ => Arc::new(Int64Array::try_new(values.into(), nulls)?),
            },
            (Values::Reals(values), Type::Float) => narrow::<_, Float32Type>(&values, nulls, |value| value as f32),
            (Values::Reals(values), _) => Arc::new(Float64Array::try_new(values.into(), nulls)?),
            (Values::Decimals(values), _) => {
                let kind = self.column.arrow_field().data_type().clone();
                Arc::new(Decimal128Array::try_new(values.into(), nulls)?.with_data_type(kind))
            }
            (Values::Bytes { offsets, data }, Type::Binary) => {
                Arc::new(BinaryArray::try_new(OffsetBuffer::new(offsets.into()), data.into(), nulls)?)
            }
            (Values::Bytes { offsets, data }, _) => {
                Arc::new(StringArray::try_new(OffsetBuffer::new(offsets.into()), data.into(), nulls)?)
            }
            (Values::Struct(fields), kind) => Arc::new(StructArray::try_new_with_length(
                arrow_fields(kind.children()),
                fields.finish(length)?,
                nulls,
                length,
            )?),
            (Values::Repeated { offsets, children }, kind) => {
                let items = offsets[length] as usize;
                let offsets = OffsetBuffer::new(offsets.into());
                let mut children = children.into_iter().map(|child| child.finish(items)).collect::<Result<Vec<_>>>()?;
                match self.column.arrow_field().data_type().clone() {
                    DataType::List(element) => {
                        Arc::new(ListArray::try_new(element, offsets, children.remove(0), nulls)?)
                    }
                    DataType::Map(entry, sorted) => {
                        let entries = StructArray::try_new(arrow_fields(kind.children()), children, None)?;
                        Arc::new(MapArray::try_new(entry, offsets, entries, nulls, sorted)?)
                    }
                    other => bail!("{other} has no items"),
                }
            }
        })
    }
}

fn narrow<W: Copy, T: ArrowPrimitiveType>(
    values: &[W],
    nulls: Option<NullBuffer>,
    narrow: impl Fn(W) -> T::Native,
) -> ArrayRef {
    Arc::new(PrimitiveArray::<T>::new(values.iter().map(|value| narrow(*value)).collect(), nulls))
}
