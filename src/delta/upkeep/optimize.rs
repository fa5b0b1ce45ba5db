//! Compaction.
//!
//! Scattered upserts mask rows in every file on every commit, so a compaction that only tried again
//! would never win. This one carries the masks that were added meanwhile over to its new files.

use std::collections::BTreeMap;

use anyhow::Result;
use roaring::RoaringTreemap;

use super::Chore;
use super::choose::Packing;
use super::copy::{Copied, copy};
use crate::delta::log::actions::{Add, Remove, object_path};
use crate::delta::{CommitOutcome, Proposal, Table, Version, mask};

/// Bounds a commit's log entry.
const FILES_A_COMMIT: usize = 5000;
/// After losing this often, it asks writers for a turn.
pub(super) const PATIENCE: usize = 2;

#[derive(Clone, Copy, Debug, Default)]
pub struct Optimized {
    pub files_before: u64,
    pub files_after: u64,
    pub bytes_before: u64,
    pub bytes_after: u64,
    /// Files whose copies came to nothing, since another writer replaced them meanwhile.
    pub files_lost: u64,
}

/// The files that are being copied, and those that have changed since the plan, by their paths: as the
/// table has them now, if it does.
pub(super) struct Followed {
    pub version: Option<Version>,
    pub files: BTreeMap<String, Option<Add>>,
}

impl Table {
    pub async fn optimize(&mut self, packing: Packing) -> Result<Optimized> {
        let (definition, mut optimized) = (self.existing()?.clone(), Optimized::default());
        let mut plan = self.plan_compaction(packing).await?;
        let mut followed = Followed { version: self.version(), files: BTreeMap::new() };
        while plan.groups.len() > 0 {
            let (mut done, mut bytes, mut rows, mut count) = (Vec::new(), 0, 0, 0);
            while bytes < packing.file_bytes as u64
                && rows < packing.most_rows() / 2
                && count < FILES_A_COMMIT.min(packing.most_files() / 2)
                && let Some(group) = plan.groups.next()
            {
                let mut files = Vec::new();
                for candidate in &group {
                    let planned = plan.file(candidate)?;
                    files.extend(followed.files.entry(object_path(&planned.path)).or_insert(Some(planned)).clone());
                    (bytes, rows, count) = (bytes + candidate.live_bytes, rows + candidate.rows, count + 1);
                }
                done.push(copy(self.store(), &definition, None, files, packing).await?);
            }
            if !self.commit_copies(&done, &mut followed, &mut optimized).await? {
                break;
            }
            if plan.groups.len() > 0 && !self.follow(&mut followed).await? {
                break;
            }
            for original in done.into_iter().flat_map(|group| group.originals) {
                followed.files.remove(&object_path(&original.file.path));
            }
            self.checkpoint_if_due().await;
        }
        self.finish_checkpoint().await;
        Ok(optimized)
    }

    /// False if the table can no longer be followed.
    pub(super) async fn commit_copies(
        &mut self,
        done: &[Copied],
        followed: &mut Followed,
        optimized: &mut Optimized,
    ) -> Result<bool> {
        let (planned_on, started) = (self.existing()?.clone(), self.world().now());
        for attempt in 1.. {
            self.refresh().await?;
            let is_same = self
                .definition()
                .is_some_and(|now| now.id() == planned_on.id() && now.partitions == planned_on.partitions);
            if !is_same || !self.follow(followed).await? {
                break;
            }
            let mut proposal = self.propose_upkeep("OPTIMIZE")?;
            let (outcome, _) = self.replace(done, followed, &mut proposal).await?;
            proposal.stamp([(Chore::Optimize.keys()[0], started.millis())]);
            if attempt > PATIENCE {
                proposal.end_turn();
            }
            let is_empty = proposal.removes.is_empty() && attempt <= PATIENCE;
            if is_empty || matches!(self.commit(&proposal).await?, CommitOutcome::Committed(_)) {
                *optimized += outcome;
                return Ok(true);
            }
            if attempt >= PATIENCE && !self.ask_for_turn("OPTIMIZE START").await? {
                break;
            }
        }
        optimized.files_lost += done.iter().map(|group| group.originals.len() as u64).sum::<u64>();
        Ok(false)
    }

    pub(super) async fn follow(&self, followed: &mut Followed) -> Result<bool> {
        let Some(changed) = self.log.changed_files(followed.version).await? else { return Ok(false) };
        followed.files.extend(changed);
        followed.version = self.version();
        Ok(true)
    }

    /// Has a commit put the copies in place of their originals, as those are now. Also gives the indices of the groups
    /// that have come to nothing.
    pub(super) async fn replace(
        &self,
        done: &[Copied],
        followed: &Followed,
        proposal: &mut Proposal,
    ) -> Result<(Optimized, Vec<usize>)> {
        let mut lost = Vec::new();
        let (now, mut outcome, mut masked) = (self.world().now().millis(), Optimized::default(), Vec::new());
        let current = |file: &Add| followed.files[&object_path(&file.path)].as_ref();
        let is_changed = |file: &Add| current(file).is_none_or(|current| current.identity() != file.identity());
        let changed: Vec<_> = done
            .iter()
            .flat_map(|group| &group.originals)
            .filter(|original| is_changed(&original.file))
            .filter_map(|original| current(&original.file))
            .collect();
        let mut masks = mask::load_all(self.store(), changed).await?.into_iter();

        for (group, Copied { originals, copies }) in done.iter().enumerate() {
            let (mut gone, mut is_usable) = (RoaringTreemap::new(), true);
            for original in originals.iter().filter(|original| is_changed(&original.file)) {
                let places = original.places()?;
                // Whether a removed file's rows were deleted or moved elsewhere, our copies of them are void.
                let mut mask = current(&original.file)
                    .and_then(|_| masks.next())
                    .unwrap_or_else(|| (0..places.len() as u64).collect());
                is_usable &=
                    !places.is_empty() && original.mask.is_subset(&mask) && proposal.definition.has_deletion_vectors();
                mask -= &original.mask;
                gone.extend(mask.iter().filter_map(|row| places.get(row as usize)).map(|place| u64::from(*place)));
            }
            if !is_usable {
                outcome.files_lost += originals.len() as u64;
                lost.push(group);
                continue;
            }
            for file in originals.iter().filter_map(|original| current(&original.file)) {
                proposal.removes.push(Remove { data_change: false, ..file.removal(now) });
                (outcome.files_before, outcome.bytes_before) =
                    (outcome.files_before + 1, outcome.bytes_before + file.size);
            }
            let mut first = 0;
            for (copy, rows) in copies {
                let own: RoaringTreemap = gone
                    .iter()
                    .filter(|place| (first..first + rows).contains(place))
                    .map(|place| place - first)
                    .collect();
                first += rows;
                match own.len() {
                    all if all == *rows => continue,
                    0 => proposal.adds.push(copy.clone()),
                    _ => masked.push((copy.clone(), *rows, own)),
                }
                (outcome.files_after, outcome.bytes_after) = (outcome.files_after + 1, outcome.bytes_after + copy.size);
            }
        }
        proposal.adds.extend(mask::write(self.store(), masked).await?);
        proposal.adds.iter_mut().for_each(|add| add.data_change = false);
        Ok((outcome, lost))
    }
}

impl std::ops::AddAssign for Optimized {
    fn add_assign(&mut self, other: Self) {
        self.files_before += other.files_before;
        self.files_after += other.files_after;
        self.bytes_before += other.bytes_before;
        self.bytes_after += other.bytes_after;
        self.files_lost += other.files_lost;
    }
}
