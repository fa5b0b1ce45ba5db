//! What a table is like now, for `status`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use crate::delta::log::actions::Action;
use crate::delta::{Table, Version};
use crate::model::Timestamp;

/// The upper ends of the size classes but the last, in MiB.
const CLASSES: [u64; 4] = [1, 8, 32, 96];
/// How far back the log is read for pipelines' last commits.
const RECENT_VERSIONS: u64 = 1000;
const PARALLEL_READS: u64 = 32;

#[derive(Default, Serialize)]
pub struct Statistics {
    /// `None` if some file has no statistics.
    pub rows: Option<u64>,
    pub files: u64,
    pub data_bytes: u64,
    pub masked_share: f64,
    pub file_sizes: Vec<SizeClass>,
    pub log_files: u64,
    pub log_bytes: u64,
    #[serde(skip)]
    pub last_row: Option<Timestamp>,
    #[serde(skip)]
    pub last_commits: BTreeMap<String, (Version, Timestamp)>,
}

#[derive(Serialize)]
pub struct SizeClass {
    pub from_mib: u64,
    pub below_mib: Option<u64>,
    pub files: u64,
}

impl Table {
    /// The log is read back until each of `pipelines` is met, and for a row, at least to `since`.
    pub async fn statistics(&self, pipelines: &[&str], since: Timestamp) -> Result<Statistics> {
        let class = |index: usize| SizeClass {
            from_mib: index.checked_sub(1).map_or(0, |lower| CLASSES[lower]),
            below_mib: CLASSES.get(index).copied(),
            files: 0,
        };
        let mut statistics =
            Statistics { rows: Some(0), file_sizes: (0..=CLASSES.len()).map(class).collect(), ..Statistics::default() };
        let mut masked = 0;
        self.log
            .for_each_file(|file| {
                masked += file.deletion_vector.as_ref().map_or(0, |vector| vector.cardinality);
                statistics.rows = statistics.rows.zip(file.rows()).map(|(sum, rows)| sum.saturating_add(rows));
                (statistics.files, statistics.data_bytes) =
                    (statistics.files + 1, statistics.data_bytes.saturating_add(file.size));
                statistics.file_sizes[CLASSES.partition_point(|end| file.size >= end << 20)].files += 1;
            })
            .await?;
        statistics.masked_share = statistics.rows.map_or(0.0, |rows| masked as f64 / rows.max(1) as f64);
        statistics.rows = statistics.rows.map(|rows| rows.saturating_sub(masked));
        let log = self.store().list("_delta_log", "0").await?;
        (statistics.log_files, statistics.log_bytes) = (log.len() as u64, log.iter().map(|object| object.size).sum());

        let (newest, mut reached) = (Version::after(self.version()).0, Timestamp(i64::MAX));
        let mut end = newest;
        while end > 0 {
            let is_recent = newest - end < RECENT_VERSIONS;
            let lacks_row = statistics.last_row.is_none() && (is_recent || reached >= since);
            if !lacks_row && (!is_recent || pipelines.iter().all(|name| statistics.last_commits.contains_key(*name))) {
                break;
            }
            let versions = (end.saturating_sub(PARALLEL_READS)..end).rev().map(Version);
            end = end.saturating_sub(PARALLEL_READS);
            for (version, entry) in versions
                .clone()
                .zip(futures::future::try_join_all(versions.map(|version| self.log.entry(version))).await?)
            {
                let Some(actions) = entry else { return Ok(statistics) };
                reached = statistics.take_in(version, &actions).unwrap_or(reached);
            }
        }
        Ok(statistics)
    }
}

impl Statistics {
    /// Gives the entry's time.
    fn take_in(&mut self, version: Version, actions: &[Action]) -> Option<Timestamp> {
        let info = actions.iter().find_map(|action| action.commit_info.as_ref());
        let millis = info.and_then(|info| info.details.get("timestamp")?.as_i64());
        let time = Timestamp(
            millis
                .or_else(|| actions.iter().find_map(|action| Some(action.add.as_ref()?.modification_time)))?
                .saturating_mul(1000),
        );
        let changes_data = |action: &Action| {
            action.add.iter().any(|add| add.data_change) || action.remove.iter().any(|remove| remove.data_change)
        };
        let operation = info.and_then(|info| info.details.get("operation")?.as_str());
        if actions.iter().any(changes_data) && operation != Some("RESTORE") {
            self.last_row.get_or_insert(time);
        }
        if let Some(note) = info.and_then(|info| info.note.as_ref()).filter(|note| !note.pipeline.is_empty()) {
            self.last_commits.entry(note.pipeline.clone()).or_insert((version, time));
        }
        Some(time)
    }
}
