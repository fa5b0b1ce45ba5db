//! Seeded property tests: decoding agrees with serde_json, on valid text and on broken text.

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::{Certainty, Extras, Rows};
use crate::json::frame::{self, Frame, Tail};
use crate::model::{Column, Type};
use crate::schema::{SchemaChanges, SchemaSettings, Target};

const SEEDS: u64 = 2000;

fn target(columns: &[Column], changes: SchemaChanges) -> Target {
    Target::new(SchemaSettings { changes, ..SchemaSettings::default() }, columns, Vec::new()).unwrap()
}

/// The rows, and which records gave one.
fn decode(records: &[Vec<u8>], target: &Target) -> (RecordBatch, Vec<bool>) {
    let mut rows = Rows::new(target, Certainty::Inferred, 0);
    let taken = records.iter().map(|record| rows.push(record, &Extras::default()).is_ok()).collect();
    (rows.finish().unwrap().0, taken)
}

fn to_values(batch: &RecordBatch) -> Vec<Value> {
    let mut writer = arrow_json::LineDelimitedWriter::new(Vec::new());
    writer.write(batch).unwrap();
    serde_json::Deserializer::from_slice(&writer.into_inner()).into_iter().map(Result::unwrap).collect()
}

fn without_null_fields(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name, without_null_fields(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_null_fields).collect(),
        other => other,
    }
}

fn random_type(rng: &mut Rng, depth: usize) -> Type {
    match rng.u8(..if depth < 3 { 7 } else { 4 }) {
        0 => Type::Boolean,
        1 => Type::Long,
        2 => Type::Double,
        3 => Type::String,
        4 => Type::array(random_type(rng, depth + 1)),
        5 => Type::map(Type::String, random_type(rng, depth + 1)),
        _ => Type::Struct(random_columns(rng, depth + 1)),
    }
}

fn random_columns(rng: &mut Rng, depth: usize) -> Vec<Column> {
    (0..rng.usize(1..6))
        .map(|index| Column::new(format!("{}{index}", "é_long_name".repeat(rng.usize(..3))), random_type(rng, depth)))
        .collect()
}

fn random_text(rng: &mut Rng) -> String {
    let awkward = ['"', '\\', '/', '\n', '\t', '\0', '\u{1f}', '\u{7f}', 'é', '中', '😀', '{', '}', ',', ' '];
    (0..rng.usize(..40))
        .map(|_| if rng.u8(..6) == 0 { rng.choice(awkward).unwrap() } else { rng.alphanumeric() })
        .collect()
}

fn random_value(rng: &mut Rng, kind: &Type) -> Value {
    match kind {
        _ if rng.u8(..8) == 0 => Value::Null,
        Type::Boolean => json!(rng.bool()),
        Type::Long => {
            json!(rng.choice([i64::MIN, i64::MAX, 0, rng.clone().i64(..), rng.clone().i64(-999..999)]).unwrap())
        }
        Type::Double if rng.bool() => json!(f64::from(rng.i32(..)) / 1000.0),
        Type::Double => json!(f64::from_bits(rng.u64(..))),
        Type::Array(element) => (0..rng.usize(..4)).map(|_| random_value(rng, &element.kind)).collect(),
        Type::Map(entry) => {
            (0..rng.usize(..4)).map(|_| (random_text(rng), random_value(rng, &entry[1].kind))).collect()
        }
        Type::Struct(columns) => random_object(rng, columns),
        _ => json!(random_text(rng)),
    }
}

fn random_object(rng: &mut Rng, columns: &[Column]) -> Value {
    let mut fields: Vec<_> =
        columns.iter().map(|column| (column.name.clone(), random_value(rng, &column.kind))).collect();
    if rng.u8(..4) == 0 {
        rng.shuffle(&mut fields);
        fields.pop();
    }
    Value::Object(Map::from_iter(fields))
}

/// Compact or pretty, with or without escapes for what is not ASCII.
fn spell(rng: &mut Rng, value: &Value) -> Vec<u8> {
    let text = if rng.bool() { value.to_string() } else { format!("{value:#}") };
    let escape = |c: char| {
        if c.is_ascii() {
            c.to_string()
        } else {
            c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
        }
    };
    if rng.bool() { text } else { text.chars().map(escape).collect() }.into_bytes()
}

fn damage(rng: &mut Rng, text: &mut Vec<u8>) {
    let (at, byte) = (rng.usize(..text.len()), rng.choice(*b"{}[]\",:\\ue.-+0 \n\x00\xFFtnd8").unwrap());
    match rng.u8(..4) {
        0 => text.truncate(at),
        1 => drop(text.remove(at)),
        2 => text.insert(at, byte),
        _ => text[at] = byte,
    }
}

#[test]
fn valid_records_decode_to_what_serde_json_reads() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let columns = random_columns(rng, 0);
        let values: Vec<_> = (0..8).map(|_| random_object(rng, &columns)).collect();
        let records: Vec<_> = values.iter().map(|value| spell(rng, value)).collect();
        let expected: Vec<_> =
            records.iter().map(|record| without_null_fields(serde_json::from_slice(record).unwrap())).collect();
        assert_eq!(to_values(&decode(&records, &target(&columns, SchemaChanges::Reject)).0), expected, "seed {seed}");
    }
}

#[test]
fn a_record_is_refused_exactly_when_serde_json_refuses_it_and_its_neighbours_are_unharmed() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut columns = random_columns(rng, 0);
        let values: Vec<_> = (0..16).map(|_| random_object(rng, &columns)).collect();
        let mut records: Vec<_> = values.iter().map(|value| spell(rng, value)).collect();
        records.iter_mut().step_by(2).for_each(|record| damage(rng, record));
        columns.push(Column::new("_rescued_data", Type::String));
        let (rows, taken) = decode(&records, &target(&columns, SchemaChanges::Add));
        let mut rows = to_values(&rows).into_iter();
        for (index, (record, taken)) in records.iter().zip(taken).enumerate() {
            let (row, theirs) =
                (taken.then(|| rows.next().unwrap()), serde_json::from_slice::<Map<String, Value>>(record));
            // serde_json cannot hold such a number, or half of a surrogate pair. Both are valid JSON.
            let is_valid = |error: &serde_json::Error| {
                ["out of range", "surrogate", "end of hex escape"].iter().any(|words| error.to_string().contains(words))
            };
            if !theirs.as_ref().is_err_and(is_valid) {
                assert_eq!(taken, theirs.is_ok(), "seed {seed}: {}", String::from_utf8_lossy(record));
            }
            if index % 2 == 1 {
                assert_eq!(row, Some(without_null_fields(values[index].clone())), "seed {seed}");
            }
        }
    }
}

#[test]
fn inferred_columns_hold_every_record_that_they_were_inferred_from() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut record = || {
            let columns = random_columns(rng, 0);
            random_object(rng, &columns).to_string().into_bytes()
        };
        let records = [record(), record(), record()];
        let mut inferred = target(&[], SchemaChanges::Add);
        records.iter().for_each(|record| assert!(inferred.observe(record)));
        inferred.refresh();
        let columns = [inferred.columns, vec![Column::new("_rescued_data", Type::String)]].concat();
        let (rows, taken) = decode(&records, &target(&columns, SchemaChanges::Add));
        assert_eq!(taken, [true; 3], "seed {seed}");
        // Only an integer that a double would round, or a field whose name folds onto another's.
        for rescued in rows["_rescued_data"].as_string::<i32>().iter().flatten() {
            for (path, value) in serde_json::from_str::<Map<String, Value>>(rescued).unwrap() {
                let name = path.rsplit('.').next().unwrap();
                assert!(
                    value.as_i64().is_some_and(|value| value.unsigned_abs() > 1 << 53) || name.chars().count() < 3,
                    "seed {seed}: {rescued}"
                );
            }
        }
    }
}

#[test]
fn framing_finds_the_records_of_any_layout_however_the_text_is_cut() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let columns = random_columns(rng, 0);
        let values: Vec<_> = (0..6).map(|_| random_object(rng, &columns)).collect();
        let records: Vec<_> = values.iter().map(|value| spell(rng, value)).collect();
        let (open, between, close) = rng
            .choice([("", "\n", "\n"), ("", "\r\n\r\n", ""), ("", "", ""), ("[", ",", "]"), ("[\n", ",\n", "\n]")])
            .unwrap();
        let text = [open.as_bytes(), &records.join(between.as_bytes()), close.as_bytes()].concat();
        let (mut found, mut from, mut held) = (Vec::new(), 0, 0);
        while held < text.len() {
            held = text.len().min(held + rng.usize(1..200));
            while let Frame::Record(span) = frame::next(&text[..held], from, Tail::More) {
                from = span.end;
                found.push(text[span].to_vec());
            }
        }
        assert_eq!(found, records, "seed {seed}");
    }
}

#[test]
fn decimals_keep_every_digit_or_do_not_fit() {
    let target = target(&[Column::new("n", Type::Decimal { precision: 38, scale: 2 })], SchemaChanges::Reject);
    let largest = format!("{}.99", "9".repeat(36));
    for (text, expected) in [
        (&largest[..], Some(10i128.pow(38) - 1)),
        ("-0.10", Some(-10)),
        ("1.2300000000000000000000000000000000000000000", Some(123)),
        ("12.5e1", Some(12_500)),
        ("1250E-3", Some(125)),
        ("0e99999999999999999999", Some(0)),
        ("\" 7.5\"", Some(750)),
        ("0.001", None),
        ("1e36", None),
        ("1e-99999999999999999999", None),
        ("\"007\"", None),
    ] {
        let (rows, _) = decode(&[format!("{{\"n\":{text}}}").into_bytes()], &target);
        let values = rows["n"].as_primitive::<arrow_array::types::Decimal128Type>();
        assert_eq!((!values.is_empty()).then(|| values.value(0)), expected, "{text}");
    }
}
