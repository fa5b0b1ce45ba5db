//! What change events only hint at: that the database has changed rows or columns, and sent no event for those.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::decoder::ReadEvents;

use super::{Action, Body, ChangeEvent, Shape};
use crate::json::members;
use crate::merge::ChangeBatch;
use crate::model::{Column, Hint, Keying, OlderRows, ROW_HASH, Style, Timeline};
use crate::schema::{DS, RESCUED, SOURCE};

/// What one pass over a table's events finds.
#[derive(Default)]
pub(super) struct Signs {
    /// The events that drop the table, end a snapshot or bring another schema block.
    notable: Vec<usize>,
    shape: Option<*const Shape>,
    has_streamed: bool,
    pub has_snapshot: bool,
}

impl Signs {
    #[inline]
    pub fn see(&mut self, index: usize, event: &ChangeEvent, action: &Action) {
        self.has_snapshot |= event.rank.is_snapshot;
        if matches!(event.body, Body::Dropped) {
            self.notable.push(index);
        } else if event.is_event() && !event.is_redriven && !matches!(action, Action::Refuse(_)) {
            let shape = event.shape.as_ref().map(Arc::as_ptr);
            self.has_streamed |= !event.rank.is_snapshot;
            if std::mem::replace(&mut self.shape, shape) != shape || event.ends_snapshot {
                self.notable.push(index);
            }
        }
    }
}

impl ReadEvents {
    /// The table's keying with the hints that these events give.
    pub(super) fn hinted(&self, signs: &Signs, batch: &ChangeBatch, timeline: &Timeline, columns: &[Column]) -> Keying {
        let (mut keying, mut shapes, mut filled) = (self.table.keying.clone(), Vec::new(), BTreeSet::new());
        if keying.key.is_empty() || matches!(keying.style, None | Some(Style::Rows)) {
            return keying;
        }
        keying.streamed |= signs.has_streamed;
        for (event, change) in signs.notable.iter().map(|index| (&self.events[*index], &batch.changes[*index])) {
            let rows = OlderRows { arrival: change.rank.arrival, position: None };
            let mut replace = |hint: Hint| {
                keying.hints.retain(|known| std::mem::discriminant(known) != std::mem::discriminant(&hint));
                keying.hints.push(hint);
            };
            if matches!(event.body, Body::Dropped) && event.route.full_name() == self.table.keying.source {
                replace(Hint::DroppedTable { rows });
            }

            if let Some(position) = change.rank.position.filter(|_| event.ends_snapshot && !self.table.keying.merged) {
                let position = Some((timeline.of_change(change.rank, change.logged).epoch, position));
                replace(Hint::StaleRows { rows: OlderRows { position, ..rows } });
            }

            let Some(shape) = event.shape.as_ref().filter(|it| !shapes.contains(&Arc::as_ptr(it))) else {
                continue;
            };
            let is_first = self.table.columns.is_empty() && shapes.is_empty();
            shapes.push(Arc::as_ptr(shape));
            for (sent, column) in
                shape.columns.iter().filter_map(|sent| Some((sent, Column::named(columns, sent.field())?)))
            {
                let is_successor = columns.iter().any(|old| old.notes.successor.as_ref() == Some(&column.name));
                let is_new = filled.insert(&column.name) && Column::find(&self.table.columns, &column.name).is_none();
                if is_new && !is_first && !is_successor && shape.filled.iter().any(|name| name == sent.field()) {
                    keying.hints.push(Hint::AddedDefault { column: column.name.clone(), rows });
                }
            }
        }
        keying.hints.retain(|hint| !(keying.streamed && matches!(hint, Hint::PartitionedParent { .. })));
        keying
    }

    /// An event's row has all of its table's columns. Notes which have gone, and which came as they went.
    pub(super) fn note_gone_columns(&self, columns: &mut [Column]) {
        if self.table.keying.style != Some(Style::Enveloped) || self.events.relation().is_some() {
            return;
        }
        let is_whole = |index: &usize| {
            let event = &self.events[*index];
            self.actions[*index].row().is_some()
                && !event.is_redriven
                && event.is_event()
                && event.style == Some(Style::Enveloped)
        };
        let whole = || (0..self.events.len()).filter(is_whole).map(|index| &self.actions[index]);
        let sent = |action: &Action| -> BTreeSet<usize> {
            let fields = action.row().and_then(|row| members(row).ok()).unwrap_or_default();
            let missing = if let Action::Complete(_, missing) = action { &missing[..] } else { &[] };
            let names = fields.iter().map(|field| &*field.name).chain(missing.iter().map(String::as_str));
            names.filter_map(|name| Column::find(columns, name)).collect()
        };
        let (Some(first), Some(has)) = (whole().next().map(sent), whole().next_back().map(sent)) else { return };
        let stored = self.table.columns.len();
        let is_the_databases = |column: &Column| {
            let is_derived =
                self.target.partitions.iter().any(|it| it.derivation.is_some() && it.column == column.name);
            let is_ours = self.table.is_own(column) || [RESCUED, SOURCE, DS, ROW_HASH].contains(&column.name.as_str());
            !is_derived && !is_ours && self.table.options.keeps_as_sent(&column.name)
        };
        let was_there = |index: usize| if stored == 0 { first.contains(&index) } else { index < stored };
        let own: Vec<_> = (0..columns.len()).filter(|index| is_the_databases(&columns[*index])).collect();
        let mut came: Vec<_> = own.iter().copied().filter(|index| has.contains(index) && !was_there(*index)).collect();
        for index in own {
            let is_gone = !has.contains(&index) && (was_there(index) || first.contains(&index));
            if is_gone == columns[index].notes.is_gone {
                continue;
            }
            let alike = came.iter().position(|new| is_gone && columns[*new].kind == *columns[index].wanted_kind());
            let successor = alike.map(|place| columns[came.remove(place)].name.clone());
            let notes = columns[index].notes_mut();
            (notes.is_gone, notes.successor) = (is_gone, successor.or(notes.successor.take()));
        }
    }
}
