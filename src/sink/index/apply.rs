//! Turns the effects of a fold into a commit: which rows stop counting, and what is remembered of them.

use anyhow::Result;
use foldhash::HashMap;
use roaring::{RoaringBitmap, RoaringTreemap};

use super::downstream::{Downstream, Gone, Rows};
use super::fetch::UNWRITTEN;
use super::{KeyIndex, order};
use crate::delta::markers::{Kind, Marker};
use crate::delta::{NOTES, Outlet, Proposal, Scan, Table, WriterLimits, mask};
use crate::merge::{DeletedRow, Effects, Row};
use crate::model::{KeyHash, KeyState, OlderRows, Rank, RowAddress, TableField};

impl KeyIndex {
    /// Adds all but the new rows to a commit. `key_states` are those of `keys` as the table is now,
    /// so the commit holds only if it is the next.
    pub async fn apply(
        &self,
        table: &Table,
        proposal: &mut Proposal,
        effects: &Effects,
        (keys, key_states): (&[KeyHash], &[KeyState]),
        downstream: &mut Downstream,
    ) -> Result<()> {
        proposal.is_exclusive = true;
        let (mut gone, parquet_bytes) = (Gone::default(), downstream.limits.parquet_bytes);
        let written = effects.written.iter().map(|key| &key_states[*key]);
        gone.updated = by_file(written.clone().flat_map(|state| state.row.as_ref().or(state.marked.first())));
        gone.deleted = replaced(effects, key_states);
        by_file(written.flat_map(|state| &state.marked))
            .into_iter()
            .for_each(|(file, rows)| *gone.deleted.entry(file).or_default() |= rows);
        gone.swept.extend(effects.purged.clone());
        effects.run.into_iter().for_each(|run| order::stamp_run(proposal, run));
        order::stamp_timeline(proposal, &effects.timeline);
        if let Some((floor, kept)) = effects.truncated {
            let timeline = effects.timeline.clone();
            let truncated = self.index.select(move |entry| floor.beats(timeline.of_stored(entry.rank), kept)).await?;
            truncated.into_iter().for_each(|(file, rows)| *gone.swept.entry(file).or_default() |= rows);
            order::stamp_truncate(proposal, floor);
        }
        for (file, rows) in &mut gone.swept {
            *rows -= &self.files[file].marked;
            gone.deleted.get(file).into_iter().for_each(|own| *rows -= own);
        }
        gone.updated.iter().for_each(|(file, rows)| _ = gone.deleted.entry(*file).and_modify(|all| *all -= rows));
        let masked = self.tell(proposal, gone, downstream).await?;
        let arrival = effects.arrival.filter(|arrival| Some(*arrival) > Self::latest_arrival(table));
        proposal.stamp(arrival.map(|arrival| (TableField::Arrival, arrival)));
        let markers = self.markers_of(effects, keys, key_states).await?;
        self.note_markers(table, proposal, markers).await?;

        let (now, mut survivors) = (self.store.world.now().millis(), Vec::new());
        for (slot, mut rows) in masked {
            let stored = &self.files[&slot];
            rows |= &*self.index.slots.0[&slot];
            proposal.removes.push(stored.file.removal(now));
            if rows.len() < stored.rows {
                survivors.push((stored.file.clone(), stored.rows, rows));
            }
        }
        if self.settings.uses_deletion_vectors(&proposal.definition) {
            proposal.adds.extend(mask::write(&self.store, survivors).await?);
            return Ok(());
        }
        if survivors.is_empty() {
            return Ok(());
        }
        let (definition, permit) = (proposal.definition.clone(), self.budgets.workspace.acquire(usize::MAX).await);
        let limits = WriterLimits { arrow_bytes: permit.bytes() / 3, held_bytes: permit.bytes() / 2, parquet_bytes };
        for (file, _, rows) in survivors {
            let mut scan = Scan::new(&self.store, definition.clone(), vec![(file, Some(rows))]);
            let mut copies = Outlet::new(self.store.clone(), definition.clone(), limits);
            while let Some(rows) = scan.next().await? {
                copies.push(rows).await?;
            }
            proposal.adds.extend(copies.finish().await?);
        }
        Ok(())
    }

    /// Those of the stored rows among `older` that the effects leave, by their files.
    pub async fn surviving(
        &self,
        older: OlderRows,
        effects: &Effects,
        key_states: &[KeyState],
    ) -> Result<HashMap<u32, RoaringTreemap>> {
        let (timeline, truncated) = (effects.timeline.clone(), effects.truncated);
        let is_left = move |rank| older.contain(rank) && truncated.is_none_or(|(floor, kept)| !floor.beats(rank, kept));
        let mut rows = self.index.select(move |entry| is_left(timeline.of_stored(entry.rank))).await?;
        for (file, gone) in replaced(effects, key_states) {
            rows.entry(file).and_modify(|rows| *rows -= gone);
        }
        rows.iter_mut().for_each(|(file, rows)| *rows -= &self.files[file].marked);
        rows.retain(|_, rows| !rows.is_empty());
        Ok(rows)
    }

    /// Has a commit that takes these keys' rows out keep their last changes from landing again.
    pub async fn bar(&self, table: &Table, proposal: &mut Proposal, keys: &[KeyHash]) -> Result<()> {
        let marker = |(hash, state): (&KeyHash, KeyState)| {
            let rank = state.rank?;
            let rank = Rank { position: rank.position.map(|it| it.saturating_add(1)), is_snapshot: false, ..rank };
            Some(Marker { hash: *hash, kind: Kind::Deleted, rank, former: None })
        };
        proposal.is_exclusive = true;
        let markers = keys.iter().zip(self.key_states(keys).await?).filter_map(marker).collect();
        self.note_markers(table, proposal, markers).await
    }

    /// A truncate has no key. If it comes before the table has one, every row is older than it.
    pub async fn truncate_unkeyed(table: &Table, proposal: &mut Proposal, floor: Rank) -> Result<()> {
        proposal.is_exclusive = true;
        order::stamp_truncate(proposal, floor);
        proposal.stamp([(TableField::Arrival, floor.arrival)]);
        let now = table.world().now().millis();
        table.log.for_each_file(|file| proposal.removes.push(file.removal(now))).await
    }

    async fn markers_of(&self, effects: &Effects, keys: &[KeyHash], key_states: &[KeyState]) -> Result<Vec<Marker>> {
        let path = format!("{NOTES}/deleted-{}{UNWRITTEN}", self.store.world.uuid());
        let (mut unwritten, mut lines, mut markers) = (Vec::new(), 0.., Vec::new());
        for (key, rank, former) in &effects.deleted {
            let former = match former {
                DeletedRow::Unneeded | DeletedRow::Unwritten(_, Row::Typed(_)) => None,
                DeletedRow::Stored => {
                    key_states[*key].row.map(|place| (self.files[&place.file].file.path.clone(), place.row))
                }
                DeletedRow::Unwritten(_, Row::Encoded(row)) => {
                    // In JSON a line end is only ever white space.
                    unwritten.extend(row.iter().filter(|byte| **byte != b'\n').chain(b"\n"));
                    lines.next().map(|line| (path.clone(), line))
                }
            };
            markers.push(Marker { hash: keys[*key], kind: Kind::Deleted, rank: *rank, former });
        }
        if !unwritten.is_empty() {
            self.store.put(&path, unwritten.into()).await?;
        }
        let held = effects.held.iter().map(|(key, rank)| Marker {
            hash: keys[*key],
            kind: Kind::Held,
            rank: *rank,
            former: None,
        });
        let inherited = effects.inherited.iter().map(|(hash, rank)| Marker {
            hash: *hash,
            kind: Kind::Deleted,
            rank: *rank,
            former: None,
        });
        Ok(markers.into_iter().chain(held).chain(inherited).collect())
    }
}

/// The stored rows that changes replace or remove one by one, by their files.
fn replaced(effects: &Effects, key_states: &[KeyState]) -> Rows {
    let mut masked =
        by_file(effects.replaced.iter().flat_map(|key| key_states[*key].row.iter().chain(&key_states[*key].doubles)));
    effects.removed.iter().for_each(|(file, rows)| *masked.entry(*file).or_default() |= rows);
    masked
}

fn by_file<'p>(places: impl Iterator<Item = &'p RowAddress>) -> Rows {
    let mut places: Vec<_> = places.copied().collect();
    places.sort_unstable();
    let rows = |places: &[RowAddress]| {
        let rows = RoaringBitmap::from_iter(places.iter().map(|place| place.row));
        (places[0].file, RoaringTreemap::from_bitmaps([(0, rows)]))
    };
    places.chunk_by(|a, b| a.file == b.file).map(rows).collect()
}
