//! MongoDB's events, and the rows that its documents become.

mod extended;
mod patch;

use bytes::Bytes;
use serde_json::{Map, Value};

use self::extended::{canonical, id_text, plain};
use self::patch::Patch;
use crate::format::DropList;
use crate::json::{Object, member, members, quote, string, unquoted};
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
pub fn key(id: &Value) -> Bytes {
    let mut key = Object::default();
    key.push(&quote(ID), &quote(&id_text(id)));
    key.finish()
}

/// The columns whose types a document's JSON would not show.
pub fn columns(row: &[u8]) -> Vec<Column> {
    let is_special = |needle: &str| memchr::memmem::find(row, needle.as_bytes()).is_some();
    let document =
        ["$binary", "\"NaN\"", "Infinity\""].into_iter().any(is_special).then(|| document_in(row).ok()).flatten();
    let special = |(name, value): (&String, &Value)| {
        let kind = value.get("$binary").map(|_| Type::Binary).or(value.get("$numberDouble").map(|_| Type::Double));
        Some(Column::of_field(name, kind?))
    };
    document.iter().flat_map(Value::as_object).flatten().filter_map(special).collect()
}

/// The row for a canonical document.
pub fn row(id: &Value, mut document: Value, drop: &DropList) -> Bytes {
    if let Some(fields) = document.as_object_mut().filter(|fields| !fields.contains_key(ID)) {
        fields.shift_insert(0, ID.to_owned(), id.clone());
    }
    drop.apply_to_document(&mut document);
    let mut row = Object::default();
    row.push(&quote(ID), &quote(&id_text(id)));
    let is_ours = |name: &str| name.starts_with(['_', ' ', '.']) && [ID, DOCUMENT].contains(&fold_name(name).as_str());
    for (name, value) in document.as_object().into_iter().flatten().filter(|(name, _)| !is_ours(name)) {
        row.push(&quote(name), plain(value).to_string().as_bytes());
    }
    row.push(&quote(DOCUMENT), &quote(&document.to_string()));
    row.finish()
}

/// The row for a document that MongoDB itself has given.
pub fn looked_up(document: &Value, drop: &DropList) -> Bytes {
    let document = canonical(document.clone());
    row(&document[ID].clone(), document, drop)
}

fn document_in(row: &[u8]) -> Result<Value, String> {
    let document = member(&members(row)?, DOCUMENT).and_then(string).and_then(|text| serde_json::from_str(&text).ok());
    document.filter(Value::is_object).map(canonical).ok_or_else(|| format!("its row has no {DOCUMENT}"))
}

/// `None` if the earlier row holds no document, as one that another engine wrote does not.
pub fn patched(event: Event, earlier: &[u8], drop: &DropList) -> Result<Option<Bytes>, String> {
    let (Ok(mut document), Operation::Patch(patch)) = (document_in(earlier), event.operation) else { return Ok(None) };
    patch.apply(&mut document)?;
    Ok(Some(row(&event.id, document, drop)))
}
