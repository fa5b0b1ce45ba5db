//! A record that could not land, with all that is needed to try it again.

use super::{TimeUnit, Timestamp};

/// Whether bytes still have the envelope that their message came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wrapping {
    AsSent,
    Unwrapped,
}

#[derive(Clone, Debug)]
pub struct DeadLetter {
    pub bytes: Vec<u8>,
    /// The record's length at the source: more than `bytes` holds if it was too long to keep, or is withheld.
    pub size: u64,
    pub key: Option<Vec<u8>>,
    pub topic: Option<String>,
    /// Its [rank's](super::Rank) arrival, if it is a change to a key.
    pub arrival: Option<i64>,
    pub wrapping: Wrapping,
    pub source: String,
    pub position: String,
    pub attributes: Option<String>,
    pub arrived: Timestamp,
    pub time_unit: TimeUnit,
    pub error: String,
    /// When it was first rejected, if this is not the first time.
    pub rejected: Option<Timestamp>,
}

impl DeadLetter {
    /// Whether the record had bytes, and the letter has none of them.
    pub fn is_withheld(&self) -> bool {
        self.bytes.is_empty() && self.size > 0
    }

    /// The error without its cure, its value and its place, so that letters of one kind share it.
    pub fn cause(&self) -> String {
        let error = &self.error;
        match (error.split_once("\" is "), error.rsplit_once(", but the column is ")) {
            (Some((field, _)), Some((_, kind))) => {
                format!("{field}\" does not fit {}", kind.split(';').next().unwrap_or_default())
            }
            _ if error.starts_with("not valid JSON") => "not valid JSON".to_owned(),
            _ if error.contains("is not a JSON object") => "not a JSON object".to_owned(),
            _ if error.contains("at most 16 MiB") => "larger than 16 MiB".to_owned(),
            _ => error.split([';', '(']).next().unwrap_or_default().trim().to_owned(),
        }
    }

    pub fn memory(&self) -> usize {
        let attributes = self.attributes.as_ref().map_or(0, String::len);
        size_of::<Self>()
            + self.bytes.len()
            + self.key.as_ref().map_or(0, Vec::len)
            + self.source.len()
            + self.error.len()
            + attributes
    }
}

impl std::fmt::Display for DeadLetter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}: {}", self.source, self.position, self.error)
    }
}
