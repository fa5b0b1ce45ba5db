//! Streams the actions that hold at a version, newest first. Memory follows the number of files
//! touched since the last checkpoint, not the number in the table.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use foldhash::HashSet;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::actions::{Action, Add, object_path};
use super::{Log, Version, checkpoint};

/// Which of a checkpoint's columns are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    State,
    Files,
    Everything,
}

pub struct Replay<'a> {
    log: &'a Log,
    entries: std::ops::Range<u64>,
    checkpoint: Option<checkpoint::Reader>,
    seen: HashSet<u128>,
}

impl Log {
    /// `version` is not before the log's checkpoint.
    pub fn replay(&self, version: Option<Version>, wanted: Wanted) -> Replay<'_> {
        let base = self.checkpoint.as_ref();
        Replay {
            log: self,
            entries: Version::after(base.map(|base| base.version)).0..Version::after(version).0,
            checkpoint: base.map(|base| checkpoint::Reader::new(self.store.clone(), base, wanted)),
            seen: HashSet::default(),
        }
    }

    pub async fn for_each_file(&self, mut each: impl FnMut(Add)) -> Result<()> {
        let mut replay = self.replay(self.version, Wanted::Files);
        while let Some(actions) = replay.next().await? {
            actions.into_iter().filter_map(|action| action.add).for_each(|add| each(*add));
        }
        Ok(())
    }

    /// Each file that has changed since a version, by its path: as it is now, or `None` if it has
    /// left the table. `None` if the entries have been cleaned away.
    pub async fn changed_files(&self, since: Option<Version>) -> Result<Option<BTreeMap<String, Option<Add>>>> {
        let mut changed = BTreeMap::new();
        for version in Version::after(since).0..Version::after(self.version).0 {
            let Some(actions) = self.entry(Version(version)).await? else { return Ok(None) };
            let removed = actions.iter().flat_map(|action| &action.remove);
            changed.extend(removed.map(|remove| (object_path(&remove.path), None)));
            let added = actions.into_iter().filter_map(|action| action.add);
            changed.extend(added.map(|file| (object_path(&file.path), Some(*file))));
        }
        Ok(Some(changed))
    }

    /// Every live file, oldest first, without its statistics.
    pub async fn files(&self) -> Result<Vec<Add>> {
        let mut files = Vec::new();
        self.for_each_file(|file| files.push(Add { stats: None, ..file })).await?;
        files.reverse();
        files.sort_by_key(|file| file.modification_time);
        Ok(files)
    }
}

impl Replay<'_> {
    pub async fn next(&mut self) -> Result<Option<Vec<Action>>> {
        if let Some(version) = self.entries.next_back().map(Version) {
            let mut actions =
                self.log.entry(version).await?.with_context(|| self.log.store.missing(&version.path()))?;
            actions.reverse();
            // Within one entry, adding a file outweighs removing it.
            actions.sort_by_key(|action| action.remove.is_some());
            actions.retain(|action| subject(action).is_some_and(|subject| self.seen.insert(subject)));
            return Ok(Some(actions));
        }
        let Some(checkpoint) = &mut self.checkpoint else { return Ok(None) };
        let Some(mut actions) = checkpoint.next().await? else { return Ok(None) };
        actions.retain(|action| subject(action).is_some_and(|subject| !self.seen.contains(&subject)));
        Ok(Some(actions))
    }
}

/// What an action is about. Of those with one subject, the newest holds.
fn subject(action: &Action) -> Option<u128> {
    match action {
        Action { add: Some(add), .. } => Some(add.identity()),
        Action { remove: Some(remove), .. } => Some(remove.identity()),
        Action { txn: Some(txn), .. } => Some(xxh3_128_with_seed(txn.app_id.as_bytes(), 1)),
        Action { domain_metadata: Some(domain), .. } => Some(xxh3_128_with_seed(domain.domain.as_bytes(), 2)),
        Action { protocol: Some(_), .. } => Some(0),
        Action { meta_data: Some(_), .. } => Some(1),
        _ => None,
    }
}
