//! Writes a checkpoint from the one before it and the entries since, a few rows at a time.
//!
//! Every remove comes before the first add. Trino builds its next checkpoint by path alone, in row order, so a
//! masked file's old remove after its add would drop the file.

use std::io::{BufRead, BufReader, BufWriter, IntoInnerError, Seek};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};
use foldhash::HashMap;
use object_store::MultipartUpload;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use tempfile::SpooledTempFile;
use xxhash_rust::xxh3::xxh3_128;

use super::BATCH_ROWS;
use crate::delta::disk_failure;
use crate::delta::log::actions::{Action, DeletionVector};
use crate::delta::log::listing::Checkpoint;
use crate::delta::log::{Log, Version, Wanted};
use crate::delta::store::{Creation, Store};
use crate::model::{Column, Type, arrow_fields};
use crate::runtime::Backoff;

/// A larger checkpoint is uploaded in parts of this size, each of which is a billed request.
const PART_BYTES: usize = 32 << 20;
/// The compressed adds that wait in memory. More go to a temporary file.
const DEFERRED_BYTES: usize = 8 << 20;

/// The checkpoint, and how many actions it holds.
pub async fn write(log: &Log, version: Version, gone: &(dyn Fn(&str) -> bool + Sync)) -> Result<(Checkpoint, u64)> {
    let store = &log.store;
    let path = format!("_delta_log/{:020}.checkpoint.parquet", version.0);
    let retention =
        log.definition.as_ref().and_then(|definition| definition.file_retention().ok()).unwrap_or(Duration::MAX);
    let mut tombstones =
        Tombstones { expired: store.world.now().before(retention).millis(), kept_until: HashMap::default() };
    let (mut output, mut adds, mut count) = (Output::new(&log.store, &path)?, DeferredAdds::new()?, 0);
    let mut rows = arrow_json::ReaderBuilder::new(schema()).with_batch_size(BATCH_ROWS).build_decoder()?;
    let mut replay = log.replay(Some(version), Wanted::Everything);
    while let Some(mut actions) = replay.next().await? {
        actions.retain_mut(|action| action.remove.as_ref().is_none_or(|it| !gone(&it.path)) && tombstones.keep(action));
        count += actions.len() as u64;
        actions.extract_if(.., |action| action.add.is_some()).try_for_each(|add| adds.push(&add))?;
        rows.serialize(&actions)?;
        if rows.len() >= BATCH_ROWS {
            output.write(rows.flush()?).await?;
        }
    }
    output.write(rows.flush()?).await?;
    for batch in adds.into_batches()? {
        output.write(Some(batch?)).await?;
    }
    let size = output.finish().await?;
    Ok((Checkpoint { version, files: vec![(path, Some(size))] }, count))
}

/// The adds, kept until every remove is written. Replaying the log twice would double the requests.
struct DeferredAdds(BufWriter<zstd::Encoder<'static, SpooledTempFile>>);

impl DeferredAdds {
    fn new() -> Result<Self> {
        Ok(Self(BufWriter::new(zstd::Encoder::new(SpooledTempFile::new(DEFERRED_BYTES), 1)?)))
    }

    fn push(&mut self, add: &Action) -> Result<()> {
        serde_json::to_writer(&mut self.0, add).with_context(disk_failure)
    }

    fn into_batches(self) -> Result<arrow_json::Reader<impl BufRead>> {
        let encoder = self.0.into_inner().map_err(IntoInnerError::into_error);
        let mut file = encoder.and_then(zstd::Encoder::finish).with_context(disk_failure)?;
        file.rewind()?;
        let json = BufReader::new(zstd::Decoder::new(file)?);
        Ok(arrow_json::ReaderBuilder::new(schema()).with_batch_size(BATCH_ROWS).build(json)?)
    }
}

/// The checkpoint's Parquet file, which is uploaded as it grows.
struct Output<'a> {
    store: &'a Store,
    path: &'a str,
    writer: ArrowWriter<Vec<u8>>,
    upload: Option<Box<dyn MultipartUpload>>,
}

impl<'a> Output<'a> {
    fn new(store: &'a Store, path: &'a str) -> Result<Self> {
        let properties =
            WriterProperties::builder().set_compression(Compression::SNAPPY).set_max_row_group_bytes(Some(8 << 20));
        let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        Ok(Self {
            store,
            path,
            writer: ArrowWriter::try_new_with_options(Vec::new(), schema(), options)?,
            upload: None,
        })
    }

    async fn write(&mut self, rows: Option<RecordBatch>) -> Result<()> {
        rows.iter().try_for_each(|batch| self.writer.write(batch))?;
        if self.writer.inner().len() >= PART_BYTES {
            let upload = match &mut self.upload {
                Some(upload) => upload,
                none => none.insert(self.store.start_multipart(self.path).await?),
            };
            upload.put_part(std::mem::take(self.writer.inner_mut()).into()).await?;
        }
        Ok(())
    }

    /// The size of the checkpoint in the store. Another writer's is left alone, since a reader may be halfway
    /// through it.
    async fn finish(self) -> Result<u64> {
        let Self { store, path, mut writer, upload } = self;
        writer.finish()?;
        let size = writer.bytes_written() as u64;
        let rest = bytes::Bytes::from(std::mem::take(writer.inner_mut()));
        if let Some(mut upload) = upload {
            upload.put_part(rest.into()).await?;
            // The store takes no condition on this kind of upload.
            return Ok(match store.head(path).await? {
                Some(found) => upload.abort().await.map(|()| found.size)?,
                None => upload.complete().await.map(|_| size)?,
            });
        }
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
        for attempt in 1.. {
            if let Creation::Created(_) = store.create(path, rest.clone().into()).await? {
                break;
            }
            if let Some(found) = store.head(path).await? {
                return Ok(found.size);
            }
            ensure!(attempt < 8, "the store keeps failing to write {path}");
            backoff.wait(&store.world).await;
        }
        Ok(size)
    }
}

/// A tombstone only keeps a vacuum from its files. Each upsert leaves one for every file that it
/// masks rows in, so those that protect nothing for longer than another are left out.
struct Tombstones {
    expired: i64,
    /// By path's hash, for the files of actions with a deletion vector.
    kept_until: HashMap<u128, i64>,
}

impl Tombstones {
    /// False if both files were protected for as long already.
    fn protect(&mut self, path: &str, vector: &DeletionVector, until: i64) -> bool {
        let extend = |name: &str| {
            let known = self.kept_until.entry(xxh3_128(name.as_bytes())).or_insert(i64::MIN);
            std::mem::replace(known, until.max(*known)) < until
        };
        [path, &vector.path_or_inline_dv].map(extend).contains(&true)
    }

    fn keep(&mut self, action: &mut Action) -> bool {
        if let Some(add) = &mut action.add {
            add.data_change = false;
            add.deletion_vector.iter().for_each(|vector| _ = self.protect(&add.path, vector, i64::MAX));
        }
        if let Some(remove) = &mut action.remove {
            remove.data_change = false;
            let time = remove.deletion_timestamp.unwrap_or(0);
            return time > self.expired
                && remove.deletion_vector.as_ref().is_none_or(|vector| self.protect(&remove.path, vector, time));
        }
        !action.domain_metadata.as_ref().is_some_and(|domain| domain.removed)
    }
}

fn schema() -> SchemaRef {
    use Type::{Boolean, Integer, Long, String};
    let group = |fields: &[(&str, Type)]| {
        Type::Struct(fields.iter().map(|(name, kind)| Column::new(*name, kind.clone())).collect())
    };
    let (map, list) = (|| Type::map(String, String), || Type::array(String));
    let vector = || {
        group(&[
            ("storageType", String),
            ("pathOrInlineDv", String),
            ("offset", Integer),
            ("sizeInBytes", Integer),
            ("cardinality", Long),
        ])
    };
    let txn = group(&[("appId", String), ("version", Long), ("lastUpdated", Long)]);
    let add = group(&[
        ("path", String),
        ("partitionValues", map()),
        ("size", Long),
        ("modificationTime", Long),
        ("dataChange", Boolean),
        ("stats", String),
        ("tags", map()),
        ("deletionVector", vector()),
        ("clusteringProvider", String),
    ]);
    let remove = group(&[
        ("path", String),
        ("deletionTimestamp", Long),
        ("dataChange", Boolean),
        ("extendedFileMetadata", Boolean),
        ("partitionValues", map()),
        ("size", Long),
        ("deletionVector", vector()),
    ]);
    let metadata = group(&[
        ("id", String),
        ("name", String),
        ("description", String),
        ("format", group(&[("provider", String), ("options", map())])),
        ("schemaString", String),
        ("partitionColumns", list()),
        ("configuration", map()),
        ("createdTime", Long),
    ]);
    let protocol = group(&[
        ("minReaderVersion", Integer),
        ("minWriterVersion", Integer),
        ("readerFeatures", list()),
        ("writerFeatures", list()),
    ]);
    let domain = group(&[("domain", String), ("configuration", String), ("removed", Boolean)]);
    let row = group(&[
        ("txn", txn),
        ("add", add),
        ("remove", remove),
        ("metaData", metadata),
        ("protocol", protocol),
        ("domainMetadata", domain),
    ]);
    Arc::new(Schema::new(arrow_fields(row.children())))
}
