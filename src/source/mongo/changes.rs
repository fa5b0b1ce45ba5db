//! A change stream: its events in order, each with its place.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bson::{Bson, Document, RawBsonRef, RawDocument, doc};
use bytes::Bytes;
use futures::StreamExt;
use mongodb::options::CursorType;
use mongodb::raw_batch_cursor::RawBatch;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::failure::{TOO_LARGE, code};
use super::server::{Facts, Server, cluster_time, position};
use crate::model::Timestamp;
use crate::source::database::{Outage, Place};

const EVENTS_A_REPLY: u32 = 2000;
/// Starts a token, ahead of its cluster time.
const TIME_MARK: u8 = 0x82;

/// The fields of an event that a mirror uses.
#[derive(Default)]
pub struct Event<'a> {
    pub token: &'a str,
    pub kind: &'a str,
    pub position: i64,
    /// Finer than the position's second.
    pub time: Option<Timestamp>,
    pub db: &'a str,
    pub collection: &'a str,
    pub to: Option<(&'a str, &'a str)>,
    pub uuid: Option<RawBsonRef<'a>>,
    pub key: Option<&'a RawDocument>,
    pub document: Option<&'a RawDocument>,
    pub description: Option<&'a RawDocument>,
}

impl<'a> Event<'a> {
    fn parse(event: &'a RawDocument) -> Result<Self, bson::error::Error> {
        let names = |space: &'a RawDocument| (space.get_str("db").unwrap_or(""), space.get_str("coll").unwrap_or(""));
        let mut read = Self::default();
        for field in event {
            let (name, value) = field?;
            match (name.as_str(), value) {
                ("_id", RawBsonRef::Document(id)) => read.token = id.get_str("_data")?,
                ("operationType", RawBsonRef::String(kind)) => read.kind = kind,
                ("clusterTime", RawBsonRef::Timestamp(time)) => read.position = position(time),
                ("wallTime", RawBsonRef::DateTime(time)) => {
                    read.time = Some(Timestamp(time.timestamp_millis().saturating_mul(1000)))
                }
                ("ns", RawBsonRef::Document(space)) => (read.db, read.collection) = names(space),
                ("to", RawBsonRef::Document(space)) => read.to = Some(names(space)),
                ("collectionUUID", uuid) => read.uuid = Some(uuid),
                ("documentKey", key) => read.key = key.as_document(),
                ("fullDocument", document) => read.document = document.as_document(),
                ("updateDescription", description) => read.description = description.as_document(),

                _ => {}
            }
        }
        Ok(read)
    }
}

fn token_bytes(token: &str) -> Result<Bytes> {
    let digit = |sign: u8| (sign as char).to_digit(16).map(|digit| digit as u8);
    let bytes = token.as_bytes().chunks(2).map(|pair| Some(digit(pair[0])? << 4 | digit(*pair.get(1)?)?));
    bytes.collect::<Option<Vec<_>>>().map(Bytes::from).context("a resume token is not hexadecimal")
}

/// A token without the document's key that ends it. What stays is its time, its version, its kind, its place in a
/// transaction, a flag and its collection's UUID.
fn without_key(token: &Bytes) -> Option<Bytes> {
    // A number's first byte tells its length.
    let past_number = |at: usize| match *token.get(at)? {
        0x29 => Some(at + 1),
        kind @ 0x2B..=0x32 => Some(at + 1 + usize::from(kind - 0x2A)),
        _ => None,
    };
    let flag = past_number(past_number(past_number(9)?)?).filter(|_| token[0] == TIME_MARK)?;
    let end = flag + if token.get(flag + 1..)?.starts_with(&[0x5A, 0x10, 0x04]) { 20 } else { 1 };
    (end <= token.len()).then(|| token.slice(..end))
}

fn token_document(token: &[u8]) -> Document {
    doc! {"_data": token.iter().map(|byte| format!("{byte:02x}")).collect::<String>()}
}

/// A place's `changes` are 1 if its token is an event's, and 0 if it only marks a time. DocumentDB's tokens do not
/// sort, so there they count the events that share the time.
pub struct Changes {
    server: Server,
    facts: Facts,
    filter: Option<Document>,
    wait: Duration,
    replies: mpsc::Receiver<mongodb::error::Result<RawBatch>>,
    task: JoinSet<()>,
    /// Of the last event that was given, or of the last reply's end.
    pub place: Place,

    /// The last event's token without its key, and how many events in a row have had that.
    run: (Bytes, u32),
    /// The token of the event that has closed the cursor.
    invalidated: Option<Document>,
    /// Set while events come with only their keys: the place  after which one was too large for a reply. The server's
    /// own splitting goes by top-level fields, and so cannot help an event whose only large field is its change.
    undescribed: Option<Place>,
}

impl Changes {
    /// The server answers at least once in each `wait`.
    pub async fn open(
        server: &Server,
        facts: &Facts,
        after: Place,
        filter: Option<Document>,
        wait: Duration,
    ) -> Result<Self> {
        let (server, facts, replies) = (server.clone(), facts.clone(), mpsc::channel(1).1);
        let (task, run, invalidated, undescribed) = Default::default();
        let mut changes =
            Self { server, facts, filter, wait, replies, task, place: after, run, invalidated, undescribed };
        changes.resume().await.map(|()| changes)
    }

    /// A token fails where a filter hides its event, and a time never does. What is read again is passed over.
    async fn resume(&mut self) -> Result<()> {
        self.start(match self.facts.is_documentdb && !self.place.token.is_empty() {
            true => ("resumeAfter", token_document(&self.place.token).into()),
            false => ("startAtOperationTime", cluster_time(self.place.position).into()),
        })
        .await
    }

    async fn start(&mut self, (option, start): (&str, Bson)) -> Result<()> {
        let (server, mut stage) = (self.server.clone(), doc! {option: start});
        match self.facts.is_documentdb {
            true => stage.insert("fullDocument", "updateLookup"),
            false => stage.insert("showExpandedEvents", true),
        };
        stage.extend(server.db.is_none().then(|| ("allChangesForCluster".to_owned(), true.into())));
        let filter = self.filter.iter().filter(|_| !self.facts.is_documentdb).map(|filter| doc! {"$match": filter});
        let unset = self.undescribed.as_ref().map(|_| doc! {"$project": {"updateDescription": 0, "fullDocument": 0}});

        let pipeline = Vec::from_iter([doc! {"$changeStream": stage}].into_iter().chain(filter).chain(unset));
        let database = server.client.database(server.db.as_deref().unwrap_or("admin"));
        let cursor =
            database.run_cursor_command(doc! {"aggregate": 1, "pipeline": pipeline, "cursor": {"batchSize": 0}});
        let cursor = cursor.selection_criteria(server.reads.clone()).cursor_type(CursorType::TailableAwait);
        let mut cursor =
            cursor.batch_size(EVENTS_A_REPLY).max_time(self.wait).batch().await.map_err(|it| server.explain(it))?;
        let (sender, replies) = mpsc::channel(1);
        (self.replies, self.task, self.run) = (replies, JoinSet::new(), Default::default());
        self.task.spawn(async move {
            while let Ok(room) = sender.reserve().await
                && let Some(reply) = cursor.next().await
            {
                room.send(reply);
            }
        });
        Ok(())
    }

    /// The last one's events must all have been taken.
    pub async fn reply(&mut self) -> Result<RawBatch> {
        // Starting again reads all of the place's time, so that must be past too.
        if self.undescribed.take_if(|from| self.place.position > from.position).is_some() {
            self.resume().await?;
        }
        loop {
            match (self.replies.recv().await, self.invalidated.take()) {
                (Some(Err(error)), _) if code(&error) == Some(TOO_LARGE) && self.undescribed.is_none() => {
                    self.undescribed = Some(self.place.clone());
                    self.resume().await?;
                }
                (Some(reply), _) => return reply.map_err(|error| self.server.explain(error)),
                (None, Some(token)) => self.start(("startAfter", token.into())).await?,
                (None, None) => return Err(Outage::error(format!("{} has closed the stream", self.server.name))),
            }
        }
    }

    /// Moves to an event's place, unless that is behind.
    pub fn take<'a>(&mut self, event: RawBsonRef<'a>) -> Result<Option<Event<'a>>> {
        let damaged = |error| anyhow!("{} sent an event that cannot be read: {error}", self.server.name);
        let event = Event::parse(event.as_document().context("an event is no document")?).map_err(damaged)?;
        if event.kind == "invalidate" {
            self.invalidated = Some(doc! {"_data": event.token});
            return Ok(None);
        }
        let is_counted = self.facts.is_documentdb && event.position == self.place.position;
        let changes = if is_counted { self.place.changes + 1 } else { 1 };
        let mut token = token_bytes(event.token)?;
        // A position must hold no id. Only events of different shards differ in nothing else, and those are counted.
        if let Some(start) = without_key(&token).filter(|_| !self.facts.is_documentdb) {
            self.run = (start.clone(), if self.run.0 == start { self.run.1 + 1 } else { 0 });
            token = [&start[..], &self.run.1.to_be_bytes()].concat().into();
        }
        let place = Place { position: event.position, changes, token };
        Ok((place > self.place).then(|| self.place = place).map(|()| event))
    }

    /// Moves past what the server has scanned for a reply whose events have all been taken. True if every event up to
    /// this position has been given.
    pub fn finish(&mut self, reply: &RawBatch, end: i64) -> Result<bool> {
        let cursor = reply.as_raw_document().get_document("cursor")?;
        // The first reply has no events, and `mongos` has none while it waits for a shard.
        let has_no_more = cursor.get_array("nextBatch").is_ok_and(|events| events.is_empty()) && !self.facts.is_sharded;
        let token = cursor.get_document("postBatchResumeToken").and_then(|token| token.get_str("_data"));
        let token = token.ok().map(token_bytes).transpose()?;
        if self.facts.is_documentdb {
            self.place.token = token.unwrap_or_else(|| self.place.token.clone());
            return Ok(self.place.position > end || has_no_more);
        }
        if let Some(token) = token
            && let Some((&[TIME_MARK, a, b, c, d, e, f, g, h], _)) = token.split_first_chunk()
        {
            let time =
                bson::Timestamp { time: u32::from_be_bytes([a, b, c, d]), increment: u32::from_be_bytes([e, f, g, h]) };
            let token = without_key(&token).unwrap_or(token);
            self.place = self.place.clone().max(Place { position: position(time), changes: 0, token });
        }
        Ok(self.place.position > end || (self.place.position == end && has_no_more))
    }

    /// Fails if the oplog does not reach back to the place.
    pub async fn probe(mut self) -> Result<()> {
        self.reply().await?;
        self.reply().await.map(drop)
    }

    /// Reads up to the position `end`, until `judge` has an answer.
    pub async fn search(mut self, end: i64, judge: impl Fn(&Event, &Place) -> Option<bool>) -> Result<bool> {
        loop {
            let reply = self.reply().await?;
            for event in reply.doc_slices()? {
                if let Some(answer) = self.take(event?)?.and_then(|event| judge(&event, &self.place)) {
                    return Ok(answer);
                }
            }
            if self.finish(&reply, end)? {
                return Ok(false);
            }
        }
    }
}
