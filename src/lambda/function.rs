//! A warm instance: its clients and its view of the table, and what one invocation does with them.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::event::{Messages, Trigger};
use super::metrics;
use super::settings::Settings;
use crate::cli::{Session, SourceAddress, details, object_settings};
use crate::model::MessageId;
use crate::pipeline::{Intent, Pipeline};
use crate::source::Source;
use crate::source::file::objects::Objects;
use crate::source::sqs::{self, AwsQueue, Ending, NoQueue, Queue, Sqs};

/// Kept back from the deadline, to answer in.
const ANSWERING: Duration = Duration::from_millis(300);

pub struct Function {
    settings: Settings,
    session: Session,
    queue: Arc<dyn Queue>,
    pipeline: Pipeline,
}

impl Function {
    pub async fn start(settings: Settings) -> Result<Self> {
        let session = Session::new(settings.options.pipeline.prices.clone())?;
        let options = &settings.options.pipeline;
        let tables = session.open(&settings.table, options, &settings.config).await.context("DELTA_TABLE_URI")?;
        let queue: Arc<dyn Queue> = match &settings.buffer_more {
            Some((address, messages)) => {
                match *messages {
                    usize::MAX => tracing::info!(
                        "each invocation also takes messages from {address}, with no limit but time and memory"
                    ),
                    messages => tracing::info!("each invocation also takes up to {messages} messages from {address}"),
                }
                let (role, aws) = (settings.options.source.assume_role.as_deref(), session.aws().await);
                Arc::new(
                    AwsQueue::connect(address, &aws.sdk, role, session.meter.clone(), &session.world)
                        .await
                        .context("BUFFER_MORE_QUEUE_URL")?,
                )
            }
            None if settings.database.is_some() => Arc::new(NoQueue),
            None => {
                tracing::info!("each invocation lands its trigger's batch, and takes 0 more messages");
                Arc::new(NoQueue)
            }
        };
        let idle = Sqs::new(
            queue.clone(),
            "",
            sqs::Settings::new(Duration::ZERO, 0),
            session.world.clone(),
            session.meter.clone(),
        );
        let mut pipeline = session
            .pipeline(settings.config.clone(), tables, Box::new(idle), options, CancellationToken::new())
            .await?;
        pipeline.is_function = true;
        Ok(Self { settings, session, queue, pipeline })
    }

    /// Succeeds only if all of the trigger's messages are in the table or its dead letters.
    pub async fn invoke(&mut self, trigger: Trigger, remaining: Duration) -> Result<()> {
        let started = Instant::now();
        let deadline = started + remaining - ANSWERING.min(remaining / 10);
        if let Some(database) = self.settings.database.clone() {
            ensure!(
                matches!(trigger, Trigger::Schedule),
                "with ALLUVIUM_SOURCE it takes only scheduled events; give the queue or the stream a function of its own"
            );
            let outcome = self.drain(&database, started + remaining / 3 * 2, deadline).await;
            self.report(started);
            return outcome;
        }
        let (owed, source): (HashSet<_>, Box<dyn Source>) = match trigger {
            Trigger::Queue(batch) => (
                batch.messages.iter().map(|message| MessageId::of(&message.id)).collect(),
                Box::new(self.source(batch, remaining)),
            ),
            Trigger::Schedule => {
                let outcome = self.pipeline.keep_up(sleep_until(deadline)).await;
                self.report(started);
                return outcome;
            }
            Trigger::Stream(records) => {
                records.check_no_worker(self.pipeline.tables().root().positions(), &self.settings.config.table.name)?;
                (records.ids().collect(), Box::new(records))
            }
        };
        let Settings { options, table, config, .. } = &self.settings;
        let (source, stop_at) = match options.source.objects {
            true => {
                let settings = object_settings(
                    table,
                    &options.pipeline,
                    config,
                    options.source.assume_role.as_deref(),
                    &self.session,
                )
                .await?;
                (Box::new(Objects::new(settings, Some(source))) as _, remaining / 3 * 2)
            }
            false => (source, remaining / 2),
        };
        let (stop, is_empty) = (CancellationToken::new(), owed.is_empty());
        self.pipeline.read_from(source, owed, stop.clone());
        let halfway = async {
            sleep_until(started + stop_at).await;
            stop.cancel();
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = timeout_at(deadline, self.pipeline.run(Intent::Land)) => outcome,
            never = halfway => never,
        };
        let is_stored = self.pipeline.owes_nothing();
        // Nothing may be under way when the instance is frozen.
        self.pipeline.read_from(Box::new(self.source(Messages::default(), remaining)), HashSet::new(), stop);

        self.report(started);
        match outcome {
            // An error would send messages that have landed on their way to the queue's DLQ.
            Ok(Err(error)) if is_stored && !is_empty => {
                tracing::error!("{error:#}; the trigger's own messages have landed");
                Ok(())
            }
            Ok(Ok(())) if !is_stored => {
                Err(anyhow!("time was short, so the rest of the objects lands when their messages come again"))
            }
            Ok(outcome) => outcome,
            Err(_) if is_stored => {
                tracing::warn!("the deadline came before all was deleted; what comes again will not be doubled");
                Ok(())
            }
            Err(_) => Err(anyhow!(
                "the deadline came before the commit; nothing is lost, and the messages will come again; if S3 is well, raise the function's time-out"
            )),
        }
    }

    /// What is left at `stop_at`, such as the rest of a long copy, is for the next invocation.
    async fn drain(&mut self, database: &SourceAddress, stop_at: Instant, deadline: Instant) -> Result<()> {
        let (Settings { options, table, config, .. }, stop) = (&self.settings, CancellationToken::new());
        let source =
            options.source.open(database, (table, &options.pipeline), &mut config.clone(), &self.session).await?;
        self.pipeline.read_from(source, HashSet::new(), stop.clone());
        let stopping = async {
            sleep_until(stop_at).await;
            tracing::info!("time is short, so the rest is left for the next invocation");
            stop.cancel();
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = timeout_at(deadline, self.pipeline.catch_up_and_run()) => outcome,
            never = stopping => never,
        };
        // No connection may be open when the instance is frozen.
        self.pipeline.read_from(Box::new(self.source(Messages::default(), Duration::ZERO)), HashSet::new(), stop);
        outcome.map_err(|_| {
            anyhow!("the deadline came before the commit; nothing is lost; raise the function's time-out")
        })?
    }

    fn report(&self, started: Instant) {
        let summary = self.session.meter.take_summary(started.elapsed().as_secs_f64());
        tracing::info!(
            "landed {} rows from {} messages: {}",
            summary.counts.rows,
            summary.counts.messages,
            details(&summary)
        );
        let function = std::env::var("AWS_LAMBDA_FUNCTION_NAME").unwrap_or_default();
        // A log that cannot be written is no reason to have the messages sent again.
        let _ = writeln!(
            std::io::stdout(),
            "{}",
            metrics::line(&summary, &self.session.meter.health(), &function, self.session.world.now())
        );
    }

    fn source(&self, trigger: Messages, remaining: Duration) -> Sqs {
        let (address, messages) =
            self.settings.buffer_more.as_ref().map_or((None, 0), |(address, messages)| (Some(address), *messages));
        let mut settings = self.settings.options.source.sqs(&self.settings.config, remaining);
        settings.ending = Ending::Invocation { messages };
        settings.is_fifo = address.is_some_and(sqs::Address::is_fifo);
        let name = trigger.queue.or_else(|| Some(address?.name.clone())).unwrap_or_default();
        Sqs::new(
            self.queue.clone(),
            &format!("sqs://{name}"),
            settings,
            self.session.world.clone(),
            self.session.meter.clone(),
        )
        .starting_with(trigger.messages)
    }
}
