//! MongoDB's Extended JSON. Debezium writes two dialects of it, and the table holds the canonical one.

use serde_json::{Map, Value, json};

use crate::model::Timestamp;
use crate::schema::time;

/// The one field of an object that stands for a value of another type.
fn wrapped(value: &Value) -> Option<(&str, &Value)> {
    const TYPES: [&str; 15] = [
        "$oid",
        "$numberInt",
        "$numberLong",
        "$numberDouble",
        "$numberDecimal",
        "$date",
        "$binary",
        "$timestamp",
        "$regularExpression",
        "$symbol",
        "$code",
        "$minKey",
        "$maxKey",
        "$undefined",
        "$dbPointer",
    ];
    let (name, inner) = value.as_object().filter(|object| object.len() == 1)?.iter().next()?;
    TYPES.contains(&name.as_str()).then_some((name, inner))
}

pub fn is_document(value: &Value) -> bool {
    value.is_object() && wrapped(value).is_none()
}

pub fn canonical(value: Value) -> Value {
    let long = |number: i64| json!({"$numberLong": number.to_string()});
    match value {
        Value::Number(number) => match number.as_i64() {
            Some(small) if i32::try_from(small).is_ok() => json!({"$numberInt": small.to_string()}),
            Some(large) => long(large),
            None => json!({"$numberDouble": format!("{:?}", number.as_f64().unwrap_or(f64::NAN))}),
        },
        Value::Array(items) => items.into_iter().map(canonical).collect(),
        Value::Object(object) => {
            let text = |name: &str| object.get(name).and_then(Value::as_str).filter(|_| object.len() == 2);
            if let (Some(base64), Some(kind)) = (text("$binary"), text("$type")) {
                return json!({"$binary": {"base64": base64, "subType": kind.to_lowercase()}});
            }
            if let (Some(pattern), Some(options)) = (text("$regex"), text("$options")) {
                return json!({"$regularExpression": {"pattern": pattern, "options": options}});
            }
            let value = Value::Object(object);
            match wrapped(&value) {
                Some(("$date", date)) => {
                    let millis =
                        date.as_i64().or_else(|| Some(time::rfc3339(date.as_str()?.as_bytes())?.div_euclid(1000)));
                    millis.map_or(value.clone(), |millis| json!({"$date": long(millis)}))
                }
                Some(_) => value,
                None => map_fields(value, canonical),
            }
        }
        plain => plain,
    }
}

fn map_fields(document: Value, convert: fn(Value) -> Value) -> Value {
    let Value::Object(fields) = document else { return document };
    Value::Object(fields.into_iter().map(|(name, value)| (name, convert(value))).collect::<Map<_, _>>())
}

fn number(kind: &str, text: &Value) -> Option<Value> {
    match kind {
        "$numberInt" | "$numberLong" => text.as_str()?.parse::<i64>().ok().map(Value::from),
        "$numberDouble" => text.as_str()?.parse::<f64>().ok().filter(|number| number.is_finite()).map(Value::from),
        _ => None,
    }
}

/// A canonical value with its numbers bare. MongoDB takes equal numbers of any type for one id.
fn relaxed(value: Value) -> Value {
    match (wrapped(&value).map(|(kind, inner)| number(kind, inner)), value) {
        (Some(number), value) => number.unwrap_or(value),
        (None, Value::Array(items)) => items.into_iter().map(relaxed).collect(),
        (None, value) => map_fields(value, relaxed),
    }
}

/// The `_id` column's text for a canonical id.
pub fn id_text(id: &Value) -> String {
    match wrapped(id) {
        Some(("$oid", Value::String(hex))) => hex.to_lowercase(),
        _ => relaxed(id.clone()).to_string(),
    }
}

/// A canonical value as a typed column takes it.
pub fn plain(value: &Value) -> Value {
    match (wrapped(value), value) {
        (Some((kind, inner)), _) if let Some(number) = number(kind, inner) => number,
        (Some(("$oid" | "$numberDecimal" | "$numberDouble" | "$symbol" | "$code", inner)), _) => inner.clone(),
        (Some(("$binary", inner)), _) => inner["base64"].clone(),
        (Some(("$date", inner)), _) => {
            let micros =
                number("$numberLong", &inner["$numberLong"]).and_then(|millis| millis.as_i64()?.checked_mul(1000));
            let micros = micros.filter(|micros| time::MICROS.contains(micros));
            micros.map_or_else(|| value.to_string(), |micros| Timestamp(micros).to_string()).into()
        }
        (Some(("$undefined", _)), _) => Value::Null,
        (Some(_), _) => value.to_string().into(),
        (None, Value::Array(items)) => items.iter().map(plain).collect(),
        (None, Value::Object(fields)) => fields.iter().map(|(name, value)| (name.clone(), plain(value))).collect(),
        (None, other) => other.clone(),
    }
}

/// One dialect writes a Long as a bare number. Where a Long was, a small number is taken for one.
pub fn keep_long(old: &Value, new: &mut Value) {
    if let (Some(("$numberLong", _)), Some(("$numberInt", digits))) = (wrapped(old), wrapped(new)) {
        *new = json!({"$numberLong": digits});
    }
}
