//! Folds a table's changes, and gives the outcome as the table will hold it: rows with their ranks, and dead letters.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow_array::{ArrayRef, BooleanArray, Int64Array, RecordBatch, TimestampMicrosecondArray};
use arrow_schema::Schema;

use super::decoder::ReadEvents;
use super::hints::Signs;
use super::kept::Steps;
use super::toast::TOASTABLE_BYTES;
use super::{Action, ChangeDecoder, Destination, Reread};
use crate::format::{Remark, Snapshots};
use crate::merge::{ChangeBatch, DeletedRow, Effects, Fold, Known, Lookup, Op, Row, TypedRow, gather};
use crate::model::{
    ARRIVAL, Column, DELETED, DeadLetter, Hint, Keying, OVERLAP, POSITION, Partition, Rank, SNAPSHOT, Type, UTC,
    arrow_fields,
};

use crate::schema::Target;
pub enum Outcome {
    Folded(Box<Folded>),
    /// Ask the database for these keys' documents, and fold again.
    NeedsLookup(BTreeMap<usize, Lookup>),
    /// Start again, with these keys' rows as events that come first.
    NeedsReread(Box<Reread>),
}

pub struct Folded {
    pub rows: Vec<RecordBatch>,
    /// For each of those rows in turn, and then for the marked ones, whether it takes the place of a stored one.
    pub replaces: Vec<bool>,
    /// The last values of deleted rows, which are to be stored too.
    pub marked: Vec<RecordBatch>,
    pub steps: Steps,
    pub effects: Effects,
    /// The table's, as it will be.
    pub columns: Vec<Column>,
    pub partitions: Vec<Partition>,
    pub keying: Keying,
    pub letters: Vec<DeadLetter>,
    /// How many of the flush's messages come before the first letter's.
    pub good_messages: Option<usize>,
    pub remarks: BTreeSet<Remark>,
    /// Those of the keying's hints that are about some of the new rows, and so are not cured.
    pub uncured: Vec<Hint>,
    pub has_snapshot: bool,
    pub filtered: usize,
    /// What the user is to be warned of.
    pub notices: Vec<String>,
    /// The changes that were applied, or found to be out of date.
    pub applied: usize,
    pub outdated: usize,
    /// A key change's create has come without its delete.
    pub is_overtaken: bool,
}

impl Folded {
    pub fn changes_nothing(&self) -> bool {
        let Effects { replaced, removed, purged, deleted, truncated, .. } = &self.effects;
        self.rows.is_empty()
            && replaced.is_empty()
            && removed.is_empty()
            && purged.is_empty()
            && deleted.is_empty()
            && truncated.is_none()
    }
}

impl ChangeDecoder {
    /// The rows that the fold itself has made are decoded after it. If one is bad or needs new columns, it is done
    /// again.
    pub async fn fold(&mut self, known: &Arc<Known>) -> Result<Outcome> {
        loop {
            let (read, batch, shared) = (self.read.clone(), self.batch.clone(), known.clone());
            let fold = move || {
                Ok(match read.table.options.is_keyed() {
                    true if read.table.keying.is_keyless() => batch.fold_keyless(&shared),
                    true => batch.fold(&shared, &*read),
                    false => batch.append_all(),
                })
            };
            let mut fold = self.world.compute(fold).await?;
            if !fold.lookups.is_empty() {
                return Ok(Outcome::NeedsLookup(fold.lookups));
            }
            let mut lacking = fold.rereads.values().map(|index| &self.read.events[*index]).peekable();
            if let Some((event, relation)) = lacking.peek().and_then(|event| Some((*event, event.relation()?))) {
                let key = self.read.table.key_fields(relation);
                let keys = lacking.map(|event| event.key_values(&key)).collect();
                return Ok(Outcome::NeedsReread(Box::new(Reread { event: event.clone(), key, keys })));
            }
            let rows = fold
                .rows
                .iter()
                .map(|(index, row, _)| (*index, row))
                .chain(fold.marked.iter().map(|it| (it.index, &it.row)));
            let rows =
                rows.chain(fold.steps.iter().flat_map(|it| it.row.iter().chain(&it.tie).map(|row| (it.index, row))));
            let encoded = |(index, row): (usize, &Row)| {
                if let Row::Encoded(text) = row { Some((index, text.clone())) } else { None }
            };
            let (texts, columns) =
                (Arc::new(Vec::from_iter(rows.filter_map(encoded))), self.read.target.columns.clone());
            let decoded = if texts.is_empty() { Vec::new() } else { self.decode(texts.clone(), true).await? };
            let mut made = Vec::new();
            for ((index, _), row) in texts.iter().zip(decoded) {
                match row {
                    Ok(row) => made.push(row),
                    Err(_) if !self.read.is_strict => {}
                    Err(why) => {
                        Arc::make_mut(&mut self.batch).changes[*index].op = Op::Refuse(why.clone());
                        Arc::make_mut(&mut self.read).actions.set(*index, Action::Refuse(why));
                    }
                }
            }
            if made.len() < texts.len() {
                Arc::make_mut(&mut self.read).is_strict = true;
            } else if columns == self.read.target.columns {
                let kept = fold
                    .marked
                    .iter_mut()
                    .map(|it| &mut it.row)
                    .chain(fold.steps.iter_mut().flat_map(|it| it.row.iter_mut().chain(&mut it.tie)));
                for row in kept.rev().filter(|row| matches!(row, Row::Encoded(_))) {
                    made.pop().into_iter().for_each(|decoded| *row = Row::Typed(decoded));
                }
                let (read, batch, known) = (self.read.clone(), self.batch.clone(), known.clone());
                let mut folded = self.world.compute(move || read.finish(&batch, fold, &made, &known)).await?;
                folded.notices.extend(self.seen.notice());
                folded.remarks.clone_from(&self.remarks);
                return Ok(Outcome::Folded(Box::new(folded)));
            }
        }
    }
}

impl ReadEvents {
    /// `made` are the fold's encoded rows, decoded.
    fn finish(&self, batch: &ChangeBatch, fold: Fold, made: &[TypedRow], known: &Known) -> Result<Folded> {
        let Fold { rows, marked, steps, refused, mut effects, outdated, is_overtaken, .. } = fold;
        let typed = rows.iter().filter_map(
            |(index, row, rank)| if let Row::Typed(row) = row { Some((row, (rank, *index))) } else { None },
        );
        let encoded =
            rows.iter().filter(|(_, row, _)| matches!(row, Row::Encoded(_))).map(|(index, _, rank)| (rank, *index));
        let has_positions = self.events.relation().is_some()
            || rows
                .iter()
                .map(|(.., rank)| rank)
                .chain(marked.iter().map(|it| &it.rank))
                .any(|rank| rank.position.is_some());
        let mut columns = layout(&self.table, &self.target, has_positions)?;
        self.note_gone_columns(&mut columns);
        // The events are too large to be passed over more than once.
        let (mut signs, mut applied, mut filtered) = (Signs::default(), 0, 0);
        for (index, (event, action)) in self.events.iter().zip(self.actions.iter()).enumerate() {
            signs.see(index, event, action);
            match action {
                Action::Unwanted => filtered += 1,
                Action::Skip => {}
                _ => applied += usize::from(!event.is_implied && !event.is_reread && !refused.contains_key(&index)),
            }
        }
        if batch.is_filtered {
            filtered += batch.changes.iter().filter(|change| matches!(change.op, Op::Put(None))).count();
        }
        let keying = self.hinted(&signs, batch, &effects.timeline, &columns);
        let is_about = |hint: &Hint, rank: &Rank| hint.rows().is_some_and(|rows| rows.contain(*rank));
        let replaces = self.table.options.snapshots == Snapshots::Replace;
        let stale = keying.hints.iter().find(|hint| replaces && matches!(hint, Hint::StaleRows { .. }));
        let kept =
            typed.chain(made.iter().zip(encoded)).filter(|(_, (rank, _))| stale.is_none_or(|it| !is_about(it, rank)));
        let (rows, (ranks, indices)): (Vec<&TypedRow>, (Vec<&Rank>, Vec<usize>)) = kept.unzip();
        let was_stored =
            |key: usize| known.key_states.get(key).is_some_and(|it| it.row.is_some() || !it.marked.is_empty());
        let mut replaces =
            Vec::from_iter(indices.into_iter().map(|index| batch.changes[index].key.is_some_and(was_stored)));
        let marked = self.marked(&marked, &columns, |key| replaces.push(key.is_some_and(was_stored)))?;
        let uncured =
            keying.hints.iter().filter(|hint| ranks.iter().any(|rank| is_about(hint, rank))).cloned().collect();
        let mut ranks = &ranks[..];
        let with_ranks = |batch: RecordBatch| {
            with_rank(&batch, &columns, ranks.split_off(..batch.num_rows()).unwrap_or_default().iter().copied(), false)
        };
        let rows = gather(&rows)?.into_iter().map(with_ranks).collect::<Result<_, _>>()?;
        self.encode_deleted(&mut effects);

        let restarts = effects.timeline.ended.iter().skip(known.timeline.ended.len());
        let restarts = restarts.filter_map(|(head, _)| head.logged.time).map(|time| {
            format!(
                "the database's log has started over, as after a failover or a restore, so the changes made after {time} \
                 now rank above all earlier ones; if the database has lost rows or changes, snapshot it into a new table"
            )
        });
        let letter =
            |(index, (rank, why)): (usize, (Rank, String))| self.events[index].letter(rank, why, &self.table.options);
        Ok(Folded {
            notices: restarts.collect(),
            rows,
            replaces,
            marked,
            steps: self.steps(&steps)?,
            effects,
            columns,
            partitions: self.target.partitions.clone(),
            keying,
            uncured,
            has_snapshot: signs.has_snapshot,
            filtered,
            applied,
            outdated,
            good_messages: refused.keys().next().map(|index| self.events[*index].messages_before as usize),
            letters: refused.into_iter().map(letter).collect(),
            remarks: BTreeSet::new(),
            is_overtaken,
        })
    }

    /// Rows that were deleted before they were written are stored as JSON, if a later change may need them.
    fn encode_deleted(&self, effects: &mut Effects) {
        // A small row can be half of a key change that matters only if the flush ends in its middle, or in a replay
        // that began there.
        let positions = || self.events.iter().filter_map(|event| event.rank.position);
        let ends = std::cell::LazyCell::new(|| [positions().next_back(), positions().max()]);
        for (_, rank, former) in &mut effects.deleted {
            let DeletedRow::Unwritten(index, row) = former else { continue };
            let text = match &self.actions[*index] {
                Action::Put(text) if self.table.options.rules.is_empty() && matches!(row, Row::Typed(_)) => {
                    text.clone()
                }
                _ => self.text(row, None),
            };
            let is_needed = text.len() >= TOASTABLE_BYTES || ends.contains(&rank.position) || rank.position < Some(0);
            *former = if is_needed { DeletedRow::Unwritten(*index, Row::Encoded(text)) } else { DeletedRow::Unneeded };
        }
    }
}

/// The table's columns in their order, then the new ones, then any rank columns that it lacks.
pub(super) fn layout(table: &Destination, target: &Target, has_positions: bool) -> Result<Vec<Column>> {
    if !table.options.is_keyed() {
        return Ok(target.columns.clone());
    }
    let mut decoded = target.columns.iter().cloned();
    let stored = table.columns.iter();
    let stored = stored.filter_map(|column| if table.is_own(column) { Some(column.clone()) } else { decoded.next() });
    let mut columns: Vec<_> = stored.collect();
    columns.extend(decoded);

    for (name, kind, is_needed) in [
        (POSITION, Type::Long, has_positions),
        (OVERLAP, Type::Long, has_positions),
        (SNAPSHOT, Type::Boolean, has_positions),
        (ARRIVAL, Type::Timestamp, true),
        (DELETED, Type::Boolean, table.keying.marks_deletes),
    ] {
        match Column::find(&columns, name).map(|index| &columns[index]) {
            _ if name == DELETED && !is_needed => {}
            Some(found) => ensure!(
                found.name == name && found.kind == kind && Column::find(&table.columns, name).is_some(),
                "a keyed table needs the name {name:?} for a column of its own; rename yours"
            ),
            None if is_needed => columns.push(Column::new(name, kind)),
            None => {}
        }
    }
    Ok(columns)
}

/// Decoded rows with all of the table's columns.
pub(super) fn with_rank<'r>(
    rows: &RecordBatch,
    columns: &[Column],
    ranks: impl Iterator<Item = &'r Rank> + Clone,
    are_deleted: bool,
) -> Result<RecordBatch> {
    let values = |column: &Column| {
        rows.column_by_name(&column.name).cloned().unwrap_or_else(|| match &*column.name {
            DELETED => Arc::new(BooleanArray::from(vec![are_deleted; rows.num_rows()])),
            name => rank_values(name, ranks.clone()),
        })
    };
    Ok(RecordBatch::try_new(Arc::new(Schema::new(arrow_fields(columns))), columns.iter().map(values).collect())?)
}

fn rank_values<'r>(name: &str, ranks: impl Iterator<Item = &'r Rank>) -> ArrayRef {
    match name {
        POSITION => Arc::new(ranks.map(|rank| rank.position).collect::<Int64Array>()),
        OVERLAP => Arc::new(Int64Array::from_iter_values(ranks.map(|rank| rank.overlap.into()))),
        SNAPSHOT => Arc::new(ranks.map(|rank| Some(rank.is_snapshot)).collect::<BooleanArray>()),
        _ => Arc::new(TimestampMicrosecondArray::from_iter_values(ranks.map(|rank| rank.arrival)).with_timezone(UTC)),
    }
}
