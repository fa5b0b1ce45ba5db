//! `alluvium history`.

use anyhow::Result;
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};

use super::logging::printable;
use super::report::count;
use super::{Session, print};
use crate::delta::{Commit, Location, Table, Version};

const DEFAULT_COMMITS: usize = 20;
const PARALLEL_READS: usize = 16;

#[derive(Args)]
pub struct Arguments {
    /// A folder or s3://bucket/prefix
    table: Location,

    /// The most commits to print, newest first [default: 20, or all with --json]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,

    /// Print one JSON object a commit
    #[arg(long)]
    json: bool,
}

fn in_words(commit: &Commit) -> String {
    let (added, removed) = (count(commit.files_added, "file"), count(commit.files_removed, "file"));
    let some = |number: u64, words: String| (number > 0).then_some(words);
    let changes = [
        commit.changes_definition.then(|| {
            if commit.version == Version(0) { "made the table" } else { "changed its columns or settings" }.to_owned()
        }),
        some(commit.files_added, format!("wrote {}", commit.rows_written.map_or(added.clone(), |it| count(it, "row")))),
        some(commit.rows_masked, format!("replaced or deleted {}", count(commit.rows_masked, "row"))),
        some(commit.files_removed, format!("removed {removed}")),
        some(commit.dead_letters, format!("kept {}", count(commit.dead_letters, "dead letter"))),
    ];
    let changes = Some(Vec::from_iter(changes.into_iter().flatten()).join(", ")).filter(|words| !words.is_empty());
    let or = |words: &str| changes.clone().unwrap_or_else(|| words.to_owned());
    match (&commit.engine, &commit.pipeline, commit.operation.as_str()) {
        (Some(engine), _, operation) => format!("{engine} ran {operation}: {}", or("changed no rows")),
        (_, Some(pipeline), _) if commit.is_redrive => {
            format!("a redrive for pipeline {pipeline} {}", or("discarded dead letters"))
        }
        (_, Some(pipeline), _) => format!("pipeline {pipeline} {}", or("recorded its position")),
        (.., "OPTIMIZE") => format!("packed {removed} into {added}"),
        (.., "REWRITE") if commit.changes_definition => {
            format!("changed its columns or partitions, and rewrote {removed} into {added}")
        }
        (.., "REWRITE") => format!("rewrote {removed} into {added}"),
        (.., "DELETE") => format!("erased rows: {}", or("none were left")),
        (.., "REPAIR") => format!("repaired from the database: {}", or("changed no rows")),
        (.., "RESTORE") => match commit.restored_to {
            Some(version @ 0..) => format!("put the table back to version {version}"),
            _ => "put the table back".to_owned(),
        },
        (.., "VACUUM START") => "vacuumed".to_owned(),
        (.., "OPTIMIZE START" | "REWRITE START" | "DELETE START") => "recorded upkeep, and changed no rows".to_owned(),
        (.., "ERASE START" | "ERASE END") => "took erased values out of the log".to_owned(),
        _ => or("changed no rows"),
    }
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let table = Table::open(Session::to_read()?.stores(&arguments.table, None).await?.0).await?;
    let (end, limit) = (
        table.existing().map(|_| Version::after(table.version()).0)?,
        arguments.limit.unwrap_or(if arguments.json { usize::MAX } else { DEFAULT_COMMITS }),
    );
    let versions = (0..end).rev().take(limit).map(Version);
    let mut commits = stream::iter(versions).map(|version| table.commit_at(version)).buffered(PARALLEL_READS);
    while let Some(commit) = commits.try_next().await? {
        let Some(commit) = commit else { return Ok(()) };
        let time = commit.time.map(|time| time.to_string()).unwrap_or_default();
        let line = match arguments.json {
            true => serde_json::to_string(&commit)?,
            false => printable(&format!("{:>7}  {time:24}  {}", commit.version.0, in_words(&commit))),
        };
        if !print(line + "\n")? {
            return Ok(());
        }
    }
    if !arguments.json && end > limit as u64 {
        print("See older commits with --limit.\n")?;
    }
    Ok(())
}
