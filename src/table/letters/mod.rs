//! A table's dead letters, which are a Delta table too.
//!
//! They are decided by the main commit alone, since a replay might judge a message differently.
//! Their file is uploaded first and named in that commit's note. Each such note names the one
//! before it, and they are published to the dead-letter table in that order, each exactly once,
//! by whichever writer comes to them.

mod inherited;
mod removal;
mod rows;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use self::removal::remove;
pub use self::rows::StoredLetter;
use super::log::actions::object_path;
use super::log::note::{Ids, LetterNote};
use super::{Definition, Limits, Location, Outcome, Proposal, Scan, Split, Store, Table, Version, Writer};
use crate::record::{AppId, Column, Letter, MessageId, Positions};

const LIMITS: Limits = Limits { arrow_bytes: 24 << 20, held_bytes: usize::MAX, parquet_bytes: usize::MAX };

pub struct DeadLetters {
    store: Store,
    /// The main table's `txn` for the latest note about this dead-letter table.
    chain: AppId,
    /// Not opened until there is a dead letter.
    table: Option<Table>,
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
        Ok(Self { store, chain: AppId::DeadLetters(place), table: None })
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
            None => Table::open_to_write(self.store.clone()).await?,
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
        table.grown(&columns, &[])
    }

    /// Has a commit decide that `letters` are dead letters, and that `consumed` no longer are.
    pub async fn decide(
        &mut self,
        proposal: &mut Proposal,
        main: &Table,
        letters: &[Letter],
        consumed: &[MessageId],
    ) -> Result<()> {
        if letters.is_empty() && consumed.is_empty() {
            return Ok(());
        }
        let definition = self.definition().await?;
        let mut writer = Writer::new(self.store.clone(), definition.clone(), LIMITS);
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
        proposal.note.dead_letters = Some(LetterNote { chain: self.chain.clone(), previous: None, add, consumed });
        Ok(())
    }

    /// Brings the dead-letter table up to what the main table has decided.
    pub async fn publish(&mut self, main: &Table) -> Result<()> {
        let (Some(latest), Some(definition)) = (main.positions().get(&self.chain), main.definition()) else {
            return Ok(());
        };
        let key = AppId::Published(definition.id().into());
        'again: loop {
            let published = self.table().await?.positions().get(&key).map(|version| Version(*version as u64));
            let mut seen: Positions = published.map(|version| (key.clone(), version.0 as i64)).into_iter().collect();
            let Some(notes) = self.unpublished(main, Version(*latest as u64), published).await? else { continue };
            for (version, note) in notes.into_iter().rev() {
                let definition = self.definition().await?;
                let table = self.table().await?;
                let mut proposal = table.propose(definition, "dead-letters");
                proposal.adds = note.add;
                if let Some(consumed) = note.consumed.filter(|_| table.version().is_some()) {
                    let consumed = consumed.load(main.store()).await?;
                    let consumed = consumed.with_context(|| format!("the list of dead letters that version {version} of {} landed is missing; restore its _alluvium folder", main.name()))?;
                    remove(table, |letter| consumed.binary_search(&letter.id).is_ok(), &mut proposal).await?;
                }
                let moved = Positions::from([(key.clone(), version.0 as i64)]);
                proposal.move_positions(&moved, &seen);
                if let Outcome::Stale(_) = table.commit(&proposal).await? {
                    continue 'again;
                }
                table.checkpoint_if_due().await;
                table.finish_checkpoint().await;
                seen = moved;
            }
            return Ok(());
        }
    }

    /// The notes after `published`, newest first. `None` if `published` proved out of date.
    async fn unpublished(
        &mut self,
        main: &Table,
        latest: Version,
        published: Option<Version>,
    ) -> Result<Option<Vec<(Version, LetterNote)>>> {
        let (mut notes, mut next) = (Vec::new(), Some(latest));
        while let Some(version) = next.filter(|next| Some(*next) > published) {
            let mut note = main.log.note(version).await?.and_then(|note| note.dead_letters);
            for add in note.iter().flat_map(|note| note.add.clone()).collect::<Vec<_>>() {
                if self.store.head(&object_path(&add.path)).await?.is_none() {
                    note = None;
                }
            }
            let Some(note) = note else {
                let known = self.table.take().and_then(|table| table.version());
                match (self.table().await?.version() == known, published) {
                    (false, _) => return Ok(None),
                    // Someone has cleared the dead letters by deleting their folder.
                    (true, None) => break,
                    (true, Some(_)) => bail!(
                        "the dead letters decided by version {version} of {} were never published, and their note or file has been cleaned away; move {} aside to go on",
                        main.name(),
                        self.store.name()
                    ),
                }
            };
            next = note.previous.filter(|previous| *previous < version);
            notes.push((version, note));
        }
        Ok(Some(notes))
    }

    /// Where a table last sent any, if not to their usual place.
    pub fn place_of(main: &Table) -> Option<Location> {
        let chains = main.positions().iter().filter_map(|(id, version)| match id {
            AppId::DeadLetters(place) => Some((version, place)),
            _ => None,
        });
        chains.max()?.1.as_ref()?.parse().ok()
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
