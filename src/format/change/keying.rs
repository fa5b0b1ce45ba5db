//! Chooses a table's key, and the style of its changes.

use std::sync::Arc;

use super::{Body, ChangeEvent, Destination, Events, mongo};
use crate::format::Cdc;
use crate::json::{member, members};
use crate::model::{Keying, ROW_HASH, Style, column_name, fold_name, fold_names};
use crate::schema::Rename;

/// The field that Debezium's topic router adds to the keys of the tables that it merges.
pub const PHYSICAL_TABLE: &str = "__dbz__physicalTableIdentifier";

/// The names in the message's key.
fn message_key(change: &ChangeEvent) -> Option<Vec<String>> {
    let fields = members(&change.key_fields.as_ref()?.0).ok().filter(|fields| !fields.is_empty())?;
    // A flattened MongoDB document's `_id` is `id` in its key.
    if let ([only], Body::Row(row, _), Some(Style::Flattened)) = (&fields[..], &change.body, change.style)
        && only.name == "id"
        && members(row).is_ok_and(|row| member(&row, mongo::ID) == Some(only.value))
    {
        return Some(vec![mongo::ID.to_owned()]);
    }
    Some(fields.iter().map(|field| column_name(&field.name)).collect())
}

/// What the table has recorded, completed from the options and the first changes.
pub fn keying(changes: &Events, table: &Destination) -> Keying {
    let (mut keying, options) = (table.keying.clone(), &table.options);
    // Any object passes for a flattened event, so one of those never overrules an envelope.
    let has_envelope = |style: &Style| matches!(style, Style::Enveloped | Style::Documents);
    let styles = || changes.iter().filter_map(|change| change.style);
    keying.style = keying.style.into_iter().chain(styles()).find(has_envelope).or(styles().next()).or(keying.style);
    let mut own = changes.iter().filter(|change| change.style == keying.style && change.style.is_some());
    if let Some(change) = own.clone().find(|change| change.is_event()).filter(|_| keying.source.is_none()) {
        (keying.source, keying.topic) = (change.route.full_name(), change.route.topic.clone());
    }
    let given = (!options.key.is_empty()).then(|| options.key.clone());
    if keying.key.is_empty() || (table.columns.is_empty() && given.is_some()) {
        let tombstones =
            || changes.iter().filter(|change| change.is_tombstone() && !table.columns.is_empty()).find_map(message_key);
        let is_row = |change: &&ChangeEvent| !matches!(change.body, Body::Truncate | Body::Bad(_));
        let is_keyless = keying.style == Some(Style::Enveloped)
            && table.columns.is_empty()
            && own.clone().find(is_row).is_some_and(|change| change.is_keyless);
        let mut sent = || own.find_map(message_key).or_else(tombstones).filter(|_| options.cdc != Cdc::Off);
        keying.key = match keying.style {
            Some(Style::Documents) => Some(vec![mongo::ID.to_owned()]),
            // One key for many tables is for those that have none of their own.
            _ if table.shares_options && !options.has_own_key => sent().or(given),
            _ => given.or_else(sent),
        }
        .or(is_keyless.then(|| vec![ROW_HASH.to_owned()]))
        .unwrap_or_default();
        // A new table has its key's new names from the start.
        for name in keying.key.iter_mut().filter(|_| table.columns.is_empty()) {
            let is_old = |rename: &&Rename| matches!(&rename.old[..], [old] if fold_name(old) == fold_name(name));
            if let Some(rename) = options.renames.iter().find(is_old) {
                name.clone_from(&rename.new);
            }
        }
    }

    let is_on_topic = |change: &&ChangeEvent| change.route.topic.is_some() && change.route.topic == keying.topic;
    let events = || changes.iter().filter(|change| change.is_event() && change.style == keying.style);
    let mut own =
        events().filter(|change| is_on_topic(change) || change.route.topic.is_none() || keying.topic.is_none());
    let server = keying.server.clone().or_else(|| own.find_map(|change| change.route.server.clone()));
    let mut routes: Vec<_> = events().filter(is_on_topic).map(|change| &change.route).collect();
    routes.dedup_by(|a, b| Arc::ptr_eq(a, b));
    let merged = keying.merged
        || routes.iter().any(|route| route.full_name() != keying.source)
        || (!table.shares_options && keying.key.iter().any(|name| name == PHYSICAL_TABLE));
    let is_same = |names: Vec<String>| fold_names(&names) == fold_names(&keying.key);
    let sent =
        keying.sent || (keying.style == Some(Style::Enveloped) && events().find_map(message_key).is_some_and(is_same));
    let whole_ids = keying.whole_ids || (keying.style == Some(Style::Documents) && table.columns.is_empty());
    Keying { server, merged, sent, whole_ids, ..keying }
}
