//! Erases the matching rows from one table: from its present, from its live files, and if asked from all that is
//! stored.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail};
use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use roaring::RoaringTreemap;
use serde::Serialize;

use super::budgets::Budgets;
use super::index::{KeyIndex, KeySettings};
use super::upkeep::FILE_BYTES;
use crate::delta::log::actions::Add;
use crate::delta::{
    ChangeType, CommitOutcome, Effort, Feed, Outlet, Packing, Proposal, Scan, Search, Table, Version, mask,
};
use crate::format::Matcher;
use crate::model::{Column, KeyHash, OnDataLoss};

/// After losing this often, it asks writers for a turn.
const PATIENCE: usize = 2;
const MOST_ROUNDS: usize = 100;
/// How often it looks again at uploads that may be about to be committed.
const LOOKS: usize = 3;

pub struct Eraser {
    pub matcher: Matcher,
    pub budgets: Budgets,
    pub is_now: bool,
    pub is_rehearsal: bool,
}

/// What was searched and removed in one table.
#[derive(Default, Serialize)]
pub struct Erasure {
    pub table: String,
    pub files_searched: u64,
    pub rows_removed: u64,
    pub files_deleted: u64,
    /// Set if earlier versions can no longer be read.
    pub first_readable_version: Option<Version>,
    #[serde(skip)]
    pub spared: Vec<String>,
}

/// Some keys of a table, by which the other versions of their rows are known.
#[derive(Default)]
pub struct Keys {
    columns: Vec<Column>,
    hashes: HashSet<KeyHash>,
}

fn hashes(rows: &RecordBatch, key: &[Column]) -> Result<Vec<KeyHash>> {
    let values = Vec::from_iter(key.iter().filter_map(|column| rows.column_by_name(&column.name).cloned()));
    let mut hashes = Vec::new();
    if values.len() == key.len() {
        KeyHash::of_rows(&values, key, |_, hash| hashes.push(hash))?;
    }
    Ok(hashes)
}

fn key_of(table: &Table) -> Result<Vec<Column>> {
    let definition = table.existing()?;
    let names = definition.keying.key.iter().filter(|_| !definition.keying.is_keyless());
    Ok(names.filter_map(|name| Column::named(&definition.columns, name).cloned()).collect())
}

fn letters(matcher: &Matcher, rows: &RecordBatch) -> Vec<bool> {
    let parts = |row: usize| {
        let columns = ["bytes", "key", "attributes", "error"].into_iter().filter_map(|name| rows.column_by_name(name));
        Vec::from_iter(columns.filter_map(|column| match column.as_binary_opt::<i32>() {
            Some(bytes) => Some(bytes.value(row)),
            None => Some(column.as_string_opt::<i32>()?.value(row).as_bytes()),
        }))
    };
    (0..rows.num_rows()).map(|row| matcher.record(&parts(row))).collect()
}

impl Eraser {
    /// The keys that have ever matched, but for those whose rows are somebody else's now.
    pub async fn keys(&self, table: &mut Table, history: Option<&mut Table>) -> Result<Keys> {
        let (columns, mut found) = (key_of(table)?, HashSet::new());
        if columns.is_empty() {
            return Ok(Keys::default());
        }
        for table in [Some(&mut *table), history].into_iter().flatten() {
            let mut search = Search::new(|rows, file| {
                let matches = self.matcher.rows(rows, file)?;
                if matches.contains(&true) {
                    found.extend(hashes(rows, &columns)?.into_iter().zip(&matches).filter(|it| *it.1).map(|it| it.0));
                }
                Ok(Vec::new())
            });
            search.live(table).await?;
            if self.is_now {
                let replaced = table.replaced_files().await?;
                search.among(table, replaced).await;
            }
        }
        let mut scan = table.scan().await?;
        while !found.is_empty()
            && let Some(rows) = scan.next().await?
        {
            let others = hashes(&rows, &columns)?.into_iter().zip(self.matcher.rows(&rows, "")?).filter(|it| !it.1);
            others.for_each(|(hash, _)| _ = found.remove(&hash));
        }
        Ok(Keys { columns, hashes: found })
    }

    pub async fn erase(&self, table: &mut Table, keys: &Keys) -> Result<Erasure> {
        let search = Search::new(|rows, file| {
            let mut matches = self.matcher.rows(rows, file)?;
            if !keys.hashes.is_empty() {
                matches
                    .iter_mut()
                    .zip(hashes(rows, &keys.columns)?)
                    .for_each(|(is, key)| *is |= keys.hashes.contains(&key));
            }
            Ok(matches)
        });
        self.erase_found(table, search).await
    }

    pub async fn erase_letters(&self, table: &mut Table) -> Result<Erasure> {
        self.erase_found(table, Search::new(|rows, _| Ok(letters(&self.matcher, rows)))).await
    }

    async fn erase_found(&self, table: &mut Table, mut search: Search<'_>) -> Result<Erasure> {
        let mut erasure = Erasure { table: table.name().to_owned(), ..Erasure::default() };
        for look in 1..=LOOKS {
            let held = self.take_out(table, &mut search, &mut erasure).await?;
            if self.is_now {
                let swept = table.sweep(&mut search, &self.matcher, self.is_rehearsal).await?;
                let next = (held > 0).then(|| Version::after(table.version()));
                erasure.first_readable_version = erasure.first_readable_version.max(swept.first_version).max(next);
                (erasure.files_deleted, erasure.spared) = (erasure.files_deleted + swept.files + held, swept.spared);
            }
            if erasure.spared.is_empty() || self.is_rehearsal || look == LOOKS {
                break;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(Erasure { files_searched: search.files(), ..erasure })
    }

    /// Gives how many live files still hold any, which is none unless it is rehearsed.
    async fn take_out(&self, table: &mut Table, search: &mut Search<'_>, erasure: &mut Erasure) -> Result<u64> {
        let settings = KeySettings {
            deletion_vectors: None,
            delete_retention: Duration::MAX,
            is_visiting: true,
            on_data_loss: OnDataLoss::Fail,
        };
        let mut index = KeyIndex::new(table.store(), settings, self.budgets.clone());
        let packing = Packing { file_bytes: FILE_BYTES, effort: Effort::Purge, memory: self.budgets.whole.limit() / 3 };
        let mut losses = 0;
        for _ in 0..MOST_ROUNDS {
            table.refresh().await?;
            let holders = search.live(table).await?;
            let masks = mask::load_all(table.store(), holders.iter().map(|(file, ..)| file)).await?;
            let rows = holders.iter().zip(&masks).map(|((_, rows, _), mask)| rows.difference_len(mask)).sum::<u64>();
            if self.is_rehearsal || holders.is_empty() {
                erasure.rows_removed += rows;
                return Ok(holders.len() as u64);
            }
            table.existing()?.check_upsertable()?;
            if rows == 0 {
                table.purge(holders.into_iter().map(|(file, ..)| file).collect(), packing).await?;
                continue;
            }
            let mut proposal = self.removal(table, &mut index, holders.into_iter().zip(masks)).await?;
            if losses >= PATIENCE {
                proposal.end_turn();
            }
            if let CommitOutcome::Committed(_) = table.commit(&proposal).await? {
                erasure.rows_removed += rows;
                // What writers have landed since is theirs to keep, so the masked rows are the last to go.
                losses = 0;
                continue;
            }
            losses += 1;
            if losses >= PATIENCE {
                table.ask_for_turn("DELETE START").await?;
            }
        }
        bail!("matching rows keep coming into {}; erase them at their source first, or pause its writers", table.name())
    }

    async fn removal(
        &self,
        table: &Table,
        index: &mut KeyIndex,
        holders: impl Iterator<Item = ((Add, RoaringTreemap, u64), RoaringTreemap)>,
    ) -> Result<Proposal> {
        let (mut proposal, store, key) = (table.propose_upkeep("DELETE")?, table.store(), key_of(table)?);
        let (definition, limits) = (proposal.definition.clone(), self.budgets.writer_limits(FILE_BYTES, 2));
        let scan = |file: &Add, mask| Scan::new(store, definition.clone(), vec![(file.clone(), Some(mask))]);
        // A feed would be one more copy.
        let mut feed = Feed::new(store, &definition, limits)?.filter(|_| !self.is_now);
        let (mut masked, mut keys) = (Vec::new(), Vec::new());
        for ((file, rows, count), mask) in holders.filter(|((_, rows, _), mask)| !rows.is_subset(mask)) {
            let mut others = RoaringTreemap::new();
            others.insert_range(..count);
            let mut removed = scan(&file, others - (&rows - &mask));
            while (feed.is_some() || !key.is_empty())
                && let Some(rows) = removed.next().await?
            {
                keys.extend(hashes(&rows, &key)?);
                if let Some(feed) = &mut feed {
                    feed.push(&rows, |_| ChangeType::Delete).await?;
                }
            }
            proposal.removes.push(file.removal(table.world().now().millis()));
            let mask = rows | mask;
            if definition.has_deletion_vectors() {
                masked.extend((mask.len() < count).then_some((file, count, mask)));
                continue;
            }
            let (mut kept, mut copies) = (scan(&file, mask), Outlet::new(store.clone(), definition.clone(), limits));
            while let Some(rows) = kept.next().await? {
                copies.push(rows).await?;
            }
            proposal.adds.extend(copies.finish().await?);
        }
        proposal.adds.extend(mask::write(store, masked).await?);
        if let Some(feed) = feed {
            proposal.feed = feed.finish().await?;
        }
        if !key.is_empty() {
            index.sync(table, &definition.keying.key).await?;
            index.bar(table, &mut proposal, &keys).await?;
        }
        Ok(proposal)
    }
}
