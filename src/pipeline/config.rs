//! A pipeline's settings.

use std::sync::Arc;
use std::time::Duration;

use super::selection::Selection;
use crate::delta::Store;
use crate::format::Pattern;
use crate::sink::{Address, Budgets, TableOptions, Tables};

#[derive(Clone, Debug)]
pub struct Config {
    pub table: TableOptions,
    pub selection: Selection,
    pub flush: FlushPolicy,
    pub memory: Memory,
}

impl Config {
    /// Gives some of many tables options of their own. The first pattern that matches holds.
    pub fn add_tables(&mut self, tables: Vec<(String, TableOptions)>) {
        let drops = tables.iter().map(|(pattern, own)| (Pattern::new(pattern), own.decode.hidden()));
        Arc::make_mut(&mut self.table.decode).table_drops = drops.collect();
        for (pattern, mut own) in tables {
            Arc::make_mut(&mut own.decode).table_drops.clone_from(&self.table.decode.table_drops);
            (own.is_passing, own.reconfigures) = (self.table.is_passing, self.table.reconfigures);
            self.table.recipe.tables.push((pattern.clone(), own.recipe.clone()));
            self.selection.options.push((Pattern::new(&pattern), Arc::new(own)));
        }
    }

    /// `store` is that of the address's location.
    pub async fn open(&self, address: &Address, store: Store, dead_letters: Option<Store>) -> anyhow::Result<Tables> {
        Tables::open(address, store, dead_letters, self.table.clone(), Budgets::new(self.memory.spare())).await
    }
}

#[derive(Clone, Copy, Debug)]
pub struct FlushPolicy {
    pub interval: Duration,
    pub parquet_bytes: usize,
    pub messages: Option<usize>,
    pub cadence: Cadence,
}

/// What happens when a flush is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cadence {
    /// It is committed, and the next begins.
    Continuous,
    /// The source stops, and what it has fetched joins the flush.
    Once,
}

/// The bound on the whole process, in bytes. What is not fixed is a pipeline's budget.
#[derive(Clone, Copy, Debug)]
pub struct Memory(pub usize);

impl Memory {
    pub const DEFAULT: Self = Self(512 << 20);
    pub const LEAST: usize = 128 << 20;
    /// The program itself, a few chunks of input, and what the allocator has yet to give back.
    const FIXED: usize = 84 << 20;

    fn percent(self, share: usize) -> usize {
        self.0.saturating_sub(Self::FIXED) / 100 * share
    }

    /// What one pipeline of many needs.
    pub const LEAST_SPARE: usize = 28 << 20;

    /// For one of `count` pipelines in a process. They have what is fixed in common.
    pub fn share(self, count: usize) -> Self {
        Self(Self::FIXED + self.spare() / count.max(1))
    }

    /// What can be shared out.
    pub fn spare(self) -> usize {
        self.percent(100)
    }

    /// How many times its length a record takes on its way to Parquet, with those that are read ahead.
    const RECORD_COPIES: usize = 32;

    pub fn largest_record(self) -> usize {
        self.spare() / Self::RECORD_COPIES
    }

    pub fn for_record(length: usize) -> Self {
        Self((Self::FIXED + length * Self::RECORD_COPIES + 1).next_multiple_of(32 << 20))
    }

    /// For one flush's messages, if they are kept until their commit because they cannot be read again.
    pub fn kept_input(self) -> usize {
        self.percent(18)
    }

    /// How many positions a commit may move. Each is held in several forms on its way to the log.
    pub fn positions(self) -> usize {
        self.spare() / 4096
    }

    /// For what a queue has given and the pipeline has not yet taken.
    pub fn received(self) -> usize {
        self.percent(6)
    }
}

impl std::fmt::Display for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}MiB", self.0 >> 20)
    }
}
