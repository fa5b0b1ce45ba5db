//! A deferrable key can have two rows until its transaction ends.
//!
//! `set id = id + 1` then sends a create for key 2, and only afterwards the delete of the row that had that key.
//! So a create remembers the row that it displaced, in a marker at a negative position, and a later
//! change's `before` tells which of the two it is about.

use super::fold::{Current, Folding};
use super::{Change, Op, Row};
use crate::model::Rank;

/// Where the marker is for a row that the one at this position displaced: first if it is certain that the
/// key has both, and then if not. A create also meets a row whose delete is late, or whose table was dropped.
pub fn marker_positions(position: i64) -> [i64; 2] {
    [0, 1].map(|offset| position.saturating_mul(-2).saturating_sub(1 + offset).max(-i64::MAX))
}

/// The row's position, if the change could be about either it or one that it displaced.
pub fn newcomer(change: &Change, row: Rank) -> Option<i64> {
    let is_in_transaction = match change.traits.previous_commit {
        _ if !change.traits.has_before || !change.traits.may_defer => false,
        None => matches!(change.op, Op::Delete),
        Some(commit) => row.in_database()?.0 >= commit,
    };
    row.position.filter(|_| is_in_transaction && !row.is_snapshot)
}

impl Folding<'_> {
    /// If the key has two rows, the one that the change is not about.
    fn other_row(&mut self, index: usize, key: usize) -> Option<Row> {
        let (change, state) = (&self.batch.changes[index], &self.states[key]);
        let own = newcomer(change, state.rank?)?;
        let [certain, uncertain] = marker_positions(own);
        let (position, displaced) = [certain, uncertain].into_iter().find_map(|at| Some((at, self.vacated_at(at)?)))?;
        let (displaced, newcomer) = (self.values(&displaced)?, self.values(&state.row)?);
        self.reclaim(position);
        let is_certain =
            change.traits.previous_commit.is_some() && (position == certain || self.vacated_at(own).is_some());
        // A deferrable key cannot be the replica identity, so its table sends whole rows. Any other sends dummies.
        if !is_certain && matches!(change.op, Op::Delete) && self.dialect.has_only_key(index) {
            return None;
        }
        match self.dialect.was_before(index, &newcomer) {
            true => is_certain.then_some(displaced),
            false => self.dialect.was_before(index, &displaced).then_some(newcomer),
        }
    }

    /// As `set`, but minding the second row that the key may have, or get.
    pub(super) fn set_one_of_two(&mut self, index: usize, key: usize, rank: Rank, row: Current) {
        let (change, state) = (&self.batch.changes[index], &self.states[key]);
        let is_create = change.traits.is_create && change.traits.may_defer && !rank.is_snapshot;
        let other = match is_create
            && state.rank.is_some_and(|old| old.position.is_some() && old.in_database() < rank.in_database())
        {
            true => Some(state.row.clone()),
            false => self.other_row(index, key).map(|row| Current::Made(index, self.dialect.copy(&row))),
        };
        let is_absent = matches!(row, Current::Absent);
        let stored = self.set(index, key, rank, row);
        match other {
            // One position further on, where no change can be, a replay of the delete is outdated.
            Some(other) if is_absent && !is_create => {
                let position = stored.position.map(|position| position.saturating_add(1));
                self.put(index, key, Rank { position, ..stored }, other);
            }
            Some(other) if let Some(position) = stored.position => {
                let is_uncertain = is_create && self.vacated_at(position).is_none();
                let position = marker_positions(position)[usize::from(is_uncertain)];
                self.vacate(key, Rank { position: Some(position), overlap: 0, ..stored }, other, position);
            }
            _ => {}
        }
    }
}
