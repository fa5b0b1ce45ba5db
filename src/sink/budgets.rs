//! How a pipeline's memory is shared. Flushes get what the rest leave.

use std::sync::Arc;

use crate::delta::{Cache, WriterLimits};
use crate::runtime::Budget;

#[derive(Clone)]
pub struct Budgets {
    pub whole: Budget,
    /// The flush that is being committed, and the one that is being read.
    pub flushes: Budget,
    pub(super) indexes: Budget,
    /// For work that takes turns across tables: building an index, and rewriting a file.
    pub(super) workspace: Budget,
    /// On disk, for the stored values that changes build on.
    pub(super) pages: Arc<Cache>,
}

impl Budgets {
    pub fn new(bytes: usize) -> Self {
        let whole = Budget::new(bytes);
        Self {
            flushes: whole.part(bytes),
            indexes: whole.part(bytes / 100 * 54),
            workspace: whole.part(bytes / 5),
            pages: Arc::new(Cache::new(bytes)),
            whole,
        }
    }

    pub(super) fn message_ids(&self) -> usize {
        self.whole.limit() / 100 * 5
    }

    pub(super) fn log_entries(&self) -> usize {
        self.whole.limit() / 100 * 4
    }

    pub(super) fn upkeep(&self) -> usize {
        self.whole.limit() / 100 * 14
    }

    /// The most that one flush may hold now. It leaves room for the next to begin.
    pub fn flush_bytes(&self) -> usize {
        let others = self.whole.used().saturating_sub(self.flushes.used() + self.workspace.used());
        (self.whole.limit().saturating_sub(others) / 5 * 3).max(self.whole.limit() / 10)
    }

    /// Whether more may be read while a flush is being committed, which may need the workspace.
    pub fn has_room_ahead(&self) -> bool {
        self.whole.free() > self.workspace.free() / 2
    }

    /// For one of this many tables that are written side by side.
    pub fn writer_limits(&self, parquet_bytes: usize, tables: usize) -> WriterLimits {
        let bytes = self.flush_bytes() / tables.max(1);
        WriterLimits { arrow_bytes: bytes / 3, held_bytes: bytes / 5 * 3, parquet_bytes }
    }
}
