//! From a column's type in the catalog to how its values are read. No I/O.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::model::{FieldType, Scalar};

/// Built-in types have ids below this.
const FIRST_USERS: u32 = 16_384;
/// A type's modifier counts a value's header too.
const HEADER: i32 = 4;

#[derive(Deserialize)]
pub struct TypeRow {
    name: String,
    /// `d` for a domain, `e` for an enum, and `b` for a base type.
    kind: char,
    base: u32,
    modifier: i32,
    item: Option<u32>,
    delimiter: u8,
    labels: Vec<i32>,
}

pub struct Types {
    rows: BTreeMap<u32, TypeRow>,
    money_scale: u8,
}

impl Types {
    pub fn new(rows: BTreeMap<u32, TypeRow>, money_scale: u8) -> Self {
        Self { rows, money_scale }
    }

    /// With its labels, if it is of an enum.
    pub fn resolve(&self, mut id: u32, mut modifier: i32) -> (FieldType, Vec<i32>) {
        let mut delimiter = None;
        for _ in 0..self.rows.len() {
            match self.rows.get(&id) {
                Some(row) if row.kind == 'd' => (id, modifier) = (row.base, row.modifier),
                Some(TypeRow { item: Some(item), delimiter: own, .. }) if delimiter.is_none() => {
                    (id, delimiter) = (*item, Some(*own))
                }
                Some(row) => {
                    return (FieldType { scalar: self.scalar(id, row, modifier), delimiter }, row.labels.clone());
                }
                None => break,
            }
        }
        (FieldType { scalar: Scalar::Other, delimiter }, Vec::new())
    }

    fn scalar(&self, id: u32, row: &TypeRow, modifier: i32) -> Scalar {
        match (row.name.as_str(), id < FIRST_USERS) {
            _ if row.kind == 'e' => Scalar::Text,
            _ if row.kind != 'b' => Scalar::Other,
            ("bool", true) => Scalar::Boolean,
            ("int2", true) => Scalar::Short,
            ("int4", true) => Scalar::Integer,
            ("int8", true) => Scalar::Long,
            ("oid", true) => Scalar::Oid,
            ("float4", true) => Scalar::Float,
            ("float8", true) => Scalar::Double,
            ("numeric", true) if modifier >= HEADER => {
                // The scale has eleven bits, and may be negative or pass the precision.
                let (precision, scale) = ((modifier - HEADER) >> 16, (((modifier - HEADER) & 0x7FF) ^ 0x400) - 0x400);
                match (precision - scale.min(0)).max(scale) {
                    digits @ ..=38 => Scalar::Decimal(digits as u8, scale.max(0) as u8),
                    _ => Scalar::Other,
                }
            }
            ("money", true) => Scalar::Money(self.money_scale.min(18)),
            ("text" | "varchar" | "bpchar" | "json", true) => Scalar::Text,
            ("bytea", true) => Scalar::Bytes,
            ("bit" | "varbit", true) => Scalar::Bits(modifier.max(0) as u32),
            ("uuid", true) => Scalar::Uuid,
            ("date", true) => Scalar::Date,
            ("timestamp" | "timestamptz", true) => Scalar::Timestamp,
            ("timetz", true) => Scalar::ZonedTime,
            ("interval", true) => Scalar::Interval,
            ("point", true) => Scalar::Point,
            ("hstore", false) => Scalar::Hstore,
            ("vector", false) => Scalar::Vector,
            ("halfvec", false) => Scalar::HalfVector,
            ("sparsevec", false) => Scalar::SparseVector,
            _ => Scalar::Other,
        }
    }
}
