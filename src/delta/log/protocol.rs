//! Which tables may be read and written, and raising a table's protocol no further than needed.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::actions::Metadata;
use crate::model::Column;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Protocol {
    pub min_reader_version: u32,
    pub min_writer_version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reader_features: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writer_features: Option<Vec<String>>,
}

/// The features that writer versions before 7 imply, by the first version that has each.
const IMPLIED: [(u32, &str); 7] = [
    (2, "appendOnly"),
    (2, "invariants"),
    (3, "checkConstraints"),
    (4, "changeDataFeed"),
    (4, "generatedColumns"),
    (5, "columnMapping"),
    (6, "identityColumns"),
];

const READABLE: [&str; 9] = [
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
];

/// Besides the readable and the implied ones.
const WRITABLE: [&str; 4] = ["allowColumnDefaults", "clustering", "domainMetadata", "inCommitTimestamp"];

/// Features that need an SQL engine once a column uses them, by the metadata that shows it.
const COLUMN_FEATURES: [(&str, &str); 4] = [
    ("delta.invariants", "invariants"),
    ("delta.generationExpression", "generatedColumns"),
    ("delta.identity.", "identityColumns"),
    ("CURRENT_DEFAULT", "allowColumnDefaults"),
];

impl Protocol {
    /// What every engine reads and writes.
    pub const LOWEST: Self =
        Self { min_reader_version: 1, min_writer_version: 2, reader_features: None, writer_features: None };

    fn features(&self) -> Vec<&str> {
        match &self.writer_features {
            Some(features) if self.min_writer_version >= 7 => features.iter().map(String::as_str).collect(),
            _ => IMPLIED.iter().filter(|(since, _)| *since <= self.min_writer_version).map(|(_, name)| *name).collect(),
        }
    }

    pub fn has(&self, feature: &str) -> bool {
        self.features().contains(&feature)
    }

    /// This protocol with a feature that readers and writers both need.
    pub fn with(&self, feature: &str) -> Self {
        if self.has(feature) {
            return self.clone();
        }
        let mut readers = self.reader_features.clone().unwrap_or_default();
        if self.min_reader_version < 3 && self.has("columnMapping") {
            readers.push("columnMapping".to_owned());
        }
        readers.push(feature.to_owned());
        let writers = self.features().into_iter().chain([feature]).map(str::to_owned).collect();
        Self {
            min_reader_version: 3,
            min_writer_version: 7,
            reader_features: Some(readers),
            writer_features: Some(writers),
        }
    }

    /// This protocol with the change data feed, which readers need not know.
    pub fn with_change_feed(&self) -> Self {
        let mut raised = self.clone();
        match &mut raised.writer_features {
            _ if self.has("changeDataFeed") => {}
            Some(features) if self.min_writer_version >= 7 => features.push("changeDataFeed".to_owned()),
            _ => raised.min_writer_version = 4,
        }
        raised
    }

    pub fn check_readable(&self) -> Result<()> {
        ensure!(
            self.min_reader_version <= 3,
            "it needs Delta reader version {}, and Alluvium knows up to 3",
            self.min_reader_version
        );
        match self.reader_features.iter().flatten().find(|feature| !READABLE.contains(&feature.as_str())) {
            Some(feature) => refuse(feature, ""),
            None => Ok(()),
        }
    }

    /// A feature that the table allows and does not use is no obstacle.
    pub fn check_writable(&self, metadata: &Metadata, columns: &[Column]) -> Result<()> {
        ensure!(
            self.min_writer_version <= 7,
            "it needs Delta writer version {}, and Alluvium knows up to 7",
            self.min_writer_version
        );
        let known = |feature: &&str| {
            READABLE.contains(feature) || WRITABLE.contains(feature) || IMPLIED.iter().any(|(_, name)| name == feature)
        };
        if let Some(feature) = self.features().into_iter().find(|feature| !known(feature)) {
            return refuse(feature, "");
        }
        if let Some(name) = metadata.configuration.keys().find_map(|key| key.strip_prefix("delta.constraints.")) {
            return refuse("checkConstraints", &format!(" (constraint {name:?})"));
        }
        for column in columns.iter().flat_map(Column::walk) {
            let used =
                COLUMN_FEATURES.iter().find(|(marker, _)| column.metadata.keys().any(|key| key.starts_with(marker)));
            if let Some((_, feature)) = used {
                return refuse(feature, &format!(" (column {:?})", column.name));
            }
        }
        Ok(())
    }
}

fn refuse(feature: &str, user: &str) -> Result<()> {
    bail!(
        "it uses the Delta feature {feature}{user}, which Alluvium cannot honour; drop the feature, or use another table"
    )
}
