//! Takes dropped fields out of a Kafka Connect schema block. A field's default is one of its values,
//! and its entry would give a redrive an empty column.

use serde_json::Value;

use super::DropList;
use super::paths::{Naming, enter};

/// `None` if the block describes none of the fields.
pub fn prune(block: &[u8], drop: &DropList) -> Option<Vec<u8>> {
    let whole: Value = serde_json::from_slice(block).ok()?;
    let (mut pruned, paths) = (whole.clone(), drop.paths().collect::<Vec<_>>());
    let has = |name: &str| whole["fields"].as_array().into_iter().flatten().any(|field| field["field"] == name);
    match pruned.get_mut("fields").and_then(Value::as_array_mut).filter(|_| has("op") && has("after")) {
        Some(fields) => fields
            .iter_mut()
            .filter(|field| field["field"] == "before" || field["field"] == "after")
            .for_each(|row| prune_type(row, &paths)),
        None => prune_type(&mut pruned, &paths),
    }
    (pruned != whole).then(|| pruned.to_string().into_bytes())
}

fn prune_type(schema: &mut Value, paths: &[&[String]]) {
    let Some(schema) = schema.as_object_mut().filter(|_| !paths.is_empty()) else { return };
    schema.shift_remove("default");
    if let Some(items) = schema.get_mut("items") {
        prune_type(items, paths);
    }
    if let Some(fields) = schema.get_mut("fields").and_then(Value::as_array_mut) {
        fields.retain_mut(|field| {
            let inner = enter(paths.iter().copied(), field["field"].as_str().unwrap_or_default(), Naming::Plain);
            inner.map(|inner| prune_type(field, &inner)).is_some()
        });
    }
}
