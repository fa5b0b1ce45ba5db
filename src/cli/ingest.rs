//! `alluvium ingest`.

use anyhow::{Result, ensure};
use tokio_util::sync::CancellationToken;

use super::args::Ingest;
use super::logging::printable;
use super::report::{Report, command_line, count, details, quoted};
use super::session::Session;
use super::signals::stop_on_signal;
use super::{exit_on, metrics, preview, print, progress};
use crate::meter::Summary;
use crate::pipeline::{Config, Intent, Pipeline};
use crate::runtime::allocator;

impl Ingest {
    /// With the options that its source implies.
    pub fn completed(mut self) -> Self {
        if self.source.is_database() {
            self.pipeline.take_changes();
        }
        self
    }

    /// Options that cannot be used together, if any were.
    pub fn conflict(&self) -> Option<&'static str> {
        self.stream.conflict_among(&self.source, &self.table, &self.pipeline)
    }

    pub fn config(&self) -> Config {
        let mut config = self.pipeline.config(self.source.is_stream().then_some(&self.stream));
        config.table.upkeep = self.upkeep.schedule();
        config
    }

    pub async fn open(&self, mut config: Config, session: &Session, stop: CancellationToken) -> Result<Pipeline> {
        // Before the source takes its share out.
        allocator::bound(config.memory.0);
        let source = self.stream.open(&self.source, (&self.table, &self.pipeline), &mut config, session).await?;
        let tables = session.open(&self.table, &self.pipeline, &config).await?;
        self.stream.check_beginning(&self.source, &tables).await?;
        session.pipeline(config, tables, source, &self.pipeline, stop).await
    }
}

pub async fn run(mut arguments: Ingest) -> Result<()> {
    exit_on(arguments.conflict().or(arguments.stream.kafka.refusal().as_deref()));
    let (session, config) = (Session::new(arguments.pipeline.prices.clone())?, arguments.config());
    let report = Report::create(arguments.report.as_deref())?;
    if arguments.dry_run {
        arguments.stream.only_sample();
        let words = preview::run(&arguments, config, &session, stop_on_signal()?).await?;
        session.finish(report)?;
        return print(words).map(drop);
    }
    if let Some(address) = &arguments.metrics {
        metrics::serve(address, vec![(config.table.name.clone(), session.meter.clone())], session.world.clone())
            .await?;
    }
    let mut pipeline = arguments.open(config, &session, stop_on_signal()?).await?;
    if arguments.check {
        let findings: Vec<_> = pipeline.check().await?.iter().map(|finding| printable(finding)).collect();
        session.finish(report)?;
        return print(format!("{}\nAll is well. No data was written.\n", findings.join("\n"))).map(drop);
    }

    let outcome = progress::during(session.meter.clone(), progress::landed, pipeline.run(Intent::Land)).await;
    let summary = session.finish(report)?;
    if outcome.is_ok() || summary.counts.commits > 0 {
        print(closing_words(&summary, &pipeline, &arguments).await)?;
    }
    outcome?;
    ensure!(
        summary.counts.taken > 0 || summary.counts.dead_letters == 0,
        "every message was a dead letter; fix the cause above, then redrive them"
    );
    Ok(())
}

async fn closing_words(summary: &Summary, pipeline: &Pipeline, arguments: &Ingest) -> String {
    let (counts, address, tables) = (summary.counts, arguments.table.to_string(), pipeline.tables());
    let (place, example) = match arguments.table.template {
        Some(_) => {
            let touched = count(tables.routed().count() as u64, "table");
            (format!("{touched} under {}", tables.place().name()), tables.routed().next())
        }
        None => (tables.root().name().to_owned(), Some(tables.root()).filter(|table| table.version().is_some())),
    };
    let has_rows = match example {
        Some(table) if counts.rows == 0 => table.has_files().await.unwrap_or(false),
        _ => true,
    };
    let mut lines = vec![match counts.messages {
        0 => format!("Nothing new for {}: 0 rows, {}.", printable(tables.place().name()), details(summary)),
        _ => format!("Landed {} in {}: {}.", count(counts.rows, "row"), printable(&place), details(summary)),
    }];
    lines.extend(
        example
            .filter(|_| has_rows)
            .map(|table| format!("See the rows:          {}", command_line("show", table.name()))),
    );
    if counts.dead_letters > 0 {
        let letters = tables.dead_letters().name();
        let cure = arguments.pipeline.cure_for(pipeline.first_error.as_deref().unwrap_or_default());
        let mut redrive = command_line("redrive", address.trim_end_matches('/'));
        // One table records where its letters are, and the root of many may not.
        if arguments.pipeline.dead_letters.is_some() && arguments.table.template.is_some() {
            redrive += &format!(" --dead-letters {}", quoted(letters));
        }
        redrive += cure;
        lines.push(format!("See the dead letters:  {}", command_line("show", letters)));
        lines.push(format!("Land them once fixed:  {redrive}"));
    }
    lines.join("\n") + "\n"
}
