//! Joins the stages: gather a flush, commit it, and only then tell the source.
//!
//! Rows that are appended to one table stream through `append`. A key, a path that feeds many
//! tables, or a choice of tables takes a flush through `changes`. Either way, a flush that the root
//! refuses as stale is gathered again from what the table now says, so one path serves every conflict.

mod append;
mod changes;
mod config;
mod flush;
mod intake;
mod lane;
mod opener;
mod redrive;
mod route;
mod selection;
#[cfg(test)]
mod simulation;
mod tables;
mod upkeep;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::changes::Collector;
pub use self::config::{Cadence, Config, FlushPolicy, Memory};
use self::flush::Flush;
use self::intake::Intake;
use self::opener::Tools;
pub use self::redrive::Redrive;
pub use self::route::Address;
pub use self::selection::{Pattern, Selection};
pub use self::tables::Tables;
use self::upkeep::Upkeep;
pub use self::upkeep::{FILE_BYTES, Period, Schedule};
use crate::lookup::{Documents, Registry};
use crate::meter::Meter;
use crate::record::{MessageId, OnDataLoss, World};
use crate::source::{Delivery, Source};
use crate::table::{self, Outcome, Proposal, Stale, Suspects};

/// What is done with the source's messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Land,
    /// Count what would land, and write nothing.
    Rehearse,
    /// Mark them as done without landing them.
    Discard,
}

/// Who decoding may ask.
#[derive(Default)]
pub struct Lookups {
    pub documents: Option<Arc<dyn Documents>>,
    pub registry: Option<Arc<Registry>>,
}

pub struct Pipeline {
    tools: Tools,
    config: Arc<Config>,
    tables: Tables,
    intake: Intake,
    collector: Collector,
    upkeep: Upkeep,
    stop: CancellationToken,
    documents: Option<Arc<dyn Documents>>,
    meter: Arc<Meter>,
    world: World,
    /// The messages that must be stored for an invocation to succeed, and are not yet.
    owed: HashSet<MessageId>,
    /// The most messages to decode at a time. Lowered when they prove too large as Arrow, and raised by each commit.
    batch_messages: usize,
}

impl Pipeline {
    /// Cancelling `stop` makes the pipeline commit what it has and end.
    pub fn new(
        mut tables: Tables,
        source: Box<dyn Source>,
        lookups: Lookups,
        meter: Arc<Meter>,
        stop: CancellationToken,
    ) -> Result<Self> {
        tables.root.target()?;
        tables.root.announce_upkeep();
        tables.warn_of_trino();
        let (config, world) = (tables.config().clone(), tables.root().store().world.clone());
        let tools = Tools {
            world: world.clone(),
            options: config.decode.clone(),
            registry: lookups.registry,
            schemas: Arc::default(),
        };
        Ok(Self {
            intake: Intake::new(source, &config, stop.clone(), meter.clone(), tools.clone()),
            tools,
            collector: Collector::new(&config.decode),
            upkeep: Upkeep::new(meter.clone()),
            stop,
            documents: lookups.documents,
            world,
            config,
            tables,
            meter,
            owed: HashSet::new(),
            batch_messages: usize::MAX,
        })
    }

    /// Drops the source for another, which starts with the `owed` messages. Keeps what is known of the tables.
    pub fn read_from(&mut self, source: Box<dyn Source>, owed: HashSet<MessageId>, stop: CancellationToken) {
        (self.intake, self.owed) =
            (Intake::new(source, &self.config, stop, self.meter.clone(), self.tools.clone()), owed);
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
        let (root, letters) = (&self.tables.root.table, self.tables.letters.get_mut());
        let source = self.intake.source.check(root.positions()).await?;
        if let Some(registry) = &self.tools.registry {
            registry.check().await?;
        }
        letters.check().await?;
        if self.config.on_data_loss == OnDataLoss::Fail {
            letters.check_whole(root).await?;
        }
        table::probe(root.store()).await?;
        if letters.is_elsewhere() {
            table::probe(letters.store()).await?;
        }
        let state = root.version().map_or("will be created".to_owned(), |version| format!("is at version {version}"));
        let lookup = self.documents.as_ref().map(|_| "lookup: MongoDB answers".to_owned());
        Ok([format!("source: {source}"), format!("table: {} {state}, and can be written", root.name())]
            .into_iter()
            .chain(lookup)
            .collect())
    }

    /// Takes messages until the source ends.
    pub async fn run(&mut self, intent: Intent) -> Result<()> {
        let outcome = self.take_all(intent).await;
        // Even after a failure, what was committed is acknowledged.
        let outcome = outcome.and(self.intake.source.close().await);
        if outcome.is_ok() {
            self.attend_to_upkeep();
            tokio::select! {
                biased;
                () = self.stop.cancelled() => {}
                () = self.upkeep.finish(&self.tables) => {}
            }
            for lane in self.tables.lanes() {
                lane.table.finish_checkpoint().await;
            }
        }
        self.upkeep.abandon();
        outcome
    }

    /// Does the upkeep that is due, on every table that there is, until told to stop.
    pub async fn keep_up(&mut self, stop: impl Future<Output = ()>) -> Result<()> {
        let work = async {
            self.tables.discover(&*self.intake.source).await?;
            for lane in self.tables.lanes() {
                lane.table.refresh().await?;
            }
            self.tables.publish().await?;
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
        outcome
    }

    fn attend_to_upkeep(&mut self) {
        if self.config.flush.cadence == Cadence::Continuous {
            let next = self.upkeep.attend(&self.tables);
            self.intake.wake_at = next.and_then(|next| Instant::now().checked_add(next.since(self.world.now())));
        }
    }

    async fn take_all(&mut self, intent: Intent) -> Result<()> {
        self.restart().await?;
        loop {
            self.attend_to_upkeep();
            let flush = match intent {
                Intent::Discard => self.discard().await?,
                _ if self.config.decode.is_keyed()
                    || self.tables.routes.is_some()
                    || self.config.selection.is_narrowing() =>
                {
                    self.land_changes(intent).await?
                }
                _ => self.land_rows(intent).await?,
            };
            if let Some(flush) = flush
                && !self.close(flush).await?
            {
                return Ok(());
            }
        }
    }

    async fn discard(&mut self) -> Result<Option<Flush>> {
        let mut flush = Flush::default();
        while let Some(batch) = self.intake.next(usize::MAX).await {
            flush.cover(batch);
        }
        let root = self.tables.root();
        self.commit(flush, root.propose(root.as_it_is(&[])?, &self.config.name)).await
    }

    /// Takes up from what the tables say.
    async fn restart(&mut self) -> Result<()> {
        self.tables.align(&*self.intake.source).await?;
        self.intake.restart(&self.tables.root.seen).await
    }

    async fn recover(&mut self, stale: Stale) -> Result<()> {
        match stale {
            Stale::Positions => self.restart().await,
            Stale::Layout | Stale::Files | Stale::Duplicates => self.intake.replay(&self.tables.root.seen).await,
        }
    }

    fn suspects(&self, flush: &Flush) -> Option<Suspects> {
        (self.intake.source.delivery() == Delivery::Queue).then(|| Suspects::new(&flush.identities)).flatten()
    }

    /// Takes a queue's messages that the root has out of the flush. True if there were any.
    async fn exclude_landed(&mut self, flush: &Flush) -> Result<bool> {
        let Some(suspects) = self.suspects(flush) else { return Ok(false) };
        let duplicates = self.tables.root.table.already_landed(&suspects).await?;
        let has_duplicates = !duplicates.is_empty();
        if has_duplicates {
            self.intake.exclude(duplicates);
        }
        Ok(has_duplicates)
    }

    /// Commits to the root. `None` if the flush was stale, and is to be gathered again.
    async fn commit(&mut self, mut flush: Flush, mut proposal: Proposal) -> Result<Option<Flush>> {
        if flush.is_empty() {
            return Ok(Some(flush));
        }
        let (root, letters) = (&mut self.tables.root, self.tables.letters.get_mut());
        let consumed = if self.intake.source.delivery() == Delivery::Letters { flush.sorted_ids() } else { Vec::new() };
        letters.decide(&mut proposal, &root.table, &flush.letters, &consumed).await?;
        proposal.move_positions(&flush.positions, &root.seen);
        if let Outcome::Stale(stale) = root.table.commit(&proposal).await? {
            return self.recover(stale).await.map(|()| None);
        }
        flush.counts.commits = 1;
        root.report(&self.meter, flush.counts.rows, None);
        root.seen.append(&mut flush.positions);
        if !flush.letters.is_empty() || !consumed.is_empty() {
            letters.publish(&root.table).await?;
        }
        Ok(Some(flush))
    }

    /// Acknowledges and reports a flush that is done with. False if it was the last.
    async fn close(&mut self, mut flush: Flush) -> Result<bool> {
        let mut ids = std::mem::take(&mut self.intake.duplicates);
        flush.counts.duplicates += ids.len() as u64;
        flush.counts.messages += ids.len() as u64;
        if flush.counts.duplicates > 0 {
            // Their writer may have died before it published its dead letters.
            self.tables.publish().await?;
        }
        ids.extend(flush.identities.iter().map(|identity| identity.id));
        if !self.owed.is_empty() {
            ids.iter().for_each(|id| _ = self.owed.remove(id));
        }
        self.intake.source.committed(ids, self.tables.root().positions());
        self.meter.landed(flush.counts);

        flush.log_letters(self.tables.dead_letters().name());
        self.tables.root.warn_of_ignored(flush.ignored);
        self.tables.warn_of_trino();
        if flush.counts.commits > 0 {
            self.meter.update(|health| health.is_failing = false);
            self.batch_messages = self.batch_messages.saturating_mul(2);
            self.tables.root.table.checkpoint_if_due().await;
        }
        if let Some(letter) = flush.halted {
            return Err(flush::halt(&letter));
        }
        let goes_on = self.intake.advance()?;
        if goes_on && self.intake.must_realign() {
            self.tables.root.table.refresh().await?;
            self.restart().await?;
        }
        Ok(goes_on)
    }
}
