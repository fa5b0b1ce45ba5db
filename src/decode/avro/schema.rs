//! An Avro schema as the schema block that Kafka Connect would have sent with the same data.
//!
//! One reader of types then serves both, and a dead letter needs no registry to be landed later.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::layout::full_name;
use crate::decode::Cdc;

const MAX_NESTING: usize = 12;
/// Named types that refer to each other can multiply without end.
const MAX_FIELDS: usize = 20_000;

pub fn connect_block(schema: &Value, cdc: Cdc) -> Value {
    Walk { named: HashMap::new(), cdc, room: MAX_FIELDS }.describe(schema, "", 0)
}

struct Walk<'a> {
    /// By namespace and name.
    named: HashMap<(&'a str, &'a str), &'a Value>,
    cdc: Cdc,
    room: usize,
}

impl<'a> Walk<'a> {
    /// An object with no type leaves the value to inference.
    fn describe(&mut self, schema: &'a Value, mut namespace: &'a str, depth: usize) -> Value {
        self.room = self.room.saturating_sub(1);
        if let Some(name) = schema["name"].as_str() {
            let name = full_name(name, schema["namespace"].as_str().unwrap_or(namespace));
            self.named.insert(name, schema);
            namespace = name.0;
        }
        let kind = match (schema, &schema["type"]) {
            _ if depth > MAX_NESTING || self.room == 0 => return json!({}),
            (Value::Array(branches), _) => {
                return match branches.iter().filter(|branch| **branch != "null").collect::<Vec<_>>()[..] {
                    [only] => self.describe(only, namespace, depth + 1),
                    _ => json!({"type": "string"}),
                };
            }
            (Value::String(kind), _) | (_, Value::String(kind)) => kind.as_str(),
            (_, inner) => return self.describe(inner, namespace, depth + 1),
        };
        let logical = |name: &str| json!({"type": "string", "name": format!("io.debezium.time.{name}")});
        let mut block = match (schema["logicalType"].as_str().unwrap_or_default(), kind) {
            ("decimal", _) => {
                let parameters = json!({"scale": schema["scale"].as_u64().unwrap_or(0).to_string(), "connect.decimal.precision": schema["precision"].to_string()});
                return json!({"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": parameters});
            }
            ("date", _) => return logical("IsoDate"),
            (time, _) if time.contains("timestamp-") => return logical("IsoTimestamp"),
            ("uuid" | "duration" | "time-millis" | "time-micros", _) | (_, "enum") => json!({"type": "string"}),
            (_, "int") => json!({"type": schema["connect.type"].as_str().unwrap_or("int32")}),
            (_, "long") => json!({"type": "int64"}),
            (_, "fixed") => json!({"type": "bytes"}),
            (_, "boolean" | "float" | "double" | "string" | "bytes") => json!({"type": kind}),
            (_, "array") => json!({"type": "array", "items": self.describe(&schema["items"], namespace, depth + 1)}),
            (_, "map") => {
                json!({"type": "map", "keys": {"type": "string"}, "values": self.describe(&schema["values"], namespace, depth + 1)})
            }
            (_, "record") => {
                let mut fields = Vec::new();
                for field in schema["fields"].as_array().into_iter().flatten() {
                    let mut described = self.describe(&field["type"], namespace, depth + 1);
                    described["field"] = field["name"].clone();
                    fields.push(described);
                }
                json!({"type": "struct", "fields": fields})
            }
            (_, name) => {
                let name = full_name(name, namespace);
                return self
                    .named
                    .get(&name)
                    .copied()
                    .map_or(json!({}), |named| self.describe(named, name.0, depth + 1));
            }
        };
        // Debezium's own types are converted only where its events are read as such.
        if let Some(name) = schema.get("connect.name").filter(|_| self.cdc == Cdc::Debezium) {
            block["name"] = name.clone();
        }
        if let Some(parameters) = schema.get("connect.parameters").filter(|_| self.cdc == Cdc::Debezium) {
            block["parameters"] = parameters.clone();
        }
        block
    }
}
