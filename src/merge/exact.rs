//! Changes that come straight from their database, in its order and with its exact positions.
//!
//! A change of key is a delete that its create follows at once. What a change lacks is never taken from a later
//! row: if the row before it is not at hand, the database is asked.

use super::fold::{Current, Folding};
use super::{ChangeBatch, Made, Op, Row};
use crate::model::{Order, Rank};

impl ChangeBatch {
    /// Whether the change is the delete of a row whose values the next one needs under a new key.
    pub(super) fn hands_on_row(&self, index: usize) -> bool {
        let (change, next) = (&self.changes[index], self.changes.get(index + 1));
        change.order == Order::Exact && change.traits.is_implied && next.is_some_and(|next| next.op.builds_on_row())
    }
}

impl Folding<'_> {
    /// Keeps the row that a delete is about to remove, if the next change needs it.
    pub(super) fn hand_on_row(&mut self, index: usize, key: usize, rank: Rank) {
        if self.batch.hands_on_row(index) && !self.is_held(&self.batch.changes[index], key, rank) {
            self.handed_on = Some((index + 1, self.states[key].row.clone()));
        }
    }

    /// Whether the key's row may be another document than the change is about, so that the database must be asked.
    pub(super) fn doubts_row(&self, index: usize, key: usize, rank: Rank) -> bool {
        let (change, row) = (&self.batch.changes[index], &self.states[key].row);
        let is_another = || {
            let differs = || self.values(row).is_some_and(|row| !self.dialect.is_about(index, &row));
            !matches!(row, Current::Absent) && (change.traits.is_create || (change.traits.has_shard_key && differs()))
        };
        !self.reread.contains(&key) && (self.is_held(change, key, rank) || is_another())
    }

    /// As [`Self::complete`].
    pub(super) fn complete_exactly(&mut self, index: usize, key: usize, rank: Rank) -> Option<Made> {
        let change = &self.batch.changes[index];
        let is_absent = matches!(self.states[key].row, Current::Absent) && !self.batch.is_filtered;
        if change.traits.is_early && is_absent && !self.is_held(change, key, rank) {
            self.fold.outdated += 1;
            return None;
        }
        let earlier = match self.handed_on.take() {
            Some((taker, row)) if taker == index => row,
            _ if change.traits.is_create || self.is_held(change, key, rank) => Current::Absent,
            _ => self.states[key].row.clone(),
        };
        let made = self.values(&earlier).and_then(|earlier| match &change.op {
            Op::Partial(_, missing) if missing.is_empty() => None,
            Op::Partial(row, missing) => Some(match row.as_ref().and_then(|row| row.completed(missing, &earlier)) {
                Some(row) => Ok(Some(Row::Typed(row))),
                None => self.dialect.complete(index, &earlier),
            }),
            _ => self.dialect.patch(index, &earlier),
        });
        if made.is_none() && self.reread.contains(&key) {
            let why = "it lacks unchanged values, and the row that has them is a dead letter too; redrive both";
            return Some(Err(why.to_owned()));
        }
        if made.is_none() {
            self.fold.rereads.entry(key).or_insert(index);
        }
        made
    }
}
