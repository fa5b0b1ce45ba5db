//! Chooses each column's Parquet encoding from a sample of its values.

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use arrow_schema::DataType;
use foldhash::HashSet;
use parquet::basic::{Compression, Encoding, Type as Physical, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::SchemaDescriptor;

use super::footer;
use crate::model::Keying;

const SAMPLE: usize = 2048;
/// A partial update reads one page of its row, and that column's dictionary.
const KEYED_PAGE_BYTES: usize = 32 << 10;

pub fn choose(schema: &SchemaDescriptor, sample: &RecordBatch, keying: &Keying) -> WriterProperties {
    // A page ends only between batches.
    let rows_in = |bytes: usize| (bytes * sample.num_rows() / sample.get_array_memory_size().max(1)).max(1);
    let mut properties = WriterProperties::builder()
        .set_created_by(format!(
            "{} (Alluvium {})",
            parquet::file::properties::DEFAULT_CREATED_BY,
            env!("CARGO_PKG_VERSION")
        ))
        .set_key_value_metadata(Some(vec![footer::calendar()]))
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        // Not for pages: `footer` corrects only the bounds of chunks.
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_write_batch_size(rows_in(4 << 20).min(8192));
    if !keying.key.is_empty() {
        properties = properties
            .set_write_batch_size(rows_in(8 * KEYED_PAGE_BYTES).min(64))
            .set_data_page_size_limit(KEYED_PAGE_BYTES)
            .set_dictionary_page_size_limit(2 * KEYED_PAGE_BYTES);
    }
    let mut leaves = Vec::new();
    sample.columns().iter().for_each(|column| collect_leaves(column, &mut leaves));
    for (column, values) in schema.columns().iter().zip(leaves) {
        let path = column.path();
        // No reader skips on the items of an array or a map.
        if column.max_rep_level() > 0 {
            properties = properties.set_column_statistics_enabled(path.clone(), EnabledStatistics::None);
        }
        // A dictionary of values that seldom repeat is slow to build and saves nothing.
        if !repeats(values) {
            properties = properties.set_column_dictionary_enabled(path.clone(), false);
            // Trino 434 fails on a difference that does not fit the column's own type, such as 200 between two bytes.
            let is_narrow = matches!(values.data_type(), DataType::Int8 | DataType::Int16);
            if matches!(column.physical_type(), Physical::INT32 | Physical::INT64) && !is_narrow {
                properties = properties.set_column_encoding(path.clone(), Encoding::DELTA_BINARY_PACKED);
            }
        }
    }
    properties.build()
}

fn collect_leaves<'a>(array: &'a dyn Array, leaves: &mut Vec<&'a dyn Array>) {
    match array.data_type() {
        DataType::Struct(_) => array.as_struct().columns().iter().for_each(|column| collect_leaves(column, leaves)),
        DataType::List(_) => collect_leaves(array.as_list::<i32>().values(), leaves),
        DataType::Map(..) => collect_leaves(array.as_map().entries(), leaves),
        _ => leaves.push(array),
    }
}

fn repeats(values: &dyn Array) -> bool {
    let data = values.to_data();
    let value = |row: usize| match (values.data_type(), values.data_type().primitive_width()) {
        (DataType::Utf8, _) => values.as_string::<i32>().value(row).as_bytes(),
        (DataType::Binary, _) => values.as_binary::<i32>().value(row),
        (_, Some(width)) => &data.buffers()[0][(data.offset() + row) * width..][..width],
        _ => &[],
    };
    let sample: Vec<&[u8]> = (0..values.len()).filter(|row| values.is_valid(*row)).take(SAMPLE).map(value).collect();
    sample.iter().collect::<HashSet<_>>().len() * 3 <= sample.len() * 2
}
