//! A pipeline's settings, and how its memory is shared out.

use std::sync::Arc;
use std::time::Duration;

use super::{Schedule, Selection};
use crate::decode::{self, SchemaChanges};
use crate::record::{OnDataLoss, Partition};
use crate::table::{KeySettings, Limits};

#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    pub decode: Arc<decode::Options>,
    /// `None` leaves it to the table: ours grow, and other engines' do not.
    pub schema_changes: Option<SchemaChanges>,
    pub partition_by: Vec<Partition>,
    pub keys: KeySettings,
    pub upkeep: Schedule,
    pub selection: Selection,
    pub flush: FlushPolicy,
    pub memory: Memory,
    /// The share of a flush that may be dead letters or rescued, from 0 to 1.
    pub max_bad_share: Option<f64>,
    pub on_data_loss: OnDataLoss,
}

#[derive(Clone, Copy, Debug)]
pub struct FlushPolicy {
    pub interval: Duration,
    pub parquet_bytes: usize,
    pub messages: Option<usize>,
    pub cadence: Cadence,
}

/// What happens when a flush is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cadence {
    /// It is committed, and the next begins.
    Continuous,
    /// The source stops, and what it has fetched joins the flush.
    Once,
}

/// The bound on the whole process, in bytes. No pipeline fills every share at once: a flush ends as
/// soon as any one of kept input, dead letters and Parquet has filled its own.
#[derive(Clone, Copy, Debug)]
pub struct Memory(pub usize);

impl Memory {
    pub const DEFAULT: Self = Self(512 << 20);
    pub const LEAST: usize = 128 << 20;
    /// The program itself, a few chunks of input, and what the allocator has yet to give back.
    const FIXED: usize = 84 << 20;

    fn percent(self, share: usize) -> usize {
        self.0.saturating_sub(Self::FIXED) / 100 * share
    }

    /// What one pipeline of many needs.
    pub const LEAST_SPARE: usize = 28 << 20;

    /// For one of `count` pipelines in a process. They have what is fixed in common.
    pub fn share(self, count: usize) -> Self {
        Self(Self::FIXED + self.spare() / count.max(1))
    }

    /// What can be shared out.
    pub fn spare(self) -> usize {
        self.percent(100)
    }

    /// How many times its length a record takes on its way to Parquet, with those that are read ahead.
    const RECORD_COPIES: usize = 32;

    pub fn largest_record(self) -> usize {
        self.spare() / Self::RECORD_COPIES
    }

    pub fn for_record(length: usize) -> Self {
        Self((Self::FIXED + length * Self::RECORD_COPIES + 1).next_multiple_of(32 << 20))
    }

    /// For messages that are kept until their commit because they cannot be read again.
    pub fn kept_input(self) -> usize {
        self.percent(18)
    }

    /// How many positions a commit may move. Each is held in several forms on its way to the log.
    pub fn positions(self) -> usize {
        self.spare() / 4096
    }

    /// For what a queue has given and the pipeline has not yet taken.
    pub fn received(self) -> usize {
        self.percent(6)
    }

    pub fn message_ids(self) -> usize {
        self.percent(5)
    }

    /// For a compaction beside the pipeline.
    pub fn upkeep(self) -> usize {
        self.percent(14)
    }

    pub fn log_entries(self) -> usize {
        self.percent(4)
    }

    /// A pipeline of changes has this and the next in place of the shares for input and writing.
    pub fn key_index(self) -> usize {
        self.percent(54)
    }

    /// For a flush's changes as they are read. They take as much again on their way to Parquet.
    pub fn changes(self) -> usize {
        self.percent(9)
    }

    pub fn dead_letters(self) -> usize {
        self.percent(6)
    }

    /// For batches that are being decoded.
    pub fn decoding(self) -> usize {
        self.percent(4)
    }

    pub fn writer(self, flush: FlushPolicy) -> Limits {
        Limits { arrow_bytes: self.percent(20), held_bytes: self.percent(31), parquet_bytes: flush.parquet_bytes }
    }
}

impl std::fmt::Display for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}MiB", self.0 >> 20)
    }
}
