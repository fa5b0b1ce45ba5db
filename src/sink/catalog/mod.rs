//! `--catalog`: registers each table, beside the pipeline and never in its way.

mod glue;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::task::JoinSet;
use xxhash_rust::xxh3::xxh3_64;

pub use self::glue::Glue;
use self::glue::Registered;
use super::history::History;
use super::route::Address;
use super::tables::Tables;
use super::writer::Role;
use crate::delta::{Definition, Store, Table};
use crate::runtime::Backoff;

const MOST_NAME_BYTES: usize = 200;

/// A name that Athena takes, and a second one that no other folder has, for when the first is taken.
pub fn table_name(words: &[String], folder: &str) -> [String; 2] {
    let joined = words.join("_").to_lowercase();
    let plain: String =
        joined.chars().map(|it| if it.is_ascii_alphanumeric() { it } else { '_' }).take(MOST_NAME_BYTES).collect();
    let unique = format!("{}_{:08x}", plain.trim_matches('_'), xxh3_64(folder.as_bytes()) as u32);
    let unique = if unique.starts_with('_') { format!("t{unique}") } else { unique };
    [if joined.is_ascii() { plain } else { unique.clone() }, unique]
}

/// An entry's name, and the other place that it points to.
#[derive(Debug)]
struct Taken(String, String);

impl std::fmt::Display for Taken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} points to {:?}; delete that entry, or give --catalog another database", self.0, self.1)
    }
}

impl std::error::Error for Taken {}

#[derive(Clone)]
struct Entry {
    names: [String; 2],
    definition: Arc<Definition>,
    is_registered: bool,
}

struct Shared {
    glue: Glue,
    address: Address,
    place: Store,
    /// By the tables' places.
    entries: Mutex<BTreeMap<String, Entry>>,
    /// The tables that this run has not opened have been looked for.
    has_discovered: tokio::sync::OnceCell<()>,
}

pub struct Catalog {
    shared: Arc<Shared>,
    task: JoinSet<()>,
}

impl Shared {
    fn entries(&self) -> MutexGuard<'_, BTreeMap<String, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What is known `overrules` what has been found by looking.
    fn want(&self, folder: Option<&str>, table: &Table, suffix: Option<&str>, overrules: bool) {
        let (Some(definition), place, mut entries) = (table.layout(), table.store().identity(), self.entries()) else {
            return;
        };
        let is_known = |known: &Entry| {
            !overrules || Arc::ptr_eq(&known.definition, definition) || known.definition.columns == definition.columns
        };
        if !entries.get(place).is_some_and(is_known) {
            let values =
                self.address.template.as_ref().zip(folder).and_then(|(template, folder)| template.values(folder));
            let mut words =
                values.unwrap_or_else(|| Vec::from_iter(self.place.identity().rsplit('/').next().map(str::to_owned)));
            words.extend(suffix.map(str::to_owned));
            let names = table_name(&words, &format!("{}{}", folder.unwrap_or(place), suffix.unwrap_or_default()));
            entries.insert(place.to_owned(), Entry { names, definition: definition.clone(), is_registered: false });
        }
    }

    /// A writer may have died between a table's last commit and its entry.
    async fn discover(&self) -> Result<()> {
        for folder in self.address.discover(&self.place).await? {
            let store = self.place.child(&folder)?;
            if !self.entries().contains_key(store.identity()) {
                let table = Table::open(store).await?;
                if !table.definition().is_some_and(|it| History::is_one(it)) {
                    self.want(Some(&folder), &table, None, false);
                }
            }
        }
        Ok(())
    }

    async fn register(&self, place: &str, Entry { names, definition, .. }: &Entry) -> Result<()> {
        let (glue, columns) = (&self.glue, &definition.columns);
        let Registered::Taken(other) = glue.register(&names[0], place, columns).await? else { return Ok(()) };
        let is_under_place = other.starts_with(&format!("{}/", self.place.identity()));
        let is_sibling = self.address.template.is_some() && (is_under_place || self.entries().contains_key(&other));
        if !is_sibling || matches!(glue.register(&names[1], place, columns).await?, Registered::Taken(_)) {
            bail!(Taken(format!("{}.{}", glue.database, names[0]), other));
        }
        tracing::warn!(
            "{place} is registered as {}.{}, since {other} has the name {}",
            glue.database,
            names[1],
            names[0]
        );
        Ok(())
    }

    /// One table's failure does not hold up the others.
    async fn register_all(&self) -> Result<()> {
        self.has_discovered.get_or_try_init(|| self.discover()).await?;
        let (mut outcome, mut failures) = (Ok(()), 0);
        let due = Vec::from_iter(
            self.entries().iter().filter(|(_, it)| !it.is_registered).map(|(place, it)| (place.clone(), it.clone())),
        );
        for (place, entry) in due {
            match self.register(&place, &entry).await.with_context(|| format!("cannot register {place} in Glue")) {
                Ok(()) => {
                    let mut entries = self.entries();
                    let same = entries.get_mut(&place).filter(|now| Arc::ptr_eq(&now.definition, &entry.definition));
                    same.into_iter().for_each(|now| now.is_registered = true);
                }
                Err(error) => {
                    failures += usize::from(!error.is::<Taken>());
                    outcome = outcome.and(Err(error));
                }
            }
            if failures > 2 {
                break;
            }
        }
        outcome
    }

    fn is_done(&self) -> bool {
        self.has_discovered.initialized() && self.entries().values().all(|entry| entry.is_registered)
    }
}

impl Catalog {
    pub fn new(glue: Glue, tables: &Tables) -> Self {
        let (address, place, (entries, has_discovered)) =
            (tables.address().clone(), tables.place().clone(), Default::default());
        Self { shared: Arc::new(Shared { glue, address, place, entries, has_discovered }), task: JoinSet::new() }
    }

    pub async fn check(&self) -> Result<String> {
        self.shared
            .glue
            .check()
            .await
            .map(|()| format!("catalog: Glue answers for the database {}", self.shared.glue.database))
    }

    fn note(&self, tables: &Tables) {
        for writer in tables.routed.values().chain([&tables.root]).filter(|writer| writer.role != Role::Root) {
            let folder = writer.folder.as_deref();
            self.shared.want(folder, &writer.table, None, true);
            writer
                .history
                .iter()
                .chain(&writer.last_history)
                .for_each(|it| self.shared.want(folder, &it.table, Some("history"), true));
        }
    }

    /// Starts on the tables that are new or have other columns, and keeps at it through an outage.
    pub fn attend(&mut self, tables: &Tables) {
        self.note(tables);
        while self.task.try_join_next().is_some() {}
        if self.task.is_empty() && !self.shared.is_done() {
            let shared = self.shared.clone();
            self.task.spawn(async move {
                let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(300));
                while !shared.is_done() {
                    if let Err(error) = shared.register_all().await {
                        tracing::warn!("{error:#}; trying again, and the data lands meanwhile");
                        backoff.wait(&shared.place.world).await;
                    }
                }
            });
        }
    }

    /// Registers what is left, with this many attempts.
    pub async fn finish(&mut self, tables: &Tables, attempts: usize) -> Result<()> {
        self.task.shutdown().await;
        self.note(tables);
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(4));
        for _ in 1..attempts {
            match self.shared.register_all().await {
                Ok(()) => return Ok(()),
                Err(error) if error.is::<Taken>() => break,
                Err(_) => backoff.wait(&self.shared.place.world).await,
            }
        }
        self.shared.register_all().await.context("the data has landed, and the next run tries the catalog again")
    }
}
