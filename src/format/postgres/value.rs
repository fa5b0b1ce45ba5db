//! A datum as a value of its column's type, which is the one that Debezium's events give.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Buf;

use super::{Datum, EPOCH_MICROS, text};
use crate::format::change::logical::{day, instant};
use crate::format::change::quote_literally;
use crate::model::{Column, Field, FieldType, Scalar, TimeUnit, Type};
use crate::schema::Builder;
use crate::schema::time::{DAY_MICROS, DAYS, MICROS};

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f32),
    Double(f64),
    /// With its scale.
    Decimal(i128, u8),
    /// Also what its type cannot hold, such as a decimal's `NaN`.
    Text(Cow<'a, [u8]>),
    Bytes(Cow<'a, [u8]>),
    Uuid(&'a [u8; 16]),
    Days(i64),
    Micros(i64),
    /// An array or a struct.
    Json(Vec<u8>),
}

pub fn column_of(field: &Field) -> Column {
    let members = |members: Vec<(&str, Type)>| {
        Type::Struct(members.into_iter().map(|(name, kind)| Column::new(name, kind)).collect())
    };
    let kind = match field.kind.scalar {
        Scalar::Boolean | Scalar::Bits(1) => Type::Boolean,
        Scalar::Short => Type::Short,
        Scalar::Integer => Type::Integer,
        Scalar::Long | Scalar::Oid | Scalar::Interval => Type::Long,
        Scalar::Float => Type::Float,
        Scalar::Double => Type::Double,
        Scalar::Decimal(precision, scale) => Type::decimal(precision, scale).unwrap_or(Type::String),
        Scalar::Money(scale) => Type::decimal(38, scale).unwrap_or(Type::String),
        Scalar::Bytes | Scalar::Bits(_) => Type::Binary,
        Scalar::Date => Type::Date,
        Scalar::Timestamp => Type::Timestamp,
        Scalar::Point => {
            members(vec![("x", Type::Double), ("y", Type::Double), ("wkb", Type::Binary), ("srid", Type::Integer)])
        }
        Scalar::Vector => Type::array(Type::Double),
        Scalar::HalfVector => Type::array(Type::Float),
        Scalar::SparseVector => {
            members(vec![("dimensions", Type::Integer), ("vector", Type::map(Type::String, Type::Double))])
        }
        Scalar::Text | Scalar::Uuid | Scalar::ZonedTime | Scalar::Hstore | Scalar::Other => Type::String,
    };
    Column::of_field(&field.name, if field.kind.delimiter.is_some() { Type::array(kind) } else { kind })
}

impl<'a> Value<'a> {
    /// An unchanged value is null.
    #[inline(always)]
    pub fn of(datum: Datum<'a>, kind: FieldType) -> Self {
        match datum {
            Datum::Null | Datum::Unchanged => Self::Null,
            Datum::Copied(bytes) if kind.is_copied_in_binary() => {
                Self::of_binary(bytes, kind.scalar).unwrap_or(Self::Bytes(bytes.into()))
            }
            Datum::Text(bytes) | Datum::Copied(bytes) => text::value(bytes, kind),
        }
    }

    #[inline(always)]
    fn of_binary(bytes: &'a [u8], scalar: Scalar) -> Option<Self> {
        Some(match scalar {
            Scalar::Boolean => Self::Boolean(bytes == [1]),
            Scalar::Short => Self::Integer(i16::from_be_bytes(bytes.try_into().ok()?).into()),
            Scalar::Integer => Self::Integer(i32::from_be_bytes(bytes.try_into().ok()?).into()),
            Scalar::Long => Self::Integer(i64::from_be_bytes(bytes.try_into().ok()?)),
            Scalar::Float => Self::Float(f32::from_be_bytes(bytes.try_into().ok()?)),
            Scalar::Double => Self::Double(f64::from_be_bytes(bytes.try_into().ok()?)),
            Scalar::Decimal(_, scale) => numeric(bytes, scale)?,
            Scalar::Uuid => Self::Uuid(bytes.try_into().ok()?),
            Scalar::Date => Self::Days(match i32::from_be_bytes(bytes.try_into().ok()?) {
                i32::MAX => *DAYS.end(),
                i32::MIN => *DAYS.start(),
                days => i64::from(days) + EPOCH_MICROS / DAY_MICROS,
            }),
            Scalar::Timestamp => Self::Micros(match i64::from_be_bytes(bytes.try_into().ok()?) {
                i64::MAX => *MICROS.end(),
                i64::MIN => *MICROS.start(),
                micros => micros.saturating_add(EPOCH_MICROS),
            }),
            Scalar::Bytes => Self::Bytes(bytes.into()),
            _ => Self::Text(bytes.into()),
        })
    }

    /// False, with nothing added, unless it plainly fits.
    #[inline(always)]
    pub fn push_to(&self, builder: &mut Builder) -> bool {
        match (self, &builder.column.kind) {
            (Self::Null, _) => true,
            _ if builder.is_strict => false,
            (Self::Integer(value), Type::Long | Type::Integer | Type::Short)
            | (Self::Days(value), Type::Date)
            | (Self::Micros(value), Type::Timestamp | Type::TimestampNtz) => builder.push_integer(*value),
            (Self::Text(bytes), Type::String) | (Self::Bytes(bytes), Type::Binary) => builder.push_bytes(bytes),
            (Self::Boolean(value), Type::Boolean) => builder.push_boolean(*value),
            (Self::Double(value), Type::Double) => builder.push_real(*value),
            (Self::Float(value), Type::Float) => builder.push_real((*value).into()),
            (Self::Decimal(value, own), Type::Decimal { scale, .. }) if own == scale => builder.push_decimal(*value),
            (Self::Uuid(bytes), Type::String) => {
                builder.push_bytes(uuid::Uuid::from_bytes(**bytes).hyphenated().encode_lower(&mut [0; 36]).as_bytes())
            }
            _ => false,
        }
    }

    /// As JSON that decodes to it.
    pub fn spell(&self, out: &mut Vec<u8>) {
        let real = |text: String| match text.as_str() {
            "NaN" | "inf" | "-inf" => quote_literally(&text.replace("inf", "Infinity")),
            _ => text.into_bytes(),
        };
        match self {
            Self::Null => out.extend(b"null"),
            Self::Boolean(value) => out.extend(value.to_string().bytes()),
            Self::Integer(value) => out.extend(value.to_string().bytes()),
            Self::Float(value) => out.extend(real(format!("{value:?}"))),
            Self::Double(value) => out.extend(real(format!("{value:?}"))),
            Self::Decimal(value, scale) => {
                let digits = format!("{:01$}", value.unsigned_abs(), usize::from(*scale) + 1);
                let (whole, fraction) = digits.split_at(digits.len() - usize::from(*scale));
                let (sign, point) = (if *value < 0 { "-" } else { "" }, if *scale > 0 { "." } else { "" });
                out.extend([sign, whole, point, fraction].concat().bytes());
            }
            Self::Text(bytes) => out.extend(quote_literally(&String::from_utf8_lossy(bytes))),
            Self::Bytes(bytes) => out.extend(quote_literally(&STANDARD.encode(bytes))),
            Self::Uuid(bytes) => out.extend(quote_literally(&uuid::Uuid::from_bytes(**bytes).to_string())),
            Self::Days(days) => out.extend(quote_literally(&day(*days))),
            Self::Micros(micros) => out.extend(quote_literally(&instant(*micros, TimeUnit::Micros))),
            Self::Json(json) => out.extend_from_slice(json),
        }
    }

    pub fn json(&self) -> Vec<u8> {
        let mut json = Vec::new();
        self.spell(&mut json);
        json
    }
}

/// Digits of base 10,000, after their count, the first one's weight, the sign and a scale.
#[inline]
fn numeric(mut bytes: &[u8], scale: u8) -> Option<Value<'static>> {
    let (count, weight, sign) = (bytes.try_get_i16().ok()?, bytes.try_get_i16().ok()?, bytes.try_get_u16().ok()?);
    if sign == 0xC000 {
        return Some(Value::Text(b"NaN".into()));
    }
    let (digits, _) = bytes.get(2..)?.as_chunks::<2>();
    // The power of ten that the last digit counts, in the column's scale.
    let exponent = (i32::from(weight) + 1 - i32::from(count)) * 4 + i32::from(scale);
    let Some((last, first)) = digits.split_last() else { return Some(Value::Decimal(0, scale)) };
    let (last, cut) = (u16::from_be_bytes(*last), 10u16.checked_pow(exponent.min(0).unsigned_abs())?);
    let add = |sum: u128, digit: &[u8; 2]| sum.checked_mul(10_000)?.checked_add(u16::from_be_bytes(*digit).into());
    let value = first.iter().try_fold(0, add)?.checked_mul((10_000 / cut).into())?.checked_add((last / cut).into())?;
    let value = i128::try_from(value.checked_mul(10u128.checked_pow(exponent.max(0) as u32)?)?).ok()?;
    Some(Value::Decimal(if sign == 0x4000 { -value } else { value }, scale))
}
