//! A file's position among the table's. A stored format; see docs/internals/format.md.

use std::collections::{BTreeMap, HashMap};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use xxhash_rust::xxh3::xxh3_64;

use crate::model::{AppId, FileField, FileId, Positions, SourceId};

/// The identity of a position from format 1, which any file may continue.
const NO_IDENTITY: i64 = 0;
/// An identity that no file has.
const LOST_IDENTITY: i64 = 2;

/// How much of a file's text has landed, and 63 bits of that text's hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub offset: u64,
    pub hash: i64,
}

/// Which file a mark was taken from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// A hash of the device, the inode and the birth time, since inodes are reused at once.
    pub identity: i64,
    /// In nanoseconds.
    pub modified: i64,
    /// The same for every file that has continued this text, and for no other.
    pub lineage: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub mark: Mark,
    pub stamp: Stamp,
}

/// Always odd, so that it is none of the numbers that have a meaning of their own.
pub fn hash(numbers: &[i64]) -> i64 {
    xxh3_64(&numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>()) as i64 | 1
}

/// In nanoseconds, where the file system keeps one.
pub fn birth_time(metadata: &Metadata) -> Option<i64> {
    let time = metadata.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some(time.as_nanos() as i64).filter(|time| *time != 0)
}

impl Stamp {
    /// Of a file that continues no other.
    pub fn of(metadata: &Metadata) -> Self {
        let modified = metadata.mtime().wrapping_mul(1_000_000_000).wrapping_add(metadata.mtime_nsec());
        // With no birth time, only a file that is unchanged can be told from the next user of its inode.
        let identity = hash(&[metadata.dev() as i64, metadata.ino() as i64, birth_time(metadata).unwrap_or(modified)]);
        Self { identity, modified, lineage: hash(&[identity, modified]) }
    }

    pub fn has_identity(&self) -> bool {
        self.identity != NO_IDENTITY
    }

    /// Whether `copy` has this time of modification, as far as a tool or a file system with a coarser clock keeps it.
    pub fn gave_its_time_to(&self, copy: &Self) -> bool {
        (0..=9).any(|digits| self.modified - self.modified % 10_i64.pow(digits) == copy.modified)
    }
}

/// Where one pipeline keeps the position of one file.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileKey {
    pub pipeline: Arc<str>,
    pub file: FileId,
}

impl FileKey {
    pub fn id(&self, field: FileField) -> AppId {
        AppId::Source(self.pipeline.clone(), SourceId::File(self.file.clone(), field))
    }

    /// The files that the pipeline has ever had a position for.
    pub fn all(pipeline: &str, positions: &Positions) -> impl Iterator<Item = Self> {
        let name = Arc::<str>::from(pipeline);
        positions.keys().filter_map(move |id| match id.of_pipeline(&name)? {
            SourceId::File(file, FileField::Offset) => Some(Self { pipeline: name.clone(), file: file.clone() }),
            _ => None,
        })
    }

    pub fn offset(&self, positions: &Positions) -> Option<u64> {
        u64::try_from(*positions.get(&self.id(FileField::Offset))?).ok()
    }

    /// `None` unless something of the file has landed.
    fn stored(&self, positions: &Positions) -> Option<Position> {
        let field = |field| positions.get(&self.id(field)).copied();
        let mark = Mark { offset: self.offset(positions).filter(|offset| *offset > 0)?, hash: field(FileField::Hash)? };
        let identity = field(FileField::Identity).unwrap_or(NO_IDENTITY);
        let modified = field(FileField::Modified).unwrap_or(0);
        let lineage = match field(FileField::Lineage) {
            None => hash(&[xxh3_64(self.file.path.as_bytes()) as i64, mark.hash]),
            Some(0) => hash(&[identity, modified]),
            Some(lineage) => lineage,
        };
        Some(Position { mark, stamp: Stamp { identity, modified, lineage } })
    }

    pub fn at(&self, Position { mark, stamp }: Position) -> Positions {
        // Most files land once and never move, and 0 takes one action less.
        let is_first = stamp.lineage == hash(&[stamp.identity, stamp.modified]);
        Positions::from([
            (self.id(FileField::Offset), mark.offset as i64),
            (self.id(FileField::Hash), mark.hash),
            (self.id(FileField::Identity), stamp.identity),
            (self.id(FileField::Modified), stamp.modified),
            (self.id(FileField::Lineage), if is_first { 0 } else { stamp.lineage }),
        ])
    }

    pub fn cleared(&self) -> Positions {
        Positions::from([
            (self.id(FileField::Offset), 0),
            (self.id(FileField::Hash), 0),
            (self.id(FileField::Finished), 0),
        ])
    }
}

/// The files of which anything has landed.
pub fn stored(pipeline: &str, positions: &Positions) -> BTreeMap<FileKey, Position> {
    FileKey::all(pipeline, positions).filter_map(|key| Some((key.clone(), key.stored(positions)?))).collect()
}

/// The positions of one of many tables that may be ahead of their root's.
///
/// A table's position stays where its last row left it. Once the root has passed it, a later file with
/// equal text must not be taken to continue it.
pub fn ahead(pipeline: &str, table: &Positions, root: &Positions) -> BTreeMap<FileKey, Position> {
    let of_root = stored(pipeline, root);
    let reached: HashMap<_, _> = of_root.values().map(|at| (at.stamp.lineage, at.mark.offset)).collect();
    let mut ahead = stored(pipeline, table);
    ahead.retain(|key, at| {
        // Format 1 has no lineage to go by. Once the root has moved on, only the file's name can tell.
        let root_is_in_format_1 = of_root.get(key).is_some_and(|at| !at.stamp.has_identity());
        if !at.stamp.has_identity() && key.offset(root).is_some() && !root_is_in_format_1 {
            at.stamp.identity = LOST_IDENTITY;
        }
        reached.get(&at.stamp.lineage).is_none_or(|offset| *offset < at.mark.offset)
    });
    ahead
}
