//! Finds where a record ends and how much memory it will take, before the library is given it.
//!
//! The library trusts its input: a few bytes can claim two billion nulls, and a short schema can
//! name a type so often that it fills any memory.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use crate::record::container::{long, sized};

const MAX_NESTING: usize = 64;
/// For a schema's text, with each named type written out wherever it is used.
const MAX_SCHEMA_BYTES: usize = 2 << 20;
/// About what a number, a null or an offset takes.
const VALUE_BYTES: usize = 8;

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Damaged,
    TooLarge,
}

pub struct Layout {
    kind: Kind,
    /// What a value takes besides its text and its items. A null in its place takes as much.
    bytes: usize,
    depth: usize,
}

enum Kind {
    Fixed(usize),
    Number,
    Sized,
    Array(Arc<Layout>),
    Map(Arc<Layout>),
    Record(Vec<Arc<Layout>>),
    Union(Vec<Arc<Layout>>),
}

impl Layout {
    /// `None` if the schema is not Avro, is too large, or uses a type before its definition has ended.
    pub fn new(schema: &Value) -> Option<Arc<Self>> {
        let room = MAX_SCHEMA_BYTES.checked_sub(schema.to_string().len())?;
        Names { defined: HashMap::new(), room }.layout(schema, "")
    }

    /// Takes one record off the front of `rest`, and its decoded size out of `room`.
    pub fn split<'a>(&self, rest: &mut &'a [u8], room: &mut usize) -> Result<&'a [u8], Unreadable> {
        let whole = *rest;
        spend(room, self.bytes)?;
        self.pass(rest, room).map(|()| &whole[..whole.len() - rest.len()])
    }

    fn pass(&self, rest: &mut &[u8], room: &mut usize) -> Result<(), Unreadable> {
        let number = |rest: &mut &[u8]| long(rest).ok_or(Unreadable::Damaged);
        let text = |rest: &mut &[u8], room: &mut usize| spend(room, sized(rest).ok_or(Unreadable::Damaged)?.len());
        match &self.kind {
            Kind::Fixed(length) => rest.split_off(..*length).map(drop).ok_or(Unreadable::Damaged),
            Kind::Number => number(rest).map(drop),
            Kind::Sized => text(rest, room),
            Kind::Record(fields) => fields.iter().try_for_each(|field| field.pass(rest, room)),
            Kind::Union(branches) => {
                let branch = usize::try_from(number(rest)?).ok().and_then(|index| branches.get(index));
                branch.ok_or(Unreadable::Damaged)?.pass(rest, room)
            }
            Kind::Array(item) | Kind::Map(item) => loop {
                let count = number(rest)?;
                match count {
                    0 => return Ok(()),
                    ..0 => _ = number(rest)?,
                    _ => {}
                }
                for _ in 0..count.unsigned_abs() {
                    spend(room, item.bytes)?;
                    if matches!(self.kind, Kind::Map(_)) {
                        text(rest, room)?;
                    }
                    item.pass(rest, room)?;
                }
            },
        }
    }
}

pub fn spend(room: &mut usize, bytes: usize) -> Result<(), Unreadable> {
    room.checked_sub(bytes).map(|left| *room = left).ok_or(Unreadable::TooLarge)
}

struct Names<'a> {
    /// By namespace and name, each with the length of its text when written out.
    defined: HashMap<(&'a str, &'a str), (Arc<Layout>, usize)>,
    room: usize,
}

pub fn full_name<'a>(name: &'a str, namespace: &'a str) -> (&'a str, &'a str) {
    name.rsplit_once('.').unwrap_or((namespace, name))
}

fn of(kind: Kind, extra: usize) -> Option<Arc<Layout>> {
    let (inside, bytes) = match &kind {
        Kind::Record(parts) | Kind::Union(parts) => (&parts[..], parts.iter().map(|part| part.bytes).sum()),
        Kind::Array(item) | Kind::Map(item) => (std::slice::from_ref(item), 0),
        Kind::Fixed(length) => (&[][..], *length),
        Kind::Number | Kind::Sized => (&[][..], 0),
    };
    let (depth, bytes) = (1 + inside.iter().map(|part| part.depth).max().unwrap_or(0), VALUE_BYTES + bytes + extra);
    (depth <= MAX_NESTING && bytes <= MAX_SCHEMA_BYTES).then(|| Arc::new(Layout { kind, bytes, depth }))
}

impl<'a> Names<'a> {
    fn layout(&mut self, schema: &'a Value, namespace: &'a str) -> Option<Arc<Layout>> {
        let kind = match (schema, &schema["type"]) {
            (Value::Array(branches), _) => {
                let branches = branches.iter().map(|branch| self.layout(branch, namespace));
                return of(Kind::Union(branches.collect::<Option<_>>()?), 0);
            }
            (Value::String(kind), _) | (_, Value::String(kind)) => kind.as_str(),
            _ => return self.layout(schema.get("type")?, namespace),
        };
        match kind {
            "null" => of(Kind::Fixed(0), 0),
            "boolean" => of(Kind::Fixed(1), 0),
            "float" => of(Kind::Fixed(4), 0),
            "double" => of(Kind::Fixed(8), 0),
            "int" | "long" => of(Kind::Number, 0),
            "bytes" | "string" => of(Kind::Sized, 0),
            "array" if schema.is_object() => of(Kind::Array(self.layout(&schema["items"], namespace)?), 0),
            "map" if schema.is_object() => of(Kind::Map(self.layout(&schema["values"], namespace)?), 0),
            "record" | "error" | "enum" | "fixed" if schema.is_object() => self.define(schema, kind, namespace),
            name => {
                let (layout, length) = self.defined.get(&full_name(name, namespace))?;
                self.room = self.room.checked_sub(*length)?;
                Some(layout.clone())
            }
        }
    }

    fn define(&mut self, schema: &'a Value, kind: &str, namespace: &'a str) -> Option<Arc<Layout>> {
        let (name, room) =
            (full_name(schema["name"].as_str()?, schema["namespace"].as_str().unwrap_or(namespace)), self.room);
        let length = |name: &Value| name.as_str().map_or(0, str::len);
        let layout = match kind {
            "fixed" => of(Kind::Fixed(u32::try_from(schema["size"].as_u64()?).ok()? as usize), 0)?,
            "enum" => of(Kind::Number, schema["symbols"].as_array()?.iter().map(length).max().unwrap_or(0))?,
            _ => {
                let fields = schema["fields"].as_array()?;
                let parts = fields.iter().map(|field| self.layout(&field["type"], name.0)).collect::<Option<_>>()?;
                of(Kind::Record(parts), fields.iter().map(|field| length(&field["name"])).sum())?
            }
        };
        self.defined.insert(name, (layout.clone(), schema.to_string().len() + room - self.room));
        Some(layout)
    }
}
