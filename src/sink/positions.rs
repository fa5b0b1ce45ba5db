//! How far each table has come, and what its next commit must record.
//!
//! Reading resumes from the root's positions. With many tables, the root is committed after all the others, so a
//! table that is new, or has long been idle, needs no position for its messages to be read again.

use std::sync::Arc;

use anyhow::Result;
use futures::future::BoxFuture;
use xxhash_rust::xxh3::xxh3_64;

use super::writer::TableWriter;
use crate::format::Events;
use crate::model::{AppId, Positions, Progress, RoutedField, SourceId, TableField};

/// Gives those of a table's positions that still mean what they did. The second argument is the root's.
pub type PositionCheck = Arc<dyn Fn(&Positions, &Positions) -> BoxFuture<'static, Result<Positions>> + Send + Sync>;

/// Every commit of a redrive moves it, so that two redrives cannot land one letter.
pub const REDRIVE_FENCE: AppId = AppId::Table(TableField::Redrives);

impl TableWriter {
    /// Takes up from what the table says.
    pub async fn align(&mut self, check: &PositionCheck, root: &Positions) -> Result<()> {
        self.check_not_behind(root).await?;
        self.seen = self.table.positions().clone();
        self.covered = check(&self.seen, root).await?;
        Ok(())
    }

    /// What a routed table records with these events.
    pub fn progress_of(&self, events: &Events) -> Progress {
        let mut progress = receipts_of(events);
        if !progress.letters.is_empty() {
            progress.positions.insert(REDRIVE_FENCE, self.seen.get(&REDRIVE_FENCE).map_or(1, |fence| fence + 1));
            return progress;
        }
        // A renamed file's position moves to its new name, before a new file takes the old one.
        let renamed = self.covered.iter().filter(|(key, value)| self.seen.get(*key) != Some(value));
        progress.positions.extend(renamed.map(|(key, value)| (key.clone(), *value)));
        let mut last = None;
        for event in events.iter().filter(|event| {
            !event.is_reread && last.replace(Arc::as_ptr(&event.batch)) != Some(Arc::as_ptr(&event.batch))
        }) {
            progress.positions.extend(event.batch.positions.clone());
        }
        progress
    }

    /// The `txn` actions by which the root knows a routed table: a hash of its id, and its version.
    fn ids_in_root(&self) -> Option<[AppId; 2]> {
        let (pipeline, folder) = (Arc::<str>::from(&*self.options.name), self.folder.as_ref()?);
        let id = |field| AppId::Source(pipeline.clone(), SourceId::Routed(folder.clone(), field));
        Some([RoutedField::Id, RoutedField::Version].map(id))
    }

    fn state(&self) -> Option<[i64; 2]> {
        Some([xxh3_64(self.table.definition()?.id().as_bytes()) as i64, self.table.version()?.0 as i64])
    }

    /// What the root is to record of this table.
    pub fn entry_in_root(&self) -> Positions {
        self.ids_in_root().into_iter().flatten().zip(self.state().into_iter().flatten()).collect()
    }

    /// Whether this is the table that the root knows, with all of its versions. `None` if the root knows none.
    pub fn matches_root(&self, root: &Positions) -> Option<bool> {
        let [id, version] = self.ids_in_root()?.map(|id| root.get(&id).copied());
        let (id, version) = id.zip(version)?;
        Some(self.state().is_some_and(|[own_id, own_version]| own_id == id && own_version >= version))
    }

    /// Reading resumes from the root, so what a routed table has lost is not read again.
    async fn check_not_behind(&mut self, root: &Positions) -> Result<()> {
        if self.matches_root(root) == Some(false) {
            self.table.refresh().await?;
        }
        if self.matches_root(root) != Some(false) {
            return Ok(());
        }
        let what = format!(
            "{} has been deleted, replaced or put back to an earlier state, and its rows will not be read again; \
             restore it, or delete the _pipelines table as well to read the source from its start",
            self.table.name()
        );
        self.options.on_data_loss.report(&what, "go on with only its new rows")
    }
}

/// The messages or dead letters that these events came in, each once.
pub fn receipts_of(events: &Events) -> Progress {
    let mut progress = Progress::default();
    events.iter().all(|event| progress.add_receipt(&event.batch, event.message()));
    progress
}
