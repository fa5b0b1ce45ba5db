//! A stream's positions as `txn` actions. A stored format; see docs/internals/format.md.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::Arc;

use crate::model::{AppId, Positions, ShardField, SourceId, StreamField, StreamId, Timestamp};

/// The digits in one action. A 1 in front of them keeps any leading zeros.
const DIGITS: usize = 18;

/// A whole number of up to 129 digits.
#[derive(Clone, Debug)]
pub struct Sequence(Box<str>);

impl Sequence {
    pub fn parse(text: &str) -> Option<Self> {
        ((1..=129).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())).then(|| Self(text.into()))
    }

    fn magnitude(&self) -> (usize, &str) {
        let digits = self.0.trim_start_matches('0');
        (digits.len(), digits)
    }
}

impl PartialEq for Sequence {
    fn eq(&self, other: &Self) -> bool {
        self.magnitude() == other.magnitude()
    }
}

impl PartialOrd for Sequence {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.magnitude().cmp(&other.magnitude()))
    }
}

impl std::fmt::Display for Sequence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// One life of a stream. One that is made anew has other keys, so nothing old is taken for its own.
#[derive(Clone)]
pub struct StreamKeys {
    pipeline: Arc<str>,
    stream: StreamId,
}

#[derive(Clone)]
pub struct ShardKeys(StreamKeys, Arc<str>);

fn time(positions: &Positions, id: &AppId) -> Option<Timestamp> {
    positions.get(id).map(|millis| Timestamp(millis.saturating_mul(1000)))
}

impl StreamKeys {
    pub fn new(pipeline: &str, stream: &str, created: Timestamp) -> Self {
        Self { pipeline: pipeline.into(), stream: StreamId { name: stream.into(), created_millis: created.millis() } }
    }

    fn id(&self, field: StreamField) -> AppId {
        AppId::Source(self.pipeline.clone(), SourceId::Stream(self.stream.clone(), field))
    }

    pub fn shard(&self, id: &str) -> ShardKeys {
        ShardKeys(self.clone(), id.into())
    }

    /// Where a shard with no position starts, and when the stream was first read. 0 is the oldest record.
    pub fn beginning(&self, positions: &Positions) -> Option<(Timestamp, Timestamp)> {
        time(positions, &self.id(StreamField::Start)).zip(time(positions, &self.id(StreamField::Since)))
    }

    pub fn begin(&self, start: Timestamp, now: Timestamp) -> Positions {
        [(self.id(StreamField::Start), start.millis()), (self.id(StreamField::Since), now.millis())].into()
    }

    pub fn had_another_life(&self, positions: &Positions) -> bool {
        self.beginning(positions).is_none() && has_positions(positions, &self.pipeline, &self.stream.name)
    }

    /// The shards that have any position.
    pub fn shards<'a>(&'a self, positions: &'a Positions) -> BTreeSet<&'a str> {
        let shard = |id: &'a AppId| match id.of_pipeline(&self.pipeline)? {
            SourceId::Shard(stream, shard, _) | SourceId::Sequence(stream, shard, _) if *stream == self.stream => {
                Some(&**shard)
            }
            _ => None,
        };
        positions.keys().filter_map(shard).collect()
    }
}

/// Whether a worker has read any life of the stream for this pipeline.
pub fn has_positions(positions: &Positions, pipeline: &str, name: &str) -> bool {
    let mut sources = positions.keys().filter_map(|id| id.of_pipeline(pipeline));
    sources.any(|source| matches!(source, SourceId::Stream(stream, _) if *stream.name == *name))
}

impl ShardKeys {
    fn id(&self, field: ShardField) -> AppId {
        AppId::Source(self.0.pipeline.clone(), SourceId::Shard(self.0.stream.clone(), self.1.clone(), field))
    }

    fn piece(&self, index: u8) -> AppId {
        AppId::Source(self.0.pipeline.clone(), SourceId::Sequence(self.0.stream.clone(), self.1.clone(), index))
    }

    pub fn sequence(&self, positions: &Positions) -> Option<Sequence> {
        let pieces = positions.range(self.piece(0)..=self.piece(u8::MAX));
        Sequence::parse(&pieces.map(|(_, piece)| piece.to_string()[1..].to_owned()).collect::<String>())
    }

    /// Every record that arrived before this has landed.
    pub fn through(&self, positions: &Positions) -> Option<Timestamp> {
        time(positions, &self.id(ShardField::Through))
    }

    pub fn is_finished(&self, positions: &Positions) -> bool {
        positions.contains_key(&self.id(ShardField::Finished))
    }

    pub fn at(&self, sequence: &Sequence) -> Positions {
        let piece = |digits: &[u8]| digits.iter().fold(1, |number, digit| number * 10 + i64::from(digit - b'0'));
        let pieces = (0..).zip(sequence.0.as_bytes().chunks(DIGITS));
        pieces.map(|(index, digits)| (self.piece(index), piece(digits))).collect()
    }

    pub fn read_through(&self, time: Timestamp) -> (AppId, i64) {
        (self.id(ShardField::Through), time.millis())
    }

    pub fn finish(&self) -> (AppId, i64) {
        (self.id(ShardField::Finished), 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequence_numbers_of_any_length_are_stored_whole_and_compared_as_numbers() {
        let keys = StreamKeys::new("default", "s", Timestamp(0)).shard("shardId-1");
        let rising = ["9", "000000000000000000010", &"49".repeat(28), &format!("1{}", "0".repeat(128))]
            .map(|text| Sequence::parse(text).unwrap());
        let mut positions = Positions::new();
        for sequence in &rising {
            positions.extend(keys.at(sequence));
            assert_eq!(keys.sequence(&positions).unwrap().to_string(), sequence.to_string());
        }
        assert!(rising.is_sorted_by(|a, b| a < b));
    }
}
