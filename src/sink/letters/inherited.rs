//! kafka-delta-ingest's dead-letter table. Our columns are added to it, its own are still filled,
//! and the letters that it holds can be redriven.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow_schema::DataType;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::model::{Column, DeadLetter, Timestamp, Type};

const BYTES: &str = "base64_bytes";
const JSON: &str = "json_string";
const TIME: &str = "timestamp";

pub fn is_theirs(columns: &[Column]) -> bool {
    [BYTES, JSON, "error", TIME].into_iter().all(|name| Column::find(columns, name).is_some())
}

/// `None` for a column that is not one of theirs.
pub fn values(column: &Column, letters: &[DeadLetter], now: Timestamp) -> Result<Option<ArrayRef>> {
    let text = |value: &dyn Fn(&DeadLetter) -> Option<String>| {
        Arc::new(letters.iter().map(value).collect::<StringArray>()) as ArrayRef
    };
    let json = |letter: &DeadLetter| {
        String::from_utf8(letter.bytes.clone())
            .ok()
            .filter(|text| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok())
    };
    let values = match column.name.as_str() {
        BYTES => text(&|letter| json(letter).is_none().then(|| STANDARD.encode(&letter.bytes))),
        JSON => text(&json),
        TIME if column.kind == Type::String => text(&|_| Some(now.to_string())),
        TIME => Arc::new(Int64Array::from_value(now.0, letters.len())),
        "date" => text(&|_| now.to_string().split('T').next().map(str::to_owned)),
        _ => return Ok(None),
    };
    Ok(Some(arrow_cast::cast(&values, column.arrow_field().data_type())?))
}

/// The bytes and the time of a letter that it wrote.
pub fn letter(batch: &RecordBatch, row: usize) -> Option<(Vec<u8>, Timestamp)> {
    let text = |name| {
        batch
            .column_by_name(name)?
            .as_string_opt::<i32>()
            .filter(|values| values.is_valid(row))
            .map(|values| values.value(row))
    };
    let bytes = text(JSON).map(|json| json.as_bytes().to_vec()).or_else(|| STANDARD.decode(text(BYTES)?).ok())?;
    let micros = arrow_cast::cast(&batch.column_by_name(TIME)?.slice(row, 1), &DataType::Int64).ok();
    Some((bytes, Timestamp(micros.map_or(0, |micros| micros.as_primitive::<Int64Type>().value(0)))))
}
