//! `--hash`: a keyed hash in place of each value of some fields.
//!
//! A dead letter holds its hashes with a tag, by which a redrive tells them from values that are still to be hashed.

use std::borrow::Cow;

use hmac::{Hmac, KeyInit, Mac};
use serde_json::Value;
use sha2::Sha256;

use super::DropList;
use super::filter::{Filter, Layout, UNCERTAIN, Uncertain};
use crate::format::change::{is_placeholder, plain_value};
use crate::json::{Number, Object, items, members, quote, string};
use crate::model::{MAX_DEPTH, Timestamp};
use crate::schema::time;

const TAG: &str = "alluvium-hmac:";
/// Ends the tag's hash if the value was no string.
const NOT_TEXT: char = '#';

#[derive(Clone)]
pub struct HashKey(Hmac<Sha256>);

impl std::fmt::Debug for HashKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.fingerprint())
    }
}

impl HashKey {
    pub const VARIABLE: &str = "ALLUVIUM_HASH_KEY";
    const LEAST_BYTES: usize = 32;

    /// `None` if it is too short.
    pub fn new(key: &[u8]) -> Option<Self> {
        Hmac::new_from_slice(key).ok().filter(|_| key.len() >= Self::LEAST_BYTES).map(Self)
    }

    pub fn from_variable() -> Option<Self> {
        Self::new(std::env::var_os(Self::VARIABLE)?.as_encoded_bytes())
    }

    fn hex(&self, bytes: &[u8]) -> String {
        let digits = self.0.clone().chain_update(bytes).finalize().into_bytes();
        digits.iter().flat_map(|byte| [byte >> 4, byte & 15]).filter_map(|it| char::from_digit(it.into(), 16)).collect()
    }

    /// Tells keys apart, and is the hash of no text.
    pub fn fingerprint(&self) -> String {
        self.hex(b"\xFFfingerprint")[..16].to_owned()
    }

    /// A plain value's hash, and whether it was a string. A number or a time has one hash however it is spelled.
    fn of_scalar(&self, json: &[u8]) -> (String, bool) {
        let Some(text) = string(json) else {
            let has_fraction =
                Number::scan(json).is_some() && json.contains(&b'.') && !json.iter().any(u8::is_ascii_alphabetic);
            let text = String::from_utf8_lossy(json);
            let text = if has_fraction { text.trim_end_matches('0').trim_end_matches('.') } else { &text };
            return (self.hex(text.as_bytes()), false);
        };
        let tagged =
            text.strip_prefix(TAG).map(|rest| rest.strip_suffix(NOT_TEXT).map_or((rest, true), |it| (it, false)));
        match tagged.filter(|(hash, _)| hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit())) {
            Some((hash, is_text)) => (hash.to_owned(), is_text),
            None => match time::rfc3339(text.as_bytes()).filter(|_| !time::is_finer_than_micros(text.as_bytes())) {
                Some(micros) => (self.hex(Timestamp(micros).to_string().as_bytes()), true),
                None => (self.hex(text.as_bytes()), true),
            },
        }
    }

    /// Objects and arrays keep their shape, so that a partial update can still reach into them.
    pub(super) fn of_value(&self, json: &[u8], is_tagged: bool, depth: usize) -> Result<Vec<u8>, Uncertain> {
        let inner = |json| self.of_value(json, is_tagged, depth + 1);
        Ok(match json.first() {
            _ if depth > MAX_DEPTH => return Err(Uncertain),
            _ if json == b"null" || is_placeholder(json) => json.to_vec(),
            Some(b'[') => {
                let items = items(json).ok_or(Uncertain)?.into_iter().map(inner).collect::<Result<Vec<_>, _>>()?;
                [b"[", &items.join(&b',')[..], b"]"].concat()
            }
            Some(b'{') => {
                let (fields, mut object) = (members(json).map_err(|_| Uncertain)?, Object::default());
                if let Some(plain) =
                    fields.first().filter(|it| it.name.starts_with('$')).and_then(|_| plain_value(json))
                {
                    let (hash, is_null) = (self.of_scalar(&plain).0, plain == b"null");
                    return Ok(if is_null { plain } else { spell(hash, false, is_tagged) });
                }
                for field in fields {
                    object.push(field.quoted, &inner(field.value)?);
                }
                object.finish().into()
            }
            _ => {
                let (hash, is_text) = self.of_scalar(json);
                spell(hash, is_text, is_tagged)
            }
        })
    }
}

fn spell(hash: String, is_text: bool, is_tagged: bool) -> Vec<u8> {
    match (is_tagged, is_text) {
        (false, _) => quote(&hash),
        (true, true) => quote(&format!("{TAG}{hash}")),
        (true, false) => quote(&format!("{TAG}{hash}{NOT_TEXT}")),
    }
}

/// Some fields, with the key that hashes them.
#[derive(Clone, Debug, Default)]
pub struct Hashing {
    pub fields: DropList,
    pub key: Option<HashKey>,
}

impl Hashing {
    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    pub fn touches(&self, field: &str) -> bool {
        self.fields.touches(field)
    }

    pub(super) fn filter(&self, layout: Layout, is_tagged: bool) -> Filter<'_> {
        Filter::new(&self.fields, layout).hashing(self.key.as_ref().zip(Some(is_tagged)))
    }

    /// The record with its hashes. Fails with words for a dead letter, which quote none of it.
    pub fn apply<'a>(&self, record: &'a [u8]) -> Result<Cow<'a, [u8]>, String> {
        self.filter(Layout::Record, false).record(record)
    }

    /// The value of a row's field, or of a path in a MongoDB document. `None` if it stays as it is.
    pub fn field(&self, path: &str, json: &[u8], is_tagged: bool) -> Result<Option<Vec<u8>>, String> {
        self.filter(Layout::Record, is_tagged).field(path, json).map_err(|Uncertain| UNCERTAIN.to_owned())
    }

    /// The hash in place of a MongoDB id that is a plain value, and whether that was a string.
    pub fn id(&self, id: &Value) -> Option<(String, bool)> {
        let tagged = self.field("_id", id.to_string().as_bytes(), true).ok()??;
        Some(self.key.as_ref()?.of_scalar(Some(&tagged).filter(|json| json.starts_with(b"\"alluvium"))?))
    }

    pub fn is_tagged(json: &str) -> bool {
        json.contains(TAG)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_has_one_hash_however_it_is_spelled_and_is_hashed_once() {
        let hashing = Hashing { fields: DropList::new(&["a".to_owned()]), key: HashKey::new(&[b'k'; 32]) };
        let hash = |json: &str, is_tagged| {
            String::from_utf8(hashing.field("a", json.as_bytes(), is_tagged).unwrap().unwrap()).unwrap()
        };
        for same in [
            &["7", "\"7\"", "7.00", r#"{"$numberLong":"7"}"#][..],
            &["\"2026-01-01T01:00:00+01:00\"", r#"{"$date":1767225600000}"#],
        ] {
            for json in same {
                assert_eq!(hash(json, false), hash(same[0], false), "{json}");
                assert_eq!(hash(&hash(&hash(json, true), true), false), hash(json, false), "{json}");
            }
        }
        assert_ne!(hash("70", false), hash("7", false));
        assert_ne!(hash("\"1.10\"", false), hash("\"1.1\"", false));
        assert_eq!(hash(r#"[null,{"b":7}]"#, false), format!(r#"[null,{{"b":{}}}]"#, hash("7", false)));
    }
}
