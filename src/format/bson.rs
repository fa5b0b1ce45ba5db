//! MongoDB's BSON: the messages that hold it, and its canonical Extended JSON.

use ::bson::{Bson, RawBsonRef, RawDocument};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::json::spell;

/// A little more than MongoDB allows.
pub const MAX_DEPTH: usize = 200;
pub const DAMAGED: &str = "it has text that is not UTF-8, or is damaged; correct the document in MongoDB";

/// A message is one document with an `_id`, and perhaps a second.
///
/// | Operation | First | Second |
/// |---|---|---|
/// | A copied document, an insert, a replace | The document | Its `documentKey`, if that has a shard key |
/// | An update | `documentKey` | `updateDescription`, unless that cannot be relied on |
/// | A delete | `documentKey` | |
pub fn parts(message: &[u8]) -> Option<(&RawDocument, Option<&RawDocument>)> {
    let (first, second) = message.split_at_checked(u32::from_le_bytes(*message.first_chunk()?) as usize)?;
    Some((RawDocument::from_bytes(first).ok()?, RawDocument::from_bytes(second).ok()))
}

/// A value's JSON, or an error with as much of it as could be read.
pub fn canonical(value: RawBsonRef) -> Result<Vec<u8>, Vec<u8>> {
    let mut json = Vec::with_capacity(value.as_document().map_or(48, |it| it.as_bytes().len() * 2));
    if write_canonical(value, &mut json) { Ok(json) } else { Err(json) }
}

/// False if some of it is damaged. It is JSON all the same.
pub fn write_canonical(value: RawBsonRef, out: &mut Vec<u8>) -> bool {
    write(value, out, MAX_DEPTH)
}

pub fn hex(id: [u8; 12]) -> [u8; 24] {
    std::array::from_fn(|digit| b"0123456789abcdef"[usize::from(id[digit / 2] >> (4 - digit % 2 * 4) & 15)])
}

#[inline]
fn wrap(opener: &[u8], write: impl FnOnce(&mut Vec<u8>), closer: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(opener);
    write(out);
    out.extend_from_slice(closer);
}

fn write(value: RawBsonRef, out: &mut Vec<u8>, depth: usize) -> bool {
    match value {
        RawBsonRef::String(text) => spell(text, out),
        RawBsonRef::Int32(number) => wrap(br#"{"$numberInt":""#, |out| spell(number, out), br#""}"#, out),
        RawBsonRef::Int64(number) => wrap(br#"{"$numberLong":""#, |out| spell(number, out), br#""}"#, out),
        RawBsonRef::Double(number) if number.is_finite() => {
            wrap(br#"{"$numberDouble":""#, |out| spell(number, out), br#""}"#, out)
        }
        RawBsonRef::Double(number) => {
            let word = number.to_string().replace("inf", "Infinity");
            wrap(br#"{"$numberDouble":"#, |out| spell(word, out), b"}", out)
        }
        RawBsonRef::Boolean(truth) => spell(truth, out),
        RawBsonRef::Null => out.extend(b"null"),
        RawBsonRef::ObjectId(id) => wrap(br#"{"$oid":""#, |out| out.extend(hex(id.bytes())), br#""}"#, out),
        RawBsonRef::DateTime(time) => {
            wrap(br#"{"$date":{"$numberLong":""#, |out| spell(time.timestamp_millis(), out), br#""}}"#, out)
        }
        RawBsonRef::Binary(binary) => {
            let rest = format!(r#"","subType":"{:02x}"}}}}"#, u8::from(binary.subtype));
            wrap(
                br#"{"$binary":{"base64":""#,
                |out| out.extend(STANDARD.encode(binary.bytes).bytes()),
                rest.as_bytes(),
                out,
            )
        }
        RawBsonRef::Document(_) | RawBsonRef::Array(_) if depth == 0 => {
            out.extend(b"null");
            return false;
        }
        RawBsonRef::Document(fields) => return write_elements(fields, *b"{}", out, depth),
        RawBsonRef::Array(items) => {
            return RawDocument::from_bytes(items.as_bytes())
                .is_ok_and(|items| write_elements(items, *b"[]", out, depth));
        }
        rare => {
            let json = Bson::try_from(rare).map(Bson::into_canonical_extjson).ok();
            spell(&json, out);
            return json.is_some();
        }
    }
    true
}

fn write_elements(elements: &RawDocument, [opener, closer]: [u8; 2], out: &mut Vec<u8>, depth: usize) -> bool {
    let mut is_whole = true;
    out.push(opener);
    for element in elements.iter_elements() {
        let Ok(element) = element else {
            is_whole = false;
            break;
        };
        if opener == b'{' {
            spell(element.key().as_str(), out);
            out.push(b':');
        }
        match element.value() {
            Ok(value) => is_whole &= write(value, out, depth - 1),
            Err(_) => {
                let mended = element.value_utf8_lossy();
                write(mended.as_ref().map_or(RawBsonRef::Null, |it| it.as_raw_bson_ref()), out, depth - 1);
                is_whole = false;
            }
        }
        out.push(b',');
    }
    out.pop_if(|last| *last == b',');
    out.push(closer);
    is_whole
}
