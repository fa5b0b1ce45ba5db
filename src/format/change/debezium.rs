//! Debezium's event envelope, and the flattened form that `ExtractNewRecordState` makes of it.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;

use super::connect::{Shape, Shapes};
use super::{Body, Connector, Route, Verb, position};
use crate::json::{Member, integer, member, members, string};
use crate::model::{Logged, Rank, Style, Timestamp};

pub const DELETED_FLAG: &str = "__deleted";

/// The connectors whose updates are not whole rows.
const SENDING_PARTS: [&str; 3] = ["scylla", "cassandra", "dse"];

const ENVELOPE: [&str; 11] = [
    "op",
    "before",
    "after",
    "source",
    "transaction",
    "ts_ms",
    "ts_us",
    "ts_ns",
    "updateDescription",
    "patch",
    "filter",
];

/// A `source` block's server, database, schema and table.
pub struct Names<'a>([Option<Cow<'a, str>>; 4]);

impl Names<'_> {
    pub fn are_of(&self, route: &Route) -> bool {
        let known = [&route.server, &route.db, &route.schema, &route.table];
        self.0.iter().zip(known).all(|(name, known)| name.as_deref() == known.as_deref())
    }

    pub fn route(self, topic: Option<&str>) -> Route {
        let [server, db, schema, table] = self.0.map(|name| name.map(Cow::into_owned));
        Route { topic: topic.map(str::to_owned), server, db, schema, table }
    }
}

pub struct Event<'a> {
    pub body: Body,
    pub style: Option<Style>,
    pub shape: Option<Arc<Shape>>,
    /// `None` if the topic is all that there is to go by.
    pub names: Option<Names<'a>>,
    /// All but its arrival.
    pub rank: Rank,
    pub logged: Logged,
    pub connector: Connector,
    pub previous_commit: Option<i64>,
}

impl<'a> Event<'a> {
    pub fn new(body: Body) -> Self {
        Self {
            body,
            style: None,
            shape: None,
            names: None,
            rank: Rank::UNKNOWN,
            logged: Logged::default(),
            connector: Connector::Unknown,
            previous_commit: None,
        }
    }

    /// Takes in the `source` block's fields, wherever they are.
    fn located(mut self, source: impl Fn(&str) -> Option<&'a [u8]>, op: Option<&str>) -> Self {
        let text = |name| string(source(name)?);
        let snapshot = source("snapshot").unwrap_or(b"false");
        self.rank.is_snapshot = op == Some("r") || !matches!(snapshot, b"false" | b"\"false\"");
        if snapshot != b"\"incremental\"" {
            (self.rank.position, self.rank.overlap, self.previous_commit) = position::read(&source);
        }
        let number = |name| integer(source(name)?).filter(|number| *number > 0);
        let time = number("ts_ms").and_then(|millis| millis.checked_mul(1000)).map(Timestamp);
        self.logged = Logged { time, server: number("server_id") };
        let connector = source("connector").and_then(string);
        self.connector = match connector.as_deref() {
            Some("postgresql") => Connector::Postgres,
            None if source("lsn").is_some() => Connector::Postgres,
            None if self.rank.position.is_none() => Connector::Unknown,
            _ => Connector::Other,
        };
        if let Some(name) = connector.filter(|name| SENDING_PARTS.contains(&&**name)) {
            self.body = Body::Bad(format!(
                "the {name} connector sends unchanged columns as null, so its events cannot make a mirror; append them without --cdc"
            ));
        }
        let table = text("table").or_else(|| text("collection"));
        self.names = table.map(|table| Names([text("name"), text("db"), text("schema"), Some(table)]));
        self
    }
}

/// `None` for a message that changes no row.
pub fn read<'a>(text: &'a Bytes, topic: Option<&str>, shapes: &Shapes) -> Result<Option<Event<'a>>, String> {
    let (payload, shape) = shapes.unwrap(text)?;
    if payload == b"null" {
        return Ok(Some(Event::new(Body::Tombstone)));
    }
    let fields = members(payload)?;
    let has = |name: &str| fields.iter().any(|field| field.name == name);
    let source = member(&fields, "source").and_then(|source| members(source).ok());
    let op = member(&fields, "op").and_then(string);
    let is_envelope = source.is_some() || fields.iter().all(|field| ENVELOPE.contains(&&*field.name));
    let Some(op) = op.filter(|_| is_envelope) else {
        let is_about_no_row = is_heartbeat(&fields)
            || topic.is_some_and(|topic| topic.starts_with("__debezium-heartbeat"))
            || (has("status") && has("event_count") && has("data_collections"))
            || (source.is_some() && (has("ddl") || has("tableChanges")));
        return Ok((!is_about_no_row).then(|| Event { shape, ..flattened(text.slice_ref(payload), &fields, topic) }));
    };

    let source = source.unwrap_or_default();
    let [before, after] = ["before", "after"].map(|name| member(&fields, name));
    let is_document = member(&source, "collection").is_some()
        || has("updateDescription")
        || has("patch")
        || after.or(before).is_some_and(|image| image.starts_with(b"\""));
    let object =
        |image: Option<&[u8]>| image.filter(|image| image.starts_with(b"{")).map(|image| text.slice_ref(image));
    let body = match (&*op, object(after)) {
        ("m", _) => return Ok(None),
        ("t", _) => Body::Truncate,
        ("c" | "r" | "u" | "d", _) if is_document => Body::Document(text.slice_ref(payload)),
        ("d", _) => Body::Delete(object(before)),
        ("u", Some(row)) if let Some(before) = object(before) => Body::Replace(row, before),
        ("u", Some(row)) => Body::Row(row, Verb::Update),
        ("c" | "r", Some(row)) => Body::Row(row, Verb::Create),
        ("c" | "r" | "u", None) => {
            Body::Bad("the event has no \"after\" row; check the connector's transforms".to_owned())
        }
        _ => Body::Bad("its \"op\" is none of c, u, d, r, t and m; check that it comes from Debezium".to_owned()),
    };
    let style = Some(if is_document { Style::Documents } else { Style::Enveloped });
    Ok(Some(Event { style, shape, ..Event::new(body) }.located(|name| member(&source, name), Some(&op))))
}

fn flattened<'a>(row: Bytes, fields: &[Member<'a>], topic: Option<&str>) -> Event<'a> {
    let added: Vec<_> = fields.iter().filter(|field| field.name.starts_with("__") && field.value != b"null").collect();
    let find = |name: &str| {
        let is_named = |field: &&&Member| field.name[2..].strip_prefix("source_").unwrap_or(&field.name[2..]) == name;
        added.iter().find(is_named).map(|field| field.value)
    };
    let op = find("op").and_then(string);
    let body = match op.as_deref() {
        _ if matches!(member(fields, DELETED_FLAG), Some(b"true" | b"\"true\"")) => Body::Delete(Some(row)),
        Some("d") => Body::Delete(Some(row)),
        Some("t") => Body::Truncate,
        Some("c") => Body::Row(row, Verb::Create),
        _ => Body::Row(row, Verb::Update),
    };
    let mut event = Event { style: Some(Style::Flattened), ..Event::new(body) }.located(find, op.as_deref());
    // With no flag a delete is a bare tombstone, which has only the topic to find the same table by.
    event.names.take_if(|_| topic.is_some() && member(fields, DELETED_FLAG).is_none());
    event
}

fn is_heartbeat(fields: &[Member]) -> bool {
    !fields.is_empty() && fields.iter().all(|field| matches!(&*field.name, "ts_ms" | "ts_us" | "ts_ns"))
}

/// The time in a heartbeat.
pub fn heartbeat(text: &[u8], shapes: &Shapes) -> Option<Timestamp> {
    let fields = members(shapes.unwrap(text).ok()?.0).ok().filter(|fields| is_heartbeat(fields))?;
    integer(member(&fields, "ts_ms")?)?.checked_mul(1000).map(Timestamp)
}
