//! Deletes the files that no version inside the retention needs.
//!
//! It lists first and reads the log after, so a file that is committed meanwhile is seen to be
//! live. One that is uploaded and not yet committed is safe because it is young, however short the
//! retention is.

use std::mem::take;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashSet;
use futures::{StreamExt, TryStreamExt, stream};
use regex_lite::Regex;

use super::needed::Needed;
use crate::delta::log::{EMPTIED, Wanted};
use crate::delta::store::StoredObject;
use crate::delta::{FORMAT_1_NOTES, NOTES, Table, Version, catalog_path, ledger, markers};
use crate::model::{AppId, DatabaseField, SourceId, Timestamp};

const DEFAULT_LOG_RETENTION: Duration = Duration::from_secs(30 * 86_400);
/// A file is written at most this long before its commit, outages aside.
pub(super) const BEFORE_COMMIT: Duration = Duration::from_secs(6 * 3600);
/// The change data feed's files. No checkpoint names them, and they expire by age alone.
const CHANGE_DATA: &str = "_change_data/";
const SHORTEST_ENTRY: u64 = r#"{"commitInfo":{}}"#.len() as u64;
/// Trino names a data file by its query and a UUID, with no suffix.
static TRINO_FILE: LazyLock<Result<Regex, regex_lite::Error>> =
    LazyLock::new(|| Regex::new(r"^\d{8}_\d{6}_\d{5}_[0-9a-z]{5}[_-][0-9a-f-]{36}$"));
const DAY_MICROS: i64 = 86_400_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    /// `None` is the table's own.
    pub files: Option<Duration>,
    /// Allows one that is shorter than the table's own.
    pub is_forced: bool,
}

/// What has expired, each kind in the order that it is to be deleted in.
#[derive(Default)]
pub struct Expired {
    pub data: Vec<StoredObject>,
    pub log: Vec<StoredObject>,
    pub notes: Vec<StoredObject>,
}

#[derive(Default)]
pub(super) struct Listed {
    pub data: Vec<StoredObject>,
    pub log: Vec<StoredObject>,
    pub notes: Vec<StoredObject>,
    /// The folders of other tables, with a final slash.
    nested: HashSet<String>,
}

impl Listed {
    pub fn is_nested(&self, path: &str) -> bool {
        path.match_indices('/').any(|(slash, _)| self.nested.contains(&path[..=slash]))
    }

    pub fn add(
        &mut self,
        object: StoredObject,
        cutoff: Timestamp,
        partitions: &[String],
        is_needed: impl Fn(&str) -> bool,
    ) {
        let is_hidden = |segment: &str| {
            segment.starts_with(['_', '.'])
                && !segment.split_once('=').is_some_and(|(name, _)| partitions.iter().any(|column| column == name))
        };
        let path = object.staged_as().unwrap_or(&object.path);
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        let is_data = name.ends_with(".parquet")
            || (name.starts_with("deletion_vector_") && name.ends_with(".bin"))
            || TRINO_FILE.as_ref().is_ok_and(|pattern| pattern.is_match(name));
        match folder {
            "_delta_log" => self.log.push(object),
            NOTES | FORMAT_1_NOTES => self.notes.push(object),
            _ if let Some((table, _)) = object.path.split_once("/_delta_log/") => {
                _ = self.nested.insert(format!("{table}/"))
            }
            _ if object.path.trim_start_matches(CHANGE_DATA).split('/').any(is_hidden) => {}
            _ if is_data && object.modified < cutoff && !is_needed(&object.path) => self.data.push(object),
            _ => {}
        }
    }
}

pub(super) fn log_version(object: &StoredObject) -> Option<Version> {
    let digits = object.path.strip_prefix("_delta_log/")?.split('.').next().filter(|digits| digits.len() == 20)?;
    digits.parse().ok().map(Version)
}

pub(super) fn name(object: &StoredObject) -> &str {
    object.path.rsplit('/').next().unwrap_or_default()
}

pub(super) fn is_entry(object: &StoredObject) -> bool {
    object.path.len() == "_delta_log/.json".len() + 20 && object.path.ends_with(".json")
}

fn entries(log: &[StoredObject]) -> impl Iterator<Item = (Version, Timestamp)> {
    log.iter().filter(|object| is_entry(object)).filter_map(|object| Some((log_version(object)?, object.modified)))
}

impl Expired {
    pub fn all(&self) -> impl Iterator<Item = &StoredObject> {
        self.data.iter().chain(&self.log).chain(&self.notes)
    }
}

impl Table {
    pub async fn expired(&mut self, retention: Retention) -> Result<Expired> {
        let definition = self.existing()?.clone();
        let (own, now) = (
            definition.file_retention().with_context(|| format!("cannot vacuum {}", self.name()))?,
            self.world().now(),
        );
        let kept = retention.files.unwrap_or(own);
        ensure!(
            kept >= own || retention.is_forced,
            "{} keeps replaced files for {}, and a shorter retention can break its readers and running writers; pass --force if there are none",
            self.name(),
            humantime::format_duration(own)
        );
        let (cutoff, version, first_manifests) = (now.before(kept), self.version(), self.manifests());
        let mut needed = self.needed(cutoff).await?;
        let settled = if retention.is_forced { cutoff } else { cutoff.min(now.before(BEFORE_COMMIT)) };
        let store = self.store().clone();
        let add = |listed: &mut Listed, object| {
            listed.add(object, cutoff, &definition.metadata.partition_columns, |path| needed.keeps(path))
        };
        let mut listed = store.fold_all(add).await?;
        listed.log.sort_by(|a, b| a.path.cmp(&b.path));
        // Another engine may have written a checkpoint over it, so that it is never read.
        if let Some(entry) = listed.log.iter().find(|object| is_entry(object) && object.size < SHORTEST_ENTRY) {
            bail!("cannot vacuum {0}: {0}/{1} {EMPTIED}", self.name(), entry.path);
        }

        self.refresh().await?;
        ensure!(
            self.existing()?.id() == definition.id(),
            "{} was made anew during the vacuum; run it again",
            self.name()
        );
        if self.version() != version {
            needed = self.needed(cutoff).await?;
        }
        if kept > own {
            // Checkpoints have forgotten what these entries removed.
            let forgotten =
                entries(&listed.log).filter(|(_, time)| (cutoff..now.before(own).after(BEFORE_COMMIT)).contains(time));
            let mut read = stream::iter(forgotten.collect::<Vec<_>>())
                .map(|(version, _)| self.log.entry(version))
                .buffered(16)
                .boxed();
            while let Some(actions) = read.try_next().await? {
                needed.add(&actions.unwrap_or_default())?;
            }
        }
        let (mut data, log, notes) = (take(&mut listed.data), take(&mut listed.log), take(&mut listed.notes));
        data.retain(|object| {
            let is_replaced = object.modified < settled || needed.has_released(&object.path);
            is_replaced
                && !needed.keeps(&object.path)
                && !listed.is_nested(&object.path)
                && store.contains(&object.path)
        });
        data.sort_by(|a, b| a.path.cmp(&b.path));

        let first_kept = self.first_kept_version(&log, kept).await?;
        let oldest_entry = entries(&log).find(|(version, _)| *version >= first_kept).map_or(cutoff, |(_, time)| time);
        let segments = markers::segment_paths(self).await?;
        let is_catalog = |id: &AppId| matches!(id, AppId::Source(_, SourceId::Database(DatabaseField::Catalog)));
        let catalogs =
            Vec::from_iter(self.positions().iter().filter(|it| is_catalog(it.0)).map(|it| catalog_path(*it.1)));
        let ledgers = self.needed_by_ledgers(&notes, settled, first_manifests).await?;
        let is_expired = |note: &StoredObject| match ["ids-", "catalog-"].iter().any(|it| name(note).starts_with(it)) {
            _ if name(note).starts_with("ledger-") => note.modified < settled && !ledgers.contains(&note.path),
            true => note.modified < oldest_entry.before(BEFORE_COMMIT) && !catalogs.contains(&note.path),
            false => {
                note.modified < settled && segments.as_ref().is_some_and(|segments| !segments.contains(&note.path))
            }
        };
        let is_ours = |note: &StoredObject| {
            ["ids-", "markers-", "deleted-", "check-", "catalog-", "ledger-"]
                .iter()
                .any(|kind| name(note).starts_with(kind))
        };
        Ok(Expired {
            data,
            notes: notes.into_iter().filter(|note| is_ours(note) && is_expired(note)).collect(),
            log: log
                .into_iter()
                .filter(|object| log_version(object).is_some_and(|version| version < first_kept))
                .collect(),
        })
    }

    fn manifests(&self) -> Vec<i64> {
        let is_pointer = |(id, _): &(&AppId, _)| matches!(id, AppId::Source(_, SourceId::Ledger));
        self.positions().iter().filter(is_pointer).map(|(_, manifest)| *manifest).filter(|it| *it != 0).collect()
    }

    /// The files of the ledgers as they are, and as they were at the cutoff. The `first` manifests are those from
    /// before the listing, which may lack what has replaced them since.
    async fn needed_by_ledgers(
        &self,
        notes: &[StoredObject],
        cutoff: Timestamp,
        first: Vec<i64>,
    ) -> Result<Vec<String>> {
        let (manifests, mut paths) = (self.manifests(), Vec::new());
        let listed = notes.iter().filter_map(|note| Some((note.modified, ledger::manifest_in(name(note))?)));
        let [old, young] = [true, false].map(|is_old| {
            listed.clone().filter(|(time, _)| (*time < cutoff) == is_old).map(|(_, name)| name).collect()
        });
        for manifest in &manifests {
            paths.extend(ledger::paths_of(self.store(), *manifest).await?);
        }
        for manifest in ledger::replaced(old, young).chain(first).filter(|it| !manifests.contains(it)) {
            match ledger::paths_of(self.store(), manifest).await {
                // Another vacuum, with a later cutoff, has deleted it.
                Err(_) if self.store().head(&ledger::path(manifest)).await?.is_none() => {}
                found => paths.extend(found?),
            }
        }
        Ok(paths)
    }

    /// The files that are live, or were at any time since the cutoff.
    pub(super) async fn needed(&self, cutoff: Timestamp) -> Result<Needed> {
        let (mut replay, mut needed) = (self.log.replay(self.version(), Wanted::Everything), Needed::new(cutoff));
        while let Some(actions) = replay.next().await? {
            needed.add(&actions)?;
        }
        Ok(needed)
    }

    /// As the protocol has it: the last checkpoint at or before the last commit of the day that has
    /// just expired. Everything from there on stays.
    async fn first_kept_version(&self, log: &[StoredObject], files_kept: Duration) -> Result<Version> {
        let metadata = &self.existing()?.metadata;
        let kept = metadata
            .interval("delta.logRetentionDuration")
            .with_context(|| format!("cannot vacuum {}", self.name()))?
            .unwrap_or(DEFAULT_LOG_RETENTION)
            .max(files_kept);
        let midnight = Timestamp(self.world().now().before(kept).0.div_euclid(DAY_MICROS).saturating_mul(DAY_MICROS));
        let last_expired = entries(log).take_while(|(_, time)| *time <= midnight).last().map(|(version, _)| version);
        let is_off =
            metadata.property("delta.enableExpiredLogCleanup").is_some_and(|value| value.eq_ignore_ascii_case("false"));
        let Some(last) = last_expired.filter(|_| !is_off) else { return Ok(Version(0)) };
        let last = markers::first_noted(self).await?.map_or(last, |noted| noted.min(last));
        let older = log.iter().filter(|object| log_version(object).is_some_and(|version| version <= last));
        Ok(crate::delta::log::newest_checkpoint(older.cloned().collect()).unwrap_or(Version(0)))
    }

    /// When a daily vacuum will have deleted what is replaced now: its files, and its entries in the log.
    pub fn expiry(&self) -> Result<[Timestamp; 2]> {
        let (definition, day) = (self.existing()?, Duration::from_secs(86_400));
        let files = definition.file_retention()?;
        let log = definition.metadata.interval("delta.logRetentionDuration")?.unwrap_or(DEFAULT_LOG_RETENTION);
        Ok([files, log.max(files).saturating_add(day)].map(|kept| self.world().now().after(kept).after(day)))
    }

    pub async fn delete(&self, expired: &Expired) -> Result<()> {
        for objects in [&expired.data, &expired.log, &expired.notes] {
            self.store().delete_all(objects).await?;
        }
        Ok(())
    }
}
