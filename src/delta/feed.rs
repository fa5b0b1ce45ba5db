//! Writes the files of Delta's change data feed, and any others that a commit may have too many of to hold.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{RecordBatch, StringArray};
use arrow_schema::{Schema, SchemaRef};

use super::log::actions::{Add, ChangeFile};
use super::{Definition, FileWriter, Split, Store, WriterLimits};
use crate::model::arrow_fields;

pub const CHANGE_DATA: &str = "_change_data";

/// Uploads its files as they fill.
pub struct Outlet {
    writer: FileWriter,
    parts: (Store, Arc<Definition>, WriterLimits),
    files: Vec<Add>,
}

impl Outlet {
    pub fn new(store: Store, definition: Arc<Definition>, limits: WriterLimits) -> Self {
        let writer = FileWriter::new(store.clone(), definition.clone(), limits);
        Self { writer, parts: (store, definition, limits), files: Vec::new() }
    }

    pub async fn push(&mut self, rows: RecordBatch) -> Result<()> {
        let (store, definition, limits) = &self.parts;
        self.writer.push(Split::new(rows, definition)?).await?;
        if self.writer.is_full() {
            let next = FileWriter::new(store.clone(), definition.clone(), *limits);
            self.files.extend(std::mem::replace(&mut self.writer, next).upload().await?.0);
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Vec<Add>> {
        self.files.extend(self.writer.upload().await?.0);
        Ok(self.files)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChangeType {
    Insert,
    Delete,
    Preimage,
    Postimage,
}

pub struct Feed {
    outlet: Outlet,
    schema: SchemaRef,
}

impl Feed {
    /// `None` if the table has none.
    pub fn new(store: &Store, table: &Definition, limits: WriterLimits) -> Result<Option<Self>> {
        if !table.has_change_feed() {
            return Ok(None);
        }
        let definition = Arc::new(table.of_change_files());
        let schema = Arc::new(Schema::new(arrow_fields(&definition.columns)));
        Ok(Some(Self { outlet: Outlet::new(store.child(CHANGE_DATA)?, definition, limits), schema }))
    }

    /// The rows have the table's columns, and `kind` is given each one's index.
    pub async fn push(&mut self, rows: &RecordBatch, kind: impl Fn(usize) -> ChangeType + Send) -> Result<()> {
        let name = |row| match kind(row) {
            ChangeType::Insert => "insert",
            ChangeType::Delete => "delete",
            ChangeType::Preimage => "update_preimage",
            ChangeType::Postimage => "update_postimage",
        };
        let kinds = Arc::new(StringArray::from_iter_values((0..rows.num_rows()).map(name)));
        self.outlet.push(RecordBatch::try_new(self.schema.clone(), [rows.columns(), &[kinds]].concat())?).await
    }

    pub async fn finish(self) -> Result<Vec<ChangeFile>> {
        let file = |Add { path, partition_values, size, .. }| ChangeFile {
            path: format!("{CHANGE_DATA}/{path}"),
            partition_values,
            size,
            data_change: false,
        };
        Ok(self.outlet.finish().await?.into_iter().map(file).collect())
    }
}
