//! A dead letter's note of the expressions that failed on a field of `--drop`.
//!
//! The letter has neither the field nor the result, and a redrive would read a null in its place.
//! The note is the record's first member, so a person who mends the record can remove it.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::json::{Object, members};

const OPENING: &[u8] = b"{\"_alluvium_lost\"";
/// Stands for the filter, among the columns.
pub const FILTER: &str = "--where";

/// The dropped fields that each column was to be computed from.
#[derive(Default)]
pub struct Lost(pub(super) BTreeMap<String, Vec<String>>);

impl Lost {
    #[inline]
    pub fn is_noted_in(record: &[u8]) -> bool {
        record.starts_with(OPENING)
    }

    /// The note, and the record without it.
    pub fn split(record: &[u8]) -> Option<(Self, Bytes)> {
        let fields = Self::is_noted_in(record).then(|| members(record).ok())??;
        let (note, fields) = fields.split_first()?;
        let mut rest = Object::default();
        fields.iter().for_each(|field| rest.push(field.quoted, field.value));
        Some((Self(serde_json::from_slice(note.value).ok()?), rest.finish()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn note_in(&self, record: &[u8]) -> Vec<u8> {
        let mut noted = Object::default();
        noted.push(&OPENING[1..], serde_json::json!(self.0).to_string().as_bytes());
        members(record).unwrap_or_default().iter().for_each(|field| noted.push(field.quoted, field.value));
        noted.finish().to_vec()
    }
}

impl std::fmt::Display for Lost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let needs: Vec<_> = self.0.iter().map(|(column, fields)| format!("{column:?} needs {fields:?}")).collect();
        write!(
            f,
            "{}, which --drop kept out of the letter; redrive with expressions that do without, or mend the \
             letter's bytes and remove their \"_alluvium_lost\"",
            needs.join(" and ")
        )
    }
}
