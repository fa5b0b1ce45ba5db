//! Kafka Connect's schema blocks: the columns that they describe, and how their values are spelled.
//!
//! A block can be five times its payload, and repeats. It is known by its bytes, and parsed once.

use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;
use serde_json::Value;

use super::logical::Logical;
use crate::format::Cdc;
use crate::format::Hashing;
use crate::json::{Object, items, member, members};
use crate::model::{Column, MAX_NAME_BYTES, Relation, TimeUnit, Type};

const REMEMBERED_BYTES: usize = 4 << 20;
const MAX_NESTING: usize = 10;

/// A row's fields.
#[derive(Default)]
pub struct Shape {
    pub columns: Vec<Column>,
    pub logical: HashMap<String, Logical>,
    /// As JSON, for the fields that allow nulls.
    pub defaults: HashMap<String, String>,
    /// The fields that the database fills in the rows that it had before them.
    pub filled: Vec<String>,
    /// The block itself, if the record is kept without it.
    pub block: Option<String>,
    /// Its records are no change events, and have values that must be [converted](Self::convert).
    pub converts: bool,
    /// Set if it is a database's own word.
    pub relation: Option<Arc<Relation>>,
    /// Of the fields that hold structs with such values.
    nested: HashMap<String, Shape>,
}

type ByBlock = HashMap<Vec<u8>, Arc<Shape>>;

pub struct Shapes(Mutex<(ByBlock, usize)>, Cdc);

impl Shapes {
    pub fn new(cdc: Cdc) -> Self {
        Self(Mutex::default(), cdc)
    }

    fn known(&self, block: &[u8]) -> Option<Arc<Shape>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).0.get(block).cloned()
    }

    /// The payload, which is still to be checked, and its shape if it came with one.
    pub fn unwrap<'a>(&self, text: &'a [u8]) -> Result<(&'a [u8], Option<Arc<Shape>>), String> {
        let text = text.trim_ascii();
        let opening = text.strip_prefix(b"{").map_or(&[][..], <[u8]>::trim_ascii_start);
        if !opening.starts_with(b"\"schema\"") && !opening.starts_with(b"\"payload\"") {
            return Ok((text, None));
        }
        const BETWEEN: &[u8] = b",\"payload\":";
        if let Some(rest) = text.strip_prefix(b"{\"schema\":").and_then(|rest| rest.strip_suffix(b"}"))
            && let Some(end) = memchr::memmem::find(rest, BETWEEN)
            && let Some(shape) = self.known(&rest[..end])
        {
            return Ok((rest[end + BETWEEN.len()..].trim_ascii(), Some(shape)));
        }
        let fields = members(text)?;
        if fields.len() != 2 || fields.iter().filter(|field| field.name == "schema").count() != 1 {
            return Ok((text, None));
        }
        let Some(payload) = fields.iter().find(|field| field.name == "payload") else { return Ok((text, None)) };
        let shape = member(&fields, "schema").map(|block| self.known(block).unwrap_or_else(|| self.learn(block)));
        Ok((payload.value, shape))
    }

    fn learn(&self, block: &[u8]) -> Arc<Shape> {
        let parsed = serde_json::from_slice(block).unwrap_or_default();
        let shape =
            if self.1 == Cdc::Off { Shape::of_avro(&parsed, self.1) } else { Shape::of(&parsed, self.1).into() };
        let (known, bytes) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *bytes += block.len();
        if *bytes > REMEMBERED_BYTES {
            (*known, *bytes) = (HashMap::default(), block.len());
        }
        known.insert(block.to_vec(), shape.clone());
        shape
    }
}

fn fields(schema: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let named =
        schema["fields"].as_array().into_iter().flatten().filter_map(|field| Some((field["field"].as_str()?, field)));
    named.filter(|(name, _)| name.len() <= MAX_NAME_BYTES)
}

impl Shape {
    pub fn of_avro(block: &Value, cdc: Cdc) -> Arc<Self> {
        Arc::new(Self { block: Some(block.to_string()), ..Self::of(block, cdc) })
    }

    fn of(schema: &Value, cdc: Cdc) -> Self {
        let find = |wanted| fields(schema).find(|(name, _)| *name == wanted).map(|(_, field)| field);
        let row = find("after").filter(|_| cdc == Cdc::Debezium && find("op").is_some()).unwrap_or(schema);
        Self::of_struct(row, cdc, 0)
    }

    fn of_struct(row: &Value, cdc: Cdc, depth: usize) -> Self {
        let mut shape = Self::default();
        for (name, field) in fields(row) {
            let default = Some(&field["default"]).filter(|default| !default.is_null());
            shape.filled.extend(default.map(|_| name.to_owned()));
            let default = default.filter(|_| field["optional"] == true);
            shape.defaults.extend(default.map(|default| (name.to_owned(), default.to_string())));
            let Some((kind, logical)) = describe(field, cdc, depth) else { continue };
            let (column, item) = (column_of(name, field, kind, logical), innermost(field));
            if cdc == Cdc::Off {
                let inner = (item["type"] == "struct" && logical == Logical::Plain)
                    .then(|| Self::of_struct(item, cdc, depth + 1))
                    .filter(|inner| inner.converts);
                let is_spelled = item["type"] == "string" || item["parameters"]["spelled"] == "number";
                shape.converts |= inner.is_some() || (logical != Logical::Plain && !is_spelled);
                shape.nested.extend(inner.map(|inner| (name.to_owned(), inner)));
            }
            shape.columns.push(column);
            shape.logical.insert(name.to_owned(), logical);
        }
        shape
    }

    /// For records that are plain JSON already.
    pub fn of_columns(columns: Vec<Column>) -> Self {
        let logical = columns.iter().map(|column| (column.field().to_owned(), Logical::Plain)).collect();
        Self { columns, logical, ..Self::default() }
    }

    /// A record with Connect's spellings made plain. `columns` are those that it goes into, as far as they are known.
    /// The fields to be `hashed` have been made plain already.
    pub fn convert(&self, record: &[u8], columns: &[Column], hashed: &Hashing) -> Option<Vec<u8>> {
        if let Some(items) = items(record).filter(|_| self.converts) {
            let item = |item: &&[u8]| self.convert(item, columns, hashed).unwrap_or_else(|| item.to_vec());
            return Some([b"[", &Vec::from_iter(items.iter().map(item)).join(&b',')[..], b"]"].concat());
        }
        let mut plain = Object::default();
        for field in self.converts.then(|| members(record).ok())?? {
            let column = Column::named(columns, &field.name);
            let converted = match (self.nested.get(&*field.name), self.logical.get(&*field.name)) {
                (Some(inner), _) => {
                    inner.convert(field.value, column.map_or(&[], |it| it.kind.members()), &Hashing::default())
                }
                (_, Some(logical)) if !hashed.touches(&field.name) => {
                    column.map_or(*logical, |column| logical.for_column(column)).convert(field.value).ok()?
                }
                _ => None,
            };
            plain.push(field.quoted, converted.as_deref().unwrap_or(field.value));
        }
        Some(plain.finish().into())
    }
}

/// The field, or the items of its arrays.
fn innermost(field: &Value) -> &Value {
    std::iter::successors(Some(field), |field| field.get("items")).last().unwrap_or(field)
}

/// Names a string that stands for values of several types.
pub const ANY_JSON: &str = "alluvium.AnyJson";

fn column_of(name: &str, field: &Value, kind: Type, logical: Logical) -> Column {
    let mut column = Column::of_field(name, kind);
    column.notes_mut().former_names = serde_json::from_value(field["aliases"].clone()).unwrap_or_default();
    if innermost(field)["name"] == ANY_JSON {
        column.visit(&mut |column| column.notes_mut().is_any_json = true);
    }
    if innermost(field)["type"] != "string"
        && matches!(logical, Logical::Date | Logical::Timestamp(_) | Logical::Time(_))
    {
        column.visit(&mut |column| column.notes_mut().counts_time = true);
    }
    column
}

fn is_unsigned_bigint(kind: &str) -> bool {
    let kind = kind.to_ascii_uppercase();
    kind.starts_with("BIGINT") && (kind.contains("UNSIGNED") || kind.contains("ZEROFILL"))
}

/// `None` leaves the field to inference.
fn describe(field: &Value, cdc: Cdc, depth: usize) -> Option<(Type, Logical)> {
    let name = field["name"].as_str().unwrap_or_default();
    let known = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."];
    let parameter = |name: &str| field["parameters"][name].as_str()?.parse::<i32>().ok();
    let plain = |kind| Some((kind, Logical::Plain));
    match (known.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or_default(), field["type"].as_str()?) {
        _ if depth > MAX_NESTING => None,
        ("Decimal", _) => {
            let scale = parameter("scale")?;
            let digits = parameter("connect.decimal.precision").unwrap_or(38).saturating_sub(scale.min(0)).max(scale);
            let kind = u8::try_from(digits).ok().and_then(|digits| Type::decimal(digits, scale.max(0) as u8));
            Some((kind.unwrap_or(Type::String), Logical::Decimal(scale)))
        }
        ("VariableScaleDecimal", _) => Some((Type::String, Logical::Unknown)),
        ("Date" | "IsoDate", _) => Some((Type::Date, Logical::Date)),
        ("Timestamp", _) => Some((Type::Timestamp, Logical::Timestamp(Some(TimeUnit::Millis)))),
        ("MicroTimestamp", _) => Some((Type::Timestamp, Logical::Timestamp(Some(TimeUnit::Micros)))),
        ("NanoTimestamp", _) => Some((Type::Timestamp, Logical::Timestamp(Some(TimeUnit::Nanos)))),
        ("ZonedTimestamp" | "IsoTimestamp", _) => Some((Type::Timestamp, Logical::Timestamp(None))),
        ("Time", _) => Some((Type::String, Logical::Time(TimeUnit::Millis))),
        ("MicroTime", _) => Some((Type::String, Logical::Time(TimeUnit::Micros))),
        ("NanoTime", _) => Some((Type::String, Logical::Time(TimeUnit::Nanos))),
        ("Bits", _) => Some((Type::Binary, Logical::Bits(parameter("length").map_or(0, i32::unsigned_abs)))),
        (_, "int64")
            if field["parameters"]["__debezium.source.column.type"].as_str().is_some_and(is_unsigned_bigint) =>
        {
            Some((Type::Decimal { precision: 20, scale: 0 }, Logical::Unsigned))
        }
        (_, "boolean") => plain(Type::Boolean),
        (_, "int8") => plain(Type::Byte),
        (_, "int16") => plain(Type::Short),
        (_, "int32") => plain(Type::Integer),
        (_, "int64") => plain(Type::Long),
        (_, "float" | "float32") => plain(Type::Float),
        (_, "double" | "float64") => plain(Type::Double),
        (_, "string") => plain(Type::String),
        (_, "bytes") => plain(Type::Binary),
        (_, "array") => describe(&field["items"], cdc, depth + 1).map(|(kind, logical)| (Type::array(kind), logical)),
        (_, "map") if field["keys"]["type"] == "string" => {
            plain(Type::map(Type::String, describe(&field["values"], cdc, depth + 1)?.0))
        }
        (_, "struct") => {
            let mut columns = Vec::new();
            for (name, field) in fields(field) {
                // Only the top level of a change event's row is converted.
                let is_converted =
                    |logical: &Logical| *logical == Logical::Plain || field["type"] == "string" || cdc == Cdc::Off;
                let (kind, logical) = describe(field, cdc, depth + 1).filter(|(_, logical)| is_converted(logical))?;
                columns.push(column_of(name, field, kind, logical));
            }
            plain(Type::Struct(columns)).filter(|(kind, _)| !kind.children().is_empty())
        }
        _ => None,
    }
}
