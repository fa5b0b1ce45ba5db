//! The tables that a pipeline writes to.
//!
//! Reading resumes from the root's positions. With one table, that is the root. With many, the root
//! is a table of its own under their prefix, which is committed after all the others. So a table
//! that is new, or has long been idle, needs no position for its messages to be read again.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::Mutex;

use super::Config;
use super::lane::{Lane, Role};
use super::route::{Address, Template};
use crate::decode::change::Route;
use crate::record::Positions;
use crate::source::Source;
use crate::table::{DeadLetters, Pool, Store, Table};

/// How many tables are opened, prepared or committed at a time.
pub const PARALLEL_TABLES: usize = 8;

pub struct Tables {
    pub(super) root: Lane,
    /// By their folders under the prefix.
    pub(super) routed: BTreeMap<String, Lane>,
    pub(super) routes: Option<(Store, Template)>,
    pub(super) letters: Mutex<DeadLetters>,
    pub(super) pool: Arc<Pool>,
    /// The root's entries for the tables that it had none for in format 1. They go into its next commit.
    pub(super) unrecorded: Positions,
    address: Address,
    letters_store: Store,
    config: Arc<Config>,
}

impl Tables {
    /// `store` is that of the address's location.
    pub async fn open(address: &Address, store: Store, dead_letters: Option<Store>, config: Config) -> Result<Self> {
        let (root, mut letters) = address.root(&store, dead_letters.clone())?;
        let (mut table, role) =
            (Table::open_to_write(root).await?, if address.template.is_some() { Role::Root } else { Role::Only });
        table.look_for_other_engines().await?;
        letters.on_data_loss = config.on_data_loss;
        if dead_letters.is_some() {
            letters.check().await?;
        }
        let pool = Pool::new(config.memory.key_index());
        let mut tables = Self {
            root: Lane::new(table, role, Arc::new(config.clone()), &pool),
            routed: BTreeMap::new(),
            unrecorded: Positions::new(),
            address: address.clone(),
            routes: address.template.clone().map(|template| (store, template)),
            letters_store: letters.store().clone(),
            letters: Mutex::new(letters),
            pool,
            config: Arc::new(config),
        };
        tables.share_memory();
        if tables.root().definition().is_some_and(|root| root.is_in_format_1()) {
            tables.unrecorded = tables.entries_of_all().await?;
        }
        Ok(tables)
    }

    async fn entries_of_all(&self) -> Result<Positions> {
        let Some((prefix, _)) = &self.routes else { return Ok(Positions::new()) };
        let entry = async |folder: String| {
            let mut lane =
                Lane::new(Table::open(prefix.child(&folder)?).await?, Role::Routed, self.config.clone(), &self.pool);
            lane.folder = Some(folder.into());
            anyhow::Ok(lane.entry_in_root())
        };
        stream::iter(self.address.discover(prefix).await?).map(entry).buffered(PARALLEL_TABLES).try_concat().await
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.config
    }

    /// Has the options follow what the one table has recorded of its key, as a redrive must.
    pub fn adopt_keying(&mut self) {
        if let Some(definition) = self.root.table.definition() {
            let mut config = Config::clone(&self.config);
            Arc::make_mut(&mut config.decode).adopt(&definition.keying);
            self.config = Arc::new(config);
            self.root.config = self.config.clone();
        }
    }

    pub fn root(&self) -> &Table {
        &self.root.table
    }

    /// The tables that have had changes, if the path feeds many.
    pub fn routed(&self) -> impl Iterator<Item = &Table> {
        self.routed.values().map(|lane| &lane.table).filter(|table| table.version().is_some())
    }

    pub fn dead_letters(&self) -> &Store {
        &self.letters_store
    }

    /// The place that all of the tables are at or under.
    pub fn place(&self) -> &Store {
        self.routes.as_ref().map_or(self.root.table.store(), |(prefix, _)| prefix)
    }

    pub(super) fn lanes(&mut self) -> impl Iterator<Item = &mut Lane> {
        self.routed.values_mut().chain([&mut self.root])
    }

    fn share_memory(&mut self) {
        let (count, memory, on_data_loss) = (self.routed.len() + 1, self.config.memory, self.config.on_data_loss);
        for lane in self.lanes() {
            lane.table.remember_messages(memory.message_ids() / count, on_data_loss);
            lane.table.remember_entries(memory.log_entries() / count);
        }
    }

    /// Opens those of the folders that are not open yet.
    pub(super) async fn open_routed(
        &mut self,
        folders: impl Iterator<Item = (String, Option<Arc<Route>>)>,
        source: &dyn Source,
    ) -> Result<()> {
        let (Some((prefix, _)), this) = (&self.routes, &*self) else { return Ok(()) };
        let open = async |(folder, route): (String, Option<Arc<Route>>)| {
            let mut table = Table::open_to_write(prefix.child(&folder)?).await?;
            table.look_for_other_engines().await?;
            let own = route.and_then(|route| this.config.selection.settings_of(&route));
            let config = own.map_or_else(
                || this.config.clone(),
                |own| Arc::new(Config { memory: this.config.memory, ..own.clone() }),
            );
            let mut lane = Lane::new(table, Role::Routed, config, &this.pool);
            lane.folder = Some(folder.as_str().into());
            lane.align(source, &this.root.seen).await?;
            this.letters.lock().await.publish(&lane.table).await?;
            lane.announce_upkeep();
            anyhow::Ok((folder, lane))
        };
        let unopened = stream::iter(folders.filter(|(folder, _)| !this.routed.contains_key(folder)));
        let opened: Vec<_> = unopened.map(open).buffered(PARALLEL_TABLES).try_collect().await?;
        self.routed.extend(opened);
        self.share_memory();
        Ok(())
    }

    /// Opens every table that there is under the prefix.
    pub(super) async fn discover(&mut self, source: &dyn Source) -> Result<()> {
        let folders = self.address.discover(self.place()).await?;
        self.open_routed(folders.into_iter().map(|folder| (folder, None)), source).await
    }

    /// Publishes the dead letters that any writer has decided and left.
    pub(super) async fn publish(&mut self) -> Result<()> {
        for lane in self.routed.values().chain([&self.root]) {
            self.letters.get_mut().publish(&lane.table).await?;
        }
        Ok(())
    }

    pub(super) fn warn_of_trino(&mut self) {
        for lane in self.routed.values_mut().chain([&mut self.root]) {
            lane.warn_of_trino(&self.letters_store);
        }
    }

    /// Takes up from what the tables say.
    pub(super) async fn align(&mut self, source: &dyn Source) -> Result<()> {
        self.publish().await?;
        self.root.seen = self.root.table.positions().clone();
        for lane in self.routed.values_mut() {
            lane.align(source, &self.root.seen).await?;
        }
        Ok(())
    }
}
