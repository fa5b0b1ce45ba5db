//! A deferrable key can have two rows until its transaction ends.
//!
//! `set id = id + 1` then sends a create for key 2, and only afterwards the delete of the row that had that key.
//! So a create remembers the row that it displaced, in a marker at a negative position, and a later
//! change's `before` tells which of the two it is about.

use bytes::Bytes;

use super::{Folding, Row};
use crate::decode::change::keys::has_only_key;
use crate::decode::change::{Body, Change, Connector, Verb};
use crate::record::{Former, Rank, Style};

/// Where the marker is for a row that the one at this position displaced: first if it is certain that the
/// key has both, and then if not. A create also meets a row whose delete is late, or whose table was dropped.
pub fn marker_positions(position: i64) -> [i64; 2] {
    [0, 1].map(|offset| position.saturating_mul(-2).saturating_sub(1 + offset).max(-i64::MAX))
}

/// The row's position, if the change could be about either it or one that it displaced.
pub fn newcomer(change: &Change, row: Rank) -> Option<i64> {
    let is_in_transaction = match (&change.body, change.previous_commit) {
        (Body::Delete(Some(_)), None) => true,
        (Body::Delete(Some(_)) | Body::Replace(..), Some(commit)) => row.in_database()?.0 >= commit,
        _ => false,
    };
    row.position.filter(|_| is_in_transaction && may_defer(change) && !row.is_snapshot)
}

fn may_defer(change: &Change) -> bool {
    change.connector == Connector::Postgres && change.style == Some(Style::Enveloped)
}

impl Folding<'_> {
    fn remember_displaced(&mut self, key: usize, rank: Rank, row: Row, position: i64) {
        let former = match &row {
            Row::Absent => return,
            Row::Stored(_) => Former::Stored,
            Row::Made(_, text) => Former::Unwritten(text.clone()),
        };
        self.vacated.insert(position, (row, self.fold.upsert.deleted.len()));
        self.fold.upsert.deleted.push((key, Rank { position: Some(position), overlap: 0, ..rank }, former));
    }

    /// If the key has two rows, the one that the change is not about.
    fn other_row(&mut self, index: usize, key: usize) -> Option<Bytes> {
        let (change, state) = (&self.steps.changes[index], &self.states[key]);
        let own = newcomer(change, state.rank?)?;
        let [certain, uncertain] = marker_positions(own);
        let (position, displaced) = [certain, uncertain].into_iter().find_map(|at| Some((at, self.vacated_at(at)?)))?;
        let (displaced, newcomer) = (self.text(&displaced)?, self.text(&state.row)?);
        if let Some((_, entry)) = self.vacated.get(&position) {
            self.fold.upsert.deleted[*entry].2 = Former::Unneeded;
        }
        let is_certain = change.previous_commit.is_some() && (position == certain || self.vacated_at(own).is_some());
        // A deferrable key cannot be the replica identity, so its table sends whole rows. Any other sends dummies.
        if !is_certain && matches!(&change.body, Body::Delete(Some(before)) if has_only_key(before, self.steps.key())) {
            return None;
        }
        match self.steps.was_before(index, &newcomer) {
            true => is_certain.then_some(displaced),
            false => self.steps.was_before(index, &displaced).then_some(newcomer),
        }
    }

    /// As `set`, but minding the second row that the key may have, or get.
    pub(super) fn set_one_of_two(&mut self, index: usize, key: usize, rank: Rank, row: Row) {
        let (change, state) = (&self.steps.changes[index], &self.states[key]);
        let is_create = matches!(change.body, Body::Row(_, Verb::Create)) && !rank.is_snapshot && may_defer(change);
        let other = match is_create
            && state.rank.is_some_and(|old| old.position.is_some() && old.in_database() < rank.in_database())
        {
            true => Some(state.row.clone()),
            false => self.other_row(index, key).map(|text| Row::Made(index, text)),
        };
        let is_absent = matches!(row, Row::Absent);
        let stored = self.set(index, key, rank, row);
        match other {
            // One position further on, where no change can be, a replay of the delete is outdated.
            Some(other) if is_absent && !is_create => self.put(
                key,
                Rank { position: stored.position.map(|position| position.saturating_add(1)), ..stored },
                other,
            ),
            Some(other) if let Some(position) = stored.position => {
                let is_uncertain = is_create && self.vacated_at(position).is_none();
                self.remember_displaced(key, stored, other, marker_positions(position)[usize::from(is_uncertain)]);
            }
            _ => {}
        }
    }
}
