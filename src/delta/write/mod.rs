//! Turns rows into one Parquet file for each partition, within a memory budget.
//!
//! Rows wait as Arrow until there are enough for a row group, which is encoded while more arrive.
//! Each file is uploaded whole, in one PUT.

mod dictionary;
mod encoding;
mod file;
mod footer;
mod partition;
mod spool;
mod stats;

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use arrow_select::interleave::interleave_record_batch;
use foldhash::HashMap;
use futures::future::BoxFuture;
use futures::stream::{self, FuturesOrdered};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};

use self::file::{Encoder, File, RowGroup};
pub use self::footer::calendar;
use self::partition::Key;
pub use self::partition::Split;
pub use self::spool::Spool;
use super::Definition;
use super::commit::Files;
use super::store::Store;
use crate::model::Column;

/// The Arrow bytes in a row group, memory permitting.
const ROW_GROUP_BYTES: usize = 24 << 20;
/// What a file in progress holds besides its bytes: a buffer, and a record of each column chunk.
const FILE_OVERHEAD: usize = 10 << 10;
const CHUNK_OVERHEAD: usize = 800;
const PARALLEL_UPLOADS: usize = 32;
/// The rows gathered at a time from a partition's scattered places.
const GATHERED_ROWS: usize = 8192;

#[derive(Clone, Copy, Debug)]
pub struct WriterLimits {
    /// For rows that are not yet encoded.
    pub arrow_bytes: usize,
    /// For files that are not yet uploaded.
    pub held_bytes: usize,
    /// The writer is full once this much Parquet is ready.
    pub parquet_bytes: usize,
}

/// Row groups, with their partitions' indices.
type Encoded = Vec<(usize, RowGroup)>;

pub struct FileWriter {
    store: Store,
    definition: Arc<Definition>,
    limits: WriterLimits,
    encoder: Option<Arc<Encoder>>,
    waiting: Vec<RecordBatch>,
    waiting_bytes: usize,
    partitions: Vec<Partition>,
    index: HashMap<Key, usize>,
    encoding: FuturesOrdered<BoxFuture<'static, Result<Encoded>>>,
    parquet_bytes: usize,
    overhead_bytes: usize,
    /// Set when encoding what waits would pass the budget.
    crowded: bool,
}

#[derive(Default)]
struct Partition {
    key: Key,
    /// Its waiting rows, as batch and row. Unused in a table without partitions.
    rows: Vec<(u32, u32)>,
    file: Option<File>,
}

impl FileWriter {
    pub fn new(store: Store, definition: Arc<Definition>, limits: WriterLimits) -> Self {
        Self {
            store,
            definition,
            limits,
            encoder: None,
            waiting: Vec::new(),
            waiting_bytes: 0,
            partitions: Vec::new(),
            index: HashMap::default(),
            encoding: FuturesOrdered::new(),
            parquet_bytes: 0,
            overhead_bytes: 0,
            crowded: false,
        }
    }

    /// About how many bytes it holds.
    pub fn memory(&self) -> usize {
        self.waiting_bytes + self.encoding.len() * self.group_bytes() + self.parquet_bytes + self.overhead_bytes
    }

    /// A small flush size needs small row groups, or it would be passed long before that showed.
    fn group_bytes(&self) -> usize {
        ROW_GROUP_BYTES.min(self.limits.parquet_bytes).min(self.limits.arrow_bytes / 3)
    }

    /// Whether it is time to commit. Rows are still taken after that.
    pub fn is_full(&self) -> bool {
        self.crowded
            || self.parquet_bytes >= self.limits.parquet_bytes
            || self.parquet_bytes + self.overhead_bytes >= self.limits.held_bytes
    }

    pub async fn push(&mut self, split: Split) -> Result<()> {
        if split.rows.num_rows() == 0 {
            return Ok(());
        }
        let batch = self.waiting.len() as u32;
        self.waiting_bytes += split.rows.get_array_memory_size();
        self.waiting.push(split.rows);
        if split.groups.is_empty() && self.partitions.is_empty() {
            self.partitions.push(Partition::default());
        }
        for (key, rows) in split.groups {
            let index = *self.index.entry(key).or_insert_with_key(|key| {
                self.partitions.push(Partition { key: key.clone(), ..Partition::default() });
                // Its entry in the log is held until the commit, in several forms.
                self.overhead_bytes += 4096;
                self.partitions.len() - 1
            });
            self.waiting_bytes += rows.len() * 16;
            self.partitions[index].rows.extend(rows.into_iter().map(|row| (batch, row)));
        }
        while let Some(Some(encoded)) = self.encoding.next().now_or_never() {
            self.append(encoded?)?;
        }

        let (cores, group_bytes) = (self.store.world.cores(), self.group_bytes());
        if self.definition.partitions.is_empty() && self.waiting_bytes >= group_bytes {
            let side_by_side = cores
                .min(self.limits.arrow_bytes / group_bytes.max(1) - 1)
                .min(self.limits.parquet_bytes / (4 * group_bytes.max(1)));
            self.encode_whole()?;
            self.finish_encoding(side_by_side).await?;
        } else if self.waiting_bytes >= self.limits.arrow_bytes.min(group_bytes.saturating_mul(self.partitions.len())) {
            self.encode_partitions().await?;
        }
        Ok(())
    }

    fn encoder(&mut self) -> Result<Arc<Encoder>> {
        if let (None, Some(sample)) = (&self.encoder, self.waiting.iter().max_by_key(|batch| batch.num_rows())) {
            self.encoder = Some(Arc::new(Encoder::new(self.definition.clone(), sample)?));
        }
        self.encoder.clone().context("there are no rows to encode")
    }

    fn take_waiting(&mut self) -> Vec<RecordBatch> {
        self.waiting_bytes = 0;
        std::mem::take(&mut self.waiting)
    }

    fn group_overhead(&self) -> usize {
        self.definition.data_columns().map(Column::leaves).sum::<usize>() * CHUNK_OVERHEAD
    }

    fn encode_whole(&mut self) -> Result<()> {
        let (encoder, batches) = (self.encoder()?, self.take_waiting());
        self.overhead_bytes += self.group_overhead();
        self.encoding.push_back(encoder.spread(batches, &self.store.world).map_ok(|group| vec![(0, group)]).boxed());
        Ok(())
    }

    async fn encode_partitions(&mut self) -> Result<()> {
        let group_overhead = self.group_overhead();
        let touched = self.partitions.iter().filter(|partition| !partition.rows.is_empty());
        let overhead: usize =
            touched.map(|partition| group_overhead + partition.file.as_ref().map_or(FILE_OVERHEAD, |_| 0)).sum();
        if self.parquet_bytes + self.overhead_bytes + overhead + self.waiting_bytes / 4 > self.limits.held_bytes {
            self.crowded = true;
            return Ok(());
        }
        self.overhead_bytes += overhead;
        let (encoder, batches, world) = (self.encoder()?, Arc::new(self.take_waiting()), self.store.world.clone());
        let mut job = Vec::new();
        for index in 0..self.partitions.len() {
            job.push((index, std::mem::take(&mut self.partitions[index].rows)));
            let rows: usize = job.iter().map(|(_, rows)| rows.len()).sum();
            if rows < GATHERED_ROWS && job.len() < 16 && index + 1 < self.partitions.len() {
                continue;
            }
            let (job, encoder, batches) = (std::mem::take(&mut job), encoder.clone(), batches.clone());
            let encode = move |(index, rows): (usize, Vec<_>)| Ok((index, encoder.encode(gather(&batches, &rows)?)?));
            self.encoding.push_back(
                world
                    .compute(move || job.into_iter().filter(|(_, rows)| !rows.is_empty()).map(encode).collect())
                    .boxed(),
            );
            self.finish_encoding(world.cores()).await?;
        }
        self.finish_encoding(0).await
    }

    /// Waits until no more than `running` jobs are left.
    async fn finish_encoding(&mut self, running: usize) -> Result<()> {
        while self.encoding.len() > running
            && let Some(encoded) = self.encoding.next().await
        {
            self.append(encoded?)?;
        }
        Ok(())
    }

    fn append(&mut self, groups: Encoded) -> Result<()> {
        let encoder = self.encoder()?;
        for (index, group) in groups {
            let file = match &mut self.partitions[index].file {
                Some(file) => file,
                none => none.insert(File::new(&encoder)?),
            };
            self.parquet_bytes += file.append(group)?;
        }
        Ok(())
    }

    /// Encodes what is left and uploads the files.
    pub async fn upload(mut self) -> Result<Files> {
        if self.partitions.is_empty() {
            return Ok(Files::default());
        }
        if self.definition.partitions.is_empty() && !self.waiting.is_empty() {
            self.encode_whole()?;
        }
        self.finish_encoding(0).await?;
        let (encoder, batches, store) = (self.encoder()?, Arc::new(self.take_waiting()), &self.store);
        let upload = |partition: Partition| {
            let (encoder, batches, world, name) =
                (encoder.clone(), batches.clone(), store.world.clone(), store.world.uuid());
            let finished = store.world.compute(move || {
                let mut file = partition.file.map_or_else(|| File::new(&encoder), Ok)?;
                if !partition.rows.is_empty() {
                    file.append(encoder.encode(gather(&batches, &partition.rows)?)?)?;
                }
                file.finish(&partition.key, &encoder, name, &world)
            });
            async move {
                let (path, payload, add) = finished.await?;
                store.put(&path, payload).await.map(|()| add)
            }
        };
        Ok(Files(stream::iter(self.partitions).map(upload).buffered(PARALLEL_UPLOADS).try_collect().await?))
    }
}

/// One partition's rows, out of batches that mix many partitions.
fn gather(batches: &[RecordBatch], rows: &[(u32, u32)]) -> Result<Vec<RecordBatch>> {
    let (mut gathered, mut sources, mut places) = (Vec::new(), Vec::new(), Vec::new());
    let mut runs = rows.chunk_by(|a, b| a.0 == b.0).peekable();
    while let Some(run) = runs.next() {
        let batch = &batches[run[0].0 as usize];
        let whole = run.len() == batch.num_rows();
        if !whole {
            places.extend(run.iter().map(|(_, row)| (sources.len(), *row as usize)));
            sources.push(batch);
        }
        if !places.is_empty() && (whole || places.len() >= GATHERED_ROWS || runs.peek().is_none()) {
            gathered.push(interleave_record_batch(&sources, &places)?);
            sources.clear();
            places.clear();
        }
        gathered.extend(whole.then(|| batch.clone()));
    }
    Ok(gathered)
}
