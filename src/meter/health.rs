//! How far behind a pipeline is. Lag is measured at the commit, so no buffer can hide a stalled writer.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::Timestamp;

/// What a source has not handed on yet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    /// How far the reader is behind the source.
    pub fetch_lag: Duration,
    /// When the oldest message that it holds arrived.
    pub oldest: Option<Timestamp>,
    pub bytes: usize,
    pub limit: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Health {
    /// When the oldest message that the pipeline holds arrived at the source.
    pub oldest_held: Option<Timestamp>,
    /// When the open flush will have taken far too long.
    pub stalled_at: Option<Timestamp>,
    /// The pipeline has failed, and has since neither committed nor outlasted a flush interval.
    pub is_failing: bool,
    pub failures: u64,
    pub upkeep_failures: u64,
    pub throttles: u64,
    pub heartbeat: Option<Timestamp>,
    /// The bytes of WAL that PostgreSQL keeps for the slot, and how many more it would.
    pub retained_wal: Option<i64>,
    pub safe_wal: Option<i64>,
    /// How long MongoDB's oplog would still reach the position, if reading stopped.
    pub oplog_left: Option<Duration>,
    pub tables_left_out: Option<u64>,
    pub tables: BTreeMap<String, TableHealth>,
}

#[derive(Clone, Debug, Default)]
pub struct TableHealth {
    pub last_row: Option<Timestamp>,
    /// From the database making the last change to its commit.
    pub delay: Option<Duration>,
    /// How many it has of each kind that it has had.
    pub notices: BTreeMap<&'static str, u64>,
}

impl Health {
    /// The age of the oldest message that is not in the table, whether or not it has been fetched.
    pub fn commit_lag(&self, backlog: Backlog, now: Timestamp) -> Duration {
        let oldest = self.oldest_held.into_iter().chain(backlog.oldest).min();
        oldest.map_or(Duration::ZERO, |oldest| now.since(oldest)).max(backlog.fetch_lag)
    }

    pub fn complaint(&self, now: Timestamp) -> Option<&'static str> {
        let is_stalled = self.stalled_at.is_some_and(|time| now > time);
        self.is_failing.then_some("has failed").or(is_stalled.then_some("cannot commit"))
    }
}
