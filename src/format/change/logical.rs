//! Debezium's spellings of decimals and times, rewritten as JSON that decodes to the right value.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::{DateTime, SecondsFormat};
use num_bigint::BigInt;

use crate::json::{integer, items, member, members, quote, string};
use crate::model::{Column, TimeUnit, Timestamp, Type};
use crate::schema::time::{DAY_MICROS, DAYS, MICROS};

/// PostgreSQL's `numeric` has at most 131,072 digits before the point and 16,383 after.
const MAX_DECIMAL_BYTES: usize = 64 << 10;
const MAX_SCALE: u32 = 131_072;
/// More are written as an exponent, so that a short event cannot fill the memory.
const MAX_ZEROS: usize = 100;
/// Days that stand for an infinite date, as streamed and as in a snapshot.
const INFINITE_DAYS: [i64; 2] = [-2_147_472_692, -622_191_234];
const MINUS_INFINITE_DAYS: [i64; 2] = [-2_147_472_691, -625_821_272];
/// From here on, a number stands for an infinite time.
const INFINITE: u64 = 9_223_372_036_825_200_000;

/// How a value is spelled, or in an array, each of its items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logical {
    Plain,
    /// No schema block says. Only a decimal that carries its own scale can be recognised.
    Unknown,
    /// Base64 of the digits, with this scale.
    Decimal(i32),
    /// As `Decimal` or as text. The scale is the user's word, and the connector's mode may not be known.
    DeclaredDecimal(u8, Option<Decimals>),
    /// The column is another engine's decimal, whose scale need not be the database's.
    UnscaledDecimal,
    Date,
    /// As `Date`, but no schema block says that a number counts days.
    DeclaredDate,
    /// `None` leaves a number to `--time-unit`.
    Timestamp(Option<TimeUnit>),
    Time(TimeUnit),
    /// Base64 of little-endian bytes, for this many bits.
    Bits(u32),
    /// A `BIGINT UNSIGNED`, which wraps to a negative number.
    Unsigned,
}

/// A connector's `decimal.handling.mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decimals {
    Base64,
    Text,
}

impl Decimals {
    /// The mode that a value shows, unless it could be of both.
    pub fn of(value: &[u8]) -> Option<Self> {
        let text = string(value)?;
        match (STANDARD.decode(&*text).is_ok(), text.parse::<f64>().is_ok()) {
            (true, false) => Some(Self::Base64),
            (false, true) => Some(Self::Text),
            _ => None,
        }
    }
}

impl Logical {
    /// What a column's type says of a value that has no schema block.
    pub fn declared(kind: &Type, mode: Option<Decimals>) -> Self {
        match kind {
            Type::Decimal { scale, .. } => Self::DeclaredDecimal(*scale, mode),
            Type::Timestamp | Type::TimestampNtz => Self::Timestamp(None),
            Type::Date => Self::DeclaredDate,
            Type::Array(element) => Self::declared(&element.kind, mode),
            _ => Self::Unknown,
        }
    }

    /// A column of numbers keeps a time's number, unless the source's own schema once said that it had numbers.
    pub fn for_column(self, column: &Column) -> Self {
        match (self, &column.kind) {
            (_, Type::Array(element)) => self.for_column(element),
            _ if column.notes.is_typed && !column.notes.is_fixed => self,
            (Self::Date | Self::Timestamp(_) | Self::Time(_), Type::Long | Type::Integer) => Self::Plain,
            _ => self,
        }
    }

    /// False for most values, at little cost.
    #[inline(always)]
    pub fn may_convert(self, value: &[u8]) -> bool {
        match self {
            Self::Plain => false,
            Self::Unknown => matches!(value, [b'[' | b'{', ..]),
            Self::Timestamp(None) => !matches!(value, [b'"', b'0'..=b'9', _, _, _, b'-', ..]),
            _ => true,
        }
    }

    /// `None` if the value is right as it is.
    pub fn convert(self, value: &[u8]) -> Result<Option<Vec<u8>>, String> {
        let text = match (self, value.first()) {
            (Self::Plain, _) | (_, Some(b'n')) => None,
            (_, Some(b'[')) => return self.convert_items(value),
            (_, Some(b'{')) => variable_decimal(value),
            (Self::Decimal(scale), _) => string(value).and_then(|digits| decimal(&digits, scale)),
            (Self::DeclaredDecimal(scale, mode), _) => {
                match (string(value).and_then(|text| decimal(&text, scale.into())), Decimals::of(value).or(mode)) {
                    (Some(_), None) => {
                        return Err(
                            "could be digits or base64; redrive with --decimals text or --decimals base64".to_owned()
                        );
                    }
                    (decimal, mode) => decimal.filter(|_| mode == Some(Decimals::Base64)),
                }
            }
            (Self::UnscaledDecimal, _) if Decimals::of(value) == Some(Decimals::Base64) => {
                return Err("is a decimal without its scale; give the database's type with --schema".to_owned());
            }
            (Self::Date, _) => date(value),
            (Self::DeclaredDate, _) => infinite_date(value).map(day),
            (Self::Bits(length), _) => string(value).and_then(|base64| big_endian(&base64, length)),
            (Self::Unsigned, _) => return Ok(integer(value).map(|wrapped| (wrapped as u64).to_string().into_bytes())),
            (Self::Timestamp(unit), _) => timestamp(value, unit),
            (Self::Time(unit), _) => integer(value).and_then(|number| unit.micros(number)).map(time_of_day),
            (Self::Unknown | Self::UnscaledDecimal, _) => None,
        };
        Ok(text.map(|text| quote(&text)))
    }

    fn convert_items(self, array: &[u8]) -> Result<Option<Vec<u8>>, String> {
        if self == Self::Unknown && memchr::memchr(b'{', array).is_none() {
            return Ok(None);
        }
        let convert = |item: &[u8]| Ok(self.convert(item)?.unwrap_or_else(|| item.to_vec()));
        let converted =
            items(array).unwrap_or_default().into_iter().map(convert).collect::<Result<Vec<_>, String>>()?;
        Ok(Some([b"[", &converted.join(&b',')[..], b"]"].concat()))
    }
}

pub fn variable_decimal(value: &[u8]) -> Option<String> {
    let fields = members(value).ok().filter(|fields| fields.len() == 2)?;
    decimal(&string(member(&fields, "value")?)?, integer(member(&fields, "scale")?)?.try_into().ok()?)
}

pub fn decimal(base64: &str, scale: i32) -> Option<String> {
    decimal_of(&STANDARD.decode(base64).ok()?, scale)
}

/// From big-endian two's complement.
pub fn decimal_of(bytes: &[u8], scale: i32) -> Option<String> {
    let bytes = Some(bytes).filter(|bytes| (1..=MAX_DECIMAL_BYTES).contains(&bytes.len()))?;
    let places = Some(scale.unsigned_abs()).filter(|places| *places <= MAX_SCALE)? as usize;
    let number = BigInt::from_signed_bytes_be(bytes).to_string();
    let (sign, digits) = number.strip_prefix('-').map_or(("", &number[..]), |digits| ("-", digits));
    if places > digits.len() + MAX_ZEROS {
        return Some(format!("{number}e{}", -scale));
    }
    if scale <= 0 {
        return Some(format!("{number}{}", "0".repeat(if digits == "0" { 0 } else { places })));
    }
    let padded = "0".repeat((places + 1).saturating_sub(digits.len())) + digits;
    let (whole, fraction) = padded.split_at(padded.len() - places);
    Some(format!("{sign}{whole}.{fraction}"))
}

fn big_endian(base64: &str, bits: u32) -> Option<String> {
    let mut bytes = STANDARD.decode(base64).ok()?;
    // High bytes that are zero may be left out. A type of no fixed length has a huge one.
    bytes.resize(bytes.len().max(Some(bits.div_ceil(8) as usize).filter(|length| *length <= 256).unwrap_or(0)), 0);
    bytes.reverse();
    Some(STANDARD.encode(bytes))
}

/// A number that is out of range gets its unit, so that it is not read in another.
pub fn day(days: i64) -> String {
    match DAYS.contains(&days) {
        true => Timestamp(days * DAY_MICROS).to_string().split('T').next().unwrap_or_default().to_owned(),
        false => format!("{days} days since 1970"),
    }
}

/// As [`day`], for a time.
pub fn instant(number: i64, unit: TimeUnit) -> String {
    match unit.micros(number).filter(|micros| MICROS.contains(micros)) {
        _ if unit == TimeUnit::Nanos && number % 1000 != 0 => {
            DateTime::from_timestamp_nanos(number).to_rfc3339_opts(SecondsFormat::Nanos, true)
        }
        Some(micros) => Timestamp(micros).to_string(),
        None => format!("{number} {} since 1970", unit.name()),
    }
}

fn infinite_date(value: &[u8]) -> Option<i64> {
    let is_one_of = |numbers: [i64; 2]| integer(value).is_some_and(|days| numbers.contains(&days));
    match value {
        _ if value == b"\"infinity\"" || is_one_of(INFINITE_DAYS) => Some(*DAYS.end()),
        _ if value == b"\"-infinity\"" || is_one_of(MINUS_INFINITE_DAYS) => Some(*DAYS.start()),
        _ => None,
    }
}

fn date(value: &[u8]) -> Option<String> {
    infinite_date(value).or(integer(value)).map(day).or_else(|| string(value)?.strip_suffix('Z').map(str::to_owned))
}

fn timestamp(value: &[u8], unit: Option<TimeUnit>) -> Option<String> {
    let infinite = if unit == Some(TimeUnit::Millis) { INFINITE / 1000 } else { INFINITE };
    let micros = match (value, integer(value)) {
        (b"\"infinity\"", _) => *MICROS.end(),
        (b"\"-infinity\"", _) => *MICROS.start(),
        (_, Some(number)) if number.unsigned_abs() >= infinite => {
            *if number > 0 { MICROS.end() } else { MICROS.start() }
        }
        (_, number) => return Some(instant(number?, unit?)),
    };
    Some(Timestamp(micros).to_string())
}

/// MySQL's `TIME` may be negative, or longer than a day.
pub fn time_of_day(micros: i64) -> String {
    let (sign, seconds, fraction) =
        (if micros < 0 { "-" } else { "" }, micros.unsigned_abs() / 1_000_000, micros.unsigned_abs() % 1_000_000);
    let fraction = format!(".{fraction:06}");
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    format!("{sign}{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_respelled() {
        for (logical, sent, expected) in [
            (Logical::Decimal(2), r#""Jw8=""#, r#""99.99""#),
            (Logical::Decimal(2), r#""/w==""#, r#""-0.01""#),
            (Logical::Decimal(-3), r#""DA==""#, r#""12000""#),
            (Logical::Decimal(1), r#"["AQ==",null]"#, r#"["0.1",null]"#),
            (Logical::DeclaredDecimal(2, None), r#""12.50""#, r#""12.50""#),
            (Logical::Unknown, r#"{"scale":0,"value":"AQ=="}"#, r#""1""#),
            (Logical::Unknown, r#"{"scale":2000000000,"value":"AQ=="}"#, r#"{"scale":2000000000,"value":"AQ=="}"#),
            (Logical::Unknown, r#"{"scale":131072,"value":"/w=="}"#, r#""-1e-131072""#),
            (Logical::Date, "-1", r#""1969-12-31""#),
            (Logical::Timestamp(Some(TimeUnit::Nanos)), "-1", r#""1969-12-31T23:59:59.999999999Z""#),
            (Logical::Timestamp(Some(TimeUnit::Millis)), "253402300800000", r#""253402300800000 ms since 1970""#),
            (Logical::Date, "20240325", r#""20240325 days since 1970""#),
            (Logical::DeclaredDate, "20240325", "20240325"),
            (Logical::DeclaredDate, "-2147472691", r#""0001-01-01""#),
            (Logical::Bits(24), r#""NBI=""#, r#""ABI0""#),
            (Logical::Unsigned, "[-1,7]", "[18446744073709551615,7]"),
            (Logical::Timestamp(Some(TimeUnit::Millis)), "9223372036825200000", r#""9999-12-31T23:59:59.999999Z""#),
            (Logical::Timestamp(None), "-9223372036854775808", r#""0001-01-01T00:00:00Z""#),
            (Logical::Time(TimeUnit::Micros), "-90061500000", r#""-25:01:01.5""#),
        ] {
            let converted = logical.convert(sent.as_bytes()).unwrap().map(|text| String::from_utf8(text).unwrap());
            assert_eq!(converted.as_deref().unwrap_or(sent), expected);
        }
        assert!(Logical::DeclaredDecimal(2, None).convert(br#""1234""#).is_err());
    }
}
