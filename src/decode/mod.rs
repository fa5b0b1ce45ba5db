//! Bytes to Arrow rows. No I/O.
//!
//! Decoding is a function of a batch and a [`Target`], so batches are decoded side by side. It is
//! optimistic: a batch is read once, straight into columns, and only one that might change the
//! schema is handed back to be surveyed.

pub mod avro;
pub mod change;
mod envelope;
pub mod inflate;
mod json;
mod letter;
mod pattern;
mod rules;
mod scrub;
mod target;
mod time;
mod unpack;

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::Result;
use arrow_array::RecordBatch;

pub use self::envelope::Envelope;
pub use self::json::Certainty;
use self::json::{Extras, Refusal, Rows};
pub use self::pattern::{Naming, Pattern};
pub use self::rules::{Expression, Rules, Transform};
pub use self::scrub::DropList;
pub use self::target::{SchemaChanges, Target};
use self::unpack::{Addressed, Rejected, Sink, Tally};
use crate::record::{
    Batch, Column, Format, Keying, Letter, Message, RECORD_OVERHEAD, Style, TimeUnit, Timestamp, Wrapping,
};

/// Bounds a batch's Arrow arrays, at about eight bytes for each value or null.
pub const BATCH_CELLS: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub format: Format,
    pub envelope: Option<Envelope>,
    /// The columns whose types the user has given.
    pub schema: Vec<Column>,
    /// `None` is microseconds, or what a dead letter was first read with.
    pub time_unit: Option<TimeUnit>,
    pub rules: Rules,
    pub drop: DropList,
    /// What the tables that have settings of their own drop. A bad record may be of any of them.
    pub table_drops: Vec<(Pattern, DropList)>,
    pub metadata: bool,
    pub on_bad_record: OnBadRecord,
    pub cdc: Cdc,
    /// `None` goes by the other values of a flush.
    pub decimals: Option<change::Decimals>,
    /// The key's columns, if the user has named them.
    pub key: Vec<String>,
    /// They were named for this very table, and not for all of a pipeline's.
    pub has_own_key: bool,
    /// A change whose order or meaning is in doubt is applied as it stands.
    pub is_forced: bool,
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
        !self.drop.touches(field) && !self.rules.writes(field)
    }

    /// Whether any table has a field to drop.
    #[inline]
    fn drops(&self) -> bool {
        !self.drop.is_empty() || self.table_drops.iter().any(|(_, fields)| !fields.is_empty())
    }

    fn dropped_from_any_table(&self) -> DropList {
        self.table_drops.iter().fold(self.drop.clone(), |all, (_, fields)| all.union(fields))
    }

    /// The record after `--where` and `--transform`, or `None` if it is not wanted.
    fn shape(&self, record: &[u8], batch: &Batch, message: &Message) -> Result<Option<bytes::Bytes>, String> {
        self.rules.shape(&rules::Subject::new(record, batch, message), &self.drop)
    }

    /// The JSON for `_source`, less the attributes that hold a dropped field.
    fn source_json(&self, batch: &Batch, message: &Message) -> String {
        let origin = &batch.origin;
        let attributes = origin.attributes(message).map(|all| match self.drop.is_empty() {
            true => Cow::Borrowed(all),
            false => {
                scrub::scrub_attributes(all, unpack::unframed(batch.bytes(message), self.format), &self.drop).into()
            }
        });
        format!(
            r#"{{"source":{},"position":{},"arrived":"{}","attributes":{}}}"#,
            serde_json::Value::from(origin.source(message)),
            serde_json::Value::from(origin.place(message, 0)),
            origin.arrived(message),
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnBadRecord {
    #[default]
    Keep,
    Fail,
}

pub enum Outcome {
    Decoded(Box<Decoded>),
    /// The batch may change the schema. Survey it, and decode it again.
    NeedsSurvey,
    NeedsRescueColumn,
    /// This many messages already fill more memory than a batch may.
    TooLarge(usize),
}

pub struct Decoded {
    pub rows: RecordBatch,
    pub letters: Vec<Letter>,
    /// Rows that have something in `_rescued_data`.
    pub rescued: usize,
    /// Fields that were left out.
    pub ignored: BTreeSet<String>,
    /// With [`OnBadRecord::Fail`]: the first bad message's index, and what is wrong. The rows are
    /// those of the messages before it.
    pub halted: Option<(usize, Letter)>,
}

/// A time as people write it, for options that take one.
pub fn parse_time(text: &str) -> Option<Timestamp> {
    time::timestamp(text.as_bytes()).map(Timestamp)
}

pub fn decode(batch: &Batch, target: &Target, certainty: Certainty) -> Result<Outcome> {
    let options = &*target.options;
    if certainty == Certainty::Tentative && target.lacks_columns_of(batch) {
        return Ok(Outcome::NeedsSurvey);
    }
    let (mut rows, mut tally) = (Rows::new(target, certainty, batch.messages.len()), Tally::default());
    let (mut letters, mut halted, mut cells, mut before) = (Vec::new(), None, 0, 0);
    for (index, message) in batch.messages.iter().enumerate() {
        cells += rows.take_cells();
        if cells + letters.len() * RECORD_OVERHEAD / 8 > BATCH_CELLS && !batch.origin.continues(message) {
            return Ok(Outcome::TooLarge(index));
        }
        if options.on_bad_record == OnBadRecord::Fail && !batch.origin.continues(message) {
            before = rows.len();
        }
        let extras = Extras {
            source: options.metadata.then(|| options.source_json(batch, message)),
            time_unit: options.time_unit.unwrap_or_else(|| batch.origin.time_unit(message)),
            sent: rows.has_ds().then(|| batch.origin.sent(message)).flatten(),
        };
        let mut sink =
            Decoding { rows: &mut rows, letters: &mut letters, options, extras, batch, message, address: None };
        match unpack::message((batch, message), options, &mut tally, &mut sink) {
            Err(Refusal::NeedsSurvey) => return Ok(Outcome::NeedsSurvey),
            Err(Refusal::NeedsRescueColumn) => return Ok(Outcome::NeedsRescueColumn),
            Ok(()) | Err(Refusal::Bad(_)) => {}
        }
        if options.on_bad_record == OnBadRecord::Fail && !letters.is_empty() {
            rows.truncate(before);
            halted = letters.drain(..).next().map(|letter| (batch.cut_before(index), letter));
            break;
        }
    }
    let (rows, rescued, ignored) = rows.finish()?;
    Ok(Outcome::Decoded(Box::new(Decoded { rows, letters, rescued, ignored, halted })))
}

struct Decoding<'a, 't> {
    rows: &'a mut Rows<'t>,
    letters: &'a mut Vec<Letter>,
    options: &'a Options,
    extras: Extras,
    batch: &'a Batch,
    message: &'a Message,
    address: Option<Address>,
}

impl Sink for Decoding<'_, '_> {
    #[inline]
    fn record(&mut self, text: &[u8]) -> Result<(), Refusal> {
        match self.options.format {
            Format::Json | Format::Avro => self.rows.push_json(text, &self.extras),
            Format::Raw => self.rows.push_raw(text, &self.extras),
        }
    }

    fn address(&mut self, addressed: Addressed) {
        self.address = Some(Address::of(addressed));
    }

    fn reject(&mut self, rejected: Rejected) {
        let addressed =
            self.address.as_ref().map_or_else(|| Addressed::of(self.batch, self.message), Address::borrowed);
        self.letters.push(self.options.letter((self.batch, self.message), addressed, rejected, &self.options.drop));
    }
}

struct Address {
    key: Option<Vec<u8>>,
    topic: Option<String>,
    wrapping: Wrapping,
    lines: usize,
}

impl Address {
    fn of(Addressed { key, topic, wrapping, lines }: Addressed) -> Self {
        Self { key: key.map(<[u8]>::to_vec), topic: topic.map(str::to_owned), wrapping, lines }
    }

    fn borrowed(&self) -> Addressed<'_> {
        Addressed { key: self.key.as_deref(), topic: self.topic.as_deref(), wrapping: self.wrapping, lines: self.lines }
    }
}
