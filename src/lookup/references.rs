//! Makes a schema whole, by writing out each type that it takes from another subject where it is first used.

use std::collections::HashMap;

use serde_json::Value;

use crate::model::MAX_DEPTH;

/// `others` are the referenced schemas by their full names.
pub fn write_out(schema: &mut Value, others: &mut HashMap<String, Value>) {
    visit(schema, "", others, 0);
}

fn visit(schema: &mut Value, namespace: &str, others: &mut HashMap<String, Value>, depth: usize) {
    match schema {
        _ if depth > MAX_DEPTH => {}
        Value::String(name) => {
            let found = others.remove(&format!("{namespace}.{name}")).or_else(|| others.remove(name));
            if let Some(mut definition) = found {
                // It must not take the namespace of the place where it now stands.
                if let Some(fields) = definition.as_object_mut().filter(|_| !namespace.is_empty()) {
                    fields.entry("namespace").or_insert("".into());
                }
                *schema = definition;
                visit(schema, namespace, others, depth + 1);
            }
        }
        Value::Array(parts) => parts.iter_mut().for_each(|part| visit(part, namespace, others, depth + 1)),
        Value::Object(fields) => {
            let text = |key| fields.get(key).and_then(Value::as_str);
            let own = text("name").and_then(|name| name.rsplit_once('.')).map(|(own, _)| own).or(text("namespace"));
            let namespace = own.filter(|_| fields.contains_key("fields")).unwrap_or(namespace).to_owned();
            for key in ["type", "fields", "items", "values"] {
                fields.get_mut(key).into_iter().for_each(|inner| visit(inner, &namespace, others, depth + 1));
            }
        }
        _ => {}
    }
}
