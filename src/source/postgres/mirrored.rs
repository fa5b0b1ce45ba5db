//! What is remembered of a table that is mirrored, and what each change to it calls for. No I/O.
//!
//! The log says nothing of migrations, and the catalog shows only the present. So a mirror takes the present's columns
//! at once, and the changes that are still to be read are matched to those by their numbers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::catalog::Table;
use crate::format::Route;
use crate::format::postgres::SentColumn;
use crate::model::{Engine, Relation};

/// A stored format; see docs/internals/format.md.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mirrored {
    #[serde(flatten)]
    pub table: Table,
    /// Its copy holds the changes that were committed before this.
    pub since: i64,
    pub copy: Progress,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    unsettled: Vec<Unsettled>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Progress {
    Due,
    /// It has come to this block of the leaf with this id.
    Begun(u32, u32),
    Done,
}

/// A column that was added or dropped at some time before a position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Unsettled {
    number: i16,
    until: i64,
    is_dropped: bool,
    /// A dropped one's, if it was ever seen.
    type_id: Option<u32>,
}

#[derive(Clone, Copy, Default)]
struct Candidate {
    type_id: Option<u32>,
    may_be_gone: bool,
    may_be_later: bool,
}

impl Table {
    pub fn route(&self, db: &str) -> Route {
        let (schema, table) = (Some(self.schema.clone()), Some(self.name.clone()));
        Route { db: Some(db.to_owned()), schema, table, ..Route::default() }
    }

    pub fn relation(&self, db: &str, seen: (i64, i64)) -> Relation {
        let name = |number: &i16| Some(self.columns.iter().find(|it| it.field.number == *number)?.field.name.clone());
        Relation {
            engine: Engine::Postgres,
            db: db.to_owned(),
            schema: Some(self.schema.clone()),
            table: self.name.clone(),
            id: self.id,
            fields: self.columns.iter().map(|column| column.field.clone()).collect(),
            key: self.key.iter().filter_map(name).collect(),
            has_old_rows: self.has_old_rows,
            is_sharded: false,
            seen,
        }
    }
}

impl Mirrored {
    pub fn new(mut table: Table) -> Self {
        table.columns.iter_mut().for_each(|column| column.field.default = None);
        Self { table, since: 0, copy: Progress::Due, unsettled: Vec::new() }
    }

    pub fn copy_again(&mut self) {
        (self.copy, self.unsettled) = (Progress::Due, Vec::new());
    }

    /// Takes the table as it is `now`, which is before the position `until`. Gives the reason if it must be copied
    /// again.
    pub fn follow(&mut self, mut now: Table, until: i64, has_rules: bool, came_empty: &[u32]) -> Option<&'static str> {
        let reason = self.reason_to_copy(&now, has_rules, came_empty);
        let (old, is_same) = (&self.table, self.table.id == now.id);
        for column in &mut now.columns {
            let (field, known) = (&mut column.field, old.columns.iter().map(|it| &it.field));
            match known.clone().find(|it| if is_same { it.number == field.number } else { it.name == field.name }) {
                Some(known) => {
                    field.default = known.default.clone().filter(|_| is_same && known.kind == field.kind);
                    field.former_names.clone_from(&known.former_names);
                    field
                        .former_names
                        .extend(Some(known.name.clone()).filter(|name| !known.former_names.contains(name)));
                    field.former_names.retain(|name| *name != field.name);
                }
                // With rules it is copied again, and a hashed column's default must not be stored.
                None => field.default = field.default.take().filter(|_| is_same && !has_rules),
            }
        }
        let is_live = |number: i16| now.columns.iter().any(|column| column.field.number == number);
        let change = |number, is_dropped, type_id| Unsettled { number, until, is_dropped, type_id };
        let dropped = old.columns.iter().filter(|column| !is_live(column.field.number));
        self.unsettled.extend(dropped.map(|column| change(column.field.number, true, Some(column.type_id))));
        for number in old.last_number + 1..=now.last_number {
            self.unsettled.push(change(number, false, None));
            self.unsettled.extend((!is_live(number)).then(|| change(number, true, None)));
        }
        self.table = now;
        reason.inspect(|_| self.copy_again())
    }

    fn reason_to_copy(&self, now: &Table, has_rules: bool, came_empty: &[u32]) -> Option<&'static str> {
        let old = &self.table;
        let leaf = |table: &'_ Table, id: u32| table.leaves.binary_search_by_key(&id, |leaf| leaf.id).ok();
        let has_other_leaves = old.leaves.iter().any(|it| leaf(now, it.id).is_none())
            || now.leaves.iter().any(|it| leaf(old, it.id).is_none() && !came_empty.contains(&it.id));
        let has_new_files =
            now.leaves.iter().any(|it| leaf(old, it.id).is_some_and(|at| old.leaves[at].file != it.file));
        let known = |number: i16| old.columns.iter().find(|column| column.field.number == number);
        let kept = || now.columns.iter().filter_map(|new| Some((known(new.field.number)?, new)));
        let added = || now.columns.iter().filter(|new| known(new.field.number).is_none());
        let has_default = added().any(|new| new.field.default.is_some());
        let is_renamed_or_dropped =
            kept().count() < old.columns.len() || kept().any(|(old, new)| old.field.name != new.field.name);
        let reasons = [
            (old.id != now.id, "it has been made again"),
            (
                old.membership != now.membership || added().any(|new| new.field.number <= old.last_number),
                "it has been published anew",
            ),
            (has_other_leaves, "a partition has been attached, detached or dropped"),
            (old.key != now.key, "its key has changed"),
            (
                kept().any(|(old, new)| old.type_id != new.type_id || old.field.kind != new.field.kind),
                "a column's type has changed",
            ),
            (kept().any(|(old, new)| !new.labels.starts_with(&old.labels)), "a value of an enum has been renamed"),
            (
                has_new_files
                    && (now.last_number > old.last_number || kept().any(|(old, new)| old.version != new.version)),
                "it has been rewritten as its columns changed, which sends no changes",
            ),
            // Only a truncate of the whole table is in the log.
            (
                has_new_files && now.is_partitioned,
                "a partition has been truncated or rewritten, which sends no changes",
            ),
            (has_new_files && matches!(self.copy, Progress::Begun(..)), "it has been rewritten during its copy"),
            (
                now.key.is_empty() && (has_default || is_renamed_or_dropped),
                "it has no key, and its columns have changed",
            ),
            (has_rules && has_default, "a new column has a default, which --where, --transform or --hash may read"),
        ];
        reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }

    /// Forgets what only the changes before this position could need.
    pub fn settle(&mut self, position: i64) {
        self.unsettled.retain(|change| change.until > position);
    }

    /// The numbers of the columns that a transaction which commits at this position has sent. `None` unless there is
    /// exactly one way in which the table can have had such columns. Names tell nothing, since they can be used again.
    pub fn numbers(&self, sent: &[SentColumn], commit: i64) -> Option<Vec<i16>> {
        let live = self
            .table
            .columns
            .iter()
            .map(|it| (it.field.number, Candidate { type_id: Some(it.type_id), ..Candidate::default() }));
        let mut candidates = BTreeMap::from_iter(live);
        let open = || self.unsettled.iter().filter(|change| commit < change.until);
        for change in open().filter(|change| change.is_dropped) {
            candidates
                .insert(change.number, Candidate { type_id: change.type_id, may_be_gone: true, may_be_later: false });
        }
        for change in open().filter(|change| !change.is_dropped) {
            candidates.entry(change.number).and_modify(|candidate| candidate.may_be_later = true);
        }
        // For each count of the sent columns, the way to match that many, or `None` if there are several.
        let (mut ways, mut whole) = (BTreeMap::from([(0, Some(Vec::new()))]), Vec::new());
        for (number, candidate) in candidates {
            whole.extend(ways.get(&sent.len()).filter(|_| candidate.may_be_later).cloned());
            let mut next = if candidate.may_be_gone { ways.clone() } else { BTreeMap::new() };
            for (count, mut way) in ways {
                if sent.get(count).is_some_and(|column| candidate.type_id.is_none_or(|own| own == column.type_id)) {
                    way.iter_mut().for_each(|way| way.push(number));
                    next.entry(count + 1).and_modify(|known| *known = None).or_insert(way);
                }
            }
            ways = next;
        }
        whole.extend(ways.remove(&sent.len()));
        whole.into_iter().reduce(|a, b| a.filter(|a| Some(a) == b.as_ref()))?
    }
}
