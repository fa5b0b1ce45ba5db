//! Reads a few columns of a few rows, for changes that lack them. Only their pages are fetched.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};

use arrow_array::RecordBatch;
use foldhash::HashMap;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use parquet::arrow::arrow_reader::RowSelection;
use roaring::RoaringTreemap;

use super::KeyIndex;
use crate::delta::Table;
use crate::delta::log::actions::{Add, object_path};
use crate::delta::parquet_file::{self, Access};
use crate::delta::read::{Projection, batch_rows};
use crate::json;
use crate::merge::{Row, TypedRow};
use crate::model::{Column, RowAddress};
use crate::runtime::Allowance;

const PARALLEL_FILES: usize = 4;
/// Ends the name of a file of rows that were deleted before they were written.
pub const UNWRITTEN: &str = ".jsonl";
/// Few, since the rows that are wanted may be far wider than their file's average.
const BATCH_ROWS: usize = 32;

impl KeyIndex {
    /// A deleted row whose file has been vacuumed is left out.
    pub async fn fetch(
        &self,
        table: &Table,
        places: &[RowAddress],
        columns: Vec<Column>,
        allowance: &Arc<Allowance>,
    ) -> Result<HashMap<RowAddress, Row>> {
        let Some(definition) = table.definition() else { return Ok(HashMap::default()) };
        let projection = &Projection::new(definition.clone(), columns);
        let mut files = BTreeMap::<u32, Vec<u32>>::new();
        places.iter().for_each(|place| files.entry(place.file).or_default().push(place.row));
        for rows in files.values_mut() {
            rows.sort_unstable();
            rows.dedup();
            allowance.expect_rows(rows.len());
        }
        let fetch = |(file, rows): (u32, Vec<u32>)| async move {
            let found = self.rows_of(file, &rows, projection, allowance).await?;
            anyhow::Ok(rows.into_iter().map(move |row| RowAddress { file, row }).zip(found).collect::<Vec<_>>())
        };
        Ok(stream::iter(files).map(fetch).buffered(PARALLEL_FILES).try_concat().await?.into_iter().collect())
    }

    /// Some rows of a live file in its order, a batch at a time.
    pub(super) fn read<'a>(
        &'a self,
        file: &'a Add,
        rows: RoaringTreemap,
        projection: Projection,
    ) -> BoxStream<'a, Result<RecordBatch>> {
        let (path, store) = (object_path(&file.path), self.store.caching(&self.budgets.pages));
        let place = format!("cannot read {}/{path}", store.name());
        let open = async move {
            let builder = parquet_file::open(&store, &path, Some(file.size), Access::Rows).await?;
            let (total, size) = (builder.metadata().file_metadata().num_rows() as usize, batch_rows(&builder));
            let ranges = rows.iter().map(|row| row as usize).filter(|row| *row < total).map(|row| row..row + 1);
            let selection = RowSelection::from_consecutive_ranges(ranges, total);
            let groups = projection.apply(builder).with_batch_size(size).with_row_selection(selection).build()?;
            let next = move |(mut groups, mut reader): (parquet_file::Batches, Option<_>)| {
                let projection = projection.clone();
                async move {
                    loop {
                        let Some(mut group) =
                            (if reader.is_some() { reader.take() } else { groups.next_row_group().await? })
                        else {
                            return anyhow::Ok(None);
                        };
                        let (rows, group) = self
                            .store
                            .world
                            .compute(move || Ok((Iterator::next(&mut group).transpose()?, group)))
                            .await?;
                        if let Some(rows) = rows {
                            return Ok(Some((projection.conform(rows, file)?, (groups, Some(group)))));
                        }
                    }
                }
            };
            anyhow::Ok(stream::try_unfold((groups, None), next))
        };
        open.try_flatten_stream().map_err(move |error| error.context(place.clone())).boxed()
    }

    async fn rows_of(
        &self,
        file: u32,
        rows: &[u32],
        projection: &Projection,
        allowance: &Arc<Allowance>,
    ) -> Result<Vec<Row>> {
        let file = match (self.files.get(&file), self.formers.get(&file)) {
            (Some(stored), _) => stored.file.clone(),
            (_, Some(path)) if path.ends_with(UNWRITTEN) => {
                let all = self.store.get(path).await?.map_or_else(Vec::new, |(bytes, _)| json::split(&bytes));
                return Ok(rows.iter().map_while(|row| all.get(*row as usize).cloned().map(Row::Encoded)).collect());
            }
            (_, Some(path)) => match self.store.head(&object_path(path)).await? {
                Some(found) => Add { path: path.clone(), size: found.size, ..Add::default() },
                None => return Ok(Vec::new()),
            },
            _ => return Ok(Vec::new()),
        };
        let path = object_path(&file.path);
        let read = async {
            let builder =
                parquet_file::open(&self.store.caching(&self.budgets.pages), &path, Some(file.size), Access::Rows)
                    .await?;
            let total = builder.metadata().file_metadata().num_rows() as usize;
            let ranges = rows.iter().map(|row| *row as usize).filter(|row| *row < total).map(|row| row..row + 1);
            let selection = RowSelection::from_consecutive_ranges(ranges, total);
            let batch_rows = batch_rows(&builder).min(BATCH_ROWS);
            let mut groups =
                projection.apply(builder).with_batch_size(batch_rows).with_row_selection(selection).build()?;
            let mut found = Vec::new();
            while let Some(reader) = groups.next_row_group().await? {
                let (projection, file, allowance) = (projection.clone(), file.clone(), allowance.clone());
                let take = move |stored: Result<_, _>| {
                    let rows = projection.conform(stored?, &file)?;
                    allowance.take(rows.num_rows(), rows.get_array_memory_size())?;
                    Ok(TypedRow::all(rows).map(Row::Typed).collect::<Vec<_>>())
                };
                let decode = move || reader.map(take).collect::<Result<Vec<_>>>();
                found.extend(self.store.world.compute(decode).await?.concat());
            }
            anyhow::Ok(found)
        };
        read.await.with_context(|| format!("cannot read {}/{path}", self.store.name()))
    }
}
