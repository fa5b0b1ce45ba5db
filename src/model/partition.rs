//! Partition columns, and how the derived ones get their values.

use serde::{Deserialize, Serialize};

use super::Type;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    pub column: String,
    /// Fills the column when a message has no value for it.
    pub derivation: Option<Derivation>,
}

/// A part of another column's time, in UTC. Stored in the table's properties.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Derivation {
    pub part: TimePart,
    /// The path of the column that holds the time.
    pub of: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TimePart {
    Date,
    Year,
    Month,
    Day,
    Hour,
}

impl TimePart {
    pub fn column_type(self) -> Type {
        if self == Self::Date { Type::Date } else { Type::Integer }
    }
}
