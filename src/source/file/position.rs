//! A file's position among the table's. A stored format; see docs/format.md.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::record::{AppId, FileField, FileId, Positions, SourceId};

/// How much of a file's text has landed, and 63 bits of that text's hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub offset: u64,
    pub hash: i64,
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

    /// The file that a position is about, if it is one of the pipeline's.
    pub fn of(id: &AppId, pipeline: &str) -> Option<Self> {
        match id {
            AppId::Source(own, SourceId::File(file, _)) if **own == *pipeline => {
                Some(Self { pipeline: own.clone(), file: file.clone() })
            }
            _ => None,
        }
    }

    pub fn stored(&self, positions: &Positions) -> Option<Mark> {
        let offset = u64::try_from(*positions.get(&self.id(FileField::Offset))?).ok()?;
        Some(Mark { offset, hash: *positions.get(&self.id(FileField::Hash))? })
    }

    pub fn at(&self, mark: Mark) -> Positions {
        Positions::from([(self.id(FileField::Offset), mark.offset as i64), (self.id(FileField::Hash), mark.hash)])
    }
}

/// The files of which anything has landed.
pub fn stored_marks(pipeline: &str, positions: &Positions) -> BTreeMap<FileKey, Mark> {
    let keys = positions.keys().filter_map(|id| FileKey::of(id, pipeline));
    keys.filter_map(|key| Some((key.clone(), key.stored(positions).filter(|mark| mark.offset > 0)?))).collect()
}
