//! Gives a table other columns or partitions, beside its writers.
//!
//! Every file is copied as a compaction would copy it, and then those that were added meanwhile. One commit swaps the
//! definition and the files. Until then nothing has changed, so it can be killed at any point.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};

use super::choose::{Effort, Packing};
use super::copy::{Copied, copy};
use super::inspect::{footer_shows, may_have_rescued};
use super::optimize::{Followed, Optimized, PATIENCE};
use super::revision::{Plan, Revision, extends};
use crate::delta::log::actions::{Add, ChangeFile, object_path};
use crate::delta::{ChangeType, CommitOutcome, Definition, Feed, Proposal, Scan, Table, WriterLimits, disk_failure};
use crate::format::Setback;
use crate::meter::Meter;
use crate::schema::escalate;

/// What a file's log actions take until the swap, in all of their forms.
const BYTES_A_FILE: usize = 2560;
/// How often it catches up with writers before it gives up.
const MOST_ROUNDS: usize = 200;
const PARALLEL_FOOTERS: usize = 16;

pub struct Rewrite<'a> {
    pub revision: &'a Revision,
    pub packing: Packing,
    /// Nobody has asked for it, so it does only what the columns want.
    pub is_automatic: bool,
    pub is_rehearsal: bool,
    /// Is told of the bytes to copy, and of those that have been.
    pub progress: Option<&'a Meter>,
}

pub struct Rewritten {
    /// In words.
    pub changes: Vec<String>,
    pub files: Optimized,
}

/// The copies that one plan has led to.
struct Work {
    plan: Plan,
    followed: Followed,
    done: Vec<Copied>,
    /// The paths of the files that have been copied, or need not be.
    handled: HashSet<String>,
    moves_values: bool,
}

impl Work {
    /// Newest first, since those are the likeliest to need other columns than were planned.
    fn unhandled(&self) -> Vec<Add> {
        let live = self.followed.files.iter().filter(|(path, _)| !self.handled.contains(*path));
        let mut files: Vec<_> = live.filter_map(|(_, file)| file.clone()).collect();
        files.sort_by_key(|file| std::cmp::Reverse(file.modification_time));
        files
    }
}

impl Table {
    pub async fn data_bytes(&self) -> Result<u64> {
        let mut bytes = 0u64;
        self.log.for_each_file(|file| bytes = bytes.saturating_add(file.size)).await.map(|()| bytes)
    }

    /// `None` if there is nothing to do.
    pub async fn rewrite(&mut self, rewrite: &Rewrite<'_>) -> Result<Option<Rewritten>> {
        // The changes that have turned out to leave some value rescued.
        let (mut work, mut leave_rescued, mut losses) = (None::<Work>, None, 0);
        let shelf = Arc::new(tempfile::tempfile().with_context(disk_failure)?);
        // Each attempt writes the whole table to the feed.
        let is_spent = |table: &Definition, losses| table.has_change_feed() && losses > PATIENCE + 4;
        for _ in 0..MOST_ROUNDS {
            self.refresh().await?;
            let from = self.existing()?.clone();
            let is_outdated = rewrite.revision.basis.as_ref().is_some_and(|basis| *basis != from.columns);
            if from.is_blank() || is_outdated || (rewrite.is_automatic && !from.awaits_rewrite()) {
                return Ok(None);
            }
            if is_spent(&from, losses) {
                break;
            }
            let mut plan = rewrite.revision.plan(&from, false, self.world())?;
            if leave_rescued.as_ref() == Some(&plan.changes) {
                plan = rewrite.revision.plan(&from, true, self.world())?;
            }
            let goes_on = match &mut work {
                Some(known) => plan.goes_on_from(&known.plan) && self.follow(&mut known.followed).await?,
                None => false,
            };
            let work = match work.as_mut() {
                Some(known) if goes_on => {
                    known.plan = plan;
                    known
                }
                _ => {
                    let Some(followed) = self.all_files(rewrite).await? else { continue };
                    let (done, handled) = Default::default();
                    work.insert(Work { plan, followed, done, handled, moves_values: false })
                }
            };
            let files = self.choose_files(work, &from, rewrite).await?;
            if rewrite.is_rehearsal {
                let (changes, bytes_before) = (work.plan.changes.clone(), files.iter().map(|file| file.size).sum());
                let counts = Optimized { files_before: files.len() as u64, bytes_before, ..Optimized::default() };
                let rewritten = Rewritten { changes, files: counts };
                return Ok(Some(rewritten).filter(|_| !files.is_empty() || !from.same_layout(&work.plan.conversion.to)));
            }
            if work.plan.is_whole || work.moves_values {
                from.check_upsertable().context("its rows cannot be changed")?;
            }
            if let Err(error) = self.copy_all(files, work, &from, rewrite, &shelf).await {
                match error.downcast_ref() {
                    Some(Setback::NeedsRescueColumn) => leave_rescued = Some(work.plan.changes.clone()),
                    Some(Setback::TooNarrow(trail)) => self.want_wider(&from, trail).await?,
                    None => return Err(error),
                }
                continue;
            }
            if work.done.is_empty() && from.same_layout(&work.plan.conversion.to) {
                return Ok(None);
            }
            if let Some(rewritten) = self.swap(work, &from, rewrite, losses >= PATIENCE).await? {
                self.checkpoint_if_due().await;
                self.finish_checkpoint().await;
                return Ok(Some(rewritten));
            }
            losses += 1;
            if losses >= PATIENCE && !is_spent(&from, losses) {
                self.ask_for_turn("REWRITE START").await?;
            }
        }
        bail!("its writers change it faster than it can be copied; pause them, and run `alluvium rewrite`")
    }

    /// `None` if they were too many for one commit, and have been packed.
    async fn all_files(&mut self, rewrite: &Rewrite<'_>) -> Result<Option<Followed>> {
        let (most, mut files, mut count) = ((rewrite.packing.memory / BYTES_A_FILE).max(1000), BTreeMap::new(), 0);
        let keep = |file: Add| {
            count += 1;
            let stats = file.rows().map(|rows| format!(r#"{{"numRecords":{rows}}}"#));
            files.extend((count <= most).then(|| (object_path(&file.path), Some(Add { stats, ..file }))));
        };
        self.log.for_each_file(keep).await?;
        if count <= most {
            return Ok(Some(Followed { version: self.version(), files }));
        }
        drop(files);
        let packing = Packing { effort: Effort::Full, ..rewrite.packing };
        ensure!(
            !rewrite.is_rehearsal && self.optimize(packing).await?.files_before > 0,
            "it has {count} files, and one commit must replace them all; run `alluvium optimize`, or `alluvium rewrite --memory {}MiB`",
            ((count * BYTES_A_FILE * 3 / 2) >> 20) + 128
        );
        Ok(None)
    }

    /// Those of the files that have not been looked at and must be copied.
    async fn choose_files(&self, work: &mut Work, from: &Definition, rewrite: &Rewrite<'_>) -> Result<Vec<Add>> {
        let files = work.unhandled();
        if work.plan.is_whole {
            return Ok(files);
        }
        let store = self.store();
        let looks = files.into_iter().map(|file| async move {
            let may_matter = !rewrite.is_automatic || may_have_rescued(&file, from);
            let shown = if may_matter { footer_shows(store, &file, from).await? } else { (false, false) };
            anyhow::Ok((file, shown))
        });
        let looked: Vec<_> = stream::iter(looks.collect::<Vec<_>>()).buffered(PARALLEL_FOOTERS).try_collect().await?;
        let mut chosen = Vec::new();
        for (file, (has_rescued, is_refused)) in looked {
            work.moves_values |= has_rescued;
            if has_rescued || (is_refused && !rewrite.is_automatic) {
                chosen.push(file);
            } else {
                work.handled.insert(object_path(&file.path));
            }
        }
        Ok(chosen)
    }

    async fn copy_all(
        &self,
        files: Vec<Add>,
        work: &mut Work,
        from: &Arc<Definition>,
        rewrite: &Rewrite<'_>,
        shelf: &Arc<std::fs::File>,
    ) -> Result<()> {
        let (packing, conversion) = (rewrite.packing, &work.plan.conversion);
        let tell = |bytes: u64, is_done: bool| {
            rewrite
                .progress
                .map(|meter| if is_done { &meter.input_read } else { &meter.input_size }.fetch_add(bytes, Relaxed))
        };
        tell(files.iter().map(|file| file.size).sum(), false);
        for group in groups(files, packing, conversion.moves_partitions) {
            let bytes = group.iter().map(|file| file.size).sum();
            let mut copied = copy(self.store(), from, Some(conversion), group, packing).await?;
            for original in &mut copied.originals {
                original.shelve(shelf)?;
                work.handled.insert(object_path(&original.file.path));
            }
            work.done.push(copied);
            tell(bytes, true);
        }
        Ok(())
    }

    /// Records that the type which a column wanted is too narrow. If another writer comes first, that is found again.
    async fn want_wider(&mut self, from: &Definition, trail: &[usize]) -> Result<()> {
        let mut columns = from.columns.clone();
        let Some((first, rest)) = trail.split_first() else { return Ok(()) };
        escalate(rest.iter().fold(&mut columns[*first], |column, index| &mut column.kind.children_mut()[*index]));
        let mut proposal = self.propose_upkeep("REWRITE START")?;
        proposal.definition = Arc::new(from.with_columns(&columns, self.world())?);
        self.commit(&proposal).await.map(drop)
    }

    /// Has every rewritten row as an update. Without its `originals`, both images are the new row.
    async fn feed_of(&self, swap: &Proposal, originals: Option<Vec<Add>>, packing: Packing) -> Result<Vec<ChangeFile>> {
        let limits = WriterLimits {
            arrow_bytes: packing.memory / 3,
            held_bytes: packing.memory / 2,
            parquet_bytes: packing.file_bytes,
        };
        let Some(mut feed) = Feed::new(self.store(), &swap.definition, limits)? else { return Ok(Vec::new()) };
        for (files, kind) in
            [(originals.unwrap_or(swap.adds.clone()), ChangeType::Preimage), (swap.adds.clone(), ChangeType::Postimage)]
        {
            let mut scan =
                Scan::new(self.store(), swap.definition.clone(), files.into_iter().map(|it| (it, None)).collect());
            while let Some(rows) = scan.next().await? {
                feed.push(&rows, |_| kind).await?;
            }
        }
        feed.finish().await
    }

    /// `None` if there is more to copy, or another writer came first.
    async fn swap(
        &mut self,
        work: &mut Work,
        from: &Arc<Definition>,
        rewrite: &Rewrite<'_>,
        ends_turn: bool,
    ) -> Result<Option<Rewritten>> {
        self.refresh().await?;
        if self.definition() != Some(from) || !self.follow(&mut work.followed).await? || !work.unhandled().is_empty() {
            return Ok(None);
        }
        let mut proposal = self.propose_upkeep("REWRITE")?;
        (proposal.definition, proposal.is_exclusive) = (work.plan.conversion.to.clone(), true);
        let (outcome, lost) = self.replace(&work.done, &work.followed, &mut proposal).await?;
        for group in lost.iter().rev().map(|group| work.done.remove(*group)) {
            group.originals.iter().for_each(|original| _ = work.handled.remove(&object_path(&original.file.path)));
        }
        let changes_data = work.plan.is_whole || work.moves_values;
        proposal.adds.iter_mut().for_each(|add| add.data_change = changes_data);
        proposal.removes.iter_mut().for_each(|remove| remove.data_change = changes_data);
        if changes_data && lost.is_empty() {
            let removed =
                proposal.removes.iter().filter_map(|it| work.followed.files.get(&object_path(&it.path))?.clone());
            let hides = !rewrite.revision.drops.is_empty() || !rewrite.revision.hash.is_empty();
            let is_readable = !hides
                && extends(&proposal.definition.columns, &from.columns)
                && proposal.definition.partitions == from.partitions;
            proposal.feed = self.feed_of(&proposal, is_readable.then(|| removed.collect()), rewrite.packing).await?;
        }
        if ends_turn {
            proposal.end_turn();
        }
        if !lost.is_empty() || !matches!(self.commit(&proposal).await?, CommitOutcome::Committed(_)) {
            return Ok(None);
        }
        Ok(Some(Rewritten { changes: std::mem::take(&mut work.plan.changes), files: outcome }))
    }
}

impl Plan {
    /// Whether the copies that were made for an earlier plan are right for this one.
    fn goes_on_from(&self, earlier: &Self) -> bool {
        let (new, old) = (&self.conversion.to, &earlier.conversion.to);
        let is_same = new.id() == old.id() && new.partitions == old.partitions && self.changes == earlier.changes;
        is_same && extends(&new.columns, &old.columns)
    }
}

/// The files that are copied together. Each group is oldest first, and of one partition unless those are `mixed`.
fn groups(files: Vec<Add>, packing: Packing, mixed: bool) -> Vec<Vec<Add>> {
    let (mut groups, mut open) = (Vec::<(Vec<Add>, u64, u64)>::new(), BTreeMap::new());
    for file in files {
        let (rows, partition) =
            (file.rows().unwrap_or(file.size / 8), Some(file.partition_values.clone()).filter(|_| !mixed));
        let has_room = |index: &usize| {
            let (files, bytes, held) = &groups[*index];
            *bytes < packing.file_bytes as u64
                && held + rows <= packing.most_rows()
                && files.len() < packing.most_files()
        };
        let index = open.get(&partition).copied().filter(has_room).unwrap_or(groups.len());
        groups.resize_with(groups.len().max(index + 1), Default::default);
        open.insert(partition, index);
        let (files, bytes, held) = &mut groups[index];
        (*bytes, *held) = (*bytes + file.size, *held + rows);
        files.insert(0, file);
    }
    groups.into_iter().map(|(files, ..)| files).collect()
}
