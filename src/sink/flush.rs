//! A flush as the sink is given it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow_array::RecordBatch;

use super::options::TableOptions;
use crate::delta::{Definition, FileWriter};
use crate::format::{Events, Remark};
use crate::meter::Counts;
use crate::model::{DeadLetter, Progress};
use crate::runtime::Permit;

/// A smaller flush says too little about the stream to be judged.
const JUDGED_MESSAGES: u64 = 100;
/// The dead letters of one flush that are logged one by one.
const LOGGED_LETTERS: usize = 3;
const COUNTED_CAUSES: usize = 100;

pub struct Flush {
    pub messages: usize,
    pub progress: Progress,
    /// The changes of tables that are not wanted.
    pub filtered: u64,
    pub root: Share,
    /// By their folders under the prefix.
    pub routed: BTreeMap<String, Routed>,
    /// For all that it holds until it has landed.
    pub permit: Permit,
}

/// What one table gets of a flush.
pub enum Share {
    /// Rows that need nothing from the table, and so are Parquet already.
    Rows(Box<Appended>),
    Events(Events),
}

#[derive(Default)]
pub struct Routed {
    pub events: Events,
    /// Those of its database tables that have their own.
    pub options: Vec<Arc<TableOptions>>,
}

pub struct Appended {
    /// What the table was taken to be.
    pub basis: Option<Arc<Definition>>,
    /// What the rows make of it.
    pub definition: Arc<Definition>,
    pub files: FileWriter,
    pub tally: Tally,
}

/// What came of some messages.
#[derive(Default)]
pub struct Tally {
    pub counts: Counts,
    pub letters: Vec<DeadLetter>,
    /// How many letters have each cause, with the first of them. Only a sum of tallies has these.
    pub causes: BTreeMap<String, (u64, DeadLetter)>,
    pub remarks: BTreeSet<Remark>,
    /// Of a flush that is only rehearsed.
    pub samples: Vec<Sample>,
}

/// What a table would be, and the rows that it would get.
pub struct Sample {
    pub table: String,
    pub is_new: bool,
    /// The table would be rewritten first, and then take the rows whose key or partition does not fit it yet.
    pub waits: bool,
    pub definition: Arc<Definition>,
    pub rows: Vec<RecordBatch>,
}

impl Tally {
    /// Takes a table's counts, and a few of its letters as examples.
    pub(super) fn add(&mut self, table: &Self) {
        self.counts += table.counts;
        for letter in &table.letters {
            let cause = letter.cause();
            if self.causes.len() < COUNTED_CAUSES || self.causes.contains_key(&cause) {
                self.causes.entry(cause).or_insert_with(|| (0, letter.clone())).0 += 1;
            }
        }
        self.letters.extend(table.letters.iter().take(LOGGED_LETTERS.saturating_sub(self.letters.len())).cloned());
    }

    pub fn commonest(&self) -> Option<&(u64, DeadLetter)> {
        let is_first = |letter: &DeadLetter| self.letters.first().is_some_and(|first| first.error == letter.error);
        self.causes.values().max_by_key(|(count, letter)| (*count, is_first(letter)))
    }

    pub(super) fn bad_records(&self) -> u64 {
        self.counts.dead_letters + self.counts.rescued
    }

    pub fn log_letters(&self, kept: &str) {
        for letter in &self.letters {
            tracing::warn!("{letter}; kept in {kept}");
        }
        match self.counts.dead_letters - self.letters.len() as u64 {
            0 => return,
            1 => tracing::warn!("1 more bad record is kept in {kept}"),
            more => tracing::warn!("{more} more bad records are kept in {kept}"),
        }
        if let Some((count, letter)) = self.commonest().filter(|_| self.causes.len() > 1) {
            tracing::warn!("the commonest cause is that of {count} of the {}: {letter}", self.counts.dead_letters);
        }
    }

    /// Fails if so much is bad that the producer or the settings must be wrong.
    pub(super) fn check_bad_share(&self, most: f64) -> Result<()> {
        let (bad, records) = (self.bad_records(), self.counts.taken + self.counts.dead_letters);
        let example =
            self.commonest().map_or_else(|| "values do not fit their columns".to_owned(), |(_, it)| it.to_string());
        ensure!(
            self.counts.messages < JUDGED_MESSAGES || bad as f64 <= most * records as f64,
            "{bad} of {records} records are bad, which is more than --max-bad-share allows ({example}); none of them was acknowledged; \
 fix the cause, or pass --max-bad-share 100% to take them as they are"
        );
        Ok(())
    }
}
