//! JSON's grammar: a position in valid UTF-8, and the tokens that can be read there.

use wide::u8x16;

use super::number::Number;
use crate::model::MAX_DEPTH;

/// Text that is not JSON. The cursor is left where that showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    Value,
    Name,
    Colon,
    Comma,
    Escape,
    Control,
    Trailing,
    Depth,
}

pub type Parse<T> = Result<T, Syntax>;

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub text: &'a [u8],
    pub at: usize,
    depth: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, at: 0, depth: 0 }
    }

    pub fn explain(self, syntax: Syntax) -> String {
        let what = match syntax {
            Syntax::Depth => return format!("it is nested deeper than {MAX_DEPTH} levels; flatten it at its producer"),
            _ if self.at >= self.text.len() => return "not valid JSON: it ends before it is complete".to_owned(),
            Syntax::Value => "expected a value",
            Syntax::Name => "expected a field name in double quotes",
            Syntax::Colon => "expected ':'",
            Syntax::Comma => "expected ',' or a closing bracket",
            Syntax::Escape => "a bad escape in a string",
            Syntax::Control => "a line end or control character inside a string",
            Syntax::Trailing => "more text after the object",
        };
        format!("not valid JSON: {what} at byte {}", self.at + 1)
    }

    /// The next byte that is not white space, or 0 at the end.
    #[inline(always)]
    pub fn peek(&mut self) -> u8 {
        loop {
            match self.text.get(self.at) {
                Some(&byte) if byte > b' ' => return byte,
                Some(b' ' | b'\n' | b'\t' | b'\r') => self.at += 1,
                _ => return 0,
            }
        }
    }

    #[inline(always)]
    pub fn rest(&self) -> &'a [u8] {
        &self.text[self.at..]
    }

    #[inline(always)]
    pub fn since(&self, start: usize) -> &'a [u8] {
        &self.text[start..self.at]
    }

    #[inline(always)]
    pub fn end(&mut self) -> Parse<()> {
        self.peek();
        if self.at == self.text.len() { Ok(()) } else { Err(Syntax::Trailing) }
    }

    /// Enters the object or array at the cursor. False if it is empty.
    #[inline(always)]
    pub fn open(&mut self, closer: u8) -> Parse<bool> {
        if self.depth == MAX_DEPTH {
            return Err(Syntax::Depth);
        }
        self.at += 1;
        if self.peek() == closer {
            self.at += 1;
            return Ok(false);
        }
        self.depth += 1;
        Ok(true)
    }

    /// Moves to the next member. False after the last.
    #[inline(always)]
    pub fn more(&mut self, closer: u8) -> Parse<bool> {
        match self.peek() {
            b',' => {
                self.at += 1;
                Ok(true)
            }
            byte if byte == closer => {
                self.at += 1;
                self.depth -= 1;
                Ok(false)
            }
            _ => Err(Syntax::Comma),
        }
    }

    #[inline(always)]
    pub fn colon(&mut self) -> Parse<()> {
        if self.peek() != b':' {
            return Err(Syntax::Colon);
        }
        self.at += 1;
        Ok(())
    }

    /// A member's name. The colon is not consumed.
    pub fn name<'s>(&mut self, scratch: &'s mut Vec<u8>) -> Parse<&'s [u8]>
    where
        'a: 's,
    {
        if self.peek() != b'"' {
            return Err(Syntax::Name);
        }
        self.string(scratch)
    }

    /// The string at the cursor: borrowed from the text, or from `scratch` if it has escapes.
    #[inline(always)]
    pub fn string<'s>(&mut self, scratch: &'s mut Vec<u8>) -> Parse<&'s [u8]>
    where
        'a: 's,
    {
        let start = self.at + 1;
        let end = plain_end(self.text, start);
        if self.text.get(end) == Some(&b'"') {
            self.at = end + 1;
            return Ok(&self.text[start..end]);
        }
        scratch.clear();
        self.string_into(scratch)?;
        Ok(scratch)
    }

    /// Appends the string at the cursor.
    #[inline(always)]
    pub fn string_into(&mut self, out: &mut Vec<u8>) -> Parse<()> {
        self.at += 1;
        loop {
            // Whole blocks are copied and the excess cut off: for short strings, that is much
            // faster than a copy of the exact length.
            while let Some(block) = self.rest().first_chunk::<16>() {
                let plain = plain_prefix(block);
                out.extend_from_slice(block);
                self.at += plain;
                if plain < 16 {
                    out.truncate(out.len() - 16 + plain);
                    break;
                }
            }
            while let Some(&byte) = self.text.get(self.at).filter(|byte| !is_special(**byte)) {
                out.push(byte);
                self.at += 1;
            }
            match self.text.get(self.at) {
                Some(b'"') => {
                    self.at += 1;
                    return Ok(());
                }
                Some(b'\\') => out.extend_from_slice(self.escape()?.encode_utf8(&mut [0; 4]).as_bytes()),
                _ => return Err(Syntax::Control),
            }
        }
    }

    #[inline(always)]
    fn skip_string(&mut self) -> Parse<()> {
        self.at += 1;
        loop {
            self.at = plain_end(self.text, self.at);
            match self.text.get(self.at) {
                Some(b'"') => {
                    self.at += 1;
                    return Ok(());
                }
                Some(b'\\') => drop(self.escape()?),
                _ => return Err(Syntax::Control),
            }
        }
    }

    #[inline(always)]
    fn escape(&mut self) -> Parse<char> {
        let (character, length) = escape(self.rest())?;
        self.at += length;
        Ok(character)
    }

    #[inline(always)]
    pub fn number(&mut self) -> Parse<Number<'a>> {
        let number = Number::scan(self.rest()).ok_or(Syntax::Value)?;
        self.at += number.text.len();
        Ok(number)
    }

    #[inline(always)]
    pub fn word(&mut self, word: &'static [u8]) -> Parse<()> {
        if !self.rest().starts_with(word) {
            return Err(Syntax::Value);
        }
        self.at += word.len();
        Ok(())
    }

    /// Python writes these where JSON has no number.
    #[inline(always)]
    pub fn non_finite(&mut self) -> Parse<f64> {
        let (word, value) = non_finite(self.rest()).ok_or(Syntax::Value)?;
        self.at += word.len();
        Ok(value)
    }

    /// Booleans are often random, so this is written to need no branch on which one it is.
    #[inline(always)]
    pub fn boolean(&mut self) -> Parse<bool> {
        let value = self.rest().first() == Some(&b't');
        let skipped = usize::from(!value);
        if self.rest().get(skipped..skipped + 4) != Some([b"alse", b"true"][usize::from(value)]) {
            return Err(Syntax::Value);
        }
        self.at += skipped + 4;
        Ok(value)
    }

    /// Passes over one value, checking it. False if it holds nothing but nulls and brackets, and so
    /// says nothing of a column's type.
    #[inline(always)]
    pub fn skip(&mut self) -> Parse<bool> {
        let closer = match self.peek() {
            b'"' => return self.skip_string().map(|()| true),
            b't' | b'f' => return self.boolean().map(|_| true),
            b'n' => return self.word(b"null").map(|()| false),
            b'{' => b'}',
            b'[' => b']',
            _ => return self.number().map(drop).or_else(|_| self.non_finite().map(drop)).map(|()| true),
        };
        let typed;
        (self.at, typed) = skip_container(self.text, self.at, self.depth, closer);
        typed
    }

    /// The text of the value at the cursor, which is passed over.
    #[inline(always)]
    pub fn value(&mut self) -> Parse<&'a [u8]> {
        self.peek();
        let start = self.at;
        self.skip().map(|_| self.since(start))
    }

    #[inline(always)]
    fn skip_items(&mut self, closer: u8) -> Parse<bool> {
        let (mut more, mut typed) = (self.open(closer)?, false);
        while more {
            if closer == b'}' {
                if self.peek() != b'"' {
                    return Err(Syntax::Name);
                }
                self.skip_string()?;
                self.colon()?;
            }
            typed |= self.skip()?;
            more = self.more(closer)?;
        }
        Ok(typed)
    }
}

/// Gives where it stopped. A cursor that is lent to no other function stays in registers.
fn skip_container(text: &[u8], at: usize, depth: usize, closer: u8) -> (usize, Parse<bool>) {
    let mut cursor = Cursor { text, at, depth };
    let typed = cursor.skip_items(closer);
    (cursor.at, typed)
}

/// The word for a value that is no JSON number, if `text` starts with one.
#[cold]
pub fn non_finite(text: &[u8]) -> Option<(&'static str, f64)> {
    let words = [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];
    words.into_iter().find(|(word, _)| text.starts_with(word.as_bytes()))
}

/// The character that the escape at the start of `text` stands for, and the escape's length.
#[inline]
fn escape(text: &[u8]) -> Parse<(char, usize)> {
    Ok(match text.get(1) {
        Some(&byte @ (b'"' | b'\\' | b'/')) => (char::from(byte), 2),
        Some(b'b') => ('\u{8}', 2),
        Some(b'f') => ('\u{c}', 2),
        Some(b'n') => ('\n', 2),
        Some(b'r') => ('\r', 2),
        Some(b't') => ('\t', 2),
        _ => {
            let units = [0, 6].into_iter().map_while(|at| code_unit(text.get(at..at + 6)?));
            // Half of a pair is what is left of an emoji in a string that was cut short.
            let character = char::decode_utf16(units).next().ok_or(Syntax::Escape)?;
            let character = character.unwrap_or(char::REPLACEMENT_CHARACTER);
            (character, 6 * character.len_utf16())
        }
    })
}

fn code_unit(escape: &[u8]) -> Option<u16> {
    let digits = escape.strip_prefix(b"\\u")?;
    digits.iter().try_fold(0, |unit, digit| Some(unit << 4 | char::from(*digit).to_digit(16)? as u16))
}

#[inline(always)]
fn is_special(byte: u8) -> bool {
    byte == b'"' || byte == b'\\' || byte < b' '
}

/// How many bytes of the block come before a quote, a backslash or a control character.
#[inline(always)]
fn plain_prefix(block: &[u8; 16]) -> usize {
    let bytes = u8x16::from_array(*block);
    let control = bytes.min(u8x16::splat(0x1F)).simd_eq(bytes);
    let special = bytes.simd_eq(u8x16::splat(b'"')) | bytes.simd_eq(u8x16::splat(b'\\')) | control;
    (special.to_bitmask() | 1 << 16).trailing_zeros() as usize
}

#[inline(always)]
fn plain_end(text: &[u8], mut at: usize) -> usize {
    while let Some(block) = text[at..].first_chunk::<16>() {
        let plain = plain_prefix(block);
        at += plain;
        if plain < 16 {
            return at;
        }
    }
    at + text[at..].iter().take_while(|byte| !is_special(**byte)).count()
}

/// Appends valid JSON without the white space between its tokens, so that a value reads the same
/// however its file was laid out. Every JSON parser can read the result.
pub fn minify_into(json: &[u8], out: &mut Vec<u8>) {
    let mut cursor = Cursor::new(json);
    while cursor.peek() != 0 {
        let start = cursor.at;
        if json[start] == b'"' && cursor.skip_string().is_ok() {
            let text = cursor.since(start);
            let has_half =
                memchr::memmem::find(text, b"\\u").is_some() && serde_json::from_slice::<String>(text).is_err();
            match has_half.then(|| super::string(text)).flatten() {
                Some(mended) => out.extend(super::quote(&mended)),
                None => out.extend_from_slice(text),
            }
            continue;
        }
        cursor.at = start;
        if matches!(json[start], b'N' | b'I' | b'-') && cursor.non_finite().is_ok() {
            out.extend([b"\"", cursor.since(start), b"\""].concat());
        } else {
            out.push(json[start]);
            cursor.at += 1;
        }
    }
}
