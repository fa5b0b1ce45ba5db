//! Opens a Parquet file in a store: a small one in one request, a large one by ranges.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_schema::{DataType, Field, FieldRef, Schema, TimeUnit};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use parquet::arrow::ParquetRecordBatchStreamBuilder;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::async_reader::{AsyncFileReader, ParquetRecordBatchStream};
use parquet::basic::Type as Physical;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};

use super::store::Store;

/// How much of a file is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    All,
    Columns,
    /// A few rows of a few columns.
    Rows,
}

impl Access {
    /// The largest file that is read whole, and the largest gap that is read to save a request.
    fn limits(self) -> (u64, u64) {
        match self {
            Self::All => (8 << 20, 1 << 20),
            Self::Columns => (1 << 20, 256 << 10),
            Self::Rows => (256 << 10, 64 << 10),
        }
    }
}

pub type Builder = ParquetRecordBatchStreamBuilder<ParquetFile>;
pub type Batches = ParquetRecordBatchStream<ParquetFile>;

pub struct ParquetFile {
    store: Store,
    path: String,
    size: u64,
    access: Access,
    whole: Option<Bytes>,
}

pub async fn open(store: &Store, path: &str, size: Option<u64>, access: Access) -> Result<Builder> {
    let size = match size {
        Some(size) => size,
        None => store.head(path).await?.with_context(|| store.missing(path))?.size,
    };
    let whole = match size <= access.limits().0 {
        true if access == Access::Rows => store.read_ranges(path, std::slice::from_ref(&(0..size)), 0).await?.pop(),
        true => Some(store.read(path).await?),
        false => None,
    };
    let size = whole.as_ref().map_or(size, |whole| whole.len() as u64);
    let mut file = ParquetFile { store: store.clone(), path: path.to_owned(), size, access, whole };
    // Another writer's choice of Arrow types, such as string views, is no concern of ours.
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let metadata = ArrowReaderMetadata::load_async(&mut file, options.clone()).await;
    let metadata = metadata.and_then(|metadata| in_micros(metadata, options));
    Ok(Builder::new_with_metadata(file, metadata.with_context(|| format!("cannot read {}/{path}", store.name()))?))
}

/// Spark's INT96 times are read as nanoseconds by default, which silently wrap outside 1677 to 2262.
pub fn in_micros(metadata: ArrowReaderMetadata, options: ArrowReaderOptions) -> ParquetResult<ArrowReaderMetadata> {
    fn convert(field: &FieldRef, leaves: &mut dyn Iterator<Item = Physical>) -> FieldRef {
        let kind = match field.data_type() {
            DataType::Struct(fields) => DataType::Struct(fields.iter().map(|field| convert(field, leaves)).collect()),
            DataType::List(item) => DataType::List(convert(item, leaves)),
            DataType::Map(entry, is_sorted) => DataType::Map(convert(entry, leaves), *is_sorted),
            _ if leaves.next() == Some(Physical::INT96) => DataType::Timestamp(TimeUnit::Microsecond, None),
            other => other.clone(),
        };
        Arc::new(Field::clone(field).with_data_type(kind))
    }
    let mut leaves = metadata.parquet_schema().columns().iter().map(|column| column.physical_type());
    if !leaves.clone().any(|leaf| leaf == Physical::INT96) {
        return Ok(metadata);
    }
    let fields: Vec<_> = metadata.schema().fields().iter().map(|field| convert(field, &mut leaves)).collect();
    ArrowReaderMetadata::try_new(metadata.metadata().clone(), options.with_schema(Arc::new(Schema::new(fields))))
}

impl AsyncFileReader for ParquetFile {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, ParquetResult<Bytes>> {
        async move { Ok(self.get_byte_ranges(vec![range]).await?.pop().unwrap_or_default()) }.boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, ParquetResult<Vec<Bytes>>> {
        async move {
            if ranges.iter().any(|range| range.start > range.end || range.end > self.size) {
                return Err(ParquetError::EOF("the file is shorter than its footer says".to_owned()));
            }
            match &self.whole {
                Some(whole) => {
                    Ok(ranges.iter().map(|range| whole.slice(range.start as usize..range.end as usize)).collect())
                }
                None => self
                    .store
                    .read_ranges(&self.path, &ranges, self.access.limits().1)
                    .await
                    .map_err(|error| ParquetError::External(error.into())),
            }
        }
        .boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, ParquetResult<Arc<ParquetMetaData>>> {
        let pages = if self.access == Access::Rows { PageIndexPolicy::Optional } else { PageIndexPolicy::Skip };
        let reader =
            ParquetMetaDataReader::new().with_prefetch_hint(Some(self.access.limits().1.min(256 << 10) as usize));
        let (reader, size) = (reader.with_offset_index_policy(pages), self.size);
        async move { reader.load_and_finish(self, size).await.map(Arc::new) }.boxed()
    }
}
