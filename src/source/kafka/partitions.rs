//! How far each partition has been read, whether its log is still the same one, and whether it is done. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdkafka::Offset;

use super::position::{Fingerprint, Keys, PartitionId, PartitionKeys, Position};
use crate::model::Positions;

/// Whether the log still holds what was read from it. The last message is read again to tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Passed,
    /// If the message is missing, it was compacted away.
    Pending,
    /// The client has seen a log change, so a missing message fails too.
    Strict,
    Failed,
}

pub struct Partition {
    pub keys: Arc<PartitionKeys>,
    /// The last offset that has landed or been handed on. It outlasts a rebalance, so that a
    /// partition that comes back is not read twice.
    pub last: Option<Position>,
    pub fingerprint: Option<Fingerprint>,
    pub check: Check,
    /// A message has come since the partition was last moved, so the client's position is not a stale one.
    pub is_flowing: bool,
    pub is_assigned: bool,
    /// The offset to stop before, if the run is to end.
    pub end: Option<i64>,
    pub is_done: bool,
}

impl Partition {
    /// Where fetching is to start, which is at the message to check if there is one.
    pub fn restart(&mut self) -> Offset {
        self.is_flowing = false;
        self.check = match (self.fingerprint, self.check) {
            (None, _) => Check::Passed,
            (_, Check::Strict) => Check::Strict,
            _ => Check::Pending,
        };
        let next = self.last.map(|last| last.offset.saturating_add(1).max(0));
        self.fingerprint.map(|last| last.offset).or(next).map_or(Offset::Beginning, Offset::Offset)
    }

    /// Takes in a message that comes before the check has passed.
    pub fn compare(&mut self, message: Fingerprint) {
        let (Some(expected), Some(last), Check::Pending | Check::Strict) = (self.fingerprint, self.last, self.check)
        else {
            return;
        };
        if message == expected {
            self.check = if message.offset == last.offset { Check::Passed } else { Check::Pending };
        } else if message.offset > last.offset {
            self.end_check();
        } else if message.offset >= expected.offset {
            // After the last message there were only transaction markers and gaps.
            self.check = Check::Failed;
        }
    }

    /// Fetching has passed the position.
    pub fn end_check(&mut self) {
        self.check = match self.check {
            Check::Passed | Check::Pending => Check::Passed,
            Check::Strict | Check::Failed => Check::Failed,
        };
    }

    /// Moves over offsets that hold no message, and gives the positions to store if that is a move.
    pub fn pass(&mut self, offset: i64) -> Option<Positions> {
        if self.check != Check::Passed || self.last.map_or(-1, |last| last.offset) >= offset {
            return None;
        }
        let last = *self.last.insert(Position { epoch: self.epoch(), offset });
        Some(self.keys.at(last, self.fingerprint))
    }

    pub fn epoch(&self) -> i64 {
        self.last.map_or(0, |last| last.epoch)
    }

    pub fn is_read(&self) -> bool {
        self.has_reached_end() && self.check == Check::Passed
    }

    pub fn has_reached_end(&self) -> bool {
        self.end.is_some_and(|end| self.last.map_or(0, |last| last.offset.saturating_add(1)) >= end)
    }
}

pub struct Partitions {
    keys: Keys,
    pub stored: Positions,
    pub all: BTreeMap<PartitionId, Partition>,
}

impl Partitions {
    pub fn new(keys: Keys, stored: Positions) -> Self {
        Self { keys, stored, all: BTreeMap::new() }
    }

    pub fn get(&mut self, id: &PartitionId) -> &mut Partition {
        self.all.entry(id.clone()).or_insert_with(|| {
            let keys = self.keys.partition(id);
            let (last, fingerprint) = (keys.stored(&self.stored), keys.fingerprint(&self.stored));
            Partition {
                last,
                fingerprint,
                check: Check::Pending,
                is_flowing: false,
                keys,
                is_assigned: false,
                end: None,
                is_done: false,
            }
        })
    }

    pub fn assigned(&self) -> impl Iterator<Item = (&PartitionId, &Partition)> {
        self.all.iter().filter(|(_, partition)| partition.is_assigned)
    }

    /// Takes in the table's positions. Gives the assigned partitions that another member has taken further.
    pub fn follow(&mut self, positions: Positions) -> Vec<PartitionId> {
        self.stored.extend(positions);
        let mut overtaken = Vec::new();
        for (id, partition) in &mut self.all {
            let stored = partition.keys.stored(&self.stored);
            if stored > partition.last {
                (partition.last, partition.fingerprint) = (stored, partition.keys.fingerprint(&self.stored));
                partition.check = Check::Pending;
                overtaken.extend(partition.is_assigned.then(|| id.clone()));
            }
        }
        overtaken
    }

    /// What the group is told: the offset after each that has landed.
    pub fn landed(&self) -> impl Iterator<Item = (PartitionId, Offset)> {
        self.assigned().filter_map(|(id, partition)| {
            Some((id.clone(), Offset::Offset(partition.keys.stored(&self.stored)?.offset.saturating_add(1).max(0))))
        })
    }
}
