//! A look at the catalog: which tables are mirrored, what the publication must have, and what has changed.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError};

use anyhow::{Result, bail, ensure};

use super::catalog::{Catalog, Table};
use super::mirrored::{Mirrored, Progress};
use super::{Postgres, Session, State};
use crate::model::{Entry, Operation};
use crate::source::database::{Entries, Outage};

const DROPPED: &str = "it has been dropped or renamed, and its mirror keeps the rows that it had; delete that, or leave it out with --exclude";

#[derive(Default)]
pub(super) struct Chosen {
    pub tables: Vec<Table>,
    /// Each with the reason.
    pub left_out: BTreeMap<String, String>,
    pub missing_rights: Vec<String>,
    /// Two tables that would have one folder.
    clash: Option<String>,
    has_unwanted: bool,
}

impl Chosen {
    /// Fails if the options cannot be what the user meant.
    pub fn check(&self, source: &Postgres) -> Result<()> {
        if let Some(clash) = &self.clash {
            bail!("{clash}");
        }
        ensure!(
            !self.tables.is_empty() || self.left_out.is_empty(),
            "no table of {} can be mirrored, as said above",
            source.name
        );
        ensure!(
            !self.tables.is_empty() || !self.has_unwanted,
            "--include, --exclude or the publication leaves out every table of {}; a pattern is written as 'public.orders' or 'public.*'",
            source.name
        );
        let mut patterns = source.settings.resync.iter();
        match patterns.find(|pattern| self.tables.iter().all(|table| !pattern.matches(&table.route(&source.db)))) {
            Some(pattern) if !self.tables.is_empty() => {
                bail!("--resync {pattern} matches no mirrored table; write it as 'public.orders'")
            }
            _ => Ok(()),
        }
    }
}

impl Postgres {
    pub(super) fn choose(&self, catalog: &Catalog, state: &State) -> Result<Chosen> {
        let (mut chosen, mut folders) = (Chosen::default(), BTreeMap::new());
        let is_mirrored = |table: &Table| {
            state.tables.iter().any(|it| (&it.table.schema, &it.table.name) == (&table.schema, &table.name))
        };
        let (first, rest) = catalog.tables.iter().partition::<Vec<_>, _>(|found| is_mirrored(&found.table));
        for found in first.into_iter().chain(rest) {
            let (table, name) = (&found.table, found.table.short_name());
            let is_offered = state.made_publication || table.membership.is_some();
            let Some(folder) = (self.settings.folders)(&table.route(&self.db))?.filter(|_| is_offered) else {
                chosen.has_unwanted = true;
                continue;
            };
            let owner = found.other_owner.as_ref().filter(|_| table.membership.is_none()).map(|(owner, user)| {
    format!("only its owner can publish it; make a publication and pass --publication, or run: GRANT {owner} TO {user}")
});
            let rights = Vec::from_iter(found.missing_right.iter().chain(&owner).cloned());
            chosen.missing_rights.extend(rights.iter().map(|why| format!("{name}: {why}")));
            let clash = folders.get(&folder).map(|other| {
                format!(
                    "{other} and {name} would go into one table; put {{schema}} and {{table}} in the path, or choose with --include"
                )
            });
            chosen.clash = chosen.clash.or(clash.clone().filter(|_| state.tables.is_empty()));
            match found.obstacle.clone().or(rights.into_iter().next()).or(clash) {
                Some(why) => drop(chosen.left_out.insert(name, why)),
                None => {
                    folders.insert(folder, name);
                    chosen.tables.push(table.clone());
                }
            }
        }
        chosen.tables.sort_by_key(|table| table.id);
        Ok(chosen)
    }
}

impl Session<'_> {
    /// Reads the catalog, with our publication as it should be.
    async fn read_catalog(&mut self) -> Result<Chosen> {
        let (connection, name) = (&self.connection, &self.state.publication);
        self.catalog = connection.catalog(name).await?;
        let publication = self.catalog.publication.as_ref().filter(|it| it.id == self.state.publication_id);
        if !publication.is_some_and(|it| it.is_complete) {
            return Err(Outage::error(format!("the publication {name} has changed")));
        }
        let mut chosen = self.source.choose(&self.catalog, &self.state)?;
        let mut has_changed = false;
        for table in self.catalog.tables.iter().map(|found| &found.table).filter(|_| self.state.made_publication) {
            let is_wanted = chosen.tables.binary_search_by_key(&table.id, |it| it.id).is_ok();
            if is_wanted != table.membership.is_some() {
                has_changed |= connection.publish(name, table, is_wanted).await?;
            }
        }
        if has_changed {
            self.catalog = connection.catalog(name).await?;
            chosen = self.source.choose(&self.catalog, &self.state)?;
        }
        for table in chosen.tables.extract_if(.., |table| table.membership.is_none()) {
            chosen.left_out.insert(table.short_name(), "it could not be published yet, and is tried again".to_owned());
        }
        for found in self.catalog.tables.iter().filter(|found| !found.absent.is_empty()) {
            if chosen.tables.iter().any(|table| table.id == found.table.id) {
                let name = found.table.short_name();
                self.outbox.warn_once(format!(
                    "the generated columns {:?} of {name} are not in the log, and are left out",
                    found.absent
                ));
            }
        }
        Ok(chosen)
    }

    /// Follows what has changed. All that was read before must have been sent.
    pub(super) async fn look(&mut self) -> Result<()> {
        let Chosen { tables, mut left_out, .. } = self.read_catalog().await?;
        let (source, end) = (self.source, self.catalog.end);
        let mut known = BTreeMap::from_iter(
            self.state.tables.drain(..).map(|it| ((it.table.schema.clone(), it.table.name.clone()), it)),
        );
        for table in tables {
            let Some(mut mirrored) = known.remove(&(table.schema.clone(), table.name.clone())) else {
                // A renamed table's columns keep their former names, by which options may hide them.
                let mut renamed = known.values().find(|it| it.table.id == table.id).cloned();
                renamed.iter_mut().for_each(|it| _ = it.follow(table.clone(), end, false, &[]));
                self.state.tables.push(Mirrored::new(renamed.map_or(table, |it| it.table)));
                continue;
            };
            let (mut came_empty, was_due) = (Vec::new(), mirrored.copy == Progress::Due);
            let is_new =
                |id: u32| mirrored.table.id == table.id && mirrored.table.leaves.iter().all(|leaf| leaf.id != id);
            for leaf in Vec::from_iter(table.leaves.iter().filter(|leaf| is_new(leaf.id))) {
                came_empty.extend(self.connection.came_empty(leaf).await?.then_some(leaf.id));
            }
            if let Some(reason) =
                mirrored.follow(table, end, source.settings.has_rules, &came_empty).filter(|_| !was_due)
            {
                tracing::warn!("{} is copied again, since {reason}", mirrored.table.short_name());
            }
            self.state.tables.push(mirrored);
        }
        let is_there = |name: &String| self.catalog.tables.iter().any(|found| found.table.short_name() == *name);
        let gone = known.into_values().map(|it| it.table.short_name());
        let noted = self.state.left_out.iter().filter(|(_, why)| *why == DROPPED).map(|(name, _)| name.clone());
        for name in Vec::from_iter(gone.chain(noted).filter(|name| !is_there(name))) {
            let (schema, table) = name.split_once('.').map(|(a, b)| (a.to_owned(), b.to_owned())).unzip();
            let route = crate::format::Route { db: Some(source.db.clone()), schema, table, ..Default::default() };
            left_out.extend((source.settings.folders)(&route).ok().flatten().map(|_| (name, DROPPED.to_owned())));
        }
        left_out.iter().for_each(|(name, why)| self.outbox.warn_once(format!("{name} is left out: {why}")));
        source.settings.meter.update(|health| health.tables_left_out = Some(left_out.len() as u64));
        self.state.left_out = left_out;
        self.announce().await
    }

    /// Has the tables take their new columns, and saves the state.
    pub(super) async fn announce(&mut self) -> Result<()> {
        let (mut known, mut described, mut has_changed) =
            (std::mem::take(&mut self.relations), Entries::default(), false);
        for mirrored in &self.state.tables {
            let (table, db) = (&mirrored.table, &self.source.db);
            let known = known.remove(&table.id).filter(|known| **known == table.relation(db, known.seen));
            let relation = known.unwrap_or_else(|| {
                let now = table.relation(db, (self.outbox.cursor.log, self.catalog.end));
                let (relation, time) = (Arc::new(now), self.source.settings.world.now());
                if mirrored.copy == Progress::Done {
                    let entry = Entry {
                        relation: relation.clone(),
                        operation: Operation::Describe,
                        position: mirrored.since,
                        time,
                    };
                    described.push(entry, None, |_| ());
                }
                has_changed = true;
                relation
            });
            self.relations.insert(mirrored.table.id, relation);
        }
        // One flush has only one form of each table.
        if has_changed {
            self.outbox.barrier().await;
        }
        *self.tables.write().unwrap_or_else(PoisonError::into_inner) =
            self.state.tables.iter().map(|it| it.table.clone()).collect();
        if self.state != self.saved && self.outbox.cursor.place.position > 0 {
            self.save().await?;
            self.outbox.send_copied(described).await;
        }
        Ok(())
    }

    /// It counts from the next batch on.
    pub(super) async fn save(&mut self) -> Result<()> {
        let position = self.outbox.cursor.place.position;
        self.state.tables.iter_mut().for_each(|table| table.settle(position));
        self.outbox.save(&self.state).await?;
        self.outbox.cursor.mark = Default::default();
        self.saved.clone_from(&self.state);
        Ok(())
    }
}
