//! Follows the change stream: makes entries of its events, and moves the cursor while nothing changes.

use std::time::Duration;

use anyhow::{Context, Result};
use bson::{Document, RawDocument, doc};
use tokio::time::Instant;

use super::changes::{Changes, Event};
use super::server::{is_internal, time_of};
use super::{Progress, Session, route};
use crate::model::{Entry, Operation};
use crate::source::database::{Entries, Place};

/// How long the server waits for a change before it says that there is none: when reading is to end, and when not.
const SHORT_WAIT: Duration = Duration::from_millis(20);
const LONG_WAIT: Duration = Duration::from_millis(250);
/// With more unwanted collections, the rest of their events are sent and passed over.
const MOST_HIDDEN: usize = 1000;

/// Whether any path of an update has a dot, which may be part of a name.
fn has_dots(description: &RawDocument) -> bool {
    let updated = description.get_document("updatedFields").into_iter().flatten().map_while(Result::ok);
    let lists = ["removedFields", "truncatedArrays"].into_iter().flat_map(|name| description.get_array(name));
    let mut listed = lists.flatten().map_while(Result::ok);
    updated.into_iter().any(|(path, _)| path.as_str().contains('.'))
        || listed
            .any(|it| it.as_str().or_else(|| it.as_document()?.get_str("field").ok()).is_none_or(|it| it.contains('.')))
}

impl Session<'_> {
    fn filter(&self) -> Option<Document> {
        let hidden = self.hidden.iter().take(MOST_HIDDEN).map(|(db, name)| doc! {"db": db, "coll": name});
        let unwanted = doc! {"ns": {"$nin": Vec::from_iter(hidden)}};
        (!self.hidden.is_empty()).then(|| doc! {"$or": [unwanted, {"operationType": "rename"}]})
    }

    /// True once it has passed the position `end`, and false if a copy has become due before that.
    pub(super) async fn stream(&mut self, end: i64) -> Result<bool> {
        let (server, settings, had_copies) = (&self.source.server, &self.source.settings, self.has_copies());
        let wait = if end == i64::MAX { LONG_WAIT } else { SHORT_WAIT };
        let mut changes =
            Changes::open(server, &self.facts, self.outbox.cursor.place.clone(), self.filter(), wait).await?;
        let (mut entries, mut last) = (Entries::default(), 0);
        let (mut idle_at, mut watch_at) =
            (Instant::now() + self.idle_period(), Instant::now() + settings.look_period());
        let mut head = (server.now().await?, settings.world.now());
        loop {
            let reply = changes.reply().await?;
            for event in reply.doc_slices()? {
                if let Some(event) = changes.take(event?)? {
                    self.take(&event, &changes.place, &mut entries, &mut last).await?;
                }
            }
            let (has_ended, is_at_head) = (changes.finish(&reply, end)?, changes.finish(&reply, head.0)?);
            let cursor = &mut self.outbox.cursor;
            cursor.place = changes.place.clone();
            cursor.time = cursor.time.max(time_of(cursor.place.position));
            if is_at_head {
                cursor.time = cursor.time.max(head.1);
                self.outbox.catch_up();
            } else {
                self.outbox.fall_behind();
            }
            let must_copy = self.has_copies() && !had_copies;
            let has_moved = self.outbox.cursor.place != self.outbox.sent().place;
            if !entries.is_empty() || (has_moved && (has_ended || must_copy || Instant::now() >= idle_at)) {
                self.outbox.send(std::mem::take(&mut entries)).await;
                idle_at = Instant::now() + self.idle_period();
            }
            if has_ended || must_copy {
                return Ok(has_ended);
            }
            if Instant::now() >= watch_at {
                head = (server.now().await?, settings.world.now());
                self.watch_oplog(head.0).await;
                watch_at = Instant::now() + settings.look_period();
            }
        }
    }

    fn idle_period(&self) -> Duration {
        self.source.settings.idle_period().min(self.window.map_or(Duration::MAX, |window| window / 4))
    }

    /// The collection's index in the state, unless it is not mirrored. `last` is the one that was found last.
    async fn find(
        &mut self,
        (db, name): (&str, &str),
        position: i64,
        entries: &mut Entries,
        last: &mut usize,
    ) -> Result<Option<usize>> {
        let index = |session: &Self| {
            let tables = &session.state.tables;
            let mut indices = [*last].into_iter().chain(0..tables.len());
            indices.find(|index| tables.get(*index).is_some_and(|it| it.name == name && it.db == db))
        };
        let is_new = |session: &Self| {
            let is_in_scope = session.source.server.db.as_ref().is_none_or(|own| own == db) && !is_internal(db, name);
            let is_unseen = position > session.looked && !session.state.left_out.contains_key(&format!("{db}.{name}"));
            anyhow::Ok(is_in_scope && is_unseen && (session.source.settings.folders)(&route(db, name))?.is_some())
        };
        if index(self).is_none() && is_new(self)? {
            self.send(entries).await;
            self.look().await?;
            // The position may not pass an event of a collection that the stored state lacks.
            self.store().await?;
        }
        Ok(index(self).inspect(|index| *last = *index))
    }

    async fn send(&mut self, entries: &mut Entries) {
        if !entries.is_empty() {
            self.outbox.send(std::mem::take(entries)).await;
        }
    }

    async fn take(&mut self, event: &Event<'_>, place: &Place, entries: &mut Entries, last: &mut usize) -> Result<()> {
        if entries.is_full() {
            self.send(entries).await;
        }
        // The target of a rename gets no events of its own.
        if let Some(to) = event.to.filter(|_| event.kind == "rename")
            && let Some(index) = self.find(to, event.position, entries, last).await?
            && let collection = &mut self.state.tables[index]
            && collection.copy != Progress::Unwanted
            && event.position >= collection.since
        {
            collection.copy_again();
            self.send(entries).await;
            self.store().await?;
        }
        let is_known = ["insert", "replace", "update", "delete", "drop", "rename", "create"].contains(&event.kind);
        let names = (event.db, event.collection);
        let found = if is_known { self.find(names, event.position, entries, last).await? } else { None };
        let Some(index) = found else { return Ok(()) };
        let collection = &self.state.tables[index];
        if matches!(collection.copy, Progress::Due | Progress::Unwanted) || event.position < collection.since {
            return Ok(());
        }
        let is_early = collection.copy != Progress::Done || event.position < collection.until;
        let key = || event.key.context("MongoDB sent a change with no documentKey");
        let shard_key = event.key.filter(|key| self.facts.is_sharded && key.iter_elements().count() > 1);
        let (operation, parts) = match (event.kind, event.document) {
            ("insert", Some(document)) => (Operation::Insert, [Some(document), shard_key]),
            ("replace" | "update", Some(document)) => (Operation::Replace, [Some(document), shard_key]),
            ("insert" | "replace", None) => (Operation::Update, [Some(key()?), None]),
            ("update", None) => {
                let is_plain = |description: &&RawDocument| self.facts.spells_out_paths() || !has_dots(description);
                let description = event.description.filter(|_| !self.facts.is_documentdb).filter(is_plain);
                (if is_early { Operation::EarlyUpdate } else { Operation::Update }, [Some(key()?), description])
            }
            ("delete", _) => (Operation::Delete, [Some(key()?), None]),
            ("drop" | "rename", _) => (Operation::Truncate, [None, None]),
            _ => (Operation::Describe, [None, None]),
        };
        let entry = Entry {
            relation: self.relations[index].clone(),
            operation,
            position: event.position,
            time: event.time.unwrap_or(time_of(event.position)),
        };
        entries.push(entry, Some(place.clone()), |out| parts.iter().flatten().for_each(|it| out.extend(it.as_bytes())));
        self.outbox.cursor.place = place.clone();
        if matches!(operation, Operation::Truncate | Operation::Describe) && event.position > self.looked {
            self.send(entries).await;
            self.look().await?;
        }
        Ok(())
    }
}
