//! What other engines have done to a table that its user must be told of.

use anyhow::Result;

use super::actions::Action;
use super::{Log, Version};

/// How many entries before a checkpoint are searched, when none after it is a pipeline's.
const SEARCHED_ENTRIES: u64 = 32;

#[derive(Clone, Default)]
pub struct Visits {
    pub has_trino: bool,
    /// A RESTORE that no pipeline has committed after.
    pub restore: Option<Version>,
    /// The last erasure that has replaced the checkpoints.
    pub erased: Option<Version>,
    has_pipeline: bool,
}

impl Visits {
    /// Takes in the next entry.
    pub fn see(&mut self, version: Version, actions: &[Action]) {
        let Some(info) = actions.iter().find_map(|action| action.commit_info.as_ref()) else { return };
        let text = |name| info.details.get(name).and_then(|value| value.as_str()).unwrap_or_default();
        if info.note.as_ref().is_some_and(|note| !note.pipeline.is_empty()) {
            (self.has_pipeline, self.restore) = (true, None);
        } else if text("operation") == "RESTORE" && info.note.is_none() {
            self.restore = Some(version);
        }
        self.erased = (text("operation") == "ERASE END").then_some(version).or(self.erased);
        self.has_trino |= ["clusterId", "engineInfo"].iter().any(|name| text(name).to_lowercase().contains("trino"));
    }
}

impl Log {
    /// A checkpoint does not say who wrote the entries that it replaces.
    pub async fn look_behind_checkpoint(&mut self) -> Result<()> {
        let Some(end) = self.checkpoint.as_ref().filter(|_| !self.visits.has_pipeline).map(|found| found.version.0)
        else {
            return Ok(());
        };
        let (versions, mut earlier) = ((end.saturating_sub(SEARCHED_ENTRIES)..end).map(Version), Visits::default());
        let entries = futures::future::try_join_all(versions.clone().map(|version| self.entry(version))).await?;
        versions.zip(entries).for_each(|(version, actions)| earlier.see(version, &actions.unwrap_or_default()));
        self.visits.has_trino |= earlier.has_trino;
        self.visits.restore = self.visits.restore.or(earlier.restore);
        Ok(())
    }
}
