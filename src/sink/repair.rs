//! Lands the rows that a mirror has wrong, ranked as a copy's, and removes those that its database lacks.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{BooleanArray, RecordBatch, TimestampMicrosecondArray};
use arrow_select::filter::filter_record_batch;

use super::budgets::Budgets;
use super::compare::Reading;
use super::history::History;
use super::index::{Downstream, KeyIndex};
use super::options::TableOptions;
use super::upkeep::FILE_BYTES;
use super::writer::{Role, TableWriter};
use crate::delta::read::conformed;
use crate::delta::{CommitOutcome, Definition, Outlet, Store, Table};
use crate::format::{Accepted, Events};
use crate::merge::{DeletedRow, Effects, StepKind};
use crate::model::{ARRIVAL, Column, KeyHash, KeyState, Keying, POSITION, RANK_COLUMNS, Rank, UTC};

/// After losing this often, it asks writers for a turn.
const PATIENCE: usize = 2;

pub struct Repairer {
    writer: TableWriter,
    pub budgets: Budgets,
    reading: Reading,
    /// Where the table's history is, if it has one.
    history: Option<Store>,
}

impl Repairer {
    pub fn new(
        table: Table,
        options: Arc<TableOptions>,
        history: Option<Store>,
        budgets: Budgets,
        reading: Reading,
    ) -> Self {
        Self { writer: TableWriter::new(table, Role::Only, options, &budgets), budgets, reading, history }
    }

    pub fn columns(&self) -> Result<&[Column]> {
        Ok(&self.writer.table.existing()?.columns)
    }

    /// Each key's state, unless it has had a change that the copy may lack.
    async fn states(&mut self, keys: &[KeyHash]) -> Result<Vec<Option<KeyState>>> {
        let TableWriter { table, keys: index, .. } = &mut self.writer;
        table.refresh().await?;
        let keying = &table.existing()?.keying;
        index.sync(table, &keying.key).await?;
        let states = if keying.is_keyless() { index.equals(keys).await? } else { index.key_states(keys).await? };
        let epoch = index.timeline().ended.len() as u32;
        let is_newer = |rank: Rank| {
            // Debezium gives a change's own position, which may be far before its commit's.
            (rank.epoch == epoch
                && rank
                    .in_database()
                    .is_some_and(|(position, _)| position >= self.reading.position + i64::from(rank.is_snapshot)))
                || (keying.relation.is_none() && rank.arrival >= self.reading.time.0)
        };
        let is_truncated = index.floors(table).truncated.is_some_and(is_newer);
        let has_changed = |it: &KeyState| it.rank.into_iter().chain(it.equals.iter().map(|it| it.0)).any(is_newer);
        Ok(states.into_iter().map(|state| Some(state).filter(|it| !is_truncated && !has_changed(it))).collect())
    }

    pub async fn are_newer(&mut self, keys: &[KeyHash]) -> Result<Vec<bool>> {
        Ok(self.states(keys).await?.iter().map(Option::is_none).collect())
    }

    /// Those that the database has gained with no change to any row.
    pub async fn add_columns(&mut self, all: &[Column]) -> Result<()> {
        let world = self.writer.table.world().clone();
        let grown = |table: &Definition| {
            let is_new =
                |it: &&Column| Column::find(&table.columns, &it.name).is_none() && !RANK_COLUMNS.contains(&&*it.name);
            let columns = Vec::from_iter(table.columns.iter().chain(all.iter().filter(is_new)).cloned());
            (columns.len() > table.columns.len()).then(|| table.with_columns(&columns, &world)).transpose()
        };
        self.writer.redefine(grown).await
    }

    /// For a table that has been found equal to its database, or made so.
    pub async fn clear_hints(&mut self, seen: &Keying) -> Result<()> {
        let cleared = |table: &Definition| {
            let mut keying = table.keying.clone();
            keying.hints.retain(|hint| !seen.hints.contains(hint));
            (keying != table.keying).then(|| table.clone().with_keying(keying)).transpose()
        };
        self.writer.redefine(cleared).await
    }

    /// Each batch comes with its rows' keys. Gives how many keys had no newer change.
    pub async fn land(&mut self, batches: &[(RecordBatch, Vec<KeyHash>)], extra: &[KeyHash]) -> Result<u64> {
        let keys = Vec::from_iter(batches.iter().flat_map(|(_, keys)| keys).chain(extra).copied());
        for attempt in 0.. {
            let states = self.states(&keys).await?;
            let count = states.iter().flatten().count() as u64;
            if count == 0 || self.commit(batches, &keys, states, attempt > PATIENCE).await? {
                return Ok(count);
            }
            if attempt >= PATIENCE {
                self.writer.table.ask_for_turn("REWRITE START").await?;
            }
        }
        Ok(0)
    }

    /// False if another writer came first.
    async fn commit(
        &mut self,
        batches: &[(RecordBatch, Vec<KeyHash>)],
        keys: &[KeyHash],
        states: Vec<Option<KeyState>>,
        ends_turn: bool,
    ) -> Result<bool> {
        let (writer, limits) = (&mut self.writer, self.budgets.writer_limits(FILE_BYTES, 2));
        let (definition, world) = (writer.table.existing()?.clone(), writer.table.world().clone());
        if let Some(store) = self.history.take() {
            writer.history = Some(History::of(&writer.table, store).await?);
        }
        let mut recorder = writer.recorder(&Events::default(), &definition, &self.budgets, limits).await?;
        let after = KeyIndex::latest_arrival(&writer.table).map_or(0, |latest| latest + 1);
        let (arrival, time) = (Rank::writer_arrival(world.now().0.max(after)), world.now());
        let mut effects =
            Effects { timeline: writer.keys.timeline().clone(), arrival: Some(arrival), ..Effects::default() };
        let mut outlet = Outlet::new(writer.table.store().clone(), definition.clone(), limits);
        let (mut indices, mut written) = (0..keys.len(), Vec::new());
        for (rows, _) in batches {
            let own = Vec::from_iter(indices.by_ref().take(rows.num_rows()));
            let rows =
                filter_record_batch(rows, &BooleanArray::from_iter(own.iter().map(|it| Some(states[*it].is_some()))))?;
            let rows = arrived(conformed(rows, &definition.columns, &world)?, arrival)?;
            let own = Vec::from_iter(own.into_iter().filter_map(|key| Some((key, states[key].as_ref()?))));
            effects.written.extend(own.iter().map(|(key, _)| key));
            effects.replaced.extend(own.iter().filter(|(_, state)| state.row.is_some()).map(|(key, _)| key));
            if let Some(recorder) = &mut recorder {
                let positions = rows.column_by_name(POSITION).and_then(|it| it.as_primitive_opt::<Int64Type>());
                let position = |row| positions.map(|positions| positions.value(row));
                let change = |row| Accepted { kind: StepKind::Snapshot, position: position(row), time, number: 1 };
                recorder.push(rows.clone(), &Vec::from_iter((0..rows.num_rows()).map(change))).await?;
            }
            written.push((rows.clone(), own.iter().map(|(_, it)| it.row.is_some() || !it.marked.is_empty()).collect()));
            outlet.push(rows).await?;
        }
        let position = Column::find(&definition.columns, POSITION).map(|_| self.reading.position - 1);
        for (key, state) in indices.filter_map(|key| Some((key, states[key].as_ref()?))) {
            for place in state.row.iter().chain(&state.doubles) {
                effects.purged.entry(place.file).or_default().insert(place.row.into());
            }
            effects.deleted.push((key, Rank { position, arrival, ..Rank::UNKNOWN }, DeletedRow::Unneeded));
        }

        let sweep = Some(Accepted { kind: StepKind::Delete, position, time, number: 1 });
        let marks_deletes = definition.keying.marks_deletes && writer.options.decode.marks_deletes;
        let mut downstream = Downstream { recorder, sweep, marks_deletes, fills_marks: false, written, limits };
        let mut proposal = writer.table.propose_upkeep("REPAIR")?;
        let states = Vec::from_iter(states.into_iter().map(Option::unwrap_or_default));
        writer.keys.apply(&writer.table, &mut proposal, &effects, (keys, &states), &mut downstream).await?;
        proposal.adds.extend(outlet.finish().await?);
        if let Some(recorder) = downstream.recorder {
            recorder.decide(&mut proposal, 1).await?;
        }
        if ends_turn {
            proposal.end_turn();
        }
        let is_committed = matches!(writer.table.commit(&proposal).await?, CommitOutcome::Committed(_));
        writer.keys.store().forget();
        writer.publish_history().await.map(|()| is_committed)
    }
}

fn arrived(rows: RecordBatch, arrival: i64) -> Result<RecordBatch> {
    let mut columns = rows.columns().to_vec();
    if let Ok(index) = rows.schema_ref().index_of(ARRIVAL) {
        columns[index] = Arc::new(TimestampMicrosecondArray::from_value(arrival, rows.num_rows()).with_timezone(UTC));
    }
    Ok(RecordBatch::try_new(rows.schema(), columns)?)
}
