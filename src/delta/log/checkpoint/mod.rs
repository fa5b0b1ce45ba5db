//! Checkpoints: reading every kind, and writing the classic kind, which every table allows.

mod read;
mod write;

use anyhow::Result;

pub use self::read::Reader;
use super::listing::{LAST_CHECKPOINT, LastCheckpoint};
use super::{Log, Version};

/// The actions that are read or written at a time. Each takes some kilobytes on its way through JSON.
const BATCH_ROWS: usize = 256;

impl Log {
    /// The last multiple of the table's interval, whichever writer took that version.
    pub fn due_checkpoint(&self) -> Option<Version> {
        let (version, interval) = (self.version?, self.definition.as_ref()?.checkpoint_interval());
        Some(Version(version.0 / interval * interval))
            .filter(|due| due.0 > 0 && version >= self.checkpoint_after && !self.has_checkpoint(*due))
    }

    /// A failure costs readers time and loses nothing, so it is only reported.
    pub async fn with_checkpoint(mut self, due: Version) -> Self {
        if let Err(error) = self.checkpoint(due).await {
            tracing::warn!("cannot write a checkpoint for {}, and will try again: {error:#}", self.store.name());
            // Clean-up may have taken the files that the checkpoint was to be built from.
            if let Ok(reopened) = Self::open(self.store.clone()).await {
                self.checkpoint = reopened.checkpoint.or(self.checkpoint.take());
            }
            let interval = self.definition.as_ref().map_or(1, |definition| definition.checkpoint_interval());
            self.checkpoint_after = Version(Version::after(self.version).0 + interval / 10);
        }
        self
    }

    pub fn adopt_checkpoint(&mut self, other: Self) {
        if self.definition.as_ref().map(|definition| definition.id())
            != other.definition.as_ref().map(|definition| definition.id())
        {
            return;
        }
        self.checkpoint_after = other.checkpoint_after;
        if let Some(found) =
            other.checkpoint.filter(|found| Some(found.version) <= self.version && !self.has_checkpoint(found.version))
        {
            self.entries = self.entries.split_off(&found.version);
            self.cached_bytes = self.entries.values().map(|bytes| bytes.len()).sum();
            self.checkpoint = Some(found);
        }
    }

    fn has_checkpoint(&self, version: Version) -> bool {
        self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.version >= version)
    }

    async fn checkpoint(&mut self, due: Version) -> Result<()> {
        match LastCheckpoint::read(&self.store).await? {
            Some(hint) if !self.has_checkpoint(hint.version) => self.checkpoint = Some(hint.checkpoint()),
            _ => {}
        }
        if !self.has_checkpoint(due) {
            self.checkpoint_without(due, &|_| false).await?;
        }
        Ok(())
    }

    /// It has no `remove` for the files whose paths are `gone`.
    pub async fn checkpoint_without(&mut self, version: Version, gone: &(dyn Fn(&str) -> bool + Sync)) -> Result<()> {
        let (checkpoint, size) = write::write(self, version, gone).await?;
        let hint = LastCheckpoint { version, size, parts: None, v2_checkpoint: None };
        self.store.put(LAST_CHECKPOINT, serde_json::to_vec(&hint)?.into()).await?;
        self.checkpoint = Some(checkpoint);
        Ok(())
    }
}
