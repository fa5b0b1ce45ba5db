//! What a fold must be told of the table besides its keys' states.

use foldhash::{HashMap, HashSet};
use serde_json::Value;

use super::{Change, ChangeBatch, Dialect, Op, Row, Run, displaced, partial};
use crate::model::{Floors, KeyHash, KeyState, Order, Rank, RowAddress, Timeline, Timestamp};

/// What the table and others have said.
#[derive(Clone, Default)]
pub struct Known {
    /// One for each key.
    pub key_states: Vec<KeyState>,
    pub timeline: Timeline,
    pub floors: Floors,
    pub run: Option<Run>,
    pub now: Timestamp,
    /// A delete before this may have been forgotten.
    pub forgotten_before: Timestamp,
    /// The rows that deletes at these positions removed.
    pub vacated: HashMap<i64, RowAddress>,
    /// The ranks of the changes that set the values which later ones lacked.
    pub inherited: HashMap<KeyHash, Rank>,
    pub rows: HashMap<RowAddress, Row>,
    /// MongoDB's own document for each key that it has been asked for. `None` without `--lookup`.
    pub documents: Option<HashMap<usize, Option<Value>>>,
}

/// The stored rows that changes may build on, and what to read of them.
#[derive(Default)]
pub struct Wanted {
    pub rows: Vec<RowAddress>,
    pub columns: HashSet<String>,
    pub has_documents: bool,
    /// Some are compared or written again, so every column is needed.
    pub is_whole: bool,
}

impl ChangeBatch {
    /// The changes that have a key, each with its index and what the table has for that key.
    fn keyed<'a>(&'a self, known: &'a Known) -> impl Iterator<Item = (usize, &'a Change, KeyHash, &'a KeyState)> {
        let changes = self.changes.iter().enumerate();
        changes
            .filter_map(|(index, change)| Some((index, change, self.keys[change.key?], &known.key_states[change.key?])))
    }

    /// The positions of the changes that may be half of a key change, and need the row that the other half removed.
    pub fn key_change_positions(&self, dialect: &dyn Dialect) -> HashSet<i64> {
        let needing = self.changes.iter().enumerate().filter(|(index, change)| {
            matches!(change.op, Op::Partial(..)) || (change.traits.is_create && !dialect.null_arrays(*index).is_empty())
        });
        needing.filter_map(|(_, change)| change.rank.position.filter(|_| change.order != Order::Exact)).collect()
    }

    /// The positions to ask for in [`Known::vacated`], besides those of key changes.
    pub fn displaced_positions(&self, known: &Known) -> Vec<i64> {
        let displaced = self
            .keyed(known)
            .filter_map(|(_, change, _, state)| state.row.and(displaced::newcomer(change, state.rank?)));
        displaced.flat_map(|position| displaced::marker_positions(position).into_iter().chain([position])).collect()
    }

    /// The markers to ask for in [`Known::inherited`].
    pub fn wanted_markers(&self, known: &Known, dialect: &dyn Dialect) -> Vec<KeyHash> {
        let unordered = self.keyed(known).filter(|(_, change, ..)| matches!(change.order, Order::Lost(_)));
        let markers = unordered.filter_map(|(index, change, key, state)| {
            let row = state.rank.filter(|row| change.op.builds_on_row() || is_late(change, *row, known))?;
            Some(partial::markers_for(&change.op, &dialect.sent_columns(index), key, row))
        });
        markers.flatten().collect()
    }

    /// In a table with no key: the rows that deletes may remove, if their values are kept.
    pub fn wanted_equals(&self, known: &Known) -> Wanted {
        let mut deletes = HashMap::<usize, usize>::default();
        let removing = self
            .changes
            .iter()
            .filter(|it| self.keeps_old_rows() && (matches!(it.op, Op::Delete) || it.rank.is_snapshot));
        removing.filter_map(|change| change.key).for_each(|key| *deletes.entry(key).or_default() += 1);
        let first =
            |(key, count): (usize, usize)| known.key_states[key].equals.iter().filter_map(|it| it.1).take(count);
        Wanted { rows: deletes.into_iter().flat_map(first).collect(), is_whole: true, ..Wanted::default() }
    }

    pub fn wanted_rows(&self, known: &Known, key_changes: &HashSet<i64>, dialect: &dyn Dialect) -> Wanted {
        let rows = key_changes.iter().filter_map(|position| known.vacated.get(position).copied()).collect();
        // `created` has the rows that this flush's creates may displace.
        let (mut wanted, mut created) = (Wanted { rows, ..Wanted::default() }, HashMap::default());
        let truncates = self.keeps_old_rows() && self.changes.iter().any(|it| matches!(it.op, Op::Truncate));
        for (index, change, key, state) in self.keyed(known) {
            let arrays = dialect.null_arrays(index);
            let is_vacating = matches!(change.op, Op::Delete)
                && change.rank.position.is_some_and(|position| key_changes.contains(&position));
            let mut is_wanted =
                !arrays.is_empty() || change.op.builds_on_row() || is_vacating || self.hands_on_row(index);
            wanted.columns.extend(arrays.into_iter().chain(change.op.missing().iter().cloned()));
            wanted.has_documents |= matches!(change.op, Op::Patch) || change.traits.has_shard_key;
            // Even a truncate at a low position removes rows, if it shows that the log has started over.
            let is_kept = truncates || (self.keeps_old_rows() && self.needs_old_row(change, state));
            is_wanted |= change.traits.has_shard_key || is_kept;
            wanted.is_whole |= is_kept;
            if let Some(row) = state.rank.filter(|_| state.row.is_some()) {
                let mut markers = displaced::newcomer(change, row).into_iter().flat_map(displaced::marker_positions);
                let displaced = markers.find_map(|position| known.vacated.get(&position));
                let is_doubled = displaced.is_some()
                    || created.get(&key).is_some_and(|create| displaced::newcomer(change, *create).is_some());
                let markers = || partial::markers_for(&change.op, &dialect.sent_columns(index), key, row);
                let is_overtaken = !known.inherited.is_empty()
                    && is_late(change, row, known)
                    && markers().iter().any(|marker| known.inherited.contains_key(marker));
                is_wanted |= is_doubled || is_overtaken;
                wanted.is_whole |= is_doubled || is_overtaken;
                wanted.rows.extend(displaced);
                let may_displace = change.traits.is_create && change.traits.may_defer && !change.rank.is_snapshot;
                created.extend(may_displace.then_some((key, change.rank)));
            }
            wanted.rows.extend(state.row.filter(|_| is_wanted));
        }
        wanted
    }
}

fn is_late(change: &Change, row: Rank, known: &Known) -> bool {
    !known.timeline.of_change(change.rank, change.logged).follows(row)
}
