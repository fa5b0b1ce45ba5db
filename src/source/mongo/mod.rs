//! Mirrors MongoDB: follows its change stream, and takes turns at that with copying the collections that are due.

mod changes;
mod copy;
mod failure;
mod server;
mod setup;
mod stream;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use self::failure::RolledOff;
use self::server::{Facts, Server};
use super::database::{Cursor, Database, Outbox, Settings};
use crate::format::{DOCUMENT_ID, Route};
use crate::model::{Engine, Relation};

/// Two replies of the greatest size.
const REPLY_BYTES: usize = 32 << 20;

/// A stored format; see docs/internals/format.md.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct State {
    db: Option<String>,
    replica_set: Option<String>,
    /// The last request to copy again that was acted on.
    resync_id: i64,
    /// A mark counts them from 1. None is ever taken out.
    tables: Vec<Collection>,
    /// The wanted collections that are not mirrored, each with the reason.
    left_out: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Collection {
    db: String,
    name: String,
    /// `None` once it has been dropped.
    uuid: Option<String>,
    is_capped: bool,
    copy: Progress,
    /// Its copy holds the changes before this, and some of those before `until`.
    since: i64,
    until: i64,
    #[serde(default, skip_serializing_if = "copy::Plan::is_unstored")]
    plan: Option<copy::Plan>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Progress {
    #[default]
    Due,
    /// This many of its ranges have landed.
    Begun(u32),
    Done,
    /// It is no longer wanted, and is copied again if it ever is.
    Unwanted,
}

fn route(db: &str, name: &str) -> Route {
    Route { db: Some(db.to_owned()), table: Some(name.to_owned()), ..Route::default() }
}

impl Collection {
    fn relation(&self, facts: &Facts) -> Relation {
        Relation {
            engine: Engine::Mongo,
            db: self.db.clone(),
            schema: None,
            table: self.name.clone(),
            id: 0,
            fields: Vec::new(),
            key: vec![DOCUMENT_ID.to_owned()],
            has_old_rows: false,
            is_sharded: facts.is_sharded,
            seen: (0, 0),
        }
    }

    fn is_being_copied(&self) -> bool {
        matches!(self.copy, Progress::Due | Progress::Begun(_))
    }

    fn copy_again(&mut self) {
        (self.copy, self.plan) = (Progress::Due, None);
    }
}

pub struct Mongo {
    server: Server,
    settings: Settings,
    /// Where the oplog ended when draining began.
    end: OnceLock<i64>,
}

/// The work between two outages.
struct Session<'a> {
    source: &'a Mongo,
    facts: Facts,
    outbox: &'a mut Outbox,
    state: State,
    /// As the cursor names it.
    saved: State,
    /// One for each of the state's collections.
    relations: Vec<Arc<Relation>>,
    /// The collections that are not wanted.
    hidden: Vec<(String, String)>,
    /// The state has every wanted collection that was there at this position.
    looked: i64,
    window: Option<Duration>,
}

impl Mongo {
    pub async fn new(url: &str, settings: Settings) -> Result<Self> {
        Ok(Self { server: Server::new(url).await?, settings, end: OnceLock::new() })
    }
}

#[async_trait]
impl Database for Mongo {
    fn name(&self) -> Arc<str> {
        self.server.name.clone()
    }

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn buffer_bytes(&self) -> usize {
        REPLY_BYTES.min(self.settings.range_bytes * 2)
    }

    async fn check(&self, cursor: &Cursor) -> Result<String> {
        self.check_all(cursor).await
    }

    async fn read(&self, outbox: &mut Outbox) -> Result<()> {
        if self.settings.is_sampling {
            return self.sample(outbox).await;
        }
        if let Some(read) = &self.settings.whole_read {
            return self.read_whole(read, outbox).await;
        }
        let mut session = Session::start(self, outbox).await?;
        match session.run().await {
            // Starting again finds the same, and says what to do about it.
            Err(error) if error.is::<RolledOff>() => match session.outbox.realign().await {},
            outcome => outcome,
        }
    }
}

impl Session<'_> {
    fn has_copies(&self) -> bool {
        self.state.tables.iter().any(Collection::is_being_copied)
    }

    /// The oplog need not outlast a copy, since the stream catches up after each of its turns.
    async fn run(&mut self) -> Result<()> {
        let end = self.source.end.get().copied().unwrap_or(i64::MAX);
        loop {
            if self.has_copies() {
                self.copy().await?;
            }
            if self.has_copies() {
                self.stream(self.source.server.now().await?).await?;
                continue;
            }
            // A copy's rows are of different times, and agree with each other only once the stream has passed them all.
            let copied = self.state.tables.iter().map(|collection| collection.until - 1).fold(end, i64::max);
            if self.stream(copied).await? && !self.has_copies() {
                return Ok(());
            }
        }
    }
}
