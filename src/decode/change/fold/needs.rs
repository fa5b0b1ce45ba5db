//! What a fold must be told of the table besides its keys' standings.

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use serde_json::Value;

use super::{displaced, partial};
use crate::decode::change::steps::{Action, Steps, is_rank_column};
use crate::decode::change::{Change, Verb, mongo};
use crate::decode::json::members;
use crate::decode::target::{RESCUED, SOURCE};
use crate::record::{Column, Floors, KeyHash, Order, Place, Rank, Standing, Timeline, Timestamp, Type};

/// What the table and others have said.
#[derive(Default)]
pub struct Known {
    /// One for each key.
    pub standings: Vec<Standing>,
    pub timeline: Timeline,
    pub floors: Floors,
    pub now: Timestamp,
    /// A delete before this may have been forgotten.
    pub forgotten_before: Timestamp,
    /// The rows that deletes at these positions removed.
    pub vacated: HashMap<i64, Place>,
    /// The ranks of the changes that set the values which later ones lacked.
    pub inherited: HashMap<KeyHash, Rank>,
    pub rows: HashMap<Place, Bytes>,
    /// MongoDB's own document for each key that it has been asked for. `None` without `--lookup`.
    pub documents: Option<HashMap<usize, Option<Value>>>,
}

impl Steps {
    /// The changes that have a key, each with its action and what the table has for that key.
    fn keyed<'a>(&'a self, known: &'a Known) -> impl Iterator<Item = (&'a Change, &'a Action, KeyHash, &'a Standing)> {
        let steps = self.changes.iter().zip(&self.steps);
        steps.filter_map(|(change, step)| {
            Some((change, &step.action, self.keys[step.key?], &known.standings[step.key?]))
        })
    }

    /// The table's array columns that a change has as null, if that may mean that they are unchanged.
    fn null_arrays<'a>(change: &Change, action: &Action, arrays: &'a [Column]) -> Vec<&'a str> {
        let row = action.row().filter(|_| !arrays.is_empty() && change.verb_without_before().is_some());
        let nulls =
            row.and_then(|row| members(row).ok()).into_iter().flatten().filter(|member| member.value == b"null");
        nulls.filter_map(|member| Some(&*arrays[Column::find(arrays, &member.name)?].name)).collect()
    }

    fn arrays(&self) -> Vec<Column> {
        self.table.columns.iter().filter(|column| matches!(column.kind, Type::Array(_))).cloned().collect()
    }

    /// The positions of the changes that may be half of a key change, and need the row that the other half removed.
    fn key_change_positions(&self, known: &Known) -> HashSet<i64> {
        let arrays = self.arrays();
        let needs_row = |change: &Change, action: &Action| {
            matches!(action, Action::Complete(..))
                || (change.verb_without_before() == Some(Verb::Create)
                    && !Self::null_arrays(change, action, &arrays).is_empty())
        };
        let needing = self.keyed(known).filter(|(change, action, ..)| needs_row(change, action));
        needing.filter_map(|(change, ..)| change.rank.position).collect()
    }

    /// The positions to ask for in [`Known::vacated`].
    pub fn wanted_positions(&self, known: &Known) -> Vec<i64> {
        let displaced = self
            .keyed(known)
            .filter_map(|(change, _, _, standing)| standing.row.and(displaced::newcomer(change, standing.rank?)));
        displaced
            .flat_map(|position| displaced::marker_positions(position).into_iter().chain([position]))
            .chain(self.key_change_positions(known))
            .collect()
    }

    fn is_late(change: &Change, row: Rank, known: &Known) -> bool {
        !known.timeline.of_change(change.rank, change.logged).follows(row)
    }

    /// The markers to ask for in [`Known::inherited`].
    pub fn wanted_markers(&self, known: &Known) -> Vec<KeyHash> {
        let unordered = self.keyed(known).filter(|(change, ..)| matches!(change.order, Order::Lost(_)));
        let markers = unordered.filter_map(|(change, action, key, standing)| {
            let is_partial = matches!(action, Action::Complete(..) | Action::Patch);
            let row = standing.rank.filter(|row| is_partial || Self::is_late(change, *row, known))?;
            Some(partial::markers_for(action, key, row))
        });
        markers.flatten().collect()
    }

    /// The stored rows that changes may build on, and the columns to read of them.
    pub fn wanted_rows(&self, known: &Known) -> (Vec<Place>, Vec<String>) {
        let (positions, arrays) = (self.key_change_positions(known), self.arrays());
        let mut places: Vec<_> = positions.iter().filter_map(|position| known.vacated.get(position).copied()).collect();
        let (mut columns, mut is_whole) = (HashSet::default(), false);
        // The rows that this flush's creates may displace.
        let mut created = HashMap::default();
        for (change, action, key, standing) in self.keyed(known) {
            let arrays = Self::null_arrays(change, action, &arrays);
            let mut is_wanted = !arrays.is_empty() || matches!(action, Action::Complete(..) | Action::Patch);
            columns.extend(arrays);
            match action {
                Action::Complete(_, missing, _) => columns.extend(missing.iter().map(String::as_str)),
                Action::Patch => _ = columns.insert(mongo::DOCUMENT),
                Action::Delete => {
                    is_wanted = change.rank.position.is_some_and(|position| positions.contains(&position))
                }
                _ => {}
            }
            if let Some(row) = standing.rank.filter(|_| standing.row.is_some()) {
                let mut markers = displaced::newcomer(change, row).into_iter().flat_map(displaced::marker_positions);
                let displaced = markers.find_map(|position| known.vacated.get(&position));
                let is_doubled = displaced.is_some()
                    || created.get(&key).is_some_and(|create| displaced::newcomer(change, *create).is_some());
                let is_overtaken = !known.inherited.is_empty()
                    && Self::is_late(change, row, known)
                    && partial::markers_for(action, key, row).iter().any(|marker| known.inherited.contains_key(marker));
                (is_wanted, is_whole) =
                    (is_wanted || is_doubled || is_overtaken, is_whole || is_doubled || is_overtaken);
                places.extend(displaced);
                created.extend((change.verb_without_before() == Some(Verb::Create)).then_some((key, change.rank)));
            }
            places.extend(standing.row.filter(|_| is_wanted));
        }
        let is_sent =
            |column: &&Column| !(is_rank_column(column) || (self.table.options.metadata && column.name == SOURCE));
        columns.extend(self.table.columns.iter().filter(|_| is_whole).filter(is_sent).map(|column| &*column.name));
        columns.insert(RESCUED);
        (places, columns.into_iter().map(str::to_owned).collect())
    }
}
