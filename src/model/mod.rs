//! The types that stages hand to each other. Nothing here does I/O.

mod app_id;
mod batch;
mod column;
mod database;
mod hint;
mod key;
mod layout;
mod letter;
mod notes;
mod partition;
mod progress;
mod provenance;
mod rank;
mod recipe;
mod time_unit;
mod timeline;
mod timestamp;

pub use app_id::{
    AppId, DatabaseField, EpochField, FileField, FileId, ObjectKey, PartitionField, Positions, RoutedField, ShardField,
    SourceId, StreamField, StreamId, TableField,
};
pub use batch::{Batch, Message, Origin};
pub use column::{Column, Type, UTC, VARIANT, arrow_fields, column_name, fold_name, fold_names, is_near_miss};
pub use database::{DatabaseOrigin, Engine, Entry, Field, FieldType, KeyValues, Operation, Relation, Scalar};
pub use hint::{Hint, OlderRows};
pub use key::{Floors, KeyHash, KeyState, Keying, ROW_HASH, RowAddress, Style};
pub use layout::{CellKind, CsvField, CsvHeader, DecimalMark, FileLayout};
pub use letter::{DeadLetter, Wrapping};
pub use notes::Notes;
pub use partition::{Derivation, Partition, TimePart};
pub use progress::{Identity, MessageId, Progress, Receipt};
pub use provenance::{Attributes, Provenance};
pub use rank::{ARRIVAL, DELETED, OVERLAP, Order, POSITION, RANK_COLUMNS, Rank, SNAPSHOT};
pub use recipe::{Hashed, Recipe, shell_word};
pub use time_unit::{DateOrder, TimeUnit};
pub use timeline::{BINLOG_FILE_BITS, Head, Logged, Timeline};
pub use timestamp::{CLOCK_MARGIN, Timestamp};

/// The largest record that is decoded. A longer one is a dead letter.
pub const MAX_RECORD_BYTES: usize = 16 << 20;
/// The most memory that one message may take once it is decoded. A larger one is a dead letter.
pub const MAX_DECODED_BYTES: usize = 64 << 20;
/// What each of a message's records is taken to need besides its text, as a change or a dead letter.
pub const RECORD_OVERHEAD: usize = 320;
/// The deepest nesting that is decoded. A deeper record is a dead letter.
pub const MAX_DEPTH: usize = 128;
/// For a field that would become a column. Its name is repeated in every file's footer and statistics.
pub const MAX_NAME_BYTES: usize = 1 << 10;
/// The log repeats it for each of the partition's files.
pub const MAX_PARTITION_BYTES: usize = 4 << 10;

/// How a message's bytes are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Json,
    Avro,
    Raw,
    /// These two are for whole files. Their dead letters are JSON.
    Csv,
    Parquet,
}

/// What to do when what exactly-once relies on is gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnDataLoss {
    #[default]
    Fail,
    Continue,
}

impl OnDataLoss {
    /// Fails, or only warns if the user has said so. `otherwise` is what going on means.
    pub fn report(self, what: &str, otherwise: &str) -> anyhow::Result<()> {
        match self {
            Self::Fail => anyhow::bail!("{what}; pass --on-data-loss continue to {otherwise}"),
            Self::Continue => tracing::warn!("{what}; --on-data-loss says to {otherwise}"),
        }
        Ok(())
    }
}
