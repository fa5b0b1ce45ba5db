//! Columns' notes as a table property. A stored format; see docs/internals/format.md.
//!
//! They are kept out of the schema, where readers would show them, and where an array's items have no metadata.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::schema::{parse_type, type_json};
use crate::model::{Column, Notes, Type};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    #[serde(flatten)]
    notes: Notes,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    former_types: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    wanted_type: Option<Value>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    too_narrow: Vec<Value>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    inside: ByName,
}

type ByName = BTreeMap<String, Stored>;

pub fn to_json(columns: &[Column]) -> Result<String> {
    fn stored(columns: &[Column]) -> ByName {
        let one = |column: &Column| Stored {
            notes: Notes::clone(&column.notes),
            former_types: column.notes.former_types.iter().map(type_json).collect(),
            wanted_type: column.notes.wanted_type.as_ref().map(type_json),
            too_narrow: column.notes.too_narrow.iter().map(type_json).collect(),
            inside: stored(column.kind.children()),
        };
        columns.iter().map(|column| (column.name.clone(), one(column))).collect()
    }
    Ok(serde_json::to_string(&stored(columns))?)
}

/// A column that has no notes is another engine's, unless the table `is_ours` and is older than all notes.
pub fn attach(columns: &mut [Column], property: Option<&str>, is_ours: bool) -> Result<()> {
    let stored = property.map(serde_json::from_str).transpose()?;
    let is_fixed = stored.is_some() || !is_ours;
    attach_each(columns, stored.unwrap_or_default(), is_fixed)
}

fn attach_each(columns: &mut [Column], mut stored: ByName, is_fixed: bool) -> Result<()> {
    let types = |values: &[Value]| values.iter().map(parse_type).collect::<Result<Vec<_>>>();
    for column in columns {
        let (notes, inside) = match stored.remove(&column.name) {
            Some(Stored { notes, former_types, wanted_type, too_narrow, inside }) => {
                let (former_types, too_narrow) = (types(&former_types)?, types(&too_narrow)?);
                (Notes { former_types, too_narrow, wanted_type: types(wanted_type.as_slice())?.pop(), ..notes }, inside)
            }
            None => {
                let reads_micros = matches!(column.kind, Type::Timestamp | Type::TimestampNtz);
                (Notes { is_fixed, reads_micros, ..Notes::default() }, ByName::new())
            }
        };
        column.notes = Arc::new(notes);
        attach_each(column.kind.children_mut(), inside, is_fixed)?;
    }
    Ok(())
}
