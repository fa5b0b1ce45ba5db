//! Finds each change's key, and what is to be done with it.

use std::sync::Arc;

use bytes::Bytes;

use super::keying::PHYSICAL_TABLE;
use super::mongo::{self, Operation};
use super::values::{FieldConverters, Values};
use super::{Body, ChangeEvent, Destination, Route, Verb, keyless};
use crate::format::{Cdc, DropList};
use crate::json::{self, Object, member, members};
use crate::model::{self, Order, Style, fold_name};

/// What an event asks for. A row is plain JSON by now.
#[derive(Clone)]
pub enum Action {
    Put(Bytes),
    /// A row that lacks these columns.
    Complete(Bytes, Box<[String]>),
    /// A row in its database's own form, which lacks these columns.
    Direct(Box<[String]>),
    Patch,
    Delete,
    Truncate,
    Skip,
    /// `--where` leaves it out.
    Unwanted,
    Refuse(String),
}

impl Action {
    pub fn row(&self) -> Option<&Bytes> {
        match self {
            Self::Put(row) | Self::Complete(row, _) => Some(row),
            _ => None,
        }
    }
}

/// What a delete's `before` holds outside the replica identity.
const DUMMIES: [&[u8]; 5] = [b"0", b"0.0", b"\"\"", b"false", b"\"1970-01-01T00:00:00Z\""];

fn is_in_key(field: &str, key: &[String]) -> bool {
    key.iter().any(|name| name == field || fold_name(name) == fold_name(field))
}

/// Whether a `before` may be of a table whose replica identity is its key.
pub fn has_only_key(before: &[u8], key: &[String]) -> bool {
    const EMPTY: [&[u8]; 5] = [b"null", b"[]", b"{}", b"\"{}\"", b"\"AA==\""];
    let fields = members(before).unwrap_or_default();
    fields
        .iter()
        .all(|field| DUMMIES.contains(&field.value) || EMPTY.contains(&field.value) || is_in_key(&field.name, key))
}

/// The database sends an update, and no delete, when a key that is not its own changes.
pub fn abandoned_key(change: &ChangeEvent, names: &[String]) -> Option<ChangeEvent> {
    let Body::Replace(after, before) = &change.body else { return None };
    let (new, old) = (Values::as_they_are(after).ok()?, Values::as_they_are(before).ok()?);
    let pairs = names.iter().map(|name| new.get(name).zip(old.get(name))).collect::<Option<Vec<_>>>()?;
    let body = Body::Delete(Some(before.clone()));
    pairs.iter().any(|(new, old)| new.json != old.json).then(|| ChangeEvent {
        body,
        key_fields: None,
        is_implied: true,
        ..change.clone()
    })
}

/// Each event's key as a JSON object, if it has one.
#[derive(Default)]
pub struct Keys {
    text: Vec<u8>,
    ends: Vec<usize>,
}

impl Keys {
    pub fn iter(&self) -> impl Iterator<Item = Option<&[u8]>> + Clone {
        let starts = [&0].into_iter().chain(&self.ends);
        starts.zip(&self.ends).map(|(start, end)| Some(&self.text[*start..*end]).filter(|key| !key.is_empty()))
    }
}

/// Reads one table's events.
pub struct Reader<'a> {
    table: &'a Destination,
    pub converters: FieldConverters<'a>,
    /// The dropped fields that an event's rules read. They are dropped once its row is whole, and the others before.
    read: DropList,
    unread: DropList,
    /// The last route that was found to be the table's.
    mirrored: Option<&'a Arc<Route>>,
    /// For each of the key's columns, the other names that its field may have.
    aliases: Vec<Vec<String>>,
    /// For a database's own rows: the index and the quoted name of each of the key's fields.
    key_fields: Vec<(usize, Vec<u8>)>,
    key: Object,
    pub keys: Keys,
}

impl<'a> Reader<'a> {
    pub fn new(table: &'a Destination) -> Self {
        let options = &table.options;
        let read = if options.cdc == Cdc::Off { DropList::default() } else { options.rules.reads(&options.drop) };
        let unread = if read.is_empty() { options.drop.clone() } else { options.drop.without(&read) };
        let (key, keys) = Default::default();
        let aliases = table.keying.key.iter().map(|name| table.aliases_of(name)).collect();
        Self {
            table,
            converters: table.converters(),
            read,
            unread,
            mirrored: None,
            aliases,
            key_fields: Vec::new(),
            key,
            keys,
        }
    }

    /// Also adds to the keys.
    pub fn read(&mut self, change: &'a ChangeEvent) -> Action {
        let action = self.action(change).unwrap_or_else(Action::Refuse);
        self.keys.ends.push(self.keys.text.len());
        action
    }

    fn action(&mut self, change: &'a ChangeEvent) -> Result<Action, String> {
        let (table, keying, route) = (self.table, &self.table.keying, &change.route);
        let is_known = self.mirrored.is_some_and(|known| Arc::ptr_eq(known, route));
        let is_mirrored = || {
            (route.topic.is_some() && route.topic == keying.topic)
                || route.table.is_none()
                || keying.source.as_ref().is_none_or(|source| route.has_full_name(source))
        };
        let has_envelopes = matches!(keying.style, Some(Style::Enveloped | Style::Documents));
        match &change.body {
            Body::Bad(why) => Err(why.clone()),
            Body::Dropped => Ok(Action::Skip),
            Body::Direct(operation) if let Some(action) = Action::of_marker(*operation) => Ok(action),
            Body::Direct(_) if change.is_bson() => self.document(change, &[]),
            Body::Direct(operation) => self.tuple(change, *operation),
            Body::Truncate if change.order == Order::Exact => Ok(Action::Truncate),
            _ if let unwanted @ (Ok(false) | Err(_)) = change.is_wanted(&table.options) => {
                unwanted.map(|_| Action::Unwanted)
            }
            // It only follows a delete, or there is nothing to delete from.
            Body::Tombstone
                if has_envelopes || keying.key.is_empty() || (keying.style.is_none() && table.columns.is_empty()) =>
            {
                Ok(Action::Skip)
            }
            _ if has_envelopes && change.style == Some(Style::Flattened) => {
                Err("it has no \"op\", and the table's events do; send flattened events to a table of their own"
                    .to_owned())
            }
            _ if !is_known && table.options.cdc != Cdc::Off && !is_mirrored() => Err(format!(
                "it is a change to {}, and the table mirrors {}; put {{topic}}, or {{db}}, {{schema}} and {{table}}, in the table's path{}",
                route.full_name().unwrap_or_default(),
                keying.source.as_deref().unwrap_or_default(),
                match route.full_name().zip(keying.source.as_ref()).is_some_and(|(name, own)| name.starts_with(own)) {
                    true => ", or if it is a partition, set publish.via.partition.root=true on the connector",
                    false => "",
                }
            )),
            _ if !is_known
                && let Some((own, other)) = keying.server.as_ref().zip(route.server.as_ref())
                && own != other
                && !keying.key.iter().any(|name| name == PHYSICAL_TABLE) =>
            {
                Err(format!(
                    "it is from the server {other:?}, and the table mirrors {own:?}, whose keys and positions are its own; \
                 give each a table, as {{topic}} in the path does"
                ))
            }
            Body::Truncate if keying.merged => Err(format!(
                "it truncates only {}, which is one of several tables that are merged here; delete that one's older rows with another engine",
                route.full_name().unwrap_or_default()
            )),
            Body::Truncate => Ok(Action::Truncate),
            Body::Document(payload) => self.document(change, payload),
            _ => {
                self.mirrored = Some(route);
                self.row(change)
            }
        }
    }

    fn tuple(&mut self, change: &ChangeEvent, operation: model::Operation) -> Result<Action, String> {
        if let Some(relation) = change.relation().filter(|_| self.key_fields.is_empty()) {
            let named = |index: usize| (index, json::quote(&relation.fields[index].name));
            self.key_fields = self.table.key_fields(relation).into_iter().map(named).collect();
        }
        self.key.clear();
        let action = change.tuple_action(operation, &self.key_fields, &mut self.key)?;
        self.key.finish_into(&mut self.keys.text);
        Ok(action)
    }

    fn document(&mut self, change: &ChangeEvent, payload: &[u8]) -> Result<Action, String> {
        let table = self.table;
        if table.keying.key != [mongo::ID] {
            return Err("it is a MongoDB event, and the table's key is not _id; give it a table of its own".to_owned());
        }
        if let Some(action) = change.is_bson().then(|| change.document_action()).flatten() {
            self.keys.text.extend_from_slice(&mongo::key(&change.document_id(table)?));
            return Ok(action);
        }
        let event = mongo::read(payload, change.key_fields.as_ref().map(|(fields, _)| &fields[..]))?;
        let action = match event.operation {
            Operation::Replace(document) => {
                mongo::row_of_value(&event.id, document, table).map_or_else(Action::Refuse, Action::Put)
            }
            Operation::Patch(_) => Action::Patch,
            Operation::Delete => Action::Delete,
            Operation::Unusable(why) => Action::Refuse(why),
            Operation::Nothing => Action::Skip,
        };
        self.keys.text.extend_from_slice(&mongo::key(&mongo::key_text(&event.id, table)?));
        Ok(action)
    }

    fn row(&mut self, change: &ChangeEvent) -> Result<Action, String> {
        let Self { table, converters, read, unread, aliases, key, keys, .. } = self;
        let (options, names, mut filtered) = (&table.options, &table.keying.key, Vec::new());
        let (sent, verb) = match &change.body {
            Body::Row(row, verb) => (Some(row), Some(*verb)),
            Body::Replace(row, _) => (Some(row), Some(Verb::Update)),
            Body::Delete(before) => (before.as_ref(), None),
            _ => (None, None),
        };
        let converted = change.shape.as_ref().zip(sent).and_then(|(shape, sent)| {
            let readied =
                (shape.converts && !options.hash.is_empty()).then(|| options.hash.readied(sent, &[(sent, shape)]));
            shape.convert(readied.as_deref().unwrap_or(sent), &table.columns, &options.hash)
        });
        let converted = converted.map(Bytes::from);
        let sent = converted.as_ref().or(sent);
        let shaped = match sent.filter(|_| options.cdc == Cdc::Off && !options.rules.is_empty()) {
            Some(record) if let Some(shaped) = options.shape(record, &change.place())? => Some(shaped),
            Some(_) => return Ok(Action::Unwanted),
            None => None,
        };
        let sent = shaped.as_ref().or(sent);
        let text = sent.map_or(&b"{}"[..], |sent| unread.apply(sent, &mut filtered));
        let keep =
            || sent.filter(|_| options.drop.is_empty()).map_or_else(|| Bytes::copy_from_slice(text), Bytes::clone);
        if !options.is_keyed() {
            return Ok(Action::Put(if options.hash.is_empty() {
                keep()
            } else {
                options.hash.apply(text)?.into_owned().into()
            }));
        }
        if names.is_empty() {
            return Err(no_key(text, verb));
        }
        let mut values = |text, own, is_key| {
            let mut values = match options.cdc {
                Cdc::Debezium => converters.read(text, [change.shape.as_ref(), own], is_key),
                Cdc::Off => Values::as_they_are(text),
            };
            if let (Ok(values), false) = (&mut values, options.hash.is_empty()) {
                values.hash(&options.hash)?;
            }
            values
        };
        let mut row = values(text, None, false)?;
        if table.keying.is_keyless() {
            key.clear();
            return keyless::action(change, &row, read, key).inspect(|_| key.finish_into(&mut keys.text));
        }
        let in_message =
            change.key_fields.as_ref().and_then(|(fields, shape)| values(fields, shape.as_ref(), true).ok());
        let is_document = *names == [mongo::ID];
        if let Some(extra) = in_message.iter().flat_map(|fields| &fields.members).find(|field| {
            !is_in_key(&field.name(), names) && !aliases.iter().any(|names| is_in_key(&field.name(), names))
        }) && options.key.is_empty()
            && !is_document
        {
            let old = if let [only] = &names[..] { only } else { "OLD" };
            return Err(format!(
                "its key has {0:?}, and the table's is {names:?}; if that column was renamed, ingest and redrive with --rename {old}={0}; else mirror to a new table, or name the old key with --key",
                extra.name()
            ));
        }

        key.clear();
        for (name, aliases) in names.iter().zip(&*aliases) {
            let from_message = in_message
                .as_ref()
                .and_then(|fields| fields.get_any(name, aliases).or_else(|| fields.get("id").filter(|_| is_document)));
            let in_row = row.get_any(name, aliases);
            let value = match verb {
                Some(_) => in_row.or(from_message),
                None => {
                    from_message.or(in_row.filter(|value| in_message.is_none() || !DUMMIES.contains(&&*value.json)))
                }
            };
            match (value, &change.sent.key) {
                (Some(value), _) if matches!(value.json[0], b'{' | b'[') => {
                    return Err(format!("its key {name:?} is an object or an array; name plain columns with --key"));
                }
                (Some(value), _) if value.is_named(name) => key.push(value.quoted, &value.json),
                (Some(value), _) => key.push(&json::quote(name), &value.json),
                // A compacted topic's key is often the bare value.
                (None, Some(bare)) if change.is_tombstone() && change.key_fields.is_none() && names.len() == 1 => {
                    let value = json::quote(&json::string(bare).unwrap_or(String::from_utf8_lossy(bare)));
                    key.push(&json::quote(name), &options.hash.field(name, &value, false)?.unwrap_or(value));
                }
                (None, _) if verb.is_some() => {
                    return Err(format!(
                        "its key {name:?} is missing or null; check --key, or pass --rename OLD=NEW if it was renamed"
                    ));
                }
                (None, _) => {
                    return Err(format!(
                        "the delete has {name:?} neither in its key nor in \"before\"; give the table a replica identity that has it"
                    ));
                }
            }
            if let (None, Some(value), Some(_)) = (in_row, from_message, verb) {
                if fold_name(&value.name()) != fold_name(name) {
                    return Err(format!("its key {name:?} is missing or null; check --key"));
                }
                row.add(value);
                row.missing.retain(|missing| fold_name(missing) != fold_name(name));
            }
        }
        let text = || row.rewritten().unwrap_or_else(keep);
        let is_lacking = |(name, aliases): &(&String, &Vec<String>)| {
            in_message.as_ref().map_or(verb.is_some(), |fields| fields.get_any(name, aliases).is_none())
        };
        let lacking = names.iter().zip(&*aliases).find(is_lacking).filter(|_| table.expects_key(change));
        let action = match (verb, &row.fault) {
            _ if let Some((name, _)) = lacking => Action::Refuse(lost_key(name)),
            (None, _) => Action::Delete,
            (_, Some(fault)) => Action::Refuse(fault.clone()),
            // With nothing named as missing, the row is read again.
            _ if change.order == Order::Exact && row.missing.iter().any(|name| read.touches(name)) => {
                Action::Complete(text(), Box::default())
            }
            _ if let Some(name) = row.missing.iter().find(|name| read.touches(name)) => Action::Refuse(format!(
                "it leaves out the unchanged value of {name:?}, which an expression reads and --drop keeps out of the table; \
             use REPLICA IDENTITY FULL, and update the row again"
            )),
            _ if !read.is_empty() && change.is_redriven && sent.is_some_and(|sent| !read.is_in(sent)) => {
                Action::Refuse(format!(
                    "an expression reads {:?}, which --drop kept out of the letter; update the row in the database, or redrive \
             with expressions that do without",
                    read.spelled()
                ))
            }
            (Some(_), _) if row.missing.is_empty() => Action::Put(text()),
            (Some(_), _) => Action::Complete(text(), row.missing.clone().into()),
        };
        key.finish_into(&mut keys.text);
        Ok(action)
    }
}

pub fn lost_key(name: &str) -> String {
    format!(
        "its message key no longer has {name:?}, so the primary key was changed or dropped, and rows may share a key; \
         mirror to a new table, or name the old key with --key if that is still unique"
    )
}

fn no_key(text: &[u8], verb: Option<Verb>) -> String {
    match members(text).is_ok_and(|fields| member(&fields, "topic").is_some() && fields.len() <= 8) {
        true => "the event has no key; it looks like a line with a topic, a key and a value, so pass --envelope keyed"
            .to_owned(),
        false => format!(
            "the event has no key; name the key's columns with --key, or give the table a primary key{}",
            if verb.is_none() { " or a replica identity" } else { "" }
        ),
    }
}
