//! Dead letters as the rows of their table. A stored format; see docs/internals/format.md.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::cast::AsArray;
use arrow_array::types::{Int64Type, TimestampMicrosecondType};
use arrow_array::{
    Array, ArrayRef, BinaryArray, BooleanArray, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray,
    new_null_array,
};
use arrow_schema::Schema;

use super::inherited;
use crate::model::{Column, DeadLetter, MessageId, TimeUnit, Timestamp, Type, UTC, Wrapping, arrow_fields};
use crate::runtime::World;

pub struct StoredLetter {
    pub id: MessageId,
    /// Where the table that it was meant for is, if that was recorded.
    pub table: Option<String>,
    pub pipeline: Option<String>,
    /// When a redrive last failed to land it.
    pub redriven: Option<Timestamp>,
    pub letter: DeadLetter,
}

pub fn columns() -> Vec<Column> {
    let columns = [
        ("time", Type::Timestamp),
        ("source", Type::String),
        ("position", Type::String),
        ("error", Type::String),
        ("bytes", Type::Binary),
        ("key", Type::Binary),
        ("topic", Type::String),
        ("size", Type::Long),
        ("unwrapped", Type::Boolean),
        ("time_unit", Type::String),
        ("attributes", Type::String),
        ("arrived", Type::Timestamp),
        ("arrival", Type::Long),
        ("redriven", Type::Timestamp),
        ("pipeline", Type::String),
        ("table", Type::String),
        ("id", Type::String),
    ];
    columns.into_iter().map(|(name, kind)| Column::new(name, kind)).collect()
}

/// `columns` are the table's, which may be more than ours.
pub fn to_batch(
    letters: &[DeadLetter],
    columns: &[Column],
    pipeline: &str,
    table: &str,
    world: &World,
) -> Result<RecordBatch> {
    let now = world.now();
    let text = |value: &dyn Fn(&DeadLetter) -> Option<String>| {
        Arc::new(letters.iter().map(value).collect::<StringArray>()) as ArrayRef
    };
    let time = |value: &dyn Fn(&DeadLetter) -> Timestamp| {
        Arc::new(
            TimestampMicrosecondArray::from_iter_values(letters.iter().map(|letter| value(letter).0))
                .with_timezone(UTC),
        ) as ArrayRef
    };
    let values = |column: &Column| match column.name.as_str() {
        "time" => time(&|letter| letter.rejected.unwrap_or(now)),
        "source" => text(&|letter| Some(letter.source.clone())),
        "position" => text(&|letter| Some(letter.position.clone())),
        "error" => text(&|letter| Some(letter.error.clone())),
        "bytes" => Arc::new(BinaryArray::from_iter_values(letters.iter().map(|letter| &letter.bytes))),
        "key" => Arc::new(letters.iter().map(|letter| letter.key.as_ref()).collect::<BinaryArray>()),
        "topic" => text(&|letter| letter.topic.clone()),
        "arrival" => Arc::new(letters.iter().map(|letter| letter.arrival).collect::<Int64Array>()),
        "size" => Arc::new(Int64Array::from_iter_values(letters.iter().map(|letter| letter.size as i64))),
        "unwrapped" => Arc::new(
            letters.iter().map(|letter| Some(letter.wrapping == Wrapping::Unwrapped)).collect::<BooleanArray>(),
        ),
        "attributes" => text(&|letter| letter.attributes.clone()),
        "time_unit" => text(&|letter| Some(letter.time_unit.name().to_owned())),
        "arrived" => time(&|letter| letter.arrived),
        "redriven" => Arc::new(
            letters
                .iter()
                .map(|letter| letter.rejected.map(|_| now.0))
                .collect::<TimestampMicrosecondArray>()
                .with_timezone(UTC),
        ),
        "pipeline" => text(&|_| Some(pipeline.to_owned())),
        "table" => text(&|_| Some(table.to_owned())),
        "id" => text(&|_| Some(world.uuid().to_string())),
        _ => new_null_array(column.arrow_field().data_type(), letters.len()),
    };
    Ok(RecordBatch::try_new(
        Arc::new(Schema::new(arrow_fields(columns))),
        columns
            .iter()
            .map(|column| Ok(inherited::values(column, letters, now)?.unwrap_or_else(|| values(column))))
            .collect::<Result<_>>()?,
    )?)
}

fn column<'a, T>(batch: &'a RecordBatch, name: &str, cast: impl Fn(&'a ArrayRef) -> Option<&'a T>) -> Result<&'a T> {
    batch
        .column_by_name(name)
        .and_then(cast)
        .with_context(|| format!("the dead letters' column {name:?} is missing or has another type"))
}

/// A letter that kafka-delta-ingest wrote. It has no id, and is known by what it holds.
fn inherited_letter(batch: &RecordBatch, row: usize) -> Result<StoredLetter> {
    let (bytes, time) = inherited::letter(batch, row).unwrap_or_default();
    let id = MessageId(xxhash_rust::xxh3::xxh3_128_with_seed(&bytes, time.0 as u64));
    let letter = DeadLetter {
        size: bytes.len() as u64,
        bytes,
        key: None,
        topic: None,
        arrival: None,
        wrapping: Wrapping::AsSent,
        source: "kafka-delta-ingest".to_owned(),
        position: time.to_string(),
        attributes: None,
        arrived: time,
        time_unit: TimeUnit::default(),
        error: column(batch, "error", |array| array.as_string_opt::<i32>())?.value(row).to_owned(),
        rejected: Some(time),
    };
    Ok(StoredLetter { id, table: None, pipeline: None, redriven: None, letter })
}

pub fn from_batch(batch: &RecordBatch) -> Result<Vec<StoredLetter>> {
    if batch.column_by_name("id").is_none() {
        return (0..batch.num_rows()).map(|row| inherited_letter(batch, row)).collect();
    }
    let text = |name| column(batch, name, |array| array.as_string_opt::<i32>());
    let time = |name| column(batch, name, |array| array.as_primitive_opt::<TimestampMicrosecondType>());
    let (source, position, error, attributes, table) =
        (text("source")?, text("position")?, text("error")?, text("attributes")?, text("table")?);
    let (rejected, redriven, arrived, time_unit) =
        (time("time")?, time("redriven")?, time("arrived")?, text("time_unit")?);
    let binary = |name| column(batch, name, |array| array.as_binary_opt::<i32>());
    let (bytes, key, topic) = (binary("bytes")?, binary("key")?, text("topic")?);
    let long = |name| column(batch, name, |array| array.as_primitive_opt::<Int64Type>());
    let (size, arrival) = (long("size")?, long("arrival")?);
    let unwrapped = column(batch, "unwrapped", |array| array.as_boolean_opt())?;
    let pipeline = text("pipeline")?;
    let stored = |row, id| StoredLetter {
        id: MessageId::of(id),
        table: Some(table.value(row).to_owned()),
        pipeline: Some(pipeline.value(row).to_owned()),
        redriven: redriven.is_valid(row).then(|| Timestamp(redriven.value(row))),
        letter: DeadLetter {
            bytes: bytes.value(row).to_vec(),
            size: size.value(row) as u64,
            key: key.is_valid(row).then(|| key.value(row).to_vec()),
            topic: topic.is_valid(row).then(|| topic.value(row).to_owned()),
            arrival: arrival.is_valid(row).then(|| arrival.value(row)),
            wrapping: if unwrapped.value(row) { Wrapping::Unwrapped } else { Wrapping::AsSent },
            source: source.value(row).to_owned(),
            position: position.value(row).to_owned(),
            attributes: attributes.is_valid(row).then(|| attributes.value(row).to_owned()),
            arrived: Timestamp(arrived.value(row)),
            time_unit: TimeUnit::NAMED
                .iter()
                .find(|(name, _)| *name == time_unit.value(row))
                .map(|(_, unit)| *unit)
                .unwrap_or_default(),
            error: error.value(row).to_owned(),
            rejected: Some(Timestamp(rejected.value(row))),
        },
    };
    text("id")?
        .iter()
        .enumerate()
        .map(|(row, id)| id.map_or_else(|| inherited_letter(batch, row), |id| Ok(stored(row, id))))
        .collect()
}
