//! Applies a partial update to a document.
//!
//! A connector that restarts sends updates again, and they meet a document that is ahead of them.
//! So a path is made to fit rather than refused: the rest of the replay puts the document right.

use serde_json::{Map, Value};

use super::extended::{canonical, is_document, keep_long};
use super::inner;

/// MongoDB's own limits.
const MAX_DEPTH: usize = 100;
const MAX_PADDING: usize = 1_500_000;

#[derive(Default)]
pub struct Patch {
    truncated: Vec<(String, usize)>,
    removed: Vec<String>,
    updated: Map<String, Value>,
}

impl Patch {
    pub fn of_description(description: &Value) -> Result<Self, String> {
        let list = |name: &str| description[name].as_array().into_iter().flatten();
        let truncation = |item: &Value| {
            let size = item["size"].as_u64().or(item["newSize"].as_u64())?;
            Some((item["field"].as_str()?.to_owned(), size as usize))
        };
        Ok(Self {
            truncated: list("truncatedArrays").filter_map(truncation).collect(),
            removed: list("removedFields").filter_map(|path| Some(path.as_str()?.to_owned())).collect(),
            updated: inner(description, "updatedFields")?.unwrap_or_default(),
        })
    }

    /// From the oplog's `$set` and `$unset`.
    pub fn of_operators(operators: Map<String, Value>) -> Result<Self, String> {
        let mut patch = Self::default();
        for (operator, fields) in operators {
            match (operator.as_str(), fields) {
                ("$set", Value::Object(fields)) => patch.updated = fields,
                ("$unset", Value::Object(fields)) => patch.removed = fields.into_iter().map(|(path, _)| path).collect(),
                ("$v", _) => {}
                _ => {
                    return Err(format!(
                        "its patch has {operator:?}, which cannot be applied; use a change_streams capture mode"
                    ));
                }
            }
        }
        Ok(patch)
    }

    pub fn apply(self, document: &mut Value) -> Result<(), String> {
        for (path, size) in self.truncated {
            if let Some(Value::Array(items)) = path.split('.').try_fold(&mut *document, child) {
                items.truncate(size);
            }
        }
        for path in self.removed {
            let mut steps = path.split('.');
            let last = steps.next_back().unwrap_or_default();
            match steps.try_fold(&mut *document, child) {
                Some(Value::Object(fields)) => drop(fields.shift_remove(last)),
                Some(array) => child(array, last).into_iter().for_each(|item| *item = Value::Null),
                None => {}
            }
        }
        let mut padding = MAX_PADDING;
        for (path, value) in self.updated {
            let place = (path.split('.').count() <= MAX_DEPTH).then(|| {
                path.split('.').try_fold(&mut *document, |parent, step| make_child(parent, step, &mut padding))
            });
            let place = place.flatten().ok_or("it updates a path that no MongoDB document can have")?;
            let mut value = canonical(value);
            keep_long(place, &mut value);
            *place = value;
        }
        Ok(())
    }
}

/// A number is an index only where an array is stored.
fn child<'a>(parent: &'a mut Value, step: &str) -> Option<&'a mut Value> {
    match parent {
        Value::Array(items) => items.get_mut(step.parse::<usize>().ok()?),
        _ if is_document(parent) => parent.get_mut(step),
        _ => None,
    }
}

fn make_child<'a>(parent: &'a mut Value, step: &str, padding: &mut usize) -> Option<&'a mut Value> {
    if let Some(index) = step.parse::<usize>().ok().filter(|_| parent.is_array()) {
        let items = parent.as_array_mut()?;
        *padding = padding.checked_sub(index.saturating_sub(items.len()))?;
        items.resize(items.len().max(index + 1), Value::Null);
        return items.get_mut(index);
    }
    if !is_document(parent) {
        *parent = Value::Object(Map::new());
    }
    Some(parent.as_object_mut()?.entry(step).or_insert(Value::Null))
}
