//! One Parquet file, built in memory from row groups that are encoded side by side.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::RecordBatch;

use arrow_schema::{FieldRef, Schema, SchemaRef};
use bytes::Bytes;
use futures::TryFutureExt;
use futures::future::try_join_all;
use object_store::PutPayload;
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::file::properties::WriterPropertiesPtr;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{Type, TypePtr};

use super::dictionary::with_dictionaries;
use super::partition::Key;
use super::{encoding, footer, stats};
use crate::delta::Definition;
use crate::delta::log::actions::Add;
use crate::runtime::World;

/// Enough Arrow for a job to outweigh its start.
const JOB_BYTES: usize = 128 << 10;

pub type RowGroup = Vec<ArrowColumnChunk>;

/// What all the files of one commit share.
pub struct Encoder {
    definition: Arc<Definition>,
    root: TypePtr,
    properties: WriterPropertiesPtr,
    /// One for each column, since a column's writers take memory from the moment that they are made.
    factories: Vec<ArrowRowGroupWriterFactory>,
}

impl Encoder {
    pub fn new(definition: Arc<Definition>, sample: &RecordBatch) -> Result<Self> {
        let fields: Vec<_> = definition.data_columns().map(|column| definition.physical_field(column)).collect();
        let physical: SchemaRef = Arc::new(Schema::new(fields));
        let schema = ArrowSchemaConverter::new().convert(&physical)?;
        let (root, properties) =
            (schema.root_schema_ptr(), Arc::new(encoding::choose(&schema, sample, &definition.keying)));
        let factory = |(field, stored): (&FieldRef, &TypePtr)| {
            let alone = Type::group_type_builder(root.name()).with_fields(vec![stored.clone()]).build()?;
            let template = SerializedFileWriter::new(std::io::sink(), Arc::new(alone), properties.clone())?;
            ArrowRowGroupWriterFactory::try_new(&template, Arc::new(Schema::new([field.clone()])))
        };
        let factories = physical.fields().iter().zip(root.get_fields()).map(factory).collect::<Result<_, _>>()?;
        Ok(Self { factories, definition, root, properties })
    }

    pub fn encode(&self, batches: Vec<RecordBatch>) -> Result<RowGroup> {
        self.encode_columns(&batches, 0..self.factories.len())
    }

    /// Has the columns of a large row group encoded side by side.
    pub fn spread(
        self: Arc<Self>,
        batches: Vec<RecordBatch>,
        world: &World,
    ) -> impl Future<Output = Result<RowGroup>> + use<> {
        let bytes: usize = batches.iter().map(RecordBatch::get_array_memory_size).sum();
        let (batches, count) = (Arc::new(batches), self.factories.len());
        let step = count.div_ceil((bytes / JOB_BYTES).clamp(1, 8 * world.cores())).max(1);
        let encode = |first: usize| {
            let (this, batches) = (self.clone(), batches.clone());
            world.compute(move || this.encode_columns(&batches, first..count.min(first + step)))
        };
        try_join_all((0..count).step_by(step).map(encode)).map_ok(|parts| parts.into_iter().flatten().collect())
    }

    fn encode_columns(&self, batches: &[RecordBatch], columns: Range<usize>) -> Result<RowGroup> {
        let Some(schema) = batches.first().map(RecordBatch::schema) else { return Ok(Vec::new()) };

        let mut chunks = Vec::new();
        // Column by column, so that only one column's dictionary and compressor are live at a time.
        for index in columns {
            let (field, mut leaves) = (&schema.fields()[index], self.factories[index].create_column_writers(0)?);
            for batch in batches {
                let (field, values) = with_dictionaries(field, batch.column(index));
                for (writer, leaf) in leaves.iter_mut().zip(compute_leaves(&field, &values)?) {
                    writer.write(&leaf)?;
                }
            }
            for writer in leaves {
                let mut chunk = writer.close()?;
                footer::set_float_bounds(&mut chunk.close_mut().metadata)?;
                chunks.push(chunk);
            }
        }
        Ok(chunks)
    }
}

pub struct File {
    writer: SerializedFileWriter<Vec<u8>>,
    /// The file so far. Pieces spare it the copies of one growing buffer.
    pieces: Vec<Bytes>,
}

impl File {
    pub fn new(encoder: &Encoder) -> Result<Self> {
        Ok(Self {
            writer: SerializedFileWriter::new(Vec::new(), encoder.root.clone(), encoder.properties.clone())?,
            pieces: Vec::new(),
        })
    }

    /// Returns how many bytes the file grew by.
    pub fn append(&mut self, chunks: RowGroup) -> Result<usize> {
        let size: usize = chunks.iter().map(|chunk| chunk.close().metadata.compressed_size() as usize).sum();
        self.writer.inner_mut().reserve_exact(size + 4);
        let mut group = self.writer.next_row_group()?;
        chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
        group.close()?;
        self.writer.flush()?;
        self.pieces.push(std::mem::take(self.writer.inner_mut()).into());
        Ok(size)
    }

    /// The bytes so far, which `finish` will then leave out.
    pub fn take_pieces(&mut self) -> Vec<Bytes> {
        std::mem::take(&mut self.pieces)
    }

    /// The file's path in the store, its bytes, and its entry for the log.
    pub fn finish(
        mut self,
        key: &Key,
        encoder: &Encoder,
        name: uuid::Uuid,
        world: &World,
    ) -> Result<(String, PutPayload, Add)> {
        let metadata = self.writer.finish()?;
        footer::set_type_order(self.writer.inner_mut(), metadata.file_metadata().schema_descr().num_columns())?;
        self.pieces.push(std::mem::take(self.writer.inner_mut()).into());
        let payload: PutPayload = self.pieces.into_iter().collect();
        let (partition_values, folder) = key.describe(&encoder.definition);
        let path = format!("{folder}part-{name}.zstd.parquet");
        let add = Add {
            // The path is ASCII with escapes of its own, and the log holds it as a URI.
            path: path.replace('%', "%25"),
            partition_values,
            size: payload.content_length() as u64,
            modification_time: world.now().millis(),
            data_change: true,
            stats: Some(stats::json(&encoder.definition, &metadata)),
            ..Add::default()
        };
        Ok((path, payload, add))
    }
}
