//! What a fold decides.

use std::collections::BTreeMap;

use foldhash::HashMap;
use roaring::RoaringTreemap;

use super::{Lookup, Row, Run};
use crate::model::{KeyHash, Order, Rank, Timeline};

#[derive(Default)]
pub struct Fold {
    /// The final rows, each with the change that made it, in the order of those.
    pub rows: Vec<(usize, Row, Rank)>,
    /// The last values of deleted rows. Only with `--deletes mark`.
    pub marked: Vec<Marked>,
    /// Every change to a row, in order, with the row as it left it. Only for a history.
    pub steps: Vec<Step>,
    /// The changes that become dead letters.
    pub refused: BTreeMap<usize, (Rank, String)>,
    pub effects: Effects,
    /// Changes that were older than their rows.
    pub outdated: usize,
    /// By key. Until they are answered, the rest is void.
    pub lookups: BTreeMap<usize, Lookup>,
    /// By key: a change whose row must be read from its database. These too make the rest void.
    pub rereads: BTreeMap<usize, usize>,
    /// A key change's create has come without its delete.
    pub is_overtaken: bool,
}

pub struct Marked {
    /// Of the delete.
    pub index: usize,
    /// `None` in a table that has none.
    pub key: Option<usize>,
    pub row: Row,
    pub rank: Rank,
}

pub struct Step {
    pub index: usize,
    pub kind: StepKind,
    /// A delete has the row's last values. A truncate has none, and stands for the stored rows that have no step.
    pub row: Option<Row>,
    /// The row that it found, if that has its position, so that the change may be a replay.
    pub tie: Option<Row>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepKind {
    Snapshot,
    Insert,
    Update,
    Delete,
}

impl StepKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Snapshot => "snapshot",
            Self::Insert => "insert",
            Self::Update => "update",
            Self::Delete => "delete",
        }
    }
}

/// What a commit must do besides adding the new rows. Keys are indices into the batch's.
#[derive(Default)]
pub struct Effects {
    /// The keys whose stored rows stop counting.
    pub replaced: Vec<usize>,
    /// More stored rows that do, by their files.
    pub removed: HashMap<u32, RoaringTreemap>,
    /// Those that a finished snapshot lacks. They are deleted as a truncate's are.
    pub purged: HashMap<u32, RoaringTreemap>,
    /// The keys that get a new row, live or marked. Their marked rows stop counting too.
    pub written: Vec<usize>,
    /// In a table with no key.
    pub run: Option<Run>,
    pub deleted: Vec<(usize, Rank, DeletedRow)>,
    /// The changes that go to the dead letters.
    pub held: Vec<(usize, Rank)>,
    /// The ranks of the changes that set the values which later ones lacked.
    pub inherited: HashMap<KeyHash, Rank>,
    pub truncated: Option<(Rank, Order)>,
    pub timeline: Timeline,
    /// The greatest that it has given.
    pub arrival: Option<i64>,
}

/// A later change may need a deleted row's values, if the delete was half of a change of key.
pub enum DeletedRow {
    Unneeded,
    Stored,
    /// It was deleted in the flush that made it, by the change with this index.
    Unwritten(usize, Row),
}
