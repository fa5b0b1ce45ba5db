//! An Avro schema as a tree, within limits. A short schema can name a type so often that it fills any memory.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::format::Cdc;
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
}

pub struct Field {
    pub name: String,
    /// The name as JSON.
    pub quoted: Vec<u8>,
    /// With spaces after it, so that it can be compared as one word.
    pub padded: Vec<u8>,
    pub node: Arc<Node>,
}

impl Node {
    /// `None` if the schema is not Avro, is too large, or uses a type before its definition has ended.
    pub fn parse(schema: &Value) -> Option<Arc<Self>> {
        let room = MAX_SCHEMA_BYTES.checked_sub(schema.to_string().len())?;
        Names { defined: HashMap::new(), room }.node(schema, "")
    }

    fn new(kind: Kind, schema: &Value) -> Option<Arc<Self>> {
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
        (depth <= MAX_NESTING && bytes <= MAX_SCHEMA_BYTES).then(|| Arc::new(Self { kind, bytes, depth, connect }))
    }

    /// The schema block that Kafka Connect would have sent with the same data. One reader of types then
    /// serves both, and a dead letter needs no registry to be landed later.
    pub fn connect_block(&self, cdc: Cdc) -> Value {
        self.describe(cdc, 0, &mut { TYPED_FIELDS })
    }

    /// An object with no type leaves the value to inference.
    fn describe(&self, cdc: Cdc, depth: usize, room: &mut usize) -> Value {
        *room = room.saturating_sub(1);
        if depth > TYPED_NESTING || *room == 0 {
            return json!({});
        }
        let [connect_type, name, parameters] = &self.connect;
        let mut inner = |node: &Self| node.describe(cdc, depth + 1, room);
        let kind = match &self.kind {
            Kind::Null => return json!({}),
            Kind::Date => return json!({"type": "string", "name": "io.debezium.time.IsoDate"}),
            Kind::Timestamp(_) => return json!({"type": "string", "name": "io.debezium.time.IsoTimestamp"}),
            Kind::Decimal { precision, scale, .. } => {
                let parameters =
                    json!({"scale": scale.to_string(), "connect.decimal.precision": precision.to_string()});
                return json!({"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": parameters});
            }
            Kind::Union(branches) => {
                return match branches.iter().filter(|branch| !matches!(branch.kind, Kind::Null)).collect::<Vec<_>>()[..]
                {
                    [only] => inner(only),
                    _ => json!({"type": "string"}),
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
            Kind::Record(fields) => {
                let describe = |field: &Field| {
                    let mut described = inner(&field.node);
                    described["field"] = json!(field.name);
                    described
                };
                block["fields"] = fields.iter().map(describe).collect();
            }
            _ => {}
        }
        // Debezium's own types are converted only where its events are read as such.
        for (key, value) in [("name", name), ("parameters", parameters)] {
            if cdc == Cdc::Debezium && !value.is_null() {
                block[key] = value.clone();
            }
        }
        block
    }
}

struct Names<'a> {
    /// By namespace and name, each with the length of its text when written out.
    defined: HashMap<(&'a str, &'a str), (Arc<Node>, usize)>,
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
                return Node::new(Kind::Union(branches.collect::<Option<_>>()?), schema);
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
                let (node, length) = self.defined.get(&full_name(name, namespace))?;
                self.room = self.room.checked_sub(*length)?;
                return Some(node.clone());
            }
        };
        Node::new(logical(kind, schema), schema)
    }

    fn define(&mut self, schema: &'a Value, kind: &str, namespace: &'a str) -> Option<Arc<Node>> {
        let name = full_name(schema["name"].as_str()?, schema["namespace"].as_str().unwrap_or(namespace));
        let room = self.room;
        let kind = match kind {
            "fixed" => Kind::Bytes(Some(u32::try_from(schema["size"].as_u64()?).ok()? as usize)),
            "enum" => Kind::Enum(serde_json::from_value(schema["symbols"].clone()).ok()?),
            _ => {
                let field = |field: &'a Value| {
                    let (node, name) = (self.node(&field["type"], name.0)?, field["name"].as_str()?);
                    Some(Field {
                        name: name.to_owned(),
                        quoted: quote(name),
                        padded: [quote(name), vec![b' '; 14]].concat(),
                        node,
                    })
                };
                Kind::Record(schema["fields"].as_array()?.iter().map(field).collect::<Option<_>>()?)
            }
        };
        let node = Node::new(logical(kind, schema), schema)?;
        self.defined.insert(name, (node.clone(), schema.to_string().len() + room - self.room));
        Some(node)
    }
}
