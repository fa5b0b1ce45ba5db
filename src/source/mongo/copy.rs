//! Copies the collections that are due, in ranges of their `_id` index, and reads single documents again.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bson::{Document, RawDocument, RawDocumentBuf, doc};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use mongodb::raw_batch_cursor::RawBatch;
use serde::{Deserialize, Serialize};

use super::server::{Facts, Listed, Server, cluster_time, position};
use super::{Collection, Mongo, Progress, Session, State};
use crate::format::id_of_document;
use crate::model::{Batch, Entry, KeyValues, Operation, Relation};
use crate::runtime::World;
use crate::source::database::{Entries, Mark, Outage, Outbox, Piece, Range, Rereader, Rows, Settings, WholeRead};

const REPLY_BYTES: u64 = 2 << 20;
const SAMPLED_DOCUMENTS: i32 = 100;
const IDS_A_QUERY: usize = 200;
/// Past this, the other keys wait until they are asked for again.
const REREAD_BYTES: usize = 16 << 20;
const LONGEST_TURN: Duration = Duration::from_secs(60);

/// How a collection is cut into ranges.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    bytes: u64,
    document_bytes: u64,
    /// Each is a BSON document with an `_id`, in base64.
    bounds: Vec<String>,
    /// The ids may not be stored, so a copy that is cut off starts over.
    #[serde(skip)]
    is_secret: bool,
}

impl Plan {
    pub fn is_unstored(plan: &Option<Self>) -> bool {
        plan.as_ref().is_none_or(|plan| plan.is_secret)
    }

    async fn new(server: &Server, collection: &Collection, settings: &Settings) -> Result<Self> {
        let (range_bytes, is_secret) = (settings.range_bytes, settings.hides_ids);
        let (bytes, document_bytes, ids) = server.split(&collection.db, &collection.name, range_bytes).await?;
        let mut ids = ids.iter().map(RawDocumentBuf::try_from).collect::<Result<Vec<_>, _>>()?;
        ids.dedup_by_key(|id| id_of_document(id));
        Ok(Self {
            bytes,
            document_bytes,
            is_secret,
            bounds: ids.iter().map(|id| STANDARD.encode(id.as_bytes())).collect(),
        })
    }

    fn range(&self, relation: Arc<Relation>, (table, range): (u32, u32), since: i64, is_first: bool) -> Range {
        let count = self.bounds.len() as u32 + 1;
        let mark = Mark { table, part: if range + 1 == count { Mark::ALL } else { 0 }, range: range + 1 };
        Range { relation, since, is_first, mark, bytes: self.bytes / u64::from(count) }
    }

    /// The index's own bounds take ids of every type, where `$gt` takes only those of one.
    fn query(&self, name: &str, range: usize) -> Result<Document> {
        let size = (REPLY_BYTES / self.document_bytes.max(1)).clamp(1, 50_000) as i32;
        let mut query = doc! {"find": name, "batchSize": size};
        for (end, bound) in [("min", range.checked_sub(1)), ("max", Some(range))] {
            if let Some(bound) = bound.and_then(|bound| self.bounds.get(bound)) {
                query.insert(end, Document::from_reader(&STANDARD.decode(bound)?[..])?);
                query.insert("hint", doc! {"_id": 1});
            }
        }
        Ok(query)
    }
}

/// One query's replies as rows.
struct Reading {
    /// What ranks them.
    position: i64,
    /// The last one's key, if the next may have it too.
    last: Option<Option<String>>,
}

impl Reading {
    fn pieces(&mut self, reply: &RawBatch) -> Result<Vec<Piece>> {
        let time = reply.as_raw_document().get_document("cursor")?.get_timestamp("atClusterTime");
        self.position = time.map_or(self.position, |time| self.position.max(position(time) + 1));
        let (mut pieces, mut rows, mut twins) =
            (Vec::new(), Rows::default(), Rows { are_twins: true, ..Rows::default() });
        for document in reply.doc_slices()? {
            let document = document?.as_document().context("MongoDB sent a row that is no document")?;
            let is_twin = self.last.as_mut().is_some_and(|last| {
                let id = id_of_document(document);
                id.is_some() && std::mem::replace(last, id.clone()) == id
            });
            if is_twin { &mut twins } else { &mut rows }.push(document.as_bytes());
            pieces.extend(rows.is_full().then(|| rows.take()));
        }
        pieces.extend([rows, twins].into_iter().filter(|rows| !rows.ends.is_empty()));
        Ok(pieces.into_iter().map(|rows| (self.position, rows)).collect())
    }
}

/// Reads at one time, which is no earlier than `after`. Without snapshots, the rows rank as if they were of that time.
fn read(
    server: &Server,
    relation: &Relation,
    mut query: Document,
    after: i64,
    has_snapshots: bool,
) -> BoxStream<'static, Result<Piece>> {
    let concern = match has_snapshots {
        true => doc! {"level": "snapshot", "afterClusterTime": cluster_time(after)},
        false => doc! {"level": "local"},
    };
    query.insert("readConcern", concern);
    if relation.is_sharded {
        query.insert("sort", doc! {"_id": 1});
    }
    let (server, db) = (server.clone(), server.client.database(&relation.db));
    let mut reading = Reading { position: after + 1, last: relation.is_sharded.then_some(None) };
    let replies = async move {
        let size = query.get_i32("batchSize").ok().map(|size| size as u32);
        let cursor = db.run_cursor_command(query);
        let cursor = if has_snapshots { cursor.selection_criteria(server.reads.clone()) } else { cursor };
        let cursor = cursor
            .batch_size(size.unwrap_or(IDS_A_QUERY as u32))
            .batch()
            .await
            .map_err(|error| server.explain(error))?;
        anyhow::Ok(cursor.map_err(move |error| server.explain(error)))
    };
    let pieces = move |reply: Result<RawBatch>| anyhow::Ok(stream::iter(reading.pieces(&reply?)?).map(Ok));
    replies.try_flatten_stream().map(pieces).try_flatten().boxed()
}

/// A collection's first documents.
pub(super) async fn first(server: &Server, found: &Listed, limit: i32) -> Result<(Relation, Vec<Piece>)> {
    let collection = Collection { db: found.db.clone(), name: found.name.clone(), ..Collection::default() };
    let (relation, query) = (collection.relation(&Facts::default()), doc! {"find": &found.name, "limit": limit});
    let pieces = read(server, &relation, query, server.now().await?, false).try_collect().await?;
    Ok((relation, pieces))
}

impl Mongo {
    pub(super) async fn read_whole(&self, whole: &WholeRead, outbox: &mut Outbox) -> Result<()> {
        let (server, facts, chosen) = (&self.server, self.server.facts().await?, self.choose(&State::default()).await?);
        let (now, mut ranges, mut queries) = (server.now().await?, Vec::new(), Vec::new());
        for (table, Listed { db, name, is_capped, .. }) in (1..).zip(chosen.wanted) {
            let collection = Collection { db, name, ..Collection::default() };
            let plan = Plan::new(server, &collection, &self.settings).await?;
            let relation = Arc::new(collection.relation(&facts));
            for range in 0..=plan.bounds.len() as u32 {
                queries.push((plan.query(&collection.name, range as usize)?, facts.reads_snapshots(is_capped)));
                ranges.push(plan.range(relation.clone(), (table, range), now + 1, !facts.is_sharded));
            }
        }
        let read =
            |index: usize| read(server, &ranges[index].relation, queries[index].0.clone(), now, queries[index].1);
        outbox.barrier().await;
        outbox.copy(&ranges, Duration::MAX, read).await?;
        whole.set_span([now + 1, server.now().await?]);
        Ok(())
    }

    /// A few documents of each collection.
    pub(super) async fn sample(&self, outbox: &mut Outbox) -> Result<()> {
        self.server.facts().await?;
        let chosen = self.choose(&State::default()).await?;
        self.check_choice(&chosen, true)?;
        outbox.cursor.copy = i64::MAX;
        outbox.send(Entries::default()).await;
        for found in &chosen.wanted {
            let (relation, pieces) = first(&self.server, found, SAMPLED_DOCUMENTS).await?;
            let (relation, time) = (Arc::new(relation), self.settings.world.now());
            for (position, rows) in pieces {
                let entry = Entry { relation: relation.clone(), operation: Operation::Copied, position, time };
                outbox.send_copied(Entries::of_rows(entry, rows)).await;
            }
        }
        Ok(())
    }
}

impl Session<'_> {
    /// Moves what the cursor's mark says into the state.
    pub(super) fn take_in_mark(&mut self) {
        let Mark { table, part, range } = self.outbox.cursor.mark;
        for (number, collection) in (1..=table).zip(&mut self.state.tables).filter(|(_, it)| it.is_being_copied()) {
            collection.copy = if number < table || part == Mark::ALL { Progress::Done } else { Progress::Begun(range) };
            collection.plan.take_if(|_| collection.copy == Progress::Done);
        }
    }

    /// Copies for one turn.
    pub(super) async fn copy(&mut self) -> Result<()> {
        self.outbox.barrier().await;
        let (server, settings) = (&self.source.server, &self.source.settings);
        for collection in self.state.tables.iter_mut().filter(|it| it.is_being_copied() && it.plan.is_none()) {
            collection.copy_again();
            collection.plan = Some(Plan::new(server, collection, settings).await?);
        }
        let now = server.now().await?.max(self.outbox.cursor.place.position);
        self.state.tables.iter_mut().filter(|it| it.copy == Progress::Due).for_each(|it| it.since = now + 1);
        let (tables, mut ranges, mut parts) = (self.state.tables.clone(), Vec::new(), Vec::new());
        for ((table, collection), relation) in (1..).zip(&tables).zip(&self.relations) {
            let Some(plan) = &collection.plan else { continue };
            let (first, count) =
                (if let Progress::Begun(first) = collection.copy { first } else { 0 }, plan.bounds.len() as u32 + 1);
            for range in first..count {
                parts.push((collection, plan, range as usize));
                let is_first = collection.copy == Progress::Due && !self.facts.is_sharded;
                ranges.push(plan.range(relation.clone(), (table, range), collection.since, is_first));
            }
        }
        self.save().await?;
        let facts = &self.facts;
        let read = |index: usize| {
            let (collection, plan, range) = parts[index];
            let has_snapshots = facts.reads_snapshots(collection.is_capped);
            match plan.query(&collection.name, range) {
                Ok(query) => read(server, &ranges[index].relation, query, now, has_snapshots),
                Err(error) => stream::once(async { Err(error) }).boxed(),
            }
        };
        let turn = self.window.map_or(LONGEST_TURN, |window| window / 4).min(settings.flush_interval);
        self.outbox.copy(&ranges, turn.clamp(Duration::from_millis(250), LONGEST_TURN), read).await?;
        self.take_in_mark();
        let until = server.now().await? + 1;
        let copied = self.state.tables.iter_mut().zip(&tables).filter(|(_, before)| before.is_being_copied());
        copied.for_each(|(collection, _)| collection.until = until);
        self.store().await?;
        self.outbox.barrier().await;
        Ok(())
    }
}

pub(super) fn rereader(server: Server, facts: Facts, world: World) -> Rereader {
    Arc::new(move |relation, _, keys| {
        let (server, facts, world) = (server.clone(), facts.clone(), world.clone());
        async move { Outage::or_later(reread(&server, &facts, relation, keys, &world).await).await }.boxed()
    })
}

/// The documents that the keys have now, and a delete for each that has none.
async fn reread(
    server: &Server,
    facts: &Facts,
    relation: Arc<Relation>,
    keys: Vec<KeyValues>,
    world: &World,
) -> Result<Vec<Batch>> {
    let (now, time, mut batches) = (server.now().await?, world.now(), Vec::<Batch>::new());
    let entry = |operation, position| Entry { relation: relation.clone(), operation, position, time };
    let is_capped = !facts.reads_snapshots(true)
        && server
            .collections()
            .await?
            .iter()
            .any(|it| it.is_capped && (&it.db, &it.name) == (&relation.db, &relation.table));
    for keys in keys.chunks(IDS_A_QUERY) {
        let keys = keys.iter().flatten().map(RawDocument::from_bytes).collect::<Result<Vec<_>, _>>()?;
        let ids = keys.iter().filter_map(|key| Document::try_from(*key).ok()?.remove("_id"));
        let query = doc! {"find": &relation.table, "filter": {"_id": {"$in": Vec::from_iter(ids)}}};
        let (mut pieces, mut found) =
            (read(server, &relation, query, now, facts.reads_snapshots(is_capped)), HashSet::new());
        while let Some((position, rows)) = pieces.try_next().await? {
            let starts = [&0].into_iter().chain(&rows.ends).zip(&rows.ends);
            let documents =
                starts.flat_map(|(start, end)| RawDocument::from_bytes(&rows.data[*start as usize..*end as usize]));
            found.extend(documents.filter_map(id_of_document));
            batches.push(Entries::of_rows(entry(rows.operation(), position), rows).into_reread(server.name.clone()));
        }
        // If it went later than this, the stream is yet to say so, and all before that is moot.
        let mut deletes = Entries::default();
        for key in keys.into_iter().filter(|key| id_of_document(key).is_some_and(|id| !found.contains(&id))) {
            deletes.push(entry(Operation::Delete, now + 1), None, |out| out.extend_from_slice(key.as_bytes()));
        }
        batches.push(deletes.into_reread(server.name.clone()));
        if batches.iter().map(|batch| batch.data.len()).sum::<usize>() > REREAD_BYTES {
            break;
        }
    }
    Ok(batches)
}
