//! Reads Avro's binary encoding, checks a record's size before it is decoded, and spells a record as JSON.

use std::io::Write;

use arrow_array::IntervalMonthDayNanoArray;
use arrow_buffer::IntervalMonthDayNano;
use arrow_cast::display::array_value_to_string;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::container::{long, sized};
use super::schema::{BRANCH, Field, Kind, Node, Tree, VALUE};
use crate::format::change::logical;
use crate::json::{Object, quote};
use crate::model::{MAX_DEPTH, TimeUnit};
use crate::schema::time::DAY_MICROS;

/// One value, or the start of one that holds others.
#[derive(Clone, Copy)]
pub enum Token<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f32),
    Double(f64),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Decimal(&'a [u8], u32),
    Uuid(&'a [u8]),
    Duration(&'a [u8]),
    Date(i64),
    Time(i64, TimeUnit),
    Timestamp(i64, TimeUnit),
    Array(&'a Node),
    Map(&'a Node),
    Record(&'a [Field]),
    /// The record with this number comes next.
    Recursion(usize),
    /// A value of this type comes next, and is to be stored with the type's name.
    Branch(&'a Node),
}

#[derive(Clone, Copy)]
pub struct Datum<'a> {
    pub tree: &'a Tree,
    pub bytes: &'a [u8],
}

/// Takes a token off the front of `rest`. Like all below, it gives `None` if the bytes are damaged.
#[inline(always)]
pub fn token<'a>(mut node: &'a Node, rest: &mut &'a [u8]) -> Option<Token<'a>> {
    let index = |rest: &mut &[u8]| usize::try_from(long(rest)?).ok();
    while let Kind::Union(branches) = &node.kind {
        let branch = branches.get(index(rest)?)?;
        if node.names_branch && branch.name.is_some() {
            return Some(Token::Branch(branch));
        }
        node = branch;
    }
    let mut bytes = |length: Option<usize>| match length {
        Some(length) => rest.split_off(..length),
        None => sized(rest),
    };
    Some(match &node.kind {
        Kind::Null | Kind::Union(_) => Token::Null,
        Kind::Boolean => Token::Boolean(bytes(Some(1))?[0] != 0),
        Kind::Float => Token::Float(f32::from_le_bytes(bytes(Some(4))?.try_into().ok()?)),
        Kind::Double => Token::Double(f64::from_le_bytes(bytes(Some(8))?.try_into().ok()?)),
        Kind::String => Token::Text(bytes(None)?),
        Kind::Bytes(length) => Token::Bytes(bytes(*length)?),
        Kind::Decimal { length, scale, .. } => Token::Decimal(bytes(*length)?, *scale),
        Kind::Uuid => Token::Uuid(bytes(Some(16))?),
        Kind::Duration => Token::Duration(bytes(Some(12))?),
        Kind::Int => Token::Integer(i32::try_from(long(rest)?).ok()?.into()),
        Kind::Long => Token::Integer(long(rest)?),
        Kind::Date => Token::Date(long(rest)?),
        Kind::Time(unit) => Token::Time(long(rest)?, *unit),
        Kind::Timestamp(unit) => Token::Timestamp(long(rest)?, *unit),
        Kind::Enum(symbols) => Token::Text(symbols.get(index(rest)?)?.as_bytes()),
        Kind::Array(item) => Token::Array(item),
        Kind::Map(value) => Token::Map(value),
        Kind::Record(fields) => Token::Record(fields),
        Kind::Recursion(number) => Token::Recursion(*number),
    })
}

/// Has `each` take the items of an array or the entries of a map.
#[inline(always)]
pub fn for_each_item<'a>(rest: &mut &'a [u8], mut each: impl FnMut(&mut &'a [u8]) -> Option<()>) -> Option<()> {
    loop {
        let count = long(rest)?;
        match count {
            0 => return Some(()),
            // A negative count is followed by the items' size.
            ..0 => _ = long(rest)?,
            _ => {}
        }
        (0..count.unsigned_abs()).try_for_each(|_| each(rest))?;
    }
}

/// Takes the decoded sizes of values out of `room`. A few bytes can claim two billion nulls.
pub struct Measure<'a> {
    pub tree: &'a Tree,
    /// Negative once it has run out.
    pub room: isize,
    /// Past [`MAX_DEPTH`] once a recursion has gone too deep.
    pub depth: usize,
}

impl<'a> Measure<'a> {
    /// Takes a value off the front of `rest`.
    #[inline(always)]
    pub fn value(&mut self, node: &'a Node, rest: &mut &'a [u8]) -> Option<()> {
        match token(node, rest)? {
            Token::Text(bytes) => self.text(bytes)?,
            Token::Bytes(bytes) | Token::Decimal(bytes, _) => self.room -= bytes.len() as isize,
            holder @ (Token::Record(_) | Token::Array(_) | Token::Map(_) | Token::Recursion(_) | Token::Branch(_)) => {
                *rest = self.inside(holder, rest)?
            }
            _ => {}
        }
        (self.room >= 0).then_some(())
    }

    #[inline(always)]
    fn text(&mut self, text: &[u8]) -> Option<()> {
        self.room -= text.len() as isize;
        (text.is_ascii() || simdutf8::basic::from_utf8(text).is_ok()).then_some(())
    }

    fn inside(&mut self, holder: Token<'a>, mut rest: &'a [u8]) -> Option<&'a [u8]> {
        let levels = usize::from(!matches!(holder, Token::Recursion(_)));
        self.depth += levels;
        match holder {
            _ if self.depth > MAX_DEPTH => return None,
            Token::Record(fields) => {
                for field in fields {
                    self.value(&field.node, &mut rest)?;
                }
            }
            Token::Array(item) | Token::Map(item) => for_each_item(&mut rest, |rest| {
                self.room -= item.bytes as isize;
                if matches!(holder, Token::Map(_)) {
                    self.text(sized(rest)?)?;
                }
                self.value(item, rest)
            })?,
            Token::Recursion(number) => {
                let record = &self.tree.records[number];
                self.room -= record.bytes as isize;
                self.value(record, &mut rest)?
            }
            Token::Branch(node) => {
                self.room -= node.label().len() as isize;
                self.value(node, &mut rest)?
            }
            _ => {}
        }
        self.depth -= levels;
        Some(rest)
    }
}

impl Token<'_> {
    /// A value that holds no others, as text, and whether JSON has it in quotes.
    pub fn spell(self) -> (String, bool) {
        let real =
            |text: String| (text.replace("inf", "Infinity"), !text.ends_with(|last: char| last.is_ascii_digit()));
        let quoted = match self {
            Self::Null | Self::Array(_) | Self::Map(_) | Self::Record(_) | Self::Recursion(_) | Self::Branch(_) => {
                return ("null".to_owned(), false);
            }
            Self::Boolean(value) => return (value.to_string(), false),
            Self::Integer(value) => return (value.to_string(), false),
            Self::Float(value) => return real(format!("{value:?}")),
            Self::Double(value) => return real(format!("{value:?}")),
            Self::Decimal([], _) => return ("0".to_owned(), false),
            Self::Decimal(bytes, scale) if let Some(digits) = logical::decimal_of(bytes, scale as i32) => {
                return (digits, false);
            }
            Self::Text(text) => String::from_utf8_lossy(text).into_owned(),
            Self::Bytes(bytes) | Self::Decimal(bytes, _) => STANDARD.encode(bytes),
            Self::Uuid(bytes) => uuid::Uuid::from_slice(bytes).unwrap_or_default().to_string(),
            Self::Duration(bytes) => duration(bytes),
            Self::Date(days) => logical::day(days),
            Self::Timestamp(number, unit) => logical::instant(number, unit),
            Self::Time(number, unit) => {
                let micros = unit.micros(number).filter(|micros| (0..DAY_MICROS).contains(micros));
                let time = micros.and_then(chrono::DateTime::from_timestamp_micros);
                time.map_or_else(|| format!("{number} {}", unit.name()), |time| time.time().to_string())
            }
        };
        (quoted, true)
    }
}

fn duration(bytes: &[u8]) -> String {
    let part = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
    let interval = IntervalMonthDayNano::new(part(0) as i32, part(1) as i32, i64::from(part(2)) * 1_000_000);
    array_value_to_string(&IntervalMonthDayNanoArray::from(vec![interval]), 0).unwrap_or_default()
}

impl Datum<'_> {
    /// For expressions, change events and dead letters. The record has been measured.
    pub fn to_json(self) -> Vec<u8> {
        let mut json = Vec::with_capacity(self.bytes.len() * 3);
        write_json(self.tree, &self.tree.root, &mut { self.bytes }, &mut json);
        json
    }

    /// As an object, whatever its schema is. `None` if it is null.
    pub fn to_row(self) -> Option<Vec<u8>> {
        let (mut rest, mut row) = (self.bytes, Object::default());
        match token(&self.tree.root, &mut rest)? {
            Token::Null => return None,
            Token::Record(_) if self.tree.root.branches().len() == 1 => return Some(self.to_json()),
            Token::Branch(_) if self.tree.has_many_records() => return Some(self.to_json()),
            _ => row.push(&quote(VALUE), &self.to_json()),
        }
        Some(row.finish().into())
    }
}

fn write_json<'a>(tree: &'a Tree, node: &'a Node, rest: &mut &'a [u8], out: &mut Vec<u8>) -> Option<()> {
    let text = |text: &[u8], out: &mut Vec<u8>| serde_json::to_writer(out, std::str::from_utf8(text).ok()?).ok();
    let token = token(node, rest)?;
    let closer = match token {
        Token::Record(fields) => {
            out.push(b'{');
            for field in fields {
                out.extend_from_slice(&field.quoted);
                out.push(b':');
                write_json(tree, &field.node, rest, out).map(|()| out.push(b','))?;
            }
            b'}'
        }
        Token::Array(item) => {
            out.push(b'[');
            for_each_item(rest, |rest| write_json(tree, item, rest, out).map(|()| out.push(b','))).map(|()| b']')?
        }
        Token::Map(value) => {
            out.push(b'{');
            let entry = |rest: &mut &'a [u8]| {
                text(sized(rest)?, out).map(|()| out.push(b':'))?;
                write_json(tree, value, rest, out).map(|()| out.push(b','))
            };
            for_each_item(rest, entry).map(|()| b'}')?
        }
        Token::Recursion(number) => return write_json(tree, &tree.records[number], rest, out),
        Token::Branch(branch) => {
            // A record's fields keep their paths, which `--drop` and expressions go by.
            out.extend([b"{", &quote(BRANCH)[..], b":", &quote(branch.label()), b","].concat());
            let start = out.len();
            write_json(tree, branch, rest, out)?;
            if branch.is_record() || matches!(branch.kind, Kind::Recursion(_)) {
                out.remove(start);
                out.pop();
            } else {
                out.splice(start..start, [&quote(VALUE)[..], b":"].concat());
            }
            b'}'
        }
        Token::Null => return out.write_all(b"null").ok(),
        Token::Text(bytes) => return text(bytes, out),
        Token::Integer(value) => return serde_json::to_writer(out, &value).ok(),
        other => {
            let (text, is_quoted) = other.spell();
            return out.write_all(&if is_quoted { quote(&text) } else { text.into_bytes() }).ok();
        }
    };
    out.pop_if(|last| *last == b',');
    out.push(closer);
    Some(())
}
