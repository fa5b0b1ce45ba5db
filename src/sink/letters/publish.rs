//! Applies the main table's notes to the dead-letter table, and stops if the two no longer belong together.

use anyhow::{Context, Result};

use super::DeadLetters;
use crate::delta::log::actions::{Add, object_path};
use crate::delta::log::note::SideNote;
use crate::delta::{CommitOutcome, Table, Version};
use crate::model::{AppId, Positions};

pub const CURE_OF_LOSS: &str = "Trino's vacuum deletes them from inside a table, so keep them outside it with --dead-letters; \
     restore them, or move what is left of their folder aside";

fn version(positions: &Positions, id: &AppId) -> Option<Version> {
    positions.get(id).and_then(|version| u64::try_from(*version).ok()).map(Version)
}

/// The version of a table's latest note about dead letters. Their place changes its name when the lake is moved.
pub(super) fn last_note(main: &Table) -> Option<Version> {
    let chains = main.positions().keys().filter(|id| matches!(id, AppId::DeadLetters(_)));
    chains.filter_map(|id| version(main.positions(), id)).max()
}

impl DeadLetters {
    /// Brings the dead-letter table up to what the main table has decided.
    pub async fn publish(&mut self, main: &Table) -> Result<()> {
        if !self.publishes {
            return Ok(());
        }
        'again: loop {
            let Some((id, notes)) = self.unpublished(main).await? else { return Ok(()) };
            for (version, note) in notes.into_iter().rev() {
                let definition = self.definition().await?;
                let mut bookmark = std::mem::take(&mut self.bookmark);
                let table = self.table().await?;
                // Learning the fate of the last commit may have shown that another writer has gone further.
                if self::version(table.positions(), &id) >= Some(version) {
                    continue;
                }
                let mut proposal = table.propose(definition, "dead-letters");
                proposal.adds = note.add;
                if let Some(consumed) = note.consumed.filter(|_| table.version().is_some()) {
                    let consumed = consumed.load(main.store()).await?;
                    let consumed = consumed.with_context(|| format!("the list of dead letters that version {version} of {} landed is missing; restore the table's files", main.name()))?;
                    bookmark.remove(table, &consumed, &mut proposal).await?;
                }
                proposal.move_positions(&[(id.clone(), version.0 as i64)].into(), table.positions());
                if let CommitOutcome::Stale(_) = table.commit(&proposal).await? {
                    continue 'again;
                }
                table.checkpoint_if_due().await;
                table.finish_checkpoint().await;
                self.bookmark = bookmark;
            }
            return Ok(());
        }
    }

    /// What tells other commands where to look, if the letters' folder has been moved here.
    pub(super) fn record_of_move(&self, main: &Table) -> Positions {
        let Some((letters, definition)) = self.table.as_ref().zip(main.definition()) else { return Positions::new() };
        let published = version(letters.positions(), &AppId::Published(definition.id().into()));
        if published != last_note(main) || published == version(main.positions(), &self.chain) {
            return Positions::new();
        }
        let former = main
            .positions()
            .keys()
            .filter(|id| matches!(id, AppId::DeadLetters(_)) && version(main.positions(), id) == published);
        former
            .map(|id| (id.clone(), -1))
            .chain(published.map(|version| (self.chain.clone(), version.0 as i64)))
            .collect()
    }

    /// Fails if letters have been lost, or are from a state that the main table no longer has.
    pub async fn check_whole(&mut self, main: &Table) -> Result<()> {
        self.unpublished(main).await.map(drop)
    }

    /// The `txn` of the main table's published notes, and the notes after those, newest first.
    async fn unpublished(&mut self, main: &Table) -> Result<Option<(AppId, Vec<(Version, SideNote)>)>> {
        let latest = version(main.positions(), &self.chain);
        if latest.is_some() {
            self.check_oldest_file().await?;
        }
        self.check_not_ahead(main).await?;
        let (Some(latest), Some(definition)) = (latest, main.definition()) else { return Ok(None) };
        let id = AppId::Published(definition.id().into());
        'again: loop {
            let published = version(self.table().await?.positions(), &id);
            let (mut notes, mut next) = (Vec::new(), Some(latest));
            while let Some(version) = next.filter(|next| Some(*next) > published) {
                let Some(note) = self.note(main, version).await? else {
                    let known = self.table.take().and_then(|table| table.version());
                    if self.table().await?.version() != known {
                        continue 'again;
                    }
                    self.missing(&format!("of version {version} of {}", main.name()))?;
                    // An empty note records that the loss has been accepted.
                    let empty = SideNote { chain: self.chain.clone(), previous: None, add: Vec::new(), consumed: None };
                    notes.push((version, empty));
                    break;
                };
                next = note.previous.filter(|previous| *previous < version);
                notes.push((version, note));
            }
            return Ok(Some((id, notes)));
        }
    }

    /// `None` if the note or one of its files is gone.
    async fn note(&self, main: &Table, version: Version) -> Result<Option<SideNote>> {
        let Some(note) = main.log.note(version).await?.and_then(|note| note.dead_letters) else { return Ok(None) };
        for add in &note.add {
            if self.store.head(&object_path(&add.path)).await?.is_none() {
                return Ok(None);
            }
        }
        Ok(Some(note))
    }

    fn missing(&self, which: &str) -> Result<()> {
        let place = self.store.name();
        let what = format!("the dead letters {which} are missing from {place}, unless they were moved; {CURE_OF_LOSS}");
        self.on_data_loss.report(&what, "have an ingest go on without them")
    }

    /// Another engine's vacuum goes by age, so it may take old files and leave the log that names them.
    async fn check_oldest_file(&mut self) -> Result<()> {
        if self.has_checked_files {
            return Ok(());
        }
        let mut oldest = None::<Add>;
        let keep_oldest = |file: Add| {
            if oldest.as_ref().is_none_or(|oldest| file.modification_time <= oldest.modification_time) {
                oldest = Some(file);
            }
        };
        self.table().await?.log.for_each_file(keep_oldest).await?;
        if let Some(path) = oldest.map(|file| object_path(&file.path))
            && self.store.head(&path).await?.is_none()
        {
            self.missing(&format!("in {path}"))?;
        }
        self.has_checked_files = true;
        Ok(())
    }

    /// A table that is put back from a backup uses its versions again, and their notes would pass for published.
    pub(super) async fn check_not_ahead(&mut self, main: &Table) -> Result<()> {
        let (Some(letters), Some(definition)) = (&mut self.table, main.definition()) else { return Ok(()) };
        let id = AppId::Published(definition.id().into());
        if version(letters.positions(), &id) <= last_note(main) {
            return Ok(());
        }
        // In this order, a note that another writer has published is one that the main table is seen to have.
        let mut main = main.fork();
        letters.refresh().await?;
        main.refresh().await?;
        let Some(published) = version(letters.positions(), &id).filter(|published| Some(*published) > last_note(&main))
        else {
            return Ok(());
        };
        let what = format!(
            "{} has the dead letters of version {published} of {}, which has been put back to an earlier state; \
             put them back from the same time too, or give --dead-letters a new place",
            letters.name(),
            main.name()
        );
        self.on_data_loss.report(&what, "keep them, though some may then be there twice")?;
        let mut proposal = letters.propose(letters.existing()?.clone(), "dead-letters");
        let last = last_note(&main).map_or(-1, |version| version.0 as i64);
        proposal.move_positions(&[(id, last)].into(), letters.positions());
        letters.commit(&proposal).await.map(drop)
    }
}
