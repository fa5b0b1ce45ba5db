//! Mirrors PostgreSQL: copies each table under a snapshot, and follows the log from there.

mod address;
pub mod catalog;
mod client;
mod connect;
mod copy;
pub mod failure;
mod look;
mod mirrored;
mod replication;
pub mod server;
mod setup;
mod snapshot;
mod stream;
mod tls;
mod types;
mod wire;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, RwLock};

use anyhow::Result;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use self::address::Address;
use self::catalog::Catalog;
pub use self::client::Hosts;
pub use self::connect::Iam;
use self::mirrored::{Mirrored, Progress};
use self::server::{Connection, Server};
use super::database::{Cursor, Database, Outbox, Settings, load_catalog};
use crate::model::Relation;

/// The slot and the publication to use.
#[derive(Clone, Default)]
pub struct Names {
    /// For each that the user has not named.
    pub usual: String,
    pub slot: Option<String>,
    pub publication: Option<String>,
}

/// A stored format; see docs/internals/format.md.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct State {
    db: String,
    system: String,
    timeline: u32,
    slot: String,
    made_slot: bool,
    publication: String,
    made_publication: bool,
    publication_id: u32,
    /// The last request to copy again that was acted on.
    resync_id: i64,
    /// By their ids.
    tables: Vec<Mirrored>,
    /// The wanted tables that are not mirrored, each with the reason.
    left_out: BTreeMap<String, String>,
}

pub struct Postgres {
    server: Arc<dyn Server>,
    name: Arc<str>,
    db: String,
    names: Names,
    settings: Settings,
    /// Where the log ended when draining began.
    end: OnceLock<i64>,
}

/// One connection's work.
struct Session<'a> {
    source: &'a Postgres,
    connection: Arc<dyn Connection>,
    outbox: &'a mut Outbox,
    state: State,
    /// As the cursor names it.
    saved: State,
    catalog: Catalog,
    /// Each mirrored table's, by its id.
    relations: BTreeMap<u32, Arc<Relation>>,
    /// For reading rows again.
    tables: Arc<RwLock<Vec<catalog::Table>>>,
    /// How often in a row each table's changes have not matched its columns.
    mismatches: BTreeMap<u32, u8>,
}

impl Postgres {
    pub fn new(server: Arc<dyn Server>, name: String, db: String, names: Names, settings: Settings) -> Self {
        Self { server, name: name.into(), db, names, settings, end: OnceLock::new() }
    }
}

#[async_trait]
impl Database for Postgres {
    fn name(&self) -> Arc<str> {
        self.name.clone()
    }

    fn settings(&self) -> &Settings {
        &self.settings
    }

    async fn check(&self, cursor: &Cursor) -> Result<String> {
        self.check_all(cursor).await
    }

    async fn may_be_followed(&self, cursor: &Cursor) -> Result<bool> {
        let Some(State { slot, .. }) = load_catalog(&self.settings.store, cursor).await? else { return Ok(true) };
        Ok(self.server.connect().await?.slot(&slot).await?.is_some_and(|slot| slot.is_active))
    }

    async fn read(&self, outbox: &mut Outbox) -> Result<()> {
        let connection = self.server.connect().await?;
        if self.settings.is_sampling {
            return self.sample(&*connection, outbox).await;
        }
        if let Some(read) = &self.settings.whole_read {
            return self.read_whole(&*connection, read, outbox).await;
        }
        let mut session = Session::start(self, connection, outbox).await?;
        loop {
            if session.has_copies() {
                session.copy().await?;
            } else if session.stream().await? {
                return Ok(());
            }
        }
    }
}

impl Session<'_> {
    fn has_copies(&self) -> bool {
        self.outbox.cursor.place.position == 0 || self.state.tables.iter().any(|table| table.copy != Progress::Done)
    }
}
