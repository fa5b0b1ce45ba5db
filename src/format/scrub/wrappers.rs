//! Recognises envelopes that were not opened, so that `--drop` finds the records inside them.

use crate::json::{Member, member, members};

/// What a value is to the object that holds it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Field,
    /// A record, as JSON or in a string. The paths of `--drop` start here.
    Record,
    /// A log line, which may be a record.
    Line,
    /// A message's key or attributes, which may repeat a record's field.
    Label,
    /// A change event's row.
    Row,
    /// A MongoDB document, or the fields that an update sets.
    Document,
    /// A MongoDB update, with its operators.
    Patch,
    /// A change event's `source`.
    Source,
    /// Any other of a change event's own fields.
    Bookkeeping,
    /// A Kafka Connect schema block.
    Schema,
    /// An object with one member of interest, by that member's name and role.
    Holder(&'static str, &'static Role),
}

impl Role {
    pub fn starts_paths(self) -> bool {
        matches!(self, Self::Record | Self::Line | Self::Label | Self::Row | Self::Document | Self::Patch)
    }
}

/// The names under which a wrapper may hold a record in a string.
pub const CARRIERS: [&str; 9] =
    ["Message", "value", "payload", "body", "data", "before", "after", "patch", "updatedFields"];

/// What `--envelope keyed` reads, and what kcat adds to it.
const KEYED: [&str; 11] =
    ["topic", "key", "value", "payload", "headers", "partition", "offset", "timestamp", "ts", "tstype", "broker"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wrapper {
    Sns,
    Keyed,
    /// Kafka Connect's `schema` and `payload`.
    Connect,
    ChangeEvent,
    /// A Lambda event, or one of its records.
    Trigger,
    Logs,
}

impl Wrapper {
    pub fn recognise(fields: &[Member]) -> Option<Self> {
        let has = |name: &str| fields.iter().any(|field| field.name == name);
        let has_any = |names: &[&str]| names.iter().any(|name| has(name));
        let is_line = || {
            fields.iter().all(|field| KEYED.contains(&&*field.name))
                || (has("topic") && has_any(&["partition", "offset"]))
        };
        Some(match () {
            () if has("Message") && (fields.len() == 1 || has_any(&["Type", "TopicArn", "MessageId"])) => Self::Sns,
            () if fields.len() == 2 && has("schema") && has("payload") => Self::Connect,
            () if has_any(&["value", "payload"]) && is_line() => Self::Keyed,
            () if is_change_event(fields) => Self::ChangeEvent,
            () if has_any(&["Records", "eventSource", "EventSource", "receiptHandle"]) => Self::Trigger,
            () if has_any(&["logEvents", "logGroup", "awslogs"]) => Self::Logs,
            () => return None,
        })
    }

    pub fn role(self, field: &Member) -> Role {
        match (self, &*field.name) {
            (Self::Sns, "Message")
            | (Self::Keyed | Self::Connect, "value" | "payload")
            | (Self::Trigger, "Records" | "body" | "Sns") => Role::Record,
            (Self::Sns, "MessageAttributes" | "Subject")
            | (Self::Keyed, "key" | "headers")
            | (Self::Trigger, "messageAttributes") => Role::Label,
            (Self::Connect, "schema") => Role::Schema,
            (Self::Trigger, "kinesis") | (Self::Logs, "awslogs") => Role::Holder("data", &Role::Record),
            (Self::Logs, "logEvents") => Role::Holder("message", &Role::Line),
            (Self::Logs, "message") => Role::Line,
            (Self::ChangeEvent, _) => event_role(field),
            _ => Role::Field,
        }
    }
}

fn event_role(field: &Member) -> Role {
    match &*field.name {
        "before" | "after" if field.value.starts_with(b"\"") => Role::Document,
        "before" | "after" => Role::Row,
        "filter" => Role::Document,
        "patch" => Role::Patch,
        "updateDescription" => Role::Holder("updatedFields", &Role::Document),
        "source" => Role::Source,
        "op" | "transaction" | "ts_ms" | "ts_us" | "ts_ns" => Role::Bookkeeping,
        _ => Role::Field,
    }
}

fn is_change_event(fields: &[Member]) -> bool {
    let source = member(fields, "source").filter(|source| source.starts_with(b"{"));
    match member(fields, "op") {
        Some(_) => source.is_some() || fields.iter().all(|field| event_role(field) != Role::Field),
        None => source.and_then(|source| members(source).ok()).is_some_and(|it| member(&it, "connector").is_some()),
    }
}
