//! `alluvium redrive`.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::logging::printable;
use super::report::{Report, count, details};
use super::session::Session;
use super::signals::stop_on_signal;
use super::{args, exit_on, print, progress};
use crate::model::Timestamp;
use crate::pipeline::Intent;
use crate::sink::DeadLetters;
use crate::source::Redrive;

pub async fn run(mut arguments: args::Redrive) -> Result<()> {
    exit_on(arguments.pipeline.conflict(&arguments.table));
    let (session, report) =
        (Session::new(arguments.pipeline.prices.clone())?, Report::create(arguments.report.as_deref())?);
    let mut config = arguments.pipeline.config(None);
    config.table.keys.is_visiting = true;
    Arc::make_mut(&mut config.table.decode).is_forced = arguments.force;
    let mut tables = session.open(&arguments.table, &arguments.pipeline, &config).await?;
    // Many tables that are fed by a queue or a pipe may have no root.
    ensure!(
        tables.root().version().is_some() || !arguments.table.discover(tables.place()).await?.is_empty(),
        "there is no Delta table at {}; check the path",
        arguments.table
    );
    if let (None, Some(place)) = (&arguments.pipeline.dead_letters, DeadLetters::place_of(tables.root())) {
        arguments.pipeline.dead_letters = Some(place);
        tables = session.open(&arguments.table, &arguments.pipeline, &config).await?;
    }
    tables.adopt_keying();
    let times = arguments.since.unwrap_or(Timestamp(i64::MIN))..=arguments.until.unwrap_or(Timestamp(i64::MAX));
    let source = Box::new(Redrive::new(&tables, times));
    let mut pipeline = session.pipeline(config, tables, source, &arguments.pipeline, stop_on_signal()?).await?;
    let intent = match (arguments.dry_run, arguments.discard) {
        (true, _) => Intent::Rehearse,
        (_, true) => Intent::Discard,
        _ => Intent::Land,
    };
    let outcome = progress::during(session.meter.clone(), pipeline.run(intent)).await;
    let summary = session.finish(report)?;
    outcome?;

    let (counts, table) = (summary.counts, printable(pipeline.tables().place().name()));
    let (read, rows) = (count(counts.messages, "dead letter"), count(counts.rows, "row"));
    print(match (arguments.dry_run, arguments.discard) {
        _ if counts.messages == 0 => {
            format!("No dead letters to redrive in {}.\n", printable(pipeline.tables().dead_letters().name()))
        }
        (true, _) => format!(
            "Of {read}, {rows} would land in {table} and {} would stay. Nothing was changed.\n",
            counts.dead_letters
        ),
        (_, true) => format!("Discarded {read} of {table}.\n"),
        _ => format!("Landed {rows} in {table} from {read}: {}.\n", details(&summary)),
    })?;
    ensure!(
        arguments.dry_run || counts.taken > 0 || counts.dead_letters == 0,
        "every dead letter failed again; fix the cause above, or use --discard"
    );
    Ok(())
}
