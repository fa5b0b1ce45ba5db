//! Commits one table's share of a flush, and deals with the writers that got in between.

use std::sync::Arc;

use anyhow::Result;

use super::Shared;
use super::prepare::Prepared;
use crate::decode::OnBadRecord;
use crate::decode::change::Folded;
use crate::pipeline::flush::halt;
use crate::pipeline::lane::{Lane, Role};
use crate::pipeline::redrive::FENCE;
use crate::pipeline::tables::PARALLEL_TABLES;
use crate::record::{Head, Identity, MessageId, Positions, Standing};
use crate::source::Delivery;
use crate::table::{
    Allowance, Definition, DeletionVectors, Keys, Limits, Outcome, Proposal, Split, Stale, Suspects, Writer,
};

/// What a commit records besides its changes.
#[derive(Default)]
pub struct Cover {
    pub positions: Positions,
    /// A queue's messages, or the dead letters that are consumed.
    pub identities: Vec<Identity>,
    /// In the root: how far the flush's routed tables have come.
    pub tables: Positions,
    /// One of them is new to the root, which is reason enough for a commit.
    pub has_new_table: bool,
}

pub enum Ending {
    Committed(Box<Prepared>),
    /// It needed no commit.
    Unchanged(Box<Prepared>),
    /// The whole flush must be gathered again.
    Stale(Stale),
}

impl Lane {
    /// `cover` is the root's. A routed table's follows from its own changes.
    pub(super) async fn land(
        &mut self,
        mut prepared: Prepared,
        cover: Option<&Cover>,
        shared: &Shared<'_>,
    ) -> Result<Ending> {
        loop {
            let own = self.cover(&prepared.members, shared);
            let has_cover = cover.is_some_and(|cover| {
                cover.has_new_table || !cover.positions.is_empty() || !cover.identities.is_empty()
            });
            if !has_cover && prepared.folded.changes_nothing() {
                return Ok(Ending::Unchanged(Box::new(prepared)));
            }
            let cover = cover.unwrap_or(&own);
            match self.commit(&mut prepared, cover, shared).await? {
                None => {
                    self.seen.extend(cover.positions.clone().into_iter().chain(cover.tables.clone()));
                    self.covered.extend(cover.positions.clone());
                    return Ok(Ending::Committed(Box::new(prepared)));
                }
                Some(stale @ (Stale::Positions | Stale::Duplicates))
                    if self.role != Role::Routed || shared.delivery == Delivery::Letters =>
                {
                    return Ok(Ending::Stale(stale));
                }
                Some(Stale::Positions) => self.align(shared.source, shared.resumed_from).await?,
                Some(_) => {}
            }
            shared.letters.lock().await.publish(&self.table).await?;
            let (earlier, judged) = (prepared.duplicates, prepared.folded.bad_records());
            // The flush can no longer be cut, and its values have been found to fit.
            prepared = self.prepare(prepared.members, shared, &Allowance::new(usize::MAX)).await?;
            prepared.duplicates += earlier;
            // --max-bad-share is about the flush as a whole.
            if prepared.folded.bad_records() > judged && self.config.max_bad_share.is_some() {
                return Ok(Ending::Stale(Stale::Layout));
            }
            if let Some((_, letter)) =
                prepared.folded.letters.first().filter(|_| self.config.decode.on_bad_record == OnBadRecord::Fail)
            {
                return Err(halt(letter));
            }
        }
    }

    pub(super) fn cover(&self, members: &[usize], shared: &Shared) -> Cover {
        if self.role != Role::Routed {
            return Cover::default();
        }
        let mut cover = Cover { identities: shared.identities(members), ..Cover::default() };
        if shared.delivery == Delivery::Letters {
            cover.identities.retain(|identity| !shared.split_letters.contains(&identity.id));
            cover.positions.insert(FENCE, self.seen.get(&FENCE).map_or(1, |fence| fence + 1));
            return cover;
        }
        // A renamed file's position moves to its new name, before a new file takes the old one.
        let renamed = self.covered.iter().filter(|(key, value)| self.seen.get(*key) != Some(value));
        cover.positions.extend(renamed.map(|(key, value)| (key.clone(), *value)));
        let mut batches: Vec<_> = members.iter().map(|member| shared.collected.batch_of(*member)).collect();
        batches.dedup();
        cover
            .positions
            .extend(batches.into_iter().flat_map(|batch| shared.collected.batches[batch].0.positions.clone()));
        cover
    }

    fn definition(&self, folded: &Folded) -> Result<Arc<Definition>> {
        let (table, has_rows) = (&self.table, folded.upsert.rows.iter().any(|rows| rows.num_rows() > 0));
        let mut definition = match self.role {
            Role::Root => return table.as_it_is(&[]),
            _ if has_rows => table.grown(&folded.columns, &folded.partitions)?,
            _ => table.as_it_is(&folded.columns)?,
        };
        if !folded.keying.key.is_empty() && definition.keying != folded.keying {
            definition = Arc::new(Definition::clone(&definition).with_keying(folded.keying.clone())?);
        }
        let wants_vectors =
            self.config.keys.deletion_vectors.map_or(table.layout().is_none(), |wanted| wanted == DeletionVectors::On);
        if wants_vectors && self.config.decode.is_keyed() && !definition.has_deletion_vectors() {
            definition = Arc::new(Definition::clone(&definition).with_deletion_vectors());
        }
        Ok(definition)
    }

    /// Its part of the writers' memory, since tables are committed side by side.
    fn writer_limits(&self, shared: &Shared) -> Limits {
        let (all, tables) =
            (self.config.memory.writer(self.config.flush), shared.collected.routed.len().clamp(1, PARALLEL_TABLES));
        Limits { arrow_bytes: all.arrow_bytes / tables, held_bytes: all.held_bytes / tables, ..all }
    }

    /// The commit with its new rows, its messages and its dead letters, all uploaded.
    async fn propose(&self, folded: &Folded, cover: &Cover, shared: &Shared<'_>) -> Result<Proposal> {
        let definition = self.definition(folded)?;
        let mut proposal = self.table.propose(definition.clone(), &self.config.name);
        let store = if folded.keying.key.is_empty() { self.table.store() } else { self.keys.store() };
        let mut writer = Writer::new(store.clone(), definition.clone(), self.writer_limits(shared));
        for rows in &folded.upsert.rows {
            writer.push(Split::new(rows.clone(), &definition)?).await?;
        }
        proposal.add_files(writer.upload().await?);
        let mut consumed: Vec<MessageId> = Vec::new();
        match (shared.delivery, Suspects::new(&cover.identities)) {
            (Delivery::Queue, Some(suspects)) => self.table.record_messages(&mut proposal, suspects).await?,
            (Delivery::Letters, _) => consumed.extend(cover.identities.iter().map(|identity| identity.id)),
            _ => {}
        }
        consumed.sort_unstable();
        let letters: Vec<_> = folded.letters.iter().map(|(_, letter)| letter.clone()).collect();
        shared.letters.lock().await.decide(&mut proposal, &self.table, &letters, &consumed).await?;
        proposal.move_positions(&cover.positions, &self.seen);
        proposal.stamp(cover.tables.clone());
        Ok(proposal)
    }

    /// `None` once it is committed.
    async fn commit(&mut self, prepared: &mut Prepared, cover: &Cover, shared: &Shared<'_>) -> Result<Option<Stale>> {
        let Prepared { folded, keys, standings, timeline, floors, read, .. } = prepared;
        let (key, limits) = (&folded.keying.key.clone(), self.writer_limits(shared));
        let mut base = self.propose(folded, cover, shared).await?;
        loop {
            let mut proposal = base.clone();
            if !key.is_empty() {
                self.keys.apply(&self.table, &mut proposal, &folded.upsert, (keys, standings), limits).await?;
            } else if let Some((floor, _)) = folded.upsert.truncated {
                Keys::truncate_unkeyed(&self.table, &mut proposal, floor).await?;
            }
            match self.table.commit(&proposal).await? {
                Outcome::Committed(_) => break,
                Outcome::Stale(Stale::Files) if !key.is_empty() && base.rebase(&self.table) => {}
                Outcome::Stale(stale) => return Ok(Some(stale)),
            }
            // The new rows are still right unless the other writer changed one of their keys.
            // The old ones may have moved, so the masks are made again.
            self.keys.sync(&self.table, key).await?;
            let now = self.keys.standings(keys).await?;
            // Another engine's update keeps a row's rank, so only its place shows that the values are the ones read.
            let agrees = |(now, then): (&Standing, &Standing)| {
                now.agrees_with(then) && (now.row == then.row || then.row.is_none_or(|row| !read.contains(&row)))
            };
            let (theirs, ours) = (self.keys.timeline(), &mut folded.upsert.timeline);
            let is_unchanged = now.iter().zip(&*standings).all(agrees)
                && self.keys.floors(&self.table) == *floors
                && theirs.has_epochs_of(timeline)
                && ours.has_epochs_of(timeline);
            if !is_unchanged || folded.upsert.truncated.is_some() {
                return Ok(Some(Stale::Files));
            }
            ours.head = ours.head.into_iter().chain(theirs.head).reduce(Head::reaching);
            *standings = now;
        }
        if !folded.letters.is_empty() || shared.delivery == Delivery::Letters {
            shared.letters.lock().await.publish(&self.table).await?;
        }
        if !key.is_empty() {
            self.keys.sync(&self.table, key).await?;
            self.keys.store().forget();
        }
        Ok(None)
    }
}
