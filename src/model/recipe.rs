//! The options that decide what a pipeline stores, as a table remembers them. A stored format; see
//! docs/internals/format.md.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Recipe {
    /// Each one's values as they were written, by its long name.
    pub options: BTreeMap<String, Vec<String>>,
    /// The tables that have options of their own, by their patterns.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<(String, Recipe)>,
    /// The fields that another pipeline drops, and that this one has been allowed to store.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub keeps: Vec<String>,
}

impl Recipe {
    /// Stands for an expression that a variable gave a part of, which may be a secret.
    pub const SECRET: &str = "***";

    pub fn values(&self, option: &str) -> &[String] {
        self.options.get(option).map_or(&[], Vec::as_slice)
    }

    /// What holds for the tables that have exactly this pattern, if they have options of their own.
    pub fn of_tables(&self, pattern: &str) -> Option<&Self> {
        self.tables.iter().find(|(own, _)| own == pattern).map(|(_, recipe)| recipe)
    }

    /// Whether a `--transform` sets the column with this folded path.
    pub fn sets(&self, column: &str) -> bool {
        self.values("transform").iter().any(|transform| Self::column_of(transform) == column)
    }

    /// The folded path of the column that a value of `--transform` sets.
    pub fn column_of(transform: &str) -> String {
        Vec::from_iter(transform.split(':').next().unwrap_or_default().split('.').map(super::fold_name)).join(".")
    }
}

/// The fields that a table holds only the hashes of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hashed {
    /// Their folded paths.
    pub fields: Vec<String>,
    /// Of the key.
    pub fingerprint: String,
}

/// Text as one word of a shell command.
pub fn shell_word(text: &str) -> String {
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "/:._-+=@,".contains(c));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
