//! Reads a data file's key and rank columns into runs of index entries.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::cast::AsArray;
use arrow_array::types::{Int64Type, TimestampMicrosecondType};
use arrow_array::{Array, ArrowPrimitiveType, PrimitiveArray, RecordBatch};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use roaring::RoaringTreemap;

use super::block::{BLOCK_ENTRIES, Block, Keys, NO_POSITION, Numbers};
use super::run::{Run, RunBuilder};
use crate::delta::log::actions::{Add, object_path};
use crate::delta::markers::Kind;
use crate::delta::parquet_file::{self, Access, Batches};
use crate::delta::read::Projection;
use crate::delta::{Definition, Store};
use crate::model::{ARRIVAL, Column, OVERLAP, POSITION, RANK_COLUMNS, Rank, SNAPSHOT};

/// Bounds what is held beside the index while it is built.
const RUN_ENTRIES: usize = 1 << 18;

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
    pub key: Vec<Column>,
}

/// The rest of one row group.
struct Part {
    loading: Arc<Loading>,
    reader: ParquetRecordBatchReader,
    next_row: u64,
    end: u64,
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
        let spans: Vec<_> = sizes.map(|rows| (total..total + rows, total += rows).0).collect();
        ensure!(u32::try_from(total).is_ok(), "{}/{path} has too many rows for a keyed table", store.name());
        let batches = self.projection.apply(builder).with_batch_size(BLOCK_ENTRIES).build()?;

        let (loading, place) = (Arc::new(self), format!("cannot read {}/{path}", store.name()));
        let next = |(mut batches, mut spans): (Batches, std::vec::IntoIter<Range<u64>>)| async move {
            let found = batches.next_row_group().await?.zip(spans.next());
            anyhow::Ok(found.map(|found| (found, (batches, spans))))
        };
        let groups = stream::try_unfold((batches, spans.into_iter()), next).map(move |group| {
            let (reader, Range { start: next_row, end }) = group.with_context(|| place.clone())?;
            let (part, world) = (Part { loading: loading.clone(), reader, next_row, end }, store.world.clone());
            let place = place.clone();
            let runs = stream::try_unfold(part, move |part| world.compute(move || part.next_run()));
            Ok(runs.map_err(move |error| error.context(place.clone())).boxed())
        });
        Ok((total, groups.boxed()))
    }

    /// Adds rows, of which the first has this number in the file.
    fn add(&self, rows: &RecordBatch, first: u32, run: &mut RunBuilder) -> Result<()> {
        let (count, mut masked) = (rows.num_rows() as u32, [false; BLOCK_ENTRIES]);
        let mut mask = self.mask.iter();
        mask.advance_to(first.into());
        let mask = mask.map(|row| row - u64::from(first)).take_while(|row| *row < count.into());
        mask.for_each(|row| masked[row as usize] = true);
        let keys = Keys::new(&rows.columns()[..self.key.len()], &self.key, |row, hash| {
            if !masked[row] {
                run.admit(row, hash);
            }
        })?;
        let column = |name| rows.column_by_name(name);
        let longs = |name, null| numbers(column(name).and_then(|values| values.as_primitive_opt::<Int64Type>()), null);
        let arrivals = column(ARRIVAL).and_then(|values| values.as_primitive_opt::<TimestampMicrosecondType>());
        let snapshots = match column(SNAPSHOT).and_then(|values| values.as_boolean_opt()) {
            Some(values) if values.true_count() == values.len() => Numbers::all(1),
            Some(values) if values.true_count() > 0 => Numbers::new(values.iter().map(|it| (it == Some(true)).into())),
            _ => Numbers::all(0),
        };
        run.push(Block {
            keys,
            positions: longs(POSITION, NO_POSITION),
            overlaps: longs(OVERLAP, 0),
            snapshots,
            arrivals: numbers(arrivals, Rank::UNKNOWN.arrival),
            kinds: Numbers::all(Kind::Row as i64),
            slots: Numbers::all(self.slot.into()),
            rows: Numbers::new((first..first + count).map(i64::from)),
        });
        Ok(())
    }
}

fn numbers<T: ArrowPrimitiveType<Native = i64>>(values: Option<&PrimitiveArray<T>>, null: i64) -> Numbers {
    match values.filter(|values| values.null_count() < values.len()) {
        Some(values) if values.null_count() == 0 => Numbers::new(values.values().iter().copied()),
        Some(values) => Numbers::new(values.iter().map(|value| value.unwrap_or(null))),
        None => Numbers::all(null),
    }
}

impl Part {
    fn next_run(mut self) -> Result<Option<(Run, Self)>> {
        let end = self.end.min(self.next_row + RUN_ENTRIES as u64);
        let (mut run, first) = (RunBuilder::with_capacity(end.saturating_sub(self.next_row) as usize), self.next_row);
        while self.next_row < end
            && let Some(stored) = self.reader.next().transpose()?
        {
            let rows = self.loading.projection.conform(stored, &self.loading.file)?;
            self.loading.add(&rows, self.next_row as u32, &mut run)?;
            self.next_row += rows.num_rows() as u64;
        }
        Ok((self.next_row > first).then(|| (run.finish(), self)))
    }
}
