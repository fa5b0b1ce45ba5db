//! Keyed tables: an index from each key to its row, so that no change scans for one.
//!
//! The index is a cache. It is built from the key and rank columns alone, and follows the log one
//! commit at a time. Our own commits take the same path, from the bytes that were just uploaded.

mod apply;
mod block;
mod downstream;
mod fetch;
mod files;
mod load;
mod markers;
mod order;
mod run;
mod runs;

use std::time::Duration;

use anyhow::{Context, Result};
use foldhash::HashMap;
use roaring::RoaringTreemap;

pub use self::downstream::Downstream;
use self::markers::Markers;
use self::runs::Index;
use super::budgets::Budgets;
use crate::delta::log::actions::Add;
use crate::delta::markers::{Kind, SLOTS};
use crate::delta::{Definition, Proposal, Store, Table, Version};
use crate::merge::Run;
use crate::model::{
    Column, Floors, Head, KeyHash, KeyState, OnDataLoss, POSITION, Rank, RowAddress, TableField, Timeline, Timestamp,
    Type,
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
    pub fn uses_deletion_vectors(&self, definition: &Definition) -> bool {
        self.deletion_vectors != Some(DeletionVectors::Off) && definition.has_deletion_vectors()
    }
}

/// A live data file.
struct Stored {
    file: Add,
    rows: u64,
    /// Its rows that are marked as deleted.
    marked: RoaringTreemap,
}

pub struct KeyIndex {
    pub settings: KeySettings,
    budgets: Budgets,
    /// Serves what was written since the last sync from memory.
    store: Store,
    /// The table's id, the key's columns and the version that all below is about.
    table: String,
    key: Vec<String>,
    /// A key hashes by its types, which a rewrite or another engine may widen.
    types: Vec<(Type, Vec<Type>)>,
    version: Option<Version>,
    /// The last restore, which has put the markers back too.
    restore: Option<(u64, u64)>,
    /// A sync was cut short, so nothing below can be trusted.
    is_torn: bool,
    has_marks: bool,
    index: Index,
    files: HashMap<u32, Stored>,
    paths: HashMap<String, u32>,
    markers: Markers,
    timeline: Timeline,
    /// The files of deleted rows, by the numbers that stand for them.
    formers: HashMap<u32, String>,
}

impl KeyIndex {
    pub fn new(store: &Store, settings: KeySettings, budgets: Budgets) -> Self {
        Self {
            settings,
            index: Index::new(budgets.indexes.clone(), store.world.clone()),
            budgets,
            store: store.remembering(),
            table: String::new(),
            key: Vec::new(),
            types: Vec::new(),
            version: None,
            restore: None,
            is_torn: false,
            has_marks: false,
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
        let id = table.definition().map_or("", |definition| definition.id());
        let columns = table.definition().map_or(&[][..], |definition| &definition.columns);
        let types: Vec<_> = key
            .iter()
            .filter_map(|name| Column::named(columns, name))
            .map(|column| (column.kind.clone(), column.notes.former_types.clone()))
            .collect();
        let is_outdated = self.table != id || self.key != key || self.types != types || self.version > table.version();
        let restore = table.log.restores().next_back();
        if is_outdated || self.restore != restore || self.is_torn || self.index.slots_used() > SLOTS / 2 {
            let fresh = Self::new(table.store(), self.settings, self.budgets.clone());
            *self =
                Self { store: self.store.clone(), table: id.to_owned(), key: key.to_vec(), types, restore, ..fresh };
        }
        if self.version != table.version() {
            self.is_torn = true;
            self.has_marks = table.definition().is_some_and(|table| table.keying.marks_deletes);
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

    #[inline]
    fn is_marked(&self, place: RowAddress) -> bool {
        self.has_marks && self.files.get(&place.file).is_some_and(|file| file.marked.contains(place.row.into()))
    }

    pub async fn key_states(&self, keys: &[KeyHash]) -> Result<Vec<KeyState>> {
        let mut key_states = vec![KeyState::default(); keys.len()];
        for (key, mut entry) in self.index.find(keys).await? {
            let state = &mut key_states[key];
            entry.rank = self.timeline.of_stored(entry.rank);
            let is_newer = state.rank.is_none_or(|known| entry.rank.follows(known));
            if entry.kind == Kind::Row && self.is_marked(entry.place()) {
                state.marked.push(entry.place());
                entry.kind = Kind::Deleted;
            }
            match entry.kind {
                Kind::Row if state.row.is_none() || is_newer => {
                    state.doubles.extend(state.row.replace(entry.place()));
                    state.rank = Some(entry.rank);
                }
                Kind::Row => state.doubles.push(entry.place()),
                Kind::Deleted if state.row.is_none() && is_newer => state.rank = Some(entry.rank),
                Kind::Held if !state.held.contains(&entry.rank) => state.held.push(entry.rank),
                Kind::Deleted | Kind::Held | Kind::Vacated => {}
            }
        }
        Ok(key_states)
    }

    /// For a table with no key: all that is known of each hash, oldest first.
    pub async fn equals(&self, hashes: &[KeyHash]) -> Result<Vec<KeyState>> {
        let mut states = vec![KeyState::default(); hashes.len()];
        for (hash, entry) in self.index.find(hashes).await? {
            if matches!(entry.kind, Kind::Row | Kind::Deleted) {
                let place = (entry.kind == Kind::Row).then(|| entry.place()).filter(|place| !self.is_marked(*place));
                states[hash].equals.push((self.timeline.of_stored(entry.rank), place));
            }
        }
        states.iter_mut().for_each(|state| state.equals.sort_by_key(|(rank, _)| rank.arrival));
        Ok(states)
    }

    pub fn run(table: &Table) -> Option<Run> {
        order::run(table)
    }

    /// Has every later change rank above all that the table has. False if it has nothing.
    pub fn begin_epoch(table: &Table, proposal: &mut Proposal) -> bool {
        let (mut timeline, Some(latest)) = (order::timeline(table), Self::latest_arrival(table)) else { return false };
        timeline.head.get_or_insert(Head::of_arrived(0, None));
        timeline.suspect_from = None;
        timeline.restart(latest);
        order::stamp_timeline(proposal, &timeline);
        proposal.is_exclusive = true;
        true
    }

    /// The ranks that these markers have, of those that there are.
    pub async fn marked(&self, markers: &[KeyHash]) -> Result<HashMap<KeyHash, Rank>> {
        let key_states = markers.iter().zip(self.key_states(markers).await?);
        Ok(key_states.filter_map(|(marker, state)| Some((*marker, state.rank?))).collect())
    }

    /// The rows that deletes at these database positions removed.
    pub async fn vacated(&self, positions: &[i64]) -> Result<HashMap<i64, RowAddress>> {
        let hashes: Vec<_> = positions.iter().copied().map(KeyHash::of_position).collect();
        let found = self.index.find(&hashes).await?.into_iter().filter(|(_, entry)| entry.kind == Kind::Vacated);
        Ok(found
            .map(|(key, entry)| (positions[key], RowAddress { file: entry.rank.arrival as u32, row: entry.row }))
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
