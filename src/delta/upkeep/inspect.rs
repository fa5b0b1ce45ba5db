//! What is inside a table's files that its log does not say: rescued values, and footers that older readers refuse.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use arrow_array::cast::AsArray;
use futures::{StreamExt, TryStreamExt, stream};
use parquet::basic::ColumnOrder;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::statistics::Statistics;
use serde::Serialize;

use crate::delta::log::actions::{Add, object_path};
use crate::delta::parquet_file::{self, Access};
use crate::delta::read::{Projection, batch_rows};
use crate::delta::write::calendar;
use crate::delta::{Definition, Store, Table, mask};
use crate::model::Column;
use crate::schema::{RESCUED, rescued, time::DAY_MICROS};

/// `status` reads no more files than this.
const MOST_FILES: usize = 1000;
const MOST_COLUMNS: usize = 100;
const PARALLEL_READS: usize = 8;
/// Spark 3 must be told the calendar of dates before 1582-10-15, and of times before 1900.
const FIRST_PLAIN_DAY: i32 = -141_427;
const FIRST_PLAIN_TIME: i64 = -25_567 * DAY_MICROS;

#[derive(Default, Serialize)]
pub struct RescuedRows {
    pub rescued_rows: u64,
    pub rescued_by_column: BTreeMap<String, u64>,
    /// False if some files were not read.
    pub rescued_is_complete: bool,
}

/// False if the log's statistics show that no row of the file has a rescued value.
pub fn may_have_rescued(file: &Add, definition: &Definition) -> bool {
    let Some(index) = Column::find(&definition.columns, RESCUED) else { return false };
    let stats: serde_json::Value = serde_json::from_str(file.stats.as_deref().unwrap_or("{}")).unwrap_or_default();
    let nulls = stats["nullCount"][definition.physical_name(&definition.columns[index])].as_u64();
    nulls.is_none() || nulls != stats["numRecords"].as_u64()
}

/// Whether a file may have rescued values, and whether older readers refuse it.
pub async fn footer_shows(store: &Store, file: &Add, definition: &Definition) -> Result<(bool, bool)> {
    let builder = parquet_file::open(store, &object_path(&file.path), Some(file.size), Access::Rows).await?;
    let name = Column::named(&definition.columns, RESCUED).map(|column| definition.physical_name(column));
    let has_rescued = builder.metadata().row_groups().iter().any(|group| {
        let mut own = group.columns().iter().filter(|chunk| Some(chunk.column_path().string().as_str()) == name);
        own.any(|chunk| chunk.statistics().and_then(Statistics::null_count_opt) != Some(group.num_rows() as u64))
    });
    Ok((has_rescued, is_refused(builder.metadata())))
}

fn is_refused(footer: &ParquetMetaData) -> bool {
    let file = footer.file_metadata();
    let names_calendar = file.key_value_metadata().into_iter().flatten().any(|it| it.key == calendar().key);
    let is_early = |chunk: &parquet::file::metadata::ColumnChunkMetaData| {
        use parquet::basic::LogicalType::{Date, Timestamp};
        match (chunk.column_descr().logical_type_ref(), chunk.statistics()) {
            (Some(Date), Some(Statistics::Int32(days))) => days.min_opt().is_some_and(|day| *day < FIRST_PLAIN_DAY),
            (Some(Timestamp { .. }), Some(Statistics::Int64(times))) => {
                times.min_opt().is_some_and(|it| *it < FIRST_PLAIN_TIME)
            }
            (kind, statistics) => matches!(kind, Some(Date | Timestamp { .. })) && statistics.is_none(),
        }
    };
    file.column_orders().into_iter().flatten().any(|order| *order == ColumnOrder::IEEE_754_TOTAL_ORDER)
        || (!names_calendar
            && file.created_by().is_some_and(|writer| writer.contains("Alluvium"))
            && footer.row_groups().iter().flat_map(|group| group.columns()).any(is_early))
}

impl Table {
    /// Counts the rows that have rescued values, by column.
    pub async fn rescued_rows(&self) -> Result<RescuedRows> {
        let (definition, mut files) = (self.existing()?, Vec::new());
        let Some(index) = Column::find(&definition.columns, RESCUED) else {
            return Ok(RescuedRows { rescued_is_complete: true, ..RescuedRows::default() });
        };
        let keep = |file: Add| {
            if files.len() <= MOST_FILES && may_have_rescued(&file, definition) {
                files.push(Add { stats: None, ..file });
            }
        };
        self.log.for_each_file(keep).await?;
        let projection = &Projection::new(definition.clone(), vec![definition.columns[index].clone()]);
        let count = async |file: &Add| {
            let builder =
                parquet_file::open(self.store(), &object_path(&file.path), Some(file.size), Access::Rows).await?;
            let mask = mask::load_all(self.store(), [file]).await?.pop().unwrap_or_default();
            let (mut counts, mut all, mut first, rows) = (BTreeMap::<String, u64>::new(), 0, 0, batch_rows(&builder));
            let mut batches = projection.apply(builder).with_batch_size(rows).build()?;
            while let Some(stored) = batches.try_next().await? {
                let rows = mask::apply(projection.conform(stored.clone(), file)?, first, &mask)?;
                first += stored.num_rows() as u64;
                for row in rows.column(0).as_string_opt::<i32>().into_iter().flatten().flatten() {
                    all += 1;
                    let columns: BTreeSet<_> =
                        rescued::paths(row).map(|path| column_of(&definition.columns, &path)).collect();
                    columns.into_iter().for_each(|column| add(&mut counts, column, 1));
                }
            }
            anyhow::Ok((counts, all))
        };
        let mut found = RescuedRows { rescued_is_complete: files.len() <= MOST_FILES, ..RescuedRows::default() };
        let mut counted = stream::iter(files.iter().take(MOST_FILES)).map(count).buffered(PARALLEL_READS);
        while let Some((counts, rows)) = counted.try_next().await? {
            found.rescued_rows += rows;
            counts.into_iter().for_each(|(column, rows)| add(&mut found.rescued_by_column, column, rows));
        }
        Ok(found)
    }
}

fn add(counts: &mut BTreeMap<String, u64>, column: String, rows: u64) {
    let has_room = counts.len() < MOST_COLUMNS || counts.contains_key(&column);
    *counts.entry(if has_room { column } else { "other columns".to_owned() }).or_default() += rows;
}

/// The dotted name of the column that a path leads to, or the path's own start if there is none.
fn column_of(columns: &[Column], path: &str) -> String {
    let (mut names, mut is_named) = (Vec::new(), true);
    for column in rescued::along(columns, path) {
        names.extend(is_named.then_some(column.name.as_str()));
        is_named = matches!(column.kind, crate::model::Type::Struct(_));
    }
    if names.is_empty() { path.to_owned() } else { names.join(".") }
}
