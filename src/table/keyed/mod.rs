//! Keyed tables: an index from each key to its row, so that no change scans for one.
//!
//! The index is a cache. It is built from the key and rank columns alone, and follows the log one
//! commit at a time. Our own commits take the same path, from the bytes that were just uploaded.

mod apply;
mod entry;
mod fetch;
mod files;
mod index;
mod load;
mod markers;
mod order;
mod run;
mod segment;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use foldhash::HashMap;

use self::entry::{Kind, SLOTS};
pub use self::fetch::{Allowance, Overdrawn};
use self::index::Index;
pub use self::index::Pool;
use self::markers::Markers;
pub(super) use self::segment::{first_noted, segment_paths};
use super::log::actions::Add;
use super::{Definition, Store, Table, Version};
use crate::record::{
    Column, Floors, Head, KeyHash, OnDataLoss, POSITION, Place, Rank, Standing, TableField, Timeline, Timestamp, Type,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeletionVectors {
    On,
    Off,
}

#[derive(Clone, Copy, Debug)]
pub struct KeySettings {
    /// `None` leaves it to the table.
    pub deletion_vectors: Option<DeletionVectors>,
    /// How long a deleted key is remembered.
    pub delete_retention: Duration,
    /// The table's own pipeline may have a longer retention, so no marker is dropped from the table.
    pub is_visiting: bool,
    pub on_data_loss: OnDataLoss,
}

impl KeySettings {
    fn uses_deletion_vectors(&self, definition: &Definition) -> bool {
        self.deletion_vectors != Some(DeletionVectors::Off) && definition.has_deletion_vectors()
    }
}

/// A live data file.
struct Stored {
    file: Add,
    rows: u64,
}

pub struct Keys {
    settings: KeySettings,
    pool: Arc<Pool>,
    /// Serves what was written since the last sync from memory.
    store: Store,
    /// The table's id, the key's columns and the version that all below is about.
    table: String,
    key: Vec<String>,
    /// A key hashes by its type, which another engine may widen.
    types: Vec<Type>,
    version: Option<Version>,
    /// A sync was cut short, so nothing below can be trusted.
    is_torn: bool,
    index: Index,
    files: HashMap<u32, Stored>,
    paths: HashMap<String, u32>,
    markers: Markers,
    timeline: Timeline,
    /// The files of deleted rows, by the numbers that stand for them.
    formers: HashMap<u32, String>,
}

impl Keys {
    pub fn new(store: &Store, settings: KeySettings, pool: Arc<Pool>) -> Self {
        Self {
            settings,
            index: Index::new(pool.clone(), store.world.clone()),
            pool,
            store: store.remembering(),
            table: String::new(),
            key: Vec::new(),
            types: Vec::new(),
            version: None,
            is_torn: false,
            files: HashMap::default(),
            paths: HashMap::default(),
            markers: Markers::default(),
            timeline: Timeline::default(),
            formers: HashMap::default(),
        }
    }

    /// Where to write data files, so that the index need not fetch them again.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Brings the index up to the table's version.
    pub async fn sync(&mut self, table: &Table, key: &[String]) -> Result<()> {
        let id = table.log.definition.as_ref().map_or("", |definition| definition.id());
        let columns = table.definition().map_or(&[][..], |definition| &definition.columns);
        let types: Vec<_> =
            key.iter().filter_map(|name| Some(columns[Column::find(columns, name)?].kind.clone())).collect();
        let is_outdated = self.table != id || self.key != key || self.types != types || self.version > table.version();
        if is_outdated || self.is_torn || self.index.slots_used() > SLOTS / 2 {
            let fresh = Self::new(table.store(), self.settings, self.pool.clone());
            *self = Self { store: self.store.clone(), table: id.to_owned(), key: key.to_vec(), types, ..fresh };
        }
        if self.version != table.version() {
            self.is_torn = true;
            let followed = async {
                self.follow_files(table).await?;
                self.timeline = order::timeline(table);
                self.follow_markers(table).await?;
                self.follow_timeline(table).await
            };
            followed.await.with_context(|| format!("cannot index the keys of {}", table.name()))?;
            (self.version, self.is_torn) = (table.version(), false);
        }
        Ok(())
    }

    /// Lets go of memory that other tables need.
    pub async fn shrink(&mut self) -> Result<()> {
        self.index.shrink().await?;
        self.index.settle().await
    }

    pub async fn standings(&self, keys: &[KeyHash]) -> Result<Vec<Standing>> {
        let mut standings = vec![Standing::default(); keys.len()];
        for (key, mut entry) in self.index.find(keys).await? {
            let standing = &mut standings[key];
            entry.rank = self.timeline.of_stored(entry.rank);
            let is_newer = standing.rank.is_none_or(|known| entry.rank.follows(known));
            match entry.kind {
                Kind::Row if standing.row.is_none() || is_newer => {
                    standing.doubles.extend(standing.row.replace(entry.place()));
                    standing.rank = Some(entry.rank);
                }
                Kind::Row => standing.doubles.push(entry.place()),
                Kind::Deleted if standing.row.is_none() && is_newer => standing.rank = Some(entry.rank),
                Kind::Held if !standing.held.contains(&entry.rank) => standing.held.push(entry.rank),
                Kind::Deleted | Kind::Held | Kind::Vacated => {}
            }
        }
        Ok(standings)
    }

    /// The ranks that these markers have, of those that there are.
    pub async fn marked(&self, markers: &[KeyHash]) -> Result<HashMap<KeyHash, Rank>> {
        let standings = markers.iter().zip(self.standings(markers).await?);
        Ok(standings.filter_map(|(marker, standing)| Some((*marker, standing.rank?))).collect())
    }

    /// The rows that deletes at these database positions removed.
    pub async fn vacated(&self, positions: &[i64]) -> Result<HashMap<i64, Place>> {
        let hashes: Vec<_> = positions.iter().copied().map(KeyHash::of_position).collect();
        let found = self.index.find(&hashes).await?.into_iter().filter(|(_, entry)| entry.kind == Kind::Vacated);
        Ok(found
            .map(|(key, entry)| (positions[key], Place { file: entry.rank.arrival as u32, row: entry.row }))
            .collect())
    }

    /// A delete before this may have been forgotten.
    pub fn forgotten_before(&self) -> Timestamp {
        self.store.world.now().before(self.settings.delete_retention)
    }

    pub fn latest_arrival(table: &Table) -> Option<i64> {
        table.stored(TableField::Arrival)
    }

    pub fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    pub fn floors(&self, table: &Table) -> Floors {
        let stored = order::floors(table, &self.timeline);
        Floors { expired: self.latest_expired(stored.expired.into_iter().chain(self.markers.expired)), ..stored }
    }

    /// Takes the timeline from the table. One from format 1 has only its rows to go by.
    pub async fn follow_timeline(&mut self, table: &Table) -> Result<()> {
        self.timeline = order::timeline(table);
        let has_positions = table.definition().is_some_and(|table| Column::find(&table.columns, POSITION).is_some());
        if self.timeline == Timeline::default() && has_positions {
            self.timeline.head = self
                .index
                .greatest_position()
                .await?
                .map(|position| Head::of_arrived(position, Self::latest_arrival(table)));
        }
        Ok(())
    }
}
