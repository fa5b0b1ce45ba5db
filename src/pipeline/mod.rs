//! Joins the stages: gather a flush, land it, and only then tell the source.
//!
//! The next flush is gathered while one lands. A flush that cannot land as it is, because another writer came
//! between or for any other [`Redo`], is gathered again along with what was read ahead.

mod append;
mod config;
mod events;
mod gather;
mod intake;
mod opener;
mod selection;
#[cfg(test)]
mod simulation;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::append::Appender;
pub use self::config::{Cadence, Config, FlushPolicy, Memory};
use self::events::{Router, Shares};
use self::gather::{Content, Gatherer, Open};
use self::intake::Intake;
use self::opener::Tools;
pub use self::selection::Selection;
use crate::delta::Definition;
use crate::format::Survey;
use crate::lookup::{Documents, Registry};
use crate::meter::Meter;
use crate::model::{DeadLetter, MessageId, Progress};
use crate::schema::Target;
use crate::sink::{Catalog, Flush, Glue, Landing, Outcome, Redo, Share, Tables, Tally, Upkeep};
use crate::source::Source;

/// How long a key change's create waits for its delete, which may be in another partition.
const LINGER: Duration = Duration::from_secs(2);

const CATALOG_ATTEMPTS: usize = 4;
/// How long an invocation waits for the catalog.
const CATALOG_WAIT: Duration = Duration::from_secs(2);

/// How many flushes with no message a preview reads past.
const EMPTY_FLUSHES: usize = 100;

/// What is done with the source's messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Land,
    /// Count what would land, and write nothing.
    Rehearse,
    /// Mark them as done without landing them.
    Discard,
}

/// The services that a pipeline uses besides its source and its store.
#[derive(Default)]
pub struct Lookups {
    pub documents: Option<Arc<dyn Documents>>,
    pub registry: Option<Arc<Registry>>,
    pub glue: Option<Glue>,
}

pub struct Pipeline {
    config: Config,
    tools: Tools,
    gatherer: Gatherer,
    tables: Tables,
    upkeep: Upkeep,
    catalog: Option<Catalog>,
    stop: CancellationToken,
    documents: Option<Arc<dyn Documents>>,
    meter: Arc<Meter>,
    /// The messages that must be stored for an invocation to succeed, and are not yet.
    owed: HashSet<MessageId>,
    /// The bad record that ends the run once the flush before it has landed.
    halted: Option<DeadLetter>,
    /// It is frozen between its runs.
    pub is_function: bool,
    /// What was most often wrong with the first flush's dead letters.
    pub first_error: Option<String>,
}

impl Pipeline {
    /// The tables' options hold over those in `config`. Cancelling `stop` makes the pipeline commit what it has and
    /// end.
    pub fn new(
        config: Config,
        mut tables: Tables,
        source: Box<dyn Source>,
        lookups: Lookups,
        meter: Arc<Meter>,
        stop: CancellationToken,
    ) -> Result<Self> {
        tables.introduce()?;
        let (options, world) = (tables.options().decode.clone(), tables.root().world().clone());
        let needs_events = options.is_keyed() || tables.template().is_some() || config.selection.is_narrowing();
        let tools = Tools { world: world.clone(), options: options.clone(), registry: lookups.registry };
        let gatherer = Gatherer {
            intake: Intake::new(source, &config, stop.clone(), meter.clone(), tools.clone()),
            router: needs_events.then(|| Router::new(options.clone(), config.selection.clone(), &tables)),
            options,
            survey: tables.survey(config.selection.options.iter().map(|(_, own)| &**own)),
            budgets: tables.budgets().clone(),
            meter: meter.clone(),
            world,
            parquet_bytes: config.flush.parquet_bytes,
            batch_messages: usize::MAX,
        };
        let (upkeep, documents) = (Upkeep::new(meter.clone()), lookups.documents);
        let (owed, halted, first_error) = Default::default();
        let catalog = lookups.glue.map(|glue| Catalog::new(glue, &tables));
        Ok(Self {
            config,
            tools,
            gatherer,
            tables,
            upkeep,
            catalog,
            stop,
            documents,
            meter,
            owed,
            halted,
            is_function: false,
            first_error,
        })
    }

    /// Drops the source for another, which starts with the `owed` messages. Keeps what is known of the tables.
    pub fn read_from(&mut self, source: Box<dyn Source>, owed: HashSet<MessageId>, stop: CancellationToken) {
        self.gatherer.intake = Intake::new(source, &self.config, stop, self.meter.clone(), self.tools.clone());
        (self.owed, self.halted) = (owed, None);
    }

    /// Whether all of the owed messages are in the table or its dead letters.
    pub fn owes_nothing(&self) -> bool {
        self.owed.is_empty()
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    /// Tests the source and the stores, and says what it found. No data is written.
    pub async fn check(&mut self) -> Result<Vec<String>> {
        let source = self.gatherer.intake.source.check(self.tables.root().positions()).await?;
        if let Some(registry) = &self.tools.registry {
            registry.check().await?;
        }
        self.tables.check().await?;
        let root = self.tables.root();
        let state = root.version().map_or("will be created".to_owned(), |version| format!("is at version {version}"));
        let catalog = match &self.catalog {
            Some(catalog) => Some(catalog.check().await?),
            None => None,
        };
        let lookup = self.documents.as_ref().map(|_| "lookup: MongoDB answers".to_owned());
        Ok([format!("source: {source}"), format!("table: {} {state}, and can be written", root.name())]
            .into_iter()
            .chain(lookup)
            .chain(catalog)
            .collect())
    }

    /// Gathers one flush, and says what would come of it. Nothing is written, and no message is acknowledged.
    pub async fn preview(&mut self) -> Result<Tally> {
        let options = self.tools.options.clone();
        // Events keep their rows until the commit.
        self.gatherer.router = Some(Router::new(options, self.config.selection.clone(), &self.tables));
        self.tables.write_nothing();
        let sample = async {
            self.restart().await?;
            let (mut positions, mut empty_flushes) = (self.tables.resume_from().clone(), 0);
            loop {
                let flush = self.gather(None, Intent::Rehearse).await?;
                match self.land(flush, Intent::Rehearse).await?.0 {
                    Outcome::Redo(redo) => self.redo(redo).await?,
                    Outcome::Landed { tally, progress, .. } => {
                        self.gatherer.intake.release();
                        if !self.goes_on().await? || tally.counts.messages > 0 || empty_flushes == EMPTY_FLUSHES {
                            return Ok(*tally);
                        }
                        // A stream may give no messages until its positions have moved, as past a closed shard.
                        positions.extend(progress.positions);
                        self.gatherer.intake.source.committed(Vec::new(), &positions);
                        empty_flushes += 1;
                    }
                }
            }
        };
        let outcome = sample.await;
        self.gatherer.intake.source.close().await.and(outcome)
    }

    /// Takes messages until the source ends.
    pub async fn run(&mut self, intent: Intent) -> Result<()> {
        let _buffer = self.tables.budgets().whole.permit(self.gatherer.intake.source.buffer_bytes());
        let outcome = Box::pin(self.take_all(intent)).await;
        // Even after a failure, what was committed is acknowledged.
        let outcome = outcome.and(self.gatherer.intake.source.close().await);
        if outcome.is_ok() {
            self.attend_to_upkeep(intent);
            tokio::select! {
            biased;
            () = self.stop.cancelled() => {}
            () = self.upkeep.finish(&self.tables) => {}
            }
            self.tables.finish_checkpoints().await;
        }
        self.upkeep.abandon();
        if intent == Intent::Land { outcome.and(self.register().await) } else { outcome }
    }

    /// A function's messages must not come again for the catalog's sake, so there a failure is only a warning.
    async fn register(&mut self) -> Result<()> {
        let Some(catalog) = &mut self.catalog else { return Ok(()) };
        self.tables.refresh_rewritten().await?;
        if !self.is_function {
            return catalog.finish(&self.tables, CATALOG_ATTEMPTS).await;
        }
        match tokio::time::timeout(CATALOG_WAIT, catalog.finish(&self.tables, 1)).await {
            Ok(Err(error)) => tracing::warn!("{error:#}"),
            Err(_) => tracing::warn!("not all tables are in Glue yet, and the next invocation goes on with that"),
            Ok(Ok(())) => {}
        }
        Ok(())
    }

    /// As [`Self::run`], for a process that has been frozen while others may have written.
    pub async fn catch_up_and_run(&mut self) -> Result<()> {
        self.tables.refresh_root().await?;
        self.run(Intent::Land).await
    }

    /// Does the upkeep that is due, on every table that there is, until told to stop.
    pub async fn keep_up(&mut self, stop: impl Future<Output = ()>) -> Result<()> {
        let work = async {
            self.tables.discover(&self.gatherer.intake.source.position_check()).await?;
            self.upkeep = Upkeep::new(self.meter.clone());
            let failures = self.meter.health().upkeep_failures;
            self.upkeep.attend(&self.tables);
            self.upkeep.finish(&self.tables).await;
            ensure!(self.meter.health().upkeep_failures == failures, "upkeep failed, as said above");
            Ok(())
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            () = stop => Err(anyhow!("the deadline came before upkeep was done; raise the function's time-out")),
        };
        self.upkeep.abandon();
        outcome?;
        self.register().await
    }

    fn attend_to_upkeep(&mut self, intent: Intent) {
        if self.config.flush.cadence == Cadence::Continuous && intent == Intent::Land {
            self.catalog.iter_mut().for_each(|catalog| catalog.attend(&self.tables));
            let next = self.upkeep.attend(&self.tables);
            self.gatherer.intake.wake_at =
                next.and_then(|next| Instant::now().checked_add(next.since(self.tools.world.now())));
        }
    }

    async fn take_all(&mut self, intent: Intent) -> Result<()> {
        self.restart().await?;
        let mut ahead = None;
        loop {
            self.attend_to_upkeep(intent);
            let flush = self.gather(ahead.take(), intent).await?;
            let (outcome, next) = self.land(flush, intent).await?;
            match outcome {
                Outcome::Redo(redo) => {
                    drop(next);
                    self.redo(redo).await?;
                }
                Outcome::Landed { tally, progress, fitting } => {
                    let most = &mut self.gatherer.intake.most_messages;
                    *most = fitting.clamp(*most, most.saturating_mul(2));
                    self.acknowledge(*tally, progress).await?;
                    ahead = next.transpose()?;
                    if ahead.is_none() && !self.goes_on().await? {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// Opens a flush for the root as it is with the definition `basis`. An earlier attempt may have grown a `target`.
    fn open(&self, basis: Option<&Arc<Definition>>, target: Option<Target>, intent: Intent) -> Result<Open> {
        if self.gatherer.router.is_some() && intent != Intent::Discard {
            return Ok(self.gatherer.open(Content::Events(Shares::default())));
        }
        let target = target.map_or_else(|| self.tables.target(basis), Ok)?;
        let mut appender = Appender::new(&self.tables, basis.cloned(), target, self.config.flush.parquet_bytes)?;
        if intent == Intent::Discard {
            appender.rows.definition = Definition::or_blank(basis, &[], &self.tools.world)?;
            return Ok(self.gatherer.open(Content::Discarded(Box::new(appender.rows))));
        }
        Ok(self.gatherer.open(Content::Rows(Box::new(appender))))
    }

    /// Completes the flush that has been read ahead, or a new one.
    async fn gather(&mut self, ahead: Option<Open>, intent: Intent) -> Result<Flush> {
        let mut flush = ahead.map_or_else(|| self.open(self.tables.root().definition(), None, intent), Ok)?;
        // A slip is the likelier cause of a failure, and comes with its cure.
        while !self.gatherer.complete(&mut flush).await.or_else(|error| self.gatherer.survey.judge().and(Err(error)))? {
            let (basis, target) = match flush.into_content() {
                Content::Rows(appender) => (appender.rows.basis, Some(appender.target)),
                _ => (self.tables.root().definition().cloned(), None),
            };
            self.gatherer.intake.replay(self.tables.resume_from()).await?;
            flush = self.open(basis.as_ref(), target, intent)?;
        }
        if self.gatherer.survey.judge()? {
            self.gatherer.survey = Survey::default();
        }
        self.halted = flush.halted.take().or(self.halted.take());
        Ok(flush.into_flush())
    }

    /// Also gives what was read of the next flush meanwhile. A failure to read it must wait for this one's
    /// acknowledgement.
    async fn land(&mut self, flush: Flush, intent: Intent) -> Result<(Outcome, Option<Result<Open>>)> {
        let intake = &mut self.gatherer.intake;
        let (check, parts, may_linger) =
            (intake.source.position_check(), intake.messages().min(intake.most_messages), intake.may_linger());
        let reads_ahead = intake.seal() && intent == Intent::Land && self.halted.is_none() && flush.messages > 0;
        let basis = if let Share::Rows(rows) = &flush.root { Some(&rows.definition) } else { None };
        let next = reads_ahead.then(|| self.open(basis, None, intent));

        let landing = Landing {
            check: &check,
            documents: self.documents.as_deref(),
            meter: &self.meter,
            parquet_bytes: self.config.flush.parquet_bytes,
            parts,
            may_linger,
            is_rehearsal: intent == Intent::Rehearse,
        };
        let landed = CancellationToken::new();
        let land = async {
            let outcome = self.tables.land(flush, landing).await;
            landed.cancel();
            outcome
        };
        let read_ahead = async {
            let mut next = next?;
            if let Ok(flush) = &mut next
                && let Err(error) = self.gatherer.read_ahead(flush, &landed).await
            {
                next = Err(error);
            }
            Some(next)
        };
        let (outcome, next) = tokio::join!(biased; land, read_ahead);
        Ok((outcome?, next))
    }

    async fn redo(&mut self, redo: Redo) -> Result<()> {
        let intake = &mut self.gatherer.intake;
        intake.unseal();
        (intake.halt_after, self.halted) = (None, None);
        match redo {
            Redo::Restart => return self.restart().await,

            Redo::Exclude(ids) => {
                intake.exclude(ids);
                return Ok(());
            }
            _ => intake.replay(self.tables.resume_from()).await?,
        }
        match redo {
            Redo::Cut(messages) => intake.most_messages = messages,
            Redo::Halt(messages, letter) => (intake.halt_after, self.halted) = (Some(messages), Some(*letter)),
            Redo::Linger => intake.linger(LINGER),
            Redo::Expand(tables) => self.gatherer.router.iter_mut().for_each(|router| router.expand(tables.clone())),
            _ => {}
        }
        Ok(())
    }

    /// Takes up from what the tables say.
    async fn restart(&mut self) -> Result<()> {
        self.tables.align(&self.gatherer.intake.source.position_check()).await?;
        self.gatherer.intake.restart(self.tables.resume_from()).await
    }

    /// Tells the source and the user of a flush that has landed.
    async fn acknowledge(&mut self, mut tally: Tally, progress: Progress) -> Result<()> {
        let intake = &mut self.gatherer.intake;
        let mut ids = std::mem::take(&mut intake.duplicates);
        tally.counts.duplicates += ids.len() as u64;
        tally.counts.messages += ids.len() as u64;
        if tally.counts.duplicates > 0 {
            // Their writer may have died before it published its dead letters.
            self.tables.publish().await?;
        }
        ids.extend(progress.messages.iter().map(|identity| identity.id).chain(progress.echoes));
        if !self.owed.is_empty() {
            ids.iter().for_each(|id| _ = self.owed.remove(id));
        }
        intake.source.committed(ids, self.tables.root().positions());
        intake.release();
        self.meter.landed(tally.counts);
        self.first_error = self.first_error.take().or_else(|| Some(tally.commonest()?.1.error.clone()));
        tally.log_letters(self.tables.dead_letters().name());
        if tally.counts.commits > 0 {
            self.meter.update(|health| health.is_failing = false);
            self.gatherer.batch_messages = self.gatherer.batch_messages.saturating_mul(2);
        }
        self.tables.tidy(tally.counts.commits > 0, &self.meter).await?;
        if let Some(letter) = self.halted.take() {
            bail!("{letter}; stopped before this record, as --on-bad-record fail asks");
        }
        Ok(())
    }

    /// For when all that has been read has landed. False if nothing more will come.
    async fn goes_on(&mut self) -> Result<bool> {
        let goes_on = self.gatherer.intake.has_more()?;
        if goes_on && self.gatherer.intake.must_realign() {
            self.tables.refresh_root().await?;
            self.restart().await?;
        }
        Ok(goes_on)
    }
}
