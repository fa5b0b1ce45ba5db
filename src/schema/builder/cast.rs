//! Puts a string, a number or a boolean into a column of any primitive type, if nothing is lost.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_PAD_INDIFFERENT, URL_SAFE_PAD_INDIFFERENT};
use parquet_variant::VariantBuilder;
use parquet_variant_json::JsonToVariant;

use super::{Builder, Values};
use crate::json::Number;
use crate::model::{DateOrder, TimeUnit, Type};
use crate::schema::time;

impl Builder {
    /// Each `push` adds one value, or returns false and adds nothing.
    #[inline(always)]
    pub fn push_integer(&mut self, value: i64) -> bool {
        let Values::Integers(values) = &mut self.values else {
            return self.push_text(value.to_string().as_bytes(), TimeUnit::Micros);
        };
        let fits = match self.column.kind {
            Type::Long => true,
            Type::Timestamp | Type::TimestampNtz => time::MICROS.contains(&value),
            Type::Boolean => matches!(value, 0 | 1),
            Type::Byte => i8::try_from(value).is_ok(),
            Type::Short => i16::try_from(value).is_ok(),
            Type::Integer => i32::try_from(value).is_ok(),
            Type::Date => time::DAYS.contains(&value),
            _ => false,
        };
        if fits {
            values.push(value);
            self.nulls.push_value();
        }
        fits
    }

    #[inline(always)]
    pub fn push_bytes(&mut self, bytes: &[u8]) -> bool {
        let Values::Bytes { offsets, data } = &mut self.values else { return false };
        data.extend_from_slice(bytes);
        offsets.push(data.len() as i32);
        self.nulls.push_value();
        true
    }

    #[inline(always)]
    pub fn push_real(&mut self, value: f64) -> bool {
        let Values::Reals(values) = &mut self.values else { return false };
        values.push(value);
        self.nulls.push_value();
        true
    }

    #[inline(always)]
    pub fn push_number(&mut self, number: Number, unit: TimeUnit) -> bool {
        match self.column.kind {
            Type::Double => number.to_double().is_some_and(|value| self.push_real(value)),
            Type::Long | Type::Integer | Type::Short | Type::Byte | Type::Boolean => {
                number.to_long().is_some_and(|value| self.push_integer(value))
            }
            _ => self.push_rare_number(number, unit),
        }
    }

    fn push_rare_number(&mut self, number: Number, unit: TimeUnit) -> bool {
        match &self.column.kind {
            Type::Float => number.to_float().is_some_and(|value| self.push_real(value.into())),
            Type::String => self.push_bytes(number.text),
            Type::Timestamp | Type::TimestampNtz => {
                let micros = self
                    .unit(unit)
                    .and_then(|unit| number.shifted(unit.scale()))
                    .and_then(|(micros, _)| micros.try_into().ok());
                micros.is_some_and(|micros| self.push_integer(micros))
            }
            // 20240325 is past the last day that a count of days could mean.
            Type::Date => {
                time::date(number.text, None).or(number.to_long()).is_some_and(|days| self.push_integer(days))
            }
            Type::Decimal { scale, .. } => number.scaled((*scale).into()).is_some_and(|value| self.push_decimal(value)),
            _ => false,
        }
    }

    /// `value` is in the column's scale.
    pub fn push_decimal(&mut self, value: i128) -> bool {
        let (Values::Decimals(values), Type::Decimal { precision, .. }) = (&mut self.values, &self.column.kind) else {
            return false;
        };
        let fits = value.unsigned_abs() < 10u128.pow((*precision).into());
        if fits {
            values.push(value);
            self.nulls.push_value();
        }
        fits
    }

    #[inline]
    pub fn push_boolean(&mut self, value: bool) -> bool {
        match self.column.kind {
            Type::Boolean => self.push_integer(value.into()),
            Type::String => self.push_bytes(if value { b"true" } else { b"false" }),
            _ => false,
        }
    }

    /// `json` is any value's text.
    pub fn push_variant(&mut self, json: &[u8]) -> bool {
        let row = self.len();
        let (Type::Variant(_), Values::Struct(parts)) = (&self.column.kind, &mut self.values) else { return false };
        let mut variant = VariantBuilder::new();
        if variant.append_json(&String::from_utf8_lossy(json)).is_err() {
            return false;
        }
        for (part, bytes) in parts.builders.iter_mut().zip(<[Vec<u8>; 2]>::from(variant.finish())) {
            part.pad(row);
            part.push_bytes(&bytes);
        }
        self.nulls.push_value();
        true
    }

    /// What a number counts in this column, if `given` or an earlier value says.
    pub fn unit(&self, given: TimeUnit) -> Option<TimeUnit> {
        let notes = &self.column.notes;
        let micros = (notes.reads_micros && !self.may_settle).then_some(TimeUnit::Micros);
        Some(given).filter(|unit| *unit != TimeUnit::Auto).or(notes.time_unit).or(micros)
    }

    /// Reads a time in this column's order of day and month. Text that would settle the order waits for inference.
    pub fn time_in(&self, text: &[u8], read: fn(&[u8], Option<DateOrder>) -> Option<i64>) -> Option<i64> {
        let order = self.column.notes.date_order;
        read(text, order).filter(|_| !self.may_settle || order.is_some() || time::order_shown(text).is_none())
    }

    /// `text` is a string's content.
    pub fn push_text(&mut self, text: &[u8], unit: TimeUnit) -> bool {
        let as_number =
            |builder: &mut Self| Number::in_string(text).is_some_and(|number| builder.push_number(number, unit));
        match self.column.kind {
            Type::String => self.push_bytes(text),
            Type::Timestamp | Type::TimestampNtz => {
                match time::rfc3339(text).or_else(|| self.time_in(text, time::timestamp)) {
                    Some(micros) => self.push_integer(micros),
                    // A quoted "2024" is far more likely a year than two milliseconds into 1970.
                    None => text.len() > 8 && as_number(self),
                }
            }
            Type::Date => self.time_in(text, time::date).is_some_and(|days| self.push_integer(days)),
            Type::Binary => {
                let bytes = STANDARD_PAD_INDIFFERENT.decode(text).or_else(|_| URL_SAFE_PAD_INDIFFERENT.decode(text));
                bytes.is_ok_and(|bytes| self.push_bytes(&bytes))
            }
            Type::Boolean if text.trim_ascii().eq_ignore_ascii_case(b"true") => self.push_boolean(true),
            Type::Boolean if text.trim_ascii().eq_ignore_ascii_case(b"false") => self.push_boolean(false),
            Type::Float | Type::Double if text == b"NaN" => self.push_real(f64::NAN),
            Type::Float | Type::Double if text == b"Infinity" => self.push_real(f64::INFINITY),
            Type::Float | Type::Double if text == b"-Infinity" => self.push_real(f64::NEG_INFINITY),
            _ => as_number(self),
        }
    }
}
