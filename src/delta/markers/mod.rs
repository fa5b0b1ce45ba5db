//! How markers are stored: in notes, and in segment files. A stored format; see docs/internals/format.md.
//!
//! A few are kept in their commit's note. Checkpoints drop notes, so at each one, and whenever they
//! are many, those since the last time go into a segment file. Each segment lists the earlier ones
//! that still count, and a `txn` names the latest.

pub mod entry;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

pub use self::entry::{ENTRY_BYTES, Entry, Kind, Packed, SLOTS};
use crate::delta::log::note::MarkerNote;
use crate::delta::{FORMAT_1_NOTES, NOTES, Store, Table, Version};
use crate::model::{KeyHash, Rank, TableField};

#[derive(Clone)]
pub struct Marker {
    pub hash: KeyHash,
    pub kind: Kind,
    pub rank: Rank,
    /// The file and row that a delete removed.
    pub former: Option<(String, u32)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Segment {
    pub id: i64,
    /// Milliseconds.
    pub time: i64,
    /// Held keys never expire, since a dead letter may wait for any time.
    pub has_held: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SegmentFile {
    /// Those that count, this one last.
    pub segments: Vec<Segment>,
    #[serde(flatten)]
    pub markers: MarkerNote,
}

pub fn segment_path(id: i64) -> String {
    // A bucket's policy may ask for a conditional PUT of every `.json` in the log's folder.
    format!("{NOTES}/markers-{id:016x}")
}

fn path_in_format_1(id: i64) -> String {
    format!("{FORMAT_1_NOTES}/markers-{id:016x}.json")
}

pub async fn read_segment(store: &Store, id: i64) -> Result<Option<SegmentFile>> {
    for path in [segment_path(id), path_in_format_1(id)] {
        if let Some((bytes, _)) = store.get(&path).await? {
            return serde_json::from_slice(&bytes)
                .with_context(|| format!("{}/{path} is damaged", store.name()))
                .map(Some);
        }
    }
    Ok(None)
}

/// The segments that still count. `None` if that cannot be told.
pub async fn segment_paths(table: &Table) -> Result<Option<Vec<String>>> {
    let Some(latest) = table.stored(TableField::MarkersSegment) else { return Ok(Some(Vec::new())) };
    Ok(read_segment(table.store(), latest).await?.map(|file| {
        file.segments.iter().flat_map(|segment| [segment_path(segment.id), path_in_format_1(segment.id)]).collect()
    }))
}

/// The latest version whose note has markers that are in no segment.
pub fn last_noted(table: &Table) -> Option<Version> {
    table.stored(TableField::MarkersNoted).and_then(|version| u64::try_from(version).ok()).map(Version)
}

/// The first version whose note has markers that are in no segment.
pub async fn first_noted(table: &Table) -> Result<Option<Version>> {
    let mut first = last_noted(table);
    while let Some(version) = first
        && let Some(note) = table.log.note(version).await?.and_then(|note| note.markers)
        && let Some(previous) = note.previous.filter(|previous| *previous < version)
    {
        first = Some(previous);
    }
    Ok(first)
}

pub fn encode(markers: &[Marker], previous: Option<Version>) -> MarkerNote {
    let (mut files, mut numbers, mut bytes) = (Vec::new(), BTreeMap::new(), Vec::new());
    for Marker { hash, kind, rank, former } in markers {
        let (slot, row) = former.as_ref().map_or((0, 0), |(path, row)| {
            let number = numbers.entry(path).or_insert_with(|| (files.push(path.clone()), files.len() as u32).1);
            (*number, *row)
        });
        bytes.extend(Entry { hash: *hash, kind: *kind, rank: *rank, slot, row }.pack());
    }
    MarkerNote { previous, files, entries: STANDARD.encode(bytes) }
}

pub fn decode(note: &MarkerNote) -> Result<Vec<Marker>> {
    let bytes = STANDARD.decode(&note.entries).context("its delete markers are damaged")?;
    let (entries, rest) = bytes.as_chunks::<ENTRY_BYTES>();
    ensure!(rest.is_empty(), "its delete markers are cut short");
    let marker = |Entry { hash, kind, rank, slot, row }| {
        let former = (slot as usize).checked_sub(1).and_then(|index| note.files.get(index));
        Marker { hash, kind, rank, former: former.map(|path| (path.clone(), row)) }
    };
    Ok(entries
        .iter()
        .map(Entry::unpack)
        .filter(|entry| matches!(entry.kind, Kind::Deleted | Kind::Held))
        .map(marker)
        .collect())
}
