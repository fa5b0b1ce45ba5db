//! `alluvium restore`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::logging::printable;
use super::report::{bill, count};
use super::upkeep::{Common, existing};
use super::values::time;
use super::{exit_on, print, status};
use crate::delta::{Table, Version};
use crate::model::{AppId, DatabaseField, Positions, RoutedField, SourceId, TableField, Timestamp};
use crate::sink::History;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    common: Common,

    /// The version to go back to, as `alluvium history` lists them
    #[arg(long, value_name = "N", required_unless_present = "time", conflicts_with = "time")]
    version: Option<u64>,

    /// The time to go back to: 2026-01-31T08:00:00Z, or 2h for two hours ago
    #[arg(long, value_name = "TIME", value_parser = time)]
    time: Option<Timestamp>,

    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// What the sources whose positions go back can give again.
fn outlook(now: &Positions, then: &Positions) -> impl Iterator<Item = &'static str> {
    let is_mongo = now.keys().any(|id| matches!(id, AppId::Source(_, SourceId::Token(_))));
    now.iter().filter(|(id, number)| then.get(id) != Some(number)).filter_map(move |(id, _)| match id {
        AppId::Table(TableField::MessagesTime) => Some(
            "A queue has deleted the messages that landed since, and cannot give them again. Any that does come again will land.",
        ),
        AppId::Source(_, SourceId::Database(DatabaseField::Position)) if is_mongo => Some(
            "MongoDB gives the changes again while its oplog has them. After that, the next run asks for --resync '*'.",
        ),
        AppId::Source(_, SourceId::Database(DatabaseField::Position)) => Some(
            "PostgreSQL's slot has moved on, and cannot give the changes again; run the pipeline once with --resync '*'.",
        ),
        AppId::Source(_, SourceId::Partition(..) | SourceId::Shard(..) | SourceId::Sequence(..)) => {
            Some("The stream is read again from there, as far as its retention has kept the messages.")
        }
        AppId::Source(_, SourceId::File(..) | SourceId::Ledger) => {
            Some("Files and objects are read again from there, if they are still there and are listed.")
        }
        _ => None,
    })
}

/// The version that a root knows one of its tables to have reached.
fn reached(root: &Table, table: &Table) -> Option<Version> {
    let place = root.store().identity().rsplit_once('/')?.0;
    let own = table.store().identity().strip_prefix(place)?.strip_prefix('/')?;
    let versions = root.positions().iter().filter_map(|(id, version)| match id {
        AppId::Source(_, SourceId::Routed(folder, RoutedField::Version)) if **folder == *own => Some(*version as u64),
        _ => None,
    });
    versions.max().map(Version)
}

pub async fn run(Arguments { common, version, time, dry_run }: Arguments) -> Result<()> {
    let is_many = common.table.template.is_some();
    exit_on((is_many && version.is_some()).then_some("many tables have versions of their own; use --time"));
    let (session, report) = common.start()?;
    let (tables, mut letters) = common.open(&session).await?;
    let is_history = |table: &Table| table.definition().is_some_and(|it| History::is_one(it));
    let (mut sides, mut mains): (Vec<_>, Vec<_>) = tables.into_iter().partition(is_history);
    let last = mains.last().context("a history is put back with its table; name that")?;
    if let Some((_, root)) = status::root_of(last.store(), &session).await {
        bail!(
            "{} is one of many tables whose positions are in {}; give the path with all of its placeholders, and --time",
            last.name(),
            root.name()
        );
    }
    // The root goes back first. If no other table follows it, they only skip what they have.
    mains.rotate_right(1);
    let mut earlier = Vec::<Option<Table>>::new();
    for table in &mains {
        if !dry_run {
            letters.publish(table).await?;
        }
        let version = match time {
            Some(time) => {
                table.version_at(time).await?.max(earlier.first().and_then(|it| reached(it.as_ref()?, table)))
            }
            None => version.map(Version),
        };
        earlier.push(match version {
            Some(version) => Some(table.at(version).await?),
            None => None,
        });
    }
    ensure!(earlier.iter().any(Option::is_some), "{} was made after that time; see `alluvium history`", common.table);
    let time = match (time, version) {
        (None, Some(version)) => mains[0].commit_at(Version(version)).await?.and_then(|commit| commit.time),
        (time, _) => time,
    };

    let number = |then: &Option<Table>| then.as_ref().and_then(Table::version).map_or(-1, |it| it.0 as i64);
    let ids = mains.iter().map(|table| Ok(table.existing()?.id().to_owned())).collect::<Result<Vec<_>>>()?;
    let versions = BTreeMap::from_iter(ids.iter().map(String::as_str).zip(earlier.iter().map(number)));
    let (mut plans, mut lines, mut outlooks) = (Vec::new(), Vec::new(), BTreeSet::new());
    let verb = if dry_run { "Would put" } else { "Put" };
    for (table, then) in mains
        .into_iter()
        .zip(&earlier)
        .filter(|(table, then)| table.version().map(|it| it.0 as i64) != Some(number(then)))
    {
        outlooks.extend(outlook(table.positions(), &then.as_ref().map(Table::positions).cloned().unwrap_or_default()));
        let to = then
            .as_ref()
            .and_then(Table::version)
            .map_or("before its first row".to_owned(), |it| format!("version {it}"));
        let (name, plan) = (table.name().to_owned(), table.plan_restore(then.as_ref()).await?);
        let (back, out) = plan.files();
        lines.push(format!("{verb} {name} back to {to}: {} in, {out} out.", count(back, "file")));
        plans.push(plan);
    }
    if plans.is_empty() {
        return print(format!("Nothing has changed in {} since then.\n", printable(&common.table.to_string())))
            .map(drop);
    }
    sides.extend(existing(&letters).await?);
    for side in sides {
        let name = side.name().to_owned();
        let plan = side.plan_restore_beside(&versions, time.unwrap_or(Timestamp(i64::MIN))).await?;
        if plan.files() != (0, 0) {
            lines.push(format!("{verb} {name} back with it."));
            plans.insert(0, plan);
        }
    }
    let mut restored = Vec::new();
    for plan in plans.into_iter().filter(|_| !dry_run) {
        restored.push(plan.commit().await?);
    }
    for mut table in restored.into_iter().filter(|_| is_many) {
        let version = table.version();
        table.refresh().await?;
        ensure!(
            table.version() == version,
            "{} was written to meanwhile; stop its pipelines, and run the restore again",
            table.name()
        );
    }
    lines.extend(outlooks.into_iter().map(str::to_owned));
    lines.push(format!("{}.", bill(&session.finish(report)?)));
    print(lines.iter().map(|line| printable(line) + "\n").collect::<String>()).map(drop)
}
