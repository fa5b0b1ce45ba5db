//! `alluvium run`: many pipelines in one process.

mod document;
mod layout;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use self::document::{Entry, Value};
use self::layout::{Layout, Planned, TableSettings};
use super::args::Ingest;
use super::logging::printable;
use super::report::{count, details};
use super::session::Session;
use super::signals::stop_on_signal;
use super::{LogFormat, exit_with, metrics, preview, print, redact, values};
use crate::model::Recipe;
use crate::pipeline::{Config, Intent, Memory};
use crate::runtime::Backoff;
use crate::runtime::allocator;

/// For a pipeline that would end by itself. Any other is tried without end.
const ATTEMPTS: usize = 3;
/// After running this long, a pipeline that fails is tried again at once.
const STEADY: Duration = Duration::from_secs(300);
/// How long past its flush interval a pipeline must run to count as well again.
const RECOVERY: Duration = Duration::from_secs(15);

#[derive(Args)]
pub struct Arguments {
    /// The pipelines, in TOML
    file: PathBuf,

    /// Only report any mistake in the file. No source or table is contacted
    #[arg(long)]
    check: bool,

    /// Read a sample of each source, and print what would land. Nothing is written or acknowledged
    #[arg(long, conflicts_with = "check")]
    dry_run: bool,

    /// Accept options that the tables' remembered ones would refuse, and names that no record has
    #[arg(long)]
    reconfigure: bool,
}

pub struct Run {
    layout: Layout,
    arguments: Arguments,
    unread: Vec<(String, String)>,
}

#[cfg(any(test, feature = "fuzz"))]
pub fn parse(text: &str) -> Result<Layout, document::Mistake> {
    layout::read(&document::parse(text)?)
}

fn learn_secrets(entries: &[Entry]) {
    for entry in entries {
        match &entry.value {
            Value::Table(inner) => learn_secrets(inner),
            Value::Texts { texts, .. } => texts.iter().for_each(|text| redact::learn(text)),
        }
    }
}

/// Also gives the file's text. Exits with status 2 if it has a mistake.
pub fn read(file: &Path) -> (Layout, String) {
    let located = |(line, why)| format!("{}:{line}: {why}", file.display());
    let read = |text: &str| layout::read(&document::parse(text).inspect(|entries| learn_secrets(entries))?);
    values::text_file(file)
        .and_then(|text| Ok((read(&text).map_err(located)?, text)))
        .unwrap_or_else(|mistake| exit_with(&printable(&mistake)))
}

/// Exits with status 2 if the file has no such pipeline.
pub fn pipeline_in(file: &Path, name: &str) -> Planned {
    let pipelines = read(file).0.pipelines;
    let names = Vec::from_iter(pipelines.iter().map(|planned| planned.name.clone())).join(", ");
    let missing = || exit_with(&printable(&format!("{} has no pipeline {name:?}; it has {names}", file.display())));
    pipelines.into_iter().find(|planned| planned.name == name).unwrap_or_else(missing)
}

impl Arguments {
    pub fn read(self) -> Run {
        let (mut layout, text) = read(&self.file);
        for Planned { arguments, .. } in &mut layout.pipelines {
            arguments.pipeline.reconfigure |= self.reconfigure;
            if self.dry_run {
                arguments.stream.only_sample();
            }
        }
        Run { layout, arguments: self, unread: layout::unread_variables(&text) }
    }
}

impl Run {
    pub fn log_format(&self) -> Option<LogFormat> {
        self.layout.log_format
    }

    pub async fn run(self) -> Result<()> {
        let Layout { memory, metrics, prices, pipelines, .. } = self.layout;
        allocator::bound(memory.0);
        for (long, name) in self.unread {
            tracing::warn!(
                "{name} is set, and `run` takes options from its file alone; write {long} = \"${{{name}}}\" there"
            );
        }
        if self.arguments.check {
            let pipelines = count(pipelines.len() as u64, "pipeline");
            return print(format!(
                "The file has no mistake: {pipelines}. No source or table was contacted; --dry-run tries them.\n"
            ))
            .map(drop);
        }
        let (first, stop, share) = (Session::new(prices.clone())?, stop_on_signal()?, memory.share(pipelines.len()));
        let sessions: Vec<_> = pipelines.iter().map(|_| first.beside(prices.clone())).collect();
        if let Some(address) = metrics.as_ref().filter(|_| !self.arguments.dry_run) {
            let meters =
                pipelines.iter().zip(&sessions).map(|(planned, session)| (planned.name.clone(), session.meter.clone()));
            metrics::serve(address, meters.collect(), first.world.clone()).await?;
        }
        let run = async |(planned, session): (&Planned, &Session)| {
            let span = tracing::info_span!("pipeline", pipeline = planned.name);
            match self.arguments.dry_run {
                true => planned.preview(session, share, &stop).instrument(span).await,
                false => planned.supervise(session, share, &stop).instrument(span).await,
            }
        };
        let outcomes = futures::future::join_all(pipelines.iter().zip(&sessions).map(run)).await;
        for (planned, session) in pipelines.iter().zip(&sessions).filter(|_| !self.arguments.dry_run) {
            let summary = session.summary();
            print(format!(
                "{}: landed {}: {}.\n",
                printable(&planned.name),
                count(summary.counts.rows, "row"),
                details(&summary)
            ))?;
        }
        let failed: Vec<_> = pipelines
            .iter()
            .zip(outcomes)
            .filter(|(_, is_well)| !is_well)
            .map(|(planned, _)| planned.name.as_str())
            .collect();
        ensure!(failed.is_empty(), "these pipelines failed, as said above: {}", failed.join(", "));
        Ok(())
    }
}

impl Planned {
    /// Its options as they were written, secrets too.
    pub fn written(&self) -> Recipe {
        let own = |table: &TableSettings| (table.pattern.clone(), table.arguments.pipeline.written.0.clone());
        Recipe { tables: self.tables.iter().map(own).collect(), ..self.arguments.pipeline.written.0.clone() }
    }

    fn config(&self, memory: Memory) -> Config {
        let without_secrets = |arguments: &Ingest| {
            let mut config = Config { memory, ..arguments.config() };
            for (option, values) in &mut config.table.recipe.options {
                for value in values.iter_mut().filter(|value| self.secrets.contains(value)) {
                    let column =
                        value.split_once(':').filter(|_| option == "transform").map(|(name, _)| format!("{name}: "));
                    *value = column.unwrap_or_default() + Recipe::SECRET;
                }
            }
            config
        };
        let own = |TableSettings { pattern, arguments, has_own_key }: &TableSettings| {
            let mut own = without_secrets(arguments).table;
            Arc::make_mut(&mut own.decode).has_own_key = *has_own_key;
            (pattern.clone(), own)
        };
        let mut config = without_secrets(&self.arguments);
        config.add_tables(self.tables.iter().map(own).collect());
        config
    }

    /// False if it failed.
    async fn preview(&self, session: &Session, memory: Memory, stop: &CancellationToken) -> bool {
        let words = preview::run(&self.arguments, self.config(memory), session, stop.clone()).await;
        let printed = words.and_then(|words| print(format!("Pipeline {}\n{words}\n", printable(&self.name))));
        printed.inspect_err(|error| tracing::error!("{error:#}")).is_ok()
    }

    /// False if it ended in failure.
    async fn supervise(&self, session: &Session, memory: Memory, stop: &CancellationToken) -> bool {
        let new_backoff = || Backoff::new(Duration::from_secs(2), Duration::from_secs(120));
        let (mut backoff, mut attempts) = (new_backoff(), 0);
        loop {
            let started = Instant::now();
            let config = self.config(memory);
            let recovered = async {
                // An idle pipeline has no commit to show that it is well again.
                tokio::time::sleep(config.flush.interval.saturating_add(RECOVERY)).await;
                session.meter.update(|health| health.is_failing = false);
                std::future::pending().await
            };
            let attempt =
                async { self.arguments.open(config.clone(), session, stop.clone()).await?.run(Intent::Land).await };
            let outcome = tokio::select! {
                outcome = attempt => outcome,
                never = recovered => never,
            };
            let Err(error) = outcome else { return true };
            session.meter.update(|health| (health.is_failing, health.failures) = (true, health.failures + 1));
            attempts += 1;
            let source = &self.arguments.source;
            // What a pipe gave and no commit took is gone, so another attempt would hide the loss.
            if stop.is_cancelled() || source.is_pipe() || (attempts >= ATTEMPTS && self.arguments.stream.ends(source)) {
                tracing::error!("{error:#}");
                return false;
            }
            if started.elapsed() > STEADY {
                backoff = new_backoff();
            }
            let wait = Duration::from_secs(backoff.next_wait(&session.world).as_secs().max(1));
            tracing::error!("{error:#}; the pipeline starts again in {}", humantime::format_duration(wait));
            if tokio::time::timeout(wait, stop.cancelled()).await.is_ok() {
                return false;
            }
        }
    }
}
