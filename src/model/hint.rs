//! Signs that a mirror has rows which its database does not. A stored format; see docs/internals/format.md.

use serde::{Deserialize, Serialize};

use super::Rank;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Hint {
    /// The database filled a new column with its default, and sent no events for that.
    AddedDefault {
        column: String,
        rows: OlderRows,
    },
    DroppedTable {
        rows: OlderRows,
    },
    /// A snapshot has ended without these rows.
    StaleRows {
        rows: OlderRows,
    },
    /// It has had only a snapshot, and this table has the changes.
    PartitionedParent {
        partition: String,
    },
}

/// The rows that arrived before some event, and are below its position if that is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OlderRows {
    pub arrival: i64,
    /// With its epoch first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<(u32, i64)>,
}

impl OlderRows {
    pub fn contain(self, row: Rank) -> bool {
        row.arrival < self.arrival
            && self.position.is_none_or(|(epoch, position)| (row.epoch, row.position) < (epoch, Some(position)))
    }
}

impl Hint {
    /// It is cured once none of these is left.
    pub fn rows(&self) -> Option<OlderRows> {
        match self {
            Self::AddedDefault { rows, .. } | Self::DroppedTable { rows } | Self::StaleRows { rows } => Some(*rows),
            Self::PartitionedParent { .. } => None,
        }
    }
}
