//! A table's dead letters, which are a Delta table too.
//!
//! They are decided by the main commit alone, since a replay might judge a message differently.
//! Their file is uploaded first and named in that commit's note. Each such note names the one
//! before it, and they are published to the dead-letter table in that order, each exactly once,
//! by whichever writer comes to them.

mod inherited;
mod publish;
mod removal;
mod rows;

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};

pub use self::rows::StoredLetter;
use crate::delta::log::MissingVersion;
use crate::delta::log::note::{Ids, SideNote};
use crate::delta::{Definition, FileWriter, Location, Proposal, Scan, Split, Store, Table, Version, WriterLimits};
use crate::model::{AppId, Column, DeadLetter, MessageId, OnDataLoss};

const LIMITS: WriterLimits = WriterLimits { arrow_bytes: 12 << 20, held_bytes: usize::MAX, parquet_bytes: usize::MAX };

pub struct DeadLetters {
    store: Store,
    /// The main table's `txn` for the latest note about this dead-letter table.
    chain: AppId,
    /// Not opened until there is a dead letter.
    table: Option<Table>,
    has_checked_files: bool,
    bookmark: removal::Bookmark,
    pub on_data_loss: OnDataLoss,
    pub publishes: bool,
}

impl DeadLetters {
    /// Their usual place, inside the table or the folder of many.
    pub const FOLDER: &str = "_dead_letters";

    /// In `elsewhere`, or else inside the main table.
    pub fn new(main: &Store, elsewhere: Option<Store>) -> Result<Self> {
        let inside = main.child(Self::FOLDER)?;
        let store = elsewhere.unwrap_or_else(|| inside.clone());
        ensure!(
            store.identity() != main.identity(),
            "a table cannot hold its own dead letters; give --dead-letters another place"
        );
        let inner = store.identity().strip_prefix(main.identity()).and_then(|rest| rest.strip_prefix('/'));
        ensure!(
            inner.is_none_or(|inner| inner.starts_with('_')),
            "a vacuum of {} would delete {}; give --dead-letters a place outside the table, or a name that starts with _",
            main.name(),
            store.name()
        );
        let place = (store.identity() != inside.identity()).then(|| store.identity().into());
        Ok(Self {
            store,
            chain: AppId::DeadLetters(place),
            table: None,
            has_checked_files: false,
            bookmark: removal::Bookmark::default(),
            on_data_loss: OnDataLoss::Fail,
            publishes: true,
        })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn is_elsewhere(&self) -> bool {
        self.chain != AppId::DeadLetters(None)
    }

    async fn table(&mut self) -> Result<&mut Table> {
        let table = match self.table.take() {
            Some(table) => table,
            None => Table::open_to_write(self.store.clone()).await.map_err(|error| match error.downcast_ref() {
                Some(MissingVersion { table, version }) => anyhow!(
                    "the dead letters' log in {table} lacks version {version}; {} and pass --on-data-loss continue",
                    publish::CURE_OF_LOSS
                ),
                None => error,
            })?,
        };
        if let Some(definition) = table.definition() {
            let fits = inherited::is_theirs(&definition.columns)
                || rows::columns().iter().all(|ours| {
                    definition.columns.iter().any(|column| column.name == ours.name && column.kind == ours.kind)
                });
            ensure!(
                fits,
                "{} is a table of something else than dead letters; give --dead-letters another place",
                table.name()
            );
        }
        Ok(self.table.insert(table))
    }

    /// Tests that the place is free or holds dead letters.
    pub async fn check(&mut self) -> Result<()> {
        self.table().await.map(drop)
    }

    async fn definition(&mut self) -> Result<Arc<Definition>> {
        let table = self.table().await?;
        let mut columns = table.definition().map(|definition| definition.columns.clone()).unwrap_or_default();
        columns.extend(
            rows::columns().into_iter().filter(|ours| Column::find(&columns, &ours.name).is_none()).collect::<Vec<_>>(),
        );
        Definition::grown(table.definition(), &columns, &[], table.world())
    }

    /// Has a commit decide that `letters` are dead letters, and that `consumed` no longer are.
    pub async fn decide(
        &mut self,
        proposal: &mut Proposal,
        main: &Table,
        letters: &[DeadLetter],
        consumed: &[MessageId],
    ) -> Result<()> {
        if letters.is_empty() && consumed.is_empty() {
            proposal.stamp(self.record_of_move(main));
            return Ok(());
        }
        let definition = self.definition().await?;
        self.check_not_ahead(main).await?;
        let mut writer = FileWriter::new(self.store.clone(), definition.clone(), LIMITS);
        for letters in letters.chunks(256) {
            let batch = rows::to_batch(
                letters,
                &definition.columns,
                &proposal.note.pipeline,
                main.store().identity(),
                &self.store.world,
            )?;
            writer.push(Split::new(batch, &definition)?).await?;
        }
        let mut add = writer.upload().await?.0;
        // Bounds would copy the start of users' bad records into the main table's log.
        add.iter_mut().for_each(|add| {
            add.stats =
                Some(format!(r#"{{"numRecords":{}}}"#, letters.len())).filter(|_| definition.partitions.is_empty())
        });
        let consumed = if consumed.is_empty() { None } else { Some(Ids::store(consumed, main.store()).await?) };
        proposal.note.dead_letters = Some(SideNote { chain: self.chain.clone(), previous: None, add, consumed });
        Ok(())
    }

    /// Where a table last sent any, if not to their usual place.
    pub fn place_of(main: &Table) -> Option<Location> {
        let chains = main.positions().iter().filter_map(|(id, version)| match id {
            AppId::DeadLetters(place) => Some((version, place)),
            _ => None,
        });
        chains.max()?.1.as_ref()?.parse().ok()
    }

    pub fn is_latest_of(&self, main: &Table) -> bool {
        main.positions().get(&self.chain).is_some_and(|own| publish::last_note(main) == Some(Version(*own as u64)))
    }

    /// Every place that a table has sent any to. `None` is their usual one.
    pub fn places_of(main: &Table) -> impl Iterator<Item = Option<Location>> {
        main.positions().iter().filter_map(|(id, version)| match id {
            AppId::DeadLetters(place) if *version >= 0 => Some(place.as_ref().and_then(|it| it.parse().ok())),
            _ => None,
        })
    }

    /// Reads the dead letters as they are now.
    pub async fn read(store: Store) -> Result<Option<Letters>> {
        let table = Table::open(store).await?;
        Ok(if table.definition().is_some() { Some(Letters(table.scan().await?)) } else { None })
    }
}

pub struct Letters(Scan);

impl Letters {
    pub async fn next(&mut self) -> Result<Option<Vec<StoredLetter>>> {
        self.0.next().await?.as_ref().map(rows::from_batch).transpose()
    }
}
