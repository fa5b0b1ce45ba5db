//! Which of a flush's positions go to the table's ledger, and what a writer keeps of them.

use std::sync::Arc;

use anyhow::Result;

use super::writer::{Role, TableWriter};
use crate::delta::{Ledger, Proposal};
use crate::format::Events;
use crate::model::{AppId, FileField, FileId, ObjectKey, Positions, SourceId};

/// A pipeline's first files have `txn` actions, which cost no request. A `txn` can never be taken away.
const FILES_IN_TXNS: usize = 64;

fn object(id: &AppId) -> Option<ObjectKey> {
    if let AppId::Source(_, SourceId::Object(key)) = id { Some(*key) } else { None }
}

impl TableWriter {
    /// Has the commit move these positions. Gives those that are to be `seen` once it has.
    pub(super) fn move_positions(&self, proposal: &mut Proposal, positions: &Positions) -> Positions {
        let (pipeline, mut in_txns, mut objects) = (Arc::from(&*self.options.name), Positions::new(), Positions::new());
        let offset =
            |file: &FileId| AppId::Source(Arc::clone(&pipeline), SourceId::File(file.clone(), FileField::Offset));
        let is_file = |id: &&AppId| matches!(id.of_pipeline(&pipeline), Some(SourceId::File(_, FileField::Offset)));
        let has_files = positions.keys().any(|id| matches!(id, AppId::Source(_, SourceId::File(..))));
        // One of many tables is matched to renamed files by its `txn` actions.
        let is_crowded = has_files && self.role == Role::Only && {
            let new = positions.keys().filter(|id| !self.seen.contains_key(id));
            self.seen.contains_key(&Ledger::pointer(&pipeline))
                || self.seen.keys().chain(new).filter(is_file).nth(FILES_IN_TXNS).is_some()
        };
        for (id, number) in positions {
            match id {
                AppId::Source(_, SourceId::Object(key)) => {
                    let expected = key.from.map(|from| self.seen.get(id).copied().unwrap_or(from));
                    proposal.ledger.objects.push((key.id, expected, *number));
                    objects.insert(id.clone(), *number);
                }
                AppId::Source(_, SourceId::File(file, field))
                    if is_crowded && !self.seen.contains_key(&offset(file)) =>
                {
                    proposal.ledger.files.entry(file.clone()).or_default().push((*field, *number));
                    proposal.expected.extend((*field == FileField::Offset).then(|| (id.clone(), None)));
                }
                _ => drop(in_txns.insert(id.clone(), *number)),
            }
        }
        let pointer = Ledger::pointer(&pipeline);
        proposal.expected.extend(has_files.then(|| (pointer.clone(), self.seen.get(&pointer).copied())));
        proposal.move_positions(&in_txns, &self.seen);
        in_txns.append(&mut objects);
        in_txns
    }

    /// Takes note of positions that have been committed.
    pub(super) fn see(&mut self, moved: Positions) {
        // A file's commit holds only if no other has come between, so the table's manifest is then our own.
        let pointer = Ledger::pointer(&Arc::from(&*self.options.name));
        self.seen.extend(self.table.positions().get_key_value(&pointer).map(|(id, manifest)| (id.clone(), *manifest)));
        if self.role == Role::Routed {
            self.covered.extend(moved.clone());
        }
        self.seen.extend(moved);
        // One of many tables looks its objects up for each flush.
        let is_routed = self.role == Role::Routed;
        for positions in [&mut self.seen, &mut self.covered] {
            positions.retain(|id, number| object(id).is_none() || (*number != ObjectKey::END && !is_routed));
        }
    }

    /// For one of many tables: finds how much it has of the objects that these events are from.
    pub(super) async fn look_up_objects(&mut self, events: &Events) -> Result<()> {
        let mut last = None;
        let batches = events
            .iter()
            .map(|event| &event.batch)
            .filter(|batch| last.replace(Arc::as_ptr(batch)) != Some(Arc::as_ptr(batch)));
        let keys =
            Vec::from_iter(batches.flat_map(|batch| batch.positions.keys()).filter_map(|id| Some((id, object(id)?))));
        if !keys.is_empty() {
            let ledger = self.table.ledger(&Arc::from(&*self.options.name)).await?;
            let reached = keys
                .into_iter()
                .map(|(id, key)| Ok((id.clone(), ledger.object(key.id)?)))
                .collect::<Result<Positions>>()?;
            self.covered.retain(|id, _| object(id).is_none());
            self.covered.extend(reached.clone());
            self.seen.extend(reached);
        }
        Ok(())
    }
}
