//! A row's identity, and what a keyed table knows and is told about one.

use anyhow::{Result, bail};
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::{Column, Hint, Rank, Relation, Timestamp, Type, fold_name};

/// The column by which a database table that has no key is mirrored: a hash of the row's values.
pub const ROW_HASH: &str = "_row";

/// What a keyed table records of itself, in its properties.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keying {
    /// Empty for a table that is appended to.
    pub key: Vec<String>,
    pub style: Option<Style>,
    /// The database table that it mirrors, and that table's topic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    /// The `source.name` of its events, which tells two database servers apart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    /// Its topic has had the events of more than one database table.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub merged: bool,
    /// Its events' message keys have had exactly the key's columns.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sent: bool,
    /// It has had a change that was not of a snapshot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub streamed: bool,
    /// Its column `_deleted` is Alluvium's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub marks_deletes: bool,
    /// Its documents' ids are spelled as integers if they are whole numbers of any type.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub whole_ids: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hints: Vec<Hint>,
    /// Set for a table that is mirrored straight from its database: the id that it has there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub relation: Option<u32>,
    /// The numbers of that table's columns, by their names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub numbers: BTreeMap<String, i16>,
    /// [When](super::Relation::seen) those were last seen to have changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seen: Option<(i64, i64)>,
}

impl Keying {
    /// Whether another writer has given the table a later form of its database table than this one.
    pub fn is_past(&self, relation: &Relation) -> bool {
        self.seen.is_some_and(|(log, position)| log == relation.seen.0 && position > relation.seen.1)
    }

    /// Whether its database table has no key, so that equal rows may be there many times.
    pub fn is_keyless(&self) -> bool {
        self.key == [ROW_HASH] && self.style == Some(Style::Enveloped) && !self.sent
    }
}

/// The form of a table's changes. It decides whether a tombstone deletes, or only follows a delete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Style {
    /// Plain records, with `--key`.
    Rows,
    Enveloped,
    Flattened,
    Documents,
}

/// A key's values, hashed. Delete markers store it; see docs/internals/format.md.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KeyHash(pub u128);

impl KeyHash {
    /// Stands for a database position among keys.
    pub fn of_position(position: i64) -> Self {
        Self(xxh3_128_with_seed(&position.to_le_bytes(), 1))
    }

    /// Stands for a column's value in a row whose change lacked it. A position is one change's alone.
    pub fn of_inherited(key: Self, row: Rank, column: &str) -> Self {
        let (key, change) = row.position.map_or((key.0, row.arrival), |position| (0, position));
        Self(xxh3_128_with_seed(
            &[&key.to_le_bytes()[..], &change.to_le_bytes(), fold_name(column).as_bytes()].concat(),
            2,
        ))
    }

    #[inline(always)]
    pub fn of_long(value: i64) -> Self {
        Self(xxh3_128(&value.to_le_bytes()))
    }

    /// Whether a key's hash is [that of its number](Self::of_long).
    pub fn is_of_long(key: &[Column]) -> bool {
        matches!(key, [only] if only.kind == Type::Long && former_types(only).is_empty())
    }

    /// One for each row. A value hashes as it did in the first of its column's types that held it, so markers
    /// outlive a change of type.
    pub fn of_rows(columns: &[ArrayRef], key: &[Column], mut each: impl FnMut(usize, Self)) -> Result<()> {
        if let [only] = columns
            && Self::is_of_long(key)
            && let Some(values) = only.as_primitive_opt::<Int64Type>().filter(|values| values.null_count() == 0)
        {
            for (row, value) in values.values().iter().enumerate() {
                each(row, Self::of_long(*value));
            }
            return Ok(());
        }
        let spellers = columns.iter().zip(key).map(|(values, column)| first_speller(values, former_types(column)));
        let spellers = spellers.collect::<Result<Vec<_>>>()?;
        let mut bytes = Vec::new();
        for row in 0..columns.first().map_or(0, Array::len) {
            bytes.clear();
            for (column, spell) in columns.iter().zip(&spellers) {
                if column.is_valid(row) { spell(row, &mut bytes) } else { bytes.extend(u32::MAX.to_le_bytes()) }
            }
            each(row, Self(xxh3_128(&bytes)));
        }
        Ok(())
    }
}

type Speller = Box<dyn Fn(usize, &mut Vec<u8>)>;

/// Integers hash alike at every width.
fn former_types(column: &Column) -> &[Type] {
    if column.kind.integer_digits().is_some() { &[] } else { &column.notes.former_types }
}

fn first_speller(values: &ArrayRef, former_types: &[Type]) -> Result<Speller> {
    let Some((last, earlier)) = former_types.split_last() else { return speller(values) };
    let former = arrow_cast::cast(values, &last.arrow_type(&Column::arrow_field))?;
    // A float is widened by its digits, as its source sends it.
    let widened = if *last == Type::Float { arrow_cast::cast(&former, &DataType::Utf8)? } else { former.clone() };
    let (again, own) = (speller(&arrow_cast::cast(&widened, values.data_type())?)?, speller(values)?);
    let first = first_speller(&former, earlier)?;
    Ok(Box::new(move |row, out| {
        let start = out.len();
        own(row, out);
        let end = out.len();
        again(row, out);
        let was_held = former.is_valid(row) && out[start..end] == out[end..];
        out.truncate(if was_held { start } else { end });
        if was_held {
            first(row, out);
        }
    }))
}

fn speller(values: &ArrayRef) -> Result<Speller> {
    fn sized(bytes: &[u8], out: &mut Vec<u8>) {
        out.extend((bytes.len() as u32).to_le_bytes());
        out.extend_from_slice(bytes);
    }
    Ok(match values.data_type() {
        DataType::Boolean | DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::Int64 => {
            let values = arrow_cast::cast(values, &DataType::Int64)?.as_primitive::<Int64Type>().clone();
            Box::new(move |row, out| out.extend(values.value(row).to_le_bytes()))
        }
        DataType::Utf8 => {
            let values = values.as_string::<i32>().clone();
            Box::new(move |row, out| sized(values.value(row).as_bytes(), out))
        }
        DataType::Binary => {
            let values = values.as_binary::<i32>().clone();
            Box::new(move |row, out| sized(values.value(row), out))
        }
        other => {
            let Some(width) = other.primitive_width() else { bail!("a key cannot be of type {other}") };
            let data = values.to_data();
            Box::new(move |row, out| {
                out.extend_from_slice(&data.buffers()[0][(data.offset() + row) * width..][..width])
            })
        }
    })
}

/// A stored row. Only the table that gave it knows what the numbers mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RowAddress {
    pub file: u32,
    pub row: u32,
}

/// What a table knows of a key.
#[derive(Clone, Debug, Default)]
pub struct KeyState {
    /// Of its row, or else of its delete.
    pub rank: Option<Rank>,
    pub row: Option<RowAddress>,
    /// Further rows, which only another engine can have written.
    pub doubles: Vec<RowAddress>,
    /// Rows that hold its last values, and are marked as deleted.
    pub marked: Vec<RowAddress>,
    /// Its changes that went to the dead letters.
    pub held: Vec<Rank>,
    /// In a table with no key: each of its equal rows, and the positions that have added or removed one.
    pub equals: Vec<(Rank, Option<RowAddress>)>,
}

impl KeyState {
    /// Whether changes fold the same way onto both, wherever their rows are.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.rank == other.rank && self.row.is_some() == other.row.is_some() && self.held.len() == other.held.len()
    }
}

/// What keeps old changes out of a table's keys that have no row and no marker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Floors {
    pub truncated: Option<Rank>,
    /// The greatest rank among the markers that have expired, and when the last of those was made.
    pub expired: Option<(Rank, Timestamp)>,
}
