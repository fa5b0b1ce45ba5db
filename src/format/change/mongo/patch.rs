//! Applies a partial update to a document's canonical JSON. Only what lies on its paths is taken apart.
//!
//! A connector that restarts sends updates again, and they meet a document that is ahead of them.
//! So a path is made to fit rather than refused: the rest of the replay puts the document right.

use std::borrow::Cow;

use bson::{RawBsonRef, RawDocument};
use indexmap::IndexMap;
use serde_json::{Map, Value};

use super::extended::{as_long, canonical, is_document};
use super::inner;
use crate::format::Hashing;
use crate::format::bson::{self as raw, MAX_DEPTH};
use crate::json::{items, members, spell};

/// MongoDB's own limit.
const MAX_PADDING: usize = 1_500_000;

/// The names and indices that lead to a value.
type Path = Vec<String>;

#[derive(Default)]
pub struct Patch {
    truncated: Vec<(Path, usize)>,
    removed: Vec<Path>,
    /// Each with its canonical JSON.
    updated: Vec<(Path, Vec<u8>)>,
}

fn dotted(path: &str) -> Path {
    path.split('.').map(str::to_owned).collect()
}

fn updates(fields: Map<String, Value>, steps: impl Fn(&str) -> Path) -> Vec<(Path, Vec<u8>)> {
    fields.into_iter().map(|(path, value)| (steps(&path), canonical(value).to_string().into_bytes())).collect()
}

impl Patch {
    /// From Debezium's `updateDescription`.
    pub fn of_description(description: &Value) -> Result<Self, String> {
        let list = |name: &str| description[name].as_array().into_iter().flatten();
        let steps = |path: &str| match description["disambiguatedPaths"][path].as_array() {
            Some(steps) => steps.iter().map(|step| step.as_str().map_or(step.to_string(), str::to_owned)).collect(),
            None => dotted(path),
        };
        let truncation = |item: &Value| {
            let size = item["size"].as_u64().or(item["newSize"].as_u64())?;
            Some((steps(item["field"].as_str()?), size as usize))
        };
        Ok(Self {
            truncated: list("truncatedArrays").filter_map(truncation).collect(),
            removed: list("removedFields").filter_map(|path| Some(steps(path.as_str()?))).collect(),
            updated: updates(inner(description, "updatedFields")?.unwrap_or_default(), steps),
        })
    }

    /// From MongoDB's own `updateDescription`. `None` if that is damaged.
    pub fn of_bson(description: &RawDocument) -> Option<Self> {
        let number = |value: RawBsonRef| value.as_i32().map(i64::from).or(value.as_i64());
        let spelled = description.get_document("disambiguatedPaths").ok();
        let steps = |path: &str| match spelled.and_then(|all| all.get(path).ok()??.as_array()) {
            Some(steps) => {
                let step =
                    |step: RawBsonRef| step.as_str().map(str::to_owned).or(number(step).map(|it| it.to_string()));
                steps.into_iter().map(|it| step(it.ok()?)).collect()
            }
            None => Some(dotted(path)),
        };
        let mut patch = Self::default();
        for element in description {
            let (name, value) = element.ok()?;
            match (name.as_str(), value) {
                ("updatedFields", RawBsonRef::Document(fields)) => {
                    for field in fields {
                        let (path, value) = field.ok()?;
                        patch.updated.push((steps(path.as_str())?, raw::canonical(value).ok()?));
                    }
                }
                ("removedFields", RawBsonRef::Array(paths)) => {
                    patch.removed = paths.into_iter().map(|path| steps(path.ok()?.as_str()?)).collect::<Option<_>>()?;
                }
                ("truncatedArrays", RawBsonRef::Array(arrays)) => {
                    for array in arrays {
                        let array = array.ok()?.as_document()?;
                        let size = number(array.get("newSize").ok()??)?;
                        patch.truncated.push((steps(array.get_str("field").ok()?)?, size as usize));
                    }
                }
                _ => {}
            }
        }
        Some(patch)
    }

    /// From the oplog's `$set` and `$unset`.
    pub fn of_operators(operators: Map<String, Value>) -> Result<Self, String> {
        let mut patch = Self::default();
        for (operator, fields) in operators {
            match (operator.as_str(), fields) {
                ("$set", Value::Object(fields)) => patch.updated = updates(fields, dotted),
                ("$unset", Value::Object(fields)) => patch.removed = fields.keys().map(|path| dotted(path)).collect(),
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

    pub fn hash(&mut self, hashing: &Hashing) -> Result<(), String> {
        for (path, value) in self.updated.iter_mut().filter(|_| !hashing.is_empty()) {
            hashing.field(&path.join("."), value, false)?.into_iter().for_each(|hashed| *value = hashed);
        }
        Ok(())
    }

    /// A number `is_exact` if its type is known. `None` if the update could mean two of the document's fields.
    pub fn apply(&self, document: &[u8], is_exact: bool) -> Result<Option<Vec<u8>>, String> {
        let (mut root, mut padding) = (Node::Text(document.into()), MAX_PADDING);
        let paths =
            self.truncated.iter().map(|it| &it.0).chain(&self.removed).chain(self.updated.iter().map(|it| &it.0));
        if paths.clone().any(|path| path.is_empty() || path.len() > MAX_DEPTH) {
            return Err(NO_SUCH_PATH.to_owned());
        }
        if paths.filter(|path| path.iter().any(|step| step.contains('.'))).any(|path| root.has_namesake(path)) {
            return Ok(None);
        }
        for (path, size) in &self.truncated {
            if let Some(Node::Array(items)) = root.find(path).map(Node::open) {
                items.truncate(*size);
            }
        }
        for (last, path) in self.removed.iter().filter_map(|path| path.split_last()) {
            match root.find(path).map(Node::open) {
                Some(Node::Object(fields)) => drop(fields.shift_remove(last.as_str())),
                Some(array) => array.child(last).into_iter().for_each(|item| *item = Node::NULL),
                None => {}
            }
        }
        for (path, value) in &self.updated {
            let place = path.iter().try_fold(&mut root, |parent, step| parent.make_child(step, &mut padding));
            let place = place.ok_or(NO_SUCH_PATH)?;
            let long = if let (Node::Text(old), false) = (&place, is_exact) { as_long(old, value) } else { None };
            *place = Node::Text(long.map_or(value.into(), Cow::Owned));
        }
        let mut patched = Vec::with_capacity(document.len() + 64);
        root.write(&mut patched);
        Ok(Some(patched))
    }
}

const NO_SUCH_PATH: &str = "it updates a path that no MongoDB document can have";

enum Node<'a> {
    Text(Cow<'a, [u8]>),
    Object(IndexMap<Cow<'a, str>, Node<'a>, foldhash::fast::RandomState>),
    Array(Vec<Node<'a>>),
}

impl<'a> Node<'a> {
    const NULL: Self = Self::Text(Cow::Borrowed(b"null"));

    /// Takes it apart by one level, if it is a document or an array.
    fn open(&mut self) -> &mut Self {
        if let Self::Text(Cow::Borrowed(json)) = *self {
            if let Some(fields) = is_document(json).then(|| members(json).ok()).flatten() {
                *self = Self::Object(fields.into_iter().map(|it| (it.name, Self::Text(it.value.into()))).collect());
            } else if let Some(items) = items(json) {
                *self = Self::Array(items.into_iter().map(|item| Self::Text(item.into())).collect());
            }
        }
        self
    }

    /// A number is an index only where an array is stored.
    fn child(&mut self, step: &str) -> Option<&mut Self> {
        match self.open() {
            Self::Array(items) => items.get_mut(step.parse::<usize>().ok()?),
            Self::Object(fields) => fields.get_mut(step),
            Self::Text(_) => None,
        }
    }

    fn find(&mut self, path: &[String]) -> Option<&mut Self> {
        path.iter().try_fold(self, |parent, step| parent.child(step))
    }

    /// An event spells the field `a.b` and the field `b` of `a` alike, and disambiguates only one if it has both.
    fn has_namesake(&mut self, path: &[String]) -> bool {
        let leads_into = |short: &str, long: &str| long.strip_prefix(short).is_some_and(|rest| rest.starts_with('.'));
        (0..path.len()).any(|depth| match self.find(&path[..depth]).map(Node::open) {
            Some(Self::Object(fields)) => {
                fields.keys().any(|name| leads_into(name, &path[depth]) || leads_into(&path[depth], name))
            }
            _ => false,
        })
    }

    fn make_child(&mut self, step: &'a str, padding: &mut usize) -> Option<&mut Self> {
        let index = step.parse::<usize>().ok();
        if !matches!((self.open(), index), (Self::Object(_), _) | (Self::Array(_), Some(_))) {
            *self = Self::Object(IndexMap::default());
        }
        match self {
            Self::Array(items) => {
                *padding = padding.checked_sub(index?.saturating_sub(items.len()))?;
                items.resize_with(items.len().max(index? + 1), || Self::NULL);
                items.get_mut(index?)
            }
            Self::Object(fields) => Some(fields.entry(step.into()).or_insert(Self::NULL)),
            Self::Text(_) => None,
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        let closer = match self {
            Self::Text(json) => return out.extend_from_slice(json),
            Self::Object(fields) => {
                out.push(b'{');
                for (name, value) in fields {
                    spell(name, out);
                    out.push(b':');
                    value.write(out);
                    out.push(b',');
                }
                b'}'
            }
            Self::Array(items) => {
                out.push(b'[');
                for item in items {
                    item.write(out);
                    out.push(b',');
                }
                b']'
            }
        };
        out.pop_if(|last| *last == b',');
        out.push(closer);
    }
}
