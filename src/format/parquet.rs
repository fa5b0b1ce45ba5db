//! Parquet as input: its columns in Delta's types, and its rows as a table's.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, ListArray, MapArray, RecordBatch, RecordBatchOptions, StructArray, UInt32Array, new_null_array,
};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, Field, Schema};
use arrow_select::take::take;
use bytes::Bytes;

use super::rows::{Certainty, Extras, Rows};
use crate::json;
use crate::model::{Column, Type, arrow_fields};
use crate::schema::{DS, Target, join};

fn kind_of(kind: &DataType) -> Type {
    let decimal = |precision: u8, scale: i8| u8::try_from(scale).ok().and_then(|scale| Type::decimal(precision, scale));
    match kind {
        DataType::Boolean => Type::Boolean,
        DataType::Int8 => Type::Byte,
        DataType::Int16 | DataType::UInt8 => Type::Short,
        DataType::Int32 | DataType::UInt16 => Type::Integer,
        DataType::Int64 | DataType::UInt32 | DataType::Duration(_) => Type::Long,
        DataType::UInt64 => Type::Decimal { precision: 20, scale: 0 },
        DataType::Float16 | DataType::Float32 => Type::Float,
        DataType::Float64 => Type::Double,
        DataType::Decimal32(p, s)
        | DataType::Decimal64(p, s)
        | DataType::Decimal128(p, s)
        | DataType::Decimal256(p, s) => decimal(*p, *s).unwrap_or(Type::String),
        DataType::Binary | DataType::FixedSizeBinary(_) => Type::Binary,
        DataType::Date32 | DataType::Date64 => Type::Date,
        // One with no zone is taken as UTC, which every reader can open.
        DataType::Timestamp(..) => Type::Timestamp,
        DataType::Struct(fields) => Type::Struct(fields.iter().map(|field| column_of(field)).collect()),
        DataType::List(item) => Type::array(kind_of(item.data_type())),
        DataType::Map(entry, _) => match entry.data_type() {
            DataType::Struct(sides) if sides.len() == 2 => {
                Type::map(kind_of(sides[0].data_type()), kind_of(sides[1].data_type()))
            }
            _ => Type::String,
        },
        _ => Type::String,
    }
}

fn column_of(field: &Field) -> Column {
    let mut column = Column::of_field(field.name(), kind_of(field.data_type()));
    column.visit(&mut |column| column.notes_mut().is_typed = true);
    column
}

/// The columns for a file's fields, and those fields' indices. One that can only be null has none.
pub fn columns(schema: &Schema) -> (Arc<[Column]>, Vec<usize>) {
    let typed = schema.fields().iter().enumerate().filter(|(_, field)| *field.data_type() != DataType::Null);
    let (columns, indices): (Vec<_>, _) = typed.map(|(index, field)| (column_of(field), index)).unzip();
    (columns.into(), indices)
}

/// A file's rows in the types of its [`columns`].
pub fn typed(rows: &RecordBatch, columns: &[Column]) -> Result<RecordBatch> {
    let values = rows.columns().iter().zip(columns).map(|(values, column)| convert(values, column, column));
    let values =
        values.collect::<Option<_>>().ok_or_else(|| anyhow::anyhow!("it has a value that no column type can hold"))?;
    batch(columns, values, rows.num_rows())
}

fn batch(columns: &[Column], values: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(arrow_fields(columns))), values, &options)?)
}

/// Each row as JSON, under its fields' own names.
pub fn lines(rows: &RecordBatch, columns: &[Column]) -> Result<Vec<Bytes>> {
    let mut named = columns.to_vec();
    named.iter_mut().for_each(|column| column.visit(&mut |column| column.name = column.field().to_owned()));
    Ok(json::split(&json::lines(&typed(rows, &named)?)?.into()))
}

/// The values of `from` as those of `to`. `None` unless nothing is lost, and nothing is left to decide.
fn convert(values: &ArrayRef, from: &Column, to: &Column) -> Option<ArrayRef> {
    let (wanted, own, theirs) = (to.arrow_field().data_type().clone(), from.kind.children(), to.kind.children());
    if (!to.nullable && values.null_count() > 0)
        || to.notes.wanted_type.is_some()
        || to.metadata.keys().any(|key| key.contains("CHAR"))
    {
        return None;
    }
    Some(match (wanted, values.data_type()) {
        (DataType::Struct(fields), DataType::Struct(_)) => {
            let members = members(values.as_struct().columns(), own, theirs, values.len())?;
            Arc::new(StructArray::try_new_with_length(fields, members, values.nulls().cloned(), values.len()).ok()?)
        }
        (DataType::List(item), DataType::List(_)) => {
            let list = values.as_list::<i32>();
            let items = convert(list.values(), own.first()?, theirs.first()?)?;
            Arc::new(ListArray::try_new(item, list.offsets().clone(), items, list.nulls().cloned()).ok()?)
        }
        (DataType::Map(entry, is_sorted), DataType::Map(..)) => {
            let map = values.as_map();
            let sides = [map.keys(), map.values()]
                .into_iter()
                .zip(own.iter().zip(theirs))
                .map(|(side, (from, to))| convert(side, from, to));
            let entries = StructArray::try_new(arrow_fields(theirs), sides.collect::<Option<_>>()?, None).ok()?;
            Arc::new(MapArray::try_new(entry, map.offsets().clone(), entries, map.nulls().cloned(), is_sorted).ok()?)
        }
        (wanted, found) if from.kind == to.kind && to.kind.is_primitive() && wanted == *found => values.clone(),
        (wanted, _) => {
            let is_wider = to.kind.integer_digits().is_some() && join(&from.kind, &to.kind) == to.kind;
            let options = CastOptions { safe: false, ..CastOptions::default() };
            cast_with_options(values, &wanted, &options)
                .ok()
                .filter(|_| to.kind.is_primitive() && (from.kind == to.kind || is_wider))?
        }
    })
}

/// `None` if one of `from` has no column of its own among `to`.
fn members(values: &[ArrayRef], from: &[Column], to: &[Column], rows: usize) -> Option<Vec<ArrayRef>> {
    let mut members = vec![None; to.len()];
    for (place, (values, column)) in values.iter().zip(from).enumerate() {
        let index = if std::ptr::eq(from, to) { place } else { Column::find(to, column.field())? };
        members[index].replace(convert(values, column, &to[index])?).is_none().then_some(())?;
    }
    let or_nulls = |(values, column): (Option<_>, &Column)| {
        values.or_else(|| column.nullable.then(|| new_null_array(column.arrow_field().data_type(), rows)))
    };
    members.into_iter().zip(to).map(or_nulls).collect()
}

/// The rows with the target's columns, if they plainly fit. `folders` are as in a [layout](crate::model::FileLayout).
pub fn fitted(rows: &RecordBatch, columns: &[Column], folders: &[u8], target: &Target) -> Option<RecordBatch> {
    let is_filled = target.settings.has_source || Column::find(&target.columns, DS).is_some();
    let is_own = |name: &str| Column::find(columns, name).is_some();
    // A partition's value may have to be derived or checked.
    if is_filled || target.partitions.iter().any(|it| it.derivation.is_some() || is_own(&it.column)) {
        return None;
    }
    let mut values = members(rows.columns(), columns, &target.columns, rows.num_rows())?;
    if let [fields @ .., _] = folders {
        let mut constant = Rows::new(target, Certainty::Tentative, 1);
        constant.push(&[b"{", fields, b"}"].concat(), &Extras::default()).ok()?;
        let (constant, first) = (constant.finish().ok()?.0, UInt32Array::from(vec![0; rows.num_rows()]));
        for (index, value) in constant
            .columns()
            .iter()
            .enumerate()
            .filter(|(index, it)| it.is_valid(0) && !is_own(&target.columns[*index].name))
        {
            values[index] = take(value, &first, None).ok()?;
        }
    }
    batch(&target.columns, values, rows.num_rows()).ok()
}
