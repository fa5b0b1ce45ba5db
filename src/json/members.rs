//! An object's members and an array's items as spans of text, for reading a few of them.

use std::borrow::Cow;

use super::cursor::{Cursor, Parse};
use super::number::Number;

pub struct Member<'a> {
    pub name: Cow<'a, str>,
    /// The name as it is written, with its quotes.
    pub quoted: &'a [u8],
    pub value: &'a [u8],
}

/// Fails, with words for a dead letter, unless `text` is exactly one valid object.
#[inline(always)]
pub fn object<'a, T>(text: &'a [u8], read: impl FnOnce(&mut Cursor<'a>, &'a str) -> Parse<T>) -> Result<T, String> {
    let checked = simdutf8::basic::from_utf8(text)
        .map_err(|_| "it is not valid UTF-8; have it written as UTF-8, or redrive with its --encoding")?;
    let mut cursor = Cursor::new(text);
    if cursor.peek() != b'{' {
        return Err("it is not a JSON object; a record must be one".to_owned());
    }
    read(&mut cursor, checked).and_then(|found| cursor.end().map(|()| found)).map_err(move |why| cursor.explain(why))
}

pub fn members(text: &[u8]) -> Result<Vec<Member<'_>>, String> {
    object(text, read_members)
}

#[inline(always)]
fn read_members<'a>(cursor: &mut Cursor<'a>, text: &'a str) -> Parse<Vec<Member<'a>>> {
    let (mut found, mut scratch) = (Vec::with_capacity(16), Vec::new());
    let mut more = cursor.open(b'}')?;
    while more {
        cursor.peek();
        let start = cursor.at;
        let length = cursor.name(&mut scratch)?.len();
        let quoted = cursor.since(start);
        // An escape is longer than what it stands for.
        let plain = text.get(start + 1..cursor.at - 1).filter(|name| name.len() == length);
        let name = plain.map_or_else(|| String::from_utf8_lossy(&scratch).into_owned().into(), Cow::Borrowed);
        cursor.colon()?;
        found.push(Member { name, quoted, value: cursor.value()? });
        more = cursor.more(b'}')?;
    }
    Ok(found)
}

/// The value of the last member with this name, unless it is null.
pub fn member<'a>(members: &[Member<'a>], name: &str) -> Option<&'a [u8]> {
    members.iter().rfind(|member| member.name == name).map(|member| member.value).filter(|value| *value != b"null")
}

/// `None` unless the valid JSON is an array.
pub fn items(json: &[u8]) -> Option<Vec<&[u8]>> {
    let (mut cursor, mut found) = (Cursor::new(json), Vec::new());
    let mut more = (cursor.peek() == b'[').then(|| cursor.open(b']'))?.ok()?;
    while more {
        found.push(cursor.value().ok()?);
        more = cursor.more(b']').ok()?;
    }
    Some(found)
}

/// The values of a text that is nothing but valid JSON, such as JSON Lines.
pub fn values(text: &[u8]) -> Option<Vec<&[u8]>> {
    simdutf8::basic::from_utf8(text).ok()?;
    let (mut cursor, mut found) = (Cursor::new(text), Vec::new());
    while cursor.peek() != 0 {
        found.push(cursor.value().ok()?);
    }
    cursor.end().ok().map(|()| found)
}

/// `None` unless the valid JSON is a string.
pub fn string(json: &[u8]) -> Option<Cow<'_, str>> {
    match json {
        [b'"', inside @ .., b'"'] if memchr::memchr(b'\\', inside).is_none() => {
            std::str::from_utf8(inside).ok().map(Cow::Borrowed)
        }
        [b'"', ..] => {
            let (mut cursor, mut text) = (Cursor::new(json), Vec::new());
            cursor.string_into(&mut text).and_then(|()| cursor.end()).ok()?;
            String::from_utf8(text).ok().map(Cow::Owned)
        }
        _ => None,
    }
}

/// serde's complaint without the value that it quotes, which may be one of `--drop`.
pub fn unquoted(error: &serde_json::Error) -> String {
    match error.to_string() {
        words if error.is_data() && !words.starts_with("missing field") => {
            format!("a value of the wrong type at line {} column {}", error.line(), error.column())
        }
        words => words,
    }
}

/// A whole number, quoted or not.
#[inline]
pub fn integer(json: &[u8]) -> Option<i64> {
    let text = if let [b'"', inside @ .., b'"'] = json { inside } else { json };
    match Number::scan(text) {
        Some(number) => (number.is_integer() && number.text.len() == text.len()).then(|| number.to_long())?,
        // Such as "007".
        None => std::str::from_utf8(text).ok()?.parse().ok(),
    }
}

/// Writes an object, member by member.
#[derive(Default)]
pub struct Object(Vec<u8>);

impl Object {
    pub fn push(&mut self, quoted: &[u8], value: &[u8]) {
        self.0.reserve(quoted.len() + value.len() + 3);
        self.0.push(if self.0.is_empty() { b'{' } else { b',' });
        self.0.extend_from_slice(quoted);
        self.0.push(b':');
        self.0.extend_from_slice(value);
    }

    /// Moves the text to the end of `out`, and starts another object.
    pub fn finish_into(&mut self, out: &mut Vec<u8>) {
        self.close();
        out.append(&mut self.0);
    }

    pub fn finish(mut self) -> bytes::Bytes {
        self.close();
        self.0.into()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    fn close(&mut self) {
        if self.0.is_empty() {
            self.0.push(b'{');
        }
        self.0.push(b'}');
    }
}

pub fn quote(text: &str) -> Vec<u8> {
    let mut quoted = Vec::with_capacity(text.len() + text.len() / 4 + 2);
    spell(text, &mut quoted);
    quoted
}

/// Adds a string or a number as JSON.
#[inline]
pub fn spell(value: impl serde::Serialize, out: &mut Vec<u8>) {
    // Neither can fail to be spelled, nor a vector to take it.
    let _ = serde_json::to_writer(out, &value);
}
