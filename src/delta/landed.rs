//! Which messages are in the table already, for sources that have ids and no positions.
//!
//! Each commit's note lists its messages' ids. A message can only be in a commit that was made
//! after its first receipt, so only those notes are read, and the recent ones stay in memory.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::log::note::{Horizon, Ids, MessageNote};
use super::log::{Log, Version, note_in};
use crate::model::{CLOCK_MARGIN, Identity, MessageId, OnDataLoss};
use crate::runtime::Safeguard;

const REMEMBERED_MILLIS: i64 = 15 * 60_000;
/// So many versions back, ids are compared without relying on messages' sending times.
const ALWAYS_COMPARED: u64 = 128;
const PARALLEL_READS: u64 = 32;

/// The messages of one flush.
#[derive(Clone)]
pub struct IdsToCheck {
    pub(super) ids: Arc<[MessageId]>,
    /// Sorted, in milliseconds.
    sent: Arc<[i64]>,
    /// No commit before this time can hold any of them.
    earliest: i64,
    /// When the last of them was first received. By the service's clock, their commit is no earlier.
    pub(super) latest: i64,
}

impl IdsToCheck {
    pub fn new(messages: &[Identity]) -> Option<Self> {
        let earliest = messages.iter().map(|message| message.first_received).min()?.before(CLOCK_MARGIN).millis();
        let latest = messages.iter().map(|message| message.first_received).max()?.millis();
        let mut ids: Vec<_> = messages.iter().map(|message| message.id).collect();
        let mut sent: Vec<_> = messages.iter().map(|message| message.sent.millis()).collect();
        ids.sort_unstable();
        sent.sort_unstable();
        Some(Self { ids: ids.into(), sent: sent.into(), earliest, latest })
    }

    /// The earliest and the latest sending time.
    pub(super) fn sent(&self) -> [i64; 2] {
        [self.sent[0], self.sent[self.sent.len() - 1]]
    }

    fn any_sent_within(&self, [from, to]: [i64; 2]) -> bool {
        self.sent.get(self.sent.partition_point(|sent| *sent < from)).is_some_and(|sent| *sent <= to)
    }
}

/// What is known of the commits in `versions`, and of all those before them.
#[derive(Default)]
pub struct LandedIds {
    table: String,
    versions: std::ops::Range<u64>,
    commits: VecDeque<Commit>,
    before: Option<Horizon>,
    /// Our own last commit's ids, which need not be read back.
    own: Option<(Version, Arc<[MessageId]>)>,
    pub(super) memory: usize,
    pub(super) on_data_loss: OnDataLoss,
}

struct Commit {
    version: Version,
    time: i64,
    sent: [i64; 2],
    before: Option<Horizon>,
    /// The note's file. Inline ids are read from the entry again if they have been let go.
    file: Option<Ids>,
    ids: Option<Arc<[MessageId]>>,
    was_read: bool,
}

impl LandedIds {
    pub(super) fn remember(&mut self, version: Version, messages: &IdsToCheck) {
        self.own = Some((version, messages.ids.clone()));
    }

    /// The sorted ids of those messages that the versions from `first` on hold.
    pub(super) async fn find(&mut self, log: &Log, messages: &IdsToCheck, first: Version) -> Result<Vec<MessageId>> {
        self.follow(log).await?;
        self.reach_back(log, messages, first).await?;
        let (mut found, mut room) = (Vec::new(), self.memory);
        for commit in self.commits.iter_mut().rev() {
            if commit.version >= first && commit.time >= messages.earliest && !log.is_undone(commit.version) {
                let is_recent = !commit.was_read && commit.version.0 + ALWAYS_COMPARED >= self.versions.end;
                if commit.ids.is_none() && (is_recent || messages.any_sent_within(commit.sent)) {
                    commit.ids = commit.read(log).await?;
                    commit.was_read = true;
                    if commit.ids.is_none() && messages.any_sent_within(commit.sent) {
                        lost(log, commit.version, self.on_data_loss)?;
                    }
                }
                found.extend(commit.ids.iter().flat_map(|ids| in_both(ids, &messages.ids)));
            }
            room = room.saturating_sub(commit.ids.as_ref().map_or(0, |ids| size_of_val(&ids[..])));
            commit.ids.take_if(|_| room == 0);
        }
        let forgotten = messages.earliest.min(log.store.world.now().millis() - REMEMBERED_MILLIS);
        while let Some(oldest) = self.commits.pop_front_if(|oldest| oldest.time < forgotten) {
            self.versions.start = oldest.version.0 + 1;
            self.before = Some(Horizon::after(oldest.before, oldest.time, oldest.sent[1]));
        }
        found.retain(|_| log.store.world.has(Safeguard::MessageIds));
        found.sort_unstable();
        found.dedup();
        Ok(found)
    }

    /// Takes in the commits since the last look.
    async fn follow(&mut self, log: &Log) -> Result<()> {
        let (table, end) =
            (log.definition.as_ref().map_or("", |definition| definition.id()), Version::after(log.version).0);
        let mut is_followed =
            self.table == table && (self.versions.end..self.versions.end + ALWAYS_COMPARED).contains(&end);
        while is_followed && self.versions.end < end {
            match self.commit(log, Version(self.versions.end), 0).await? {
                Some(commit) => self.commits.extend(commit),
                None => is_followed = false,
            }
            self.versions.end += 1;
        }
        if !is_followed {
            self.own.take_if(|_| !self.table.is_empty() && self.table != table);
            (self.table, self.versions, self.before) = (table.to_owned(), end..end, Horizon::stored(log.positions()));
            self.commits.clear();
        }
        Ok(())
    }

    /// Takes in older commits for as long as one of them could hold a suspect.
    async fn reach_back(&mut self, log: &Log, messages: &IdsToCheck, first: Version) -> Result<()> {
        let could_hold = |before: Horizon| before.sent_up_to >= messages.sent()[0];
        let (mut ahead, mut held) = (1, 0);
        while let Some(before) =
            self.before.filter(|before| before.time >= messages.earliest && self.versions.start > first.0)
            && (could_hold(before) || self.versions.end - self.versions.start < ALWAYS_COMPARED)
        {
            let versions =
                (self.versions.start.saturating_sub(ahead).max(first.0)..self.versions.start).rev().map(Version);
            ahead = (ahead * 2).min(PARALLEL_READS);
            for commit in futures::future::try_join_all(versions.map(|version| self.commit(log, version, held))).await?
            {
                let Some(commit) = commit else {
                    let is_needed =
                        self.before.is_some_and(|before| before.time >= messages.earliest && could_hold(before));
                    return if is_needed {
                        lost(log, Version(self.versions.start - 1), self.on_data_loss)
                    } else {
                        Ok(())
                    };
                };
                self.versions.start -= 1;
                if let Some(commit) = commit {
                    held += commit.ids.as_ref().map_or(0, |ids| size_of_val(&ids[..]));
                    self.before = commit.before;
                    self.commits.push_front(commit);
                }
            }
        }
        Ok(())
    }

    /// `None` if the entry has been cleaned away, and `Some(None)` if it lists no messages.
    async fn commit(&self, log: &Log, version: Version, held: usize) -> Result<Option<Option<Commit>>> {
        let Some(actions) = log.entry(version).await? else { return Ok(None) };
        let Some(MessageNote { ids, time, sent, before }) = note_in(actions).and_then(|note| note.messages) else {
            return Ok(Some(None));
        };
        let loaded = match (&self.own, &ids) {
            (Some((own, ids)), _) if *own == version => Some(ids.clone()),
            (_, Ids::Base64(_)) if held < self.memory => ids.load(&log.store).await?.map(Into::into),
            _ => None,
        };
        let file = matches!(ids, Ids::File(_)).then_some(ids);
        Ok(Some(Some(Commit { version, time, sent, before, file, was_read: loaded.is_some(), ids: loaded })))
    }
}

impl Commit {
    async fn read(&self, log: &Log) -> Result<Option<Arc<[MessageId]>>> {
        let ids = match &self.file {
            Some(file) => Some(file.clone()),
            None => log.note(self.version).await?.and_then(|note| note.messages).map(|note| note.ids),
        };
        let Some(ids) = ids else { return Ok(None) };
        Ok(ids.load(&log.store).await.with_context(|| format!("version {}", self.version))?.map(Into::into))
    }
}

fn in_both<'a>(a: &'a [MessageId], b: &'a [MessageId]) -> impl Iterator<Item = MessageId> + 'a {
    let (few, many) = if a.len() < b.len() { (a, b) } else { (b, a) };
    few.iter().copied().filter(|id| many.binary_search(id).is_ok())
}

fn lost(log: &Log, version: Version, policy: OnDataLoss) -> Result<()> {
    let what = format!(
        "the message ids of version {version} of {} have been cleaned away, so it is not known whether some messages have landed; \
         keep the log for longer than the queue's retention",
        log.store.name()
    );
    policy.report(&what, "risk doubling these")
}
