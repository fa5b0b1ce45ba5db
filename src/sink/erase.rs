//! Erases the matching rows from one table: from its present, from its live files, and if asked from all that is
//! stored.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use anyhow::{Result, bail};
use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_cast::display::array_value_to_string;
use roaring::RoaringTreemap;
use serde::Serialize;

use super::budgets::Budgets;
use super::index::{KeyIndex, KeySettings};
use super::upkeep::FILE_BYTES;
use crate::delta::log::actions::Add;
use crate::delta::{
    ChangeType, CommitOutcome, Definition, Effort, Feed, Outlet, Packing, Proposal, Scan, Search, Table, Version, mask,
};
use crate::format::{Condition, Matcher, Record};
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
    /// Dead letters that may match, and do not tell.
    pub letters_in_doubt: u64,
    #[serde(skip)]
    pub spared: Vec<String>,
}

/// What is looked for in one table, in its history and among its dead letters.
pub struct Sought {
    /// Where the table is, as its dead letters name it.
    table: String,
    matcher: Matcher,
    /// The keys by which the other versions of the rows are known.
    key: Vec<Column>,
    hashes: HashSet<KeyHash>,
    /// A record that matches any of these has one of the keys.
    by_key: Vec<Matcher>,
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

/// One for each set of keys that differ only in their last column.
fn key_matchers(table: &Definition, key: &[Column], keys: impl Iterator<Item = Vec<String>>) -> Vec<Matcher> {
    let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
    for mut values in keys {
        let last = values.pop();
        groups.entry(values).or_default().extend(last);
    }
    let condition = |(column, values): (&Column, _)| {
        Condition::new(vec![column.name.clone()], values).in_table(&table.columns, table.recipes.values())
    };
    let matcher = |(first, last): (Vec<String>, _)| {
        Matcher(
            key.iter()
                .zip(first.into_iter().map(|value| BTreeSet::from([value])).chain([last]))
                .map(condition)
                .collect(),
        )
    };
    groups.into_iter().map(matcher).collect()
}

fn bytes_of<'r>(rows: &'r RecordBatch, column: &str, row: usize) -> &'r [u8] {
    let Some(values) = rows.column_by_name(column) else { return &[] };
    let text = || values.as_string_opt::<i32>().map(|text| text.value(row).as_bytes());
    values.as_binary_opt::<i32>().map(|bytes| bytes.value(row)).or_else(text).unwrap_or_default()
}

/// The tables that dead letters come from.
pub struct Senders<'s> {
    pub sought: &'s [Sought],
    /// Where those are that have not been named. Their letters stay.
    pub others: BTreeSet<String>,
}

impl Eraser {
    /// Whether each letter matches, or `None` if it may.
    fn letters(&self, senders: &Senders, rows: &RecordBatch) -> Vec<Option<bool>> {
        let judge = |row: usize| {
            let table = String::from_utf8_lossy(bytes_of(rows, "table", row));
            if senders.others.contains(&*table) {
                return Some(false);
            }
            // A table that has been moved is named by its old place.
            let only = senders.sought.first().filter(|_| senders.sought.len() == 1 && senders.others.is_empty());
            let own = senders.sought.iter().find(|it| it.table == table).or(only);
            let matcher = own.map_or(&self.matcher, |own| &own.matcher);
            let parts = ["bytes", "key", "attributes", "error"].map(|name| Record::new(bytes_of(rows, name, row)));
            let has_key = own.is_some_and(|own| own.by_key.iter().any(|key| key.fields(&parts[..2])));
            let is_match = has_key || matcher.record(&parts);
            (is_match || !matcher.doubts(&parts[0])).then_some(is_match)
        };
        (0..rows.num_rows()).map(judge).collect()
    }

    /// Its keys are those that have ever matched, but for those whose rows are somebody else's now.
    pub async fn seek(&self, table: &mut Table, history: Option<&mut Table>, has_letters: bool) -> Result<Sought> {
        let (definition, columns, mut found) = (table.existing()?.clone(), key_of(table)?, HashMap::new());
        let own = self.matcher.0.iter().map(|it| it.in_table(&definition.columns, definition.recipes.values()));
        let (place, matcher) = (table.store().identity().to_owned(), Matcher(own.collect()));
        let spell = |rows: &RecordBatch, row: usize| {
            let values = columns.iter().filter(|_| has_letters).filter_map(|column| rows.column_by_name(&column.name));
            values.map(|values| array_value_to_string(values, row)).collect::<Result<Vec<_>, _>>()
        };
        for table in [Some(&mut *table), history].into_iter().flatten().filter(|_| !columns.is_empty()) {
            let mut search = Search::new(|rows, file| {
                let matches = matcher.rows(rows, file)?;
                if matches.contains(&true) {
                    for (row, hash) in hashes(rows, &columns)?.into_iter().enumerate().filter(|(row, _)| matches[*row])
                    {
                        found.insert(hash, spell(rows, row)?);
                    }
                }
                Ok(Vec::new())
            });
            search.live(table).await?;
            if self.is_now {
                let replaced = table.replaced_files().await?;
                search.among(table, replaced).await?;
            }
        }
        let mut scan = table.scan().await?;
        while !found.is_empty()
            && let Some(rows) = scan.next().await?
        {
            let others = hashes(&rows, &columns)?.into_iter().zip(matcher.rows(&rows, "")?).filter(|it| !it.1);
            others.for_each(|(hash, _)| _ = found.remove(&hash));
        }
        let hashes = found.keys().copied().collect();
        let by_key = key_matchers(&definition, &columns, found.into_values().filter(|values| !values.is_empty()));
        Ok(Sought { table: place, matcher, key: columns, hashes, by_key })
    }

    pub async fn erase(&self, table: &mut Table, sought: &Sought) -> Result<Erasure> {
        let search = Search::new(|rows, file| {
            let mut matches = sought.matcher.rows(rows, file)?;
            if !sought.hashes.is_empty() {
                let keys = hashes(rows, &sought.key)?;
                matches.iter_mut().zip(keys).for_each(|(is, key)| *is |= sought.hashes.contains(&key));
            }
            Ok(matches)
        });
        self.erase_found(table, &sought.matcher, search).await
    }

    pub async fn erase_letters(&self, table: &mut Table, senders: &Senders<'_>) -> Result<Erasure> {
        let search =
            Search::new(|rows, _| Ok(self.letters(senders, rows).iter().map(|it| *it == Some(true)).collect()));
        let (mut erasure, mut scan) = (self.erase_found(table, &self.matcher, search).await?, table.scan().await?);
        while let Some(rows) = scan.next().await? {
            erasure.letters_in_doubt += self.letters(senders, &rows).iter().filter(|it| it.is_none()).count() as u64;
        }
        Ok(erasure)
    }

    async fn erase_found(&self, table: &mut Table, matcher: &Matcher, mut search: Search<'_>) -> Result<Erasure> {
        let mut erasure = Erasure { table: table.name().to_owned(), ..Erasure::default() };
        for look in 1..=LOOKS {
            let held = self.take_out(table, &mut search, &mut erasure).await?;
            if self.is_now {
                let swept = table.sweep(&mut search, matcher, self.is_rehearsal).await?;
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
