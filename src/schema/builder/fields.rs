//! A struct's columns, and finding the one that a field's name means.
//!
//! Records from one producer list their fields in one order. So each column remembers how its
//! name was last spelled and which column came next, and most names cost one comparison.

use anyhow::Result;
use arrow_array::ArrayRef;
use foldhash::HashMap;

use super::Builder;
use crate::json::{self, Spelling};
use crate::model::{Column, fold_name};

/// Bounds what is remembered about input whose field names never repeat.
const REMEMBERED_NAMES: usize = 4096;

pub struct Fields {
    pub builders: Vec<Builder>,
    /// The NOT NULL columns.
    pub required: Vec<usize>,
    /// The names that lead here from the row, with a final dot.
    pub path: String,
    spellings: Vec<Spelling>,
    /// The column that followed each column last time. The last entry is for the first field.
    successors: Vec<usize>,
    exact: HashMap<Vec<u8>, Option<usize>>,
    folded: HashMap<String, usize>,
    /// Two spellings in one record may each get a column, even if the first is null.
    may_split: bool,
}

/// What a name turned out to mean.
pub enum Found {
    Column(usize),
    /// Another spelling has already filled that column in this row.
    Taken,
    Unknown,
}

impl Fields {
    pub fn new(columns: &[Column], settled: &[Column], path: String, rows: usize) -> Self {
        // Inferred columns always come after the settled ones.
        let builder = |(index, column): (usize, &Column)| {
            Builder::new(column, settled.get(index), format!("{path}{}", column.name), rows)
        };
        let indexed = || columns.iter().enumerate();
        Self {
            builders: indexed().map(builder).collect(),
            required: indexed().filter(|(_, column)| !column.nullable).map(|(index, _)| index).collect(),
            spellings: columns.iter().map(|_| Spelling::default()).collect(),
            successors: vec![0; columns.len() + 1],
            exact: (indexed().map(|(index, column)| (column.name.as_str(), index)))
                .chain(indexed().map(|(index, column)| (column.field(), index)))
                .map(|(name, index)| (name.as_bytes().to_vec(), Some(index)))
                .collect(),
            folded: (indexed().flat_map(|(index, column)| column.notes.aliases().map(move |alias| (alias, index))))
                .chain(indexed().rev().map(|(index, column)| (&column.name, index)))
                .map(|(name, index)| (fold_name(name), index))
                .collect(),
            may_split: false,
            path,
        }
    }

    pub fn make_tentative(&mut self, follows: bool) {
        self.may_split = follows;
        self.builders.iter_mut().for_each(|builder| builder.make_tentative(follows));
    }

    /// Keeps the input's fields out of a column that Alluvium fills.
    pub fn reserve(&mut self, index: usize) {
        self.exact.retain(|_, found| *found != Some(index));
        self.folded.retain(|_, found| *found != index);
    }

    /// What to pass as `previous` for an object's first field.
    #[inline(always)]
    pub fn start(&self) -> usize {
        self.builders.len()
    }

    /// The column and the length of the quoted name that `text` starts with, if that followed `previous` last time.
    #[inline(always)]
    pub fn predict(&self, previous: usize, text: &[u8]) -> Option<(usize, usize)> {
        let index = self.successors[previous];
        let spelling = self.spellings.get(index)?;
        if spelling.starts(text) { Some((index, spelling.quoted.len())) } else { None }
    }

    /// As [`Self::predict`], for a name that is not quoted.
    #[inline(always)]
    pub fn predict_name(&self, previous: usize, name: &[u8]) -> Option<usize> {
        let index = self.successors[previous];
        let [_, spelled @ .., _] = &self.spellings.get(index)?.quoted[..] else { return None };
        (spelled == name && !name.contains(&b'\\')).then_some(index)
    }

    pub fn find(&mut self, previous: usize, quoted: &[u8], name: &[u8], row: usize) -> Found {
        let index = self.exact.get(name).copied().unwrap_or_else(|| {
            let index = self.folded.get(&fold_name(&String::from_utf8_lossy(name))).copied();
            if self.exact.len() < self.builders.len() + REMEMBERED_NAMES {
                self.exact.insert(name.to_vec(), index);
            }
            index
        });
        let Some(index) = index else { return Found::Unknown };
        let spelling = &mut self.spellings[index];
        if spelling.quoted != quoted {
            let builder = &self.builders[index];
            let is_taken = builder.has_value(row) || (self.may_split && builder.null_row == Some(row));
            if is_taken && json::name(&spelling.quoted).as_bytes() != name {
                return Found::Taken;
            }
            spelling.set(quoted);
        }
        self.successors[previous] = index;
        Found::Column(index)
    }

    pub fn truncate(&mut self, length: usize) {
        self.builders.iter_mut().for_each(|builder| builder.truncate(length));
    }

    pub fn finish(self, length: usize) -> Result<Vec<ArrayRef>> {
        self.builders.into_iter().map(|builder| builder.finish(length)).collect()
    }
}
