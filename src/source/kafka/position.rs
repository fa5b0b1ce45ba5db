//! A partition's position as `txn` actions. A stored format; see docs/format.md.

use std::sync::Arc;

use crate::record::{AppId, PartitionField, Positions, SourceId};

/// A topic, and a partition's number.
pub type PartitionId = (Arc<str>, i32);

/// The last message that has landed. Offsets start over when a topic is made anew, and the epoch
/// counts how often that has been met.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub epoch: i64,
    pub offset: i64,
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

    pub fn at(&self, Position { epoch, offset }: Position) -> Positions {
        [(self.offset.clone(), offset)].into_iter().chain((epoch > 0).then(|| (self.epoch.clone(), epoch))).collect()
    }
}
