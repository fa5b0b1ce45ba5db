//! A partition's position as `txn` actions. A stored format; see docs/internals/format.md.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::model::{AppId, PartitionField, Positions, SourceId, Timestamp};

/// A topic, and a partition's number.
pub type PartitionId = (Arc<str>, i32);

/// The last offset that is done with. Offsets start over when a topic is made anew or its log is cut
/// short, and the epoch counts how often that has been met.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub epoch: i64,
    pub offset: i64,
}

/// The last message at or before a position. Reading it again shows whether the log is still the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    pub offset: i64,
    hash: u32,
}

impl Fingerprint {
    /// The value counts only by its length, so that no message has to be hashed or kept on the way.
    pub fn new(offset: i64, time: Option<Timestamp>, key: &[u8], value_length: u32) -> Self {
        let seed = time.map_or(-1, Timestamp::millis) as u64;
        Self { offset, hash: xxh3_64_with_seed(&value_length.to_le_bytes(), xxh3_64_with_seed(key, seed)) as u32 }
    }
}

#[derive(Clone)]
pub struct Keys {
    pub pipeline: Arc<str>,
    /// With it, offsets are kept where kafka-delta-ingest keeps them.
    pub app_id: Option<String>,
}

pub struct PartitionKeys {
    offset: AppId,
    epoch: AppId,
    /// The offset that the fingerprint was stored with. kafka-delta-ingest moves the offset and not this.
    last_position: AppId,
    /// How far before that offset the message is, or -1 for no fingerprint. It seldom changes, and so is seldom
    /// written.
    last_gap: AppId,
    last_hash: AppId,
}

impl Keys {
    /// Holds the time, in milliseconds, before which a partition with no position is not read.
    pub fn start(&self) -> AppId {
        AppId::Source(self.pipeline.clone(), SourceId::KafkaStart)
    }

    /// The partition whose offset is stored under a key. An app id's keys do not name their `topic`.
    pub fn partition_of(&self, key: &AppId, topic: Option<&str>) -> Option<Arc<PartitionKeys>> {
        let id = match (key, key.of_pipeline(&self.pipeline), &self.app_id) {
            (AppId::Plain(name), _, Some(app_id)) => {
                (topic?.into(), name.strip_prefix(app_id)?.strip_prefix('-')?.parse().ok()?)
            }
            (_, Some(SourceId::Partition(topic, number, PartitionField::Offset)), None) => (topic.clone(), *number),
            _ => return None,
        };
        Some(self.partition(&id))
    }

    pub fn partition(&self, (topic, number): &PartitionId) -> Arc<PartitionKeys> {
        let own = |field| AppId::Source(self.pipeline.clone(), SourceId::Partition(topic.clone(), *number, field));
        let shared = self.app_id.as_ref().map(|app_id| AppId::Plain(format!("{app_id}-{number}").into()));
        Arc::new(PartitionKeys {
            epoch: own(PartitionField::Epoch),
            last_position: own(PartitionField::LastPosition),
            last_gap: own(PartitionField::LastGap),
            last_hash: own(PartitionField::LastHash),
            offset: shared.unwrap_or_else(|| own(PartitionField::Offset)),
        })
    }
}

impl PartitionKeys {
    pub fn stored(&self, positions: &Positions) -> Option<Position> {
        Some(Position {
            offset: *positions.get(&self.offset)?,
            epoch: positions.get(&self.epoch).copied().unwrap_or(0),
        })
    }

    pub fn fingerprint(&self, positions: &Positions) -> Option<Fingerprint> {
        let position =
            positions.get(&self.last_position).filter(|position| positions.get(&self.offset) == Some(position))?;
        let gap = positions.get(&self.last_gap).filter(|gap| (0..=*position).contains(*gap))?;
        Some(Fingerprint { offset: position - gap, hash: *positions.get(&self.last_hash)? as u32 })
    }

    pub fn at(&self, Position { epoch, offset }: Position, fingerprint: Option<Fingerprint>) -> Positions {
        let mut positions = Positions::from([(self.offset.clone(), offset), (self.last_gap.clone(), -1)]);
        positions.extend((epoch > 0).then(|| (self.epoch.clone(), epoch)));
        if let Some(last) = fingerprint {
            positions.extend([
                (self.last_position.clone(), offset),
                (self.last_gap.clone(), offset - last.offset),
                (self.last_hash.clone(), i64::from(last.hash)),
            ]);
        }
        positions
    }
}
