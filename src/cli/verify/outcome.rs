//! What `verify` has found, for people and for programs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use serde::Serialize;

use super::Mirrors;
use super::copy::Copy;
use crate::cli::logging::printable;
use crate::cli::report::count;
use crate::cli::status::folders_of;
use crate::delta::Table;
use crate::model::Timestamp;
use crate::sink::Findings;

#[derive(Serialize)]
pub struct Outcome {
    tables: BTreeMap<String, Findings>,
    /// Mirrors whose database tables are gone.
    not_in_database: Vec<String>,
    /// The folders of mirrors that the pipeline has written, and that are gone.
    lost: BTreeSet<String>,
    not_mirrored: BTreeSet<String>,
    /// Mirrors that were not compared, since their columns are not their database tables' of that moment.
    migrated: BTreeSet<String>,
    /// The database's rows that would be dead letters.
    unlandable_rows: u64,
    /// Set if the mirror has stopped short of the comparison.
    pub complete_as_of: Option<Timestamp>,
}

impl Outcome {
    pub fn new(mirrors: &Mirrors, copy: &Copy) -> Self {
        let unmet = mirrors.tables.iter().filter(|(folder, _)| !copy.tables.contains_key(*folder));
        Self {
            tables: BTreeMap::new(),
            not_in_database: unmet.map(|(_, table)| table.name().to_owned()).collect(),
            lost: folders_of(&mirrors.root).filter(|it| mirrors.is_lost(it)).map(str::to_owned).collect(),
            not_mirrored: copy.unmirrored.clone(),
            migrated: BTreeSet::new(),
            unlandable_rows: copy.dead_letters,
            complete_as_of: None,
        }
    }

    pub fn set(&mut self, mirror: &Table, findings: Findings) {
        self.tables.insert(mirror.name().to_owned(), findings);
    }

    pub fn set_migrated(&mut self, mirror: &Table) {
        self.tables.remove(mirror.name());
        self.migrated.insert(mirror.name().to_owned());
    }

    /// Whether it is equal to its database table, or has been made so.
    pub fn is_right(&self, mirror: &Table) -> bool {
        self.tables.get(mirror.name()).is_some_and(|found| found.repaired == found.differences())
    }

    fn is_equal(&self) -> bool {
        self.tables.values().all(|found| found.differences() == 0) && self.other_faults().is_empty()
    }

    fn other_faults(&self) -> Vec<String> {
        let gone = self
            .not_in_database
            .iter()
            .map(|it| format!("{it}: the database no longer has its table, or it is left out"));
        let lost = self.lost.iter().map(|it| format!("{it}: the mirror is gone; copy it again with --resync"));
        let rows = count(self.unlandable_rows, "row");
        let bad = (self.unlandable_rows > 0).then(|| format!("{rows} of the database cannot land, as said above"));
        let migrated = self.migrated.iter().map(|it| {
            format!("{it}: its database table's columns have changed; let the pipeline follow that, and verify again")
        });
        gone.chain(lost).chain(migrated).chain(bad).collect()
    }

    pub fn json(&self) -> Result<String> {
        let mut json = serde_json::to_value(self)?;
        json["equal"] = self.is_equal().into();
        Ok(format!("{json}\n"))
    }

    pub fn describe(&self, now: Timestamp) -> String {
        let mut lines = Vec::new();
        for (table, found) in &self.tables {
            let kinds = [("missing", &found.missing), ("extra", &found.extra), ("different", &found.different)];
            let mut parts = match found.differences() {
                0 => vec!["equal".to_owned()],
                _ => kinds.map(|(kind, rows)| format!("{} {kind}", rows.count)).to_vec(),
            };
            parts.extend(
                (found.changed_meanwhile > 0).then(|| format!("{} changed meanwhile", found.changed_meanwhile)),
            );
            parts.extend((found.repaired > 0).then(|| format!("{} repaired", found.repaired)));
            lines.push(format!("{table}: {}, {}", count(found.rows, "row"), parts.join(", ")));
            lines.extend(
                kinds.iter().flat_map(|(kind, rows)| rows.keys.iter().map(move |key| format!("  {kind:10}{key}"))),
            );
        }
        lines.extend(self.other_faults());
        lines.extend(self.not_mirrored.iter().map(|table| format!("{table}: it has no mirror, and was not compared")));
        lines.extend(self.complete_as_of.map(|time| {
            let lag = humantime::format_duration(std::time::Duration::from_secs(now.since(time).as_secs()));
            format!("The mirror was compared as it stands. It has the changes up to {time}, which was {lag} ago.")
        }));
        lines.iter().map(|line| printable(line) + "\n").collect()
    }

    pub fn check(&self, was_repaired: bool) -> Result<()> {
        let is_left = |found: &Findings| found.differences() > 0 && found.repaired == 0;
        match self.tables.iter().find(|(_, found)| is_left(found)) {
            Some((table, _)) if was_repaired => {
                bail!("{table} has not been repaired; if it has no key, copy it again with --resync or a new snapshot")
            }
            Some(_) => bail!("the mirror differs from its database; --repair lands the differences"),
            None if !self.other_faults().is_empty() => bail!("the mirror differs from its database, as said above"),
            None => Ok(()),
        }
    }
}
