//! The tables that a pipeline writes to: one, or many under a prefix with a root that holds their positions.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::Mutex;

use super::budgets::Budgets;
use super::letters::DeadLetters;
use super::options::TableOptions;
use super::positions::PositionCheck;
use super::route::{Address, Template};
use super::writer::{Role, TableWriter};
use crate::delta::{Definition, Store, Table, probe};
use crate::meter::Meter;
use crate::model::{OnDataLoss, Positions};
use crate::runtime::Permit;
use crate::schema::Target;

/// How many tables are opened, staged or committed at a time.
pub const PARALLEL_TABLES: usize = 128;

pub struct Tables {
    pub(super) root: TableWriter,
    /// By their folders under the prefix.
    pub(super) routed: BTreeMap<String, TableWriter>,
    prefix: Option<Store>,
    pub(super) letters: Mutex<DeadLetters>,
    pub(super) budgets: Budgets,
    /// For the ids and log entries that the tables keep in memory.
    _caches: Permit,
    /// The root's entries for the tables that it had none for in format 1. They go into its next commit.
    pub(super) unrecorded: Positions,
    address: Address,
    letters_store: Store,
}

impl Tables {
    /// `store` is that of the address's location.
    pub async fn open(
        address: &Address,
        store: Store,
        dead_letters: Option<Store>,
        options: TableOptions,
        budgets: Budgets,
    ) -> Result<Self> {
        let (root, mut letters) = address.root(&store, dead_letters.clone())?;
        let (mut table, role) =
            (Table::open_to_write(root).await?, if address.template.is_some() { Role::Root } else { Role::Only });
        table.look_for_other_engines().await?;
        letters.on_data_loss = options.on_data_loss;
        if dead_letters.is_some() {
            letters.check().await?;
        }

        let mut tables = Self {
            root: TableWriter::new(table, role, Arc::new(options), &budgets),
            routed: BTreeMap::new(),
            unrecorded: Positions::new(),
            address: address.clone(),
            prefix: address.template.is_some().then_some(store),
            letters_store: letters.store().clone(),
            letters: Mutex::new(letters),
            _caches: budgets.whole.permit(budgets.message_ids() + budgets.log_entries()),
            budgets,
        };
        tables.share_memory();
        if tables.root().definition().is_some_and(|root| root.is_in_format_1()) {
            tables.unrecorded = tables.entries_of_all().await?;
        }
        Ok(tables)
    }

    async fn entries_of_all(&self) -> Result<Positions> {
        let Some(prefix) = &self.prefix else { return Ok(Positions::new()) };
        let entry = async |folder: String| {
            let mut writer = TableWriter::new(
                Table::open(prefix.child(&folder)?).await?,
                Role::Routed,
                self.options().clone(),
                &self.budgets,
            );
            writer.folder = Some(folder.into());
            anyhow::Ok(writer.entry_in_root())
        };
        stream::iter(self.address.discover(prefix).await?).map(entry).buffered(PARALLEL_TABLES).try_concat().await
    }

    pub fn options(&self) -> &Arc<TableOptions> {
        &self.root.options
    }

    pub fn budgets(&self) -> &Budgets {
        &self.budgets
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// How events find their folders, if the path feeds many tables.
    pub fn template(&self) -> Option<&Template> {
        self.address.template.as_ref()
    }

    /// The columns to append into, if the root has this definition. Fails if that and the options cannot go together.
    pub fn target(&self, basis: Option<&Arc<Definition>>) -> Result<Target> {
        self.root.target(basis)
    }

    /// Where reading resumes.
    pub fn resume_from(&self) -> &Positions {
        &self.root.seen
    }

    /// Has the options follow what the one table has recorded of its key, as a redrive must.
    pub fn adopt_keying(&mut self) {
        if let Some(definition) = self.root.table.definition() {
            Arc::make_mut(&mut Arc::make_mut(&mut self.root.options).decode).adopt(&definition.keying);
        }
    }

    pub fn root(&self) -> &Table {
        &self.root.table
    }

    /// The tables that have had changes, if the path feeds many.
    pub fn routed(&self) -> impl Iterator<Item = &Table> {
        self.routed.values().map(|writer| &writer.table).filter(|table| table.version().is_some())
    }

    pub fn dead_letters(&self) -> &Store {
        &self.letters_store
    }

    /// The place that all of the tables are at or under.
    pub fn place(&self) -> &Store {
        self.prefix.as_ref().unwrap_or(self.root.table.store())
    }

    fn writers(&mut self) -> impl Iterator<Item = &mut TableWriter> {
        self.routed.values_mut().chain([&mut self.root])
    }

    fn share_memory(&mut self) {
        let (count, memory, on_data_loss) = (self.routed.len() + 1, self.budgets.clone(), self.options().on_data_loss);
        for writer in self.writers() {
            writer.table.remember_messages(memory.message_ids() / count, on_data_loss);
            writer.table.remember_entries(memory.log_entries() / count);
        }
    }

    /// Opens those of the folders that are not open yet, and gives each its own options.
    pub(super) async fn open_routed(
        &mut self,
        folders: Vec<(&str, &[Arc<TableOptions>])>,
        check: &PositionCheck,
    ) -> Result<()> {
        let mut unopened = Vec::new();
        for (folder, own) in folders {
            match self.routed.get_mut(folder) {
                Some(writer) => own.iter().for_each(|own| writer.adopt(own)),
                None => unopened.push((folder, own)),
            }
        }
        let (Some(prefix), this, false) = (&self.prefix, &*self, unopened.is_empty()) else { return Ok(()) };
        let open = async |(folder, own): (&str, &[Arc<TableOptions>])| {
            let mut table = Table::open_to_write(prefix.child(folder)?).await?;
            table.look_for_other_engines().await?;
            let mut writer = TableWriter::new(table, Role::Routed, this.options().clone(), &this.budgets);
            writer.folder = Some(folder.into());
            own.iter().for_each(|own| writer.adopt(own));
            writer.align(check, &this.root.seen).await?;
            this.letters.lock().await.publish(&writer.table).await?;
            if this.letters.lock().await.publishes {
                writer.publish_history().await?;
            }
            writer.announce_upkeep();
            anyhow::Ok((folder.to_owned(), writer))
        };
        let opened: Vec<_> = stream::iter(unopened).map(open).buffered(PARALLEL_TABLES).try_collect().await?;
        self.routed.extend(opened);
        self.share_memory();
        Ok(())
    }

    /// Opens every table that there is under the prefix, and brings all up to date.
    pub async fn discover(&mut self, check: &PositionCheck) -> Result<()> {
        let folders = self.address.discover(self.place()).await?;
        self.open_routed(folders.iter().map(|folder| (&**folder, &[][..])).collect(), check).await?;
        for writer in self.writers() {
            writer.table.refresh().await?;
        }
        self.publish().await
    }

    /// Takes in the rewrites that have been done beside the commits.
    pub async fn refresh_rewritten(&mut self) -> Result<()> {
        for writer in self.writers().filter(|writer| writer.table.definition().is_some_and(|it| it.awaits_rewrite())) {
            writer.table.refresh().await?;
        }
        Ok(())
    }

    pub async fn refresh_root(&mut self) -> Result<()> {
        self.root.table.refresh().await
    }

    /// Tests that the root and its dead letters can be written. No data is.
    pub async fn check(&mut self) -> Result<()> {
        let (root, letters) = (&self.root, self.letters.get_mut());
        letters.check().await?;
        if root.options.on_data_loss == OnDataLoss::Fail {
            letters.check_whole(&root.table).await?;
        }
        probe(root.table.store()).await?;
        if let Some(history) = &root.options.history {
            probe(&root.table.store().open(&history.location).await?).await?;
        }
        if letters.is_elsewhere() {
            probe(letters.store()).await?;
        }
        Ok(())
    }

    /// What a pipeline says of the root before it starts. Fails if the options do not fit it.
    pub fn introduce(&mut self) -> Result<()> {
        self.root.check_recipe()?;
        self.root.check_aliases(self.root().definition().map_or(&[], |table| &table.columns))?;
        self.target(self.root().definition())?;
        self.root.announce_upkeep();
        self.warn_of_trino();
        Ok(())
    }

    /// What can wait until a flush is acknowledged.
    pub async fn tidy(&mut self, has_committed: bool, meter: &Meter) -> Result<()> {
        self.warn_of_trino();
        if has_committed {
            self.root.table.checkpoint_if_due().await;
        }
        for writer in self.writers() {
            writer.keys.shrink().await?;
            writer.tell_notices(meter).await?;
        }
        Ok(())
    }

    /// Leaves even the dead letters that another writer has decided as they are.
    pub fn write_nothing(&mut self) {
        self.letters.get_mut().publishes = false;
    }

    pub async fn finish_checkpoints(&mut self) {
        for writer in self.writers() {
            writer.table.finish_checkpoint().await;
            if let Some(history) = &mut writer.history {
                history.table.finish_checkpoint().await;
            }
        }
    }

    /// Publishes the dead letters that any writer has decided and left.
    pub async fn publish(&mut self) -> Result<()> {
        for writer in self.routed.values_mut().chain([&mut self.root]) {
            self.letters.get_mut().publish(&writer.table).await?;
            if self.letters.get_mut().publishes {
                writer.publish_history().await?;
            }
        }
        Ok(())
    }

    fn warn_of_trino(&mut self) {
        for writer in self.routed.values_mut().chain([&mut self.root]) {
            writer.warn_of_trino(&self.letters_store);
        }
    }

    /// Takes up from what the tables say.
    pub async fn align(&mut self, check: &PositionCheck) -> Result<()> {
        self.publish().await?;
        self.root.seen = self.root.table.positions().clone();
        for writer in self.routed.values_mut() {
            writer.align(check, &self.root.seen).await?;
        }
        Ok(())
    }
}
