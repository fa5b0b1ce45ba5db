//! An Avro schema as a tree, within limits. A short schema can name a type so often that it fills any memory.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::format::change::ANY_JSON;
use crate::json::quote;
use crate::model::TimeUnit;

const MAX_NESTING: usize = 64;
/// Below this depth, and past this many fields, types are left to inference.
const TYPED_NESTING: usize = 12;
const TYPED_FIELDS: usize = 20_000;
/// For a schema's text, with each named type written out wherever it is used.
const MAX_SCHEMA_BYTES: usize = 2 << 20;
/// About what a number, a null or an offset takes.
const VALUE_BYTES: usize = 8;

pub struct Node {
    pub kind: Kind,
    /// What a decoded value takes besides its text and its items. A null in its place takes as much.
    pub bytes: usize,
    depth: usize,
    /// Kafka Connect's `type`, `name` and `parameters`.
    connect: [Value; 3],
    /// Its own, if it is a record, an enum or a fixed.
    pub name: Option<String>,
    /// It is a union of several types, so a value of a named one is stored with that name.
    pub names_branch: bool,
}

pub enum Kind {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    String,
    /// Each of these has a length if it is `fixed`.
    Bytes(Option<usize>),
    Decimal {
        length: Option<usize>,
        precision: u32,
        scale: u32,
    },
    Uuid,
    Duration,
    Date,
    Time(TimeUnit),
    Timestamp(TimeUnit),
    Enum(Vec<String>),
    Array(Arc<Node>),
    Map(Arc<Node>),
    Record(Vec<Field>),
    Union(Vec<Arc<Node>>),
    /// A record inside itself, by its number among the schema's records.
    Recursion(usize),
}

pub struct Field {
    pub name: String,
    /// The name as JSON.
    pub quoted: Vec<u8>,
    /// With spaces after it, so that it can be compared as one word.
    pub padded: Vec<u8>,
    pub node: Arc<Node>,
    aliases: Value,
}

/// A schema, with the records that its recursions lead to.
pub struct Tree {
    pub root: Arc<Node>,
    pub records: Vec<Arc<Node>>,
}

/// The column for a record that has no fields, since a struct must have one.
const EMPTY: &str = "_empty";
/// The field that tells which of a union's types a value is of.
pub const BRANCH: &str = "_branch";
/// The column of a schema that is no record.
pub const VALUE: &str = "value";

impl Tree {
    /// `None` if the schema is not Avro, or is too large.
    pub fn parse(schema: &Value) -> Option<Self> {
        let room = MAX_SCHEMA_BYTES.checked_sub(schema.to_string().len())?;
        let mut names = Names { defined: HashMap::new(), records: Vec::new(), room };
        Some(Self { root: names.node(schema, "")?, records: names.records.into_iter().collect::<Option<_>>()? })
    }

    /// The schema block that Kafka Connect would have sent with the same data. One reader of types then
    /// serves both, and a dead letter needs no registry to be landed later.
    pub fn connect_block(&self) -> Value {
        let (branches, room) = (self.root.branches(), &mut { TYPED_FIELDS });
        let named = |name: &str, mut block: Value| (block["field"] = json!(name), block).1;
        let fields: Vec<_> = match &branches[..] {
            [only] if only.is_record() => return only.describe(0, room),
            _ if self.has_many_records() => {
                let all = branches.iter().filter_map(|it| it.describe(0, room)["fields"].as_array().cloned());
                let all = all.flatten().filter(|field| field["field"] != EMPTY);
                [named(BRANCH, json!({"type": "string"}))].into_iter().chain(all).collect()
            }
            _ => vec![named(VALUE, self.root.describe(1, room))],
        };
        json!({"type": "struct", "fields": fields})
    }

    pub fn has_many_records(&self) -> bool {
        let branches = self.root.branches();
        branches.len() > 1 && branches.iter().all(|branch| branch.is_record())
    }
}

impl Node {
    pub fn is_record(&self) -> bool {
        matches!(self.kind, Kind::Record(_))
    }

    /// What it may be besides null.
    pub fn branches(&self) -> Vec<&Self> {
        let Kind::Union(branches) = &self.kind else { return vec![self] };
        branches.iter().filter(|branch| !matches!(branch.kind, Kind::Null)).map(|branch| &**branch).collect()
    }

    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    fn new(kind: Kind, schema: &Value, name: Option<String>) -> Option<Arc<Self>> {
        let (inside, bytes): (Vec<_>, usize) = match &kind {
            Kind::Record(fields) => (
                fields.iter().map(|field| &field.node).collect(),
                fields.iter().map(|field| field.name.len() + field.node.bytes).sum(),
            ),
            Kind::Union(branches) => (branches.iter().collect(), branches.iter().map(|branch| branch.bytes).sum()),
            Kind::Array(item) | Kind::Map(item) => (vec![item], 0),
            Kind::Enum(symbols) => (Vec::new(), symbols.iter().map(String::len).max().unwrap_or(0)),
            Kind::Bytes(length) | Kind::Decimal { length, .. } => (Vec::new(), length.unwrap_or(0)),
            _ => (Vec::new(), 0),
        };
        let (depth, bytes) = (1 + inside.iter().map(|node| node.depth).max().unwrap_or(0), VALUE_BYTES + bytes);
        let connect = ["connect.type", "connect.name", "connect.parameters"].map(|name| schema[name].clone());
        let mut node = Self { kind, bytes, depth, connect, name, names_branch: false };
        node.names_branch = node.branches().len() > 1;
        (depth <= MAX_NESTING && bytes <= MAX_SCHEMA_BYTES).then(|| Arc::new(node))
    }

    /// An object with no type leaves the value to inference.
    fn describe(&self, depth: usize, room: &mut usize) -> Value {
        *room = room.saturating_sub(1);
        if depth > TYPED_NESTING || *room == 0 {
            return json!({});
        }
        let [connect_type, name, parameters] = &self.connect;
        let mut inner = |node: &Self| node.describe(depth + 1, room);
        let kind = match &self.kind {
            Kind::Null => return json!({}),
            Kind::Recursion(_) => return json!({"type": "string", "name": ANY_JSON}),
            Kind::Date => return json!({"type": "string", "name": "io.debezium.time.IsoDate"}),
            Kind::Timestamp(_) => return json!({"type": "string", "name": "io.debezium.time.IsoTimestamp"}),
            Kind::Decimal { precision, scale, .. } => {
                let parameters = json!({"scale": scale.to_string(), "connect.decimal.precision": precision.to_string(), "spelled": "number"});
                return json!({"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": parameters});
            }
            Kind::Union(_) => {
                return match self.branches()[..] {
                    [] => json!({}),
                    [only] => inner(only),
                    _ => json!({"type": "string", "name": ANY_JSON}),
                };
            }
            Kind::Boolean => "boolean",
            Kind::Int => connect_type.as_str().unwrap_or("int32"),
            Kind::Long => "int64",
            Kind::Float => "float",
            Kind::Double => "double",
            Kind::Bytes(_) => "bytes",
            Kind::String | Kind::Uuid | Kind::Duration | Kind::Time(_) | Kind::Enum(_) => "string",
            Kind::Array(_) => "array",
            Kind::Map(_) => "map",
            Kind::Record(_) => "struct",
        };
        let mut block = json!({"type": kind});
        match &self.kind {
            Kind::Array(item) => block["items"] = inner(item),
            Kind::Map(value) => (block["keys"], block["values"]) = (json!({"type": "string"}), inner(value)),
            Kind::Record(fields) if fields.is_empty() => block["fields"] = json!([{"type": "boolean", "field": EMPTY}]),
            Kind::Record(fields) => {
                let describe = |field: &Field| {
                    let mut described = inner(&field.node);
                    described["field"] = json!(field.name);
                    if field.aliases.is_array() {
                        described["aliases"] = field.aliases.clone();
                    }
                    described
                };
                block["fields"] = fields.iter().map(describe).collect();
            }
            _ => {}
        }

        for (key, value) in [("name", name), ("parameters", parameters)] {
            if !value.is_null() && !matches!(self.kind, Kind::Time(_)) {
                block[key] = value.clone();
            }
        }
        block
    }
}

struct Names<'a> {
    /// By namespace and name, each with the length of its text when written out.
    defined: HashMap<(&'a str, &'a str), (Arc<Node>, usize)>,
    /// `None` while its definition goes on.
    records: Vec<Option<Arc<Node>>>,
    room: usize,
}

fn full_name<'a>(name: &'a str, namespace: &'a str) -> (&'a str, &'a str) {
    name.rsplit_once('.').unwrap_or((namespace, name))
}

/// A logical type that is unknown, or is on the wrong type, is ignored, as Avro asks.
fn logical(kind: Kind, schema: &Value) -> Kind {
    let name = schema["logicalType"].as_str().unwrap_or_default();
    let number = |name: &str| u32::try_from(schema[name].as_u64()?).ok();
    match (name.strip_prefix("local-").unwrap_or(name), &kind) {
        ("decimal", Kind::Bytes(length)) => {
            let (precision, scale) = (number("precision").unwrap_or(38), number("scale").unwrap_or(0));
            Kind::Decimal { length: *length, precision, scale }
        }
        ("uuid", Kind::Bytes(Some(16))) => Kind::Uuid,
        ("duration", Kind::Bytes(Some(12))) => Kind::Duration,
        ("date", Kind::Int) => Kind::Date,
        ("time-millis", Kind::Int) => Kind::Time(TimeUnit::Millis),
        ("time-micros", Kind::Long) => Kind::Time(TimeUnit::Micros),
        ("timestamp-millis", Kind::Long) => Kind::Timestamp(TimeUnit::Millis),
        ("timestamp-micros", Kind::Long) => Kind::Timestamp(TimeUnit::Micros),
        ("timestamp-nanos", Kind::Long) => Kind::Timestamp(TimeUnit::Nanos),
        _ => kind,
    }
}

impl<'a> Names<'a> {
    fn node(&mut self, schema: &'a Value, namespace: &'a str) -> Option<Arc<Node>> {
        let name = match (schema, &schema["type"]) {
            (Value::Array(branches), _) => {
                let branches = branches.iter().map(|branch| self.node(branch, namespace));
                return Node::new(Kind::Union(branches.collect::<Option<_>>()?), schema, None);
            }
            (Value::String(name), _) | (_, Value::String(name)) => name.as_str(),
            _ => return self.node(schema.get("type")?, namespace),
        };
        let kind = match name {
            "null" => Kind::Null,
            "boolean" => Kind::Boolean,
            "int" => Kind::Int,
            "long" => Kind::Long,
            "float" => Kind::Float,
            "double" => Kind::Double,
            "string" => Kind::String,
            "bytes" => Kind::Bytes(None),
            "array" if schema.is_object() => Kind::Array(self.node(&schema["items"], namespace)?),
            "map" if schema.is_object() => Kind::Map(self.node(&schema["values"], namespace)?),
            "record" | "error" | "enum" | "fixed" if schema.is_object() => return self.define(schema, name, namespace),
            name => {
                let (node, length) =
                    self.defined.get(&full_name(name, namespace)).or_else(|| self.defined.get(&("", name)))?;
                self.room = self.room.checked_sub(*length)?;
                return Some(node.clone());
            }
        };
        Node::new(logical(kind, schema), schema, None)
    }

    fn define(&mut self, schema: &'a Value, kind: &str, namespace: &'a str) -> Option<Arc<Node>> {
        let name = full_name(schema["name"].as_str()?, schema["namespace"].as_str().unwrap_or(namespace));
        let room = self.room;
        let (label, number) = (Some([name.0, name.1].join(".").trim_start_matches('.').to_owned()), self.records.len());
        let kind = match kind {
            "fixed" => Kind::Bytes(Some(u32::try_from(schema["size"].as_u64()?).ok()? as usize)),
            "enum" => Kind::Enum(serde_json::from_value(schema["symbols"].clone()).ok()?),
            _ => {
                self.records.push(None);
                self.defined.insert(name, (Node::new(Kind::Recursion(number), &Value::Null, label.clone())?, 0));
                let field = |field: &'a Value| {
                    let (node, name) = (self.node(&field["type"], name.0)?, field["name"].as_str()?);
                    Some(Field {
                        name: name.to_owned(),
                        quoted: quote(name),
                        padded: [quote(name), vec![b' '; 14]].concat(),
                        node,
                        aliases: field["aliases"].clone(),
                    })
                };
                Kind::Record(schema["fields"].as_array()?.iter().map(field).collect::<Option<_>>()?)
            }
        };
        let node = Node::new(logical(kind, schema), schema, label)?;
        if node.is_record() {
            self.records[number] = Some(node.clone());
        }
        self.defined.insert(name, (node.clone(), schema.to_string().len() + room - self.room));
        Some(node)
    }
}
