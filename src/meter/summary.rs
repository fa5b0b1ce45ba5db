//! The closing summary, in the shape that `--report` writes.

use serde::Serialize;

use super::Requests;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub messages: u64,
    pub rows: u64,
    pub commits: u64,
    pub duplicates: u64,
    pub dead_letters: u64,
    /// Rows that have something in `_rescued_data`.
    pub rescued: u64,
    /// Changes that were older than their rows, and so changed nothing.
    pub outdated: u64,
    /// Records that `--where`, `--include` or `--exclude` left out.
    pub filtered: u64,
    /// Records that were no dead letters. In a keyed table, many can make one row, or none.
    #[serde(skip)]
    pub taken: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.rows += other.rows;
        self.commits += other.commits;
        self.duplicates += other.duplicates;
        self.dead_letters += other.dead_letters;
        self.rescued += other.rescued;
        self.outdated += other.outdated;
        self.filtered += other.filtered;
        self.taken += other.taken;
    }
}

#[derive(Debug, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub counts: Counts,
    pub seconds: f64,
    pub requests: Requests,
    /// Of the requests, at the prices in use.
    pub cost_usd: f64,
}

impl Summary {
    pub(super) fn new(counts: Counts, seconds: f64, cost_usd: f64, mut requests: Requests) -> Self {
        // Programs can rely on these keys even when nothing was sent.
        for kind in ["put", "get", "head", "list", "delete"] {
            requests.entry("s3").or_default().entry(kind).or_default();
        }
        requests.entry("sqs").or_default();
        requests.entry("kinesis").or_default();
        Self { counts, seconds, requests, cost_usd: (cost_usd * 1e12).round() / 1e12 + 0.0 }
    }
}
