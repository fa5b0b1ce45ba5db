//! Reads values from their text, in the styles that every connection is pinned to.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::{Datelike, NaiveDate};

use super::Value;
use crate::format::change::logical::time_of_day;
use crate::json::{Number, Object, quote};
use crate::model::{FieldType, Scalar};
use crate::schema::time::{DAY_MICROS, DAYS, MICROS};

/// PostgreSQL's own limit.
const MOST_DIMENSIONS: usize = 6;
/// A twelfth of 365.25 days.
const MONTH_MICROS: i128 = 2_629_800_000_000;

/// What cannot be read stays text.
#[inline]
pub fn value(text: &[u8], kind: FieldType) -> Value<'_> {
    let read = match kind.delimiter {
        Some(delimiter) => array(text, kind.scalar, delimiter),
        None if matches!(kind.scalar, Scalar::Text | Scalar::Uuid | Scalar::Other) => None,
        None => std::str::from_utf8(text).ok().and_then(|text| scalar(text, kind.scalar)),
    };
    read.unwrap_or(Value::Text(text.into()))
}

fn scalar(text: &str, scalar: Scalar) -> Option<Value<'static>> {
    Some(match scalar {
        Scalar::Boolean => Value::Boolean(text == "t"),
        Scalar::Bits(1) => Value::Boolean(Some(text).filter(|text| !text.is_empty())? == "1"),
        Scalar::Short | Scalar::Integer | Scalar::Long | Scalar::Oid => Value::Integer(text.parse().ok()?),
        Scalar::Float => Value::Float(text.parse().ok()?),
        Scalar::Double => Value::Double(text.parse().ok()?),
        Scalar::Decimal(_, scale) => Value::Decimal(Number::scan(text.as_bytes())?.scaled(scale.into())?, scale),
        Scalar::Money(scale) => {
            let cents: i128 = text.replace(|sign: char| !sign.is_ascii_digit(), "").parse().ok()?;
            Value::Decimal(if text.contains(['-', '(']) { -cents } else { cents }, scale)
        }
        Scalar::Bytes => {
            let digit = |digit: u8| char::from(digit).to_digit(16);
            let (pairs, _) = text.strip_prefix("\\x")?.as_bytes().as_chunks::<2>();
            Value::Bytes(pairs.iter().map(|[a, b]| Some((digit(*a)? << 4 | digit(*b)?) as u8)).collect::<Option<_>>()?)
        }
        Scalar::Bits(most) => Value::Bytes(bits(text, most).into()),
        Scalar::Date => Value::Days(match text {
            "infinity" => *DAYS.end(),
            "-infinity" => *DAYS.start(),
            _ => days(text.trim_end_matches(" BC"), text.ends_with(" BC"))?,
        }),
        Scalar::Timestamp => Value::Micros(match text {
            "infinity" => *MICROS.end(),
            "-infinity" => *MICROS.start(),
            _ => {
                let (date, time) = text.trim_end_matches(" BC").split_once(' ')?;
                let start = i128::from(days(date, text.ends_with(" BC"))?) * i128::from(DAY_MICROS);
                (start + i128::from(zoned(time)?)).clamp(i64::MIN.into(), i64::MAX.into()) as i64
            }
        }),
        Scalar::ZonedTime => Value::Text((time_of_day(zoned(text)?.rem_euclid(DAY_MICROS)) + "Z").into_bytes().into()),
        Scalar::Interval => Value::Integer(interval(text)?),
        Scalar::Point => point(text)?,
        Scalar::Hstore => Value::Text(hstore(text.as_bytes())?.into()),
        Scalar::Vector | Scalar::HalfVector => {
            let number = |text: &str| Some(Value::Double(text.parse().ok()?).json());
            let numbers =
                text.strip_prefix('[')?.strip_suffix(']')?.split(',').map(number).collect::<Option<Vec<_>>>()?;
            Value::Json([b"[", &numbers.join(&b',')[..], b"]"].concat())
        }
        Scalar::SparseVector => {
            let (entries, dimensions) = text.strip_prefix('{')?.split_once("}/")?;
            let mut vector = Object::default();
            for entry in entries.split(',').filter(|entry| !entry.is_empty()) {
                let (index, number) = entry.split_once(':')?;
                vector.push(&quote(index), &Value::Double(number.parse().ok()?).json());
            }
            let start = format!(r#"{{"dimensions":{},"vector":"#, dimensions.parse::<u32>().ok()?);
            Value::Json([start.as_bytes(), &vector.finish(), b"}"].concat())
        }
        Scalar::Text | Scalar::Uuid | Scalar::Other => return None,
    })
}

/// As one number with its high byte first, in as many bytes as the type may need if that is few.
fn bits(text: &str, most: u32) -> Vec<u8> {
    let byte = |bits: &[u8]| bits.iter().fold(0, |byte, bit| byte << 1 | bit & 1);
    let mut bytes = Vec::from_iter(text.as_bytes().rchunks(8).map(byte));
    bytes.resize(bytes.len().max(Some(most.div_ceil(8) as usize).filter(|length| *length <= 256).unwrap_or(0)), 0);
    bytes.reverse();
    bytes
}

fn days(date: &str, is_bc: bool) -> Option<i64> {
    let (year, rest) = date.split_once('-')?;
    let (year, (month, day)) = (i64::from(year.parse::<u32>().ok()?), rest.split_once('-')?);
    // The calendar repeats every 400 years, and PostgreSQL's reaches further than the library's.
    let year = if is_bc { 1 - year } else { year };
    let date = NaiveDate::from_ymd_opt(year.rem_euclid(400) as i32, month.parse().ok()?, day.parse().ok()?)?;
    Some(i64::from(date.num_days_from_ce()) - 719_163 + year.div_euclid(400) * 146_097)
}

/// `13:05:00.25`, or only its first parts, in microseconds.
fn clock(text: &str) -> Option<i64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let part = |(part, unit): (&str, i64)| Some(i64::from(part.parse::<u8>().ok()?) * unit);
    let seconds = whole.split(':').zip([3600, 60, 1]).map(part).sum::<Option<i64>>()?;
    let scale = 10i64.pow(6u32.checked_sub(fraction.len().try_into().ok()?)?);
    Some(seconds * 1_000_000 + i64::from(fraction.parse::<u32>().ok()?) * scale)
}

/// A time of day, less its offset if it has one.
fn zoned(text: &str) -> Option<i64> {
    let Some(sign) = text.find(['+', '-']) else { return clock(text) };
    let (time, offset) = (clock(&text[..sign])?, clock(&text[sign + 1..])?);
    Some(if text[sign..].starts_with('+') { time - offset } else { time + offset })
}

/// Microseconds, from `P1Y2M3DT4H5M6.5S`.
fn interval(text: &str) -> Option<i64> {
    match text {
        "infinity" => return Some(i64::MAX),
        "-infinity" => return Some(i64::MIN),
        _ => {}
    }
    let (mut micros, mut is_time) = (0i128, false);
    for part in text.strip_prefix('P')?.split_inclusive(|sign: char| sign.is_ascii_uppercase()) {
        let (unit, number) = part.as_bytes().split_last()?;
        let unit = match (unit, is_time) {
            (b'T', _) => {
                is_time = true;
                continue;
            }
            (b'Y', _) => 12 * MONTH_MICROS,
            (b'M', false) => MONTH_MICROS,
            (b'D', _) => DAY_MICROS.into(),
            (b'H', _) => 3_600_000_000,
            (b'M', true) => 60_000_000,
            _ => 1_000_000,
        };
        micros = micros.checked_add(Number::scan(number)?.scaled(6)?.checked_mul(unit / 1_000_000)?)?;
    }
    micros.try_into().ok()
}

fn point(text: &str) -> Option<Value<'static>> {
    let (x, y) = text.strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
    let (x, y): (f64, f64) = (x.parse().ok()?, y.parse().ok()?);
    let well_known = STANDARD.encode([&[1, 1, 0, 0, 0][..], &x.to_le_bytes(), &y.to_le_bytes()].concat());
    let mut point = Object::default();
    point.push(b"\"x\"", &Value::Double(x).json());
    point.push(b"\"y\"", &Value::Double(y).json());
    point.push(b"\"wkb\"", &quote(&well_known));
    Some(Value::Json(point.finish().into()))
}

/// Takes an item that is in quotes, or runs up to one of `ends`. The inner `None` is a null.
fn item<'a>(rest: &mut &'a [u8], ends: [u8; 2]) -> Option<Option<Cow<'a, [u8]>>> {
    if !rest.starts_with(b"\"") {
        let bare = rest.split_off(..memchr::memchr2(ends[0], ends[1], rest).unwrap_or(rest.len()))?;
        return Some((bare != b"NULL").then_some(bare.into()));
    }
    rest.split_off_first();
    let mut text = Vec::new();
    loop {
        match rest.split_off_first()? {
            b'"' => return Some(Some(text.into())),
            b'\\' => text.push(*rest.split_off_first()?),
            byte => text.push(*byte),
        }
    }
}

/// A JSON object, from `"a"=>"1", "b"=>NULL`.
fn hstore(mut rest: &[u8]) -> Option<Vec<u8>> {
    let (mut object, json) = (Object::default(), |text: Cow<[u8]>| quote(&String::from_utf8_lossy(&text)));
    while !rest.is_empty() {
        let name = item(&mut rest, [b'='; 2])??;
        rest = rest.strip_prefix(b"=>")?;
        object.push(&json(name), &item(&mut rest, [b','; 2])?.map_or(b"null".to_vec(), json));
        rest = rest.strip_prefix(b", ").unwrap_or(rest);
    }
    Some(object.finish().into())
}

/// Its bounds are left out, and one of several dimensions is nested.
fn array(text: &[u8], scalar: Scalar, delimiter: u8) -> Option<Value<'static>> {
    let (mut rest, mut json, mut depth) = (&text[memchr::memchr(b'{', text)?..], Vec::new(), 0);
    loop {
        while let Some(inner) = rest.strip_prefix(b"{") {
            (rest, depth) = (inner, Some(depth + 1).filter(|depth| *depth <= MOST_DIMENSIONS)?);
            json.push(b'[');
        }
        if !rest.starts_with(b"}") || !json.ends_with(b"[") {
            let (item, kind) = (item(&mut rest, [delimiter, b'}'])?, FieldType { scalar, delimiter: None });
            item.as_deref().map_or(Value::Null, |item| value(item, kind)).spell(&mut json);
        }
        while let Some(outer) = rest.strip_prefix(b"}") {
            (rest, depth) = (outer, depth - 1);
            json.push(b']');
            if depth == 0 {
                return rest.is_empty().then_some(Value::Json(json));
            }
        }
        rest = rest.strip_prefix(&[delimiter])?;
        json.push(b',');
    }
}
