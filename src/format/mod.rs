//! Bytes to typed rows and changes: JSON, Avro, envelopes and change events. No I/O.

mod append;
pub mod avro;
pub mod bson;
mod change;
pub mod csv;
mod envelope;
mod inflate;
mod letter;
mod matching;
pub mod parquet;
mod pattern;
pub mod postgres;
mod reshape;
mod rows;
mod rules;
mod scrub;
mod survey;
mod unpack;

use std::sync::Arc;

pub use self::append::{Decoded, Retry, decode_rows, infer_schema};
use self::change::Shape;
pub use self::change::{
    Accepted, AwsDialect, ChangeDecoder, ChangeEvent, Copied, DOCUMENT, DOCUMENT_ID, Decimals, Destination, Events,
    Folded, Outcome, Parsed, Parser, Reread, Route, id_of_document,
};
pub use self::envelope::{Envelope, notified};
pub use self::inflate::{inflate, is_compressed, transcode};
pub use self::matching::{Condition, Matcher, Record};
pub use self::pattern::{Naming, Pattern};
pub use self::reshape::{Migration, Reshape, Setback};
use self::rows::Extras;
pub use self::rows::{Certainty, Remark};
pub use self::rules::{Expression, Rules, Transform};
pub use self::scrub::{DropList, HashKey, Hashing};
pub use self::survey::Survey;
use self::unpack::Place;
use crate::model::{Column, DateOrder, Format, Keying, Style, TimeUnit};
use crate::schema::{Rename, SchemaChanges, SchemaSettings};

/// Bounds a batch's Arrow arrays, at about eight bytes for each value or null.
pub const BATCH_CELLS: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub format: Format,
    /// The innermost, and those around it from the outside in.
    pub envelope: Option<Envelope>,
    pub outer_envelopes: Vec<Envelope>,
    /// Of messages that are not in UTF-8.
    pub encoding: Option<&'static encoding_rs::Encoding>,
    pub route: Option<Expression>,
    pub order_by: Option<String>,
    /// Its records are read as Debezium's events once they have been translated.
    pub dialect: Option<AwsDialect>,
    /// The columns whose types the user has given.
    pub schema: Vec<Column>,
    pub renames: Vec<Rename>,
    /// `None` leaves it to each column, or to what a dead letter was first read with.
    pub time_unit: Option<TimeUnit>,
    pub date_order: Option<DateOrder>,
    pub rules: Rules,
    pub drop: DropList,
    pub hash: Hashing,
    pub marks_deletes: bool,
    pub keeps_history: bool,
    /// What the tables that have settings of their own drop or hash. A bad record may be of any of them.
    pub table_drops: Vec<(Pattern, DropList)>,
    pub metadata: bool,
    pub on_bad_record: OnBadRecord,
    pub cdc: Cdc,
    pub snapshots: Snapshots,
    /// `None` goes by the other values of a flush.
    pub decimals: Option<Decimals>,
    /// The key's columns, if the user has named them.
    pub key: Vec<String>,
    /// They were named for this very table, and not for all of a pipeline's.
    pub has_own_key: bool,
    /// A change whose order or meaning is in doubt is applied as it stands.
    pub is_forced: bool,
    pub schemas: Arc<avro::Schemas>,
}

impl Options {
    /// Takes what a table has recorded of its key, unless the user has spoken.
    pub fn adopt(&mut self, keying: &Keying) {
        match keying.style.filter(|_| !self.is_keyed()) {
            Some(Style::Rows) => self.key.clone_from(&keying.key),
            Some(_) => self.cdc = Cdc::Debezium,
            None => {}
        }
    }

    /// Whether a field still has the type that its schema gives, once the options have been at it.
    fn keeps_as_sent(&self, field: &str) -> bool {
        !self.hides(field) && !self.rules.writes(field)
    }

    /// Whether a top-level field, or anything in it, is dropped or hashed.
    pub fn hides(&self, field: &str) -> bool {
        self.drop.touches(field) || self.hash.touches(field)
    }

    #[inline]
    fn hides_fields(&self) -> bool {
        !self.drop.is_empty() || !self.hash.is_empty()
    }

    /// Whether rows can go into columns with no text in between.
    fn takes_typed_rows(&self) -> bool {
        self.envelope.is_none() && !self.hides_fields() && self.rules.is_empty()
    }

    /// The fields whose values must be stored nowhere.
    pub fn hidden(&self) -> DropList {
        self.drop.union(&self.hash.fields)
    }

    /// Whether there are rules that wait until an event's row is whole.
    fn shapes_whole_rows(&self) -> bool {
        !self.rules.is_empty() && self.cdc != Cdc::Off
    }

    /// Whether any table has a field to drop.
    #[inline]
    fn drops(&self) -> bool {
        self.hides_fields() || self.table_drops.iter().any(|(_, fields)| !fields.is_empty())
    }

    fn dropped_from_any_table(&self) -> DropList {
        self.table_drops.iter().fold(self.hidden(), |all, (_, fields)| all.union(fields))
    }

    fn columns_of<'s>(&self, shape: &'s Shape) -> impl Iterator<Item = &'s Column> {
        shape.columns.iter().filter(|column| self.keeps_as_sent(&column.name))
    }

    pub fn schema_settings(&self, changes: SchemaChanges) -> SchemaSettings {
        SchemaSettings {
            changes,
            declared: self.schema.clone(),
            renames: self.renames.clone(),
            date_order: self.date_order,
            has_time_unit: self.time_unit.is_some_and(|unit| unit != TimeUnit::Auto),
            is_raw: self.format == Format::Raw,
            has_source: self.metadata,
            is_keyed: self.is_keyed(),
            marks_deletes: self.marks_deletes,
        }
    }

    /// The record after `--where` and `--transform`, or `None` if it is not wanted.
    fn shape(&self, record: &[u8], place: &Place) -> Result<Option<bytes::Bytes>, String> {
        self.rules.shape(&rules::Subject::new(record, place), &self.drop)
    }

    #[inline]
    fn extras(&self, place: &Place) -> Extras {
        let (source, sent) = (self.metadata.then(|| self.source_json(place)), place.provenance.sent());
        Extras { source, sent, time_unit: self.time_unit_of(place) }
    }

    fn time_unit_of(&self, place: &Place) -> TimeUnit {
        self.time_unit.or(place.provenance.letter.map(|letter| letter.time_unit)).unwrap_or_default()
    }

    /// The JSON for `_source`, less the attributes that hold a dropped field.
    fn source_json(&self, place: &Place) -> String {
        let attributes = place.provenance.attributes().map(|all| match self.hides_fields() {
            false => all,
            true => scrub::scrub_attributes(&all, unpack::unframed(place.bytes(), self.format), &self.hidden()).into(),
        });
        format!(
            r#"{{"source":{},"position":{},"arrived":"{}","attributes":{}}}"#,
            serde_json::Value::from(place.provenance.source),
            serde_json::Value::from(place.position(0)),
            place.provenance.arrived,
            attributes.as_deref().unwrap_or("null"),
        )
    }

    pub fn is_keyed(&self) -> bool {
        self.cdc != Cdc::Off || !self.key.is_empty()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cdc {
    #[default]
    Off,
    Debezium,
}

/// What becomes of the rows that a finished snapshot lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Snapshots {
    #[default]
    Merge,
    Replace,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnBadRecord {
    #[default]
    Keep,
    Fail,
}
