//! The commit protocol.
//!
//! Data files are uploaded first. The next log entry is then written only if it does not exist.
//! After a conflict or a lost reply the log tells what happened: the entry has our batch's id, or
//! is absent, or is another writer's, whose changes are checked against ours.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use foldhash::HashSet;
use serde_json::json;

use super::log::Version;
use super::log::actions::{Action, Add, ChangeFile, CommitInfo, Remove};
use super::log::note::{Horizon, Ids, MessageNote, Note};
use super::{Definition, IdsToCheck, Ledger, LedgerChange, Table};
use crate::model::{AppId, MessageId, Positions, TableField};
use crate::runtime::{Backoff, Safeguard};

/// How many commits go by without meeting another writer before we stop looking for one first.
const CONFLICT_MEMORY: u8 = 4;
/// A large entry is slower to write than a writer's next one. Upkeep that loses so often is sent back, to ask for a turn.
const RACES_FOR_UPKEEP: u32 = 3;

/// A commit, with what it was planned on.
#[derive(Clone)]
pub struct Proposal {
    pub(super) planned_on: Option<Arc<Definition>>,
    pub(super) read_version: Option<Version>,
    pub definition: Arc<Definition>,
    pub adds: Vec<Add>,
    pub removes: Vec<Remove>,
    /// If there are any, they hold all of its changes.
    pub feed: Vec<ChangeFile>,
    /// Each position's value when it was last seen, and its new value.
    pub(super) positions: Vec<(AppId, Option<i64>, i64)>,
    /// Positions that must still be as they were seen, and are not moved.
    pub expected: Vec<(AppId, Option<i64>)>,
    pub ledger: LedgerChange,
    /// `txn` actions that are written whatever their last values were.
    pub(super) stamps: Positions,
    /// It holds only if no other commit comes between.
    pub is_exclusive: bool,
    /// The operation's name, if it changes no row.
    pub(super) upkeep: Option<&'static str>,
    pub note: Note,
    /// Messages that no other commit may hold.
    pub(super) messages: Option<IdsToCheck>,
}

impl Proposal {
    pub fn add_files(&mut self, files: Files) {
        self.adds.extend(files.0);
    }

    /// After [`Stale::Files`], takes the commits since as read. False if they changed the definition.
    pub fn rebase(&mut self, table: &Table) -> bool {
        self.read_version = table.version();
        self.planned_on == table.log.definition
    }

    /// Stores numbers whatever their last values were.
    pub fn stamp<I: Into<AppId>>(&mut self, numbers: impl IntoIterator<Item = (I, i64)>) {
        self.stamps.extend(numbers.into_iter().map(|(id, number)| (id.into(), number)));
    }

    /// Stores `moved`, provided that the table still has what `seen` has for those keys.
    pub fn move_positions(&mut self, moved: &Positions, seen: &Positions) {
        self.positions.extend(moved.iter().map(|(key, value)| (key.clone(), seen.get(key).copied(), *value)));
    }
}

/// Data files that are uploaded and not yet in the table.
#[derive(Default)]
pub struct Files(pub Vec<Add>);

#[derive(Debug, PartialEq, Eq)]
pub enum CommitOutcome {
    Committed(Version),
    /// Nothing was committed, and the work must be done again on what the table is now.
    Stale(Stale),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Stale {
    /// Another writer moved our positions, or the table was made anew or put back to an earlier copy.
    Positions,
    /// The columns or the partitioning changed.
    Layout,
    /// Another writer removed a file that we meant to remove, came before an exclusive commit, or keeps coming before
    /// upkeep that removes files.
    Files,
    /// Another writer has landed some of the messages.
    Duplicates,
}

impl Table {
    /// Starts a commit that leaves the table with this definition.
    pub fn propose(&self, definition: Arc<Definition>, pipeline: &str) -> Proposal {
        Proposal {
            planned_on: self.log.definition.clone(),
            read_version: self.log.version,
            definition,
            adds: Vec::new(),
            removes: Vec::new(),
            feed: Vec::new(),
            positions: Vec::new(),
            expected: Vec::new(),
            ledger: LedgerChange::default(),
            stamps: Positions::new(),
            is_exclusive: false,
            upkeep: None,
            messages: None,
            note: Note { batch: self.world().uuid().to_string(), pipeline: pipeline.to_owned(), ..Note::default() },
        }
    }

    /// The sorted ids of those messages that the table is known to hold.
    pub async fn already_landed(&mut self, messages: &IdsToCheck) -> Result<Vec<MessageId>> {
        self.landed.find(&self.log, messages, Version(0)).await
    }

    /// Has a commit record messages that were not [`Self::already_landed`].
    pub async fn record_messages(&self, proposal: &mut Proposal, messages: IdsToCheck) -> Result<()> {
        let ids = Ids::store(&messages.ids, self.store()).await?;
        proposal.note.messages = Some(MessageNote { ids, time: 0, sent: messages.sent(), before: None });
        proposal.messages = Some(messages);
        Ok(())
    }

    /// Does not give up while the store is away or other writers make progress.
    pub async fn commit(&mut self, proposal: &Proposal) -> Result<CommitOutcome> {
        let outcome = Box::pin(self.attempt_until_decided(proposal)).await?;
        if let (CommitOutcome::Committed(version), Some(messages)) = (&outcome, &proposal.messages) {
            self.landed.remember(*version, messages);
        }
        Ok(outcome)
    }

    async fn attempt_until_decided(&mut self, proposal: &Proposal) -> Result<CommitOutcome> {
        let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(2));
        let (mut in_doubt, mut attempt, mut lost) = (None::<Version>, 0u64, 0);
        // The ledger that the commit gives, with the manifest that it was made from.
        let (pipeline, mut next) = (Arc::from(&*proposal.note.pipeline), None::<(i64, Ledger)>);
        loop {
            attempt += 1;
            self.log.confirm().await?;
            // A GET that finds nothing costs a twelfth of a PUT that is refused.
            if self.recent_conflicts > 0 || in_doubt.is_some() {
                self.recent_conflicts = if self.log.catch_up().await? > 0 {
                    CONFLICT_MEMORY
                } else {
                    self.recent_conflicts.saturating_sub(1)
                };
            }
            let taken = in_doubt.filter(|version| Some(*version) <= self.log.version);
            if let Some(version) = taken
                && self.world().has(Safeguard::OwnCommit)
                && self.log.note(version).await?.is_some_and(|note| note.batch == proposal.note.batch)
            {
                return Ok(CommitOutcome::Committed(version));
            }
            if proposal.is_exclusive || proposal.upkeep.is_none() {
                self.give_way().await?;
            }
            if let Some(stale) = self.staleness(proposal).await? {
                return Ok(CommitOutcome::Stale(stale));
            }
            // Only once the version is another's, since a request that timed out may still land.
            lost += u32::from(taken.is_some());
            if proposal.upkeep.is_none() {
                self.warn_of_restore();
            } else if lost == RACES_FOR_UPKEEP && !proposal.removes.is_empty() {
                return Ok(CommitOutcome::Stale(Stale::Files));
            }
            if !proposal.ledger.is_empty() {
                let ledger = self.ledger(&pipeline).await?.clone();
                if !ledger.allows(&proposal.ledger)? && self.world().has(Safeguard::PositionFence) {
                    return Ok(CommitOutcome::Stale(Stale::Positions));
                }
                if next.as_ref().is_none_or(|(base, _)| *base != ledger.manifest) {
                    next = Some((ledger.manifest, ledger.changed(self.store(), &proposal.ledger).await?));
                }
            }
            let pointer = next.as_ref().map(|(_, ledger)| (Ledger::pointer(&pipeline), ledger.manifest));
            let version = Version::after(self.log.version);
            if self.log.append(&self.actions(proposal, version, pointer)?).await? {
                next.into_iter().for_each(|(_, ledger)| self.ledger = ledger);
                return Ok(CommitOutcome::Committed(version));
            }
            if in_doubt.is_some() {
                backoff.wait(self.world()).await;
            }
            if attempt % 30 == 0 {
                tracing::warn!(
                    "a commit to {} has been tried {attempt} times; trying again, and nothing is lost meanwhile",
                    self.name()
                );
            }
            in_doubt = Some(version);
        }
    }

    async fn staleness(&mut self, proposal: &Proposal) -> Result<Option<Stale>> {
        let current = self.log.definition.as_deref();
        if let Some(current) = current {
            current.check_writable().with_context(|| format!("cannot write to {}", self.name()))?;
        }
        let planned_on = proposal.planned_on.as_deref();
        let made_anew =
            planned_on.is_some_and(|planned_on| current.is_none_or(|current| current.id() != planned_on.id()));
        let expected = proposal.expected.iter().map(|(key, seen)| (key, seen));
        let mut all = proposal.positions.iter().map(|(key, seen, _)| (key, seen)).chain(expected);
        let has_moved = all.any(|(key, seen)| self.positions().get(key) != seen.as_ref());
        let has_gone_back = self.log.version < proposal.read_version;
        if made_anew || has_gone_back || (has_moved && self.world().has(Safeguard::PositionFence)) {
            return Ok(Some(Stale::Positions));
        }
        // Before the causes that are cured by a rebase, which takes these versions as checked.
        if let Some(messages) = proposal.messages.as_ref().filter(|_| self.log.version != proposal.read_version)
            && !self.landed.find(&self.log, messages, Version::after(proposal.read_version)).await?.is_empty()
        {
            return Ok(Some(Stale::Duplicates));
        }
        if current != planned_on && !current.is_some_and(|current| current.same_layout(&proposal.definition)) {
            return Ok(Some(Stale::Layout));
        }
        if proposal.is_exclusive && self.log.version != proposal.read_version {
            return Ok(Some(Stale::Files));
        }
        if !proposal.removes.is_empty() {
            let ours: HashSet<u128> = proposal.removes.iter().map(Remove::identity).collect();
            for version in Version::after(proposal.read_version).0..Version::after(self.log.version).0 {
                let clash = |actions: Vec<Action>| {
                    actions.iter().flat_map(|action| &action.remove).any(|remove| ours.contains(&remove.identity()))
                };
                if self.log.entry(Version(version)).await?.is_none_or(clash) {
                    return Ok(Some(Stale::Files));
                }
            }
        }
        Ok(None)
    }

    fn actions(&self, proposal: &Proposal, version: Version, ledger: Option<(AppId, i64)>) -> Result<Vec<Action>> {
        let current = self.log.definition.as_deref();
        // A concurrent commit has set a compatible definition; keep it.
        let definition = current.filter(|_| current != proposal.planned_on.as_deref()).unwrap_or(&proposal.definition);
        let mut note = proposal.note.clone();
        let mut positions: Positions = proposal
            .positions
            .iter()
            .filter(|(_, seen, value)| *seen != Some(*value))
            .map(|(key, _, value)| (key.clone(), *value))
            .collect();
        positions.extend(proposal.stamps.clone().into_iter().chain(ledger));
        for side in note.dead_letters.iter_mut().chain(&mut note.history) {
            side.previous = self.positions().get(&side.chain).map(|version| Version(*version as u64));
            positions.insert(side.chain.clone(), version.0 as i64);
        }

        let now = self.world().now().millis();
        if let Some(messages) = &mut note.messages {
            // A slow clock must not date the commit before its messages were received.
            let time = proposal.messages.as_ref().map_or(now, |messages| messages.latest.max(now));
            (messages.time, messages.before) = (time, Horizon::stored(self.positions()));
            positions.extend(Horizon::after(messages.before, time, messages.sent[1]).positions());
        }
        // Another engine's table keeps its metadata for as long as it holds nothing of ours.
        let has_state = definition.is_ours() || positions.keys().any(|id| !matches!(id, AppId::Plain(_)));
        positions.extend((has_state && self.log.visits.has_trino).then_some((TableField::Trino.into(), 1)));
        let txns = self.log.txns.write(positions)?;
        let definition =
            if has_state || self.log.txns.has_unmigrated() { &definition.in_current_format() } else { definition };
        let stamped =
            definition.protocol.has("inCommitTimestamp") && definition.metadata.is_on("delta.enableInCommitTimestamps");
        let in_commit_timestamp =
            stamped.then(|| now.max(self.log.in_commit_timestamp.map_or(0, |last| last.saturating_add(1))));
        let appends = proposal.removes.is_empty() && !proposal.is_exclusive;
        let parameters = json!({"outputMode": if appends { "Append" } else { "Update" }, "queryId": note.pipeline});
        let details = [
            ("timestamp", json!(in_commit_timestamp.unwrap_or(now))),
            ("operation", json!(proposal.upkeep.unwrap_or("STREAMING UPDATE"))),
            ("operationParameters", if proposal.upkeep.is_some() { json!({}) } else { parameters }),
            ("isBlindAppend", json!(appends)),
            ("engineInfo", json!(concat!("Alluvium/", env!("CARGO_PKG_VERSION")))),
        ];
        let details = details.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();

        let mut actions = vec![Action::default()];
        if current.is_none_or(|current| current.protocol != definition.protocol) {
            actions.push(Action { protocol: Some(Box::new(definition.protocol.clone())), ..Action::default() });
        }
        if current.is_none_or(|current| current.metadata != definition.metadata) {
            actions.push(Action { meta_data: Some(Box::new(definition.metadata.clone())), ..Action::default() });
        }
        actions.extend(txns.into_iter().map(|txn| Action { txn: Some(txn), ..Action::default() }));
        actions.extend(
            proposal
                .removes
                .iter()
                .map(|remove| Action { remove: Some(Box::new(remove.clone())), ..Action::default() }),
        );
        actions
            .extend(proposal.adds.iter().map(|add| Action { add: Some(Box::new(add.clone())), ..Action::default() }));
        actions
            .extend(proposal.feed.iter().map(|file| Action { cdc: Some(Box::new(file.clone())), ..Action::default() }));
        note.actions = Some(actions.len());
        actions[0].commit_info = Some(Box::new(CommitInfo { in_commit_timestamp, note: Some(note), details }));
        Ok(actions)
    }
}
