//! Reads the stored rows that a commit takes out, for the change feed, the history and marked deletes. They pass
//! through a batch at a time, so a truncate needs no more memory than an update.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{BooleanArray, RecordBatch};
use futures::{StreamExt, TryStreamExt, stream};
use roaring::RoaringTreemap;

use super::KeyIndex;
use crate::delta::read::Projection;
use crate::delta::{ChangeType, Feed, Outlet, Proposal, WriterLimits};
use crate::format::Accepted;
use crate::merge::StepKind;
use crate::model::DELETED;
use crate::sink::history::Recorder;

/// Stored rows, by their files.
pub type Rows = BTreeMap<u32, RoaringTreemap>;

/// What one commit has to tell besides the table's own rows.
pub struct Downstream {
    pub recorder: Option<Recorder>,
    /// The change that deletes the rows which a truncate or a snapshot takes out.
    pub sweep: Option<Accepted>,
    pub marks_deletes: bool,
    /// `_deleted` is new, and the stored rows have no value for it.
    pub fills_marks: bool,
    /// The new rows, if the table has a feed, each with whether it takes the place of a stored one.
    pub written: Vec<(RecordBatch, Vec<bool>)>,
    pub limits: WriterLimits,
}

/// The stored rows that a commit takes out.
#[derive(Default)]
pub struct Gone {
    /// Their keys get new rows.
    pub updated: Rows,
    pub deleted: Rows,
    /// By a truncate or a snapshot, and with no change of their own.
    pub swept: Rows,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    /// It is where a new history begins.
    First,
    Updated,
    Deleted,
    Swept,
    Filled,
}

fn with_mark(rows: &RecordBatch, is_deleted: bool) -> Result<RecordBatch> {
    let mut columns = rows.columns().to_vec();
    columns[rows.schema_ref().index_of(DELETED)?] = Arc::new(BooleanArray::from(vec![is_deleted; rows.num_rows()]));
    Ok(RecordBatch::try_new(rows.schema(), columns)?)
}

impl KeyIndex {
    fn live_rows(&self) -> Rows {
        let live = |(slot, stored): (&u32, &super::Stored)| {
            (*slot, stored.all() - &*self.index.slots.0[slot] - &stored.marked)
        };
        self.files.iter().map(live).collect()
    }

    /// Adds the feed and the rows that are written again to the commit. Gives all of the rows that must be masked.
    pub(super) async fn tell(&self, proposal: &mut Proposal, gone: Gone, downstream: &mut Downstream) -> Result<Rows> {
        let (Gone { updated, deleted, swept }, mut masked) = (gone, Rows::new());
        let Downstream { recorder, sweep, marks_deletes, fills_marks, written, limits } = downstream;
        [&updated, &deleted, &swept]
            .into_iter()
            .flatten()
            .for_each(|(file, rows)| *masked.entry(*file).or_default() |= rows);
        let mut filled = if *fills_marks { self.live_rows() } else { Rows::new() };
        for (file, rows) in &mut filled {
            let masked = masked.entry(*file).or_default();
            *rows -= &*masked;
            *masked |= &*rows;
        }
        masked.retain(|_, rows| !rows.is_empty());
        // Readers take a commit that only adds files for so many inserts.
        let mut feed =
            Feed::new(&self.store.forgetful(), &proposal.definition, *limits)?.filter(|_| !masked.is_empty());
        let first = if recorder.as_ref().is_some_and(|it| it.is_first) { self.live_rows() } else { Rows::new() };
        let sets = [
            (Fate::First, first, true),
            (Fate::Updated, updated, feed.is_some()),
            (Fate::Deleted, deleted, feed.is_some()),
            (Fate::Swept, swept, feed.is_some() || recorder.is_some() || *marks_deletes),
            (Fate::Filled, filled, true),
        ];
        let projection = Projection::new(proposal.definition.clone(), proposal.definition.columns.clone());
        let mut reads = Vec::new();
        for (fate, files, _) in sets.into_iter().filter(|(.., is_needed)| *is_needed) {
            for (file, rows) in files.into_iter().filter(|(_, rows)| !rows.is_empty()) {
                reads.push(
                    self.read(&self.files[&file].file, rows, projection.clone())
                        .map_ok(move |rows| (fate, rows))
                        .boxed(),
                );
            }
        }
        let mut again = Outlet::new(self.store.clone(), proposal.definition.clone(), *limits);
        let mut batches = stream::iter(reads).flatten_unordered(self.store.world.cores() + 1);
        while let Some((fate, rows)) = batches.try_next().await? {
            match (recorder.as_mut(), fate, *sweep) {
                (Some(recorder), Fate::First, _) => recorder.begin_with(rows.clone()).await?,
                (Some(recorder), Fate::Swept, Some(sweep)) => {
                    recorder
                        .push(rows.clone(), &vec![Accepted { kind: StepKind::Delete, ..sweep }; rows.num_rows()])
                        .await?
                }
                _ => {}
            }
            let is_written = fate == Fate::Filled || (fate == Fate::Swept && *marks_deletes);
            let new = is_written.then(|| with_mark(&rows, fate == Fate::Swept)).transpose()?;
            if let Some(feed) = feed.as_mut().filter(|_| fate != Fate::First) {
                feed.push(&rows, |_| {
                    if is_written || fate == Fate::Updated { ChangeType::Preimage } else { ChangeType::Delete }
                })
                .await?;
                if let Some(new) = &new {
                    feed.push(new, |_| ChangeType::Postimage).await?;
                }
            }
            if let Some(new) = new {
                again.push(new).await?;
            }
        }
        proposal.adds.extend(again.finish().await?);
        if let Some(mut feed) = feed {
            for (rows, replaces) in written.iter() {
                feed.push(rows, |row| if replaces[row] { ChangeType::Postimage } else { ChangeType::Insert }).await?;
            }
            proposal.feed = feed.finish().await?;
        }
        Ok(masked)
    }
}
