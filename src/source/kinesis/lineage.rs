//! One stream's shards: where reading begins, and which shards are ready. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;

use super::Settings;
use super::position::StreamKeys;
use super::service::{Description, Service, Shard};
use crate::model::{Positions, Timestamp};
use crate::source::{Beginning, lost};

pub struct Lineage {
    pub name: String,
    pub service: Arc<dyn Service>,
    pub consumer: Option<Arc<str>>,
    pub description: Description,
    pub keys: StreamKeys,
    pub shards: BTreeMap<String, Shard>,
    /// Those that this process has started to read, and those whose last batch it has handed on.
    pub started: BTreeSet<String>,
    pub finished: BTreeSet<String>,
}

/// Which of `count` processes this is.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub index: u64,
    pub count: u64,
}

impl Share {
    pub const ALL: Self = Self { index: 0, count: 1 };

    fn owns(self, shard: &str) -> bool {
        let number = shard.rsplit('-').next().and_then(|digits| digits.parse().ok());
        number.unwrap_or_else(|| xxhash_rust::xxh3::xxh3_64(shard.as_bytes())) % self.count == self.index
    }
}

impl Lineage {
    pub fn list(&mut self, shards: Vec<Shard>) {
        self.shards = shards.into_iter().map(|shard| (shard.id.clone(), shard)).collect();
    }

    fn is_finished(&self, shard: &str, stored: &Positions) -> bool {
        self.finished.contains(shard) || self.keys.shard(shard).is_finished(stored)
    }

    /// Our shards that have not been started and are not finished.
    pub fn unread<'a>(&'a self, stored: &'a Positions, share: Share) -> impl Iterator<Item = &'a Shard> {
        let is_unread = move |shard: &&Shard| {
            !self.started.contains(&shard.id) && share.owns(&shard.id) && !self.is_finished(&shard.id, stored)
        };
        self.shards.values().filter(is_unread)
    }

    /// A parent that has expired holds nothing back.
    pub fn is_ready(&self, shard: &Shard, stored: &Positions) -> bool {
        shard.parents.iter().all(|parent| !self.shards.contains_key(parent) || self.is_finished(parent, stored))
    }

    /// Whether a shard began after `until`, since an ancestor that is not finished has been read that far.
    pub fn is_beyond(&self, shard: &Shard, stored: &Positions, until: Timestamp) -> bool {
        let mut parents = shard
            .parents
            .iter()
            .filter(|parent| !self.is_finished(parent, stored))
            .filter_map(|parent| self.shards.get(parent));
        parents.any(|parent| {
            self.keys.shard(&parent.id).through(stored).is_some_and(|through| through.millis() >= until.millis())
                || self.is_beyond(parent, stored, until)
        })
    }

    /// Whether a shard has ended whose children are not in the list yet.
    pub fn lacks_children(&self) -> bool {
        let has_child = |parent: &String| self.shards.values().any(|shard| shard.parents.contains(parent));
        self.finished.iter().any(|shard| self.shards.contains_key(shard) && !has_child(shard))
    }

    /// What must be stored before or with the first records.
    pub fn begin(&self, stored: &Positions, settings: &Settings, now: Timestamp) -> Result<Positions> {
        let name = &self.name;
        if self.keys.had_another_life(stored) {
            let what =
                format!("kinesis://{name} has been made anew since it was last read, and what was unread then is gone");
            return lost(settings.on_data_loss, &what).map(|()| self.keys.begin(Timestamp(0), now));
        }
        if self.keys.beginning(stored).is_some() {
            let mut positions = Positions::new();
            let gone = self
                .keys
                .shards(stored)
                .into_iter()
                .filter(|shard| !self.shards.contains_key(*shard) && !self.is_finished(shard, stored));
            for shard in gone.filter(|shard| settings.share.owns(shard)) {
                lost(
                    settings.on_data_loss,
                    &format!("{shard} of kinesis://{name} expired before it was read to its end"),
                )?;
                positions.extend([self.keys.shard(shard).finish()]);
            }
            return Ok(positions);
        }
        Ok(match &settings.beginning {
            Beginning::Earliest => self.keys.begin(Timestamp(0), now),
            Beginning::Latest => self.keys.begin(now, now),
            Beginning::Time(time) => self.keys.begin(*time, now),
            Beginning::Landed(landed) => {
                self.take_over(landed.of(name))?.into_iter().chain(self.keys.begin(Timestamp(0), now)).collect()
            }
        })
    }

    /// The time before which nothing in a shard can be unread.
    pub fn read_through(&self, shard: &Shard, stored: &Positions, now: Timestamp) -> Timestamp {
        let through = |shard: &String| self.keys.shard(shard).through(stored);
        let of_parent = |parent: &String| if self.finished.contains(parent) { Some(now) } else { through(parent) };
        let since = self.keys.beginning(stored).map_or(now, |(start, since)| start.max(since));
        through(&shard.id).or_else(|| shard.parents.iter().filter_map(of_parent).max()).unwrap_or(since)
    }
}
