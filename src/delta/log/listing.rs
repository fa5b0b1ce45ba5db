//! Finds the newest whole checkpoint and the entries after it. This is the only place that lists
//! the log for a writer.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Version;
use crate::delta::store::{Store, StoredObject, Tag};

pub const LAST_CHECKPOINT: &str = "_delta_log/_last_checkpoint";

#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub version: Version,
    /// Paths, with their sizes where those are known.
    pub files: Vec<(String, Option<u64>)>,
}

#[derive(Default)]
pub struct Segment {
    pub checkpoint: Option<Checkpoint>,
    /// Starts with the checkpoint's own version if that entry still exists.
    pub entries: Vec<Version>,
    pub anchor: Option<(String, Tag)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LastCheckpoint {
    pub version: Version,
    pub size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parts: Option<u32>,
    #[serde(skip_serializing)]
    pub v2_checkpoint: Option<NamedCheckpoint>,
}

#[derive(Deserialize)]
pub struct NamedCheckpoint {
    path: String,
}

impl LastCheckpoint {
    /// It is only a hint, so one that cannot be parsed counts as absent.
    pub async fn read(store: &Store) -> Result<Option<Self>> {
        Ok(store.get(LAST_CHECKPOINT).await?.and_then(|(bytes, _)| serde_json::from_slice(&bytes).ok()))
    }

    pub fn checkpoint(&self) -> Checkpoint {
        let stem = format!("_delta_log/{:020}.checkpoint", self.version.0);
        let paths = match (&self.v2_checkpoint, self.parts) {
            (Some(named), _) => vec![format!("_delta_log/{}", named.path.rsplit('/').next().unwrap_or_default())],
            (_, Some(parts @ 2..100_000)) => {
                (1..=parts).map(|part| format!("{stem}.{part:010}.{parts:010}.parquet")).collect()
            }
            _ => vec![format!("{stem}.parquet")],
        };
        Checkpoint { version: self.version, files: paths.into_iter().map(|path| (path, None)).collect() }
    }
}

pub async fn find(store: &Store) -> Result<Segment> {
    if let Some(hint) = LastCheckpoint::read(store).await? {
        let segment = arrange(store.list("_delta_log", &format!("{:020}", hint.version.0)).await?);
        if segment.checkpoint.is_some() && segment.gap().is_none() {
            return Ok(segment);
        }
    }
    let mut segment = arrange(store.list("_delta_log", "0").await?);
    if segment.gap().is_some() {
        // A folder's listing can miss an entry that is written while it runs.
        segment = arrange(store.list("_delta_log", "0").await?);
    }
    match segment.gap() {
        Some(version) => Err(MissingVersion { table: store.name().to_owned(), version }.into()),
        None => Ok(segment),
    }
}

/// `None` unless the log still has all that this version needs.
pub async fn find_up_to(store: &Store, last: Version) -> Result<Option<Segment>> {
    let (mut objects, end) = (store.list("_delta_log", "0").await?, format!("_delta_log/{:020}/", last.0));
    objects.retain(|object| object.path < end);
    let segment = arrange(objects);
    let reached = segment.entries.last().copied().or(segment.checkpoint.as_ref().map(|checkpoint| checkpoint.version));
    Ok(Some(segment).filter(|segment| reached == Some(last) && segment.gap().is_none()))
}

#[derive(Debug)]
pub struct MissingVersion {
    pub table: String,
    pub version: u64,
}

impl std::error::Error for MissingVersion {}

impl std::fmt::Display for MissingVersion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the log of {} lacks version {}; restore its _delta_log", self.table, self.version)
    }
}

impl Segment {
    fn gap(&self) -> Option<u64> {
        let base = self.checkpoint.as_ref().map(|checkpoint| checkpoint.version);
        let later = self.entries.iter().filter(|version| Some(**version) > base);
        (Version::after(base).0..)
            .zip(later)
            .find(|(expected, found)| *expected != found.0)
            .map(|(expected, _)| expected)
    }
}

pub fn newest_checkpoint(objects: Vec<StoredObject>) -> Option<Version> {
    arrange(objects).checkpoint.map(|checkpoint| checkpoint.version)
}

fn arrange(objects: Vec<StoredObject>) -> Segment {
    let mut entries = Vec::new();
    // By version, then by the number of parts or the name.
    let mut checkpoints: BTreeMap<(Version, usize, &str), Vec<&StoredObject>> = BTreeMap::new();
    for object in &objects {
        let name: Vec<&str> = object.path.trim_start_matches("_delta_log/").split('.').collect();
        let Some(version) = name[0].parse().ok().filter(|_| name[0].len() == 20).map(Version) else { continue };
        let (parts, label) = match name[1..] {
            ["json"] => {
                entries.push(version);
                continue;
            }
            _ if object.size == 0 => continue,
            ["checkpoint", "parquet"] => (1, ""),
            ["checkpoint", label, "parquet" | "json"] => (1, label),
            ["checkpoint", _, parts, "parquet"] => (parts.parse().unwrap_or(0), parts),
            _ => continue,
        };
        checkpoints.entry((version, parts, label)).or_default().push(object);
    }
    let Some(((version, ..), files)) = checkpoints.into_iter().rfind(|((_, parts, _), files)| files.len() == *parts)
    else {
        return Segment { entries, ..Segment::default() };
    };
    entries.retain(|entry| *entry >= version);
    let anchor = Some((files[0].path.clone(), files[0].tag.clone()));
    let files = files.iter().map(|file| (file.path.clone(), Some(file.size))).collect();
    Segment { checkpoint: Some(Checkpoint { version, files }), entries, anchor }
}
