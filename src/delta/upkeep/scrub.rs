//! Takes deleted files' statistics and partition values out of the log.
//!
//! Entries are rewritten in place. They hold our notes, and a writer whose next version had been deleted would create
//! it again, unseen. A new checkpoint comes first, so that the table's present never rests on a half-scrubbed past.

use anyhow::{Result, bail};
use foldhash::HashSet;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::needed::by_path;
use super::vacuum::{is_entry, log_version, name};
use crate::delta::log::Wanted;
use crate::delta::log::actions::object_path;
use crate::delta::{CommitOutcome, StoredObject, Table, Version};
use crate::format::Matcher;

const PARALLEL_ENTRIES: usize = 16;
const FILE_ACTIONS: [&str; 3] = ["add", "remove", "cdc"];
const ERASED: &str = "erased-";
const MOST_CHECKPOINTS: usize = 10;

/// The files that the log names, by their keys.
#[derive(Default)]
pub struct Named {
    pub all: HashSet<u128>,
    /// Those that had left the table before it was listed, and the change feed's.
    pub removed: HashSet<u128>,
    /// Those of them that have not been scrubbed. Once one is vacuumed, nothing tells whose values its statistics are.
    pub suspects: HashSet<u128>,
    /// Another engine has recorded a value in a statement.
    pub has_predicate: bool,
}

/// A scrubbed path keeps its key. `None` for a file outside the table.
fn key(path: &str) -> Option<u128> {
    match path.strip_prefix(ERASED).and_then(|rest| u128::from_str_radix(rest.strip_suffix(".parquet")?, 16).ok()) {
        None if path.starts_with('/') || path.contains(":/") => None,
        known => known.or_else(|| Some(by_path(&object_path(path)))),
    }
}

fn values(text: &[u8]) -> Result<Vec<Value>> {
    Ok(serde_json::Deserializer::from_slice(text).into_iter().collect::<Result<_, _>>()?)
}

/// False if its file is not gone.
fn scrub_path(path: &mut Value, gone: &HashSet<u128>) -> bool {
    let key = path.as_str().and_then(key).filter(|key| gone.contains(key));
    key.map(|key| *path = format!("{ERASED}{key:032x}.parquet").into()).is_some()
}

fn scrub_value(value: &mut Value, gone: &HashSet<u128>, matcher: &Matcher) {
    for kind in FILE_ACTIONS {
        let Some(file) = value.get_mut(kind).and_then(Value::as_object_mut) else { continue };
        if file.get_mut("path").is_some_and(|path| scrub_path(path, gone)) {
            let partitions = file.get_mut("partitionValues").and_then(Value::as_object_mut);
            partitions.into_iter().flat_map(|it| it.values_mut()).for_each(|value| *value = Value::Null);
            if let Some(Value::String(stats)) = file.get_mut("stats") {
                let rows = serde_json::from_str::<Value>(stats).unwrap_or_default()["numRecords"].clone();
                *stats = json!({"numRecords": rows}).to_string();
            }
        }
    }
    for markers in ["/commitInfo/alluvium/markers/files", "/files"] {
        let paths = value.pointer_mut(markers).and_then(Value::as_array_mut);
        paths.into_iter().flatten().for_each(|path| _ = scrub_path(path, gone));
    }
    if let Some(parameters) = value.pointer_mut("/commitInfo/operationParameters")
        && matcher.may_be_in(&parameters.to_string())
    {
        *parameters = json!({});
    }
}

impl Table {
    pub(super) async fn named_files(
        &self,
        log: &[StoredObject],
        listed_at: Option<Version>,
        matcher: &Matcher,
    ) -> Result<Named> {
        let (mut named, store) = (Named::default(), self.store());
        let listed = log.iter().filter(|it| is_entry(it)).filter_map(log_version).filter(|it| Some(*it) <= listed_at);
        let versions = listed.chain((Version::after(listed_at).0..Version::after(self.version()).0).map(Version));
        let read = |version: Version| async move { anyhow::Ok((version, store.get(&version.path()).await?)) };
        let mut entries = stream::iter(versions).map(read).buffered(PARALLEL_ENTRIES);
        while let Some((version, entry)) = entries.try_next().await? {
            for action in values(&entry.unwrap_or_default().0)? {
                let parameters = action.pointer("/commitInfo/operationParameters");
                named.has_predicate |= parameters.is_some_and(|it| matcher.may_be_in(&it.to_string()));
                for file in FILE_ACTIONS.iter().filter_map(|kind| action.get(kind)) {
                    let Some(key) = file["path"].as_str().and_then(key) else { continue };
                    named.all.insert(key);
                    if Some(version) <= listed_at {
                        named.suspects.extend(file["path"].as_str().filter(|it| !it.starts_with(ERASED)).map(|_| key));
                        named.removed.insert(key);
                    }
                }
            }
        }
        let mut replay = self.log.replay(self.version(), Wanted::Everything);
        while let Some(actions) = replay.next().await? {
            named.all.extend(actions.iter().filter_map(|action| key(&action.remove.as_ref()?.path)));
            actions
                .iter()
                .filter_map(|action| key(&action.add.as_ref()?.path))
                .for_each(|it| _ = named.removed.remove(&it));
        }
        named.suspects.retain(|key| named.removed.contains(key));
        Ok(named)
    }

    pub(super) async fn record(&mut self, operation: &'static str) -> Result<Version> {
        loop {
            if let CommitOutcome::Committed(version) = self.commit(&self.propose_upkeep(operation)?).await? {
                return Ok(version);
            }
        }
    }

    /// Gives the version of a checkpoint that has nothing of the files, and that every later one is built on.
    async fn checkpoint_clean(&mut self, gone: &HashSet<u128>) -> Result<Version> {
        for _ in 0..MOST_CHECKPOINTS {
            let start = self.record("ERASE START").await?;
            // Another writer may write the checkpoint of such a version too.
            if start.0 % self.existing()?.checkpoint_interval().max(2) == 0 {
                continue;
            }
            self.log.checkpoint_without(start, &|path| key(path).is_some_and(|key| gone.contains(&key))).await?;
            let (end, interval) = (self.record("ERASE END").await?, self.existing()?.checkpoint_interval());
            if interval < 4 || start.0 / interval == (end.0 - 1) / interval {
                return Ok(start);
            }
        }
        bail!("its writers commit too often for its log to be scrubbed; pause them, and run it again")
    }

    /// Gives the first version that can still be read.
    pub(super) async fn scrub(
        &mut self,
        gone: &HashSet<u128>,
        notes: &[StoredObject],
        matcher: &Matcher,
    ) -> Result<Version> {
        let (first, store) = (self.checkpoint_clean(gone).await?, self.store());
        // Other engines' checksums and compacted entries repeat what the entries say, and can be done without.
        let delete_summaries = async || {
            let (entries, mut others): (Vec<_>, Vec<_>) =
                store.list("_delta_log", "0").await?.into_iter().partition(is_entry);
            others.retain(|it| log_version(it).is_some_and(|version| version < first) || name(it).ends_with(".crc"));
            store.delete_all(&others).await.map(|()| entries)
        };
        let mut files = delete_summaries().await?;
        files.extend(notes.iter().filter(|note| name(note).starts_with("markers-")).cloned());
        let rewrite = async |file: StoredObject| {
            let Some((text, _)) = store.get(&file.path).await? else { return Ok(()) };
            let (before, mut after) = (values(&text)?, values(&text)?);
            after.iter_mut().for_each(|value| scrub_value(value, gone, matcher));
            if before != after {
                store.put(&file.path, after.iter().map(|it| format!("{it}\n")).collect::<String>().into()).await?;
            }
            anyhow::Ok(())
        };
        stream::iter(files).map(rewrite).buffered(PARALLEL_ENTRIES).try_collect::<()>().await?;
        store.delete_all(&store.list("_delta_log/_sidecars", "0").await?).await?;
        delete_summaries().await.map(|_| first)
    }
}
