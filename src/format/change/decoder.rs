//! One table's events as a [`ChangeBatch`]. Each pass over them runs on all cores.
//!
//! Decoding is optimistic, as for appends: inference sees the rows only if one might change the schema.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;

use futures::future::try_join_all;
use indexmap::IndexSet;

use super::chunks::Chunks;

use super::direct::special_columns;
use super::keying::keying;
use super::keys::{Keys, Reader, abandoned_key};
use super::rows::Decoding;
use super::values::Seen;
use super::{Action, Destination, Events, cells, keyless, mongo};
use crate::format::{Certainty, Remark, Retry};
use crate::merge::{Change, ChangeBatch, Dialect, Op, TypedRow, Wanted};
use crate::model::{Column, KeyHash, Keying, Logged, Order, Rank, Style, Type, fold_name, fold_names};
use crate::runtime::{Allowance, World};
use crate::schema::{RESCUED, Target};

const MADE_ROWS_A_JOB: usize = 8192;

pub struct ChangeDecoder {
    pub(super) read: Arc<ReadEvents>,
    pub(super) batch: Arc<ChangeBatch>,
    pub(super) remarks: BTreeSet<Remark>,
    pub(super) seen: Seen,
    pub(super) world: World,
    /// The target before inference saw any row.
    base: Target,
}

/// The events, each with its action.
#[derive(Clone)]
pub struct ReadEvents {
    pub events: Events,
    pub actions: Chunks<Action>,
    pub table: Arc<Destination>,
    pub target: Target,
    /// Those of its columns that are arrays.
    pub arrays: Vec<Column>,
    /// A row that the fold made has not fitted, so each is tried as it is made.
    pub is_strict: bool,
    nulls: Arc<Allowance>,
}

/// One chunk's actions and keys.
type Part = (Vec<Action>, Keys, Seen);

impl ChangeDecoder {
    pub async fn new(events: Events, table: Destination, nulls: &Arc<Allowance>, world: &World) -> Result<Self> {
        let (events, table) = world.compute(move || with_key(events, table)).await?;
        nulls.expect_rows(events.len());
        let keyed = match key_events(&events, &table, Certainty::Tentative, world).await? {
            Some(keyed) => keyed,
            None => key_events(&events, &table, Certainty::Inferred, world).await?.context("the keys have no types")?,
        };
        let KeyedEvents { target, actions, hashes, seen } = keyed;
        let read = Arc::new(ReadEvents {
            events,
            actions,
            table,
            target: target.clone(),
            arrays: Vec::new(),
            is_strict: false,
            nulls: nulls.clone(),
        });
        let shared = read.clone();
        let batch = Arc::new(world.compute(move || Ok(shared.batch(hashes))).await?);
        let mut this = Self { read, batch, remarks: BTreeSet::new(), seen, world: world.clone(), base: target };
        this.decode(Arc::default(), false).await?;
        Ok(this)
    }

    pub fn batch(&self) -> &ChangeBatch {
        &self.batch
    }

    pub fn dialect(&self) -> &dyn Dialect {
        &*self.read
    }

    pub fn keying(&self) -> &Keying {
        &self.read.table.keying
    }

    /// The table's columns to read of the wanted rows.
    pub fn stored_columns(&self, wanted: &Wanted) -> Vec<Column> {
        let (table, mut names) = (&self.read.table, fold_names(&Vec::from_iter(wanted.columns.iter().cloned())));
        names.extend([RESCUED].into_iter().chain(wanted.has_documents.then_some(mongo::DOCUMENT)).map(str::to_owned));
        let is_sent = |column: &Column| !table.is_own(column);
        let is_named = |column: &Column| names.contains(&fold_name(&column.name));
        let is_wanted = |column: &&Column| (wanted.is_whole && is_sent(column)) || is_named(column);
        table.columns.iter().filter(is_wanted).cloned().collect()
    }

    /// Decodes the rows that a fold has `made`, and the events' own unless they are decoded for these columns already.
    /// Grows the target as they need.
    pub(super) async fn decode(
        &mut self,
        made: Arc<Vec<(usize, Bytes)>>,
        mut has_ops: bool,
    ) -> Result<Vec<Result<TypedRow, String>>> {
        let (mut certainty, mut retry) = (Certainty::Tentative, None);
        if self.read.table.keying.style == Some(Style::Documents) {
            let own = self.read.actions.iter().filter_map(Action::row).filter(|_| !has_ops);
            let mut special: Vec<_> =
                own.chain(made.iter().map(|(_, row)| row)).flat_map(|row| mongo::columns(row)).collect();
            let whole = self.read.events.iter().zip(self.read.actions.iter()).filter(|_| !has_ops);
            let whole = whole.filter(|(_, action)| matches!(action, Action::Direct(_)));
            special.extend(whole.flat_map(|(event, _)| special_columns(event.bson())));
            // One document's value says nothing against the column that another's has made.
            let mut met = BTreeSet::new();
            special.retain(|it| {
                Column::find(&self.read.target.columns, it.field()).is_none() && met.insert(fold_name(&it.name))
            });
            if self.read.target.lacks(special.iter()) {
                self.base.suggest(special.iter());
                (Arc::make_mut(&mut self.read).target, retry) = (self.base.clone(), Some(Retry::Infer));
            }
        }
        loop {
            has_ops &= retry.is_none();
            match retry.take() {
                Some(Retry::AddRescueColumn) => Arc::make_mut(&mut self.read).target.add_rescue_column()?,
                Some(_) => {
                    let (read, made) = (self.read.clone(), made.clone());
                    let target = self.world.compute(move || Ok(read.inferred(&made))).await?;
                    (Arc::make_mut(&mut self.read).target, certainty) = (target, Certainty::Inferred);
                }
                None => {}
            }
            let decode_made = |first: usize| {
                let (read, made) = (self.read.clone(), made.clone());
                self.world.compute(move || {
                    let texts = made[first..].iter().take(MADE_ROWS_A_JOB);
                    read.decoding(certainty)
                        .rows(&Vec::from_iter(texts.map(|(index, row)| (&read.events[*index], Some(row)))))
                })
            };
            let rows = try_join_all((0..=made.len()).step_by(MADE_ROWS_A_JOB).map(decode_made));
            let decode = |chunk: usize| {
                let read = self.read.clone();
                self.world.compute(move || read.decoding(certainty).ops(&read.events.0[chunk], &read.actions.0[chunk]))
            };
            let chunks = if has_ops { 0 } else { self.read.events.0.len() };
            let (rows, ops) = futures::try_join!(rows, try_join_all((0..chunks).map(decode)))?;
            let rows = rows.into_iter().collect::<Result<Vec<_>, _>>();
            let (parts, ops) = match (rows, ops.into_iter().collect::<Result<Vec<_>, _>>()) {
                (Ok(rows), Ok(ops)) => (rows, ops),
                (Err(why), _) | (_, Err(why)) => {
                    retry = Some(why);
                    continue;
                }
            };
            let mut rows = Vec::with_capacity(made.len());
            for (part, remarks) in parts {
                rows.extend(part);
                self.remarks.extend(remarks);
            }
            let order = self.read.table.options.order_by.as_deref();
            let order = order.map(|name| Column::named(&self.read.target.columns, name).map_or(name, |it| &it.name));
            let mut changes = Arc::make_mut(&mut self.batch).changes.iter_mut();
            for (ops, remarks) in ops {
                for (op, change) in ops.into_iter().zip(&mut changes) {
                    change.op = op;
                    order.into_iter().for_each(|column| rank_by(column, change));
                }
                self.remarks.extend(remarks);
            }
            let has_rows = || {
                rows.iter().any(Result::is_ok)
                    || self.batch.changes.iter().any(|change| matches!(change.op, Op::Put(Some(_))))
            };
            if !self.read.table.columns.is_empty()
                || !has_rows()
                || !Arc::make_mut(&mut self.read).target.complete(1)?
            {
                let read = Arc::make_mut(&mut self.read);
                read.arrays = read
                    .target
                    .columns
                    .iter()
                    .filter(|column| matches!(column.kind, Type::Array(_)))
                    .cloned()
                    .collect();
                return Ok(rows);
            }
            has_ops = false;
        }
    }
}

fn rank_by(column: &str, change: &mut Change) {
    let Op::Put(Some(row)) = &change.op else { return };
    change.rank.position = row.ordinal(column);
    if change.rank.position.is_none() {
        change.op = Op::Refuse(format!(
            "its {column:?} is missing, or is no number, date or time, so --order-by cannot rank it; give that column such a type with --schema, or set it with --transform"
        ));
    }
}

struct KeyedEvents {
    target: Target,
    actions: Chunks<Action>,
    hashes: Vec<Option<KeyHash>>,
    seen: Seen,
}

/// Reads the events, and hashes their keys. `None` if that was tentative, and inference must see the keys.
async fn key_events(
    events: &Events,
    table: &Arc<Destination>,
    certainty: Certainty,
    world: &World,
) -> Result<Option<KeyedEvents>> {
    let (parts, seen) = read_all(events, table, world).await?;
    let (shared, destination) = (events.clone(), table.clone());
    let choose_columns = move || {
        let keys = parts.iter().flat_map(|(_, keys, _)| keys.iter().flatten());
        let read = shared.iter().zip(parts.iter().flat_map(|(actions, ..)| actions));
        let target = destination.target_for(read, keys.clone(), certainty == Certainty::Inferred)?;
        let of_key = keys.clone().next().map(|_| target.of_key(&destination.keying.key).map(Arc::new)).transpose()?;
        drop(keys);
        Ok((target, of_key, parts))
    };
    let (target, of_key, parts) = world.compute(choose_columns).await?;
    let hash = |((mut actions, keys, _), events): (Part, &Arc<Vec<_>>)| {
        let (events, of_key, options) = (events.clone(), of_key.clone(), table.options.clone());
        world.compute(move || {
            let hashes = match &of_key {
                Some(target) => Decoding { options: &options, target, certainty, nulls: None }.hashes(
                    &events,
                    &keys,
                    &mut actions,
                )?,
                None => Some(vec![None; events.len()]),
            };
            let unkeyed = events.iter().zip(hashes.iter().flatten()).zip(&mut actions);
            let unkeyed = unkeyed.filter(|((event, hash), _)| event.is_implied && hash.is_none());
            unkeyed.for_each(|(_, action)| *action = Action::Skip);
            Ok(hashes.map(|hashes| (actions, hashes)))
        })
    };
    let (mut actions, mut hashes) = (Chunks::default(), Vec::with_capacity(events.len()));
    for part in try_join_all(parts.into_iter().zip(&events.0).map(hash)).await? {
        let Some((own, keys)) = part else { return Ok(None) };
        actions.push_chunk(own);
        hashes.extend(keys);
    }
    Ok(Some(KeyedEvents { target, actions, hashes, seen }))
}

/// Settles the table's key, and adds the deletes that follow from it.
fn with_key(mut events: Events, mut table: Destination) -> Result<(Events, Arc<Destination>)> {
    cells::keep_texts(&mut events, &table.columns);
    if let Some(relation) = events.relation().cloned() {
        table.keying = table.keying_of(&relation)?;
        events = table.prepare(events, &relation)?;
    } else if table.options.is_keyed() {
        table.keying = keying(&events, &table);
    }
    table.adopt_marks()?;
    table.check_options()?;
    let abandoned = |event| abandoned_key(event, &table.keying.key);
    table.check_routes(events.iter())?;
    if table.keying.is_keyless() {
        events = events.iter().flat_map(|event| keyless::removal(event).into_iter().chain([event.clone()])).collect();
    } else if !table.options.key.is_empty() && events.iter().any(|event| abandoned(event).is_some()) {
        events = events.iter().flat_map(|event| [event.clone()].into_iter().chain(abandoned(event))).collect();
    }
    Ok((events, Arc::new(table)))
}

/// A chunk with a decimal that could be read in two ways is read again, by what all of them have shown.
async fn read_all(events: &Events, table: &Arc<Destination>, world: &World) -> Result<(Vec<Part>, Seen)> {
    let read = |chunk: usize, seen: &Seen| {
        let (events, table, seen) = (events.0[chunk].clone(), table.clone(), seen.clone());
        world.compute(move || {
            let mut reader = Reader::new(&table);
            reader.converters.seen = seen;
            let actions = events.iter().map(|event| reader.read(event)).collect();
            Ok((actions, reader.keys, reader.converters.seen))
        })
    };
    let mut seen = Seen::default();
    let mut parts: Vec<Part> = try_join_all((0..events.0.len()).map(|chunk| read(chunk, &seen))).await?;
    parts.iter().for_each(|(.., own)| seen.add(own));
    for (chunk, part) in
        parts.iter_mut().enumerate().filter(|(_, (.., own))| own.has_doubt && !seen.decimals.is_empty())
    {
        *part = read(chunk, &seen).await?;
    }
    Ok((parts, seen))
}

impl ReadEvents {
    pub fn decoding(&self, certainty: Certainty) -> Decoding<'_> {
        Decoding { options: &self.table.options, target: &self.target, certainty, nulls: Some(&self.nulls) }
    }

    fn inferred(&self, made: &[(usize, Bytes)]) -> Target {
        let (mut target, options) = (self.target.clone(), &self.table.options);
        let own = self.events.iter().zip(self.actions.iter()).filter_map(|(event, action)| {
            let row = event.row_for(action, options).ok()?;
            Some((row.or_else(|| Some(Vec::from(event.spelled_whole(action)?).into()))?, event.batch.origin.layout()))
        });
        own.for_each(|(row, layout)| _ = target.observe_in(&row, layout));
        target.infer(made.iter().map(|(_, row)| &row[..]));
        target
    }

    /// The changes, with their operations still to be decoded.
    fn batch(&self, hashes: Vec<Option<KeyHash>>) -> ChangeBatch {
        let (options, latest_arrival) = (&self.table.options, self.table.latest_arrival);
        let mut keys = IndexSet::with_capacity_and_hasher(self.events.len(), foldhash::fast::RandomState::default());
        let numbers: Vec<_> = hashes.into_iter().map(|hash| Some(keys.insert_full(hash?).0)).collect();
        let (mut changes, mut last) = (Vec::with_capacity(self.events.len()), latest_arrival.unwrap_or(i64::MIN));
        for (event, key) in self.events.iter().zip(numbers) {
            let mut rank = event.rank;
            if event.order.is_kept() {
                // This writer's clock may be behind the last one's.
                let is_later = !event.is_implied || event.order == Order::Exact;
                last = Rank::writer_arrival(rank.arrival.max(last.saturating_add(is_later.into())));
                rank.arrival = last;
            }

            changes.push(Change {
                op: Op::Skip,
                key,
                rank,
                order: event.order,
                // Times serve only to notice a log that starts over, of which a database tells by itself.
                logged: if event.order == Order::Exact { Logged::default() } else { event.logged },
                traits: event.traits(),
            });
        }
        ChangeBatch {
            changes,
            keys: keys.into_iter().collect(),
            latest_arrival,
            is_forced: options.is_forced,
            is_filtered: options.rules.filter.is_some(),
            keeps_history: options.keeps_history,
            marks_deletes: options.marks_deletes,
        }
    }
}
