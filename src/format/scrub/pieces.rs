//! Finds the pieces of a broken record that lie inside a dropped field.
//!
//! A broken record is cut where the next one seems to start. So the object in `"card": {...}` can
//! come out as a valid record, which no longer has the field's name.

use std::ops::Range;

use memchr::{memchr_iter, memrchr};

use super::DropList;
use super::paths::folded;
use crate::json::string;

/// No longer name is looked for.
const NAME_BYTES: usize = 1024;
/// How many times its length a text may be searched for the ends of values.
const SEARCHES: usize = 8;

/// The values of the dropped fields in one text. They are found when they are first needed.
#[derive(Default)]
pub struct DroppedValues(Option<Vec<Range<usize>>>);

/// False for what starts a line, unless it follows a sign that a value follows. That spares JSON Lines the search.
#[inline]
pub fn may_be_nested(text: &[u8], start: usize) -> bool {
    let before = &text[..start];
    before.last().is_some_and(|byte| *byte != b'\n')
        || matches!(before.trim_ascii_end().last(), Some(b':' | b'[' | b','))
}

impl DroppedValues {
    pub fn contain(&mut self, text: &[u8], start: usize, drop: impl FnOnce() -> DropList) -> bool {
        let spans = self.0.get_or_insert_with(|| spans(text, &drop().names()));
        spans.get(spans.partition_point(|span| span.end <= start)).is_some_and(|span| span.contains(&start))
    }
}

fn spans(text: &[u8], names: &[&str]) -> Vec<Range<usize>> {
    let (mut spans, mut budget) = (Vec::<Range<usize>>::new(), text.len() * SEARCHES);
    // The name of the last span, if its value is damaged and its end is a guess, and that guess.
    let (mut damaged, mut guessed_end) = (None, 0);
    for colon in memchr_iter(b':', text) {
        let value = text[colon + 1..].trim_ascii_start();
        let name = || name_before(&text[..colon]);
        match spans.last_mut().filter(|span| span.end > colon) {
            // Where records share a line, the same name again shows that the damaged one is over.
            Some(span) if damaged.is_some() && name() == damaged => span.end = colon,
            Some(_) => continue,
            None => {}
        }
        let is_wanted = |name: &String| names.iter().any(|leaf| name.ends_with(leaf));
        let is_scalar = !matches!(value.first(), Some(b'{' | b'[' | b'}' | b']' | b',' | b':'));
        let Some(name) = (!is_scalar).then(name).flatten().filter(is_wanted) else { continue };
        let start = text.len() - value.len();
        let length = bracketed_length(&value[..value.len().min(budget)]);
        budget -= length;
        let is_member = match value[length..].trim_ascii_start() {
            _ if length < 2 => false,
            [b',', rest @ ..] => rest.trim_ascii_start().starts_with(b"\""),
            rest => rest.starts_with(b"}"),
        };
        if !is_member && guessed_end <= colon {
            guessed_end = indented_end(text, colon);
        }
        damaged = (!is_member).then_some(name);
        spans.push(colon..if is_member { start + length } else { guessed_end });
    }
    spans
}

fn name_before(text: &[u8]) -> Option<String> {
    let text = text.trim_ascii_end();
    let text = &text[text.len().saturating_sub(NAME_BYTES)..];
    let opening = memrchr(b'"', text.strip_suffix(b"\"")?)?;
    Some(folded(&string(&text[opening..])?).into_owned())
}

/// How far the brackets that the text starts with reach: to where they close, or the next record plainly starts.
fn bracketed_length(text: &[u8]) -> usize {
    let (mut depth, mut in_string, mut is_escaped) = (0usize, false, false);
    for (at, byte) in text.iter().enumerate() {
        match byte {
            b'\n' if text.get(at + 1) == Some(&b'{') && !may_be_nested(text, at + 1) => return at,
            b'\n' => (in_string, is_escaped) = (false, false),
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = in_string,
            b'"' => in_string = !in_string,
            b'{' | b'[' if !in_string => depth += 1,
            b'}' | b']' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth == 0 {
            return at + 1;
        }
    }
    text.len()
}

/// The end of a value that was cut short: its name's line, and the lines indented further.
fn indented_end(text: &[u8], colon: usize) -> usize {
    let indent = |line: usize| text[line..].iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count();
    let own = indent(memrchr(b'\n', &text[..colon]).map_or(0, |end| end + 1));
    let mut ends = memchr_iter(b'\n', &text[colon..]).map(|length| colon + length);
    ends.find(|end| indent(end + 1) <= own).unwrap_or(text.len())
}
