//! A point in time.

use std::time::Duration;

use chrono::{DateTime, SecondsFormat};

/// How far two machines' clocks may differ.
pub const CLOCK_MARGIN: Duration = Duration::from_secs(300);

/// Microseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub fn millis(self) -> i64 {
        self.0.div_euclid(1000)
    }

    /// Zero if `earlier` is not.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    pub fn after(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_micros().try_into().unwrap_or(i64::MAX)))
    }

    pub fn before(self, time: Duration) -> Self {
        Self(self.0.saturating_sub(time.as_micros().try_into().unwrap_or(i64::MAX)))
    }
}

impl std::fmt::Display for Timestamp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match DateTime::from_timestamp_micros(self.0) {
            Some(time) => f.write_str(&time.to_rfc3339_opts(SecondsFormat::AutoSi, true)),
            None => write!(f, "{}", self.0),
        }
    }
}

impl serde::Serialize for Timestamp {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
