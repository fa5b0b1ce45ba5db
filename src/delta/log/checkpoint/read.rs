//! Reads a checkpoint in pieces. Its rows pass through JSON, so that one definition of the
//! actions serves the entries and every engine's flavour of checkpoint.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{Array, RecordBatch, StructArray, cast::AsArray};
use arrow_json::writer::{LineDelimited, WriterBuilder};
use arrow_schema::DataType;
use futures::TryStreamExt;
use parquet::arrow::ProjectionMask;

use crate::delta::log::Wanted;
use crate::delta::log::actions::{self, Action, object_path};
use crate::delta::log::listing::Checkpoint;
use crate::delta::parquet_file::{self, Access, Batches};
use crate::delta::store::Store;
use crate::model::UTC;

pub struct Reader {
    store: Store,
    wanted: Wanted,
    files: VecDeque<(String, Option<u64>)>,
    current: Option<(String, Batches)>,
}

impl Reader {
    pub fn new(store: Store, checkpoint: &Checkpoint, wanted: Wanted) -> Self {
        Self { store, wanted, files: checkpoint.files.iter().cloned().collect(), current: None }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<Action>>> {
        let mut actions = loop {
            if let Some((path, batches)) = &mut self.current {
                let damaged = || format!("cannot read the checkpoint {}/{path}", self.store.name());
                if let Some(batch) = batches.try_next().await.with_context(damaged)? {
                    break to_actions(batch).with_context(damaged)?;
                }
            }
            let Some((path, size)) = self.files.pop_front() else { return Ok(None) };
            if path.ends_with(".json") {
                self.current = None;
                break actions::parse(&self.store.read(&path).await?)
                    .with_context(|| format!("{}/{path} is damaged", self.store.name()))?;
            }
            self.current = Some((path.clone(), self.open(&path, size).await?));
        };
        for action in &mut actions {
            if let Some(sidecar) = action.sidecar.take().filter(|_| self.wanted != Wanted::State) {
                let name = object_path(sidecar.path.rsplit('/').next().unwrap_or_default());
                self.files.push_back((format!("_delta_log/_sidecars/{name}"), Some(sidecar.size_in_bytes)));
            }
            if let Some(add) = &mut action.add {
                let parsed = add.stats_parsed.take();
                add.stats = add.stats.take().or_else(|| Some(parsed?.get().to_owned()));
                // Some versions of delta-rs wrote an empty vector for none.
                add.deletion_vector.take_if(|vector| vector.storage_type.is_empty());
            }
        }
        Ok(Some(actions))
    }

    async fn open(&mut self, path: &str, size: Option<u64>) -> Result<Batches> {
        let builder = parquet_file::open(&self.store, path, size, Access::All).await?;
        let wanted = |path: &[String]| match (path[0].as_str(), path.get(1).map(String::as_str)) {
            ("protocol" | "metaData" | "txn", _) => self.wanted != Wanted::Files,
            ("add", Some("partitionValues_parsed")) | ("remove", Some("stats" | "stats_parsed")) => false,
            ("add" | "sidecar", _) => self.wanted != Wanted::State,
            ("remove" | "domainMetadata", _) => self.wanted == Wanted::Everything,
            _ => false,
        };
        let schema = builder.parquet_schema();
        let leaves = (0..schema.num_columns()).filter(|leaf| wanted(schema.column(*leaf).path().parts()));
        let mask = ProjectionMask::leaves(schema, leaves);
        Ok(builder.with_projection(mask).with_batch_size(super::BATCH_ROWS).build()?)
    }
}

fn to_actions(batch: RecordBatch) -> Result<Vec<Action>> {
    if batch.columns().iter().all(|column| column.null_count() == column.len()) {
        return Ok(Vec::new());
    }
    let rows = StructArray::from(batch);
    let rows = arrow_cast::cast(&rows, &with_utc(rows.data_type()))?;
    let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
    writer.write(&rows.as_struct().into())?;
    actions::parse(&writer.into_inner())
}

/// Parsed statistics name their zone, and printing a named zone needs a zone database.
fn with_utc(kind: &DataType) -> DataType {
    match kind {
        DataType::Timestamp(unit, Some(_)) => DataType::Timestamp(*unit, Some(UTC.into())),
        DataType::Struct(fields) => DataType::Struct(
            fields
                .iter()
                .map(|field| Arc::new(field.as_ref().clone().with_data_type(with_utc(field.data_type()))))
                .collect(),
        ),
        other => other.clone(),
    }
}
