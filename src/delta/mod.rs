//! Delta tables: their log and their files.
//!
//! The table is the only state. Positions travel in the same commit as their rows, a commit is one
//! conditional PUT, and no file is deleted while a commit that names it may have succeeded.

mod commit;
mod commits;
mod definition;
mod feed;
mod landed;
mod ledger;
pub mod log;
pub mod markers;
pub mod mask;
pub mod parquet_file;
pub mod read;
mod restore;
mod skipping;
mod store;
mod upkeep;
mod write;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tokio::task::JoinSet;

pub use self::commit::{CommitOutcome, Files, Proposal, Stale};
pub use self::commits::Commit;
pub use self::definition::Definition;
pub use self::feed::{ChangeType, Feed, Outlet};
pub use self::landed::IdsToCheck;
use self::landed::LandedIds;
pub use self::ledger::{Ledger, LedgerChange};
use self::log::Log;
pub use self::log::Version;
pub use self::read::Scan;
use self::store::Creation;

#[cfg(test)]
pub use self::store::transient;
pub use self::store::{Aws, Cache, Location, Storage, Store, StoredObject, Unreadable, mistyped_url};
pub use self::upkeep::{
    Chore, Effort, Packing, RescuedRows, Retention, Revision, Rewrite, Rewritten, Search, Statistics,
};
pub use self::write::{FileWriter, Split, WriterLimits};
use crate::model::{OnDataLoss, Positions, TableField};
use crate::runtime::World;

/// Where ids, markers and deleted rows are kept. No engine's vacuum enters the log's folder, and a name that
/// sorts before the digits is passed over by readers' listings.
pub const NOTES: &str = "_delta_log/.alluvium";
const FORMAT_1_NOTES: &str = "_alluvium";

/// Where a database's source keeps what it knows of the tables that it reads.
pub fn catalog_path(id: i64) -> String {
    format!("{NOTES}/catalog-{id:016x}.json.zst")
}
pub struct Table {
    pub log: Log,
    /// Above zero while other writers have been met lately.
    recent_conflicts: u8,
    landed: LandedIds,
    /// As it was when last needed.
    ledger: Ledger,
    /// The last request for a turn that has been waited for.
    turn_given: i64,
    /// Gives the log that it wrote the checkpoint from.
    checkpointing: JoinSet<Log>,
}

impl Table {
    /// The table need not exist. The first commit creates it.
    pub async fn open(store: Store) -> Result<Self> {
        Log::open(store).await.map(Self::of)
    }

    /// A new table with another's columns, keys and options.
    pub async fn create_like(store: Store, other: &Definition) -> Result<Self> {
        let mut table = Self::open(store).await?;
        let proposal = table.propose(Arc::new(other.clone().with_change_feed(false)), "");
        table.commit(&proposal).await.map(|_| table)
    }

    fn of(log: Log) -> Self {
        Self {
            log,
            recent_conflicts: 0,
            landed: LandedIds::default(),
            ledger: Ledger::default(),
            turn_given: 0,
            checkpointing: JoinSet::new(),
        }
    }

    /// Another writer that starts from what this one knows.
    pub fn fork(&self) -> Self {
        Self::of(self.log.clone())
    }

    pub async fn open_to_write(store: Store) -> Result<Self> {
        let table = Self::open(store).await?;
        if let Some(definition) = table.definition() {
            definition.check_writable().with_context(|| format!("cannot write to {}", table.name()))?;
        }
        Ok(table)
    }

    pub fn name(&self) -> &str {
        self.log.store.name()
    }

    pub fn store(&self) -> &Store {
        &self.log.store
    }

    pub fn world(&self) -> &World {
        &self.log.store.world
    }

    pub fn version(&self) -> Option<Version> {
        self.log.version
    }

    pub fn definition(&self) -> Option<&Arc<Definition>> {
        self.log.definition.as_ref()
    }

    /// The definition, unless the columns and the partitioning are still to be chosen.
    pub fn layout(&self) -> Option<&Arc<Definition>> {
        self.definition().filter(|definition| !definition.is_blank())
    }

    /// Takes in what other writers have committed.
    pub async fn refresh(&mut self) -> Result<()> {
        self.log.confirm().await?;
        self.log.catch_up().await.map(drop)
    }

    /// Reads what other engines have done since a pipeline last committed, and warns of a RESTORE.
    pub async fn look_for_other_engines(&mut self) -> Result<()> {
        self.log.look_behind_checkpoint().await.map(|()| self.warn_of_restore())
    }

    fn warn_of_restore(&mut self) {
        if let Some(version) = self.log.visits.restore.take() {
            tracing::warn!(
                "another engine's RESTORE made version {version} of {}, and left the positions as they were, so the sources \
                 are not read again for the rows that it took out; to read them again, use a new --name, with --from on a stream",
                self.name()
            );
        }
    }

    pub fn is_written_by_trino(&self) -> bool {
        self.log.visits.has_trino || self.stored(TableField::Trino).is_some()
    }

    pub async fn has_files(&self) -> Result<bool> {
        let mut has_files = false;
        self.log.for_each_file(|_| has_files = true).await.map(|()| has_files)
    }

    /// Sets how many bytes of the log stay in memory.
    pub fn remember_entries(&mut self, memory: usize) {
        self.log.cache_limit = memory.min(log::CACHED_BYTES);
    }

    /// The definition of a table that must exist.
    pub fn existing(&self) -> Result<&Arc<Definition>> {
        self.definition().with_context(|| no_table(self.name()))
    }

    pub fn positions(&self) -> &Positions {
        self.log.positions()
    }

    pub async fn ledger(&mut self, pipeline: &Arc<str>) -> Result<&Ledger> {
        self.ledger.follow(&self.log.store, pipeline, self.log.positions()).await.map(|()| &self.ledger)
    }

    pub fn stored(&self, field: TableField) -> Option<i64> {
        self.positions().get(&field.into()).copied()
    }

    /// Sets how many bytes of message ids stay in memory, and what to do when older ones are gone.
    pub fn remember_messages(&mut self, memory: usize, on_data_loss: OnDataLoss) {
        (self.landed.memory, self.landed.on_data_loss) = (memory, on_data_loss);
    }

    /// Starts a checkpoint in the background, since its work grows with the table and a commit's must not.
    pub async fn checkpoint_if_due(&mut self) {
        let is_next_due = self
            .log
            .version
            .zip(self.definition())
            .is_some_and(|(version, definition)| version.0 % definition.checkpoint_interval() == 0);
        if is_next_due {
            self.finish_checkpoint().await;
        } else if let Some(Ok(log)) = self.checkpointing.try_join_next() {
            self.log.adopt_checkpoint(log);
        }
        if self.checkpointing.is_empty()
            && let Some(due) = self.log.due_checkpoint()
        {
            self.checkpointing.spawn(self.log.clone().with_checkpoint(due));
        }
    }

    pub async fn finish_checkpoint(&mut self) {
        if let Some(Ok(log)) = self.checkpointing.join_next().await {
            self.log.adopt_checkpoint(log);
        }
    }
}

/// Tests that a store can be written, and that it refuses to overwrite when told not to. Some S3
/// look-alikes ignore that, and would let two writers take one version.
pub async fn probe(store: &Store) -> Result<()> {
    store.check_folder("_delta_log")?;
    // Not in the log's folder, which would make a table of a path that has none.
    let path = format!("{FORMAT_1_NOTES}/check-{}", store.world.uuid());
    store.put(&path, "first".into()).await?;
    let second = store.create(&path, "second".into()).await;
    if let Err(error) = store.delete(&path).await {
        tracing::warn!("{error:#}; appending does not need to delete");
    }
    match second? {
        Creation::Uncertain => Ok(()),
        Creation::Created(_) => bail!(
            "the store of {} ignores If-None-Match, so commits could be lost; use one that honours it",
            store.name()
        ),
    }
}

pub fn disk_failure() -> &'static str {
    "cannot keep temporary files in $TMPDIR, or /tmp if that is not set; make room there, or name another folder in TMPDIR"
}

pub fn no_table(place: impl std::fmt::Display) -> String {
    format!("there is no Delta table at {place}; check the path, and give that of many tables with its placeholders")
}
