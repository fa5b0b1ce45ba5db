//! Gathers one flush of changes: batches are parsed side by side, then stamped and routed in order.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesOrdered;

use crate::decode::change::{Change, Parsed, Parser, Route};
use crate::decode::{Naming, Options};
use crate::pipeline::{Config, Pipeline};
use crate::record::{Batch, Letter, Order, Timestamp};

/// What a change holds besides its text, from parsing to the commit.
const CHANGE_BYTES: usize = 900;
const BATCH_MESSAGES: usize = 2048;
const REMEMBERED_TOPICS: usize = 10_000;

/// What lasts from one flush of changes to the next.
pub struct Collector {
    parser: Arc<Parser>,
    last_arrival: i64,
    /// Where each topic's events last went. A tombstone has only its topic to go by.
    topics: HashMap<String, Arc<Route>>,
}

#[derive(Default)]
pub struct Collected {
    pub changes: Vec<Change>,
    /// Each with the number of changes up to its end.
    pub batches: Vec<(Batch, usize)>,
    /// The changes for each routed table, by its folder, and those for the root.
    pub routed: BTreeMap<String, Vec<usize>>,
    pub root: Vec<usize>,
    /// The bad record that the pipeline must stop before.
    pub halted: Option<Letter>,
    bytes: usize,
}

impl Collector {
    pub fn new(options: &Options) -> Self {
        Self { parser: Arc::new(Parser::new(options)), last_arrival: i64::MIN, topics: HashMap::new() }
    }

    fn stamp(&mut self, change: &mut Change, now: Timestamp) {
        if change.order == Order::Kept {
            self.last_arrival = now.0.max(self.last_arrival + 1);
            change.rank.arrival = self.last_arrival;
        }
        let Some(topic) = &change.route.topic else { return };
        match self.topics.get(topic) {
            Some(route) if change.is_tombstone() => change.route = route.clone(),
            // A topic may carry many tables, and tells only the one that it is named after.
            Some(route) if change.is_bad() && !change.is_event() && route.table == change.route.table => {
                change.route = route.clone()
            }
            known if change.is_event() && known != Some(&change.route) && self.topics.len() < REMEMBERED_TOPICS => {
                self.topics.insert(topic.clone(), change.route.clone());
            }
            _ => {}
        }
    }
}

impl Collected {
    /// The batch that a change is in.
    pub fn batch_of(&self, change: usize) -> usize {
        self.batches.partition_point(|(_, end)| *end <= change)
    }

    /// Drops everything from the message of this change on.
    pub fn halt_before(&mut self, change: usize, letter: Letter) {
        let batch = self.batch_of(change);
        let message = self.batches[batch].0.cut_before(self.changes[change].index);
        let first = batch.checked_sub(1).map_or(0, |earlier| self.batches[earlier].1);
        let end = first + self.changes[first..=change].partition_point(|change| change.index < message);
        self.changes.truncate(end);
        self.batches.truncate(batch + 1);
        self.batches[batch].0.split_off(message);
        self.batches[batch].1 = end;
        for members in self.routed.values_mut().chain([&mut self.root]) {
            members.retain(|member| *member < end);
        }
        self.halted = Some(letter);
    }
}

impl Pipeline {
    /// What the indexes leave free makes for larger files while a table is first filled.
    pub(super) fn room_for_changes(&self) -> usize {
        self.config.memory.changes() + self.tables.pool.free() / 5
    }

    /// Adds batches until the flush is due.
    pub(super) async fn collect(&mut self, collected: &mut Collected) -> Result<()> {
        let room = self.room_for_changes().min(self.config.flush.parquet_bytes.saturating_mul(8));
        let (mut parsing, mut is_open) = (FuturesOrdered::new(), true);
        loop {
            tokio::select! {
                biased;
                batch = self.intake.next(BATCH_MESSAGES), if is_open && parsing.len() < 2 * self.world.cores() => {
                    let Some(batch) = batch else {
                        is_open = false;
                        continue;
                    };
                    collected.bytes += batch.payload_size() + batch.messages.len() * (CHANGE_BYTES + batch.origin.overhead());
                    let (parser, config) = (self.collector.parser.clone(), self.config.clone());
                    parsing.push_back(self.world.compute(move || screen(parser.parse(batch), &config)));
                }
                Some(parsed) = parsing.next() => self.route(parsed?, collected),
                else => return self.apply_table_settings(collected).await,
            }
            if collected.bytes >= room {
                self.intake.fill();
            }
        }
    }

    fn route(&mut self, parsed: Parsed, collected: &mut Collected) {
        collected.bytes += parsed.changes.len().saturating_sub(parsed.batch.messages.len()) * CHANGE_BYTES;
        self.meter.update(|health| health.heartbeat = parsed.heartbeat.or(health.heartbeat));
        let (now, mut last) = (self.world.now(), None::<(Arc<Route>, Result<String, String>)>);
        for mut change in parsed.changes {
            self.collector.stamp(&mut change, now);
            if self.config.selection.is_narrowing() && !admit(&mut change, &self.config) {
                continue;
            }
            let members = match &self.tables.routes {
                Some((_, template)) if !change.is_bad() => {
                    last.take_if(|(route, _)| !Arc::ptr_eq(route, &change.route));
                    match &last.get_or_insert_with(|| (change.route.clone(), template.fill(&change.route))).1 {
                        Ok(folder) => collected.routed.entry(folder.clone()).or_default(),
                        Err(_) if change.is_tombstone() => continue,
                        Err(why) => {
                            change.refuse(why.clone());
                            &mut collected.root
                        }
                    }
                }
                _ => &mut collected.root,
            };
            members.push(collected.changes.len());
            collected.changes.push(change);
        }
        collected.batches.push((Batch::clone(&parsed.batch), collected.changes.len()));
    }

    /// A table is opened with the settings of its first change. That may be a tombstone, which has too
    /// few names to match their pattern, or a change to another table that shares the folder.
    async fn apply_table_settings(&mut self, collected: &Collected) -> Result<()> {
        let (config, changes) = (self.config.clone(), &collected.changes);
        if config.selection.settings.is_empty() {
            return Ok(());
        }
        let routes = |members: &[usize]| {
            let mut routes: Vec<_> = members.iter().map(|member| changes[*member].route.clone()).collect();
            routes.dedup();
            routes.retain(|route| config.selection.settings_of(route).is_some());
            routes
        };
        let settled: Vec<_> = collected.routed.iter().map(|(folder, members)| (folder, routes(members))).collect();
        let firsts =
            settled.iter().filter_map(|(folder, routes)| Some(((*folder).clone(), Some(routes.first()?.clone()))));
        self.tables.open_routed(firsts.collect::<Vec<_>>().into_iter(), &*self.intake.source).await?;
        for (folder, routes) in settled {
            let Some(lane) = self.tables.routed.get_mut(folder) else { continue };
            for own in routes.iter().filter_map(|route| config.selection.settings_of(route)) {
                // A table's own settings have none for other tables.
                if !lane.config.selection.settings.is_empty() {
                    lane.config = Arc::new(Config { memory: config.memory, ..own.clone() });
                }
                let drop = lane.config.decode.drop.union(&own.decode.drop);
                if drop != lane.config.decode.drop {
                    Arc::make_mut(&mut Arc::make_mut(&mut lane.config).decode).drop = drop;
                }
            }
        }
        Ok(())
    }
}

/// Has each wanted change checked against its own table's `--drop`.
fn screen(mut parsed: Parsed, config: &Config) -> Result<Parsed> {
    let (selection, mut last) = (&config.selection, None::<(Arc<Route>, Option<&Options>)>);
    for changes in
        parsed.changes.chunk_by(|a, b| Arc::ptr_eq(&a.route, &b.route)).filter(|_| !selection.exclude.is_empty())
    {
        selection.check_near_misses(&changes[0].route)?;
    }
    if config.decode.drop.is_empty() && selection.settings.is_empty() && !parsed.changes.iter().any(Change::is_redriven)
    {
        return Ok(parsed);
    }
    for change in &mut parsed.changes {
        last.take_if(|(route, _)| !Arc::ptr_eq(route, &change.route));
        let (_, options) = last.get_or_insert_with(|| {
            let options = &*selection.settings_of(&change.route).unwrap_or(config).decode;
            (change.route.clone(), selection.wants(&change.route).then_some(options))
        });
        options.map_or(Ok(()), |options| change.screen(options))?;
    }
    Ok(parsed)
}

/// Applies `--include` and `--exclude`. False if the change is to be passed over.
fn admit(change: &mut Change, config: &Config) -> bool {
    if change.is_redriven() {
        if !change.is_bad() && !config.selection.wants(&change.route) {
            let why = "the redrive's --include or --exclude leaves it out; redrive without them, or with --discard";
            change.refuse(why.to_owned());
        }
        return true;
    }
    if !change.is_unidentified() {
        return config.selection.wants(&change.route);
    }
    let namings = change.namings(&config.decode);
    config.selection.judge(&namings).unwrap_or_else(|| {
        if !change.is_bad() && !matches!(namings[..], [Naming::Nameless]) {
            change.refuse("it wraps events of a table that may be left out; check --envelope".to_owned());
        }
        change.withhold();
        true
    })
}
