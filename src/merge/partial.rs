//! Changes that lack values: completing them from their rows, and mending a row when one has overtaken
//! the change that it should have built on.
//!
//! From a source with no order, each such change leaves a marker with the rank of the change that its
//! values came from. A late change between the two is the one that it should have built on.

use super::fold::{Current, Folding};
use super::{Change, Made, Op, Row};
use crate::model::{KeyHash, Order, Rank, Style};

/// Stands for any of a row's columns.
const ANY: &str = "";

/// The markers that say where a row with this rank got the values that a change has, or lacks.
pub fn markers_for(op: &Op, sent: &[String], key: KeyHash, row: Rank) -> Vec<KeyHash> {
    sent.iter()
        .chain(op.missing())
        .map(String::as_str)
        .filter(|_| row.position.is_some())
        .chain([ANY])
        .map(|column| KeyHash::of_inherited(key, row, column))
        .collect()
}

impl Folding<'_> {
    /// The rank of the change that set a column, if the key's row with this rank only inherited it.
    fn origin(&self, key: usize, row: Rank, column: &str) -> Option<Rank> {
        let marker = KeyHash::of_inherited(self.batch.keys[key], row, column);
        let found = self.fold.effects.inherited.get(&marker).or(self.known.inherited.get(&marker));
        found.map(|rank| self.fold.effects.timeline.of_stored(*rank))
    }

    fn set_origin(&mut self, key: usize, row: Rank, column: &str, origin: Rank) {
        self.fold.effects.inherited.insert(KeyHash::of_inherited(self.batch.keys[key], row, column), origin);
    }

    /// Records that the row with rank `new` has values that it took from `old`, or from another key's row.
    pub(super) fn inherit(&mut self, key: usize, new: Rank, old: Option<Rank>, missing: &[String]) {
        for column in missing.iter().map(String::as_str).filter(|_| new.position.is_some()).chain([ANY]) {
            let first = Rank { position: new.position.map(|_| 0), ..Rank::UNKNOWN };
            let origin = old.map_or(first, |old| self.origin(key, old, column).unwrap_or(old));
            self.set_origin(key, new, column, origin);
        }
    }

    /// Takes in a change that is older than its key's row. False if the row owes nothing to it.
    pub(super) fn mend(&mut self, index: usize, key: usize, rank: Rank) -> Result<bool, String> {
        let change = &self.batch.changes[index];
        let Some(row) = self.states[key].rank.filter(|row| row.follows(rank)) else { return Ok(false) };
        let is_owed = |column: &str| self.origin(key, row, column).is_some_and(|origin| rank.follows(origin));
        if !is_owed(ANY) || matches!(change.op, Op::Delete) {
            return Ok(false);
        }
        let mut owed = self.dialect.sent_columns(index);
        owed.retain(|name| is_owed(name));
        let mended = match (&change.op, self.values(&self.states[key].row)) {
            (Op::Refuse(why), _) => return Err(why.clone()),
            _ if change.traits.style == Some(Style::Documents) => {
                let Some(made) = self.look_up(index, key, "a later partial update has overtaken it") else {
                    return Ok(true);
                };
                made?
            }
            _ if owed.is_empty() && row.position.is_some() && rank.position.is_some() => return Ok(false),
            (_, Some(later)) if !owed.is_empty() => self.dialect.mend(index, &later, &owed)?,
            _ => {
                return Err("a later change that lacks its large values has overtaken it, and left them out of date; \
                            update that row in the database, and use a FIFO queue or REPLICA IDENTITY FULL"
                    .to_owned());
            }
        };
        owed.iter().for_each(|column| self.set_origin(key, row, column, self.fold.effects.timeline.confined(rank)));
        self.put(index, key, row, mended.map_or(Current::Absent, |mended| Current::Made(index, mended)));
        Ok(true)
    }

    /// Fails if a null may stand for an array that PostgreSQL left out, as it does for most types of item.
    pub(super) fn check_nulls(&self, index: usize, key: usize) -> Result<(), String> {
        if self.batch.is_forced || self.dialect.null_arrays(index).is_empty() {
            return Ok(());
        }
        let change = &self.batch.changes[index];
        let earlier = match change.traits.is_create {
            true => change.rank.position.and_then(|position| self.values(&self.vacated_at(position)?)),
            false => self.values(&self.states[key].row),
        };
        match earlier.and_then(|earlier| self.dialect.nulled_array(index, &earlier)) {
            Some(column) => Err(format!(
                "its {column:?} is null, which is also how Debezium sends a large array that has not changed; use REPLICA \
                 IDENTITY FULL and update the row again, or redrive with --force if the array was set to null"
            )),
            None => Ok(()),
        }
    }

    /// Whether a change between the key's row and this one is in the dead letters.
    pub(super) fn is_held(&self, change: &Change, key: usize, rank: Rank) -> bool {
        let state = &self.states[key];
        state.held.iter().any(|held| rank.follows(*held) && state.rank.is_none_or(|old| held.beats(old, change.order)))
    }

    /// The whole row after a partial change, or `None` if the change turns out not to matter.
    pub(super) fn complete(&mut self, index: usize, key: usize, rank: Rank) -> Option<Made> {
        let (state, change) = (&self.states[key], &self.batch.changes[index]);
        if change.order == Order::Exact {
            return self.complete_exactly(index, key, rank);
        }
        let is_held = self.is_held(change, key, rank);
        let own = self.values(&state.row).filter(|_| !is_held);
        let cause = if is_held {
            "an earlier change to its key is in the dead letters"
        } else {
            "the table has no row with its key"
        };
        if let Op::Partial(row, missing) = &change.op {
            let vacated = rank.position.and_then(|position| self.values(&self.vacated_at(position)?));
            let (is_create, is_repeat) =
                (change.traits.is_create, state.rank.is_some_and(|old| old.position == rank.position));
            rank.position.into_iter().for_each(|position| self.reclaim(position));
            let Some(earlier) = (if is_create { vacated.or(own.filter(|_| is_repeat)) } else { own.or(vacated) })
            else {
                self.fold.is_overtaken |= is_create;
                return Some(Err(format!(
                    "it leaves out the unchanged value of {:?}, and {cause}; redrive it once the row is there, or use REPLICA IDENTITY FULL",
                    missing[0]
                )));
            };
            let typed = row.as_ref().and_then(|row| row.completed(missing, &earlier));
            return Some(typed.map_or_else(|| self.dialect.complete(index, &earlier), |row| Ok(Some(Row::Typed(row)))));
        }
        if let Some(made) = own.and_then(|earlier| self.dialect.patch(index, &earlier)) {
            return Some(made);
        }
        // A document must be inserted before it is updated, so this is a repeat from before the delete.
        let is_deleted = state.rank.is_some() && matches!(state.row, Current::Absent) && !self.batch.is_filtered;
        if is_deleted && !is_held && !matches!(change.order, Order::Lost(_)) {
            return None;
        }
        self.look_up(index, key, &format!("it is a partial update, and {cause}"))
    }

    /// The database's own document as a row. `None` if it is gone, or is still to be asked for.
    fn look_up(&mut self, index: usize, key: usize, cause: &str) -> Option<Made> {
        match self.known.documents.as_ref().map(|documents| documents.get(&key)) {
            None => Some(Err(format!("{cause}; redrive it with --lookup, or snapshot the collection"))),
            Some(Some(found)) => found.as_ref().map(|document| self.dialect.looked_up(index, document)),
            Some(None) => self.dialect.lookup(index).map(|lookup| self.fold.lookups.insert(key, lookup)).err().map(Err),
        }
    }
}
