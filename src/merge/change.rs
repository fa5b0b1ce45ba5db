//! Changes as the fold takes them, whatever format they came in.

use serde_json::Value;

use super::{Row, TypedRow};
use crate::model::{KeyHash, Logged, Order, Rank, Style};

/// One table's changes in a flush.
#[derive(Clone, Default)]
pub struct ChangeBatch {
    pub changes: Vec<Change>,
    /// Each once. A change names its key by an index into these.
    pub keys: Vec<KeyHash>,
    /// The greatest arrival that the table has.
    pub latest_arrival: Option<i64>,
    /// A change whose order or meaning is in doubt is applied as it stands.
    pub is_forced: bool,
    /// A key may have no row only because `--where` left it out.
    pub is_filtered: bool,
    pub keeps_history: bool,
    pub marks_deletes: bool,
}

#[derive(Clone)]
pub struct Change {
    pub op: Op,
    /// `None` for a truncate, and where no key could be read.
    pub key: Option<usize>,
    pub rank: Rank,
    pub order: Order,
    pub logged: Logged,
    pub traits: Traits,
}

/// What a change's form says of it, besides its row.
#[derive(Clone, Copy, Default)]
pub struct Traits {
    /// `None` for a tombstone, and for what did not parse.
    pub style: Option<Style>,
    pub is_create: bool,
    /// It comes with the row as it was.
    pub has_before: bool,
    pub is_redriven: bool,
    /// Its key may be deferrable.
    pub may_defer: bool,
    /// The position of the PostgreSQL commit before its own, or 0 if there was none.
    pub previous_commit: Option<i64>,
    /// It follows from a neighbour, and had no message of its own.
    pub is_implied: bool,
    /// It is what the database had for its key when asked.
    pub is_reread: bool,
    /// If its key has no row, its table's copy has found none since, or is yet to look.
    pub is_early: bool,
    /// Another live document may have its key.
    pub may_have_twin: bool,
    /// It names the shard key, which tells the two apart.
    pub has_shard_key: bool,
    pub starts_snapshot: bool,
    pub ends_snapshot: bool,
    /// If it has no key: when the connector sent it, in nanoseconds. A statement's rows are each one later.
    pub emitted: i64,
}

#[derive(Clone)]
pub enum Op {
    /// `None` if the row does not match `--where`, and so leaves the table.
    Put(Option<TypedRow>),
    /// A row that lacks the unchanged values of these columns. `None` if only its format can complete it.
    Partial(Option<TypedRow>, Box<[String]>),
    Patch,
    Delete,
    Truncate,
    Skip,
    /// With the words for its dead letter.
    Refuse(String),
    /// As `Refuse`, unless a later whole row or delete makes it moot.
    Misfit(String),
}

impl Op {
    /// The columns that its row lacks.
    pub fn missing(&self) -> &[String] {
        if let Self::Partial(_, missing) = self { missing } else { &[] }
    }

    pub(super) fn builds_on_row(&self) -> bool {
        matches!(self, Self::Partial(..) | Self::Patch)
    }
}

/// A document to ask its database for.
pub struct Lookup {
    pub db: String,
    pub collection: String,
    pub id: Value,
}

/// A new row, or `None` if it does not match `--where`. Fails with the words for a dead letter.
pub type Made = Result<Option<Row>, String>;

/// What only a change's format can say or do. Each method is about the change at `index`.
pub trait Dialect {
    /// The columns that it has values or nulls for.
    fn sent_columns(&self, index: usize) -> Vec<String>;
    /// The array columns that it has as null, if that may mean that they are unchanged.
    fn null_arrays(&self, index: usize) -> Vec<String>;
    /// The first of those that is so large in the earlier row that the database may have left it out.
    fn nulled_array(&self, index: usize, earlier: &Row) -> Option<String>;
    /// Whether its `before` may have no true value outside the key.
    fn has_only_key(&self, index: usize) -> bool;
    /// Whether a row has the values of its `before`.
    fn was_before(&self, index: usize, row: &Row) -> bool;
    /// Why a delete may be of another row than its key's.
    fn doubt_of_delete(&self, index: usize) -> Option<String>;
    /// Another row's values, to be written again.
    fn copy(&self, row: &Row) -> Row;
    /// Its row, with what that lacks taken from an earlier one.
    fn complete(&self, index: usize, earlier: &Row) -> Made;
    /// `None` if the earlier row holds no document, as one that another engine wrote does not.
    fn patch(&self, index: usize, earlier: &Row) -> Option<Made>;
    /// Whether a row has its shard key.
    fn is_about(&self, index: usize, row: &Row) -> bool;
    /// A later row with the change's values for the `owed` columns.
    fn mend(&self, index: usize, later: &Row, owed: &[String]) -> Made;
    fn lookup(&self, index: usize) -> Result<Lookup, String>;
    /// The row for what its lookup found.
    fn looked_up(&self, index: usize, document: &Value) -> Made;
}
