//! The Delta log's actions, as they stand in its JSON entries and its checkpoints.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Deserializer, Serialize};

use super::note::Note;
use super::protocol::Protocol;

pub type Properties = BTreeMap<String, Option<String>>;

/// One line of an entry, or one row of a checkpoint. At most one field is set.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Action {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit_info: Option<Box<CommitInfo>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Box<Protocol>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub meta_data: Option<Box<Metadata>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub txn: Option<Txn>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub add: Option<Box<Add>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remove: Option<Box<Remove>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain_metadata: Option<Box<DomainMetadata>>,
    /// A file of the change data feed. It is never read.
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    pub cdc: Option<Box<ChangeFile>>,
    #[serde(skip_serializing)]
    pub sidecar: Option<Box<Sidecar>>,
}

/// Parses lines of JSON.
pub fn parse(bytes: &[u8]) -> Result<Vec<Action>> {
    serde_json::Deserializer::from_slice(bytes)
        .into_iter()
        .collect::<Result<_, _>>()
        .context("it holds something that is not a Delta action")
}

fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CommitInfo {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub in_commit_timestamp: Option<i64>,
    #[serde(rename = "alluvium", skip_serializing_if = "Option::is_none")]
    pub note: Option<Note>,
    /// `timestamp`, `operation` and the like. The protocol leaves their shapes free.
    #[serde(flatten)]
    pub details: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub format: FileFormat,
    /// Delta Live Tables leaves it out of a table's first version.
    #[serde(default, deserialize_with = "null_as_default")]
    pub schema_string: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub partition_columns: Vec<String>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub configuration: Properties,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created_time: Option<i64>,
}

impl Metadata {
    pub fn property(&self, name: &str) -> Option<&str> {
        self.configuration.get(name)?.as_deref()
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.property(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    /// A property such as `interval 7 days`.
    pub fn interval(&self, name: &str) -> anyhow::Result<Option<std::time::Duration>> {
        let parse = |text: &str| {
            humantime::parse_duration(text.to_ascii_lowercase().trim().trim_start_matches("interval").trim())
                .map_err(|_| anyhow::anyhow!("its property {name} is {text:?}; write it as in \"interval 7 days\""))
        };
        self.property(name).map(parse).transpose()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileFormat {
    pub provider: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub options: Properties,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Txn {
    pub app_id: String,
    pub version: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_updated: Option<i64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Add {
    pub path: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub partition_values: Properties,
    pub size: u64,
    #[serde(default, deserialize_with = "null_as_default")]
    pub modification_time: i64,
    #[serde(default, deserialize_with = "null_as_default")]
    pub data_change: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stats: Option<String>,
    /// Some checkpoints hold statistics only in this form.
    #[serde(rename = "stats_parsed", skip_serializing)]
    pub stats_parsed: Option<Box<serde_json::value::RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<Properties>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<DeletionVector>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clustering_provider: Option<String>,
}

impl Add {
    pub fn identity(&self) -> u128 {
        identity(&self.path, self.deletion_vector.as_ref())
    }

    /// Masked ones too.
    pub fn rows(&self) -> Option<u64> {
        #[derive(Deserialize)]
        struct Stats {
            #[serde(rename = "numRecords")]
            rows: u64,
        }
        serde_json::from_str(self.stats.as_ref()?).ok().map(|stats: Stats| stats.rows)
    }

    pub fn removal(&self, now_millis: i64) -> Remove {
        Remove {
            path: self.path.clone(),
            deletion_timestamp: Some(now_millis),
            data_change: true,
            extended_file_metadata: Some(true),
            partition_values: Some(self.partition_values.clone()),
            size: Some(self.size),
            deletion_vector: self.deletion_vector.clone(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Remove {
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_timestamp: Option<i64>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub data_change: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extended_file_metadata: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition_values: Option<Properties>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<DeletionVector>,
}

impl Remove {
    pub fn identity(&self) -> u128 {
        identity(&self.path, self.deletion_vector.as_ref())
    }
}

/// The log knows a file by its path and its deletion vector together.
fn identity(path: &str, vector: Option<&DeletionVector>) -> u128 {
    let mut key: Vec<u8> = percent_decode_str(path).collect();
    if let Some(vector) = vector {
        key.extend(format!("\0{}{}@{:?}", vector.storage_type, vector.path_or_inline_dv, vector.offset).bytes());
    }
    xxhash_rust::xxh3::xxh3_128(&key)
}

/// The store's path for a path in the log, which is a URI.
pub fn object_path(uri: &str) -> String {
    let absolute = ["s3:", "s3a:", "file:"].iter().any(|scheme| uri.starts_with(scheme));
    let url = url::Url::parse(uri).ok().filter(|_| absolute);
    percent_decode_str(url.as_ref().map_or(uri, url::Url::path)).decode_utf8_lossy().into_owned()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeletionVector {
    pub storage_type: String,
    pub path_or_inline_dv: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u32>,
    pub size_in_bytes: u32,
    pub cardinality: u64,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ChangeFile {
    pub path: String,
    pub partition_values: Properties,
    pub size: u64,
    pub data_change: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DomainMetadata {
    pub domain: String,
    pub configuration: String,
    pub removed: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sidecar {
    pub path: String,
    pub size_in_bytes: u64,
}
