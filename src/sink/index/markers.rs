//! Markers: what is remembered of deleted keys, and of keys with a change in the dead letters.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};

use super::run::Run;
use super::{KeyIndex, order};
use crate::delta::markers::{
    Entry, Kind, Marker, Segment, SegmentFile, decode, encode, last_noted, read_segment, segment_path,
};
use crate::delta::{Proposal, Table, Version};
use crate::model::{KeyHash, Rank, TableField, Timestamp};

const INLINE_MARKERS: usize = 1000;
const PARALLEL_READS: usize = 8;

/// Markers that are in the index together, and leave it together.
struct Loaded {
    deleted: u32,
    held: u32,
    /// The numbers that stand for the files of their former rows.
    formers: Vec<u32>,
    /// The greatest rank of a delete.
    greatest: Option<Rank>,
}

#[derive(Default)]
pub struct Markers {
    segments: Vec<Segment>,
    loaded: BTreeMap<i64, Loaded>,
    /// Those that are only in notes, with the versions of the first and the last of these.
    noted: Vec<Marker>,
    noted_versions: Option<(Version, Version)>,
    noted_loaded: Vec<Loaded>,
    /// The segments that have expired and are still listed, and the floor that they leave.
    closed: BTreeSet<i64>,
    pub expired: Option<(Rank, Timestamp)>,
    /// Some are gone. The next commit starts a segment that does without them.
    has_lost: bool,
}

impl KeyIndex {
    /// Milliseconds. Deletes before this are forgotten.
    fn expired(&self) -> i64 {
        self.forgotten_before().millis()
    }

    /// The floor that is above all of these.
    pub(super) fn latest_expired(
        &self,
        floors: impl IntoIterator<Item = (Rank, Timestamp)>,
    ) -> Option<(Rank, Timestamp)> {
        let (ranks, times): (Vec<_>, Vec<_>) = floors.into_iter().unzip();
        self.greatest(ranks).zip(times.into_iter().max())
    }

    fn greatest(&self, ranks: impl IntoIterator<Item = Rank>) -> Option<Rank> {
        let ranks = ranks.into_iter().filter(|rank| rank.position.is_some()).map(|rank| self.timeline.of_stored(rank));
        ranks.max_by_key(|rank| (rank.epoch, rank.in_database()))
    }

    pub(super) async fn follow_markers(&mut self, table: &Table) -> Result<()> {
        let latest = table.stored(TableField::MarkersSegment);
        if let Some(id) = latest.filter(|id| self.markers.segments.last().is_none_or(|known| known.id != *id)) {
            self.follow_segments(id).await?;
        }
        let (expired, mut floors) = (self.expired(), Vec::from_iter(self.markers.expired));
        for segment in self.markers.segments.iter().filter(|segment| segment.time < expired) {
            self.markers.closed.insert(segment.id);
            if let Some(loaded) = self.markers.loaded.get_mut(&segment.id) {
                self.index.close_slot(loaded.deleted);
                floors.extend(loaded.greatest.map(|rank| (rank, Timestamp(segment.time.saturating_mul(1000)))));
                loaded.formers.drain(..).for_each(|number| drop(self.formers.remove(&number)));
            }
        }

        let known = self.markers.noted_versions.map(|(_, last)| last);
        let mut next = last_noted(table);
        let mut markers = Vec::new();
        while let Some(version) = next.filter(|next| Some(*next) > known) {
            let (first, last) = self.markers.noted_versions.unwrap_or((version, version));
            self.markers.noted_versions = Some((first.min(version), last.max(version)));
            let Some(note) = table.log.note(version).await?.and_then(|note| note.markers) else {
                let time = table.stored(TableField::MarkersNotedAt).unwrap_or(0);
                if time >= expired {
                    self.lost(&format!("the delete markers of version {version}"))?;
                    self.markers.has_lost = true;
                }
                // Their positions went with them, and none was above the head.
                let head = self.timeline.head.map(|head| head.position);
                let arrival = Self::latest_arrival(table).unwrap_or(0);
                floors.push((Rank { position: head, arrival, ..Rank::UNKNOWN }, Timestamp(time.saturating_mul(1000))));
                break;
            };
            markers.extend(decode(&note)?);
            next = note.previous.filter(|previous| *previous < version);
        }
        self.markers.expired = self.latest_expired(floors);
        if !markers.is_empty() {
            let loaded = self.load(&markers).await?;
            self.markers.noted_loaded.push(loaded);
            self.markers.noted.extend(markers);
        }
        Ok(())
    }

    async fn follow_segments(&mut self, id: i64) -> Result<()> {
        let store = self.store.clone();
        let mut lost = Vec::new();
        let mut segments = match read_segment(&store, id).await? {
            Some(latest) => {
                let loaded = self.load(&decode(&latest.markers)?).await?;
                self.markers.loaded.insert(id, loaded);
                latest.segments
            }
            None => vec![Segment { id, time: 0, has_held: false }],
        };
        let unread = segments.iter().map(|segment| segment.id);
        let unread: Vec<_> = unread.filter(|id| !self.markers.loaded.contains_key(id)).collect();
        let store = &store;
        let read = |id| async move { anyhow::Ok((id, read_segment(store, id).await?)) };
        let mut files = stream::iter(unread).map(read).buffered(PARALLEL_READS);
        while let Some((id, file)) = files.try_next().await? {
            let markers = match file {
                Some(file) => decode(&file.markers)?,
                None => {
                    lost.push(id);
                    self.lost(&segment_path(id)).map(|()| Vec::new())?
                }
            };
            let loaded = self.load(&markers).await?;
            self.markers.loaded.insert(id, loaded);
        }

        // As if they had expired.
        for segment in segments.iter_mut().filter(|segment| lost.contains(&segment.id)) {
            (segment.time, segment.has_held) = (0, false);
        }
        let Markers { mut loaded, noted_loaded, .. } = std::mem::take(&mut self.markers);
        let kept = segments.iter().filter_map(|segment| loaded.remove_entry(&segment.id)).collect();
        for gone in loaded.into_values().chain(noted_loaded) {
            [gone.deleted, gone.held].into_iter().for_each(|slot| self.index.close_slot(slot));
            gone.formers.iter().for_each(|number| drop(self.formers.remove(number)));
        }
        self.markers = Markers { segments, loaded: kept, has_lost: !lost.is_empty(), ..Markers::default() };
        Ok(())
    }

    async fn load(&mut self, markers: &[Marker]) -> Result<Loaded> {
        let [deleted, held] = [(); 2].map(|()| self.index.open_slot(Default::default()));
        let (mut numbers, mut entries) = (BTreeMap::new(), Vec::new());
        for Marker { hash, kind, rank, former } in markers {
            let slot = if *kind == Kind::Held { held } else { deleted };
            entries.push(Entry { hash: *hash, kind: *kind, rank: *rank, slot, row: 0 });
            if let (Some((path, row)), Some(position)) = (former, rank.position) {
                let number = *numbers.entry(path).or_insert_with(|| {
                    let number = self.index.open_slot(Default::default());
                    self.index.close_slot(number);
                    self.formers.insert(number, path.clone());
                    number
                });
                let (hash, rank) = (KeyHash::of_position(position), Rank { arrival: number.into(), ..*rank });
                entries.push(Entry { hash, kind: Kind::Vacated, rank, slot, row: *row });
            }
        }
        self.index.insert(Run::new(&entries)).await?;
        let greatest =
            self.greatest(markers.iter().filter(|marker| marker.kind == Kind::Deleted).map(|marker| marker.rank));
        Ok(Loaded { deleted, held, formers: numbers.into_values().collect(), greatest })
    }

    fn lost(&self, what: &str) -> Result<()> {
        let what = format!(
            "{what} of {} cannot be found, so a late change could bring a deleted row back; restore the table's files",
            self.store.name()
        );
        self.settings.on_data_loss.report(&what, "go on without them")
    }

    pub(super) async fn note_markers(&self, table: &Table, proposal: &mut Proposal, new: Vec<Marker>) -> Result<()> {
        let (version, now) = (Version::after(table.version()), self.store.world.now().millis());
        let Markers { noted, noted_versions, segments, .. } = &self.markers;
        let interval = proposal.definition.checkpoint_interval();
        let is_past_checkpoint = noted_versions.is_some_and(|(first, _)| first.0 / interval < version.0 / interval);
        if noted.len() + new.len() <= INLINE_MARKERS && !is_past_checkpoint && !self.markers.has_lost {
            if !new.is_empty() {
                proposal.note.markers = Some(encode(&new, noted_versions.map(|(_, last)| last)));
                proposal.stamp([(TableField::MarkersNoted, version.0 as i64), (TableField::MarkersNotedAt, now)]);
            }
            return Ok(());
        }
        let markers = [noted.clone(), new].concat();
        let id = (self.store.world.random() >> 1) as i64;
        let this = Segment { id, time: now, has_held: markers.iter().any(|marker| marker.kind == Kind::Held) };
        let earlier = segments.iter().filter(|segment| {
            self.settings.is_visiting || segment.has_held || !self.markers.closed.contains(&segment.id)
        });
        let file = SegmentFile { segments: earlier.copied().chain([this]).collect(), markers: encode(&markers, None) };
        self.store.put(&segment_path(id), serde_json::to_vec(&file)?.into()).await?;
        if let Some(floor) = self.floors(table).expired.filter(|_| !self.settings.is_visiting) {
            order::stamp_expired(proposal, floor);
        }
        proposal.stamp([(TableField::MarkersSegment, id), (TableField::MarkersNoted, -1)]);
        Ok(())
    }
}
