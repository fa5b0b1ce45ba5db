//! Debezium's event envelope, and the flattened form that `ExtractNewRecordState` makes of it.

use std::sync::Arc;

use super::connect::Shapes;
use super::source::{Field, Source};
use super::{Body, ChangeEvent, Connector, Route, Verb};
use crate::json::{self, Cursor, Names, Parse, integer, string};
use crate::model::{Style, TimeUnit, Timestamp};

pub const DELETED_FLAG: &str = "__deleted";

/// The connectors whose updates are not whole rows.
const SENDING_PARTS: [&str; 3] = ["scylla", "cassandra", "dse"];

/// What a member of a message is to us.
#[derive(Clone, Copy)]
enum Part {
    Op,
    Before,
    After,
    Source,
    Patch,
    Millis,
    FinerTime,
    /// An envelope's, of no use here.
    Unused,
    /// The rest are not an envelope's.
    Deleted,
    Status,
    EventCount,
    Collections,
    Ddl,
    TableChanges,
    Column,
}

impl Part {
    /// With its slot, if flattening has added it from the `source` block.
    fn of(name: &str) -> (Self, Option<usize>) {
        let part = match name {
            "op" => Self::Op,
            "before" => Self::Before,
            "after" => Self::After,
            "source" => Self::Source,
            "updateDescription" | "patch" => Self::Patch,
            "ts_ms" => Self::Millis,
            "ts_us" | "ts_ns" => Self::FinerTime,
            "transaction" | "filter" => Self::Unused,
            DELETED_FLAG => Self::Deleted,
            "status" => Self::Status,
            "event_count" => Self::EventCount,
            "data_collections" => Self::Collections,
            "ddl" => Self::Ddl,
            "tableChanges" => Self::TableChanges,
            _ => Self::Column,
        };
        (part, name.strip_prefix("__").and_then(|added| Source::slot(added.strip_prefix("source_").unwrap_or(added))))
    }
}

#[derive(Default)]
struct Payload<'a> {
    /// A bit for each part that it has.
    has: u32,
    parts: [&'a [u8]; Part::Column as usize + 1],
    source: Source<'a>,
    added: Option<Box<Source<'a>>>,
}

impl<'a> Payload<'a> {
    fn has(&self, part: Part) -> bool {
        self.has & 1 << part as u32 != 0
    }

    fn get(&self, part: Part) -> Option<&'a [u8]> {
        Some(self.parts[part as usize]).filter(|value| !matches!(value, [] | [b'n', ..]))
    }

    fn object(&self, part: Part) -> Option<&'a [u8]> {
        self.get(part).filter(|value| value.starts_with(b"{"))
    }

    /// A snapshot drops each table before it describes it, which means nothing.
    fn drops_table(&self) -> bool {
        let is_drop =
            |change: &&[u8]| json::members(change).is_ok_and(|it| json::member(&it, "type") == Some(b"\"DROP\""));
        matches!(self.source.get(Field::Snapshot), None | Some(b"false" | b"\"false\""))
            && self.get(Part::TableChanges).and_then(json::items).is_some_and(|changes| changes.iter().any(is_drop))
    }

    /// In nanoseconds.
    fn emitted(&self) -> i64 {
        let time = self.get(Part::FinerTime).or(self.get(Part::Millis)).and_then(integer).unwrap_or(0);
        let scale = TimeUnit::shown_by(time).map_or(0, |unit| unit.scale() + 3);
        time.saturating_mul(10i64.pow(scale as u32))
            .saturating_add(self.source.get(Field::Row).and_then(integer).unwrap_or(0))
    }

    fn is_heartbeat(&self) -> bool {
        self.has != 0 && self.has & !(1 << Part::Millis as u32 | 1 << Part::FinerTime as u32) == 0
    }
}

/// What a message turned out to be.
pub enum Message {
    /// With the table that it names, unless the topic is all that there is to go by.
    Change(Option<Arc<Route>>),
    /// It changes no row. A heartbeat has a time.
    Other(Option<Timestamp>),
}

/// Reads one batch's messages, each of which is nearly always like the one before.
#[derive(Default)]
pub struct Reader {
    parts: Names<(Part, Option<usize>)>,
    fields: Names<Option<usize>>,
    /// The last event's names as JSON, and their route.
    names: [Vec<u8>; 5],
    route: Option<Arc<Route>>,
}

impl Reader {
    /// Fills in an event from the bytes that it was sent as.
    pub fn read(&mut self, event: &mut ChangeEvent, topic: Option<&str>, shapes: &Shapes) -> Result<Message, String> {
        let ChangeEvent { sent, body, style, shape, rank, logged, connector, previous_commit, .. } = event;
        let (text, own_shape) = shapes.unwrap(&sent.bytes)?;
        if text == b"null" {
            return Ok(Message::Change(None));
        }
        *shape = shape.take().or(own_shape);
        let mut payload = Payload::default();
        json::object(text, |cursor, _| self.cut(cursor, &mut payload))?;

        let (has_source, keep) = (payload.object(Part::Source).is_some(), |part| sent.bytes.slice_ref(part));
        let is_envelope = has_source || payload.has < 1 << Part::Deleted as u32;
        if event.is_keyless {
            event.emitted = payload.emitted();
        }
        let (source, op, is_named) = match payload.get(Part::Op).filter(|_| is_envelope).and_then(operation) {
            Some(b'm') => return Ok(Message::Other(None)),
            Some(op) => {
                let image = payload.get(Part::After).or(payload.get(Part::Before));
                let is_document = payload.source.get(Field::Collection).is_some()
                    || payload.has(Part::Patch)
                    || image.is_some_and(|image| image.starts_with(b"\""));
                *body = match (op, payload.object(Part::After), payload.object(Part::Before)) {
                    (b't', ..) => Body::Truncate,
                    (b'c' | b'r' | b'u' | b'd', ..) if is_document => Body::Document(keep(text)),
                    (b'd', _, before) => Body::Delete(before.map(keep)),
                    (b'u', Some(row), Some(before)) => Body::Replace(keep(row), keep(before)),
                    (b'u', Some(row), _) => Body::Row(keep(row), Verb::Update),
                    (b'c' | b'r', Some(row), _) => Body::Row(keep(row), Verb::Create),
                    (b'c' | b'r' | b'u', ..) => {
                        Body::Bad("the event has no \"after\" row; check the connector's transforms".to_owned())
                    }
                    _ => Body::Bad(
                        "its \"op\" is none of c, u, d, r, t and m; check that it comes from Debezium".to_owned(),
                    ),
                };
                *style = Some(if is_document { Style::Documents } else { Style::Enveloped });
                (&payload.source, Some(op), true)
            }
            None if payload.is_heartbeat() => {
                let millis = payload.get(Part::Millis).and_then(integer);
                return Ok(Message::Other(millis.and_then(|millis| millis.checked_mul(1000)).map(Timestamp)));
            }
            None if has_source && payload.drops_table() => {
                *body = Body::Dropped;
                // It comes on the server's topic, and is about a table that has its own.
                let own = |route: Arc<Route>| {
                    let names = [topic, route.schema.as_deref().or(route.db.as_deref()), route.table.as_deref()];
                    let topic = names.into_iter().collect::<Option<Vec<_>>>().map(|names| names.join("."));
                    Arc::new(Route { topic, ..Route::clone(&route) })
                };
                let route = self.route(&payload.source, topic).map(own);
                return Ok(if route.is_some() { Message::Change(route) } else { Message::Other(None) });
            }
            None if topic.is_some_and(|topic| topic.starts_with("__debezium-heartbeat"))
                || [Part::Status, Part::EventCount, Part::Collections].into_iter().all(|part| payload.has(part))
                || (has_source && (payload.has(Part::Ddl) || payload.has(Part::TableChanges))) =>
            {
                return Ok(Message::Other(None));
            }
            None => {
                let (flag, source) = (payload.get(Part::Deleted), &**payload.added.get_or_insert_default());
                let op = source.get(Field::Op).and_then(operation);
                *body = match op {
                    _ if matches!(flag, Some(b"true" | b"\"true\"")) => Body::Delete(Some(keep(text))),
                    Some(b'd') => Body::Delete(Some(keep(text))),
                    Some(b't') => Body::Truncate,
                    Some(b'c') => Body::Row(keep(text), Verb::Create),
                    _ => Body::Row(keep(text), Verb::Update),
                };
                *style = Some(Style::Flattened);
                // With no flag a delete is a bare tombstone, which has only the topic to find the same table by.
                (source, op, topic.is_none() || flag.is_some())
            }
        };

        let snapshot = source.get(Field::Snapshot).unwrap_or(b"false");
        rank.is_snapshot = op == Some(b'r') || !matches!(snapshot, b"false" | b"\"false\"");
        if snapshot != b"\"incremental\"" {
            (rank.position, rank.overlap, *previous_commit) = source.position();
        }
        *logged = source.logged();
        event.starts_snapshot = snapshot.starts_with(b"\"first");
        event.ends_snapshot = snapshot.starts_with(b"\"last");

        *connector = match source.get(Field::Connector).filter(|name| name.starts_with(b"\"")) {
            Some(b"\"postgresql\"") => Connector::Postgres,
            None if source.get(Field::Lsn).is_some() => Connector::Postgres,
            None if rank.position.is_none() => Connector::Unknown,
            name => {
                if let Some(name) = name.and_then(string).filter(|name| SENDING_PARTS.contains(&&**name)) {
                    *body = Body::Bad(format!(
                        "the {name} connector sends unchanged columns as null, so its events cannot make a mirror; \
                         append them without --cdc"
                    ));
                }
                Connector::Other
            }
        };
        Ok(Message::Change(if is_named { self.route(source, topic) } else { None }))
    }

    #[inline(always)]
    fn cut<'a>(&mut self, cursor: &mut Cursor<'a>, payload: &mut Payload<'a>) -> Parse<()> {
        let (mut more, mut place) = (cursor.open(b'}')?, 0);
        while more {
            let (_, &(part, added)) = self.parts.read(cursor, place, Part::of)?;
            if matches!(part, Part::Source) && payload.has(part) {
                payload.source = Source::default();
            }
            let value = if matches!(part, Part::Source) && cursor.peek() == b'{' {
                self.cut_source(cursor, &mut payload.source).map(|()| &b"{}"[..])?
            } else {
                cursor.value()?
            };
            (payload.parts[part as usize], payload.has) = (value, payload.has | 1 << part as u32);
            if let Some(slot) = added.filter(|_| value != b"null") {
                let first = &mut payload.added.get_or_insert_default().0[slot];
                *first = if first.is_empty() { value } else { first };
            }
            (more, place) = (cursor.more(b'}')?, place + 1);
        }
        Ok(())
    }

    #[inline(always)]
    fn cut_source<'a>(&mut self, cursor: &mut Cursor<'a>, source: &mut Source<'a>) -> Parse<()> {
        let (mut more, mut place) = (cursor.open(b'}')?, 0);
        while more {
            let ((_, &slot), value) = (self.fields.read(cursor, place, Source::slot)?, cursor.value()?);
            slot.into_iter().for_each(|slot| source.0[slot] = value);
            (more, place) = (cursor.more(b'}')?, place + 1);
        }
        Ok(())
    }

    fn route(&mut self, source: &Source, topic: Option<&str>) -> Option<Arc<Route>> {
        let is_same = self.names.iter().zip(source.names()).all(|(known, name)| name.iter().eq(known));
        if !is_same || self.route.as_ref().is_some_and(|route| route.topic.as_deref() != topic) {
            self.names.iter_mut().zip(source.names()).for_each(|(known, name)| name.clone_into(known));
            let [server, db, schema, table, collection] = source.names().map(|name| string(name).map(String::from));
            let topic = topic.map(str::to_owned);
            self.route =
                table.or(collection).map(|table| Route { topic, server, db, schema, table: Some(table) }.into());
        }
        self.route.clone()
    }
}

/// The letter in an `op`, or 0 for any other string.
fn operation(json: &[u8]) -> Option<u8> {
    match json {
        [b'"', letter, b'"'] => Some(*letter),
        _ => string(json).map(|text| if let [letter] = text.as_bytes() { *letter } else { 0 }),
    }
}
