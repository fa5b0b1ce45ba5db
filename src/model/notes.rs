//! What is remembered of a column beyond its Delta schema. A stored format; see docs/internals/format.md.

use serde::{Deserialize, Serialize};

use super::{DateOrder, TimeUnit, Type};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Notes {
    /// The user or another engine chose its type, so no record changes it.
    #[serde(rename = "fixed", skip_serializing_if = "std::ops::Not::not")]
    pub is_fixed: bool,
    /// Its type came from a source's own schema.
    #[serde(rename = "typed", skip_serializing_if = "std::ops::Not::not")]
    pub is_typed: bool,
    /// Its field's name, if that is not its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    /// Fields with these names still land in it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub former_names: Vec<String>,
    /// Oldest first.
    #[serde(skip)]
    pub former_types: Vec<Type>,

    /// What the next rewrite is to do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wanted_name: Option<String>,
    #[serde(skip)]
    pub wanted_type: Option<Type>,
    /// Values that were rescued can be read by now.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub wants_rescued: bool,
    /// The types that a rewrite has found unable to hold its values.
    #[serde(skip)]
    pub too_narrow: Vec<Type>,
    /// For `_rescued_data`: it was added for values that wait for a rewrite.
    #[serde(rename = "temporary", skip_serializing_if = "std::ops::Not::not")]
    pub is_temporary: bool,

    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_unit: Option<TimeUnit>,
    /// It is older than the settling of units, so until one is settled its numbers are microseconds.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub reads_micros: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub date_order: Option<DateOrder>,

    /// The mirrored table's rows no longer have it.
    #[serde(rename = "gone", skip_serializing_if = "std::ops::Not::not")]
    pub is_gone: bool,
    /// The column that came as it went.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub successor: Option<String>,

    /// In a source's schema: its values are sent as numbers, which a column of inferred numbers keeps.
    #[serde(skip)]
    pub counts_time: bool,
    /// In a source's schema: it is text only for want of one type, so a struct that has held its values goes on.
    #[serde(skip)]
    pub is_any_json: bool,
}

impl Notes {
    /// The names that lead to its column besides the column's own.
    pub fn aliases(&self) -> impl Iterator<Item = &String> {
        self.wanted_name.iter().chain(&self.former_names)
    }

    pub fn awaits_rewrite(&self) -> bool {
        self.wanted_name.is_some() || self.wanted_type.is_some() || self.wants_rescued
    }
}
