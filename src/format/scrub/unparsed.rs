//! Judges whether bytes that are not valid JSON may hold a dropped field.

use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};

use super::wrappers::CARRIERS;
use crate::format::inflate::{is_compressed, zstd_decoder};
use crate::model::{MAX_RECORD_BYTES, fold_name};

/// Whether the text spells `"name":` or `{name:`, even in base64 or compressed.
pub fn names_field(text: &[u8], names: &[&str]) -> bool {
    let spells = |text: &[u8]| {
        let (is_object, text) = (text.trim_ascii_start().starts_with(b"{"), normalised(text));
        let is_field = |at: usize, name: &str| {
            let rest = &text[at + name.len()..];
            let rest = rest.strip_prefix(['"', '\'']).or(is_object.then_some(rest));
            rest.is_some_and(|rest| rest.trim_start_matches('_').starts_with(':'))
                && !text[..at].ends_with(char::is_alphanumeric)
        };
        names.iter().any(|name| text.match_indices(name).any(|(at, name)| is_field(at, name)))
    };
    !names.is_empty()
        && (spells(text) || from_base64(text).is_some_and(|bytes| inflated(bytes).is_none_or(|bytes| spells(&bytes))))
}

/// Whether the text has one of the names anywhere, even as a part of another.
pub fn has_word(text: &[u8], names: &[&str]) -> bool {
    let text = normalised(text);
    names.iter().any(|name| text.contains(name))
}

/// Whether a broken record certainly holds none of the fields: it starts as an object, each of its
/// values comes after a name, and no name is theirs.
pub fn is_clean(text: &[u8], names: &[&str]) -> bool {
    let Ok(mut rest) = std::str::from_utf8(text).map(str::trim) else { return false };
    if !rest.starts_with('{')
        || rest.contains(|sign: char| sign.is_control() && !sign.is_whitespace())
        || has_word(text, names)
    {
        return false;
    }
    let (mut brackets, mut previous, mut name) = (Vec::new(), ',', "");
    while let Some(first) = rest.chars().next() {
        let token;
        (token, rest) = rest.split_at(token_length(rest));
        rest = rest.trim_start();
        let word = token.trim_matches(['"', '\'']);
        match (first, brackets.last(), previous) {
            ('{' | '[', ..) => brackets.push(first),
            ('}' | ']', ..) => _ = brackets.pop(),
            (':', _, '{' | '[' | ',' | ':') => return false,
            (',' | ':', ..) => {}
            (_, Some('{'), '{' | ',') if rest.starts_with(':') || (rest.is_empty() && first == '"') => name = word,
            (_, Some('{'), ':') | (_, Some('['), '[' | ',') => {
                let may_be_record = first == '"' && (CARRIERS.contains(&name) || name == "query");
                if may_be_record || names_field(word.as_bytes(), names) {
                    return false;
                }
            }
            _ => return false,
        }
        previous = first;
    }
    true
}

/// A string, which may lack its end, a bare word, or a sign.
fn token_length(text: &str) -> usize {
    let mut is_escaped = false;
    let is_closing = |byte: u8| {
        let closes = byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        closes
    };
    match text.strip_prefix('"') {
        Some(inside) => inside.bytes().position(is_closing).map_or(text.len(), |length| length + 2),
        None => text.find(['{', '}', '[', ']', ',', ':', '"', ' ', '\n']).unwrap_or(text.len()).max(1),
    }
}

/// The text folded as a name is, without its escapes and the zeros of UTF-16.
fn normalised(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text).replace('\0', "");
    let (mut parts, mut units) = (text.split('\\'), Vec::new());
    units.extend(parts.next().unwrap_or_default().encode_utf16());
    for part in parts {
        match part.strip_prefix('u').and_then(|digits| u16::from_str_radix(digits.get(..4)?, 16).ok()) {
            Some(unit) => units.extend([unit].into_iter().chain(part[5..].encode_utf16())),
            None => units.extend(part.encode_utf16()),
        }
    }
    fold_name(&String::from_utf16_lossy(&units))
}

fn from_base64(text: &[u8]) -> Option<Vec<u8>> {
    let digits: Vec<_> = text.iter().copied().filter(|byte| !matches!(byte, b'=' | b'\r' | b'\n')).collect();
    // A text that was cut short may end inside a byte.
    [&digits[..], &digits[..digits.len() / 4 * 4]]
        .into_iter()
        .find_map(|digits| STANDARD_NO_PAD.decode(digits).or_else(|_| URL_SAFE_NO_PAD.decode(digits)).ok())
}

/// `None` if the bytes are compressed, and cannot be read to their end.
fn inflated(bytes: Vec<u8>) -> Option<Vec<u8>> {
    let (mut plain, limit) = (Vec::new(), MAX_RECORD_BYTES as u64);
    let read = match bytes.first() {
        _ if !is_compressed(&bytes) => return Some(bytes),
        Some(0x1F) => flate2::bufread::MultiGzDecoder::new(&bytes[..]).take(limit).read_to_end(&mut plain),
        _ => zstd_decoder(&bytes).and_then(|decoder| decoder.take(limit).read_to_end(&mut plain)),
    };
    read.is_ok_and(|length| length < MAX_RECORD_BYTES).then_some(plain)
}
