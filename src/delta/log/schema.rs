//! Columns to and from the JSON in a table's `schemaString`.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use crate::model::{Column, Type};

pub fn parse(text: &str) -> Result<Vec<Column>> {
    parse_fields(&serde_json::from_str(text).context("its schema is not JSON")?)
}

fn parse_fields(kind: &Value) -> Result<Vec<Column>> {
    let column = |field: &Value| {
        let name = field["name"].as_str().context("its schema has a column without a name")?;
        Ok(Column {
            metadata: field["metadata"].as_object().cloned().unwrap_or_default(),
            ..parse_column(name, &field["type"], &field["nullable"]).with_context(|| format!("column {name:?}"))?
        })
    };
    kind["fields"].as_array().context("its schema has a struct without fields")?.iter().map(column).collect()
}

fn parse_column(name: &str, kind: &Value, nullable: &Value) -> Result<Column> {
    let parsed = match (kind.as_str(), kind["type"].as_str()) {
        (Some("variant"), _) => Some(Type::variant()),
        (Some(primitive), _) => Type::primitive(primitive),
        (_, Some("struct")) => Some(Type::Struct(parse_fields(kind)?)),
        (_, Some("array")) => {
            Some(Type::Array(Box::new(parse_column("element", &kind["elementType"], &kind["containsNull"])?)))
        }
        (_, Some("map")) => {
            let key = parse_column("key", &kind["keyType"], &Value::Bool(false))?;
            Some(Type::Map(Box::new([key, parse_column("value", &kind["valueType"], &kind["valueContainsNull"])?])))
        }
        _ => None,
    };
    let Some(parsed) = parsed else { bail!("Alluvium does not support the type {kind}; use a table without it") };
    Ok(Column { nullable: nullable.as_bool().unwrap_or(true), ..Column::new(name, parsed) })
}

pub fn to_json(columns: &[Column]) -> Value {
    let field = |column: &Column| json!({"name": column.name, "type": type_json(&column.kind), "nullable": column.nullable, "metadata": column.metadata});
    json!({"type": "struct", "fields": columns.iter().map(field).collect::<Vec<_>>()})
}

pub fn parse_type(kind: &Value) -> Result<Type> {
    parse_column("", kind, &Value::Null).map(|column| column.kind)
}

pub fn type_json(kind: &Type) -> Value {
    match kind {
        Type::Struct(columns) => to_json(columns),
        Type::Array(element) => {
            json!({"type": "array", "elementType": type_json(&element.kind), "containsNull": element.nullable})
        }
        Type::Map(entry) => {
            let [key, value] = &**entry;
            json!({"type": "map", "keyType": type_json(&key.kind), "valueType": type_json(&value.kind), "valueContainsNull": value.nullable})
        }
        primitive => primitive.to_string().into(),
    }
}
