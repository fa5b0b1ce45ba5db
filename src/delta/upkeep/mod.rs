//! Keeps a table healthy: compaction, rewrites, vacuum, and the record of when each was last done.

mod choose;
mod copy;
mod erase;
mod inspect;
mod needed;
mod optimize;
mod plan;
mod revision;
mod rewrite;
mod scrub;
mod sort;
mod statistics;
mod turn;
mod vacuum;

use std::time::Duration;

use anyhow::Result;

pub use self::choose::{Effort, Packing};
pub use self::erase::Search;
pub use self::inspect::RescuedRows;
pub use self::revision::Revision;
pub use self::rewrite::{Rewrite, Rewritten};
pub use self::statistics::Statistics;
pub use self::vacuum::Retention;
use super::{CommitOutcome, Proposal, Stale, Table};
use crate::model::{CLOCK_MARGIN, Positions, TableField, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chore {
    Optimize,
    Vacuum,
}

impl Chore {
    pub const ALL: [Self; 2] = [Self::Optimize, Self::Vacuum];

    pub fn name(self) -> &'static str {
        match self {
            Self::Optimize => "optimize",
            Self::Vacuum => "vacuum",
        }
    }

    pub fn default_period(self) -> Duration {
        Duration::from_secs(if self == Self::Optimize { 3600 } else { 86_400 })
    }

    /// The `txn` actions for its last run and its period, both in milliseconds.
    fn keys(self) -> [TableField; 2] {
        match self {
            Self::Optimize => [TableField::OptimizeAt, TableField::OptimizeEvery],
            Self::Vacuum => [TableField::VacuumAt, TableField::VacuumEvery],
        }
    }
}

impl Table {
    pub fn last_done(&self, chore: Chore) -> Option<Timestamp> {
        self.stored(chore.keys()[0]).map(|millis| Timestamp(millis.saturating_mul(1000)))
    }

    /// The period of the last schedule to run it.
    pub fn period(&self, chore: Chore) -> Option<Duration> {
        self.stored(chore.keys()[1]).map(|millis| Duration::from_millis(millis.unsigned_abs()))
    }

    /// `None` if there is no table yet.
    pub fn due(&self, chore: Chore, period: Duration) -> Option<Timestamp> {
        let created = Timestamp(self.definition()?.metadata.created_time.unwrap_or(0).saturating_mul(1000));
        let (last, now) = (self.last_done(chore).unwrap_or(created), self.world().now());
        // A time that has not come yet was recorded by a fast clock, and tells nothing.
        Some(if last > now.after(CLOCK_MARGIN) { now.before(CLOCK_MARGIN) } else { last.after(period) })
    }

    /// Records that a chore starts now. False if another writer has just done so.
    pub async fn claim(&mut self, chore: Chore, period: Option<Duration>) -> Result<bool> {
        let ([at, every], seen) = (chore.keys().map(Into::into), self.positions().clone());
        let mut moved = Positions::from([(at, self.world().now().millis())]);
        moved.extend(period.map(|period| (every, period.as_millis().try_into().unwrap_or(i64::MAX))));
        loop {
            let mut proposal =
                self.propose_upkeep(if chore == Chore::Optimize { "OPTIMIZE START" } else { "VACUUM START" })?;
            proposal.move_positions(&moved, &seen);
            match self.commit(&proposal).await? {
                CommitOutcome::Committed(_) => return Ok(true),
                CommitOutcome::Stale(Stale::Positions) => return Ok(false),
                CommitOutcome::Stale(_) => {}
            }
        }
    }

    pub fn propose_upkeep(&self, operation: &'static str) -> Result<Proposal> {
        Ok(Proposal { upkeep: Some(operation), ..self.propose(self.existing()?.clone(), "") })
    }
}
