//! Reads a table's rows in its present shape, whatever shape each file was written in.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, ListArray, MapArray, RecordBatch, RecordBatchOptions, StringArray, StructArray, new_null_array,
};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, FieldRef, Fields, Schema};
use futures::TryStreamExt;
use parquet::arrow::ProjectionMask;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData};
use roaring::RoaringTreemap;

use super::definition::PARQUET_FIELD_ID;
use super::log::actions::{Add, object_path};
use super::parquet_file::{self, Access, Batches, Builder};
use super::store::Store;
use super::{Definition, Table, mask};
use crate::model::{Column, arrow_fields};
use crate::runtime::World;

/// Bounds a batch of wide rows.
const BATCH_BYTES: i64 = 2 << 20;
const BATCH_ROWS: i64 = 4096;

pub struct Scan {
    store: Store,
    projection: Projection,
    /// Each with its masked rows, if those are not to be taken from the log.
    files: std::vec::IntoIter<(Add, Option<RoaringTreemap>)>,
    current: Option<FileScan>,
}

struct FileScan {
    file: Add,
    batches: Batches,
    mask: RoaringTreemap,
    next_row: u64,
}

/// Some of a table's columns.
#[derive(Clone)]
pub struct Projection {
    definition: Arc<Definition>,
    schema: Arc<Schema>,
    columns: Arc<[Column]>,
}

impl Table {
    /// Every row, oldest file first.
    pub async fn scan(&self) -> Result<Scan> {
        let files = self.log.files().await?;
        Ok(Scan::new(self.store(), self.existing()?.clone(), files.into_iter().map(|file| (file, None)).collect()))
    }
}

impl Scan {
    pub fn new(store: &Store, definition: Arc<Definition>, files: Vec<(Add, Option<RoaringTreemap>)>) -> Self {
        let projection = Projection::new(definition.clone(), definition.columns.clone());
        Self { store: store.clone(), projection, files: files.into_iter(), current: None }
    }

    /// Reads only these columns, and gives them these types.
    pub fn of_columns(self, columns: Vec<Column>) -> Self {
        Self { projection: Projection::new(self.projection.definition, columns), ..self }
    }

    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            if let Some(current) = &mut self.current {
                let batch = current.next(&self.projection).await;
                if let Some(batch) =
                    batch.with_context(|| format!("cannot read {}/{}", self.store.name(), current.file.path))?
                {
                    return Ok(Some(batch));
                }
            }
            // The file is taken only once it is open, so that this future may be dropped.
            let Some((file, mask)) = self.files.as_slice().first() else { return Ok(None) };
            self.current = Some(FileScan::open(&self.store, file, mask.clone(), &self.projection).await?);
            self.files.next();
        }
    }
}

impl FileScan {
    async fn open(store: &Store, file: &Add, mask: Option<RoaringTreemap>, projection: &Projection) -> Result<Self> {
        let mask = match mask {
            Some(mask) => mask,
            None => mask::load_all(store, [file]).await?.pop().unwrap_or_default(),
        };
        let builder = parquet_file::open(store, &object_path(&file.path), Some(file.size), Access::All).await?;
        let rows = batch_rows(&builder);
        Ok(Self {
            file: file.clone(),
            batches: projection.apply(builder).with_batch_size(rows).build()?,
            mask,
            next_row: 0,
        })
    }

    async fn next(&mut self, projection: &Projection) -> Result<Option<RecordBatch>> {
        let Some(stored) = self.batches.try_next().await? else { return Ok(None) };
        let first = self.next_row;
        self.next_row += stored.num_rows() as u64;
        projection.conform(mask::apply(stored, first, &self.mask)?, &self.file).map(Some)
    }
}

impl Projection {
    pub fn new(definition: Arc<Definition>, columns: Vec<Column>) -> Self {
        Self { definition, schema: Arc::new(Schema::new(arrow_fields(&columns))), columns: columns.into() }
    }

    /// Has a file's reader fetch only these columns.
    pub fn apply(&self, builder: Builder) -> Builder {
        let roots =
            self.columns.iter().filter_map(|column| index_of(builder.schema().fields(), column, &self.definition));
        let mask = ProjectionMask::roots(builder.parquet_schema(), roots);
        builder.with_projection(mask)
    }

    pub fn conform(&self, stored: RecordBatch, file: &Add) -> Result<RecordBatch> {
        let (stored, definition) = (StructArray::from(stored), &*self.definition);
        // A replaced file may be from when the table had other partitions.
        let column = |column: &Column| match file.partition_values.get(definition.physical_name(column)) {
            Some(value) => {
                let value = value.as_deref();
                let values: StringArray =
                    std::iter::repeat_n(value.filter(|text| !text.is_empty()), stored.len()).collect();
                conform(&(Arc::new(values) as ArrayRef), column, definition)
            }
            None => member(&stored, column, definition),
        };
        let columns = self.columns.iter().map(column).collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(stored.len()));
        Ok(RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?)
    }
}

/// Rows that have other columns, or fewer, as these columns. They are matched by their names.
pub fn conformed(rows: RecordBatch, columns: &[Column], world: &World) -> Result<RecordBatch> {
    if *rows.schema_ref().fields() == arrow_fields(columns) {
        return Ok(rows);
    }
    Projection::new(Arc::new(Definition::blank(&[], world)?), columns.to_vec()).conform(rows, &Add::default())
}

pub fn batch_rows(builder: &Builder) -> usize {
    rows_a_batch(builder.metadata())
}

pub fn rows_a_batch(file: &ParquetMetaData) -> usize {
    // A dictionary can make long values that repeat look small.
    let decoded = |chunk: &ColumnChunkMetaData| {
        chunk.uncompressed_size().max(chunk.unencoded_byte_array_data_bytes().unwrap_or(0))
    };
    let width = |group: &RowGroupMetaData| {
        group.columns().iter().map(decoded).fold(0, i64::saturating_add) / group.num_rows().max(1)
    };
    let widest = file.row_groups().iter().map(width).max();
    (BATCH_BYTES / widest.unwrap_or(0).max(1)).clamp(1, BATCH_ROWS) as usize
}

fn index_of(fields: &Fields, column: &Column, definition: &Definition) -> Option<usize> {
    let id_of = |field: &'_ FieldRef| field.metadata().get(PARQUET_FIELD_ID).cloned();
    let has_ids = definition.is_mapped_by_id() && fields.iter().any(|field| id_of(field).is_some());
    if let Some(id) = definition.field_id(column).filter(|_| has_ids) {
        return fields.iter().position(|field| id_of(field).as_ref() == Some(&id));
    }
    // A deleted row may be read from a file that a rewrite has replaced.
    let names =
        [definition.physical_name(column)].into_iter().chain(column.notes.former_names.iter().map(String::as_str));
    let find = |name: &str| fields.iter().position(|field| field.name().eq_ignore_ascii_case(name));
    let is_free = |name: &&str| *name == definition.physical_name(column) || !definition.has_name(name);
    names.filter(is_free).find_map(find)
}

/// A column's values among a file's, or nulls if the file is older than the column.
fn member(stored: &StructArray, column: &Column, definition: &Definition) -> Result<ArrayRef> {
    match index_of(stored.fields(), column, definition) {
        Some(index) => conform(stored.column(index), column, definition),
        None => Ok(new_null_array(column.arrow_field().data_type(), stored.len())),
    }
}

fn conform(stored: &ArrayRef, column: &Column, definition: &Definition) -> Result<ArrayRef> {
    let (wanted, inner) = (column.arrow_field().data_type().clone(), column.kind.children());
    Ok(match (wanted, stored.data_type()) {
        (wanted, found) if wanted == *found && inner.is_empty() => stored.clone(),
        (DataType::Struct(fields), DataType::Struct(_)) => {
            let members =
                inner.iter().map(|column| member(stored.as_struct(), column, definition)).collect::<Result<_>>()?;
            Arc::new(StructArray::try_new_with_length(fields, members, stored.nulls().cloned(), stored.len())?)
        }
        (DataType::List(element), DataType::List(_)) => {
            let list = stored.as_list::<i32>();
            Arc::new(ListArray::try_new(
                element,
                list.offsets().clone(),
                conform(list.values(), &inner[0], definition)?,
                list.nulls().cloned(),
            )?)
        }
        (DataType::Map(entry, sorted), DataType::Map(..)) => {
            let map = stored.as_map();
            let sides =
                vec![conform(map.keys(), &inner[0], definition)?, conform(map.values(), &inner[1], definition)?];
            let entries = StructArray::try_new(arrow_fields(inner), sides, None)?;
            Arc::new(MapArray::try_new(entry, map.offsets().clone(), entries, map.nulls().cloned(), sorted)?)
        }
        (wanted, _) if column.kind.is_primitive() => {
            cast_with_options(stored, &wanted, &CastOptions { safe: false, ..CastOptions::default() })?
        }
        (_, found) => bail!("{:?} is {found} in the file, and {} in the table", column.name, column.kind),
    })
}
