//! The name of every number that Alluvium keeps in a table's `txn` actions. A stored format; see
//! docs/internals/format.md.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use percent_encoding::percent_decode_str;

/// How far sources have been read, and the table's own state.
pub type Positions = BTreeMap<AppId, i64>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(from = "String", into = "String")]
pub enum AppId {
    /// A position of the pipeline with this name.
    Source(Arc<str>, SourceId),
    Table(TableField),
    /// Of an epoch of the mirrored database's log, by its number.
    Epoch(u32, EpochField),
    /// The version of the latest note about the dead letters, which are at this place or in their usual one.
    DeadLetters(Option<Arc<str>>),
    /// The version of the latest note about the history at this place.
    History(Arc<str>),
    /// In a table of dead letters or of history: the version of the last note applied, by the main table's id.
    Published(Arc<str>),
    /// The version that the restore at this version went back to, or -1.
    Restored(u64),
    /// Another program's, or one that is shared with kafka-delta-ingest. Its version is the number itself.
    Plain(Arc<str>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SourceId {
    File(FileId, FileField),
    Stream(StreamId, StreamField),
    Shard(StreamId, Arc<str>, ShardField),
    /// One of the pieces of a shard's sequence number.
    Sequence(StreamId, Arc<str>, u8),
    KafkaStart,
    Partition(Arc<str>, i32, PartitionField),
    Database(DatabaseField),
    /// One of the pieces of MongoDB's resume token.
    Token(u16),
    /// Names the manifest of the pipeline's ledger.
    Ledger,
    /// How much of an object has landed. It is kept in the ledger, and never in a `txn`.
    Object(ObjectKey),
    /// One of many tables, by its folder, as the root last saw it.
    Routed(Arc<str>, RoutedField),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FileId {
    /// Absolute and percent-encoded.
    pub path: Arc<str>,
    /// Set for a file that another has replaced at that path.
    pub displaced: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectKey {
    pub id: u128,
    /// What the ledger had when reading began, or `None` if that does not matter.
    pub from: Option<i64>,
}

impl ObjectKey {
    /// Stands for all of an object.
    pub const END: i64 = i64::MAX;
}

/// One life of a Kinesis stream.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId {
    pub name: Arc<str>,
    pub created_millis: i64,
}

/// An enum whose variants have stored names.
macro_rules! fields {
    ($kind:ident { $($variant:ident = $name:literal),+ $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $kind { $($variant),+ }

        impl $kind {
            fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }

            fn named(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)+ _ => None }
            }
        }
    };
}

fields!(FileField { Offset = "offset", Hash = "hash", Identity = "identity", Modified = "modified", Lineage = "lineage", Replacements = "replacements", Finished = "finished" });
fields!(StreamField { Start = "start", Since = "since" });
fields!(ShardField { Through = "through", Finished = "finished" });
fields!(PartitionField { Offset = "", Epoch = "/epoch", LastPosition = "/last/position", LastGap = "/last/gap", LastHash = "/last/hash" });
fields!(DatabaseField {
    Log = "log",
    Catalog = "catalog",
    Position = "position",
    Changes = "changes",
    TokenLength = "tokenLength",
    Time = "time",
    Retained = "retained",
    Copy = "copy/id",
    CopiedBytes = "copy/bytes",
    CopiedTable = "copy/table",
    CopiedPart = "copy/part",
    CopiedRange = "copy/range",
});
fields!(RoutedField { Id = "id", Version = "version" });
fields!(EpochField { Position = "position", Time = "time", Server = "server", Arrival = "arrival" });
fields!(TableField {
    MessagesTime = "messages/time",
    MessagesSentUpTo = "messages/sentUpTo",
    Redrives = "redrives",
    Arrival = "arrival",
    TruncatedPosition = "truncated/position",
    TruncatedOverlap = "truncated/overlap",
    TruncatedArrival = "truncated/arrival",
    MarkersNoted = "markers/noted",
    MarkersNotedAt = "markers/notedAt",
    MarkersSegment = "markers/segment",
    ExpiredPosition = "expired/position",
    ExpiredArrival = "expired/arrival",
    ExpiredAt = "expired/at",
    OptimizeAt = "upkeep/optimize/at",
    OptimizeEvery = "upkeep/optimize/every",
    VacuumAt = "upkeep/vacuum/at",
    VacuumEvery = "upkeep/vacuum/every",
    Turn = "upkeep/turn",
    Trino = "trino",
    RunPosition = "run/position",
    RunEmitted = "run/emitted",
    RunSnapshot = "run/snapshot",
    FirstCopy = "firstCopy",
    Sequence = "sequence",
    RestoredAt = "restoredAt",
});

impl From<TableField> for AppId {
    fn from(field: TableField) -> Self {
        Self::Table(field)
    }
}

impl AppId {
    /// The position that this names, if it is the pipeline's.
    pub fn of_pipeline(&self, pipeline: &str) -> Option<&SourceId> {
        match self {
            Self::Source(own, source) if **own == *pipeline => Some(source),
            _ => None,
        }
    }

    /// `None` for another program's.
    pub fn parse(text: &str) -> Option<Self> {
        if let Some((pipeline, rest)) = text.strip_prefix("alluvium/").and_then(|rest| rest.split_once('/')) {
            return Some(Self::Source(percent_decode_str(pipeline).decode_utf8().ok()?.into(), SourceId::parse(rest)?));
        }
        let rest = text.strip_prefix("alluvium.")?;
        Some(match rest.split_once('/') {
            _ if rest == "deadLetters" => Self::DeadLetters(None),
            _ if let Some(place) = rest.strip_prefix("deadLetters@") => Self::DeadLetters(Some(place.into())),
            _ if let Some(place) = rest.strip_prefix("history@") => Self::History(place.into()),
            Some(("published", table)) => Self::Published(table.into()),
            Some(("restored", version)) => Self::Restored(version.parse().ok()?),
            Some(("epoch", rest)) => {
                let (number, field) = rest.split_once('/')?;
                Self::Epoch(number.parse().ok()?, EpochField::named(field)?)
            }
            _ => Self::Table(TableField::named(rest)?),
        })
    }
}

impl SourceId {
    fn parse(text: &str) -> Option<Self> {
        Some(match text.split_once('/')? {
            ("file", _) => {
                let (file, field) = text["file".len()..].rsplit_once('/')?;
                let (path, displaced) = match file.split_once("#displaced") {
                    Some((path, number)) => (path, Some(number.parse().ok()?)),
                    None => (file, None),
                };
                Self::File(FileId { path: path.into(), displaced }, FileField::named(field)?)
            }
            ("kinesis", rest) => {
                let ((name, created), rest) =
                    rest.split_once('/').and_then(|(id, rest)| Some((id.split_once('@')?, rest)))?;
                let stream = StreamId { name: name.into(), created_millis: created.parse().ok()? };
                match rest.split_once('/') {
                    None => Self::Stream(stream, StreamField::named(rest)?),
                    Some((shard, field)) => match field.strip_prefix("sequence") {
                        Some(piece) => Self::Sequence(stream, shard.into(), piece.parse().ok()?),
                        None => Self::Shard(stream, shard.into(), ShardField::named(field)?),
                    },
                }
            }
            ("database", rest) => match rest.strip_prefix("token/") {
                Some(piece) => Self::Token(piece.parse().ok()?),
                None => Self::Database(DatabaseField::named(rest)?),
            },
            ("kafka", "start") => Self::KafkaStart,
            ("ledger", "manifest") => Self::Ledger,
            ("kafka", rest) => {
                let (topic, rest) = rest.split_once('/')?;
                let (number, field) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                Self::Partition(topic.into(), number.parse().ok()?, PartitionField::named(field)?)
            }
            ("table", rest) => {
                let (folder, field) = rest.rsplit_once('/')?;
                Self::Routed(folder.into(), RoutedField::named(field)?)
            }
            _ => return None,
        })
    }
}

impl fmt::Display for AppId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Source(pipeline, source) => {
                write!(f, "alluvium/{}/{source}", pipeline.replace('%', "%25").replace('/', "%2F"))
            }
            Self::Table(field) => write!(f, "alluvium.{}", field.name()),
            Self::Epoch(number, field) => write!(f, "alluvium.epoch/{number}/{}", field.name()),
            Self::DeadLetters(None) => f.write_str("alluvium.deadLetters"),
            Self::DeadLetters(Some(place)) => write!(f, "alluvium.deadLetters@{place}"),
            Self::History(place) => write!(f, "alluvium.history@{place}"),
            Self::Published(table) => write!(f, "alluvium.published/{table}"),
            Self::Restored(version) => write!(f, "alluvium.restored/{version}"),
            Self::Plain(name) => f.write_str(name),
        }
    }
}

impl fmt::Display for SourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(FileId { path, displaced: None }, field) => write!(f, "file{path}/{}", field.name()),
            Self::File(FileId { path, displaced: Some(number) }, field) => {
                write!(f, "file{path}#displaced{number}/{}", field.name())
            }
            Self::Stream(stream, field) => write!(f, "kinesis/{stream}/{}", field.name()),
            Self::Shard(stream, shard, field) => write!(f, "kinesis/{stream}/{shard}/{}", field.name()),
            Self::Sequence(stream, shard, piece) => write!(f, "kinesis/{stream}/{shard}/sequence{piece}"),
            Self::Database(field) => write!(f, "database/{}", field.name()),
            Self::Token(piece) => write!(f, "database/token/{piece}"),
            Self::KafkaStart => f.write_str("kafka/start"),
            Self::Ledger => f.write_str("ledger/manifest"),
            Self::Object(key) => write!(f, "object/{:032x}", key.id),
            Self::Partition(topic, number, field) => write!(f, "kafka/{topic}/{number}{}", field.name()),
            Self::Routed(folder, field) => write!(f, "table/{folder}/{}", field.name()),
        }
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.created_millis)
    }
}

impl From<String> for AppId {
    fn from(text: String) -> Self {
        Self::parse(&text).unwrap_or_else(|| Self::Plain(text.into()))
    }
}

impl From<AppId> for String {
    fn from(id: AppId) -> Self {
        id.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_name_is_read_as_it_was_written() {
        for text in [
            "alluvium/a%2Fb%25/file/logs/app%23.log/offset",
            "alluvium/default/file/logs/app.log#displaced31/hash",
            "alluvium/default/file/logs/app.log/identity",
            "alluvium/default/kinesis/clicks@1767225600000/since",
            "alluvium/default/kinesis/clicks@1767225600000/shardId-000000000001/sequence3",
            "alluvium/default/kinesis/clicks@1767225600000/shardId-000000000001/finished",
            "alluvium/default/database/copy/range",
            "alluvium/default/database/token/12",
            "alluvium/default/kafka/start",
            "alluvium/default/kafka/start/7",
            "alluvium/default/kafka/clicks/7/epoch",
            "alluvium/default/kafka/clicks/7/last/hash",
            "alluvium/default/table/shop/orders/version",
            "alluvium.upkeep/vacuum/every",
            "alluvium.epoch/2/time",
            "alluvium.deadLetters",
            "alluvium.deadLetters@s3://lake/letters",
            "alluvium.published/5e0c",
            "alluvium.restored/12",
        ] {
            assert_eq!(AppId::parse(text).unwrap().to_string(), text);
        }
        for text in ["kafka_delta_ingest-0", "alluvium-0", "alluvium.prod-0", "alluvium/x-0", ""] {
            assert_eq!(AppId::parse(text), None, "{text}");
        }
    }
}
