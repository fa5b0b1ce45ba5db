//! MongoDB's events, and the rows that its documents become.

mod extended;
mod patch;

use std::borrow::Cow;
use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;
use serde_json::{Map, Value};

use self::extended::write_plain;
pub use self::extended::{canonical, id_text, plain};
pub use self::patch::Patch;
use super::Destination;
use crate::format::{Hashing, Options};
use crate::json::{Object, member, members, quote, spell, string, unquoted};
use crate::model::{Column, Type, fold_name};

pub const ID: &str = "_id";
pub const DOCUMENT: &str = "_document";

pub enum Operation {
    Replace(Value),
    Patch(Patch),
    Delete,
    Unusable(String),
    /// An update whose document was gone by the time that the connector looked it up.
    Nothing,
}

pub struct Event {
    /// In canonical form.
    pub id: Value,
    pub operation: Operation,
}

/// A document that is sent as JSON inside a string.
fn inner(holder: &Value, name: &str) -> Result<Option<Map<String, Value>>, String> {
    match &holder[name] {
        Value::Null => Ok(None),
        Value::Object(fields) => Ok(Some(fields.clone())),
        other => serde_json::from_str(other.as_str().unwrap_or_default()).map_err(|error| {
            format!("its {name:?} is not a JSON document ({}); check the connector's transforms", unquoted(&error))
        }),
    }
}

pub fn read(payload: &[u8], key: Option<&[u8]>) -> Result<Event, String> {
    let fields = members(payload)?;
    let wanted = |name: &str| ["op", "before", "after", "filter", "patch", "updateDescription"].contains(&name);
    let parsed = fields.iter().filter(|field| wanted(&field.name));
    let parsed = parsed.map(|field| Ok((field.name.to_string(), serde_json::from_slice::<Value>(field.value)?)));
    let event: Value = parsed.collect::<serde_json::Result<_>>().map_err(|error| error.to_string())?;

    let (after, patch) = (inner(&event, "after")?, inner(&event, "patch")?);
    let id_in = |name| inner(&event, name).ok()??.remove(ID);
    let in_key = || serde_json::from_str(&string(member(&members(key?).ok()?, "id")?)?).ok();
    let id = after.as_ref().and_then(|after| after.get(ID).cloned()).or_else(in_key);
    let id = id.or_else(|| id_in("filter")).or_else(|| id_in("before")).or_else(|| id_in("patch")).ok_or(
        "a MongoDB delete or partial update has its _id only in the message's key, and this has none; \
         use a source that keeps keys (SQS does not), or a capture mode with pre-images",
    )?;
    let patched_by = |patch: Result<Patch, String>| patch.map_or_else(Operation::Unusable, Operation::Patch);
    let operation = match (after, patch) {
        _ if event["op"] == "d" => Operation::Delete,
        (None, Some(patch)) if patch.keys().any(|name| name.starts_with('$')) => patched_by(Patch::of_operators(patch)),
        (Some(whole), _) | (None, Some(whole)) => Operation::Replace(canonical(Value::Object(whole))),
        _ if event["updateDescription"].is_object() => patched_by(Patch::of_description(&event["updateDescription"])),
        _ => Operation::Nothing,
    };
    Ok(Event { id: canonical(id), operation })
}

/// A row's key, as JSON.
pub fn key(id: &str) -> Bytes {
    let mut key = Object::default();
    key.push(b"\"_id\"", &quote(id));
    key.finish()
}

/// The columns whose types a document's JSON would not show.
pub fn columns(row: &[u8]) -> Vec<Column> {
    static SIGNS: LazyLock<[Finder; 3]> = LazyLock::new(|| ["$binary", "\"NaN\"", "Infinity\""].map(Finder::new));
    let document = SIGNS.iter().any(|sign| sign.find(row).is_some()).then(|| document_in(row)).flatten();
    let document = document.and_then(|json| serde_json::from_str::<Value>(&json).ok());
    let special = |(name, value): (&String, &Value)| {
        let kind = value.get("$binary").map(|_| Type::Binary).or(value.get("$numberDouble").map(|_| Type::Double));
        Some(Column::of_field(name, kind?))
    };
    document.iter().flat_map(Value::as_object).flatten().filter_map(special).collect()
}

/// The row for a canonical document.
pub fn row_of_value(id: &Value, mut document: Value, table: &Destination) -> Result<Bytes, String> {
    if let Some(fields) = document.as_object_mut().filter(|fields| !fields.contains_key(ID)) {
        fields.shift_insert(0, ID.to_owned(), id.clone());
    }
    table.options.drop.apply_to_document(&mut document);
    let (hashing, mut text) = (&table.options.hash, Bytes::from(document.to_string()));
    if !hashing.is_empty() {
        let mut hashed = Object::default();
        for field in members(&text)? {
            hashed
                .push(field.quoted, hashing.field(&field.name, field.value, false)?.as_deref().unwrap_or(field.value));
        }
        text = hashed.finish();
    }
    row(&key_text(id, table)?, &text)
}

/// The `_id` column's text for a canonical id.
pub fn key_text(id: &Value, table: &Destination) -> Result<String, String> {
    let (hashing, whole_ids) = (&table.options.hash, table.keying.whole_ids);
    if !hashing.touches(ID) {
        return Ok(id_text(id, whole_ids));
    }
    // Only a string has quotes, so that ids of different types stay apart.
    if let Some((hash, is_text)) = hashing.id(id) {
        return Ok(if is_text { format!("\"{hash}\"") } else { hash });
    }
    let hashed =
        hashing.field(ID, id.to_string().as_bytes(), false)?.and_then(|json| serde_json::from_slice(&json).ok());
    Ok(id_text(hashed.as_ref().unwrap_or(id), whole_ids))
}

/// A message's key for a dead letter, if its id is hashed.
pub fn tagged_key(key: &[u8], hashing: &Hashing) -> Option<Vec<u8>> {
    let id = string(member(&members(key).ok()?, "id")?)?;
    let tagged = hashing.field(ID, id.trim().as_bytes(), true).ok()?.unwrap_or(id.as_bytes().to_vec());
    Some([b"{\"id\":", &quote(&String::from_utf8_lossy(&tagged))[..], b"}"].concat())
}

/// The row for a document's compact canonical JSON, from which nothing is to be dropped.
pub fn row(id: &str, document: &[u8]) -> Result<Bytes, String> {
    let mut row = Vec::with_capacity(document.len() * 9 / 4 + 64);
    row.extend(b"{\"_id\":");
    spell(id, &mut row);
    let is_ours = |name: &str| {
        name == ID || (name.starts_with(['_', ' ', '.']) && [ID, DOCUMENT].contains(&fold_name(name).as_str()))
    };
    for field in members(document)?.iter().filter(|field| !is_ours(&field.name)) {
        row.push(b',');
        row.extend_from_slice(field.quoted);
        row.push(b':');
        write_plain(field.value, &mut row);
    }
    row.extend(b",\"_document\":\"");
    // Compact JSON has no other character that needs an escape.
    for byte in document {
        if matches!(byte, b'"' | b'\\') {
            row.push(b'\\');
        }
        row.push(*byte);
    }
    row.extend(b"\"}");
    Ok(row.into())
}

/// The row for a document that MongoDB itself has given.
pub fn looked_up(document: &Value, table: &Destination) -> Result<Bytes, String> {
    let document = canonical(document.clone());
    row_of_value(&document[ID].clone(), document, table)
}

pub fn document_in(row: &[u8]) -> Option<Cow<'_, str>> {
    string(member(&members(row).ok()?, DOCUMENT)?)
}

/// The row for a stored document after an update. `None` if its database must be asked.
pub fn patched(
    id: &str,
    (mut patch, is_exact): (Patch, bool),
    stored: &str,
    options: &Options,
) -> Result<Option<Bytes>, String> {
    let drop = &options.drop;
    patch.hash(&options.hash)?;
    let is_as_written =
        stored.starts_with("{\"_id\":") && !stored.starts_with("{\"_id\": ") && !stored.contains(['\n', '\t', '\r']);
    let stored = match is_as_written {
        true => Cow::Borrowed(stored),
        false => match serde_json::from_str(stored).ok().filter(Value::is_object) {
            Some(edited) => canonical(edited).to_string().into(),
            None => return Ok(None),
        },
    };
    let Some(mut document) = patch.apply(stored.as_bytes(), is_exact)? else { return Ok(None) };
    if !drop.is_empty() {
        let mut value = serde_json::from_slice(&document).map_err(|error| unquoted(&error))?;
        drop.apply_to_document(&mut value);
        document = value.to_string().into_bytes();
    }
    row(id, &document).map(Some)
}
