//! What every source that reads a database does alike: a task that reads it, starts again after an outage, and says
//! how far it has come.

mod copy;
mod cursor;
mod entries;
mod outbox;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

pub use self::copy::{Piece, Range, Rows};
pub use self::cursor::{Cursor, Mark, Place};
pub use self::entries::{Entries, Rereader};
use self::outbox::Shared;
pub use self::outbox::{Hold, Outbox, load_catalog};
use super::{Event, Rationed, Source};
use crate::delta::Store;
use crate::format::{Pattern, Route};
use crate::meter::Meter;
use crate::model::{MessageId, OnDataLoss, Positions};
use crate::runtime::{Backoff, World};

const QUEUED_BATCHES: usize = 4;
/// Those, and what each reader and its socket hold.
const BUFFER_BYTES: usize = 10 << 20;

/// A database table's folder. `None` if it is not wanted.
pub type Folders = Arc<dyn Fn(&Route) -> Result<Option<String>> + Send + Sync>;

#[derive(Clone)]
pub struct Settings {
    pub pipeline: Arc<str>,
    pub folders: Folders,
    pub resync: Vec<Pattern>,
    /// A request to copy again is acted on once, and known by this.
    pub resync_id: i64,
    pub drains: bool,
    /// A few rows are read for `--dry-run`, and the database is left as it was found.
    pub is_sampling: bool,
    /// Every row is read once for `verify`, and the database is left as it was found.
    pub whole_read: Option<Arc<WholeRead>>,
    /// Some table has `--where`, `--transform` or `--hash`.
    pub has_rules: bool,
    /// Some table stores only the hashes of its documents' ids.
    pub hides_ids: bool,
    /// The path has placeholders.
    pub has_many_tables: bool,
    pub flush_interval: Duration,
    /// How much of a table one query copies.
    pub range_bytes: usize,
    pub on_data_loss: OnDataLoss,
    /// That of the table which holds the positions.
    pub store: Store,
    pub world: World,
    pub meter: Arc<Meter>,
}

impl Settings {
    pub const RANGE_BYTES: usize = 16 << 20;
    /// For following every table.
    pub fn new(pipeline: &str, store: Store, meter: Arc<Meter>) -> Self {
        Self {
            pipeline: pipeline.into(),
            folders: Arc::new(|route| Ok(route.full_name())),
            resync: Vec::new(),
            resync_id: 0,
            drains: false,
            is_sampling: false,
            whole_read: None,
            has_rules: false,
            hides_ids: false,
            has_many_tables: true,
            flush_interval: Duration::from_secs(60),
            range_bytes: Self::RANGE_BYTES,
            on_data_loss: OnDataLoss::Fail,
            world: store.world.clone(),
            store,
            meter,
        }
    }

    /// How long a position waits for a commit when no change comes with it.
    pub fn idle_period(&self) -> Duration {
        self.flush_interval.saturating_mul(5).min(Duration::from_secs(300))
    }

    pub fn look_period(&self) -> Duration {
        self.flush_interval.clamp(Duration::from_secs(1), Duration::from_secs(30))
    }

    pub fn readers(&self) -> usize {
        self.world.cores().clamp(2, 4)
    }

    pub fn is_resynced(&self, route: &Route) -> bool {
        self.resync.iter().any(|pattern| pattern.matches(route))
    }

    /// Fails unless the user has said to copy everything again, which is the only cure for a gap in the log.
    pub fn accept_loss(&self, what: &str, resyncs_all: bool) -> Result<()> {
        anyhow::ensure!(
            resyncs_all || self.on_data_loss == OnDataLoss::Continue,
            "{what}; run once with --resync '*', which copies every table again"
        );
        tracing::warn!("{what}; every table is copied again");
        Ok(())
    }
}

pub struct WholeRead {
    /// That of the mirror which the rows are compared with.
    pub mirror: Cursor,
    /// The rows hold every change before the first position, and none from the second on.
    span: Mutex<[i64; 2]>,
}

impl WholeRead {
    pub fn new(mirror: Cursor) -> Self {
        Self { mirror, span: Mutex::default() }
    }

    pub fn span(&self) -> [i64; 2] {
        *self.span.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_span(&self, span: [i64; 2]) {
        *self.span.lock().unwrap_or_else(PoisonError::into_inner) = span;
    }
}

/// A failure that may pass.
#[derive(Debug)]
pub struct Outage {
    pub words: String,
    /// No server has answered at all.
    pub is_unreachable: bool,
}

impl Outage {
    /// `None`, after a pause, if the failure may pass.
    pub async fn or_later<T>(outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if error.is::<Self>() => {
                tracing::warn!("{error:#}; trying again, and nothing is lost meanwhile");
                tokio::time::sleep(Duration::from_secs(1)).await;
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    pub fn error(words: impl Into<String>) -> anyhow::Error {
        Self { words: words.into(), is_unreachable: false }.into()
    }
}

impl std::fmt::Display for Outage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.words)
    }
}

impl std::error::Error for Outage {}

#[async_trait]
pub trait Database: Send + Sync {
    /// Its address, with no secret in it.
    fn name(&self) -> Arc<str>;

    fn settings(&self) -> &Settings;

    /// What it holds of the server's replies.
    fn buffer_bytes(&self) -> usize {
        0
    }

    async fn check(&self, cursor: &Cursor) -> Result<String>;

    /// False if no worker is reading on from this cursor, as far as the database can tell.
    async fn may_be_followed(&self, _: &Cursor) -> Result<bool> {
        Ok(true)
    }

    /// Goes on from the outbox's cursor, and returns once it has drained. It is called again after an [`Outage`].
    async fn read(&self, outbox: &mut Outbox) -> Result<()>;
}

pub struct Mirror {
    database: Arc<dyn Database>,
    shared: Arc<Shared>,
    stored: watch::Sender<i64>,
    events: Option<mpsc::Receiver<Result<Event>>>,
    task: JoinSet<()>,

    is_stopped: bool,
}

impl Mirror {
    pub fn new(database: Arc<dyn Database>) -> Self {
        let (shared, stored) = (Shared::new(&database.settings().meter), watch::Sender::new(0));
        Self { database, shared, stored, events: None, task: JoinSet::new(), is_stopped: false }
    }
}

async fn keep_reading(database: Arc<dyn Database>, mut outbox: Outbox) {
    let new_backoff = || Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
    let (mut backoff, warnings) = (new_backoff(), Rationed::default());
    loop {
        let before = outbox.cursor.clone();
        outbox.release().await;
        let error = match database.read(&mut outbox).await {
            Ok(()) => return,
            Err(error) => error,
        };
        outbox.fall_behind();
        if !error.downcast_ref::<Outage>().is_some_and(|outage| !outage.is_unreachable || outbox.has_connected()) {
            return outbox.fail(error).await;
        }
        warnings.warn(&format!("{error:#}; trying again, and nothing is lost meanwhile"));
        outbox.interrupt().await;
        if outbox.cursor.place != before.place {
            backoff = new_backoff();
        }
        backoff.wait(&database.settings().world).await;
    }
}

#[async_trait]
impl Source for Mirror {
    fn buffer_bytes(&self) -> usize {
        BUFFER_BYTES + self.database.buffer_bytes()
    }

    fn starts_over(&self, _: &Positions) -> bool {
        true
    }

    async fn seek(&mut self, positions: &Positions) -> Result<()> {
        self.task.shutdown().await;
        let settings = self.database.settings();
        let (cursor, (sender, events)) = (Cursor::of(positions, &settings.pipeline), mpsc::channel(QUEUED_BATCHES));
        self.shared.release().await;
        self.stored.send_replace(cursor.place.position);

        let outbox = Outbox::new(&*self.database, self.shared.clone(), (sender, self.stored.subscribe()), cursor);
        self.events = Some(events);
        if !self.is_stopped {
            self.task.spawn(keep_reading(self.database.clone(), outbox));
        }
        Ok(())
    }

    async fn next(&mut self) -> Result<Event> {
        let Some(events) = &mut self.events else { return Ok(Event::End) };
        match events.recv().await {
            Some(event) => event,
            None => match self.task.join_next().await {
                Some(Err(error)) if error.is_panic() => Err(error.into()),
                _ => Ok(Event::End),
            },
        }
    }

    fn committed(&mut self, _: Vec<MessageId>, positions: &Positions) {
        let position = Cursor::of(positions, &self.database.settings().pipeline).place.position;
        self.stored.send_if_modified(|known| std::mem::replace(known, position) != position);
    }

    async fn close(&mut self) -> Result<()> {
        self.task.shutdown().await;
        self.shared.release().await;
        Ok(())
    }

    fn stop(&mut self) {
        self.is_stopped = true;
        self.task.abort_all();
    }

    async fn check(&mut self, positions: &Positions) -> Result<String> {
        self.database.check(&Cursor::of(positions, &self.database.settings().pipeline)).await
    }
}
