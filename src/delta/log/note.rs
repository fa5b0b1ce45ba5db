//! A commit's note: what must be decided together with its rows. A stored format; see
//! docs/internals/format.md.

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

use super::Version;
use super::actions::Add;
use crate::delta::NOTES;
use crate::delta::store::Store;
use crate::model::{AppId, MessageId, Positions, TableField};

/// More ids than this go into a file, so that the log stays small for every reader.
const INLINE_IDS: usize = 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Note {
    /// The same on every attempt, so that a writer knows its own commit after a lost reply.
    pub batch: String,
    pub pipeline: String,
    /// How many the entry has, so that one that was cut short is noticed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actions: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dead_letters: Option<SideNote>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub messages: Option<MessageNote>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub markers: Option<MarkerNote>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<SideNote>,
}

/// Keys that were deleted, or that had a change go to the dead letters.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MarkerNote {
    /// The version of the note before it, unless that one's markers are in a segment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<Version>,
    /// The files that hold the deleted rows.
    pub files: Vec<String>,
    /// Index entries, in base64.
    pub entries: String,
}

/// The messages that this commit holds, as rows or as dead letters. Times are in milliseconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MessageNote {
    pub ids: Ids,
    pub time: i64,
    /// When the earliest and the latest of them were sent.
    pub sent: [i64; 2],
    /// Covers all earlier commits, so that a reader knows when it has gone back far enough.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Horizon>,
}

/// The latest time of some commits that hold messages, and the latest that any of those was sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Horizon {
    pub time: i64,
    pub sent_up_to: i64,
}

impl Horizon {
    const KEYS: [AppId; 2] = [AppId::Table(TableField::MessagesTime), AppId::Table(TableField::MessagesSentUpTo)];

    /// The horizon of all of a table's commits.
    pub fn stored(positions: &Positions) -> Option<Self> {
        Some(Self { time: *positions.get(&Self::KEYS[0])?, sent_up_to: *positions.get(&Self::KEYS[1])? })
    }

    pub fn after(before: Option<Self>, time: i64, sent_up_to: i64) -> Self {
        let before = before.unwrap_or(Self { time, sent_up_to });
        Self { time: time.max(before.time), sent_up_to: sent_up_to.max(before.sent_up_to) }
    }

    pub fn positions(self) -> [(AppId, i64); 2] {
        [(Self::KEYS[0].clone(), self.time), (Self::KEYS[1].clone(), self.sent_up_to)]
    }
}

/// A change to the dead letters or to the history that this commit has decided.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SideNote {
    /// The `txn` that holds the version of the latest such note for that table.
    pub chain: AppId,
    /// The version of the one before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<Version>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub add: Vec<Add>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consumed: Option<Ids>,
}

/// Sorted ids of sixteen big-endian bytes each.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Ids {
    Base64(String),
    File(String),
}

impl Ids {
    pub async fn store(sorted: &[MessageId], store: &Store) -> Result<Self> {
        let bytes: Vec<u8> = sorted.iter().flat_map(|id| id.0.to_be_bytes()).collect();
        if sorted.len() <= INLINE_IDS {
            return Ok(Self::Base64(STANDARD.encode(bytes)));
        }
        let path = format!("{NOTES}/ids-{}.bin", store.world.uuid());
        store.put(&path, bytes.into()).await?;
        Ok(Self::File(path))
    }

    /// `None` if their file has been cleaned away.
    pub async fn load(&self, store: &Store) -> Result<Option<Vec<MessageId>>> {
        let bytes = match self {
            Self::Base64(text) => STANDARD.decode(text).context("a note's ids are damaged")?.into(),
            Self::File(path) => match store.get(path).await? {
                Some((bytes, _)) => bytes,
                None => return Ok(None),
            },
        };
        let (ids, rest) = bytes.as_chunks::<16>();
        ensure!(rest.is_empty(), "a note's ids in {} are cut short", store.name());
        Ok(Some(ids.iter().map(|id| MessageId(u128::from_be_bytes(*id))).collect()))
    }
}
