//! Where a database's reader puts its batches, and keeps its cursor and its catalog.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, watch};

use super::entries::Sender;
use super::{Cursor, Database, Entries, Rereader, Settings};
use crate::delta::{Store, catalog_path};
use crate::meter::{Backlog, Meter};
use crate::model::Timestamp;
use crate::source::Event;

/// A connection that outlives its reader, since the server must still hear of the last commit.
#[async_trait]
pub trait Hold: Send {
    async fn release(self: Box<Self>);
}

/// What lasts when the reader is started again.
pub(super) struct Shared {
    hold: Mutex<Option<Box<dyn Hold>>>,
    has_connected: AtomicBool,
    /// The time of what was last read, or the greatest number while nothing waits to be.
    behind_since: AtomicI64,
    warned: Mutex<BTreeSet<String>>,
    /// The cursor that has seemed to be past a gap.
    doubted: Mutex<Option<Cursor>>,
}

impl Shared {
    pub fn new(meter: &Meter) -> Arc<Self> {
        let (hold, has_connected, warned, doubted) = Default::default();
        let shared = Arc::new(Self { hold, has_connected, behind_since: i64::MAX.into(), warned, doubted });
        let watched = Arc::downgrade(&shared);
        meter.watch(move |now| {
            let since = watched.upgrade().map_or(now, |shared| Timestamp(shared.behind_since.load(Relaxed)).min(now));
            Backlog { fetch_lag: now.since(since), ..Backlog::default() }
        });
        shared
    }

    pub async fn release(&self) {
        let hold = self.hold.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(hold) = hold {
            hold.release().await;
        }
    }
}

pub struct Outbox {
    /// As it will be with the next batch.
    pub cursor: Cursor,
    /// As it was with the last.
    sent: Cursor,
    /// The position that the tables hold.
    pub stored: watch::Receiver<i64>,

    pub settings: Settings,
    sender: Sender,
    events: mpsc::Sender<Result<Event>>,
    shared: Arc<Shared>,
    /// Something has been sent since the last barrier.
    is_dirty: bool,
    is_in_transaction: bool,
}

/// What a source has stored of its database's tables. `None` before its first commit.
pub async fn load_catalog<T: DeserializeOwned>(store: &Store, cursor: &Cursor) -> Result<Option<T>> {
    if cursor.catalog == 0 {
        return Ok(None);
    }
    let path = catalog_path(cursor.catalog);
    let bytes = store.read(&path).await?;
    let catalog = || anyhow::Ok(serde_json::from_slice(&zstd::decode_all(&bytes[..])?)?);
    catalog().map(Some).with_context(|| {
        format!(
            "{}/{path} is damaged, or is of another kind of database; restore it, or use another --name",
            store.name()
        )
    })
}

impl Outbox {
    pub(super) fn new(
        database: &dyn Database,
        shared: Arc<Shared>,
        (events, stored): (mpsc::Sender<Result<Event>>, watch::Receiver<i64>),
        cursor: Cursor,
    ) -> Self {
        let settings = database.settings().clone();
        let sender = Sender { source: database.name(), pipeline: settings.pipeline.clone(), rereader: None };
        let (sent, is_dirty, is_in_transaction) = (cursor.clone(), false, false);
        Self { cursor, sent, stored, settings, sender, events, shared, is_dirty, is_in_transaction }
    }

    /// The server has answered, and this is how to ask it for rows.
    pub fn connected(&mut self, rereader: Rereader) {
        self.shared.has_connected.store(true, Relaxed);
        self.sender.rereader = Some(rereader);
    }

    pub(super) fn has_connected(&self) -> bool {
        self.shared.has_connected.load(Relaxed)
    }

    pub fn sent(&self) -> &Cursor {
        &self.sent
    }

    /// Whether the last batch has ended inside a transaction.
    pub fn is_in_transaction(&self) -> bool {
        self.is_in_transaction
    }

    async fn emit(&mut self, event: Result<Event>) {
        if self.events.send(event).await.is_err() {
            std::future::pending().await
        }
    }

    /// Sends them with the cursor.
    pub async fn send(&mut self, entries: Entries) {
        self.is_in_transaction = entries.is_in_transaction;
        let before = std::mem::replace(&mut self.sent, self.cursor.clone());
        let batch = entries.into_batch(self.sender.clone(), before, self.cursor.positions(&self.sender.pipeline));
        self.is_dirty = true;
        self.emit(Ok(Event::Batch(batch))).await;
    }

    /// As [`Self::send`], for what is not from the log.
    pub async fn send_copied(&mut self, entries: Entries) {
        self.cursor.copied_bytes += entries.bytes() as i64;
        self.send(entries).await;
    }

    /// What has been sent is committed before anything that follows.
    pub async fn barrier(&mut self) {
        if std::mem::take(&mut self.is_dirty) {
            self.emit(Ok(Event::Flush)).await;
        }
    }

    /// Reading has broken off. What was not sent is read again, and no flush waits for the rest of a transaction.
    pub(super) async fn interrupt(&mut self) {
        self.cursor = self.sent.clone();
        if self.is_in_transaction {
            self.barrier().await;
        }
    }

    /// Has the reader started again from what the tables say now.
    pub async fn realign(&mut self) -> std::convert::Infallible {
        self.emit(Ok(Event::Realign)).await;
        std::future::pending().await
    }

    /// For when the log seems not to go on from the cursor. Another worker may only have moved on, so this returns
    /// only once the tables have been read again since, and have had the same cursor.
    pub async fn make_sure_of_cursor(&mut self) {
        let doubted = self.shared.doubted.lock().unwrap_or_else(PoisonError::into_inner).replace(self.cursor.clone());
        if doubted.as_ref() != Some(&self.cursor) {
            match self.realign().await {}
        }
    }

    pub(super) async fn fail(&mut self, error: anyhow::Error) {
        self.emit(Err(error)).await;
    }

    /// Never 0.
    pub fn new_id(&self) -> i64 {
        (self.settings.world.random() >> 1 | 1) as i64
    }

    /// Stores the catalog, which counts from the next batch on.
    pub async fn save(&mut self, catalog: &impl Serialize) -> Result<()> {
        let (id, bytes) = (self.new_id(), zstd::encode_all(&serde_json::to_vec(catalog)?[..], 0)?);
        self.settings.store.put(&catalog_path(id), bytes.into()).await?;
        self.cursor.catalog = id;
        Ok(())
    }

    pub fn hold(&self, hold: Box<dyn Hold>) {
        *self.shared.hold.lock().unwrap_or_else(PoisonError::into_inner) = Some(hold);
    }

    pub async fn release(&self) {
        self.shared.release().await;
    }

    /// More may wait in the database, from the cursor's time on.
    pub fn fall_behind(&self) {
        let now = self.settings.world.now();
        let since = Some(self.cursor.time).filter(|time| time.0 > 0).unwrap_or(now);
        self.shared.behind_since.store(since.0, Relaxed);
    }

    pub fn catch_up(&self) {
        self.shared.behind_since.store(i64::MAX, Relaxed);
    }

    pub fn warn_once(&self, words: String) {
        if self.shared.warned.lock().unwrap_or_else(PoisonError::into_inner).insert(words.clone()) {
            tracing::warn!("{words}");
        }
    }
}
