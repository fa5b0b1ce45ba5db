//! PostgreSQL leaves a large value out of an update that did not change it, and Debezium sends a
//! placeholder in whatever type the column has.

use bytes::Bytes;
use foldhash::HashSet;

use super::logical::{decimal, variable_decimal};
use crate::json::{Object, items, members, quote, string};
use crate::model::{Column, fold_name, fold_names};

/// PostgreSQL moves no value out of a row that is smaller than about twice this.
pub const TOASTABLE_BYTES: usize = 1000;

pub const PLACEHOLDER: &[u8] = b"__debezium_unavailable_value";
const IN_BASE64: &[u8] = b"X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";
const AS_UUID: &[u8] = br#""b68a35a7-17ad-35b3-af2a-ae46edb4545a""#;
/// An hstore that is sent as JSON text.
const AS_HSTORE: &[u8] = br#"{\"__debezium_unavailable_value\":\"__debezium_unavailable_value\"}"#;

#[inline(always)]
pub fn is_placeholder(value: &[u8]) -> bool {
    (PLACEHOLDER.len()..=2000).contains(&value.len()) && !matches!(value, [b'"', b'0'..=b'9', ..]) && is_one(value)
}

/// A JSON string that is never taken for a placeholder.
pub fn quote_literally(text: &str) -> Vec<u8> {
    let quoted = quote(text);
    match is_placeholder(&quoted) {
        true => [format!("\"\\u{:04x}", quoted[1]).as_bytes(), &quoted[2..]].concat(),
        false => quoted,
    }
}

fn is_one(value: &[u8]) -> bool {
    match value {
        [b'"', text @ .., b'"'] => [PLACEHOLDER, IN_BASE64, AS_HSTORE].contains(&text),
        [b'[', ..] => match &items(value).unwrap_or_default()[..] {
            [only] => *only == AS_UUID || is_placeholder(only),
            numbers => numbers.len() == PLACEHOLDER.len() && spell_placeholder(numbers),
        },
        [b'{', ..] if value.len() <= 400 => {
            matches!(members(value).as_deref(), Ok([only]) if only.name.as_bytes() == PLACEHOLDER)
        }
        _ => false,
    }
}

/// Whether an array's items are the placeholder's bytes, as numbers of any type. A decimal's scale is not needed.
fn spell_placeholder(items: &[&[u8]]) -> bool {
    let is_byte = |(item, byte): (&&[u8], &u8)| {
        let text = string(item).unwrap_or_else(|| String::from_utf8_lossy(item));
        let spellings = [Some(text.to_string()), decimal(&text, 0), variable_decimal(item)];
        let significant = |digits: &str| digits.replace('.', "").trim_end_matches('0').to_owned();
        spellings.iter().flatten().any(|digits| significant(digits) == significant(&byte.to_string()))
    };
    items.iter().zip(PLACEHOLDER).all(is_byte)
}

/// The first field that is null in a row, and in the earlier one an array that PostgreSQL may keep out of line.
pub fn nulled_array(row: &[u8], earlier: &[u8]) -> Option<String> {
    const ITEM_BYTES: usize = 8;
    memchr::memchr(b'[', earlier).filter(|_| earlier.len() * ITEM_BYTES / 2 >= TOASTABLE_BYTES)?;
    let is_large =
        |value: &[u8]| items(value).is_some_and(|items| value.len().max(items.len() * ITEM_BYTES) >= TOASTABLE_BYTES);
    let large = members(earlier).ok()?.into_iter().filter(|member| is_large(member.value));
    let large: HashSet<_> = large.map(|member| fold_name(&member.name)).collect();
    let mut nulls = members(row).ok()?.into_iter().filter(|member| member.value == b"null");
    nulls.find(|member| large.contains(&fold_name(&member.name))).map(|member| member.name.into_owned())
}

/// The row without these columns.
pub fn without(row: &[u8], columns: &[String]) -> Result<Bytes, String> {
    let (mut rest, columns) = (Object::default(), fold_names(columns));
    let kept = members(row)?.into_iter().filter(|member| !columns.contains(&fold_name(&member.name)));
    kept.for_each(|member| rest.push(member.quoted, member.value));
    Ok(rest.finish())
}

/// The row, which lacks the `missing` columns, with those taken from an earlier one.
pub fn complete(row: &[u8], missing: &[String], earlier: &[u8], columns: &[Column]) -> Result<Bytes, String> {
    let (mut whole, earlier) = (Object::default(), members(earlier)?);
    members(row)?.iter().for_each(|member| whole.push(member.quoted, member.value));
    for name in missing {
        let exact = earlier.iter().rfind(|member| member.name == **name);
        let column = Column::find(columns, name);
        let is_same = |other: &str| match column {
            Some(_) => Column::find(columns, other) == column,
            None => fold_name(other) == fold_name(name),
        };
        if let Some(member) = exact.or_else(|| earlier.iter().rfind(|member| is_same(&member.name))) {
            whole.push(&quote(name), member.value);
        }
    }
    Ok(whole.finish())
}
