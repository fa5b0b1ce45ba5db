//! Copies the live rows of one partition's files into new ones, and remembers where each row went.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::cast::AsArray;
use arrow_array::types::UInt64Type;
use arrow_array::{RecordBatch, UInt64Array};
use arrow_schema::{DataType, Field, Schema};
use futures::{StreamExt, TryStreamExt, stream};
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use roaring::RoaringTreemap;

use super::choose::Packing;
use super::sort::Sorter;
use crate::delta::log::actions::{Add, object_path};
use crate::delta::parquet_file::{self, Access};
use crate::delta::read::{Projection, batch_rows};
use crate::delta::write::Spool;
use crate::delta::{Definition, Store, mask};
use crate::model::{Column, arrow_fields};

const PARALLEL_OPENS: usize = 8;

/// A file that has been copied.
pub struct Original {
    pub file: Add,
    pub mask: RoaringTreemap,
    /// Each row's number among all of the copies' rows. Empty if the table has no deletion vectors.
    pub places: Vec<u32>,
}

pub struct Rewritten {
    pub originals: Vec<Original>,
    /// Uploaded, each with its number of rows.
    pub copies: Vec<(Add, u64)>,
}

/// The work that needs a CPU. Each row carries its original's number and its own, as a last column.
struct Copier {
    projection: Projection,
    schema: Arc<Schema>,
    sorter: Option<Sorter>,
    spool: Spool,
    originals: Vec<Original>,
    next_row: u64,
    written: u32,
}

impl Copier {
    /// False once the reader has no more.
    fn read(&mut self, original: usize, reader: &mut ParquetRecordBatchReader) -> Result<bool> {
        let Some(stored) = reader.next().transpose()? else { return Ok(false) };
        let Original { file, mask, .. } = &self.originals[original];
        let numbers = self.next_row..self.next_row + stored.num_rows() as u64;
        self.next_row = numbers.end;
        let mut columns = self.projection.conform(stored, file)?.columns().to_vec();
        columns.push(Arc::new(UInt64Array::from_iter_values(numbers.clone().map(|row| (original as u64) << 40 | row))));
        let rows = mask::apply(RecordBatch::try_new(self.schema.clone(), columns)?, numbers.start, mask)?;
        match &mut self.sorter {
            Some(sorter) => sorter.push(rows)?,
            None => self.write(rows)?,
        }
        Ok(true)
    }

    fn write(&mut self, mut rows: RecordBatch) -> Result<()> {
        for origin in rows.remove_column(rows.num_columns() - 1).as_primitive::<UInt64Type>().values() {
            if let Some(place) = self.originals[(origin >> 40) as usize].places.get_mut((origin % (1 << 40)) as usize) {
                *place = self.written;
            }
            self.written = self.written.wrapping_add(1);
        }
        self.spool.push(rows)
    }

    /// False once all is written.
    fn drain(&mut self) -> Result<bool> {
        match self.sorter.as_mut().map(Sorter::next).transpose()?.flatten() {
            Some(rows) => self.write(rows).map(|()| true),
            None => self.spool.close().map(|()| false),
        }
    }
}

pub async fn rewrite(
    store: &Store,
    definition: &Arc<Definition>,
    files: Vec<Add>,
    packing: Packing,
) -> Result<Rewritten> {
    let world = &store.world;
    let masks = mask::load_all(store, files.iter()).await?;
    let origin = Arc::new(Field::new("origin", DataType::UInt64, false));
    let schema = Arc::new(Schema::new([&arrow_fields(&definition.columns)[..], &[origin]].concat()));
    let key: Vec<_> = definition.keying.key.iter().filter_map(|name| Column::find(&definition.columns, name)).collect();
    let mut copier = Copier {
        projection: Projection::new(definition.clone(), definition.columns.clone()),
        sorter: (!key.is_empty()).then(|| Sorter::new(&schema, key, packing.memory / 3)).transpose()?,
        schema,
        spool: Spool::new(definition.clone(), world.clone(), packing.file_bytes, (packing.memory / 5).min(24 << 20)),
        originals: files
            .iter()
            .zip(masks)
            .map(|(file, mask)| Original { file: file.clone(), mask, places: Vec::new() })
            .collect(),
        next_row: 0,
        written: 0,
    };

    let mut copies = Vec::new();
    let open = |(original, file): (usize, Add)| async move {
        let path = object_path(&file.path);
        anyhow::Ok((original, parquet_file::open(store, &path, Some(file.size), Access::Columns).await?, path))
    };
    let mut opened = stream::iter(files.into_iter().enumerate()).map(open).buffered(PARALLEL_OPENS).boxed();
    while let Some((original, builder, path)) = opened.try_next().await? {
        let place = || format!("cannot rewrite {}/{path}", store.name());
        if definition.has_deletion_vectors() {
            let rows = u32::try_from(builder.metadata().file_metadata().num_rows()).with_context(place)?;
            copier.originals[original].places = vec![0; rows as usize];
        }
        copier.next_row = 0;
        let rows = batch_rows(&builder);
        let mut groups = builder.with_batch_size(rows).build().with_context(place)?;
        while let Some(mut reader) = groups.next_row_group().await.with_context(place)? {
            // A batch at a time, so that a pipeline's work gets its turn on the same threads.
            let mut has_more = true;
            while has_more {
                let step = move || Ok((copier.read(original, &mut reader)?, copier, reader));
                (has_more, copier, reader) = world.compute(step).await.with_context(place)?;
                upload(store, &mut copier.spool, &mut copies).await?;
            }
        }
    }
    let mut has_more = true;
    while has_more {
        (has_more, copier) = world.compute(move || Ok((copier.drain()?, copier))).await?;
        upload(store, &mut copier.spool, &mut copies).await?;
    }
    // Rows do not tell an empty partition value from a null one, and some readers do.
    if let Some(original) = copier.originals.first() {
        copies.iter_mut().for_each(|(copy, _)| copy.partition_values.clone_from(&original.file.partition_values));
    }
    Ok(Rewritten { originals: copier.originals, copies })
}

async fn upload(store: &Store, spool: &mut Spool, copies: &mut Vec<(Add, u64)>) -> Result<()> {
    for spooled in std::mem::take(&mut spool.finished) {
        store.put_file(&spooled.path, spooled.bytes).await?;
        copies.push((spooled.add, spooled.rows));
    }
    Ok(())
}
