//! Keys to entries: a few runs, which are merged when they are many and go to disk when memory is short.
//!
//! An entry stops counting when its file leaves the table or its row is masked, and the next merge
//! leaves it out. A run that is mostly dead is merged for that alone, so memory follows the keys and not the changes.

use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use roaring::RoaringTreemap;

use super::run::{Digest, Medium, Run};
use crate::delta::markers::{ENTRY_BYTES, Entry, Kind};
use crate::model::KeyHash;
use crate::runtime::{Budget, Permit, World};

const MOST_IN_MEMORY: usize = 64;
const MERGED_AT_ONCE: usize = 8;
const MOST_ON_DISK: usize = 3;
/// A run is swept when it has this many entries for each live one. A merged entry can take twice the room.
const SWEPT_AT: usize = 3;
/// Fewer keys than this are not worth a second thread.
const PARALLEL_KEYS: usize = 2048;

/// The slots that count, each with its masked rows.
#[derive(Clone, Default)]
pub struct Slots(pub HashMap<u32, Arc<RoaringTreemap>>);

impl Slots {
    pub fn is_live(&self, entry: &Entry) -> bool {
        self.0.get(&entry.slot).is_some_and(|mask| entry.kind != Kind::Row || !mask.contains(entry.row.into()))
    }
}

pub struct Index {
    pub slots: Arc<Slots>,
    runs: Vec<Arc<Run>>,
    next_slot: u32,
    /// For all of a pipeline's indexes.
    pool: Budget,
    permit: Permit,
    world: World,
}

impl Index {
    pub fn new(pool: Budget, world: World) -> Self {
        Self { slots: Arc::default(), runs: Vec::new(), next_slot: 0, permit: pool.permit(0), pool, world }
    }

    pub fn slots_used(&self) -> u32 {
        self.next_slot
    }

    pub fn open_slot(&mut self, mask: Arc<RoaringTreemap>) -> u32 {
        self.next_slot += 1;
        self.set_mask(self.next_slot, mask);
        self.next_slot
    }

    pub fn set_mask(&mut self, slot: u32, mask: Arc<RoaringTreemap>) {
        Arc::make_mut(&mut self.slots).0.insert(slot, mask);
    }

    pub fn close_slot(&mut self, slot: u32) {
        Arc::make_mut(&mut self.slots).0.remove(&slot);
    }

    pub async fn insert(&mut self, run: Run) -> Result<()> {
        self.runs.extend((run.len() > 0).then(|| Arc::new(run)));
        self.shrink().await?;
        let mut sizes: Vec<_> = self.runs.iter().filter(|run| !run.is_on_disk()).map(|run| run.len()).collect();
        if sizes.len() > MOST_IN_MEMORY {
            // The smallest few that are alike in size, so that no entry is copied often.
            sizes.sort_unstable();
            let mut sum = sizes[0];
            let alike = sizes[1..MERGED_AT_ONCE].iter().enumerate().take_while(|(rank, size)| {
                sum += **size;
                *rank == 0 || (**size * 3 <= sum * 2 && sum <= self.most_merged())
            });
            let mut left = alike.count() + 1;
            self.runs.sort_by_key(|run| run.len());
            let chosen = |run: &Run| !run.is_on_disk() && left.checked_sub(1).inspect(|fewer| left = *fewer).is_some();
            self.merge(Medium::Memory, chosen).await?;
        }
        Ok(())
    }

    /// Lets go of the dead entries of the runs in memory that have few others.
    pub async fn sweep(&mut self) -> Result<()> {
        let (mut room, mut chosen) = (self.most_merged(), Vec::new());
        for run in self.runs.iter().filter(|run| !run.is_on_disk()) {
            let live = run.estimate(|entry| self.slots.is_live(entry))?;
            if live * SWEPT_AT <= run.len() && live <= room {
                room -= live;
                chosen.push(run.clone());
            }
        }
        if chosen.is_empty() {
            return Ok(());
        }
        self.merge(Medium::Memory, |run| chosen.iter().any(|it| std::ptr::eq(&**it, run))).await
    }

    /// The entries that a merge in memory may make. They are held beside those that it reads.
    fn most_merged(&self) -> usize {
        self.pool.limit() / (ENTRY_BYTES * 8)
    }

    /// Moves the entries to disk if the pool is full and this index holds a good part of it.
    pub async fn shrink(&mut self) -> Result<()> {
        self.count();
        let in_memory: usize = self.runs.iter().filter(|run| !run.is_on_disk()).map(|run| run.memory()).sum();
        if self.pool.free() > 0 || in_memory <= self.pool.fair_share() / 4 {
            return Ok(());
        }
        self.merge(self.on_disk(), |run| !run.is_on_disk()).await
    }

    /// Call after inserting. Each run on disk costs every key a read, so their number is kept low.
    pub async fn settle(&mut self) -> Result<()> {
        if self.runs.iter().filter(|run| run.is_on_disk()).count() > MOST_ON_DISK {
            self.merge(self.on_disk(), |_| true).await?;
        }
        Ok(())
    }

    /// Call after loading a whole table. If any of it is on disk, all of it becomes one run there.
    pub async fn consolidate(&mut self) -> Result<()> {
        if self.runs.len() > 1 && self.runs.iter().any(|run| run.is_on_disk()) {
            self.merge(self.on_disk(), |_| true).await?;
        }
        Ok(())
    }

    fn on_disk(&self) -> Medium {
        Medium::Disk(self.pool.fair_share() / 12)
    }

    async fn merge(&mut self, medium: Medium, mut is_chosen: impl FnMut(&Run) -> bool) -> Result<()> {
        let (chosen, mut kept): (Vec<_>, Vec<_>) = self.runs.iter().cloned().partition(|run| is_chosen(run));
        let slots = self.slots.clone();
        let merge = move || {
            Run::merge(&chosen.iter().map(|run| &**run).collect::<Vec<_>>(), medium, |entry| slots.is_live(entry))
        };
        kept.extend(Some(self.world.compute(merge).await?).filter(|run| run.len() > 0).map(Arc::new));
        self.runs = kept;
        self.count();
        Ok(())
    }

    fn count(&mut self) {
        self.permit.resize(self.runs.iter().map(|run| run.memory()).sum());
    }

    /// The live entries of each key, with the key's index.
    pub async fn find(&self, keys: &[KeyHash]) -> Result<Vec<(usize, Entry)>> {
        let search = |(part, first): (&[KeyHash], usize)| {
            let (keys, runs, slots) = (part.to_vec(), self.runs.clone(), self.slots.clone());
            self.world.compute(move || {
                let (mut wanted, mut found) =
                    (Vec::from_iter(keys.iter().copied().map(Digest::of).zip(0..)), Vec::new());
                // In this order every run is read from front to back.
                wanted.sort_unstable_by_key(|(digest, _)| *digest);
                runs.iter().try_for_each(|run| run.find(&keys, &wanted, &mut found))?;
                found.retain(|(_, entry)| slots.is_live(entry));
                found.iter_mut().for_each(|(key, _)| *key += first);
                Ok(found)
            })
        };
        let size = keys.len().div_ceil(self.world.cores()).max(PARALLEL_KEYS);
        Ok(futures::future::try_join_all(keys.chunks(size).zip((0..).step_by(size)).map(search)).await?.concat())
    }

    pub async fn greatest_position(&self) -> Result<Option<i64>> {
        let runs = self.runs.clone();
        let search = move || {
            let mut greatest = None;
            runs.iter().try_for_each(|run| run.for_each(|entry| greatest = greatest.max(entry.rank.in_database())))?;
            Ok(greatest.map(|(position, _)| position))
        };
        self.world.compute(search).await
    }

    /// The rows that `is_wanted`, by slot.
    pub async fn select(
        &self,
        is_wanted: impl Fn(&Entry) -> bool + Send + 'static,
    ) -> Result<HashMap<u32, RoaringTreemap>> {
        let (runs, slots) = (self.runs.clone(), self.slots.clone());
        let select = move || {
            let mut rows = HashMap::<u32, RoaringTreemap>::default();
            for run in runs {
                run.for_each(|entry| {
                    if entry.kind == Kind::Row && is_wanted(&entry) && slots.is_live(&entry) {
                        rows.entry(entry.slot).or_default().insert(entry.row.into());
                    }
                })?;
            }
            Ok(rows)
        };
        self.world.compute(select).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Rank;

    #[tokio::test]
    async fn every_live_entry_is_found_however_little_memory_there_is() {
        for limit in [0, 200 << 10, 1 << 30] {
            let (pool, mut rng) = (Budget::new(limit), fastrand::Rng::with_seed(limit as u64));
            let (mut index, mut all) = (Index::new(pool.clone(), World::simulated(0, None)), Vec::new());
            for step in 0..60 {
                let slot = index.open_slot(Arc::default());
                let entry =
                    |row| Entry { hash: KeyHash(rng.u128(..)), kind: Kind::Row, rank: Rank::UNKNOWN, slot, row };
                let entries: Vec<_> = (0..if step == 50 { 70_000 } else { step * 10 }).map(entry).collect();
                index.insert(Run::new(&entries)).await.unwrap();
                index.settle().await.unwrap();
                index.sweep().await.unwrap();
                all.extend(entries);
                match step % 7 {
                    3 => index.close_slot(slot - 2),
                    5 => index.set_mask(slot - 1, Arc::new((0..9).collect())),
                    _ => {}
                }
            }
            assert!(pool.used() <= limit.max(64 << 10) * 2);
            assert!(index.runs.len() <= MOST_IN_MEMORY + MOST_ON_DISK);
            let mut found = index.find(&all.iter().map(|entry| entry.hash).collect::<Vec<_>>()).await.unwrap();
            found.sort_by_key(|(key, _)| *key);
            let live: Vec<_> = all.into_iter().enumerate().filter(|(_, entry)| index.slots.is_live(entry)).collect();
            assert!(found == live, "limit {limit}");
            let rows: u64 = index.select(|_| true).await.unwrap().values().map(RoaringTreemap::len).sum();
            assert_eq!(rows, live.len() as u64);
        }
    }

    #[tokio::test]
    async fn memory_follows_the_keys_and_not_the_changes() {
        let (pool, mut rng) = (Budget::new(1 << 30), fastrand::Rng::with_seed(1));
        let mut index = Index::new(pool.clone(), World::simulated(0, None));
        let keys: Vec<_> = (0..2000).map(|_| KeyHash(rng.u128(..))).collect();
        let mut rows = HashMap::<usize, Entry>::default();
        for commit in 0..600 {
            let is_compaction = commit % 100 == 0;
            let changed = rng.choose_multiple(0..keys.len(), if is_compaction { keys.len() } else { 100 });
            if is_compaction {
                rows.drain().for_each(|(_, old)| index.close_slot(old.slot));
            }
            let (slot, mut entries) = (index.open_slot(Arc::default()), Vec::new());
            for (key, row) in changed.into_iter().zip(0..) {
                let new = Entry { hash: keys[key], kind: Kind::Row, rank: Rank::UNKNOWN, slot, row };
                if let Some(old) = rows.insert(key, *entries.push_mut(new)) {
                    let mask = index.slots.0[&old.slot].iter().chain([old.row.into()]).collect();
                    index.set_mask(old.slot, Arc::new(mask));
                }
            }
            index.sweep().await.unwrap();
            index.insert(Run::new(&entries)).await.unwrap();
            let held: usize = index.runs.iter().map(|run| run.len()).sum();
            assert!(held <= keys.len() * SWEPT_AT, "{held} entries after commit {commit}");
        }
        let mut found = index.find(&keys).await.unwrap();
        found.sort_by_key(|(key, _)| *key);
        assert!(found == Vec::from_iter((0..keys.len()).map(|key| (key, rows[&key]))));
    }
}
