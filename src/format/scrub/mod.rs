//! `--drop` and `--hash`: keep fields' values out of everything that is stored or said.
//!
//! A record loses them before anything else sees it, so they reach no column and no error. Every
//! dead letter passes through [`scrub_letter`]. What cannot be scrubbed with certainty is withheld:
//! the letter then has its place, size and cause, and no bytes.

mod filter;
mod hash;
mod paths;
mod pieces;
mod removed;
mod schema;
mod unparsed;
mod wrappers;

use memchr::memmem;

pub use self::filter::Layout;
use self::filter::{Filter, Uncertain};
pub use self::hash::{HashKey, Hashing};
pub use self::paths::DropList;
pub use self::pieces::{DroppedValues, may_be_nested};
pub use self::schema::prune as prune_schema;
use self::wrappers::Role;
use super::unpack::unframed;
use crate::json::{Object, members, values};
use crate::model::{DeadLetter, Format, MAX_RECORD_BYTES};

pub const WITHHELD: &str = "its bytes are withheld, since they may hold a field of --drop or --hash, or a table that is left out; \
    send it again, or write it into the letter's bytes and redrive (--on-bad-record fail leaves such a record at its source)";
const AT_EVERY_DEPTH: &str = "the names of --drop were taken out at every depth, since its layout is not known";

/// Takes the dropped fields out of a letter's bytes, key, attributes and error.
pub fn scrub_letter(letter: &mut DeadLetter, drop: &DropList, layout: Layout) {
    filter_letter(letter, drop, &Filter::new(drop, layout), layout)
}

/// As [`scrub_letter`], and leaves tagged hashes in their place.
pub fn hash_letter(letter: &mut DeadLetter, hashing: &Hashing, layout: Layout) {
    filter_letter(letter, &hashing.fields, &hashing.filter(layout, true), layout)
}

fn filter_letter(letter: &mut DeadLetter, drop: &DropList, like: &Filter, layout: Layout) {
    let layout = if members(&letter.bytes).is_ok() { layout } else { Layout::Unknown };
    let mut filter = like.with_layout(layout);
    let is_whole = letter.size <= MAX_RECORD_BYTES as u64;
    let scrubbed = if is_whole { filter.scrub(&letter.bytes, Role::Record) } else { Err(Uncertain) };
    // Only a record that was read shows which values its message must not repeat.
    let is_read = scrubbed.is_ok() && values(&letter.bytes).is_some_and(|values| !values.is_empty());
    letter.attributes =
        letter.attributes.take().filter(|_| is_read).map(|all| without_dropped(&all, drop, &mut filter));
    if let Some(key) = letter.key.take() {
        letter.key = match members(unframed(&key, Format::Json)) {
            // MongoDB's `_id` is `id` in its key.
            Ok(_) if drop.touches("_id") => None,
            Ok(_) => {
                // A value that the record still has is another field's too.
                let is_kept = |value: &[u8]| scrubbed.as_ref().is_ok_and(|kept| memmem::find(kept, value).is_some());
                let kept = like.with_layout(Layout::Unknown).scrub(unframed(&key, Format::Json), Role::Label).ok();
                let fields = kept.as_deref().and_then(|kept| members(kept).ok()).unwrap_or_default();
                let repeats = fields.iter().any(|field| filter.removed.is_in(field.value) && !is_kept(field.value));
                kept.filter(|_| !repeats)
            }
            Err(_) => {
                let is_text = std::str::from_utf8(&key).is_ok_and(|text| !text.contains(char::is_control));
                let is_clean = is_read && is_text && !filter.removed.is_in(&key);
                is_clean.then(|| Filter::new(drop, Layout::Unknown).scrub(&key, Role::Label).ok()).flatten()
            }
        };
        // A tombstone is nothing but its key, which its error may quote.
        if letter.key.is_none() && letter.size == 0 {
            letter.error = "it is a tombstone whose key does not fit the table's, and is withheld since it may be a \
                            field of --drop; check --key, and send it again"
                .to_owned();
        }
    }
    match scrubbed {
        Ok(bytes) if bytes == letter.bytes => {}
        Ok(bytes) => {
            let mut as_row = like.with_layout(Layout::Record);
            if layout == Layout::Unknown
                && as_row.scrub(&letter.bytes, Role::Record).is_ok()
                && as_row.removed.count() < filter.removed.count()
            {
                letter.error = format!("{}; {AT_EVERY_DEPTH}", letter.error);
            }
            (letter.size, letter.bytes) = (bytes.len() as u64, bytes);
        }
        Err(Uncertain) => letter.bytes = Vec::new(),
    }
}

/// A message's attributes for `_source`, less those that are named as a dropped field or repeat one.
pub fn scrub_attributes(attributes: &str, message: &[u8], drop: &DropList) -> String {
    let mut filter = Filter::new(drop, Layout::Record);
    // Only the values that it takes out are wanted, and a record that it cannot read makes no row.
    let _ = filter.scrub(message, Role::Record);
    without_dropped(attributes, drop, &mut filter)
}

/// `record` is the filter that has been through the message's records.
fn without_dropped(attributes: &str, drop: &DropList, record: &mut Filter) -> String {
    let Ok(named) = Filter::new(drop, Layout::Record).scrub(attributes.as_bytes(), Role::Label) else {
        return "{}".to_owned();
    };
    let mut kept = Object::default();
    for attribute in members(&named).unwrap_or_default() {
        let value = Filter::new(drop, Layout::Unknown).scrub(attribute.value, Role::Label);
        if let Some(value) = value.ok().filter(|value| !record.removed.is_in(value)) {
            kept.push(attribute.quoted, &value);
        }
    }
    String::from_utf8_lossy(&kept.finish()).into_owned()
}
