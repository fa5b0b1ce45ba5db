//! Upkeep on a schedule, beside the pipeline and never in its way.
//!
//! One task does it, for one table at a time, on a copy of the pipeline's view of that table. A run
//! is first recorded in the table, so restarts and other writers do not repeat it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::JoinSet;

use super::budgets::Budgets;
use super::history::History;
use super::letters::DeadLetters;
use super::retype;
use super::tables::Tables;
use super::writer::Role;
use crate::delta::{Chore, Definition, Effort, Packing, Retention, Store, Table};
use crate::meter::Meter;
use crate::model::Timestamp;
use crate::runtime::Permit;

/// What compaction aims at.
pub const FILE_BYTES: usize = 128 << 20;
/// Before a rewrite that was not done is looked into again.
const BETWEEN_REWRITES: Duration = Duration::from_secs(3600);
const WAIT_FOR_MEMORY: Duration = Duration::from_secs(10);

struct Job {
    table: Table,
    chore: Chore,
    period: Duration,
    packing: Packing,
    /// The dead letters, if this table's upkeep covers them, and how long they are kept.
    letters: Option<(Store, Option<Duration>)>,
    publisher: DeadLetters,
    has_history: bool,
}

pub struct Upkeep {
    meter: Arc<Meter>,
    waiting: VecDeque<(Option<String>, Chore)>,
    running: JoinSet<()>,
    /// When each chore was last looked into, by its table's folder. There may have been nothing to do.
    looked: BTreeMap<(Option<String>, Chore), Timestamp>,
    /// The tables that wait for a rewrite, which goes before any chore.
    rewrites: VecDeque<Option<String>>,
    /// What each table was when its last rewrite was called for, and when that was.
    rewritten: BTreeMap<Option<String>, (Arc<Definition>, Timestamp)>,
}

impl Upkeep {
    pub fn new(meter: Arc<Meter>) -> Self {
        let (waiting, looked, rewrites, rewritten) = Default::default();
        Self { meter, waiting, running: JoinSet::new(), looked, rewrites, rewritten }
    }

    /// Starts a chore if one is due and none is running. Gives when to be asked again.
    pub fn attend(&mut self, tables: &Tables) -> Option<Timestamp> {
        let (now, mut next) = (tables.root().store().world.now(), None::<Timestamp>);
        let routed = tables.routed.iter().map(|(folder, writer)| (Some(folder), writer));
        for (folder, writer) in routed.chain([(None, &tables.root)]) {
            next = next.into_iter().chain(writer.next_look).min();
            if let Some(table) = writer.table.definition().filter(|table| table.awaits_rewrite()) {
                let is_tried = |(tried, time): &(Arc<Definition>, Timestamp)| {
                    tried.columns == table.columns && now < time.after(BETWEEN_REWRITES)
                };
                let folder = folder.cloned();
                if !self.rewritten.get(&folder).is_some_and(is_tried) && !self.rewrites.contains(&folder) {
                    self.rewritten.insert(folder.clone(), (table.clone(), now));
                    self.rewrites.push_back(folder);
                }
            }
            for chore in Chore::ALL {
                let Some(period) = writer.options.upkeep.period(chore, &writer.table) else { continue };
                let Some(due) = writer.table.due(chore, period) else { continue };
                let key = (folder.cloned(), chore);
                let mut due = self.looked.get(&key).map_or(due, |looked| due.max(looked.after(period)));
                if due <= now && !self.waiting.contains(&key) {
                    self.looked.insert(key.clone(), now);
                    self.waiting.push_back(key);
                    due = now.after(period);
                }
                next = Some(next.map_or(due, |next| next.min(due)));
            }
        }
        while self.running.try_join_next().is_some() {}
        self.start_next(tables);
        let soon = now.after(Duration::from_millis(200));
        if self.waiting.is_empty() && self.rewrites.is_empty() { next.map(|next| next.max(soon)) } else { Some(soon) }
    }

    fn start_next(&mut self, tables: &Tables) {
        if self.running.is_empty()
            && let Some(folder) = self.rewrites.pop_front()
        {
            let writer = folder.and_then(|folder| tables.routed.get(&folder)).unwrap_or(&tables.root);
            let (mut table, budgets, meter) = (writer.table.fork(), tables.budgets().clone(), self.meter.clone());
            self.running.spawn(async move {
                if let Err(error) = rewrite(&mut table, budgets).await {
                    meter.update(|health| health.upkeep_failures += 1);
                    tracing::warn!(
                        "cannot rewrite {}, so values that need it stay in _rescued_data: {error:#}",
                        table.name()
                    );
                }
            });
        }
        while self.running.is_empty()
            && let Some((folder, chore)) = self.waiting.pop_front()
        {
            let writer = folder.and_then(|folder| tables.routed.get(&folder)).unwrap_or(&tables.root);
            let (upkeep, budgets) = (&writer.options.upkeep, tables.budgets().clone());
            let Some(period) = upkeep.period(chore, &writer.table) else { continue };
            let Ok(mut publisher) = DeadLetters::new(tables.root().store(), Some(tables.dead_letters().clone())) else {
                continue;
            };
            publisher.on_data_loss = writer.options.on_data_loss;
            let job = Job {
                publisher,
                has_history: writer.options.history.is_some(),
                table: writer.table.fork(),
                chore,
                period,
                packing: Packing { file_bytes: FILE_BYTES, effort: Effort::Thrifty, memory: budgets.upkeep() },
                letters: (writer.role != Role::Routed)
                    .then(|| (tables.dead_letters().clone(), upkeep.dead_letter_retention)),
            };
            let (name, meter) = (writer.table.name().to_owned(), self.meter.clone());
            self.running.spawn(async move {
                if let Err(error) = job.run(budgets).await {
                    meter.update(|health| health.upkeep_failures += 1);
                    tracing::warn!("cannot {} {name}, and will try again in its next period: {error:#}", chore.name());
                }
            });
        }
    }

    /// Does all that has fallen due.
    pub async fn finish(&mut self, tables: &Tables) {
        while self.running.join_next().await.is_some() {
            self.start_next(tables);
        }
    }

    /// Every step is safe to stop at.
    pub fn abandon(&mut self) {
        (self.running, self.waiting, self.rewrites) = (JoinSet::new(), VecDeque::new(), VecDeque::new());
    }
}

/// Flushes shrink to make room. An index that cannot is no reason to wait for ever.
async fn make_room(budgets: &Budgets) -> Permit {
    let permit = budgets.whole.permit(budgets.upkeep());
    let _ = tokio::time::timeout(WAIT_FOR_MEMORY, budgets.whole.settle()).await;
    permit
}

async fn rewrite(table: &mut Table, budgets: Budgets) -> Result<()> {
    table.refresh().await?;
    if table.existing()?.awaits_rewrite() && retype::is_small_enough(table).await? {
        let _permit = make_room(&budgets).await;
        retype::rewrite(table, &budgets).await?;
    }
    Ok(())
}

impl Job {
    async fn run(mut self, budgets: Budgets) -> Result<()> {
        self.table.refresh().await?;
        let now = self.table.store().world.now();
        if self.table.due(self.chore, self.period).is_none_or(|due| due > now) {
            return Ok(());
        }
        let _permit = make_room(&budgets).await;
        if self.chore == Chore::Vacuum {
            // A letter that its writer did not live to publish looks like an orphan.
            self.publisher.publish(&self.table).await?;
        }
        let mut letters = match &self.letters {
            Some((store, _)) => {
                Some(Table::open_to_write(store.clone()).await?).filter(|letters| letters.version().is_some())
            }
            None => None,
        };
        let mut history = match History::place_of(&self.table).filter(|_| self.has_history) {
            Some(place) => Some(History::of(&self.table, self.table.store().open(&place).await?).await?.table),
            None => None,
        };
        let mut is_needed = self.chore == Chore::Vacuum;
        for table in [&self.table].into_iter().chain(&letters).chain(&history) {
            is_needed = is_needed || table.needs_optimizing(self.packing).await?;
        }
        if !is_needed || !self.table.claim(self.chore, Some(self.period)).await? {
            return Ok(());
        }
        if let (Some(letters), Some((_, Some(kept))), Chore::Vacuum) = (&mut letters, &self.letters, self.chore) {
            DeadLetters::expire(letters, now.before(*kept)).await?;
        }
        for table in [&mut self.table].into_iter().chain(&mut letters).chain(&mut history) {
            if self.chore == Chore::Optimize {
                let optimized = table.optimize(self.packing).await?;
                if optimized.files_before > 0 {
                    tracing::info!(
                        "optimized {}: {} files into {}",
                        table.name(),
                        optimized.files_before,
                        optimized.files_after
                    );
                }
            } else {
                let expired = table.expired(Retention::default()).await?;
                table.delete(&expired).await?;
                tracing::info!("vacuumed {}: {} files deleted", table.name(), expired.all().count());
            }
        }
        Ok(())
    }
}
