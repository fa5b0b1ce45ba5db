//! A database table with no key. Equal rows share the hash of their values, and a change adds or removes one of them.
//!
//! A change is a replay if its position has already added or removed such a row. One statement or snapshot may
//! well do that twice, so a change that comes on the heels of another at its position is new all the same.

use super::fold::Current;
use super::{Change, ChangeBatch, DeletedRow, Fold, Known, Marked, Op, Row, Step, StepKind};
use crate::model::{Order, Rank};

/// A connector sends one statement's rows within this many nanoseconds of each other, and takes longer to restart.
const PAUSE: i64 = 2_000_000_000;

const NO_EQUAL: &str = "the table has no key, and no row with the values of its \"before\"; give the table REPLICA \
    IDENTITY FULL and snapshot it again with --snapshots replace, or redrive once the row is there";

/// The last change that was applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub position: i64,
    pub emitted: i64,
    /// It is of a snapshot that has not ended, whose equal rows may be sent within one tick of the clock.
    pub is_in_snapshot: bool,
}

impl Run {
    fn goes_on_with(self, change: &Change) -> bool {
        let (pause, traits) = (change.traits.emitted.saturating_sub(self.emitted), change.traits);
        change.rank.position == Some(self.position)
            && match change.rank.is_snapshot {
                true if self.is_in_snapshot => pause >= 0 && !traits.starts_snapshot,
                _ => (1..PAUSE).contains(&pause),
            }
    }
}

struct Equal {
    rank: Rank,
    /// Absent for a marker.
    row: Current,
}

fn rank_of(change: &Change, known: &Known) -> Rank {
    if change.order == Order::Exact { known.timeline.of_change(change.rank, change.logged) } else { change.rank }
}

impl ChangeBatch {
    pub fn fold_keyless(&self, known: &Known) -> Fold {
        let equal =
            |(rank, row): &(Rank, Option<_>)| Equal { rank: *rank, row: row.map_or(Current::Absent, Current::Stored) };
        let mut states: Vec<Vec<_>> = known.key_states.iter().map(|it| it.equals.iter().map(equal).collect()).collect();
        let (mut fold, mut floor) = (Fold::default(), known.floors.truncated);
        (fold.effects.timeline, fold.effects.run) = (known.timeline.clone(), known.run);
        for (index, change) in self.changes.iter().enumerate().filter(|(_, change)| !change.traits.is_implied) {
            let (rank, is_exact) = (rank_of(change, known), change.order == Order::Exact);
            let is_truncated = floor.is_some_and(|floor| {
                !rank.beats(floor, change.order)
                    || (matches!(change.op, Op::Truncate) && !is_exact && rank.position == floor.position)
            });
            let outcome = match (&change.op, change.key) {
                (Op::Refuse(why) | Op::Misfit(why), _) => Err(why.as_str()),
                (Op::Put(_) | Op::Delete | Op::Truncate, _) if is_truncated && rank.position.is_some() => Ok(false),
                (Op::Truncate, _) => {
                    (floor, fold.effects.truncated) = (Some(rank), Some((rank, change.order)));
                    for equals in &mut states {
                        for equal in equals.extract_if(.., |equal| rank.beats(equal.rank, change.order)) {
                            if let Current::Made(_, row) = equal.row {
                                self.keep_removed(index, rank, Some(row), &mut fold);
                            }
                        }
                    }
                    let step = Step { index, kind: StepKind::Delete, row: None, tie: None };
                    fold.steps.extend(self.keeps_history.then_some(step));
                    Ok(true)
                }
                (Op::Put(_) | Op::Delete, Some(key)) => {
                    self.apply_to_equals((index, key, rank), known, &mut states, &mut fold)
                }
                _ => continue,
            };
            match outcome {
                Ok(true) => fold.effects.arrival = fold.effects.arrival.max(Some(rank.arrival)),
                Ok(false) => fold.outdated += 1,
                Err(why) => drop(fold.refused.insert(index, (rank, why.to_owned()))),
            }
        }
        for Equal { rank, row } in states.into_iter().flatten() {
            if let Current::Made(index, row) = row {
                fold.rows.push((index, row, rank));
            }
        }
        fold.rows.sort_unstable_by_key(|(index, ..)| *index);
        fold
    }

    /// An update's old row is a delete in the history, and is not marked.
    fn keep_removed(&self, index: usize, rank: Rank, row: Option<Row>, fold: &mut Fold) {
        let Some(row) = row else { return };
        let is_marked = self.marks_deletes && matches!(self.changes[index].op, Op::Delete | Op::Truncate);
        fold.marked.extend(is_marked.then(|| Marked { index, key: None, row: row.clone(), rank }));
        fold.steps.extend(self.keeps_history.then_some(Step {
            index,
            kind: StepKind::Delete,
            row: Some(row),
            tie: None,
        }));
    }

    /// False if the change is a replay.
    fn apply_to_equals(
        &self,
        (index, key, rank): (usize, usize, Rank),
        known: &Known,
        states: &mut [Vec<Equal>],
        fold: &mut Fold,
    ) -> Result<bool, &str> {
        let (change, effects) = (&self.changes[index], &mut fold.effects);
        let traits = change.traits;
        // An update's `before` comes just ahead of it, as a delete.
        let old = match change.op {
            Op::Delete => Some(key),
            _ if traits.has_before => Some(self.changes[index - 1].key.ok_or(NO_EQUAL)?),
            _ => None,
        };
        let equals = &mut states[old.unwrap_or(key)];
        let is_known = |equal: &Equal| {
            let is_in_snapshot = equal.rank.is_snapshot && equal.rank.position > rank.position && rank.is_snapshot;
            rank.position.is_some() && (equal.rank.in_database() == rank.in_database() || is_in_snapshot)
        };
        if change.order != Order::Exact
            && equals.iter().rev().any(is_known)
            && !effects.run.is_some_and(|run| run.goes_on_with(change))
        {
            // What comes on the heels of a replay is one too.
            effects.run.iter_mut().for_each(|run| run.is_in_snapshot = false);
            return Ok(false);
        }
        // A snapshot's row stands for one that was there before it.
        let is_replaced = |equal: &Equal| {
            old.is_some() || (rank.is_snapshot && (equal.rank.epoch, equal.rank.position) < (rank.epoch, rank.position))
        };
        let may_replace = old.is_some() || rank.is_snapshot;
        let found =
            may_replace.then(|| equals.iter().position(|it| !matches!(it.row, Current::Absent) && is_replaced(it)));
        let mut removed = None;
        match found.flatten().map(|place| &mut equals[place]) {
            Some(equal) => {
                match std::mem::replace(&mut equal.row, Current::Absent) {
                    Current::Stored(place) => {
                        effects.removed.entry(place.file).or_default().insert(place.row.into());
                        removed = known.rows.get(&place).cloned();
                    }
                    Current::Made(_, row) => removed = Some(row),
                    Current::Absent => {}
                }
                if !(equal.rank.is_snapshot && rank.is_snapshot) {
                    effects.deleted.push((old.unwrap_or(key), equal.rank, DeletedRow::Unneeded));
                }
            }
            None if old.is_some() && !self.is_filtered => return Err(NO_EQUAL),
            None => {}
        }
        if let Some(old) = old {
            equals.push(Equal { rank, row: Current::Absent });
            effects.deleted.push((old, rank, DeletedRow::Unneeded));
        }
        if let Op::Put(Some(row)) = &change.op {
            states[key].push(Equal { rank, row: Current::Made(index, Row::Typed(row.clone())) });
        }
        let is_in_snapshot = rank.is_snapshot && !traits.ends_snapshot;
        effects.run =
            rank.position.map(|position| Run { position, emitted: traits.emitted, is_in_snapshot }).or(effects.run);
        self.keep_removed(index, rank, removed, fold);
        if let (Op::Put(Some(row)), true) = (&change.op, self.keeps_history) {
            let kind = if rank.is_snapshot { StepKind::Snapshot } else { StepKind::Insert };
            fold.steps.push(Step { index, kind, row: Some(Row::Typed(row.clone())), tie: None });
        }
        Ok(true)
    }
}
