//! Turns an upsert into a commit: which rows stop counting, and what is remembered of them.

use std::collections::BTreeMap;

use anyhow::Result;
use roaring::RoaringTreemap;

use super::entry::Kind;
use super::fetch::UNWRITTEN;
use super::segment::Marker;
use super::{Keys, order};
use crate::record::{Former, KeyHash, Rank, Standing, TableField, Upsert};
use crate::table::{Limits, NOTES, Proposal, Scan, Split, Table, Writer, mask};

impl Keys {
    /// Adds all but the new rows to a commit. `standings` are those of `keys` as the table is now,
    /// so the commit holds only if it is the next.
    pub async fn apply(
        &self,
        table: &Table,
        proposal: &mut Proposal,
        upsert: &Upsert,
        (keys, standings): (&[KeyHash], &[Standing]),
        limits: Limits,
    ) -> Result<()> {
        proposal.is_exclusive = true;
        let mut masked = BTreeMap::<u32, RoaringTreemap>::new();
        order::stamp_timeline(proposal, &upsert.timeline);
        if let Some((floor, kept)) = upsert.truncated {
            let timeline = upsert.timeline.clone();
            masked.extend(self.index.select(move |entry| floor.beats(timeline.of_stored(entry.rank), kept)).await?);
            order::stamp_truncate(proposal, floor);
        }
        for standing in upsert.replaced.iter().map(|key| &standings[*key]) {
            for place in standing.row.iter().chain(&standing.doubles) {
                masked.entry(place.file).or_default().insert(place.row.into());
            }
        }
        let arrival = upsert.arrival.filter(|arrival| Some(*arrival) > Self::latest_arrival(table));
        proposal.stamp(arrival.map(|arrival| (TableField::Arrival, arrival)));
        let markers = self.markers_of(upsert, keys, standings).await?;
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
        let definition = proposal.definition.clone();
        let new_writer = || Writer::new(self.store.clone(), definition.clone(), limits);
        for (file, _, rows) in survivors {
            let (mut scan, mut writer) =
                (Scan::new(&self.store, definition.clone(), vec![(file, Some(rows))]), new_writer());
            while let Some(rows) = scan.next().await? {
                writer.push(Split::new(rows, &definition)?).await?;
                if writer.is_full() {
                    proposal.add_files(std::mem::replace(&mut writer, new_writer()).upload().await?);
                }
            }
            proposal.add_files(writer.upload().await?);
        }
        Ok(())
    }

    /// A truncate has no key. If it comes before the table has one, every row is older than it.
    pub async fn truncate_unkeyed(table: &Table, proposal: &mut Proposal, floor: Rank) -> Result<()> {
        proposal.is_exclusive = true;
        order::stamp_truncate(proposal, floor);
        proposal.stamp([(TableField::Arrival, floor.arrival)]);
        let now = table.world().now().millis();
        table.log.for_each_file(|file| proposal.removes.push(file.removal(now))).await
    }

    async fn markers_of(&self, upsert: &Upsert, keys: &[KeyHash], standings: &[Standing]) -> Result<Vec<Marker>> {
        let path = format!("{NOTES}/deleted-{}{UNWRITTEN}", self.store.world.uuid());
        let (mut unwritten, mut lines, mut markers) = (Vec::new(), 0.., Vec::new());
        for (key, rank, former) in &upsert.deleted {
            let former = match former {
                Former::Unneeded => None,
                Former::Stored => {
                    standings[*key].row.map(|place| (self.files[&place.file].file.path.clone(), place.row))
                }
                Former::Unwritten(row) => {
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
        let held = upsert.held.iter().map(|(key, rank)| Marker {
            hash: keys[*key],
            kind: Kind::Held,
            rank: *rank,
            former: None,
        });
        let inherited = upsert.inherited.iter().map(|(hash, rank)| Marker {
            hash: *hash,
            kind: Kind::Deleted,
            rank: *rank,
            former: None,
        });
        Ok(markers.into_iter().chain(held).chain(inherited).collect())
    }
}
