//! MongoDB's Extended JSON. Debezium writes two dialects of it, and the table holds the canonical one.

use serde_json::{Map, Value, json};

use crate::json::{Cursor, spell};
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

/// Whether compact JSON is an object that stands for no other type.
pub fn is_document(json: &[u8]) -> bool {
    let is_wrapper = || serde_json::from_slice(json).is_ok_and(|value| wrapped(&value).is_some());
    json.starts_with(b"{") && !(json.starts_with(b"{\"$") && is_wrapper())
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

fn map_fields(document: Value, convert: impl Fn(Value) -> Value) -> Value {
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

/// The integer that a double or a decimal is equal to.
fn whole(kind: &str, text: &Value) -> Option<Value> {
    let text = text.as_str()?;
    let integer = match kind {
        "$numberDouble" => text.parse::<f64>().ok().filter(|it| it.fract() == 0.0 && it.abs() < 2f64.powi(64))? as i128,
        "$numberDecimal" => {
            let (digits, exponent) = text.split_once(['E', 'e']).unwrap_or((text, "0"));
            let scale = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len() as i32);
            let (digits, exponent) = (digits.replace('.', "").parse::<i128>().ok()?, exponent.parse::<i32>().ok()?);
            let exponent = if digits == 0 { 0 } else { exponent.checked_sub(scale)? };
            let power = 10i128.checked_pow(exponent.unsigned_abs())?;
            if exponent >= 0 { digits.checked_mul(power)? } else { (digits % power == 0).then(|| digits / power)? }
        }
        _ => return None,
    };
    i64::try_from(integer).ok().map(Value::from)
}

/// A canonical value with its numbers bare. MongoDB takes equal numbers of any type for one id.
fn relaxed(value: Value, whole_ids: bool) -> Value {
    let bare = |(kind, inner)| whole(kind, inner).filter(|_| whole_ids).or_else(|| number(kind, inner));
    match (wrapped(&value).map(bare), value) {
        (Some(number), value) => number.unwrap_or(value),
        (None, Value::Array(items)) => items.into_iter().map(|item| relaxed(item, whole_ids)).collect(),
        (None, value) => map_fields(value, |field| relaxed(field, whole_ids)),
    }
}

/// The `_id` column's text for a canonical id. See [`Keying::whole_ids`](crate::model::Keying::whole_ids).
pub fn id_text(id: &Value, whole_ids: bool) -> String {
    match wrapped(id) {
        Some(("$oid", Value::String(hex))) => hex.to_lowercase(),
        _ => relaxed(id.clone(), whole_ids).to_string(),
    }
}

/// As [`plain`], from compact JSON and to it.
pub fn write_plain(mut json: &[u8], out: &mut Vec<u8>) {
    while let Some(start) = json.iter().position(|byte| matches!(byte, b'"' | b'{')) {
        out.extend_from_slice(&json[..start]);
        json = &json[start..];
        let length = write_common(json, out).unwrap_or_else(|| {
            let is_whole = json.starts_with(b"\"") || json.starts_with(b"{\"$");
            let value = is_whole.then(|| Cursor::new(json).value().ok()).flatten().unwrap_or(&json[..1]);
            match value.starts_with(b"{\"$").then(|| serde_json::from_slice(value).ok()).flatten() {
                Some(rare) => spell(plain(&rare), out),
                None => out.extend_from_slice(value),
            }
            value.len()
        });
        json = &json[length..];
    }
    out.extend_from_slice(json);
}

/// If the JSON starts with a number, an ObjectId or a date, writes that and gives its length.
fn write_common(json: &[u8], out: &mut Vec<u8>) -> Option<usize> {
    let rest = json.strip_prefix(b"{\"$")?;
    let inside = |opener: &[u8], closer: &[u8]| {
        let rest = rest.strip_prefix(opener)?;
        let (text, after) = rest.split_at(rest.iter().position(|byte| matches!(byte, b'"' | b'\\'))?);
        Some((std::str::from_utf8(text).ok()?, json.len() - after.strip_prefix(closer)?.len()))
    };
    if let Some((digits, length)) = inside(b"numberInt\":\"", b"\"}").or_else(|| inside(b"numberLong\":\"", b"\"}")) {
        spell(digits.parse::<i64>().ok()?, out);
        return Some(length);
    }
    if let Some((digits, length)) = inside(b"numberDouble\":\"", b"\"}") {
        spell(digits.parse::<f64>().ok().filter(|number| number.is_finite())?, out);
        return Some(length);
    }
    if let Some((hex, length)) = inside(b"oid\":\"", b"\"}") {
        spell(hex, out);
        return Some(length);
    }
    let (millis, length) = inside(b"date\":{\"$numberLong\":\"", b"\"}}")?;
    let micros = millis.parse::<i64>().ok()?.checked_mul(1000).filter(|micros| time::MICROS.contains(micros))?;
    spell(Timestamp(micros).to_string(), out);
    Some(length)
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
pub fn as_long(old: &[u8], new: &[u8]) -> Option<Vec<u8>> {
    const LONG: &[u8] = br#"{"$numberLong":"#;
    new.strip_prefix(br#"{"$numberInt":"#).filter(|_| old.starts_with(LONG)).map(|digits| [LONG, digits].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_numbers_of_any_type_are_one_id() {
        for (kind, text, expected) in [
            ("$numberDouble", "1.0", "1"),
            ("$numberDouble", "-0.0", "0"),
            ("$numberDouble", "1.5", "1.5"),
            ("$numberDouble", "9007199254740992.0", "9007199254740992"),
            ("$numberDouble", "9223372036854775808", "9.223372036854776e+18"),
            ("$numberDecimal", "1.00", "1"),
            ("$numberDecimal", "-12E+2", "-1200"),
            ("$numberDecimal", "0E-6000", "0"),
            ("$numberDecimal", "1.50", r#"{"$numberDecimal":"1.50"}"#),
        ] {
            assert_eq!(id_text(&json!({kind: text}), true), expected);
        }
        assert_eq!(id_text(&json!({"a": {"$numberDouble": "2.0"}}), true), r#"{"a":2}"#);
        assert_eq!(id_text(&json!({"$numberDouble": "1.0"}), false), "1.0");
    }

    #[test]
    fn text_is_made_plain_as_values_are() {
        let value = canonical(json!({
            "n": [1, 2.5, 1u64 << 40, {"$numberDouble": "NaN"}],
            "{\"$oid\":\"": "{\"$numberInt\":\"1\"}",
            "at": [{"$date": 5}, {"$date": i64::MAX}],
            "ref": {"$ref": "users", "$id": {"$oid": "65a000000000000000000001"}},
            "rare": [{"$minKey": 1}, {"$undefined": true}, {}],
        }));
        let mut written = Vec::new();
        write_plain(value.to_string().as_bytes(), &mut written);
        assert_eq!(String::from_utf8(written).unwrap(), plain(&value).to_string());
    }
}
