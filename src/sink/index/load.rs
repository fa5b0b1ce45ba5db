//! Reads a data file's key and rank columns into runs of index entries.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::cast::AsArray;
use arrow_array::types::{Int64Type, TimestampMicrosecondType};
use arrow_array::{Array, RecordBatch};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use roaring::RoaringTreemap;

use super::run::Run;
use crate::delta::log::actions::{Add, object_path};
use crate::delta::markers::{Entry, Kind, Packed};
use crate::delta::parquet_file::{self, Access, Batches};
use crate::delta::read::Projection;
use crate::delta::{Definition, Store};
use crate::model::{ARRIVAL, Column, KeyHash, OVERLAP, POSITION, RANK_COLUMNS, Rank, SNAPSHOT};

/// Bounds what is held beside the index while it is built.
const RUN_ENTRIES: usize = 1 << 18;
const BATCH_ROWS: usize = 1 << 13;

/// The key's columns, then those of the rank's that the table has.
pub fn projection(definition: &Arc<Definition>, key: &[String]) -> Result<Projection> {
    let column = |name: &str| Column::find(&definition.columns, name).map(|index| definition.columns[index].clone());
    let keys = key.iter().map(|name| {
        column(name).with_context(|| format!("the key's column {name:?} is not in the table; check --key"))
    });
    let ranks = RANK_COLUMNS.into_iter().filter_map(column).map(Ok);
    Ok(Projection::new(definition.clone(), keys.chain(ranks).collect::<Result<_>>()?))
}

pub struct Loading {
    pub file: Add,
    pub slot: u32,
    pub mask: Arc<RoaringTreemap>,
    pub projection: Arc<Projection>,
    pub key_columns: usize,
}

/// The rest of one row group.
struct Part {
    loading: Arc<Loading>,
    reader: ParquetRecordBatchReader,
    next_row: u64,
}

impl Loading {
    /// How many rows the file has, and the runs of each of its row groups.
    pub async fn open(
        self,
        store: Store,
    ) -> Result<(u64, BoxStream<'static, Result<BoxStream<'static, Result<Run>>>>)> {
        let path = object_path(&self.file.path);
        let builder = parquet_file::open(&store, &path, Some(self.file.size), Access::Columns).await?;
        let mut total = 0;
        let sizes =
            builder.metadata().row_groups().iter().map(|group| group.num_rows() as u64).filter(|rows| *rows > 0);
        let firsts: Vec<_> = sizes.map(|rows| (total, total += rows).0).collect();
        ensure!(u32::try_from(total).is_ok(), "{}/{path} has too many rows for a keyed table", store.name());
        let batches = self.projection.apply(builder).with_batch_size(BATCH_ROWS).build()?;

        let (loading, place) = (Arc::new(self), format!("cannot read {}/{path}", store.name()));
        let next = |(mut batches, mut firsts): (Batches, std::vec::IntoIter<u64>)| async move {
            let found = batches.next_row_group().await?.zip(firsts.next());
            anyhow::Ok(found.map(|found| (found, (batches, firsts))))
        };
        let groups = stream::try_unfold((batches, firsts.into_iter()), next).map(move |group| {
            let (reader, next_row) = group.with_context(|| place.clone())?;
            let (part, world) = (Part { loading: loading.clone(), reader, next_row }, store.world.clone());
            let place = place.clone();
            let runs = stream::try_unfold(part, move |part| world.compute(move || part.next_run()));
            Ok(runs.map_err(move |error| error.context(place.clone())).boxed())
        });
        Ok((total, groups.boxed()))
    }

    fn entries(&self, rows: &RecordBatch, first: u64, out: &mut Vec<Packed>) -> Result<()> {
        let (keys, schema) = (&rows.columns()[..self.key_columns], rows.schema());
        let column = |name| schema.index_of(name).ok().map(|index| rows.column(index));
        let [positions, overlaps] = [POSITION, OVERLAP].map(|name| column(name)?.as_primitive_opt::<Int64Type>());
        let snapshots = column(SNAPSHOT).and_then(|values| values.as_boolean_opt());
        let arrivals = column(ARRIVAL).and_then(|values| values.as_primitive_opt::<TimestampMicrosecondType>());
        let is_masked = !self.mask.is_empty();
        KeyHash::of_rows(keys, |row, hash| {
            if is_masked && self.mask.contains(first + row as u64) {
                return;
            }
            let rank = Rank {
                epoch: 0,
                position: positions.filter(|values| values.is_valid(row)).map(|values| values.value(row)),
                overlap: overlaps.filter(|values| values.is_valid(row)).map_or(0, |values| values.value(row) as u32),
                is_snapshot: snapshots.is_some_and(|values| values.is_valid(row) && values.value(row)),
                arrival: arrivals
                    .filter(|values| values.is_valid(row))
                    .map_or(Rank::UNKNOWN.arrival, |values| values.value(row)),
            };
            out.push(Entry { hash, kind: Kind::Row, rank, slot: self.slot, row: first as u32 + row as u32 }.pack());
        })
    }
}

impl Part {
    fn next_run(mut self) -> Result<Option<(Run, Self)>> {
        let (mut entries, first) = (Vec::new(), self.next_row);
        while entries.len() + BATCH_ROWS <= RUN_ENTRIES
            && let Some(stored) = self.reader.next().transpose()?
        {
            if stored.num_rows() == BATCH_ROWS {
                entries.reserve_exact(RUN_ENTRIES - entries.len());
            }
            let rows = self.loading.projection.conform(stored, &self.loading.file)?;
            self.loading.entries(&rows, self.next_row, &mut entries)?;
            self.next_row += rows.num_rows() as u64;
        }
        Ok((self.next_row > first).then(|| (Run::new(&entries), self)))
    }
}
