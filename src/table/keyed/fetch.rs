//! Reads a few columns of a few rows, for changes that lack them. Only their pages are fetched.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use bytes::Bytes;
use foldhash::HashMap;
use futures::{StreamExt, TryStreamExt, stream};
use parquet::arrow::arrow_reader::RowSelection;

use super::Keys;
use crate::record::{Column, Place, json};
use crate::table::Table;
use crate::table::log::actions::{Add, object_path};
use crate::table::parquet_file::{self, Access};
use crate::table::read::{Projection, batch_rows};

const PARALLEL_FILES: usize = 4;
/// Ends the name of a file of rows that were deleted before they were written.
pub const UNWRITTEN: &str = ".jsonl";
/// Few, since the rows that are wanted may be far wider than their file's average.
const BATCH_ROWS: usize = 32;

/// The memory for the stored values of one flush, which all of its tables share.
#[derive(Default)]
pub struct Allowance {
    limit: usize,
    bytes: AtomicUsize,
    rows_wanted: AtomicUsize,
    rows_read: AtomicUsize,
}

/// The values do not fit in the allowance.
#[derive(Debug)]
pub struct Overdrawn;

impl std::fmt::Display for Overdrawn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the stored values that the changes need do not fit in memory")
    }
}

impl std::error::Error for Overdrawn {}

impl Allowance {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, ..Self::default() })
    }

    /// How much of it all the wanted rows would take, going by those that were read.
    pub fn share_needed(&self) -> f64 {
        let row_bytes = self.bytes.load(Relaxed) as f64 / self.rows_read.load(Relaxed).max(1) as f64;
        row_bytes * self.rows_wanted.load(Relaxed) as f64 / self.limit.max(1) as f64
    }

    fn take(&self, rows: Vec<Bytes>) -> Result<Vec<Bytes>> {
        let bytes: usize = rows.iter().map(Bytes::len).sum();
        self.rows_read.fetch_add(rows.len(), Relaxed);
        if self.bytes.fetch_add(bytes, Relaxed) + bytes > self.limit { Err(Overdrawn.into()) } else { Ok(rows) }
    }
}

impl Keys {
    /// Each row as a JSON object with at least those of `columns` that the table has. A former row
    /// whose file has been vacuumed is left out.
    pub async fn fetch(
        &self,
        table: &Table,
        places: &[Place],
        columns: &[String],
        allowance: &Arc<Allowance>,
    ) -> Result<HashMap<Place, Bytes>> {
        let Some(definition) = table.definition() else { return Ok(HashMap::default()) };
        let wanted = columns.iter().filter_map(|name| Column::find(&definition.columns, name));
        let projection =
            &Projection::new(definition.clone(), wanted.map(|index| definition.columns[index].clone()).collect());
        let mut files = BTreeMap::<u32, Vec<u32>>::new();
        places.iter().for_each(|place| files.entry(place.file).or_default().push(place.row));
        for rows in files.values_mut() {
            rows.sort_unstable();
            rows.dedup();
            allowance.rows_wanted.fetch_add(rows.len(), Relaxed);
        }
        let fetch = |(file, rows): (u32, Vec<u32>)| async move {
            let texts = self.rows_of(file, &rows, projection, allowance).await?;
            anyhow::Ok(rows.into_iter().map(move |row| Place { file, row }).zip(texts).collect::<Vec<_>>())
        };
        Ok(stream::iter(files).map(fetch).buffered(PARALLEL_FILES).try_concat().await?.into_iter().collect())
    }

    async fn rows_of(
        &self,
        file: u32,
        rows: &[u32],
        projection: &Projection,
        allowance: &Arc<Allowance>,
    ) -> Result<Vec<Bytes>> {
        let file = match (self.files.get(&file), self.formers.get(&file)) {
            (Some(stored), _) => stored.file.clone(),
            (_, Some(path)) if path.ends_with(UNWRITTEN) => {
                let all = self.store.get(path).await?.map_or_else(Vec::new, |(bytes, _)| json::split(&bytes));
                return Ok(rows.iter().map_while(|row| all.get(*row as usize).cloned()).collect());
            }
            (_, Some(path)) => match self.store.head(&object_path(path)).await? {
                Some(found) => Add { path: path.clone(), size: found.size, ..Add::default() },
                None => return Ok(Vec::new()),
            },
            _ => return Ok(Vec::new()),
        };
        let path = object_path(&file.path);
        let read = async {
            let builder = parquet_file::open(&self.store, &path, Some(file.size), Access::Rows).await?;
            let total = builder.metadata().file_metadata().num_rows() as usize;
            let ranges = rows.iter().map(|row| *row as usize).filter(|row| *row < total).map(|row| row..row + 1);
            let selection = RowSelection::from_consecutive_ranges(ranges, total);
            let batch_rows = batch_rows(&builder).min(BATCH_ROWS);
            let mut groups =
                projection.apply(builder).with_batch_size(batch_rows).with_row_selection(selection).build()?;
            let mut texts = Vec::new();
            while let Some(reader) = groups.next_row_group().await? {
                let (projection, file, allowance) = (projection.clone(), file.clone(), allowance.clone());
                let spell = move || {
                    reader
                        .map(|stored| {
                            allowance.take(json::split(&json::lines(&projection.conform(stored?, &file)?)?.into()))
                        })
                        .collect::<Result<Vec<_>>>()
                };
                texts.extend(self.store.world.compute(spell).await?.concat());
            }
            anyhow::Ok(texts)
        };
        read.await.with_context(|| format!("cannot read {}/{path}", self.store.name()))
    }
}
