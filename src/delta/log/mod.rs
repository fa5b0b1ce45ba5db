//! The Delta log: opened once, then kept in memory and followed one entry at a time.
//!
//! Only what a writer needs is held: the definition, the positions, and the entries since the
//! last checkpoint. The list of files is streamed when it is wanted, so neither memory nor a
//! commit's cost grows with the table.

pub mod actions;
mod checkpoint;
mod listing;
pub mod note;
pub mod notes;
mod protocol;
mod replay;
pub mod schema;
pub mod txn;
mod visits;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use self::actions::{Action, Metadata};
use self::listing::Checkpoint;
pub use self::listing::{MissingVersion, newest_checkpoint};
use self::note::Note;
pub use self::protocol::Protocol;
pub use self::replay::Wanted;
pub use self::txn::ABSENT;
use self::txn::Txns;
use self::visits::Visits;
use super::Definition;
use super::definition::DAMAGED_OR_LATER;
use super::store::{Creation, Store, Tag};
use crate::model::{AppId, Positions};

/// Entries past this are fetched again when a checkpoint needs them.
pub const CACHED_BYTES: usize = 8 << 20;
pub const EMPTIED: &str =
    "has been emptied or cut short, so the log no longer names all of the table's files; restore it";
const PARALLEL_READS: usize = 16;
/// How many entries before a checkpoint are searched for the last values of format 1's positions.
const SEARCHED_ENTRIES: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u64);

impl Version {
    pub(super) fn path(self) -> String {
        format!("_delta_log/{:020}.json", self.0)
    }

    /// The version after `last`, where `None` is a table that does not exist.
    pub fn after(last: Option<Self>) -> Self {
        Self(last.map_or(0, |last| last.0 + 1))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone)]
pub struct Log {
    pub store: Store,
    /// `None` while the table does not exist.
    pub version: Option<Version>,
    pub definition: Option<Arc<Definition>>,
    pub txns: Txns,
    pub visits: Visits,
    pub in_commit_timestamp: Option<i64>,
    /// The newest log file that was seen, to confirm that it is still the same object.
    anchor: Option<(String, Tag)>,
    checkpoint: Option<Checkpoint>,
    /// The version before which a checkpoint that failed is not tried again.
    checkpoint_after: Version,
    entries: BTreeMap<Version, Bytes>,
    cached_bytes: usize,
    pub cache_limit: usize,
}

/// The parts of a definition, as the log has given them so far.
#[derive(Default)]
struct Parts {
    protocol: Option<Protocol>,
    metadata: Option<Metadata>,
    /// The positions of format 1 among the same actions.
    unmigrated: BTreeSet<AppId>,
}

impl Log {
    pub async fn open(store: Store) -> Result<Self> {
        Self::of_segment(listing::find(&store).await?, store).await
    }

    /// As it was at a version. `None` if that has been cleaned away.
    pub async fn open_at(store: Store, version: Version) -> Result<Option<Self>> {
        match listing::find_up_to(&store, version).await? {
            Some(segment) => Self::of_segment(segment, store).await.map(Some),
            None => Ok(None),
        }
    }

    async fn of_segment(segment: listing::Segment, store: Store) -> Result<Self> {
        let mut log = Self {
            store: store.clone(),
            version: segment.checkpoint.as_ref().map(|checkpoint| checkpoint.version),
            definition: None,
            txns: Txns::default(),
            visits: Visits::default(),
            in_commit_timestamp: None,
            anchor: segment.anchor,
            checkpoint: segment.checkpoint,
            checkpoint_after: Version(0),
            entries: BTreeMap::new(),
            cached_bytes: 0,
            cache_limit: CACHED_BYTES,
        };
        let mut parts = Parts::default();
        if let Some(checkpoint) = &log.checkpoint {
            let mut reader = checkpoint::Reader::new(store.clone(), checkpoint, Wanted::State);
            while let Some(actions) = reader.next().await? {
                log.absorb(actions, &mut parts);
            }
        }
        let (store, mut checkpointed) = (&store, std::mem::take(&mut parts.unmigrated));
        let fetch = |version: Version| async move { (version, store.get(&version.path()).await) };
        let mut entries = stream::iter(segment.entries).map(fetch).buffered(PARALLEL_READS);
        while let Some((version, found)) = entries.next().await {
            let (bytes, tag) = found?.with_context(|| store.missing(&version.path()))?;
            log.advance(version, bytes, tag, &mut parts)?;
        }
        checkpointed.retain(|id| !parts.unmigrated.contains(id) && log.txns.is_unmigrated(id));
        log.define(parts)?;
        log.recover_positions(checkpointed).await?;
        Ok(log)
    }

    /// Format 1's versions could fall, and Trino's checkpoint has the greatest of each. The entries have the last.
    async fn recover_positions(&mut self, mut doubted: BTreeSet<AppId>) -> Result<()> {
        let end = Version::after(self.checkpoint.as_ref().map(|checkpoint| checkpoint.version)).0;
        let versions = (end.saturating_sub(SEARCHED_ENTRIES)..end).rev().map(Version);
        let (mut entries, mut found) =
            (stream::iter(versions).map(|at| self.entry(at)).buffered(PARALLEL_READS), Vec::new());
        while !doubted.is_empty()
            && let Some(Some(actions)) = entries.next().await.transpose()?
        {
            let txns = actions.into_iter().filter_map(|action| action.txn);
            found.extend(txns.filter(|txn| AppId::parse(&txn.app_id).is_some_and(|id| doubted.remove(&id))));
        }
        drop(entries);
        found.into_iter().for_each(|txn| drop(self.txns.read(txn)));
        Ok(())
    }

    /// Each restore's version, with the first that it has undone.
    pub fn restores(&self) -> impl DoubleEndedIterator<Item = (u64, u64)> {
        self.positions().range(AppId::Restored(0)..=AppId::Restored(u64::MAX)).filter_map(|(id, to)| match id {
            AppId::Restored(at) => Some((*at, to.saturating_add(1) as u64)),
            _ => None,
        })
    }

    pub fn is_undone(&self, version: Version) -> bool {
        self.restores().any(|(at, first)| (first..at).contains(&version.0))
    }

    pub fn positions(&self) -> &Positions {
        &self.txns.positions
    }

    fn absorb(&mut self, actions: Vec<Action>, parts: &mut Parts) {
        for action in actions {
            parts.unmigrated.extend(action.txn.and_then(|txn| self.txns.read(txn)));
            parts.protocol = action.protocol.map(|protocol| *protocol).or(parts.protocol.take());
            parts.metadata = action.meta_data.map(|metadata| *metadata).or(parts.metadata.take());
            self.in_commit_timestamp =
                action.commit_info.and_then(|info| info.in_commit_timestamp).or(self.in_commit_timestamp);
        }
    }

    fn advance(&mut self, version: Version, bytes: Bytes, tag: Tag, parts: &mut Parts) -> Result<()> {
        let actions = self.parse(version, &bytes)?;
        self.visits.see(version, &actions);
        self.absorb(actions, parts);
        self.version = Some(version);
        self.anchor = Some((version.path(), tag));
        self.cached_bytes += bytes.len();
        self.entries.insert(version, bytes);
        while self.cached_bytes > self.cache_limit && self.entries.len() > 1 {
            self.cached_bytes -= self.entries.pop_first().map_or(0, |(_, bytes)| bytes.len());
        }
        Ok(())
    }

    fn define(&mut self, parts: Parts) -> Result<()> {
        let known = self.definition.as_deref();
        if self.version.is_none() || (known.is_some() && parts.protocol.is_none() && parts.metadata.is_none()) {
            return Ok(());
        }
        let protocol = parts.protocol.or_else(|| known.map(|known| known.protocol.clone()));
        let metadata = parts.metadata.or_else(|| known.map(|known| known.metadata.clone()));
        let (Some(protocol), Some(metadata)) = (protocol, metadata) else {
            bail!("the log of {} has no protocol or no schema; restore its _delta_log", self.store.name());
        };
        let definition =
            Definition::new(protocol, metadata).with_context(|| format!("cannot use {}", self.store.name()))?;
        self.definition = Some(Arc::new(definition));
        Ok(())
    }

    fn parse(&self, version: Version, bytes: &[u8]) -> Result<Vec<Action>> {
        let place = || format!("{}/{}", self.store.name(), version.path());
        let actions = actions::parse(bytes).with_context(|| format!("{} {DAMAGED_OR_LATER}", place()))?;
        // Other engines take such an entry for a commit that changed less, and its files for orphans.
        let written = actions.iter().find_map(|action| action.commit_info.as_ref()?.note.as_ref()?.actions);
        ensure!(actions.len() >= written.unwrap_or(1), "{} {EMPTIED}", place());
        Ok(actions)
    }

    fn apply(&mut self, version: Version, bytes: Bytes, tag: Tag) -> Result<()> {
        let mut parts = Parts::default();
        self.advance(version, bytes, tag, &mut parts)?;
        self.define(parts)
    }

    /// One HEAD. If the entry last seen is gone or is another object, the table was made anew or
    /// log clean-up has passed us, and it is opened again.
    pub async fn confirm(&mut self) -> Result<()> {
        if let Some((path, tag)) = &self.anchor
            && self.store.head(path).await?.is_none_or(|found| found.tag != *tag)
        {
            self.reopen().await?;
        }
        Ok(())
    }

    async fn reopen(&mut self) -> Result<()> {
        *self = Self { cache_limit: self.cache_limit, ..Box::pin(Self::open(self.store.clone())).await? };
        Ok(())
    }

    /// Applies what other writers have committed, and tells how many commits that was.
    pub async fn catch_up(&mut self) -> Result<usize> {
        let (store, mut applied, erased) = (self.store.clone(), 0, self.visits.erased);
        loop {
            // A writer that is far behind reads ahead; one that takes turns wastes no request.
            let next = Version::after(self.version).0;
            let ahead = (applied / 2).clamp(1, PARALLEL_READS) as u64;
            let paths: Vec<_> = (next..next + ahead).map(|version| Version(version).path()).collect();
            for found in futures::future::try_join_all(paths.iter().map(|path| store.get(path))).await? {
                let Some((bytes, tag)) = found else {
                    // The checkpoint and the entries that are in memory may hold what has been erased.
                    if self.visits.erased != erased {
                        self.reopen().await?;
                    }
                    return Ok(applied);
                };
                self.apply(Version::after(self.version), bytes, tag)?;
                applied += 1;
            }
        }
    }

    /// One attempt to write the next entry. False if it is not known to have succeeded.
    pub async fn append(&mut self, actions: &[Action]) -> Result<bool> {
        let mut bytes = Vec::new();
        for action in actions {
            serde_json::to_writer(&mut bytes, action)?;
            bytes.push(b'\n');
        }
        let (version, bytes) = (Version::after(self.version), Bytes::from(bytes.into_boxed_slice()));
        match self.store.create(&version.path(), bytes.clone().into()).await? {
            Creation::Created(tag) => self.apply(version, bytes, tag).map(|()| true),
            Creation::Uncertain => Ok(false),
        }
    }

    /// An entry's actions, or `None` if it has been cleaned away.
    pub async fn entry(&self, version: Version) -> Result<Option<Vec<Action>>> {
        let bytes = match self.entries.get(&version) {
            Some(bytes) => Some(bytes.clone()),
            None => self.store.get(&version.path()).await?.map(|(bytes, _)| bytes),
        };
        bytes.map(|bytes| self.parse(version, &bytes)).transpose()
    }

    /// `None` if the entry has been cleaned away, or is another engine's.
    pub async fn note(&self, version: Version) -> Result<Option<Note>> {
        Ok(self.entry(version).await?.and_then(note_in))
    }
}

/// The note among an entry's actions, if Alluvium wrote the entry.
pub fn note_in(actions: Vec<Action>) -> Option<Note> {
    actions.into_iter().find_map(|action| action.commit_info?.note)
}
