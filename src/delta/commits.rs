//! A table's past: its commits, and the table as each of them left it.

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use serde::Serialize;

use super::log::actions::{Action, Add, DeletionVector};
use super::log::txn::Txns;
use super::{Log, Table, Version};
use crate::model::{AppId, Timestamp};

#[derive(Serialize)]
pub struct Commit {
    pub version: Version,
    pub time: Option<Timestamp>,
    pub operation: String,
    /// `None` for Alluvium.
    pub engine: Option<String>,
    pub pipeline: Option<String>,
    /// Those of its new files. `None` if some file has no statistics.
    pub rows_written: Option<u64>,
    /// In the files that stay.
    pub rows_masked: u64,
    pub files_added: u64,
    pub files_removed: u64,
    pub dead_letters: u64,
    pub is_redrive: bool,
    pub changes_definition: bool,
    pub restored_to: Option<i64>,
}

impl Commit {
    fn of(version: Version, actions: &[Action]) -> Self {
        let mut txns = Txns::default();
        actions.iter().filter_map(|action| action.txn.clone()).for_each(|txn| _ = txns.read(txn));
        let info = actions.iter().find_map(|action| action.commit_info.as_deref());
        let (detail, note) = (|name| info?.details.get(name), info.and_then(|info| info.note.as_ref()));
        let text = |name| Some(detail(name)?.as_str()?.to_owned());
        let masked = |vector: &Option<DeletionVector>| vector.as_ref().map_or(0, |vector| vector.cardinality);
        let removes = actions.iter().flat_map(|action| &action.remove);
        let removed = HashMap::from_iter(removes.map(|it| (&it.path, masked(&it.deletion_vector))));
        let adds = actions.iter().filter_map(|action| action.add.as_deref());
        let (kept, new): (Vec<_>, Vec<_>) = adds.partition(|add| removed.contains_key(&add.path));
        let letters_note = note.and_then(|note| note.dead_letters.as_ref());
        let letters = letters_note.iter().flat_map(|side| &side.add);
        let millis = detail("timestamp").and_then(|it| it.as_i64()).or(new.first().map(|add| add.modification_time));
        let live = |add: &&Add| Some(add.rows()?.saturating_sub(masked(&add.deletion_vector)));
        Self {
            version,
            time: millis.map(|millis| Timestamp(millis.saturating_mul(1000))),
            operation: text("operation").unwrap_or_default(),
            engine: note.is_none().then(|| text("engineInfo").unwrap_or_else(|| "another engine".to_owned())),
            pipeline: note.map(|note| note.pipeline.clone()).filter(|name| !name.is_empty()),
            rows_written: new.iter().try_fold(0, |sum: u64, add| sum.checked_add(live(add)?)),
            rows_masked: kept.iter().map(|add| masked(&add.deletion_vector).saturating_sub(removed[&add.path])).sum(),
            files_added: new.len() as u64,
            files_removed: removed.len().saturating_sub(kept.len()) as u64,
            dead_letters: letters.filter_map(Add::rows).sum(),
            is_redrive: letters_note.is_some_and(|side| side.consumed.is_some()),
            changes_definition: actions.iter().any(|action| action.meta_data.is_some()),
            restored_to: txns.positions.get(&AppId::Restored(version.0)).copied(),
        }
    }
}

impl Table {
    /// `None` if it has been cleaned away.
    pub async fn commit_at(&self, version: Version) -> Result<Option<Commit>> {
        Ok(self.log.entry(version).await?.map(|actions| Commit::of(version, &actions)))
    }

    /// Only for reading.
    pub async fn at(&self, version: Version) -> Result<Self> {
        let (name, last) = (self.name(), self.existing().map(|_| self.version().unwrap_or(Version(0)))?);
        ensure!(version <= last, "{name} has no version {version} yet; its last is {last}");
        let log = Log::open_at(self.store().clone(), version).await?;
        log.map(Self::of)
            .with_context(|| format!("the log of {name} no longer has version {version}; choose a later one"))
    }

    /// The last version of which `holds` is true, given that it is true of all before that one.
    pub(super) async fn last_version(&self, holds: impl AsyncFn(Version) -> Result<bool>) -> Result<Option<Version>> {
        let (mut low, mut high) = (0, Version::after(self.version()).0);
        while low < high {
            let middle = low + (high - low) / 2;
            if holds(Version(middle)).await? { low = middle + 1 } else { high = middle }
        }
        Ok(low.checked_sub(1).map(Version))
    }

    /// `None` if the table is younger.
    pub async fn version_at(&self, time: Timestamp) -> Result<Option<Version>> {
        self.last_version(async |version| Ok(self.commit_at(version).await?.and_then(|it| it.time) <= Some(time))).await
    }
}
