//! A file's statistics for the log, taken from those that Parquet has already gathered.
//!
//! A bound that cannot be stated safely is left out: a reader then opens the file, where a wrong
//! bound would make it skip rows.

use arrow_array::types::{Decimal128Type, DecimalType};
use chrono::DateTime;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::statistics::{Statistics, ValueStatistics};
use serde_json::Value;

use crate::delta::Definition;
use crate::model::{Column, Type};

const DEFAULT_INDEXED_COLUMNS: usize = 32;

#[derive(Clone, PartialEq, PartialOrd)]
enum Bound {
    Integer(i128),
    Real(f64),
    Text(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Min,
    Max,
}

struct Walk<'a> {
    definition: &'a Definition,
    file: &'a ParquetMetaData,
    /// The Parquet column that comes next.
    leaf: usize,
    room: usize,
    /// The columns that the table asks for, if it names any.
    named: Option<Vec<String>>,
}

/// The members of `minValues`, `maxValues` and `nullCount`.
type Members = [Vec<String>; 3];

pub fn json(definition: &Definition, file: &ParquetMetaData) -> String {
    let property = |name| definition.metadata.property(name);
    let named = property("delta.dataSkippingStatsColumns")
        .map(|list| list.split(',').map(|name| name.trim().replace('`', "").to_lowercase()).collect());
    // -1 means all of them.
    let room = property("delta.dataSkippingNumIndexedCols")
        .map_or(DEFAULT_INDEXED_COLUMNS, |count| count.trim().parse().unwrap_or(usize::MAX));
    let [min, max, nulls] = Walk { definition, file, leaf: 0, room, named }
        .columns(definition.data_columns(), "")
        .map(|members| members.join(","));
    let rows = file.file_metadata().num_rows();
    format!(r#"{{"numRecords":{rows},"minValues":{{{min}}},"maxValues":{{{max}}},"nullCount":{{{nulls}}}}}"#)
}

impl Walk<'_> {
    fn columns<'c>(&mut self, columns: impl Iterator<Item = &'c Column>, prefix: &str) -> Members {
        let mut members = Members::default();
        for column in columns {
            let path = format!("{prefix}{}", column.name.to_lowercase());
            let values = match &column.kind {
                Type::Struct(inner) => self
                    .columns(inner.iter(), &format!("{path}."))
                    .map(|members| (!members.is_empty()).then(|| format!("{{{}}}", members.join(",")))),
                kind => {
                    let wanted = match &self.named {
                        Some(named) => named.iter().any(|name| {
                            path.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
                        }),
                        None => self.room > 0,
                    };
                    let values = if wanted && kind.is_primitive() && *kind != Type::Void {
                        self.leaf_values(kind)
                    } else {
                        Default::default()
                    };
                    self.room = self.room.saturating_sub(1);
                    self.leaf += column.leaves();
                    values
                }
            };
            let name = Value::from(self.definition.physical_name(column));
            members
                .iter_mut()
                .zip(values)
                .for_each(|(members, value)| members.extend(value.map(|value| format!("{name}:{value}"))));
        }
        members
    }

    fn leaf_values(&self, kind: &Type) -> [Option<String>; 3] {
        let chunks = || {
            self.file.row_groups().iter().map(|group| (group.num_rows() as u64, group.column(self.leaf).statistics()))
        };
        let nulls: Option<u64> = chunks().map(|(_, statistics)| statistics?.null_count_opt()).sum();
        let extreme = |side: Side| {
            let with_values =
                chunks().filter(|(rows, statistics)| statistics.and_then(Statistics::null_count_opt) != Some(*rows));
            let bounds: Vec<Bound> =
                with_values.map(|(_, statistics)| bound(statistics?, kind, side)).collect::<Option<_>>()?;
            spell(bounds.into_iter().reduce(|a, b| if (b < a) == (side == Side::Min) { b } else { a })?, kind, side)
        };
        [extreme(Side::Min), extreme(Side::Max), nulls.map(|nulls| nulls.to_string())]
    }
}

fn bound(statistics: &Statistics, kind: &Type, side: Side) -> Option<Bound> {
    fn pick<T>(values: &ValueStatistics<T>, side: Side) -> Option<&T> {
        if side == Side::Min { values.min_opt() } else { values.max_opt() }
    }
    match statistics {
        Statistics::Boolean(values) => Some(Bound::Integer((*pick(values, side)?).into())),
        Statistics::Int32(values) => Some(Bound::Integer((*pick(values, side)?).into())),
        Statistics::Int64(values) => Some(Bound::Integer((*pick(values, side)?).into())),
        // A chunk that holds a NaN has no bounds, and so its file has none.
        Statistics::Float(values) => Some(Bound::Real((*pick(values, side)?).into())),
        Statistics::Double(values) => Some(Bound::Real(*pick(values, side)?)),
        Statistics::ByteArray(values) if *kind == Type::String => {
            Some(Bound::Text(pick(values, side)?.as_utf8().ok()?.to_owned()))
        }
        Statistics::FixedLenByteArray(values) => {
            let bytes = pick(values, side)?.data();
            let sign = if *bytes.first()? >= 0x80 { -1 } else { 0 };
            Some(Bound::Integer(bytes.iter().fold(sign, |value, byte| value << 8 | i128::from(*byte))))
        }
        _ => None,
    }
}

fn spell(bound: Bound, kind: &Type, side: Side) -> Option<String> {
    let time = |micros: i128, format: &str| {
        // The log holds milliseconds, so the bounds are rounded outwards.
        let millis = if side == Side::Min { micros } else { micros + 999 }.div_euclid(1000);
        let time = DateTime::from_timestamp_millis(millis.try_into().ok()?)?;
        (chrono::Datelike::year(&time) <= 9999).then(|| format!("\"{}\"", time.format(format)))
    };
    match (bound, kind) {
        (Bound::Text(text), _) => Some(Value::from(text).to_string()),
        (Bound::Real(value), _) => value.is_finite().then(|| Value::from(value).to_string()),
        (Bound::Integer(value), Type::Boolean) => Some((value != 0).to_string()),
        (Bound::Integer(value), Type::Decimal { precision, scale }) => {
            Some(Decimal128Type::format_decimal(value, *precision, *scale as i8))
        }
        (Bound::Integer(days), Type::Date) => time(days * 86_400_000_000, "%Y-%m-%d"),
        (Bound::Integer(micros), Type::Timestamp) => time(micros, "%Y-%m-%dT%H:%M:%S%.3fZ"),
        (Bound::Integer(micros), Type::TimestampNtz) => time(micros, "%Y-%m-%dT%H:%M:%S%.3f"),
        (Bound::Integer(value), _) => Some(value.to_string()),
    }
}
