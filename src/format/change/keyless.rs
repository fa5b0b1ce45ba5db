//! The events of a database table that has no key. A row is known by the hash of its values.

use std::borrow::Cow;

use xxhash_rust::xxh3::Xxh3;

use super::values::Values;
use super::{Action, Body, ChangeEvent, Verb};
use crate::format::DropList;
use crate::json::{Object, members, quote};
use crate::model::ROW_HASH;

/// An update removes a row, and adds one.
pub fn removal(change: &ChangeEvent) -> Option<ChangeEvent> {
    let Body::Replace(_, before) = &change.body else { return None };
    Some(ChangeEvent { body: Body::Delete(Some(before.clone())), is_implied: true, ..change.clone() })
}

/// Adds the row's hash to `key`.
pub fn action(change: &ChangeEvent, row: &Values, drop: &DropList, key: &mut Object) -> Result<Action, String> {
    if matches!(change.body, Body::Row(_, Verb::Update) | Body::Delete(None)) || !row.missing.is_empty() {
        return Err("the event has no key and no whole \"before\", so its row cannot be told; give the table REPLICA \
                    IDENTITY FULL, or a primary key and a new mirror"
            .to_owned());
    }
    row.fault.clone().map_or(Ok(()), Err)?;
    let (mut plain, mut hashed) = (Object::default(), Object::default());
    for value in row.members.iter().filter(|value| !value.is_named(ROW_HASH)) {
        plain.push(value.quoted, &value.json);
        // A number keeps its hash when its type widens. A decimal has been put in quotes, and text has come in them.
        let is_number = matches!(value.json, Cow::Owned(_)) || !value.json.starts_with(b"\"");
        let digits = match &value.json {
            json if is_number && json.contains(&b'.') && json.iter().all(|byte| b"\"-.0123456789".contains(byte)) => {
                Some(quote(String::from_utf8_lossy(json).trim_matches('"').trim_end_matches('0').trim_end_matches('.')))
            }
            _ => None,
        };
        hashed.push(value.quoted, digits.as_deref().unwrap_or(&value.json));
    }
    let hashed = hashed.finish();
    let hashed = drop.try_apply(&hashed)?;
    let (mut fields, mut hasher) = (members(&hashed)?, Xxh3::new());
    fields.sort_by(|a, b| a.name.cmp(&b.name));
    // A column that is added is null in the rows that were there.
    for field in fields.iter().filter(|field| field.value != b"null") {
        let value = field.value.strip_prefix(b"\"").and_then(|text| text.strip_suffix(b"\"")).unwrap_or(field.value);
        [field.name.as_bytes(), b"\0", value, b"\0"].into_iter().for_each(|bytes| hasher.update(bytes));
    }
    let (name, hash) = (quote(ROW_HASH), quote(&format!("{:032x}", hasher.digest128())));
    key.push(&name, &hash);
    plain.push(&name, &hash);
    Ok(if matches!(change.body, Body::Delete(_)) { Action::Delete } else { Action::Put(plain.finish()) })
}
