//! Commits one table's share of a flush, and deals with the writers that got in between.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::flush::Tally;
use super::index::{Downstream, KeyIndex};
use super::mirror::Retreat;
use super::positions::PositionCheck;
use super::stage::{Allowances, Merged, Staged};
use super::writer::{Role, Shared, TableWriter};
use crate::delta::read::conformed;
use crate::delta::{CommitOutcome, FileWriter, Files, IdsToCheck, Proposal, Split, Stale};
use crate::format::{Folded, OnBadRecord};
use crate::model::{Head, KeyState, MessageId, Positions, Progress};
use crate::runtime::Allowance;

/// What a commit records besides its rows.
pub enum Record<'a> {
    /// A routed table's progress follows from its events. Reading resumed from these positions.
    Routed(&'a PositionCheck, &'a Positions),
    Root {
        progress: &'a Progress,
        /// How far the routed tables have come.
        tables: Positions,
        /// There is reason to commit, whatever the share holds.
        is_needed: bool,
    },
}

/// What a table has taken.
pub struct Landed {
    pub tally: Tally,
    pub consumed_letters: Vec<MessageId>,
}

impl TableWriter {
    /// If it is stale, the whole flush must be gathered again.
    pub async fn land(
        &mut self,
        mut staged: Staged,
        record: Record<'_>,
        shared: &Shared<'_>,
    ) -> Result<Result<Landed, Stale>> {
        loop {
            let (mut own, none) = (Progress::default(), Positions::new());
            let (progress, tables, is_needed) = match &record {
                Record::Root { progress, tables, is_needed } => (*progress, tables, *is_needed || !progress.is_empty()),
                Record::Routed(..) => {
                    let (merged, copy) = (staged.merged.as_ref(), staged.copy.as_ref());
                    let events = merged.map(|merged| &merged.events).or(copy.map(|copy| &copy.events));
                    own = events.map_or(own, |events| self.progress_of(events));
                    (&own, &none, false)
                }
            };
            let is_redrive = !progress.letters.is_empty();
            let mut consumed_letters = progress.letters.clone();
            consumed_letters.retain(|id| self.role != Role::Routed || !shared.split_letters.contains(id));
            consumed_letters.sort_unstable();
            if let Some(definition) = self.with_settings(&staged.definition).with_context(|| self.refusal())? {
                staged.definition = Arc::new(definition);
            }
            let is_noted = self.table.layout().is_some_and(|table| {
                let new = &staged.definition;
                table.has_change_feed() != new.has_change_feed()
                    || table.keying.hints != new.keying.hints
                    || (new.awaits_rewrite() && table.columns != new.columns)
            });
            let is_described =
                staged.definition.keying.relation.is_some() && self.table.definition() != Some(&staged.definition);
            if !is_needed
                && !is_noted
                && !is_described
                && staged.copy.is_none()
                && staged.tally.letters.is_empty()
                && staged.merged.as_ref().is_none_or(|merged| merged.folded.changes_nothing())
            {
                return Ok(Ok(Landed { tally: staged.tally, consumed_letters: Vec::new() }));
            }

            // Options count as accepted only once records have been seen with them.
            let is_accepted = shared.has_messages || self.options.reconfigures || self.predates_recipes();
            if is_accepted && self.must_remember() {
                staged.definition = self.with_recipe(&staged.definition)?;
            }
            let downstream = match Box::pin(self.downstream(&mut staged, shared)).await {
                Err(error) if error.is::<Retreat>() => return Ok(Err(Stale::Layout)),
                other => other?,
            };
            let mut proposal = self.propose(&mut staged, progress, &consumed_letters, shared).await?;
            proposal.stamp(tables.clone());
            let moved = self.move_positions(&mut proposal, &self.without_retreat(progress.positions.clone()));
            let stale = match Box::pin(self.commit(proposal, &mut staged, downstream)).await? {
                CommitOutcome::Stale(stale) => stale,
                CommitOutcome::Committed(_) => {
                    self.note_if_remembered();
                    self.seen.extend(tables.clone());
                    self.see(moved);
                    if let Some(merged) =
                        staged.merged.as_ref().filter(|_| self.role == Role::Routed && progress.is_empty())
                    {
                        self.unfenced.add(&merged.events);
                    }
                    if is_redrive || !staged.tally.letters.is_empty() {
                        shared.letters.lock().await.publish(&self.table).await?;
                    }
                    self.publish_history().await?;
                    return Ok(Ok(Landed { tally: self.committed(staged, shared).await?, consumed_letters }));
                }
            };

            let Some(merged) = staged.merged else { return Ok(Err(stale)) };
            match (&stale, &record) {
                (Stale::Layout | Stale::Files, _) => {}
                (Stale::Duplicates, Record::Routed(..)) if !is_redrive => {}
                (Stale::Positions, Record::Routed(check, root)) if !is_redrive => self.align(check, root).await?,
                _ => return Ok(Err(stale)),
            }
            shared.letters.lock().await.publish(&self.table).await?;
            // The flush can no longer be cut, and its values have been found to fit.
            let (earlier, events) = (staged.tally, { merged }.events);
            staged = self.stage(events, shared, &Allowances::new(Allowance::unlimited)).await?;
            staged.tally.counts.duplicates += earlier.counts.duplicates;
            // What is done about bad records is decided for the flush as a whole.
            let is_judged = self.options.max_bad_share.is_some() && staged.tally.bad_records() > earlier.bad_records();
            if is_judged
                || self.must_wait(&staged.definition)
                || (self.options.decode.on_bad_record == OnBadRecord::Fail && !staged.tally.letters.is_empty())
            {
                return Ok(Err(Stale::Layout));
            }
        }
    }

    /// Adds the marked rows to the new ones, and writes the history of the changes.
    async fn downstream(&mut self, staged: &mut Staged, shared: &Shared<'_>) -> Result<Downstream> {
        let (definition, limits) = (&staged.definition, shared.limits);
        let fills_marks =
            definition.keying.marks_deletes && self.table.layout().is_some_and(|table| !table.keying.marks_deletes);
        let marks_deletes = self.options.decode.marks_deletes;
        let mut downstream =
            Downstream { recorder: None, sweep: None, marks_deletes, fills_marks, written: Vec::new(), limits };
        let Some(Merged { events, folded, .. }) =
            staged.merged.as_deref_mut().filter(|it| !it.folded.keying.key.is_empty())
        else {
            return Ok(downstream);
        };
        for rows in std::mem::take(&mut folded.marked) {
            folded.rows.push(conformed(rows, &definition.columns, self.table.world())?);
        }
        let mut replaces = &folded.replaces[..];
        for rows in folded.rows.iter().filter(|_| definition.has_change_feed()) {
            downstream.written.push((rows.clone(), replaces.split_off(..rows.num_rows()).unwrap_or_default().to_vec()));
        }
        (downstream.recorder, downstream.sweep) =
            (self.recorder(events, definition, shared.budgets, limits).await?, folded.steps.sweep);
        for (rows, changes) in std::mem::take(&mut folded.steps.rows) {
            if let Some(recorder) = &mut downstream.recorder {
                recorder.push(rows, &changes).await?;
            }
        }
        Ok(downstream)
    }

    /// The commit with its messages and its dead letters, all uploaded. So are its new rows, unless they have keys.
    async fn propose(
        &self,
        staged: &mut Staged,
        progress: &Progress,
        consumed: &[MessageId],
        shared: &Shared<'_>,
    ) -> Result<Proposal> {
        let Staged { tally, definition, files, merged, copy } = staged;
        let mut proposal = self.table.propose(definition.clone(), &self.options.name);
        proposal.stamp(copy.iter().flat_map(|copy| copy.stamps));
        let write = async {
            if let Some(Merged { folded, .. }) = merged.as_deref_mut() {
                let store = if folded.keying.key.is_empty() { self.table.store() } else { self.keys.store() };
                let files = files.insert(FileWriter::new(store.clone(), definition.clone(), shared.limits));
                for rows in std::mem::take(&mut folded.rows) {
                    files.push(Split::new(rows, definition)?).await?;
                }
            }
            upload(files.take_if(|_| merged.as_ref().is_none_or(|merged| merged.folded.keying.key.is_empty()))).await
        };
        let record_messages = async {
            match IdsToCheck::new(&progress.messages) {
                Some(ids) => self.table.record_messages(&mut proposal, ids).await,
                None => Ok(()),
            }
        };
        let (files, ()) = futures::try_join!(write, record_messages)?;
        proposal.add_files(files);
        shared.letters.lock().await.decide(&mut proposal, &self.table, &tally.letters, consumed).await?;

        Ok(proposal)
    }

    /// Adds what the changes do to the rows that are stored, for as long as the fold still holds.
    async fn commit(
        &mut self,
        mut base: Proposal,
        Staged { files, merged, .. }: &mut Staged,
        mut downstream: Downstream,
    ) -> Result<CommitOutcome> {
        let Some(Merged { folded: Folded { effects, keying, steps, .. }, keys, known, read, .. }) =
            merged.as_deref_mut()
        else {
            return self.table.commit(&base).await;
        };
        if keying.key.is_empty() {
            if let Some((floor, _)) = effects.truncated {
                KeyIndex::truncate_unkeyed(&self.table, &mut base, floor).await?;
            }
            return self.table.commit(&base).await;
        }
        // What is written for those downstream rests on the very rows that were there.
        let may_rebase = !(keying.marks_deletes || downstream.recorder.is_some() || base.definition.has_change_feed());
        loop {
            let mut proposal = base.clone();
            let masks =
                self.keys.apply(&self.table, &mut proposal, effects, (keys, &known.key_states), &mut downstream);
            let (files, ()) = futures::try_join!(upload(files.take()), masks)?;
            base.adds.extend_from_slice(&files.0);
            proposal.add_files(files);
            if let Some(recorder) = downstream.recorder.take() {
                recorder.decide(&mut proposal, steps.count).await?;
            }
            match self.table.commit(&proposal).await? {
                CommitOutcome::Stale(Stale::Files) if may_rebase && base.rebase(&self.table) => {}
                outcome => return Ok(outcome),
            }
            // The new rows are still right unless the other writer changed one of their keys.
            // The old ones may have moved, so the masks are made again.
            self.keys.sync(&self.table, &keying.key).await?;
            let now = self.keys.key_states(keys).await?;
            // Another engine's update keeps a row's rank, so only its place shows that the values are the ones read.
            let agrees = |(now, then): (&KeyState, &KeyState)| {
                now.agrees_with(then) && (now.row == then.row || then.row.is_none_or(|row| !read.contains(&row)))
            };
            let (theirs, ours) = (self.keys.timeline(), &mut effects.timeline);
            let is_unchanged = now.iter().zip(&known.key_states).all(agrees)
                && self.keys.floors(&self.table) == known.floors
                && theirs.has_epochs_of(&known.timeline)
                && ours.has_epochs_of(&known.timeline);
            if !is_unchanged || effects.truncated.is_some() || !effects.purged.is_empty() || keying.is_keyless() {
                return Ok(CommitOutcome::Stale(Stale::Files));
            }
            ours.head = ours.head.into_iter().chain(theirs.head).reduce(Head::reaching);
            known.key_states = now;
        }
    }

    /// What follows a commit.
    async fn committed(&mut self, Staged { mut tally, merged, .. }: Staged, shared: &Shared<'_>) -> Result<Tally> {
        tally.counts.commits = 1;
        self.warn_of_fields(std::mem::take(&mut tally.remarks));
        let now = self.table.store().world.now();
        let happened =
            merged.as_ref().and_then(|merged| merged.events.iter().rev().find_map(|event| event.logged.time));
        shared.meter.update(|health| {
            let freshness = health.tables.entry(self.table.name().to_owned()).or_default();
            freshness.last_row = (tally.counts.taken > 0).then_some(now).or(freshness.last_row);
            freshness.delay = happened.map(|happened| now.since(happened)).or(freshness.delay);
        });
        if let Some(Folded { notices, keying, .. }) = merged.map(|merged| merged.folded) {
            notices.iter().for_each(|notice| self.warn(format!("{}: {notice}", self.table.name())));
            if !keying.key.is_empty() {
                self.keys.sync(&self.table, &keying.key).await?;
                self.keys.store().forget();
            }
        }
        if self.role == Role::Routed {
            self.table.checkpoint_if_due().await;
        }
        Ok(tally)
    }
}

async fn upload(files: Option<FileWriter>) -> Result<Files> {
    match files {
        Some(files) => files.upload().await,
        None => Ok(Files::default()),
    }
}
