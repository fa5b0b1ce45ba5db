//! Finds where records start and end in JSON text, without decoding them.
//!
//! One set of rules covers JSON Lines, pretty-printed objects, a top-level array and objects with
//! nothing between them. The rules keep no state that matters, so reading can resume after any
//! record. A broken record ends where the next one plainly starts, and so costs only itself.

use std::ops::Range;

use memchr::{memchr, memchr3};

use crate::model::MAX_DEPTH;

/// Whether more text may follow what is in hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tail {
    /// More is coming at once.
    More,
    /// Nothing more is there now, but a writer may add to it.
    Paused,
    /// This is all there will ever be.
    Closed,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    /// A record, which may or may not be valid.
    Record(Range<usize>),
    /// A record starts here and its end is not in hand.
    Unfinished(usize),
    /// Only separators are left.
    Nothing,
}

/// The first record in `text[from..]`. `from` is the start of the text or the end of a record.
#[inline]
pub fn next(text: &[u8], from: usize, tail: Tail) -> Frame {
    // In valid JSON, "}\n{" only ever stands between two records. Each end of the line is checked
    // and its inside is not; the decoder splits a line that turns out to hold several objects.
    let start = from + text[from..].iter().take(2).take_while(|b| matches!(b, b'\r' | b'\n')).count();
    if start > from
        && text.get(start) == Some(&b'{')
        && let Some(length) = memchr(b'\n', &text[start..])
        && text.get(start + length + 1) == Some(&b'{')
    {
        let end = start + length - usize::from(text[start + length - 1] == b'\r');
        if text[end - 1] == b'}' {
            return Frame::Record(start..end);
        }
    }
    next_exactly(text, from, tail)
}

/// As [`next`], but never takes several objects on a line for one.
pub fn next_exactly(text: &[u8], from: usize, tail: Tail) -> Frame {
    let mut start = from;
    loop {
        start = skip_space(text, start);
        let end = match text.get(start) {
            None => return Frame::Nothing,
            Some(b',' | b']') => None,
            Some(b'[') if !text[from..start].contains(&b',') && opens_array_of_records(&text[start + 1..]) => None,
            Some(b'{') => Some(object_end(text, from, start, tail)),
            Some(_) => Some(junk_end(text, from, start, tail)),
        };
        match end {
            None => start += 1,
            Some(None) => return Frame::Unfinished(start),
            Some(Some(end)) => {
                return Frame::Record(start..start + text[start..end].trim_ascii_end().len().max(1));
            }
        }
    }
}

fn skip_space(text: &[u8], at: usize) -> usize {
    // 0x1E separates the records of a JSON text sequence (RFC 7464).
    let space = |byte: &&u8| matches!(byte, b' ' | b'\t' | b'\r' | b'\n' | 0x1E);
    let mut at = at + text[at..].iter().take_while(space).count();
    // Files that were joined end to end keep their byte order marks.
    while text[at..].starts_with(b"\xEF\xBB\xBF") {
        at += 3 + text[at + 3..].iter().take_while(space).count();
    }
    at
}

/// Tells `[{"a":1},` and a lone `[` from a line such as `[1,2]` or `[INFO] {}`.
fn opens_array_of_records(rest: &[u8]) -> bool {
    let rest = &rest[..rest.len().min(4096)];
    let line = rest[..memchr(b'\n', rest).unwrap_or(rest.len())].trim_ascii();
    match memchr(b'{', line) {
        None => matches!(line, b"" | b"]"),
        Some(brace) => matches!(line[..brace].trim_ascii_end().last(), None | Some(b',')),
    }
}

/// How far the record at `start` is indented, if it is the first thing on its line.
fn indent(text: &[u8], from: usize, start: usize) -> Option<usize> {
    let blanks = text[from..start].iter().rev().take_while(|b| matches!(b, b' ' | b'\t')).count();
    (start == blanks || text[start - blanks - 1] == b'\n').then_some(blanks)
}

fn object_end(text: &[u8], from: usize, start: usize, tail: Tail) -> Option<usize> {
    let indent = indent(text, from, start).unwrap_or(0);
    let mut scan = Scan::default();
    let mut at = start;
    // The first line that could begin the next record, should this one prove broken.
    let mut restart = None;
    let first_line = || &text[start..memchr(b'\n', &text[start..]).map_or(text.len(), |length| start + length)];
    let broken_at = loop {
        let (length, stop) = scan.advance(&text[at..]);
        at += length;
        match stop {
            Stop::Closed => match text[at..].iter().find(|b| !matches!(b, b' ' | b'\t' | b'\r')) {
                None | Some(b'\n' | b'{' | b']' | b'[' | 0x1E | 0xEF) => return Some(at),
                Some(b',') if !starts_with_key(&text[at..]) => return Some(at),
                // More of the same record follows, so a bracket closed it too early.
                Some(_) => break at,
            },
            Stop::Newline => {
                restart = restart.or_else(|| begins_record(&text[at..], indent).then_some(at));
                if scan.in_string || (restart.is_some() && scan.depth > MAX_DEPTH) {
                    break at - 1;
                }
            }
            Stop::StrayQuote => break at,
            Stop::NextObject => match restart {
                Some(restart) => return Some(restart),
                None if scan.depth == 1 && self::indent(text, start, at).is_none() => return Some(at),
                None => scan.allow_object(),
            },
            Stop::Exhausted if tail == Tail::More => return None,
            Stop::Exhausted if tail == Tail::Closed => return restart.or(Some(at)),
            // A lone `{` starts a pretty-printed record, which may have any lines still to come.
            Stop::Exhausted if first_line().trim_ascii_end().len() == 1 => return None,
            Stop::Exhausted => return restart.or((start + first_line().len() + 1 == at).then_some(at)),
        }
    };
    // A record that broke on its first line has no inner lines to keep together.
    let indent = if memchr(b'\n', &text[start..broken_at]).is_none() { indent + 16 } else { indent };
    // In an array on one line, the next record is known by its first field's name.
    let is_item = self::indent(text, from, start).is_none();
    let opening = memchr(b':', &text[start..broken_at]).filter(|_| is_item).map(|colon| &text[start..=start + colon]);
    restart.or_else(|| broken_end(text, if opening.is_some() { start } else { broken_at }, indent, opening, tail))
}

/// Whether `, "name":` comes next.
fn starts_with_key(rest: &[u8]) -> bool {
    let rest = rest.trim_ascii_start().get(1..).unwrap_or_default().trim_ascii_start();
    let name = rest.strip_prefix(b"\"").and_then(|name| Some(&name[memchr(b'"', name)? + 1..]));
    name.is_some_and(|after| after.trim_ascii_start().starts_with(b":"))
}

fn begins_record(line: &[u8], indent: usize) -> bool {
    line.iter().take(indent + 1).find(|byte| !matches!(byte, b' ' | b'\t')) == Some(&b'{')
}

/// The end of a record that is known to be broken: before the next line that is not a part of it.
fn broken_end(text: &[u8], from: usize, indent: usize, opening: Option<&[u8]>, tail: Tail) -> Option<usize> {
    for at in memchr::memchr2_iter(b'\n', b'}', &text[from..]).map(|found| from + found + 1) {
        let rest = &text[at..];
        if text[at - 1] == b'}' {
            let next_item = rest.strip_prefix(b",").map(<[u8]>::trim_ascii_start);
            if rest.starts_with(b"{\"")
                || next_item.zip(opening).is_some_and(|(item, opening)| item.starts_with(opening))
            {
                return Some(at);
            }
        } else if begins_record(rest, indent) || rest.first().is_some_and(|b| !b" \t\"}".contains(b)) {
            return Some(at);
        }
    }
    (tail == Tail::Closed || (tail == Tail::Paused && text.ends_with(b"\n"))).then_some(text.len())
}

/// The end of something that is no object: its line, or its item in an array.
fn junk_end(text: &[u8], from: usize, start: usize, tail: Tail) -> Option<usize> {
    let may_be_item = matches!(text[start], b'"' | b'[' | b'-' | b'0'..=b'9');
    let whole_line = indent(text, from, start).is_some_and(|indent| indent == 0 || !may_be_item);
    let (mut in_string, mut escaped, mut depth) = (false, false, 0usize);
    for (at, &byte) in text.iter().enumerate().skip(start) {
        match byte {
            b'\n' if depth == 0 || whole_line || in_string => return Some(at),
            b'\n' if text.get(at + 1) == Some(&b'{') => return Some(at),
            _ if whole_line => {}
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b',' | b'{' | b']' if depth == 0 => return Some(at),
            b'[' => depth += 1,
            b']' => depth -= 1,
            _ => {}
        }
    }
    (tail == Tail::Closed).then_some(text.len())
}

#[derive(Debug, PartialEq, Eq)]
pub enum Stop {
    /// The outermost bracket closed.
    Closed,
    /// A line ended.
    Newline,
    /// An object starts where the grammar allows none. It is not consumed.
    NextObject,
    /// A string is followed by what cannot follow one.
    StrayQuote,
    Exhausted,
}

/// Follows brackets and strings through text that may come in pieces.
#[derive(Default)]
pub struct Scan {
    depth: usize,
    /// A bit for each open bracket, the innermost lowest. It is set for an array.
    arrays: u128,
    in_string: bool,
    escaped: bool,
    previous: u8,
}

impl Scan {
    /// Consumes text up to the next stop, and returns how much.
    pub fn advance(&mut self, text: &[u8]) -> (usize, Stop) {
        let mut at = 0;
        while let Some(&byte) = text.get(at) {
            at += 1;
            match byte {
                b'\n' => return (at, Stop::Newline),
                _ if self.escaped => self.escaped = false,
                b'"' => (self.in_string, self.previous) = (!self.in_string, byte),
                b'\\' if self.in_string => self.escaped = true,
                _ if self.in_string => {
                    at += memchr3(b'"', b'\\', b'\n', &text[at..]).unwrap_or(text.len() - at);
                }
                b' ' | b'\t' | b'\r' => {}
                b'{' if self.depth > 0 && !self.expects_value() => return (at - 1, Stop::NextObject),
                b'{' | b'[' => {
                    (self.depth, self.previous) = (self.depth + 1, byte);
                    self.arrays = self.arrays << 1 | u128::from(byte == b'[');
                }
                b'}' | b']' => {
                    (self.depth, self.previous) = (self.depth.saturating_sub(1), byte);
                    self.arrays >>= 1;
                    if self.depth == 0 {
                        return (at, Stop::Closed);
                    }
                }
                _ if std::mem::replace(&mut self.previous, byte) == b'"' && !matches!(byte, b':' | b',') => {
                    return (at, Stop::StrayQuote);
                }
                _ => {}
            }
        }
        (at, Stop::Exhausted)
    }

    fn expects_value(&self) -> bool {
        self.previous == b':' || (self.arrays & 1 == 1 && matches!(self.previous, b'[' | b','))
    }

    /// Takes the object that [`Stop::NextObject`] stopped at as a part of this record.
    pub fn allow_object(&mut self) {
        self.previous = b':';
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames(text: &str, tail: Tail) -> Vec<&str> {
        let (mut found, mut from) = (Vec::new(), 0);
        while let Frame::Record(span) = next(text.as_bytes(), from, tail) {
            from = span.end;
            found.push(&text[span]);
        }
        found
    }

    const A: &str = r#"{"a":1}"#;

    #[test]
    fn every_layout_gives_the_same_records() {
        for layout in ["@\n@\n@\n", "@\r\n\r\n@\r\n@", "@@@", "[@,@,@]", "[\n  @,\n  @,\n  @\n]\n", "@ @,@"] {
            assert_eq!(frames(&layout.replace('@', A), Tail::Paused), [A; 3], "{layout:?}");
        }
    }

    #[test]
    fn a_broken_record_costs_only_itself() {
        let on_lines = [
            r#"{"a":"#,
            r#"{"a":1,"#,
            r#"{"a":"x"#,
            r#"{"a":["#,
            r#"{"a":[{"b":1},"#,
            r#"{"a":{"b":1}"#,
            r#"{"a":1}}"#,
            r#"{"a":1}, "b":2}"#,
            r#"{"a":2,"u":{"id":7,"#,
            r#"at foo {"x":1}"#,
            "not json",
            "[1,2]",
            r#"[INFO] {"a":1}"#,
            "{\n  \"a\": \"x,\n  \"b\": [\n    {\"c\": 1}\n  ]\n}",
            "{\n  \"a\": 1\n  {\"c\": 1}\n}",
        ];
        for bad in on_lines {
            let text = format!("{A}\n{bad}\n{A}\n{A}\n");
            assert_eq!(frames(&text, Tail::Paused), [A, bad, A, A], "{bad}");
        }
        assert_eq!(
            frames(&format!("{A}\n  at {A}\n{{\"a\":\"x\n {A}\n"), Tail::Paused),
            [A, r#"at {"a":1}"#, r#"{"a":"x"#, A]
        );
        assert_eq!(frames(&format!("{{\"u\":{{\"id\":7,\n{A}\n"), Tail::More), [r#"{"u":{"id":7,"#, A]);
        for bad in [r#"{"a":"5" tall"}"#, r#"{"a":"x}"#, r#"{"a":oops}"#, "5", "null", r#""x,{""#, "[1,2]"] {
            assert_eq!(frames(&format!("[{A},{bad},{A}]"), Tail::Paused), [A, bad, A], "{bad}");
        }
        assert_eq!(frames(&format!("{A}{{\"a\":1{A}"), Tail::Paused), [A, "{\"a\":1", A]);
    }

    #[test]
    fn the_inner_lines_of_a_half_written_record_are_not_taken_for_records() {
        assert_eq!(frames("{\n\"b\": [\n{\"c\":1},\n{\"c\":2}\n", Tail::Paused), [""; 0]);
    }

    #[test]
    fn a_half_written_record_waits_until_the_input_closes() {
        for half in [r#"{"a":"x"#, "{\n", "{\n  \"a\": 1,\n", "nul"] {
            let text = format!("{A}\n{half}");
            assert_eq!(frames(&text, Tail::Paused), [A], "{half}");
            assert_eq!(frames(&text, Tail::Closed), [A, half.trim_end()], "{half}");
        }
    }
}
