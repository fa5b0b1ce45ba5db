//! Finds out whether a mirror still has the rows that a hint is about, and whether a table is another's partition.

use anyhow::Result;

use super::notices::BETWEEN_LOOKS;
use super::positions::PositionCheck;
use super::tables::Tables;
use super::writer::TableWriter;
use crate::delta::{Definition, Table};
use crate::format::{Folded, Snapshots};
use crate::merge::Known;
use crate::model::{Hint, Keying, RANK_COLUMNS};
use crate::schema::RESCUED;

impl TableWriter {
    /// Takes the hints that the flush cures out of its keying. `--snapshots replace` cures one by removing its rows.
    pub(super) async fn settle_hints(&mut self, folded: &mut Folded, known: &Known) -> Result<()> {
        let stored = self.table.definition().map_or(&[][..], |table| &table.keying.hints);
        // Each hint costs a pass over the index.
        let is_due = folded.has_snapshot || folded.effects.truncated.is_some() || self.next_scan <= known.now;
        for hint in std::mem::take(&mut folded.keying.hints) {
            let purges = self.options.decode.snapshots == Snapshots::Replace && matches!(hint, Hint::StaleRows { .. });
            let may_be_cured = !folded.uncured.contains(&hint) && (purges || is_due || !stored.contains(&hint));
            let Some(rows) = hint.rows().filter(|_| may_be_cured) else {
                folded.keying.hints.push(hint);
                continue;
            };
            let left = self.keys.surviving(rows, &folded.effects, &known.key_states).await?;
            self.next_scan = known.now.after(BETWEEN_LOOKS);
            if purges {
                left.into_iter().for_each(|(file, rows)| *folded.effects.purged.entry(file).or_default() |= rows);
            } else if !left.is_empty() {
                folded.keying.hints.push(hint);
            }
        }
        Ok(())
    }

    pub(super) fn has_streamed(&self) -> bool {
        self.table.definition().is_some_and(|table| table.keying.streamed)
    }
}

/// What a name may have been before a partition's suffix, such as `_2026_01` or `_default`, was put to it.
fn parent_names(name: &str) -> impl Iterator<Item = &str> {
    let is_suffix = |suffix: &str| suffix.contains(|c: char| c.is_ascii_digit()) || suffix == "default";
    name.match_indices('_').filter(move |(at, _)| is_suffix(&name[at + 1..])).map(|(at, _)| &name[..at])
}

fn is_parent(parent: &Definition, child: &Definition) -> bool {
    let names = |table: &Definition| {
        let mut names = Vec::from_iter(table.columns.iter().map(|column| column.name.clone()));
        names.retain(|name| name != RESCUED && !RANK_COLUMNS.contains(&name.as_str()));
        names.sort();
        names
    };
    let (Keying { source, streamed, hints, .. }, own) = (&parent.keying, child.keying.source.as_deref());
    !streamed
        && own.is_some_and(|own| parent_names(own).any(|name| Some(name) == source.as_deref()))
        && !hints.iter().any(|hint| matches!(hint, Hint::PartitionedParent { .. }))
        && names(parent) == names(child)
}

impl Tables {
    /// For a table that has just had its first change: has the table that it seems to be a partition of say so.
    pub(super) async fn look_for_parent(&mut self, folder: &str, check: &PositionCheck) -> Result<()> {
        let Some(child) = self.routed.get(folder).and_then(|writer| writer.table.definition().cloned()) else {
            return Ok(());
        };
        for candidate in parent_names(folder).filter(|name| !name.is_empty() && !name.ends_with('/')) {
            let table = Table::open(self.place().child(candidate)?).await?;
            if !table.definition().is_some_and(|parent| is_parent(parent, &child)) {
                continue;
            }
            self.open_routed(vec![(candidate, &[])], check).await?;
            let hinted = |parent: &Definition| {
                let (mut keying, partition) = (parent.keying.clone(), child.keying.source.clone().unwrap_or_default());
                keying.hints.push(Hint::PartitionedParent { partition });
                is_parent(parent, &child).then(|| parent.clone().with_keying(keying)).transpose()
            };
            if let Some(writer) = self.routed.get_mut(candidate) {
                writer.redefine(hinted).await?;
            }
        }
        Ok(())
    }
}
