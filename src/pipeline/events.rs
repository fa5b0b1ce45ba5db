//! Gathers change events: each is stamped with its arrival, and goes to the share of its table.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use super::selection::Selection;
use crate::format::{ChangeEvent, Events, Naming, Options, Parsed, Parser, Retry, Route, avro};
use crate::model::{AppId, Batch, Engine, Entry, Operation, SourceId, Timestamp};
use crate::sink::{Routed, Tables, Template};

/// What an event holds besides its text, from parsing to the commit.
const EVENT_BYTES: usize = 700;
/// Its text is held as it came, as columns and as Parquet.
const TEXT_COPIES: usize = 3;
/// A short patch needs its whole document, as it is stored, as it is patched and as columns.
const PATCH_BYTES: usize = 3 << 10;
const MOST_ROUTES: usize = 500;
const REMEMBERED_TOPICS: usize = 10_000;

/// What worker threads need to make events of a batch.
pub struct Reader {
    pub parser: Parser,
    pub options: Arc<Options>,
    pub selection: Selection,
    /// The database tables whose first copies cannot land a batch at a time.
    expanded: Mutex<HashSet<String>>,
}

/// What lasts from one flush of events to the next.
pub struct Router {
    pub reader: Arc<Reader>,
    template: Option<Template>,
    /// With `--route`, the folders that there are.
    made: Option<HashSet<String>>,
    last_arrival: i64,
    /// Where each topic's events last went. A tombstone has only its topic to go by.
    topics: HashMap<String, Arc<Route>>,
}

#[derive(Default)]
pub struct Shares {
    pub root: Events,
    pub routed: BTreeMap<String, Routed>,
    /// The changes of tables that are not wanted.
    pub filtered: u64,
    /// Their size in the source.
    pub input_bytes: usize,
    /// Their size in memory.
    pub bytes: usize,
    /// What they take besides, once their flush lands.
    pub landing_bytes: usize,
}

fn admit(folder: String, made: &mut Option<HashSet<String>>) -> Result<String, String> {
    match made.as_mut().filter(|made| !made.contains(&folder)) {
        Some(made) if made.len() >= MOST_ROUTES => Err(format!(
            "its table would be one more than the {MOST_ROUTES} that --route may make; redrive with an expression that has fewer values"
        )),
        Some(made) => Ok((made.insert(folder.clone()), folder).1),
        None => Ok(folder),
    }
}

fn is_patch(entry: &Entry) -> bool {
    entry.relation.engine == Engine::Mongo && matches!(entry.operation, Operation::Update | Operation::EarlyUpdate)
}

/// What a batch will take if each message is one event.
pub fn expected_bytes(batch: &Batch) -> usize {
    batch.payload_size() * TEXT_COPIES + avro::count_messages(batch) * (EVENT_BYTES + batch.origin.overhead())
}

impl Reader {
    fn expanded(&self) -> MutexGuard<'_, HashSet<String>> {
        self.expanded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has each wanted event checked against its own table's `--drop`. The flush has `before` messages so far.
    pub fn read(&self, batch: Batch, before: usize) -> Result<Result<Parsed, Retry>> {
        let first = batch.origin.database().zip(batch.messages.first()).map(|(origin, first)| origin.entry(first));
        let is_whole = first.is_some_and(|first| !self.expanded().contains(&first.relation.full_name()));
        let parsed = if is_whole { self.parser.parse_whole(batch, before) } else { self.parser.parse(batch, before) };
        let (selection, mut parsed) = match parsed {
            Ok(parsed) => (&self.selection, parsed),
            Err(retry) => return Ok(Err(retry)),
        };
        let may_drop = !self.options.drop.is_empty()
            || !selection.options.is_empty()
            || parsed.events.iter().any(|event| event.is_redriven);
        for events in parsed.events.chunk_by_mut(|a, b| Arc::ptr_eq(&a.route, &b.route)) {
            let route = events[0].route.clone();
            selection.check_near_misses(&route)?;
            if may_drop && selection.wants(&route) {
                let options = selection.options_of(&route).map_or(&self.options, |own| &own.decode);
                events.iter_mut().try_for_each(|event| event.screen(options))?;
            }
        }
        Ok(Ok(parsed))
    }

    /// Applies `--include` and `--exclude`. False if the event is to be passed over.
    fn admit(&self, event: &mut ChangeEvent) -> bool {
        if event.is_redriven {
            if !event.is_bad() && !self.selection.wants(&event.route) {
                let why = "the redrive's --include or --exclude leaves it out; redrive without them, or with --discard";
                event.refuse(why.to_owned());
            }
            return true;
        }
        if !event.is_unidentified() {
            return self.selection.wants(&event.route);
        }
        let namings = event.namings(&self.options);
        self.selection.judge(&namings).unwrap_or_else(|| {
            if !event.is_bad() && !matches!(namings[..], [Naming::Nameless]) {
                event.refuse("it wraps events of a table that may be left out; check --envelope".to_owned());
            }
            event.withhold();
            true
        })
    }
}

impl Router {
    pub fn new(options: Arc<Options>, selection: Selection, tables: &Tables) -> Self {
        let folder = |id: &AppId| {
            if let AppId::Source(_, SourceId::Routed(folder, _)) = id { Some(folder.to_string()) } else { None }
        };
        let made = options.route.as_ref().map(|_| tables.root().positions().keys().filter_map(folder).collect());
        let reader =
            Arc::new(Reader { parser: Parser::new(options.clone()), options, selection, expanded: Mutex::default() });
        Self { reader, template: tables.template().cloned(), made, last_arrival: i64::MIN, topics: HashMap::new() }
    }

    /// From now on, each copied row of these database tables is an event.
    pub fn expand(&mut self, tables: Vec<String>) {
        self.reader.expanded().extend(tables);
    }

    pub fn route(&mut self, parsed: Parsed, shares: &mut Shares, now: Timestamp) {
        let Parsed { batch, mut events, copied_bytes, .. } = parsed;
        let input_bytes = batch.payload_size().max(copied_bytes);
        shares.input_bytes += input_bytes;
        shares.bytes += batch.memory() + input_bytes * (TEXT_COPIES - 1) + copied_bytes + events.len() * EVENT_BYTES;
        shares.landing_bytes +=
            events.iter().filter_map(ChangeEvent::entry).filter(|entry| is_patch(entry)).count() * PATCH_BYTES;
        events.iter_mut().for_each(|event| self.stamp(event, now));
        let reader = &*self.reader;
        if reader.selection.is_narrowing() {
            let offered = events.len();
            events.retain_mut(|event| reader.admit(event));
            shares.filtered += (offered - events.len()) as u64;
        }
        let Some(template) = &self.template else {
            return shares.root.append(events);
        };
        let mut last = None::<(Arc<Route>, Result<&mut Routed, String>)>;
        for mut event in events {
            if event.is_bad() {
                shares.root.push(event);
                continue;
            }
            let (route, mut share) = match last.filter(|(route, _)| Arc::ptr_eq(route, &event.route)) {
                Some(same) => same,
                None => (
                    event.route.clone(),
                    template.fill(&event.route).and_then(|folder| admit(folder, &mut self.made)).map(|folder| {
                        let share = shares.routed.entry(folder).or_default();
                        let own = reader.selection.options_of(&event.route);
                        share.options.extend(
                            own.filter(|own| !share.options.iter().any(|known| Arc::ptr_eq(known, own))).cloned(),
                        );
                        share
                    }),
                ),
            };
            match &mut share {
                Ok(share) => share.events.push(event),
                Err(_) if event.is_tombstone() => {}
                Err(why) => {
                    event.refuse(why.clone());
                    shares.root.push(event);
                }
            }
            last = Some((route, share));
        }
    }

    fn stamp(&mut self, event: &mut ChangeEvent, now: Timestamp) {
        if event.order.is_kept() {
            self.last_arrival = now.0.max(self.last_arrival + 1);
            event.rank.arrival = self.last_arrival;
        }
        let Some(topic) = &event.route.topic else { return };
        match self.topics.get(topic) {
            Some(route) if event.is_tombstone() => event.route = route.clone(),
            // A topic may carry many tables, and tells only the one that it is named after.
            Some(route) if event.is_bad() && !event.is_event() && route.table == event.route.table => {
                event.route = route.clone()
            }
            known if event.is_event() && known != Some(&event.route) && self.topics.len() < REMEMBERED_TOPICS => {
                self.topics.insert(topic.clone(), event.route.clone());
            }
            _ => {}
        }
    }
}
