//! What a mirror asks of PostgreSQL. Behind it are `client.rs` and the simulation's model.

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use serde::Deserialize;
use tokio::sync::watch;

use super::catalog::{Catalog, Leaf, Table};
use crate::model::KeyValues;
use crate::source::database::{Hold, Rows};

#[async_trait]
pub trait Server: Send + Sync {
    async fn connect(&self) -> Result<Arc<dyn Connection>>;
}

/// The settings and rights that a mirror needs.
#[derive(Clone, Deserialize)]
pub struct Facts {
    pub version: u32,
    pub user: String,
    pub wal_level: String,
    pub is_rds: bool,
    pub uses_iam_for_replication: Option<bool>,
    pub may_replicate: bool,
    pub may_create: bool,
    pub is_standby: bool,
    pub free_slots: i64,
    pub senders: i64,
}

pub struct Identity {
    pub system: String,
    pub timeline: u32,
    /// Where its log ends.
    pub end: i64,
}

#[derive(Clone, Deserialize)]
pub struct Slot {
    /// It is of this database, and decodes with `pgoutput`.
    pub is_usable: bool,
    pub is_lost: bool,
    pub is_active: bool,
    /// `None` while it is being made.
    pub confirmed: Option<i64>,
    pub retained_bytes: Option<i64>,
    /// How much more may be written before it is lost. `None` if there is no limit.
    pub safe_bytes: Option<i64>,
}

#[async_trait]
pub trait Connection: Send + Sync {
    async fn facts(&self) -> Result<Facts>;

    async fn identity(&self) -> Result<Identity>;

    /// Where the `current` timeline left an earlier one. `None` if it does not come from that.
    async fn fork(&self, current: u32, earlier: u32) -> Result<Option<i64>>;

    /// Takes a lock that is held until the connection ends. False if another has it.
    async fn try_lock(&self, name: &str) -> Result<bool>;

    /// How far its log can be read now.
    async fn flushed(&self) -> Result<i64>;
    /// A position that is past every transaction which has been committed.
    async fn end(&self) -> Result<i64>;

    async fn slot(&self, name: &str) -> Result<Option<Slot>>;

    async fn create_slot(&self, name: &str) -> Result<()>;

    async fn drop_slot(&self, name: &str) -> Result<()>;

    async fn catalog(&self, publication: &str) -> Result<Catalog>;

    async fn create_publication(&self, name: &str) -> Result<()>;

    async fn drop_publication(&self, name: &str) -> Result<()>;

    /// Adds a table, or takes it out. False if it is locked or gone.
    async fn publish(&self, publication: &str, table: &Table, is_wanted: bool) -> Result<bool>;

    /// Whether a partition had no rows when it was attached.
    async fn came_empty(&self, leaf: &Leaf) -> Result<bool>;

    /// Only an `exact` one has a point in the log, for which it needs a slot and waits for open writers.
    async fn snapshot(&self, is_exact: bool) -> Result<Box<dyn Snapshot>>;

    async fn stream(
        &self,
        slot_and_publication: (&str, &str),
        from: i64,
        stored: watch::Receiver<i64>,
    ) -> Result<(Box<dyn Stream>, Box<dyn Hold>)>;
}

/// Some of a table's rows.
pub enum Choice {
    /// Those in a leaf's blocks from the first up to the second, or to its end.
    Blocks(Leaf, u32, Option<u32>),
    /// By the indices of their key's columns.
    Keys(Vec<usize>, Vec<KeyValues>),
    First(usize),
}

#[async_trait]
pub trait Snapshot: Send + Sync {
    /// It holds the transactions that committed before this.
    fn point(&self) -> i64;

    /// How many blocks each has.
    async fn blocks(&self, leaves: &[u32]) -> Result<Vec<u32>>;

    /// Fails with [`Changed`](super::failure::Changed) unless the table is still as given.
    fn read<'a>(&'a self, table: &'a Table, choice: Choice) -> BoxStream<'a, Result<Rows>>;
}

pub enum Frame {
    Message(Bytes),
    /// All that committed before this position has been sent.
    Keepalive(i64),
}

#[async_trait]
pub trait Stream: Send {
    /// The next frame, if it has come.
    fn ready(&mut self) -> Result<Option<Frame>>;

    /// For when none is ready. Dropping the future loses nothing.
    async fn wait(&mut self) -> Result<()>;
}
