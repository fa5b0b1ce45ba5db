//! Takes letters out of the dead-letter table, once they have landed or expired.

use anyhow::{Context, Result};
use arrow_array::BooleanArray;
use arrow_select::filter::filter_record_batch;
use foldhash::HashSet;

use super::{DeadLetters, LIMITS, StoredLetter, inherited, rows};
use crate::delta::log::actions::Add;
use crate::delta::{CommitOutcome, FileWriter, Proposal, Scan, Split, Table};
use crate::model::{MessageId, Timestamp};

/// Where the last removal ended. A redrive reads the files in order, so the next one starts there.
#[derive(Default)]
pub struct Bookmark {
    /// What was left of the files that it rewrote.
    remainders: Vec<String>,
    modified: i64,
}

impl DeadLetters {
    /// Removes the letters that were first rejected before a time, and counts them.
    pub async fn expire(table: &mut Table, before: Timestamp) -> Result<u64> {
        loop {
            let (mut proposal, mut removed) = (table.propose(table.existing()?.clone(), "dead-letters"), 0);
            for file in table.log.files().await? {
                removed += rewrite(table, &file, |stored| stored.letter.rejected < Some(before), &mut proposal).await?;
            }
            if removed == 0 || matches!(table.commit(&proposal).await?, CommitOutcome::Committed(_)) {
                return Ok(removed);
            }
        }
    }
}

impl Bookmark {
    /// Adds to a commit the removal of the letters with these sorted ids.
    pub async fn remove(&mut self, table: &Table, ids: &[MessageId], proposal: &mut Proposal) -> Result<()> {
        let (mut files, first_add) = (table.log.files().await?, proposal.adds.len());
        files.sort_by_key(|file| (!self.remainders.contains(&file.path), file.modification_time < self.modified));
        // A letter of kafka-delta-ingest's may share its id with others.
        let are_unique = !inherited::is_theirs(&proposal.definition.columns);
        let mut unfound: HashSet<_> = ids.iter().copied().collect();
        for file in files {
            let is_gone = |stored: &StoredLetter| unfound.remove(&stored.id) || ids.binary_search(&stored.id).is_ok();
            if rewrite(table, &file, is_gone, proposal).await? > 0 && !self.remainders.contains(&file.path) {
                self.modified = file.modification_time;
            }
            if unfound.is_empty() && are_unique {
                break;
            }
        }
        self.remainders = proposal.adds[first_add..].iter().map(|file| file.path.clone()).collect();
        Ok(())
    }
}

/// Adds to a commit the rewriting of a file, if it holds any letter that is gone, and counts those.
async fn rewrite(
    table: &Table,
    file: &Add,
    mut is_gone: impl FnMut(&StoredLetter) -> bool,
    proposal: &mut Proposal,
) -> Result<u64> {
    let definition = proposal.definition.clone();
    let mut writer = FileWriter::new(table.store().clone(), definition.clone(), LIMITS);
    let (mut scan, mut removed) = (Scan::new(table.store(), definition.clone(), vec![(file.clone(), None)]), 0);
    while let Some(batch) = scan.next().await? {
        let stays: BooleanArray = rows::from_batch(&batch)?.iter().map(|letter| Some(!is_gone(letter))).collect();
        removed += stays.false_count() as u64;
        writer.push(Split::new(filter_record_batch(&batch, &stays)?, &definition)?).await?;
    }
    if removed > 0 {
        proposal.add_files(writer.upload().await.context("cannot rewrite the dead letters")?);
        proposal.removes.push(file.removal(table.world().now().millis()));
    }
    Ok(removed)
}
