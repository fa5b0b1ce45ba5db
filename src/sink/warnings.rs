//! What the user is told of a table, once.

use std::collections::BTreeSet;

use super::options::Period;
use super::writer::TableWriter;
use crate::delta::{Chore, Store};
use crate::format::Remark;
use crate::model::{Column, Type};

impl TableWriter {
    /// Each warning is given once.
    pub fn warn(&mut self, words: String) {
        if self.warned.len() < 1000 && !self.warned.contains(&words) {
            tracing::warn!("{words}");
            self.warned.insert(words);
        }
    }

    pub fn warn_of_fields(&mut self, remarks: BTreeSet<Remark>) {
        for remark in remarks {
            self.warn(remark.words(self.table.name()));
        }
    }

    pub fn warn_of_trino(&mut self, letters: &Store) {
        let (table, name) = (self.table.store().identity(), self.table.name());
        if !self.table.is_written_by_trino() {
            return;
        }
        let mut warnings = Vec::new();
        if letters.identity().strip_prefix(table).is_some_and(|rest| rest.starts_with('/')) {
            warnings.push(format!(
                "Trino has written to {name}, and its vacuum would delete the dead letters in {}; \
                 keep them outside the table with --dead-letters",
                letters.name()
            ));
        }
        let key = self.table.definition().into_iter().flat_map(|table| {
            table.keying.key.iter().filter_map(|name| Some(&table.columns[Column::find(&table.columns, name)?]))
        });
        warnings.extend(key.filter(|column| column.kind == Type::Timestamp).map(|column| {
            format!(
                "Trino has written to {name}, and rounds times to milliseconds in the files that it rewrites, so a change \
                 may not find its row by {:?}; compact with `alluvium optimize` instead",
                column.name
            )
        }));
        warnings.into_iter().for_each(|words| self.warn(words));
    }

    pub fn announce_upkeep(&self) {
        let (upkeep, name) = (&self.options.upkeep, self.table.name());
        if upkeep.optimize == Period::Usual && upkeep.period(Chore::Optimize, &self.table).is_none() {
            tracing::info!(
                "upkeep is off, since another engine made {name}; --optimize-every and --vacuum-every turn it on"
            );
        }
    }
}
