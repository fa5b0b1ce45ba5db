//! The fold itself: a function of the changes and of what the table has said.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use foldhash::{HashMap, HashSet};

use super::order::Verdict;
use super::{ChangeBatch, DeletedRow, Dialect, Effects, Fold, Known, Marked, Op, Row, Step, StepKind};
use crate::model::{KeyState, Order, Rank, RowAddress, Style, Timestamp};

/// What a key has for a row.
#[derive(Clone)]
pub enum Current {
    Absent,
    Stored(RowAddress),
    /// With the change that made it.
    Made(usize, Row),
}

pub struct State {
    pub rank: Option<Rank>,
    pub row: Current,
    pub held: Vec<Rank>,
    /// Its last values, if this flush has deleted it and they are kept.
    pub marked: Option<Box<Marked>>,
    is_changed: bool,
}

pub struct Folding<'a> {
    pub batch: &'a ChangeBatch,
    pub dialect: &'a dyn Dialect,
    pub known: &'a Known,
    pub states: Vec<State>,
    /// The latest truncate's rank.
    pub floor: Option<Rank>,
    pub expired: Option<(Rank, Timestamp)>,
    /// The rows that this flush's deletes removed, each with its entry in `effects.deleted`.
    pub vacated: HashMap<i64, (Current, usize)>,
    pub fold: Fold,
    /// A deleted row, with the change that gives it a new key.
    pub handed_on: Option<(usize, Current)>,
    /// The keys that the database has been asked for.
    pub reread: HashSet<usize>,
    /// A key change's create that is ahead of its delete, and its key's later changes.
    parked: BTreeMap<usize, VecDeque<usize>>,
    /// Those creates by their positions, and in the database's order. Some may have been taken since.
    awaited: HashMap<i64, usize>,
    waiting: BTreeSet<(Option<Timestamp>, i64, usize)>,
    /// The ranks under which the refused changes hold their keys.
    held: BTreeMap<usize, Rank>,
    /// Each key's refused changes that a whole row or a delete makes moot.
    incomplete: BTreeMap<usize, Vec<usize>>,
}

impl ChangeBatch {
    pub fn fold(&self, known: &Known, dialect: &dyn Dialect) -> Fold {
        let state = |state: &KeyState| State {
            rank: state.rank,
            row: state.row.map_or(Current::Absent, Current::Stored),
            held: state.held.clone(),
            marked: None,
            is_changed: false,
        };
        let mut folding = Folding {
            batch: self,
            dialect,
            known,
            states: known.key_states.iter().map(state).collect(),
            floor: known.floors.truncated,
            expired: known.floors.expired,
            vacated: HashMap::default(),
            fold: Fold {
                effects: Effects { timeline: known.timeline.clone(), ..Effects::default() },
                ..Fold::default()
            },
            handed_on: None,
            reread: self.changes.iter().filter(|change| change.traits.is_reread).filter_map(|it| it.key).collect(),
            parked: BTreeMap::new(),
            awaited: HashMap::default(),
            waiting: BTreeSet::new(),
            held: BTreeMap::new(),
            incomplete: BTreeMap::new(),
        };
        let mut order: Vec<usize> = (0..self.changes.len()).collect();
        if self.changes.iter().any(|change| !change.order.is_kept()) {
            let by_position = self.changes.iter().any(|change| matches!(change.order, Order::Lost(_)))
                && self.changes.iter().all(|change| change.rank.position.is_some() || change.traits.style.is_none());
            // Time comes first, so that an old log's changes come before a new one's.
            order.sort_by_key(|index| {
                let change = &self.changes[*index];
                (by_position.then(|| (change.logged.time, change.rank.in_database())), change.rank.arrival)
            });
        }
        order.into_iter().for_each(|index| folding.offer(index));
        folding.take_parked();
        folding.finish()
    }

    /// For a table with no key, in which every row stays.
    pub fn append_all(&self) -> Fold {
        let mut fold = Fold::default();
        for (index, change) in self.changes.iter().enumerate() {
            match &change.op {
                Op::Put(Some(row)) => fold.rows.push((index, Row::Typed(row.clone()), change.rank)),
                Op::Refuse(why) | Op::Misfit(why) => drop(fold.refused.insert(index, (change.rank, why.clone()))),
                _ => {}
            }
        }
        fold
    }
}

impl Folding<'_> {
    fn offer(&mut self, index: usize) {
        let change = &self.batch.changes[index];
        if let Some(parked) = change.key.and_then(|key| self.parked.get_mut(&key)) {
            return parked.push_back(index);
        }
        if let Some(key) = change.key.filter(|_| self.begins_to_wait(index)) {
            return drop(self.parked.insert(key, [index].into()));
        }
        // A truncate would make them outdated, and a history must have them.
        if self.batch.keeps_history && matches!(change.op, Op::Truncate) {
            self.take_parked();
        }
        self.take(index);
        if let Some(create) = self.woken_by(index) {
            self.release(create);
        }
    }

    /// Whether it is a key change's create that is ahead of its delete.
    #[inline]
    fn begins_to_wait(&mut self, index: usize) -> bool {
        let change = &self.batch.changes[index];
        let (Op::Partial(..), Some(position)) = (&change.op, change.rank.position) else { return false };
        let waits = change.traits.is_create && change.order != Order::Exact && self.vacated_at(position).is_none();
        if waits {
            self.awaited.insert(position, index);
            self.waiting.insert((change.logged.time, position, index));
        }
        waits
    }

    /// The create that has waited for a change.
    #[inline]
    fn woken_by(&mut self, index: usize) -> Option<usize> {
        let change = &self.batch.changes[index];
        self.awaited.remove(&change.rank.position.filter(|_| matches!(change.op, Op::Delete))?)
    }

    /// Takes a waiting create and the changes behind it, among which may be halves of other key changes.
    fn release(&mut self, create: usize) {
        let mut creates = vec![create];
        while let Some(create) = creates.pop() {
            let is_first = |key: &usize| self.parked.get(key).is_some_and(|parked| parked.front() == Some(&create));
            let Some(key) = self.batch.changes[create].key.filter(is_first) else { continue };
            let mut parked = self.parked.remove(&key).unwrap_or_default();
            while let Some(index) = parked.pop_front() {
                self.take(index);
                creates.extend(self.woken_by(index));
                if parked.front().is_some_and(|next| self.begins_to_wait(*next)) {
                    self.parked.insert(key, parked);
                    break;
                }
            }
        }
    }

    /// The oldest first, since a later one's delete may be parked behind it.
    fn take_parked(&mut self) {
        while let Some((.., create)) = self.waiting.pop_first() {
            self.release(create);
        }
        self.awaited.clear();
    }

    pub fn vacated_at(&self, position: i64) -> Option<Current> {
        let in_flush = self.vacated.get(&position).map(|(row, _)| row.clone());
        in_flush.or_else(|| self.known.vacated.get(&position).copied().map(Current::Stored))
    }

    fn take(&mut self, index: usize) {
        let change = &self.batch.changes[index];
        match (&change.op, change.key) {
            (Op::Skip, _) => {}
            (Op::Truncate, _) => self.truncate(index),
            (Op::Refuse(why), None) => drop(self.fold.refused.insert(index, (change.rank, why.clone()))),
            (_, None) => {}
            (_, Some(key)) => {
                let rank = self.rank_of(change, Some(key));
                if let Err(why) = self.apply(index, key, rank) {
                    let held = self.fold.effects.timeline.confined(rank);
                    self.fold.effects.arrival = self.fold.effects.arrival.max(Some(rank.arrival.max(held.arrival)));
                    self.states[key].held.push(held);
                    self.held.insert(index, held);
                    self.fold.refused.insert(index, (rank, why));
                }
            }
        }
    }

    fn truncate(&mut self, index: usize) {
        let change = &self.batch.changes[index];
        let (rank, order) = (self.rank_of(change, None), change.order);
        // A replayed truncate must not delete the rows of a later snapshot.
        let is_replay = self.floor.is_some_and(|floor| floor.position.is_some() && floor.position == rank.position);
        match self.judge(change, rank, None) {
            _ if is_replay && order != Order::Exact => return self.fold.outdated += 1,
            Verdict::Outdated => return self.fold.outdated += 1,
            Verdict::InDoubt(why) if !self.batch.is_forced => {
                return drop(self.fold.refused.insert(index, (rank, why.to_owned())));
            }
            _ => {}
        }
        let rank = self.accept(change, rank, None);
        (self.floor, self.fold.effects.truncated) = (Some(rank), Some((rank, order)));
        for key in 0..self.states.len() {
            if self.states[key].rank.is_some_and(|old| rank.beats(old, order)) {
                if self.batch.keeps_old_rows() && !matches!(self.states[key].row, Current::Absent) {
                    self.put(index, key, rank, Current::Absent);
                }
                (self.states[key].rank, self.states[key].row) = (None, Current::Absent);
            }
        }
        let step = Step { index, kind: StepKind::Delete, row: None, tie: None };
        self.fold.steps.extend(self.batch.keeps_history.then_some(step));
    }

    /// Fails with the words for a dead letter.
    fn apply(&mut self, index: usize, key: usize, mut rank: Rank) -> Result<(), String> {
        let (change, old) = (&self.batch.changes[index], self.states[key].rank);
        let is_unordered = matches!(change.order, Order::Lost(_));
        match self.judge(change, rank, old) {
            Verdict::Newer => {}
            Verdict::InDoubt(_) if self.batch.is_forced => rank.position = None,
            Verdict::InDoubt(why) => return Err(why.to_owned()),
            Verdict::Outdated => {
                let is_mended = is_unordered && self.mend(index, key, rank)?;
                self.fold.outdated += usize::from(!is_mended && !change.traits.is_reread);
                return Ok(());
            }
        }
        if change.traits.may_have_twin && self.doubts_row(index, key, rank) {
            self.fold.rereads.entry(key).or_insert(index);
            return Ok(());
        }
        let made = match &change.op {
            // It may be the delete of a second row with that key, which went to the dead letters.
            Op::Delete
                if self.is_held(change, key, rank)
                    && let Some(why) = self.dialect.doubt_of_delete(index) =>
            {
                return Err(why);
            }
            Op::Delete => {
                self.hand_on_row(index, key, rank);
                self.set_one_of_two(index, key, rank, Current::Absent);
                return Ok(());
            }
            Op::Refuse(why) => return Err(why.clone()),
            _ if let Some(why) = self.may_be_deleted(change, rank, key) => return Err(why.to_owned()),
            Op::Put(row) => Ok(row.clone().map(Row::Typed)),
            Op::Misfit(why) => Err(why.clone()),
            _ if let Some(made) = self.complete(index, key, rank) => made,
            _ => return Ok(()),
        };
        let made = made.and_then(|row| self.check_nulls(index, key).map(|()| row));
        let row = made.inspect_err(|_| self.incomplete.entry(key).or_default().push(index))?;
        self.set_one_of_two(index, key, rank, row.map_or(Current::Absent, |row| Current::Made(index, row)));
        if let Some(new) = self.states[key].rank.filter(|_| is_unordered && change.op.builds_on_row()) {
            self.inherit(key, new, old.filter(|_| !change.traits.is_create), change.op.missing());
        }
        Ok(())
    }

    /// Makes a change's row its key's, and gives the rank that it is stored with.
    pub fn set(&mut self, index: usize, key: usize, rank: Rank, row: Current) -> Rank {
        let position = rank.position.filter(|_| self.batch.changes[index].order != Order::Exact);
        let is_absent = matches!(row, Current::Absent);
        let rank = self.accept(&self.batch.changes[index], rank, self.states[key].rank);
        let former = self.put(index, key, rank, row);
        if is_absent {
            match position {
                Some(position) if !matches!(former, Current::Absent) => self.vacate(key, rank, former, position),
                _ => self.fold.effects.deleted.push((key, rank, DeletedRow::Unneeded)),
            }
        }
        for index in self.incomplete.remove(&key).unwrap_or_default() {
            if self.held.get(&index).is_some_and(|held| rank.follows(*held)) {
                self.fold.refused.remove(&index);
                self.held.remove(&index);
            }
        }
        rank
    }

    /// Leaves a marker by which a row that is gone is found from a position.
    pub fn vacate(&mut self, key: usize, rank: Rank, row: Current, position: i64) {
        let former = match &row {
            Current::Absent => return,
            Current::Stored(_) => DeletedRow::Stored,
            Current::Made(index, row) => DeletedRow::Unwritten(*index, row.clone()),
        };
        self.vacated.insert(position, (row, self.fold.effects.deleted.len()));
        self.fold.effects.deleted.push((key, rank, former));
    }

    /// The row that was vacated at a position has found its new place.
    pub fn reclaim(&mut self, position: i64) {
        if let Some((_, entry)) = self.vacated.get(&position) {
            self.fold.effects.deleted[*entry].2 = DeletedRow::Unneeded;
        }
    }

    /// Gives what the key had.
    pub fn put(&mut self, index: usize, key: usize, rank: Rank, row: Current) -> Current {
        if self.batch.keeps_old_rows() {
            self.keep(index, key, rank, &row);
        }
        let state = &mut self.states[key];
        (state.rank, state.is_changed) = (Some(rank), true);
        std::mem::replace(&mut state.row, row)
    }

    /// `None` if there is no row, or none of its values were read.
    pub fn values(&self, row: &Current) -> Option<Row> {
        match row {
            Current::Absent => None,
            Current::Stored(place) => self.known.rows.get(place).cloned(),
            Current::Made(_, row) => Some(row.clone()),
        }
    }

    fn finish(mut self) -> Fold {
        self.fold.rows.reserve(self.states.len());
        for (key, state) in self.states.into_iter().enumerate().filter(|(_, state)| state.is_changed) {
            self.fold.effects.replaced.push(key);
            if let (Current::Made(index, row), Some(rank)) = (state.row, state.rank) {
                self.fold.rows.push((index, row, rank));
                self.fold.effects.written.push(key);
            } else if let Some(marked) = state.marked {
                self.fold.marked.push(*marked);
                self.fold.effects.written.push(key);
            }
        }
        self.fold.rows.sort_unstable_by_key(|(index, ..)| *index);
        for (index, rank) in self.held {
            let change = &self.batch.changes[index];
            // Nothing builds on a plain record, so it holds nothing up.
            let key = change.key.filter(|_| change.traits.style != Some(Style::Rows));
            self.fold
                .effects
                .held
                .extend(key.filter(|key| !self.known.key_states[*key].held.contains(&rank)).zip(Some(rank)));
        }
        self.fold
    }
}
