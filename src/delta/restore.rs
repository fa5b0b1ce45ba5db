//! Puts a table back to an earlier version, with all of the state that went with its rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};

use super::log::ABSENT;
use super::log::actions::{Add, object_path};
use super::{
    ChangeType, CommitOutcome, Feed, Log, Proposal, Scan, Table, Version, WriterLimits, catalog_path, ledger, markers,
};
use crate::model::{AppId, DatabaseField, SourceId, TableField, Timestamp};

const PARALLEL_HEADS: usize = 32;
const FEED_LIMITS: WriterLimits = WriterLimits { arrow_bytes: 32 << 20, held_bytes: 64 << 20, parquet_bytes: 64 << 20 };

/// A restore that has been found possible.
pub struct Restoration {
    table: Table,
    proposal: Proposal,
    /// The live files that it takes out.
    removed: Vec<Add>,
}

/// Clocks, counters that fence writers, and the chains of notes that have been published only go on.
fn goes_on(id: &AppId, was_there: bool) -> bool {
    use TableField::{
        Arrival, MessagesSentUpTo, MessagesTime, OptimizeAt, OptimizeEvery, Redrives, Sequence, Trino, Turn, VacuumAt,
        VacuumEvery,
    };
    match id {
        AppId::Table(Arrival | MessagesSentUpTo | MessagesTime | Redrives | Sequence | Trino | Turn) => true,
        AppId::Table(OptimizeAt | OptimizeEvery | VacuumAt | VacuumEvery) => true,
        AppId::DeadLetters(_) | AppId::Published(_) | AppId::Source(_, SourceId::Routed(..)) => true,
        // A history that had not begun begins again with the rows that there are.
        AppId::History(_) => was_there,
        _ => false,
    }
}

impl Table {
    /// `then` is this table at an earlier version, or `None` for before it had any.
    pub async fn plan_restore(self, then: Option<&Self>) -> Result<Restoration> {
        let mut restoration = self.plan_files(then).await?;
        let Restoration { table, proposal, .. } = &mut restoration;
        let (now, before) = (table.positions(), then.map(Self::positions).cloned().unwrap_or_default());
        let ids = now.keys().chain(before.keys());
        let moved = ids.filter(|id| now.get(id) != before.get(id) && !goes_on(id, before.contains_key(id)));
        proposal.stamp(moved.map(|id| (id.clone(), before.get(id).copied().unwrap_or(ABSENT))));
        let to = then.and_then(Self::version).map_or(-1, |version| version.0 as i64);
        proposal.stamp([(AppId::Restored(Version::after(table.version()).0), to)]);
        if let Some(then) = then {
            then.check_present(then.state_files().await?).await?;
        }
        Ok(restoration)
    }

    /// For dead letters or a history: to when it had the notes of its main tables up to these versions, by their ids.
    pub async fn plan_restore_beside(self, mains: &BTreeMap<&str, i64>, time: Timestamp) -> Result<Restoration> {
        let is_early = |side: &Self| {
            let published = |id: &str| side.positions().get(&AppId::Published(id.into())).copied().unwrap_or(-1);
            mains.iter().all(|(id, version)| published(id) <= *version)
                && side.stored(TableField::RestoredAt) <= Some(time.millis())
        };
        let holds = async |version| {
            Ok(Log::open_at(self.store().clone(), version).await?.map(Self::of).is_none_or(|it| is_early(&it)))
        };
        let then = match self.last_version(holds).await? {
            Some(version) => Some(self.at(version).await?),
            None => None,
        };
        for (id, version) in self.positions() {
            let is_others = matches!(id, AppId::Published(table) if !mains.contains_key(&**table) && *version >= 0);
            ensure!(
                !is_others || then.as_ref().and_then(|then| then.positions().get(id)) == Some(version),
                "another table has written to {} since, so that cannot be put back with this one",
                self.name()
            );
        }
        let now = self.world().now().millis();
        let mut restoration = self.plan_files(then.as_ref()).await?;
        restoration.proposal.stamp([(TableField::RestoredAt, now)]);
        Ok(restoration)
    }

    async fn plan_files(self, then: Option<&Self>) -> Result<Restoration> {
        let (mut proposal, mut live) = (self.propose_upkeep("RESTORE")?, BTreeMap::new());
        self.existing()?.check_upsertable()?;
        self.log.for_each_file(|file| drop(live.insert(file.identity(), file))).await?;
        if let Some(then) = then {
            let keep = |file: Add| {
                if live.remove(&file.identity()).is_none() {
                    proposal.adds.push(Add { data_change: true, ..file });
                }
            };
            then.log.for_each_file(keep).await?;
            let mut paths = Vec::new();
            for file in &proposal.adds {
                paths.push(object_path(&file.path));
                paths.extend(file.deletion_vector.as_ref().map(|vector| vector.file()).transpose()?.flatten());
            }
            then.check_present(paths).await?;
            proposal.definition = Arc::new(self.existing()?.put_back_to(then.existing()?)?);
        }
        let now = self.world().now().millis();
        (proposal.removes, proposal.is_exclusive) = (live.values().map(|file| file.removal(now)).collect(), true);
        Ok(Restoration { table: self, proposal, removed: live.into_values().collect() })
    }

    /// The files that its positions name.
    async fn state_files(&self) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        for (id, number) in self.positions().iter().filter(|(_, number)| **number != 0) {
            match id {
                AppId::Source(_, SourceId::Ledger) => paths.extend(ledger::paths_of(self.store(), *number).await?),
                AppId::Source(_, SourceId::Database(DatabaseField::Catalog)) if self.is_root() => {
                    paths.push(catalog_path(*number))
                }
                AppId::Table(TableField::MarkersSegment)
                    if markers::read_segment(self.store(), *number).await?.is_none() =>
                {
                    paths.push(markers::segment_path(*number))
                }
                _ => {}
            }
        }
        Ok(paths)
    }

    fn is_root(&self) -> bool {
        self.positions().keys().any(|id| matches!(id, AppId::Source(_, SourceId::Routed(..))))
    }

    async fn check_present(&self, paths: Vec<String>) -> Result<()> {
        let look = |path: String| async move { anyhow::Ok(self.store().head(&path).await?.is_none().then_some(path)) };
        let mut found = stream::iter(paths).map(look).buffered(PARALLEL_HEADS);
        while let Some(missing) = found.try_next().await? {
            if let Some((path, version)) = missing.zip(self.version()) {
                bail!(
                    "version {version} of {} needs {path}, which a vacuum or an erasure has deleted; choose a later version",
                    self.name()
                );
            }
        }
        Ok(())
    }
}

impl Restoration {
    /// How many files come back, and how many go.
    pub fn files(&self) -> (u64, u64) {
        (self.proposal.adds.len() as u64, self.removed.len() as u64)
    }

    pub async fn commit(self) -> Result<Table> {
        let Self { mut table, mut proposal, removed } = self;
        let (store, definition) = (table.store().clone(), proposal.definition.clone());
        // With other columns, readers take the feed from the files that come and go.
        if let Some(mut feed) = Feed::new(&store, &definition, FEED_LIMITS)?
            && table.existing()?.same_layout(&definition)
        {
            for (files, kind) in [(removed, ChangeType::Delete), (proposal.adds.clone(), ChangeType::Insert)] {
                let mut scan = Scan::new(&store, definition.clone(), files.into_iter().map(|it| (it, None)).collect());
                while let Some(rows) = scan.next().await? {
                    feed.push(&rows, |_| kind).await?;
                }
            }
            proposal.feed = feed.finish().await?;
        }
        ensure!(
            matches!(table.commit(&proposal).await?, CommitOutcome::Committed(_)),
            "{} is being written to; stop its pipelines, and run the restore again",
            table.name()
        );
        Ok(table)
    }
}
