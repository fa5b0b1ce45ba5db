//! Large files of one partition at a time, written through local disk so that their size costs no memory.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::RecordBatch;

use super::file::{Encoder, File};
use super::partition::{Key, Split};
use crate::delta::log::actions::Add;
use crate::delta::{Definition, disk_failure};
use crate::runtime::World;

/// A file that is ready to upload.
pub struct Spooled {
    pub path: String,
    pub bytes: std::fs::File,
    pub add: Add,
    pub rows: u64,
}

struct Open {
    file: File,
    bytes: std::fs::File,
    size: usize,
    rows: u64,
}

pub struct Spool {
    definition: Arc<Definition>,
    world: World,
    file_bytes: usize,
    group_bytes: usize,
    partition: Key,
    encoder: Option<Encoder>,
    waiting: Vec<RecordBatch>,
    waiting_bytes: usize,
    open: Option<Open>,
    pub finished: Vec<Spooled>,
}

impl Spool {
    /// A file is closed at `file_bytes` of Parquet, and a row group at `group_bytes` of Arrow.
    pub fn new(definition: Arc<Definition>, world: World, file_bytes: usize, group_bytes: usize) -> Self {
        let (partition, waiting, finished) = Default::default();
        Self {
            definition,
            world,
            file_bytes,
            group_bytes,
            partition,
            encoder: None,
            waiting,
            waiting_bytes: 0,
            open: None,
            finished,
        }
    }

    /// For rows that are in order of their partitions.
    pub fn push_mixed(&mut self, rows: RecordBatch) -> Result<()> {
        let groups = Split::new(rows.clone(), &self.definition)?.groups;
        if groups.is_empty() {
            return self.push(rows);
        }
        for (partition, own) in groups {
            if partition != self.partition {
                self.close()?;
            }
            self.push(rows.slice(own[0] as usize, own.len()))?;
        }
        Ok(())
    }

    pub fn push(&mut self, rows: RecordBatch) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        if self.open.is_none() && self.waiting.is_empty() {
            self.partition =
                Split::new(rows.slice(0, 1), &self.definition)?.groups.pop().map(|(key, _)| key).unwrap_or_default();
        }
        let rows = self.definition.stored_of(&rows)?;
        self.waiting_bytes += rows.get_array_memory_size();
        self.waiting.push(rows);
        if self.waiting_bytes >= self.group_bytes.min(self.file_bytes) {
            self.encode()?;
        }
        if self.open.as_ref().is_some_and(|open| open.size >= self.file_bytes) {
            self.close()?;
        }
        Ok(())
    }

    fn encode(&mut self) -> Result<()> {
        let (batches, _) = (std::mem::take(&mut self.waiting), std::mem::take(&mut self.waiting_bytes));
        let Some(sample) = batches.iter().max_by_key(|batch| batch.num_rows()) else { return Ok(()) };
        let encoder = match &mut self.encoder {
            Some(encoder) => encoder,
            none => none.insert(Encoder::new(self.definition.clone(), sample)?),
        };
        let open = match &mut self.open {
            Some(open) => open,
            none => none.insert(Open {
                file: File::new(encoder)?,
                bytes: tempfile::tempfile().with_context(disk_failure)?,
                size: 0,
                rows: 0,
            }),
        };
        open.rows += batches.iter().map(|batch| batch.num_rows() as u64).sum::<u64>();
        open.size += open.file.append(encoder.encode(batches)?)?;
        open.file.take_pieces().iter().try_for_each(|piece| open.bytes.write_all(piece)).with_context(disk_failure)
    }

    /// Finishes the file that is being written.
    pub fn close(&mut self) -> Result<()> {
        self.encode()?;
        let (Some(Open { file, mut bytes, rows, .. }), Some(encoder)) = (self.open.take(), &self.encoder) else {
            return Ok(());
        };
        let (path, footer, add) = file.finish(&self.partition, encoder, self.world.uuid(), &self.world)?;
        footer.iter().try_for_each(|piece| bytes.write_all(piece)).with_context(disk_failure)?;
        self.finished.push(Spooled { path, add: Add { size: bytes.metadata()?.len(), ..add }, bytes, rows });
        Ok(())
    }
}
