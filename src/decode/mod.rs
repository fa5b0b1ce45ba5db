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
mod rules;
mod target;
mod time;
mod unpack;

use std::collections::BTreeSet;

use anyhow::Result;
use arrow_array::RecordBatch;

pub use self::envelope::Envelope;
pub use self::json::{Certainty, DropList};
use self::json::{Extras, Refusal, Rows};
pub use self::rules::{Expression, Rules, Transform};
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

    /// Whether `--drop` applies to the message's dead letters. One that fails again stays whole, since the
    /// redrive's options may be the mistake.
    fn scrubs(&self, batch: &Batch, message: &Message) -> bool {
        !self.drop.is_empty() && !batch.is_redriven(message)
    }

    /// The record as a dead letter keeps it. What a transform takes from a dropped field goes with it.
    fn as_letter(&self, record: &[u8], batch: &Batch, message: &Message) -> Vec<u8> {
        if !self.scrubs(batch, message) {
            return record.to_vec();
        }
        let extend = || self.rules.extend(&rules::Subject::new(record, batch, message)).ok();
        let extended = if self.rules.is_empty() { None } else { extend() };
        self.drop.apply(extended.as_deref().unwrap_or(record), &mut Vec::new()).to_vec()
    }

    /// The record after `--where` and `--transform`, or `None` if it is not wanted.
    fn shape(&self, record: &[u8], batch: &Batch, message: &Message) -> Result<Option<bytes::Bytes>, String> {
        let (subject, scrubs) = (rules::Subject::new(record, batch, message), self.scrubs(batch, message));
        let shaped = self.rules.transform(&subject).map_err(|why| match scrubs {
            true => format!("{why}; the letter lacks the fields of --drop, so a redrive cannot read those"),
            false => why,
        })?;
        // A dead letter has passed the filter, and may since have lost the field that it did so by.
        let filter = self.rules.filter.as_ref().filter(|filter| scrubs || !filter.reads(&self.drop));
        Ok(filter.map_or(Ok(true), |filter| subject.passes(filter))?.then_some(shaped))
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
            source: options.metadata.then(|| source_json(batch, message)),
            time_unit: options.time_unit.unwrap_or_else(|| batch.origin.time_unit(message)),
            sent: rows.has_ds().then(|| batch.origin.sent(message)).flatten(),
        };
        let mut sink = Decoding {
            rows: &mut rows,
            letters: &mut letters,
            format: options.format,
            extras,
            batch,
            message,
            address: None,
        };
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

fn source_json(batch: &Batch, message: &Message) -> String {
    let origin = &batch.origin;
    format!(
        r#"{{"source":{},"position":{},"arrived":"{}","attributes":{}}}"#,
        serde_json::Value::from(origin.source(message)),
        serde_json::Value::from(origin.place(message, 0)),
        origin.arrived(message),
        origin.attributes(message).unwrap_or("null"),
    )
}

struct Decoding<'a, 't> {
    rows: &'a mut Rows<'t>,
    letters: &'a mut Vec<Letter>,
    format: Format,
    extras: Extras,
    batch: &'a Batch,
    message: &'a Message,
    address: Option<Address>,
}

impl Sink for Decoding<'_, '_> {
    #[inline]
    fn record(&mut self, text: &[u8]) -> Result<(), Refusal> {
        match self.format {
            Format::Json | Format::Avro => self.rows.push_json(text, &self.extras),
            Format::Raw => self.rows.push_raw(text, &self.extras),
        }
    }

    fn address(&mut self, addressed: Addressed) {
        self.address = Some(Address::of(addressed));
    }

    fn reject(&mut self, rejected: Rejected) {
        let (origin, message) = (&self.batch.origin, self.message);
        let Address { key, topic, wrapping, lines } =
            self.address.clone().unwrap_or_else(|| Address::of(Addressed::of(self.batch, message)));
        self.letters.push(Letter {
            bytes: origin.types(message).map_or_else(|| rejected.bytes.to_vec(), |types| types.wrap(rejected.bytes)),
            size: rejected.size,
            key,
            topic,
            arrival: None,
            wrapping,
            source: origin.source(message).to_owned(),
            position: origin.place(message, lines),
            attributes: origin.attributes(message).map(str::to_owned),
            arrived: origin.arrived(message),
            time_unit: self.extras.time_unit,
            error: rejected.why,
            rejected: origin.rejected(message),
        });
    }
}

#[derive(Clone)]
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
}
