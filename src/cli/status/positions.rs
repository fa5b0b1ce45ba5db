//! A table's `txn` actions as a person would name them. See docs/internals/format.md.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

use crate::model::{AppId, FileField, FileId, PartitionField, Positions, ShardField, SourceId};

/// By pipeline, and then by file, shard or partition.
pub fn readable(positions: &Positions) -> BTreeMap<String, BTreeMap<String, String>> {
    let mut pipelines = BTreeMap::<_, BTreeMap<_, String>>::new();
    for (id, number) in positions {
        let AppId::Source(pipeline, source) = id else { continue };
        let own = pipelines.entry(pipeline.to_string()).or_default();
        match source {
            SourceId::File(FileId { path, displaced: None }, FileField::Offset) if *number > 0 => {
                own.insert(percent_decode_str(path).decode_utf8_lossy().into_owned(), number.to_string());
            }
            SourceId::Partition(topic, partition, PartitionField::Offset) => {
                own.insert(format!("kafka://{topic}/{partition}"), number.to_string());
            }
            // These sort before the sequence numbers' pieces.
            SourceId::Shard(stream, shard, ShardField::Finished) => {
                own.insert(format!("kinesis://{}/{shard}", stream.name), "finished".to_owned());
            }
            SourceId::Sequence(stream, shard, piece) => {
                match own.entry(format!("kinesis://{}/{shard}", stream.name)).or_default() {
                    digits if digits == "finished" => {}
                    digits if *piece == 0 => *digits = number.to_string()[1..].to_owned(),
                    digits => *digits += &number.to_string()[1..],
                }
            }
            _ => {}
        }
    }
    pipelines
}
