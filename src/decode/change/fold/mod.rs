//! Takes each key's steps in order, to find what its row ends as. A function of its inputs alone.

mod displaced;
mod needs;
mod order;
mod partial;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use serde_json::Value;

pub use self::needs::Known;
use self::order::Verdict;
use super::Verb;
use super::keys::lost_key;
use super::rescued::restored;
use super::steps::{Action, Steps};
use super::toast::TOASTABLE_BYTES;
use crate::record::{Former, Order, Place, Rank, Standing, Style, Timestamp, Upsert};

/// A document to ask MongoDB for.
pub struct Lookup {
    pub db: String,
    pub collection: String,
    pub id: Value,
}

#[derive(Clone)]
enum Row {
    Absent,
    Stored(Place),
    /// With the step that made it.
    Made(usize, Bytes),
}

struct State {
    rank: Option<Rank>,
    row: Row,
    held: Vec<Rank>,
    is_changed: bool,
    /// Its steps that could not be completed. A whole row or a delete makes them moot.
    incomplete: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Fold {
    /// The final rows, in order of their last steps.
    pub rows: Vec<(usize, Bytes, Rank)>,
    /// The rows on the way there, of the keys in doubt.
    pub trials: Vec<(usize, Bytes)>,
    pub refused: BTreeMap<usize, (Rank, String)>,
    /// The ranks under which the refused steps hold their keys.
    held: BTreeMap<usize, Rank>,
    /// All but its rows.
    pub upsert: Upsert,
    /// Changes that were older than their rows.
    pub outdated: usize,
    /// By key.
    pub lookups: BTreeMap<usize, Lookup>,
    /// A key change's create has come without its delete.
    pub is_overtaken: bool,
}

struct Folding<'a> {
    steps: &'a Steps,
    known: &'a Known,
    /// Keys whose final row did not decode, so that each of their steps must be tried.
    doubted: &'a HashSet<usize>,
    states: Vec<State>,
    /// The latest truncate's rank.
    floor: Option<Rank>,
    expired: Option<(Rank, Timestamp)>,
    /// The rows that this flush's deletes removed, each with its entry in `upsert.deleted`.
    vacated: HashMap<i64, (Row, usize)>,
    /// A key change's create that is ahead of its delete, and its key's later steps.
    parked: BTreeMap<usize, Vec<usize>>,
    awaited: HashMap<i64, usize>,
    fold: Fold,
}

impl Steps {
    pub(super) fn fold_once(&self, known: &Known, doubted: &HashSet<usize>) -> Fold {
        let state = |standing: &Standing| State {
            rank: standing.rank,
            row: standing.row.map_or(Row::Absent, Row::Stored),
            held: standing.held.clone(),
            is_changed: false,
            incomplete: Vec::new(),
        };
        let mut folding = Folding {
            steps: self,
            known,
            doubted,
            states: known.standings.iter().map(state).collect(),
            floor: known.floors.truncated,
            expired: known.floors.expired,
            vacated: HashMap::default(),
            parked: BTreeMap::new(),
            awaited: HashMap::default(),
            fold: Fold { upsert: Upsert { timeline: known.timeline.clone(), ..Upsert::default() }, ..Fold::default() },
        };
        let mut order: Vec<usize> = (0..self.steps.len()).collect();
        let by_position = self.changes.iter().any(|change| matches!(change.order, Order::Lost(_)))
            && self.changes.iter().all(|change| change.rank.position.is_some() || change.style.is_none());
        // Time comes first, so that an old log's changes come before a new one's.
        order.sort_by_key(|index| {
            let change = &self.changes[*index];
            (by_position.then(|| (change.logged.time, change.rank.in_database())), change.rank.arrival)
        });
        order.into_iter().for_each(|index| folding.offer(index));
        while let Some((_, parked)) = folding.parked.pop_first() {
            parked.into_iter().for_each(|index| folding.take(index));
        }
        folding.finish()
    }
}

impl Folding<'_> {
    fn offer(&mut self, index: usize) {
        let (step, position) = (&self.steps.steps[index], self.steps.changes[index].rank.position);
        if let Some(parked) = step.key.and_then(|key| self.parked.get_mut(&key)) {
            return parked.push(index);
        }
        if let (Action::Complete(.., Verb::Create), Some(key), Some(position)) = (&step.action, step.key, position)
            && self.vacated_at(position).is_none()
        {
            self.awaited.insert(position, key);
            self.parked.insert(key, vec![index]);
            return;
        }
        self.take(index);
        let awaiting = position
            .filter(|_| matches!(step.action, Action::Delete))
            .and_then(|position| self.awaited.remove(&position));
        awaiting.and_then(|key| self.parked.remove(&key)).into_iter().flatten().for_each(|index| self.take(index));
    }

    fn vacated_at(&self, position: i64) -> Option<Row> {
        let in_flush = self.vacated.get(&position).map(|(row, _)| row.clone());
        in_flush.or_else(|| self.known.vacated.get(&position).copied().map(Row::Stored))
    }

    fn take(&mut self, index: usize) {
        let (step, change) = (&self.steps.steps[index], &self.steps.changes[index]);
        match (&step.action, step.key) {
            (Action::Skip, _) => {}
            (Action::Refuse(why), None) => drop(self.fold.refused.insert(index, (change.rank, why.clone()))),
            (_, None) => self.truncate(index),
            (_, Some(key)) => {
                let rank = self.rank_of(change, Some(key));
                if let Err(why) = self.apply(index, key, rank) {
                    let held = self.fold.upsert.timeline.confined(rank);
                    self.fold.upsert.arrival = self.fold.upsert.arrival.max(Some(rank.arrival.max(held.arrival)));
                    self.states[key].held.push(held);
                    self.fold.held.insert(index, held);
                    self.fold.refused.insert(index, (rank, why));
                }
            }
        }
    }

    fn truncate(&mut self, index: usize) {
        let change = &self.steps.changes[index];
        let (rank, order) = (self.rank_of(change, None), change.order);
        // A replayed truncate must not delete the rows of a later snapshot.
        let is_replay = self.floor.is_some_and(|floor| floor.position.is_some() && floor.position == rank.position);
        match self.judge(change, rank, None) {
            _ if is_replay => return self.fold.outdated += 1,
            Verdict::Outdated => return self.fold.outdated += 1,
            Verdict::InDoubt(why) if !self.steps.table.options.is_forced => {
                return drop(self.fold.refused.insert(index, (rank, why.to_owned())));
            }
            _ => {}
        }
        let rank = self.accept(change, rank, None);
        (self.floor, self.fold.upsert.truncated) = (Some(rank), Some((rank, order)));
        let truncated = self.states.iter_mut().filter(|state| state.rank.is_some_and(|old| rank.beats(old, order)));
        truncated.for_each(|state| (state.rank, state.row) = (None, Row::Absent));
    }

    /// Fails with the words for a dead letter.
    fn apply(&mut self, index: usize, key: usize, mut rank: Rank) -> Result<(), String> {
        let (action, change, old) =
            (&self.steps.steps[index].action, &self.steps.changes[index], self.states[key].rank);
        let is_unordered = matches!(change.order, Order::Lost(_));
        match self.judge(change, rank, old) {
            Verdict::Newer => {}
            Verdict::InDoubt(_) if self.steps.table.options.is_forced => rank.position = None,
            Verdict::InDoubt(why) => return Err(why.to_owned()),
            Verdict::Outdated => {
                self.fold.outdated += usize::from(!is_unordered || !self.mend(index, key, rank)?);
                return Ok(());
            }
        }
        let row = match action {
            // It may be the delete of a second row with that key, which went to the dead letters.
            Action::Delete
                if change.key_fields.is_none()
                    && self.is_held(change, key, rank)
                    && self.steps.table.expects_key(change) =>
            {
                return Err(lost_key(&self.steps.key()[0]));
            }
            Action::Delete => {
                self.set_one_of_two(index, key, rank, Row::Absent);
                return Ok(());
            }
            Action::Refuse(why) => return Err(why.clone()),
            _ if let Some(why) = self.may_be_deleted(change, rank, key) => return Err(why.to_owned()),
            Action::Put(row) => Some(row.clone()),
            _ => self.complete(index, key, rank).inspect_err(|_| self.states[key].incomplete.push(index))?,
        };
        let Some(row) = row else { return Ok(()) };
        if let Some(sent) = action.row() {
            self.check_nulls(change, key, sent).inspect_err(|_| self.states[key].incomplete.push(index))?;
        }
        let stored = action.missing();
        // A row that stops matching --where leaves the table.
        let row = change.shaped(row, stored, &self.steps.table.options)?;
        self.set_one_of_two(index, key, rank, row.map_or(Row::Absent, |row| Row::Made(index, row)));
        if let Some(new) = self.states[key].rank.filter(|_| is_unordered && !matches!(action, Action::Put(_))) {
            self.inherit(key, new, old.filter(|_| !matches!(action, Action::Complete(.., Verb::Create))), stored);
        }
        Ok(())
    }

    /// Makes a change's row its key's, and gives the rank that it is stored with.
    fn set(&mut self, index: usize, key: usize, rank: Rank, row: Row) -> Rank {
        let (position, is_absent) = (rank.position, matches!(row, Row::Absent));
        let rank = self.accept(&self.steps.changes[index], rank, self.states[key].rank);
        let former = std::mem::replace(&mut self.states[key].row, Row::Absent);
        self.put(key, rank, row);
        if is_absent {
            let kept = match &former {
                Row::Stored(_) if position.is_some() => Former::Stored,
                Row::Made(_, row) if position.is_some() => Former::Unwritten(row.clone()),
                _ => Former::Unneeded,
            };
            if let Some(position) = position.filter(|_| !matches!(former, Row::Absent)) {
                self.vacated.insert(position, (former, self.fold.upsert.deleted.len()));
            }
            self.fold.upsert.deleted.push((key, rank, kept));
        }
        for index in std::mem::take(&mut self.states[key].incomplete) {
            if self.fold.held.get(&index).is_some_and(|held| rank.follows(*held)) {
                self.fold.refused.remove(&index);
                self.fold.held.remove(&index);
            }
        }
        rank
    }

    fn put(&mut self, key: usize, rank: Rank, row: Row) {
        if let (Row::Made(index, row), true) = (&row, self.doubted.contains(&key)) {
            self.fold.trials.push((*index, row.clone()));
        }
        let state = &mut self.states[key];
        (state.rank, state.row, state.is_changed) = (Some(rank), row, true);
    }

    fn text(&self, row: &Row) -> Option<Bytes> {
        match row {
            Row::Absent => None,
            Row::Stored(place) => self.known.rows.get(place).map(restored),
            Row::Made(_, text) => Some(text.clone()),
        }
    }

    fn finish(mut self) -> Fold {
        // A small row can be half of a key change that matters only if the flush ends in its middle.
        let last = self.steps.changes.iter().rev().find_map(|change| change.rank.position);
        for (_, rank, former) in &mut self.fold.upsert.deleted {
            let is_needed = rank.position == last || rank.position < Some(0);
            if matches!(former, Former::Unwritten(row) if row.len() < TOASTABLE_BYTES && !is_needed) {
                *former = Former::Unneeded;
            }
        }
        for (key, state) in self.states.into_iter().enumerate().filter(|(_, state)| state.is_changed) {
            self.fold.upsert.replaced.push(key);
            if let (Row::Made(index, row), Some(rank)) = (state.row, state.rank) {
                self.fold.rows.push((index, row, rank));
            }
        }
        self.fold.rows.sort_unstable_by_key(|(index, ..)| *index);
        let held = self.fold.held.iter().filter_map(|(index, rank)| Some((self.steps.steps[*index].key?, *rank)));
        let is_needed = self.steps.table.keying.style != Some(Style::Rows);
        self.fold.upsert.held =
            held.filter(|(key, rank)| is_needed && !self.known.standings[*key].held.contains(rank)).collect();
        self.fold
    }
}
