//! Arrow rows as JSON that decodes to the same rows.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
use arrow_array::{Array, RecordBatch};
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_json::writer::{
    Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder, WriterBuilder, make_encoder,
};
use arrow_schema::{ArrowError, DataType, FieldRef};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use parquet_variant::Variant;
use parquet_variant_json::VariantToJson;

use crate::model::VARIANT;

/// One line for each row.
pub fn lines(batch: &RecordBatch) -> Result<Vec<u8>> {
    write(batch, true)
}

/// As [`lines`], without the fields that are null.
pub fn sparse_lines(batch: &RecordBatch) -> Result<Vec<u8>> {
    write(batch, false)
}

fn write(batch: &RecordBatch, has_nulls: bool) -> Result<Vec<u8>> {
    let builder = WriterBuilder::new().with_explicit_nulls(has_nulls).with_encoder_factory(Arc::new(AsIngested));
    let mut writer = builder.build::<_, LineDelimited>(Vec::new());
    writer.write(batch)?;
    Ok(writer.into_inner())
}

/// Each line that is not empty.
pub fn split(lines: &Bytes) -> Vec<Bytes> {
    lines.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).map(|line| lines.slice_ref(line)).collect()
}

/// Spells the types that JSON lacks in the way that `ingest` reads them.
#[derive(Debug)]
struct AsIngested;

struct Spelled<F>(F);

impl<F: FnMut(usize, &mut Vec<u8>)> Encoder for Spelled<F> {
    fn encode(&mut self, index: usize, out: &mut Vec<u8>) {
        self.0(index, out);
    }
}

impl EncoderFactory for AsIngested {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let text = |spell: Box<dyn Fn(usize) -> String + 'a>| {
            Box::new(Spelled(move |index, out: &mut Vec<u8>| out.extend(spell(index).bytes())))
        };
        let encoder: Box<dyn Encoder + 'a> = match array.data_type() {
            _ if field.extension_type_name() == Some(VARIANT) => text(Box::new(|index| variant(array, index))),
            DataType::Binary => {
                text(Box::new(|index| format!("\"{}\"", STANDARD.encode(array.as_binary::<i32>().value(index)))))
            }
            DataType::Float32 => {
                text(Box::new(|index| real(format!("{:?}", array.as_primitive::<Float32Type>().value(index)))))
            }
            DataType::Float64 => {
                text(Box::new(|index| real(format!("{:?}", array.as_primitive::<Float64Type>().value(index)))))
            }
            DataType::Map(entry, _) if let DataType::Struct(sides) = entry.data_type() => {
                let map = array.as_map();
                let keys = ArrayFormatter::try_new(map.keys(), &FormatOptions::new())?;
                let mut values = make_encoder(&sides[1], map.values(), options)?;
                Box::new(Spelled(move |index: usize, out: &mut Vec<u8>| {
                    out.push(b'{');
                    for item in map.value_offsets()[index] as usize..map.value_offsets()[index + 1] as usize {
                        out.extend(format!("{}:", serde_json::Value::from(keys.value(item).to_string())).bytes());
                        if values.is_null(item) {
                            out.extend(b"null")
                        } else {
                            values.encode(item, out)
                        }
                        out.push(b',');
                    }
                    out.pop_if(|last| *last == b',');
                    out.push(b'}');
                }))
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.nulls().cloned())))
    }
}

fn real(text: String) -> String {
    if text == "NaN" || text.ends_with("inf") { format!("\"{}\"", text.replace("inf", "Infinity")) } else { text }
}

pub fn variant(array: &dyn Array, index: usize) -> String {
    let part = |part: usize| array.as_struct().column(part).as_binary::<i32>().value(index);
    let json = Variant::try_new(part(0), part(1)).and_then(|variant| variant.to_json_string());
    json.unwrap_or_else(|error| serde_json::Value::from(format!("a damaged variant: {error}")).to_string())
}
