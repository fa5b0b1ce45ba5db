//! Finds a value in what never became a row: dead letters, notes and the log's text.

use std::borrow::Cow;
use std::sync::LazyLock;

use memchr::memmem;
use percent_encoding::percent_decode_str;
use regex_lite::{Captures, Regex};
use serde_json::Value;

use super::{Condition, Matcher, parsed};
use crate::format::inflate::{inflate_into, is_compressed};

/// A shorter value is looked for only under its field's name, since by itself it could be anybody's.
const DISTINCT_BYTES: usize = 6;
/// The members by which envelopes and change events hold their records.
const WRAPPERS: [&str; 21] = [
    "after",
    "before",
    "payload",
    "value",
    "key",
    "Message",
    "detail",
    "data",
    "body",
    "Records",
    "logEvents",
    "message",
    "dynamodb",
    "NewImage",
    "OldImage",
    "Keys",
    "Item",
    "updateDescription",
    "updatedFields",
    "patch",
    "$set",
];

static ESCAPES: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"(\\u[0-9a-fA-F]{4}|\\/)+").ok());

/// A record as its source sent it, or a part such as its key.
pub struct Record {
    json: Option<Value>,
    text: String,
    /// Such as Avro, whose values are not words.
    is_binary: bool,
}

impl Record {
    pub fn new(bytes: &[u8]) -> Self {
        let mut plain = Vec::new();
        let bytes = if is_compressed(bytes) && inflate_into(bytes, &mut plain, true) { &plain } else { bytes };
        let json = serde_json::from_slice::<Value>(bytes).ok();
        let text = json.as_ref().map_or_else(|| String::from_utf8_lossy(bytes), |json| json.to_string().into());
        let is_binary = json.is_none() && text.contains(|it| it < '\t' || it == char::REPLACEMENT_CHARACTER);
        let unescape = |run: &Captures| serde_json::from_str(&format!("\"{}\"", &run[0])).unwrap_or(run[0].to_owned());
        let text = ESCAPES.as_ref().map_or(Cow::from(&*text), |escapes| escapes.replace_all(&text, unescape));
        Self { text: text.into_owned(), json, is_binary }
    }
}

/// What comes before each place where it is a word of its own.
fn before_word<'t>(text: &'t [u8], word: &'t str) -> impl Iterator<Item = &'t [u8]> {
    let is_dotted = |near: Option<&u8>, far: Option<&u8>| near == Some(&b'.') && far.is_some_and(is_in_word);
    memmem::find_iter(text, word).filter_map(move |at| {
        let (before, after) = (&text[..at], &text[at + word.len()..]);
        let is_part = before.last().into_iter().chain(after.first()).any(is_in_word)
            || is_dotted(before.last(), before.iter().nth_back(1))
            || is_dotted(after.first(), after.get(1));
        (!is_part).then_some(before)
    })
}

fn is_in_word(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"_-".contains(byte)
}

impl Condition {
    /// `None` if it has no such field.
    fn in_wrapped(&self, json: &Value) -> Option<bool> {
        match json {
            Value::String(text) => self.in_wrapped(&parsed(text)?),
            Value::Array(items) => items.iter().filter_map(|item| self.in_wrapped(item)).max(),
            _ => {
                let inner = WRAPPERS.iter().filter_map(|it| self.in_wrapped(json.get(it)?));
                let computed = self.transforms.iter().filter_map(|it| self.in_json(&it.value_of(json)?, &[]));
                inner
                    .chain(self.paths().filter_map(|path| self.in_json(json, path)))
                    .chain(computed.filter(|is| *is))
                    .max()
            }
        }
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.paths().filter_map(|path| path.last())
    }

    /// Whether it is there as a word of its own: after its field's name, or anywhere if it is distinct.
    fn in_text(&self, text: &str) -> bool {
        let is_labelled = |before: &[u8]| {
            let label = &before[..before.iter().rposition(|byte| !b"\"\\':= ".contains(byte)).map_or(0, |it| it + 1)];
            let word = &label[label.iter().rposition(|byte| !is_in_word(byte)).map_or(0, |it| it + 1)..];
            self.names().any(|name| word.eq_ignore_ascii_case(name.as_bytes()))
        };
        self.values.iter().any(|value| {
            before_word(text.as_bytes(), value).any(|before| value.len() >= DISTINCT_BYTES || is_labelled(before))
        })
    }

    fn in_record(&self, record: &Record) -> bool {
        match record.json.as_ref().and_then(|json| self.in_wrapped(json)) {
            Some(is_there) => is_there,
            None if record.is_binary => {
                self.values.iter().any(|it| it.len() >= DISTINCT_BYTES && record.text.contains(it))
            }
            None => self.in_text(&record.text),
        }
    }

    /// Whether it could be there, in a record that does not name its fields.
    fn may_be_in(&self, record: &Record) -> bool {
        let has = |word: &String| before_word(record.text.as_bytes(), word).next().is_some();
        match record.is_binary {
            true => self.values.iter().any(|it| it.len() < DISTINCT_BYTES || it.parse::<f64>().is_ok()),
            false => record.json.is_none() && self.values.iter().any(has) && !self.names().any(has),
        }
    }
}

impl Matcher {
    pub fn record(&self, parts: &[Record]) -> bool {
        self.0.iter().all(|condition| parts.iter().any(|part| condition.in_record(part)))
    }

    /// As [`Self::record`], but only the fields of JSON count.
    pub fn fields(&self, parts: &[Record]) -> bool {
        let has = |condition: &Condition| {
            parts.iter().any(|part| part.json.as_ref().and_then(|json| condition.in_wrapped(json)) == Some(true))
        };
        self.0.iter().all(has)
    }

    /// Whether nothing in a record tells that it does not match.
    pub fn doubts(&self, record: &Record) -> bool {
        self.0.iter().all(|condition| condition.in_record(record) || condition.may_be_in(record))
    }

    /// Whether some text of the log may hold the start of a value, as one that was cut short does.
    pub fn may_be_in(&self, text: &str) -> bool {
        let text = percent_decode_str(&percent_decode_str(text).decode_utf8_lossy()).decode_utf8_lossy().into_owned();
        self.0.iter().any(|condition| {
            let mut starts = condition.values.iter().filter_map(|value| value.get(..value.floor_char_boundary(24)));
            condition.in_text(&text) || starts.any(|start| start.len() > 20 && text.contains(start))
        })
    }
}
