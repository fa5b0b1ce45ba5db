//! The closing summary, for people and for programs.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::HumanCount;

use super::logging::printable;
use crate::meter::Summary;
use crate::model::shell_word;

/// `--report`'s file. It is opened at the start, so that a wrong path fails before any work.
pub struct Report(Option<(PathBuf, File)>);

impl Report {
    pub fn create(path: Option<&Path>) -> Result<Self> {
        let create = |path: &Path| {
            File::create(path)
                .map(|file| (path.to_owned(), file))
                .with_context(|| format!("cannot write the report {}", path.display()))
        };
        path.map(create).transpose().map(Self)
    }

    pub fn write(self, summary: &Summary) -> Result<()> {
        let Some((path, mut file)) = self.0 else { return Ok(()) };
        writeln!(file, "{}", serde_json::to_string(summary)?)
            .with_context(|| format!("cannot write the report {}", path.display()))
    }
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(number), if number == 1 { "" } else { "s" })
}

/// Such as `3 commits, 0 dead letters`, and the bill.
pub fn details(summary: &Summary) -> String {
    let counts = summary.counts;
    let mut parts = vec![count(counts.commits, "commit"), count(counts.dead_letters, "dead letter")];
    parts
        .extend((counts.rescued > 0).then(|| format!("{} with values in _rescued_data", count(counts.rescued, "row"))));
    parts.extend((counts.filtered > 0).then(|| format!("{} filtered out", count(counts.filtered, "record"))));
    parts.extend((counts.duplicates > 0).then(|| format!("{} skipped", count(counts.duplicates, "duplicate"))));
    parts.extend((counts.outdated > 0).then(|| format!("{} skipped", count(counts.outdated, "outdated change"))));
    parts.push(bill(summary));
    parts.join(", ")
}

/// Such as `12 S3 requests (6 put, 3 head, ...) for $0.000032, 1.2 s`.
pub fn bill(summary: &Summary) -> String {
    let mut parts = Vec::new();
    for (service, kinds) in &summary.requests {
        let used: Vec<_> = kinds
            .iter()
            .filter(|(_, number)| **number > 0)
            .map(|(kind, number)| format!("{} {kind}", HumanCount(*number)))
            .collect();
        let name = service.to_uppercase().replace("KINESIS", "Kinesis");
        let total = count(kinds.values().sum(), &format!("{name} request"));
        parts.extend((!used.is_empty()).then(|| format!("{total} ({})", used.join(", "))));
    }
    let places = (2.0 - summary.cost_usd.log10().ceil()).clamp(2.0, 9.0) as usize;
    let requests = if parts.is_empty() {
        "0 requests".to_owned()
    } else {
        format!("{} for ${:.places$}", parts.join(", "), summary.cost_usd)
    };
    format!("{requests}, {:.1} s", summary.seconds)
}

/// A command line that the user can paste, spelled the way that this program was started.
pub fn command_line(command: &str, table: &str) -> String {
    let in_checkout = std::env::var_os("CARGO_PKG_NAME").is_some_and(|package| package == "alluvium");
    let program = if in_checkout { "cargo run --release --" } else { "alluvium" };
    format!("{program} {command} {}", quoted(table))
}

/// Text as one word of a shell command.
pub fn quoted(text: &str) -> String {
    shell_word(&printable(text))
}
