//! Messages as changes to tables' rows: for `--cdc`, `--key`, and a path that feeds many tables.
//!
//! A batch is [parsed](Parser) on its own, which cuts each message's envelope and no more. What
//! depends on the table is done once its changes are together, by [`Steps`]: values are converted,
//! keys are hashed, each key's changes are folded in order, and only the final rows are decoded.

mod connect;
mod debezium;
mod fold;
mod keying;
mod keys;
mod letter;
mod logical;
mod mongo;
mod parser;
mod position;
mod rescued;
mod rows;
mod steps;
mod toast;
mod values;

use std::sync::Arc;

use bytes::Bytes;

use self::connect::Shape;
pub(super) use self::connect::columns_of_block;
pub use self::fold::{Known, Lookup};
pub use self::logical::Decimals;
pub use self::parser::{Parsed, Parser};
pub use self::rows::{Folded, Outcome};
pub use self::steps::{Destination, Steps};
use super::json::{member, members};
use super::rules::Subject;
use super::{Cdc, Expression, Options};
use crate::record::{Batch, Logged, Message, Order, Rank, Style, Wrapping};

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
}

#[derive(Clone)]
pub struct Change {
    pub batch: Arc<Batch>,
    /// Its message's index in the batch.
    pub index: usize,
    pub route: Arc<Route>,
    /// The arrival is the pipeline's to set, if the order is kept.
    pub rank: Rank,
    pub order: Order,
    pub logged: Logged,
    connector: Connector,
    /// The position of the PostgreSQL commit before its own, or 0 if the event has that as null.
    previous_commit: Option<i64>,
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
    /// A MongoDB event's payload.
    Document(Bytes),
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
    lines: usize,
}

impl Change {
    pub fn message(&self) -> &Message {
        &self.batch.messages[self.index]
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

    /// The verb of a streamed event that may be PostgreSQL's, and has no old row that Debezium could fill it from.
    fn verb_without_before(&self) -> Option<Verb> {
        let is_streamed = self.is_event() && self.connector != Connector::Other && !self.rank.is_snapshot;
        match self.body {
            Body::Row(_, verb) if is_streamed => Some(verb),
            _ => None,
        }
    }

    pub fn refuse(&mut self, why: String) {
        self.body = Body::Bad(why);
    }

    /// Whether `--where` is about the event, and not about its row.
    fn is_filtered_whole(&self, filter: &Expression) -> bool {
        matches!(self.style, Some(Style::Enveloped | Style::Documents))
            && ["op", "source", "before", "after"].into_iter().any(|field| filter.names(field))
    }

    /// False if `--where` is about the event, and does not match it.
    fn is_wanted(&self, options: &Options) -> Result<bool, String> {
        let Some(filter) = options.rules.filter.as_ref().filter(|filter| self.is_filtered_whole(filter)) else {
            return Ok(true);
        };
        let payload = member(&members(&self.sent.bytes)?, "payload").unwrap_or(&self.sent.bytes);
        Subject::new(payload, &self.batch, self.message()).passes(filter)
    }

    /// An event's whole row after the rules and `--drop`. `None` if the table is not to have it. The `stored`
    /// columns came from the table, and so have been transformed already.
    fn shaped(&self, row: Bytes, stored: &[String], options: &Options) -> Result<Option<Bytes>, String> {
        if options.rules.is_empty() || options.cdc == Cdc::Off {
            return Ok(Some(row));
        }
        let subject = Subject::new(&row, &self.batch, self.message());
        let filter = options.rules.filter.as_ref().filter(|filter| !self.is_filtered_whole(filter));
        if !filter.map_or(Ok(true), |filter| subject.passes(filter))? {
            return Ok(None);
        }
        let row = options.rules.transform_except(&subject, stored)?;
        Ok(Some(if options.drop.is_empty() { row } else { options.drop.try_apply(&row)?.into_owned().into() }))
    }

    pub fn is_redriven(&self) -> bool {
        self.batch.is_redriven(self.message())
    }
}
