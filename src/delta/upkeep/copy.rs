//! Copies the live rows of one partition's files into new ones, and remembers where each row went.

use std::borrow::Cow;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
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
use crate::delta::{Definition, Store, disk_failure, mask};
use crate::format::Reshape;
use crate::model::{Column, arrow_fields};

const PARALLEL_OPENS: usize = 8;

/// A file that has been copied.
pub struct Original {
    pub file: Add,
    pub mask: RoaringTreemap,
    /// Each row's number among all of the copies' rows. Empty if the table has no deletion vectors.
    places: Vec<u32>,
    /// Where those are instead: a file, their offset and their count.
    shelf: Option<(Arc<File>, u64, usize)>,
}

impl Original {
    /// Moves the places to the end of a temporary file.
    pub fn shelve(&mut self, shelf: &Arc<File>) -> Result<()> {
        let (places, mut file) = (std::mem::take(&mut self.places), &**shelf);
        self.shelf = Some((shelf.clone(), file.stream_position().with_context(disk_failure)?, places.len()));
        let bytes: Vec<_> = places.into_iter().flat_map(u32::to_ne_bytes).collect();
        file.write_all(&bytes).with_context(disk_failure)
    }

    pub fn places(&self) -> Result<Cow<'_, [u32]>> {
        let Some((file, offset, count)) = &self.shelf else { return Ok(self.places[..].into()) };
        let mut places = vec![[0; 4]; *count];
        file.read_exact_at(places.as_flattened_mut(), *offset).with_context(disk_failure)?;
        Ok(places.into_iter().map(u32::from_ne_bytes).collect())
    }
}

/// What the copies are to be like, if not like their originals.
#[derive(Clone)]
pub struct Conversion {
    pub reshape: Arc<Reshape>,
    pub to: Arc<Definition>,
    /// One partition's rows may go to many.
    pub moves_partitions: bool,
}

pub struct Copied {
    pub originals: Vec<Original>,
    /// Uploaded, each with its number of rows.
    pub copies: Vec<(Add, u64)>,
}

/// The work that needs a CPU. Each row carries its original's number and its own, as a last column.
struct Copier {
    projection: Projection,
    schema: Arc<Schema>,
    conversion: Option<Conversion>,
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
        let origins = UInt64Array::from_iter_values(numbers.clone().map(|row| (original as u64) << 40 | row));
        let origins = mask::apply(RecordBatch::try_from_iter([("", Arc::new(origins) as _)])?, numbers.start, mask)?;
        let mut rows = self.projection.conform(mask::apply(stored, numbers.start, mask)?, file)?;
        if let Some(conversion) = &self.conversion {
            rows = conversion.reshape.apply(&rows)?;
        }
        let rows = RecordBatch::try_new(self.schema.clone(), [rows.columns(), origins.columns()].concat())?;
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
        match self.conversion.as_ref().is_some_and(|conversion| conversion.moves_partitions) {
            true => self.spool.push_mixed(rows),
            false => self.spool.push(rows),
        }
    }

    /// False once all is written.
    fn drain(&mut self) -> Result<bool> {
        match self.sorter.as_mut().map(Sorter::next).transpose()?.flatten() {
            Some(rows) => self.write(rows).map(|()| true),
            None => self.spool.close().map(|()| false),
        }
    }
}

pub async fn copy(
    store: &Store,
    definition: &Arc<Definition>,
    conversion: Option<&Conversion>,
    files: Vec<Add>,
    packing: Packing,
) -> Result<Copied> {
    let to = conversion.map_or(definition, |conversion| &conversion.to);
    let moves_partitions = conversion.is_some_and(|conversion| conversion.moves_partitions);
    let world = &store.world;
    let masks = mask::load_all(store, files.iter()).await?;
    let origin = Arc::new(Field::new("origin", DataType::UInt64, false));
    let schema = Arc::new(Schema::new([&arrow_fields(&to.columns)[..], &[origin]].concat()));
    let mut key = if moves_partitions { to.partition_indices() } else { Vec::new() };
    key.extend(to.keying.key.iter().filter_map(|name| Column::find(&to.columns, name)));
    let mut copier = Copier {
        projection: Projection::new(definition.clone(), definition.columns.clone()),
        sorter: (!key.is_empty()).then(|| Sorter::new(&schema, key, packing.memory / 3)).transpose()?,
        schema,
        conversion: conversion.cloned(),
        spool: Spool::new(to.clone(), world.clone(), packing.file_bytes, (packing.memory / 5).min(24 << 20)),
        originals: files
            .iter()
            .zip(masks)
            .map(|(file, mask)| Original { file: file.clone(), mask, places: Vec::new(), shelf: None })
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
    if let Some(original) = copier.originals.first().filter(|_| !moves_partitions) {
        copies.iter_mut().for_each(|(copy, _)| copy.partition_values.clone_from(&original.file.partition_values));
    }
    Ok(Copied { originals: copier.originals, copies })
}

async fn upload(store: &Store, spool: &mut Spool, copies: &mut Vec<(Add, u64)>) -> Result<()> {
    for spooled in std::mem::take(&mut spool.finished) {
        store.put_file(&spooled.path, spooled.bytes).await?;
        copies.push((spooled.add, spooled.rows));
    }
    Ok(())
}
