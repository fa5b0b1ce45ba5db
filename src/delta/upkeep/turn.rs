//! A turn for a compaction or a rewrite that keeps losing.
//!
//! Carrying masks over takes more requests than an upsert does, and a large entry takes longer than an append's, so a
//! writer that commits without a pause always gets in first. The compaction then says so in the log, and writers wait
//! a moment.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use crate::delta::{CommitOutcome, Proposal, Stale, Table};
use crate::model::TableField;

const LONGEST_TURN: Duration = Duration::from_secs(3);
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

impl Proposal {
    pub fn end_turn(&mut self) {
        self.stamp([(TableField::Turn, 0)]);
    }
}

impl Table {
    /// False if the table has been made anew.
    pub async fn ask_for_turn(&mut self, operation: &'static str) -> Result<bool> {
        let mut request = self.propose_upkeep(operation)?;
        // The request is a commit too, and would spoil another's turn.
        self.log.catch_up().await?;
        self.give_way().await?;
        let now = self.world().now().millis();
        request.stamp([(TableField::Turn, now)]);
        self.turn_given = now;
        Ok(self.commit(&request).await? != CommitOutcome::Stale(Stale::Positions))
    }

    /// Each request is waited for once, so a compaction that has died costs one turn.
    pub(in crate::delta) async fn give_way(&mut self) -> Result<()> {
        let asked = |table: &Self| table.stored(TableField::Turn).unwrap_or(0);
        let (request, until) = (asked(self), Instant::now() + LONGEST_TURN);
        if self.world().now().millis().abs_diff(request) > 60_000
            || std::mem::replace(&mut self.turn_given, request) == request
        {
            return Ok(());
        }
        while asked(self) == request && Instant::now() < until {
            sleep(BETWEEN_LOOKS).await;
            self.log.catch_up().await?;
        }
        Ok(())
    }
}
