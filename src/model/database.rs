//! What a source that reads a database knows of its messages: their tables, and what each does.

use std::sync::Arc;

use anyhow::Result;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};

use super::{Batch, Message, Positions, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Postgres,
    Mongo,
}

impl Engine {
    /// The low bits of a MongoDB position, which count the operations within a second.
    pub const COUNTER_BITS: u32 = 31;

    /// A position as the database itself would show it.
    pub fn spell(self, position: i64) -> String {
        match self {
            Self::Postgres => format!("{:X}/{:X}", position >> 32, position as u32),
            Self::Mongo => {
                format!("Timestamp({}, {})", position >> Self::COUNTER_BITS, position & ((1 << Self::COUNTER_BITS) - 1))
            }
        }
    }
}

/// A table or a collection as it is now. Older changes have been given these fields too.
#[derive(Clone, Debug, PartialEq)]
pub struct Relation {
    pub engine: Engine,
    pub db: String,
    pub schema: Option<String>,
    pub table: String,
    /// A table that is made again has another.
    pub id: u32,
    /// Empty for a collection.
    pub fields: Vec<Field>,
    /// Empty if equal rows may be there many times.
    pub key: Vec<String>,
    /// Its updates and deletes come with the whole row as it was.
    pub has_old_rows: bool,
    /// It is read through `mongos`, so two of its documents may have one key.
    pub is_sharded: bool,
    /// The log, and a position in it at which the table was like this.
    pub seen: (i64, i64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Field {
    pub name: String,
    /// It outlives a rename, and is never used again.
    pub number: i16,
    pub kind: FieldType,
    /// What the rows that are older than it hold, as the database's text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_names: Vec<String>,
}

/// A PostgreSQL type, as far as reading its values goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FieldType {
    pub scalar: Scalar,
    /// For an array: what stands between its items.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delimiter: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Scalar {
    Boolean,
    Short,
    Integer,
    Long,
    Oid,
    Float,
    Double,
    /// With its precision and scale.
    Decimal(u8, u8),
    /// With its scale.
    Money(u8),
    /// Its binary form is its text.
    Text,
    Bytes,
    /// With how many there may be, or 0.
    Bits(u32),
    Uuid,
    Date,
    Timestamp,
    ZonedTime,
    Interval,
    Point,
    Hstore,
    Vector,
    HalfVector,
    SparseVector,
    /// It is stored as its text.
    Other,
}

impl FieldType {
    /// Whether a copy reads its binary form, which costs the server less than its text.
    pub fn is_copied_in_binary(self) -> bool {
        use Scalar::{Boolean, Bytes, Date, Decimal, Double, Float, Integer, Long, Short, Text, Timestamp, Uuid};
        self.delimiter.is_none()
            && matches!(
                self.scalar,
                Boolean
                    | Short
                    | Integer
                    | Long
                    | Float
                    | Double
                    | Decimal(..)
                    | Text
                    | Bytes
                    | Uuid
                    | Date
                    | Timestamp
            )
    }
}

impl Relation {
    /// Such as `shop.public.orders`.
    pub fn full_name(&self) -> String {
        let parts = [&self.db].into_iter().chain(&self.schema).chain([&self.table]);
        Vec::from_iter(parts.map(String::as_str)).join(".")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// It changes no row, and has the table take the relation's columns.
    Describe,
    /// As `Describe`, ahead of a copy's rows.
    BeginCopy,
    Copied,
    Insert,
    /// A whole document in place of another.
    Replace,
    Update,
    /// An update that its collection's copy may hold already, or be yet to read.
    EarlyUpdate,
    /// A copied document whose key another has too.
    Twin,
    Delete,
    Truncate,
}

#[derive(Clone)]
pub struct Entry {
    pub relation: Arc<Relation>,
    pub operation: Operation,
    /// Its commit's place in the database's log, or the point at which it was read.
    pub position: i64,
    /// When it was committed or read.
    pub time: Timestamp,
}

/// A key's values, as the database spells them.
pub type KeyValues = Vec<Vec<u8>>;

pub trait DatabaseOrigin: Send + Sync {
    fn entry(&self, message: &Message) -> &Entry;

    /// Set if no other message of the copy with this id has any of the batch's keys.
    fn first_copy(&self) -> Option<i64>;

    /// Whether a table with these positions has had changes from the same log.
    fn is_known_to(&self, positions: &Positions) -> bool;

    /// Whether a table with these positions has had rows of a later copy, which another worker has made.
    fn is_overtaken_in(&self, positions: &Positions) -> bool;
    /// The rows that these keys have now, and deletes for the rest. `key` has the indices of their fields. `None` if
    /// the source must start again first, as when the table has changed.
    fn reread(
        &self,
        relation: Arc<Relation>,
        key: Vec<usize>,
        keys: Vec<KeyValues>,
    ) -> BoxFuture<'static, Result<Option<Vec<Batch>>>>;
}
