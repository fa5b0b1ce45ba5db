//! What is kept of a change besides its key's last row: a step for the history, and a deleted row's values.

use super::fold::{Current, Folding};
use super::{Change, ChangeBatch, Marked, Op, Row, Step, StepKind};
use crate::model::{KeyState, Rank};

impl ChangeBatch {
    pub(super) fn keeps_old_rows(&self) -> bool {
        self.keeps_history || self.marks_deletes
    }

    /// Whether what is kept of a change needs its key's stored row.
    pub(super) fn needs_old_row(&self, change: &Change, state: &KeyState) -> bool {
        let may_remove = matches!(change.op, Op::Delete) || (self.is_filtered && self.keeps_history);
        may_remove || state.rank.is_some_and(|old| self.keeps_history && is_tie(change.rank, old))
    }
}

fn is_tie(new: Rank, old: Rank) -> bool {
    new.position.is_some() && new.in_database() == old.in_database()
}

impl Folding<'_> {
    /// For a change that is about to give its key this row.
    pub(super) fn keep(&mut self, index: usize, key: usize, rank: Rank, row: &Current) {
        let (state, batch) = (&self.states[key], self.batch);
        let (kind, values) = match (&state.row, row) {
            (Current::Absent, Current::Absent) => return,
            (former, Current::Absent) => (StepKind::Delete, self.values(former)),
            _ if batch.changes[index].rank.is_snapshot => (StepKind::Snapshot, self.values(row)),
            (Current::Absent, _) => (StepKind::Insert, self.values(row)),
            _ => (StepKind::Update, self.values(row)),
        };
        let may_repeat = kind != StepKind::Delete && state.rank.is_some_and(|old| is_tie(rank, old));
        let tie = may_repeat.then(|| self.values(&state.row)).flatten();
        // A row that no longer matches `--where` has not been deleted.
        let is_marked = batch.marks_deletes && matches!(batch.changes[index].op, Op::Delete | Op::Truncate);
        let marked: Option<Row> = values.clone().filter(|_| is_marked && kind == StepKind::Delete);
        self.states[key].marked = marked.map(|row| Box::new(Marked { index, key: Some(key), row, rank }));
        if batch.keeps_history && values.is_some() {
            self.fold.steps.push(Step { index, kind, row: values, tie });
        }
    }
}
