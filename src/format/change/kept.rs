//! A fold's history and its marked rows, as batches. Each has the columns that its rows were read or decoded with.

use anyhow::Result;
use arrow_array::RecordBatch;

use super::decoder::ReadEvents;
use super::folded::with_rank;
use crate::merge::{Marked, Row, Step, StepKind, TypedRow, gather_in_any_order};
use crate::model::{Column, Timestamp};

/// What a history records of a change besides its row.
#[derive(Clone, Copy)]
pub struct Accepted {
    pub kind: StepKind,
    pub position: Option<i64>,
    pub time: Timestamp,
    /// Its place among its commit's changes, from 1.
    pub number: i64,
}

/// The changes of one flush.
#[derive(Default)]
pub struct Steps {
    pub rows: Vec<(RecordBatch, Vec<Accepted>)>,
    /// The change that removes stored rows all at once: a truncate, or else the last.
    pub sweep: Option<Accepted>,
    pub count: i64,
}

fn typed(row: &Row) -> Option<&TypedRow> {
    if let Row::Typed(row) = row { Some(row) } else { None }
}

impl ReadEvents {
    fn accepted(&self, index: usize, kind: StepKind, number: i64) -> Accepted {
        let event = &self.events[index];
        let time = event.logged.time.unwrap_or_else(|| event.batch.provenance(event.message()).arrived);
        Accepted { kind, position: event.rank.position, time, number }
    }

    /// A change that its connector has sent again is left out.
    pub(super) fn steps(&self, steps: &[Step]) -> Result<Steps> {
        let is_repeat = |step: &Step| {
            let values =
                |row| serde_json::from_slice::<serde_json::Value>(&self.text(row, None)).map(without_nulls).ok();
            step.tie.as_ref().zip(step.row.as_ref()).is_some_and(|(old, new)| values(old) == values(new))
        };
        let numbered = steps.iter().zip(1..).filter(|(step, _)| !is_repeat(step));
        let all = Vec::from_iter(
            numbered.map(|(step, number)| (step.row.as_ref(), self.accepted(step.index, step.kind, number))),
        );
        let (count, last) =
            (steps.len() as i64 + 1, self.events.len().checked_sub(1).filter(|_| self.table.options.keeps_history));
        let sweep = all.iter().find(|(row, _)| row.is_none()).map(|(_, truncate)| *truncate);
        Ok(Steps {
            rows: gather_in_any_order(all.iter().filter_map(|(row, accepted)| Some((typed((*row)?)?, *accepted))))?,
            sweep: sweep.or(last.map(|last| self.accepted(last, StepKind::Delete, count))),
            count,
        })
    }

    /// With those of the table's `columns` that are Alluvium's own. `tell` is given each one's key in turn.
    pub(super) fn marked(
        &self,
        marked: &[Marked],
        columns: &[Column],
        tell: impl FnMut(Option<usize>),
    ) -> Result<Vec<RecordBatch>> {
        let batches = gather_in_any_order(marked.iter().filter_map(|it| Some((typed(&it.row)?, it))))?;
        batches.iter().flat_map(|(_, marked)| marked).map(|it| it.key).for_each(tell);
        let own = Vec::from_iter(columns.iter().filter(|column| self.table.is_own(column)).cloned());
        let with_own = |(rows, marked): (RecordBatch, Vec<&Marked>)| {
            let own = with_rank(&rows, &own, marked.iter().map(|it| &it.rank), true)?;
            let named = |rows: &RecordBatch| {
                Vec::from_iter(
                    rows.schema_ref().fields().iter().map(|it| it.name().clone()).zip(rows.columns().to_vec()),
                )
            };
            Ok(RecordBatch::try_from_iter([named(&rows), named(&own)].concat())?)
        };
        batches.into_iter().map(with_own).collect()
    }
}

fn without_nulls(mut row: serde_json::Value) -> serde_json::Value {
    row.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    row
}
