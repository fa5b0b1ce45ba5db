//! `alluvium run`: many pipelines in one process.

mod document;
mod layout;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use self::document::{Entry, Value};
use self::layout::{Layout, Planned, TableSettings};
use super::logging::printable;
use super::report::{count, details};
use super::session::Session;
use super::signals::stop_on_signal;
use super::{LogFormat, exit_with, metrics, print, redact, values};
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

    /// Only report any mistake in the file
    #[arg(long)]
    check: bool,
}

pub struct Run {
    layout: Layout,
    check: bool,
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

impl Arguments {
    /// Exits with status 2 if the file has a mistake.
    pub fn read(self) -> Run {
        let located = |(line, why)| format!("{}:{line}: {why}", self.file.display());
        let read = |text: &str| layout::read(&document::parse(text).inspect(|entries| learn_secrets(entries))?);
        match values::text_file(&self.file).and_then(|text| Ok((read(&text).map_err(located)?, text))) {
            Ok((layout, text)) => Run { layout, check: self.check, unread: layout::unread_variables(&text) },
            Err(mistake) => exit_with(&printable(&mistake)),
        }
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
        if self.check {
            return print(format!("The file is sound: {}.\n", count(pipelines.len() as u64, "pipeline"))).map(drop);
        }
        let (first, stop, share) = (Session::new(prices.clone())?, stop_on_signal()?, memory.share(pipelines.len()));
        let sessions: Vec<_> = pipelines.iter().map(|_| first.beside(prices.clone())).collect();
        if let Some(address) = &metrics {
            let meters =
                pipelines.iter().zip(&sessions).map(|(planned, session)| (planned.name.clone(), session.meter.clone()));
            metrics::serve(address, meters.collect(), first.world.clone()).await?;
        }
        let run = async |(planned, session): (&Planned, &Session)| {
            planned
                .supervise(session, share, &stop)
                .instrument(tracing::info_span!("pipeline", pipeline = planned.name))
                .await
        };
        let outcomes = futures::future::join_all(pipelines.iter().zip(&sessions).map(run)).await;
        for (planned, session) in pipelines.iter().zip(&sessions) {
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
    fn config(&self, memory: Memory) -> Config {
        let mut config = Config { memory, ..self.arguments.config() };
        let dropped =
            |table: &TableSettings| (table.pattern.clone(), table.arguments.config().table.decode.drop.clone());
        let table_drops: Vec<_> = self.tables.iter().map(dropped).collect();
        Arc::make_mut(&mut config.table.decode).table_drops.clone_from(&table_drops);
        for TableSettings { pattern, arguments, has_own_key } in &self.tables {
            let mut own = arguments.config();
            let options = Arc::make_mut(&mut own.table.decode);
            (options.has_own_key, options.table_drops) = (*has_own_key, table_drops.clone());
            config.selection.options.push((pattern.clone(), Arc::new(own.table)));
        }
        config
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
