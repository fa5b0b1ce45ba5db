//! Messages as changes to tables' rows: for `--cdc`, `--key`, and a path that feeds many tables.
//!
//! A batch is [parsed](Parser) on its own, which cuts each message's envelope and no more. What depends on
//! the table is done once its events are together, by a [`ChangeDecoder`]: values are converted and
//! decoded into columns, and keys are hashed.

mod aws;
mod cells;
mod chunks;
mod connect;
mod debezium;
mod decoder;
mod destination;
mod dialect;
mod direct;
mod folded;
mod hashed;
mod hints;
mod kept;
mod keying;
mod keyless;
mod keys;
mod letter;
pub(super) mod logical;
mod mongo;
mod parser;

mod rescued;
mod rows;
mod source;
#[cfg(test)]
mod tests;
mod toast;
mod values;

use std::sync::Arc;

use bytes::Bytes;

pub use self::aws::AwsDialect;
pub use self::connect::ANY_JSON;
pub(super) use self::connect::{Shape, Shapes};
pub use self::decoder::ChangeDecoder;
pub use self::destination::Destination;
pub use self::direct::{Copied, Reread, id_of_document};
pub use self::folded::{Folded, Outcome};
pub(super) use self::hashed::plain_value;
pub use self::kept::Accepted;
use self::keys::Action;
pub use self::logical::Decimals;
pub use self::mongo::{DOCUMENT, ID as DOCUMENT_ID};
pub use self::parser::{Parsed, Parser};
pub(super) use self::rescued::restored;
pub(super) use self::toast::{is_placeholder, quote_literally};
use super::rules::Subject;
use super::unpack::Place;
use super::{Expression, Options};
use crate::json::{member, members};
use crate::merge::Traits;
use crate::model::{Batch, Logged, Message, Operation, Order, Rank, Style, Wrapping};

/// An expression that names one of these is about a change event, and not about its row.
pub(super) const EVENT_FIELDS: [&str; 4] = ["op", "source", "before", "after"];

/// The names by which a change finds its table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    pub topic: Option<String>,
    /// The connector's own name for the database server.
    pub server: Option<String>,
    pub db: Option<String>,
    pub schema: Option<String>,
    pub table: Option<String>,
}

impl Route {
    /// Debezium names a topic `prefix.schema.table`, or `prefix.db.table` where there is no schema.
    fn of_topic(topic: Option<&str>) -> Self {
        let rest = topic.map(|topic| topic.split_once('.').map_or(topic, |(_, rest)| rest));
        let (db, table) =
            rest.and_then(|rest| rest.split_once('.')).map_or((None, rest), |(db, table)| (Some(db), Some(table)));
        Self {
            topic: topic.map(str::to_owned),
            server: None,
            db: db.map(str::to_owned),
            schema: None,
            table: table.map(str::to_owned),
        }
    }

    /// Such as `shop.public.orders`.
    pub fn full_name(&self) -> Option<String> {
        let parts = [&self.db, &self.schema].into_iter().flatten().chain([self.table.as_ref()?]);
        Some(parts.map(String::as_str).collect::<Vec<_>>().join("."))
    }

    fn has_full_name(&self, name: &str) -> bool {
        let mut parts = [&self.db, &self.schema].into_iter().flatten();
        parts.try_fold(name, |rest, part| rest.strip_prefix(&**part)?.strip_prefix('.')) == self.table.as_deref()
    }
}

/// One table's events in a flush.
pub type Events = chunks::Chunks<ChangeEvent>;

/// A record with its envelope cut, and its values still to be read.
#[derive(Clone)]
pub struct ChangeEvent {
    pub batch: Arc<Batch>,
    /// Its message's index in the batch.
    index: u32,
    /// How many of its flush's messages come before its own, and can be committed without it.
    pub messages_before: u32,
    pub is_redriven: bool,
    /// It follows from the event before it, and had no message of its own.
    is_implied: bool,
    /// It is what its database had for a key when asked, and has no place among the source's messages.
    pub is_reread: bool,
    pub route: Arc<Route>,
    /// The arrival is the pipeline's to set, if the order is kept.
    pub rank: Rank,
    pub order: Order,
    pub logged: Logged,
    connector: Connector,
    /// The position of the PostgreSQL commit before its own, or 0 if the event has that as null.
    previous_commit: Option<i64>,
    starts_snapshot: bool,
    ends_snapshot: bool,
    emitted: i64,
    /// It came by a transport that has keys, and so shows that its table has none.
    is_keyless: bool,
    body: Body,
    /// `None` for a tombstone, and for what did not parse.
    style: Option<Style>,
    shape: Option<Arc<Shape>>,
    /// The message key's fields, as a JSON object, with their own schema block.
    key_fields: Option<(Bytes, Option<Arc<Shape>>)>,
    sent: Sent,
}

#[derive(Clone)]
enum Body {
    Bad(String),
    Row(Bytes, Verb),
    /// The row as it is, and as it was.
    Replace(Bytes, Bytes),
    /// With the row as it was, of which only the key may be true.
    Delete(Option<Bytes>),
    Tombstone,
    Truncate,
    /// The database table has been dropped.
    Dropped,
    /// A MongoDB event's payload.
    Document(Bytes),
    /// Its message is in its database's own form.
    Direct(Operation),
    /// It stands for all of its batch, which is of a first copy.
    Batch,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Connector {
    Postgres,
    Other,
    /// The event does not say.
    Unknown,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verb {
    Create,
    Update,
}

/// What a dead letter would hold.
#[derive(Clone)]
struct Sent {
    bytes: Bytes,
    size: u64,
    key: Option<Bytes>,
    wrapping: Wrapping,
    lines: u32,
}

impl ChangeEvent {
    pub fn message(&self) -> &Message {
        &self.batch.messages[self.index as usize]
    }

    fn place(&self) -> Place<'_> {
        let Sent { wrapping, lines, key, .. } = &self.sent;
        let (wrapping, lines, shape) = (*wrapping, *lines as usize, self.shape.as_ref());
        let place = Place { wrapping, lines, shape, ..Place::of(&self.batch, self.index as usize) };
        place.with_address(key.as_deref(), self.route.topic.as_deref())
    }

    fn traits(&self) -> Traits {
        let of_document = self.is_bson().then(|| self.entry().map(|entry| entry.operation)).flatten();
        let is_sharded = self.relation().is_some_and(|relation| relation.is_sharded);
        Traits {
            style: self.style,
            is_create: matches!(self.body, Body::Row(_, Verb::Create) | Body::Direct(Operation::Insert))
                || of_document == Some(Operation::Insert),
            is_early: of_document == Some(Operation::EarlyUpdate),
            may_have_twin: is_sharded
                && !self.is_reread
                && !matches!(of_document, Some(Operation::Copied | Operation::Twin)),
            has_shard_key: is_sharded && !self.shard_key().is_empty(),
            is_reread: self.is_reread,
            has_before: matches!(self.body, Body::Delete(Some(_)) | Body::Replace(..)),
            is_redriven: self.is_redriven,
            may_defer: self.connector == Connector::Postgres && self.style == Some(Style::Enveloped),
            previous_commit: self.previous_commit,
            is_implied: self.is_implied,
            starts_snapshot: self.starts_snapshot,
            ends_snapshot: self.ends_snapshot,
            emitted: self.emitted,
        }
    }

    pub fn is_bad(&self) -> bool {
        matches!(self.body, Body::Bad(_))
    }

    pub fn is_tombstone(&self) -> bool {
        matches!(self.body, Body::Tombstone)
    }

    /// Whether it says which database table it is from.
    pub fn is_event(&self) -> bool {
        matches!(self.style, Some(Style::Enveloped | Style::Flattened | Style::Documents))
    }

    /// Whether it is a streamed event that may be PostgreSQL's, and has no old row that Debezium could fill it from.
    fn may_omit_arrays(&self) -> bool {
        self.is_event()
            && self.connector != Connector::Other
            && !self.rank.is_snapshot
            && matches!(self.body, Body::Row(..))
    }

    pub fn refuse(&mut self, why: String) {
        self.body = Body::Bad(why);
    }

    /// Whether `--where` is about the event, and not about its row.
    fn is_filtered_whole(&self, filter: &Expression) -> bool {
        matches!(self.style, Some(Style::Enveloped | Style::Documents))
            && EVENT_FIELDS.into_iter().any(|field| filter.names(field))
    }

    /// False if `--where` is about the event, and does not match it.
    fn is_wanted(&self, options: &Options) -> Result<bool, String> {
        let Some(filter) = options.rules.filter.as_ref().filter(|filter| self.is_filtered_whole(filter)) else {
            return Ok(true);
        };
        let payload = member(&members(&self.sent.bytes)?, "payload").unwrap_or(&self.sent.bytes);
        Subject::new(payload, &self.place()).passes(filter)
    }

    /// An event's whole row after the rules and `--drop`. `None` if the table is not to have it. The `stored`
    /// columns came from the table, and so have been transformed already.
    fn shaped(&self, row: Bytes, stored: &[String], options: &Options) -> Result<Option<Bytes>, String> {
        if !options.shapes_whole_rows() {
            return Ok(Some(row));
        }
        let place = self.place();
        let subject = Subject::new(&row, &place);
        let filter = options.rules.filter.as_ref().filter(|filter| !self.is_filtered_whole(filter));
        if !filter.map_or(Ok(true), |filter| subject.passes(filter))? {
            return Ok(None);
        }
        let row = options.rules.transform_except(&subject, stored)?;
        Ok(Some(if options.drop.is_empty() { row } else { options.drop.try_apply(&row)?.into_owned().into() }))
    }
}
