//! One flush of a pipeline that has a key, many tables, or `--include` or `--exclude`.
//!
//! Every table's share is folded before any is committed, so a flush that is too bad leaves no
//! trace. The routed tables are then committed side by side, and the root after them.

mod collect;
mod commit;
mod prepare;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::Mutex;

use self::collect::Collected;
pub use self::collect::Collector;
use self::commit::{Cover, Ending};
use self::prepare::Prepared;
use super::flush::Flush;
use super::lane::{Lane, Role};
use super::tables::{PARALLEL_TABLES, Tables};
use super::{Intent, Pipeline};
use crate::decode::OnBadRecord;
use crate::lookup::Documents;
use crate::meter::{Counts, Meter};
use crate::record::{MessageId, Positions};
use crate::source::{Delivery, Source};
use crate::table::{Allowance, DeadLetters, Overdrawn, Stale};

/// How long a key change's create waits for its delete, which may be in another partition.
const LINGER: Duration = Duration::from_secs(2);

/// What the tables of one flush have in common.
struct Shared<'a> {
    collected: &'a Collected,
    delivery: Delivery,
    source: &'a dyn Source,
    resumed_from: &'a Positions,
    letters: &'a Mutex<DeadLetters>,
    documents: Option<&'a dyn Documents>,
    meter: &'a Meter,
    /// Dead letters with records for several tables. Only the root, which comes last, consumes them.
    split_letters: HashSet<MessageId>,
}

/// The routed tables' shares by their folders, and the root's.
type Shares = (BTreeMap<String, Prepared>, Prepared);

impl Pipeline {
    /// `None` if the flush is to be gathered again.
    pub(super) async fn land_changes(&mut self, intent: Intent) -> Result<Option<Flush>> {
        let (mut collected, were_open) = (Collected::default(), self.tables.routed.len());
        self.collect(&mut collected).await?;
        let (shares, mut flush) = loop {
            let mut flush = Flush { halted: collected.halted.clone(), ..Flush::default() };
            collected.batches.iter().for_each(|(batch, _)| flush.cover(batch.clone()));
            if self.exclude_landed(&flush).await? {
                return Ok(None);
            }
            let source = &*self.intake.source;
            let route = |(folder, members): (&String, &Vec<usize>)| {
                (folder.clone(), members.first().map(|first| collected.changes[*first].route.clone()))
            };
            self.tables.open_routed(collected.routed.iter().map(route), source).await?;
            // A table that has just been opened may have consumed some of the letters that have been read.
            if self.tables.routed.len() > were_open && source.delivery() == Delivery::Letters {
                return self.restart().await.map(|()| None);
            }
            let Some(shares) = self.prepare_or_cut(&collected).await? else { return Ok(None) };
            let all = || shares.0.values().chain([&shares.1]);
            if collected.halted.is_none() && all().any(|share| share.folded.is_overtaken) && self.intake.linger(LINGER)
            {
                self.collect(&mut collected).await?;
                continue;
            }
            let letters = all()
                .flat_map(|share| share.folded.letters.iter().map(|(index, letter)| (share.members[*index], letter)));
            match letters.min_by_key(|(change, _)| *change) {
                Some((change, letter)) if self.config.decode.on_bad_record == OnBadRecord::Fail => {
                    collected.halt_before(change, letter.clone())
                }
                _ => break (shares, flush),
            }
        };

        let mut judged = Flush { counts: flush.counts, ..Flush::default() };
        shares.0.values().chain([&shares.1]).for_each(|share| judged.add_changes(&share.folded));
        if intent == Intent::Rehearse {
            return Ok(Some(judged));
        }
        self.config.max_bad_share.map_or(Ok(()), |most| judged.check_bad_share(most))?;
        drop(judged);
        if let Some(stale) = self.commit_shares(&collected, shares, &mut flush).await? {
            self.meter.landed(Counts { messages: 0, ..flush.counts });
            return self.recover(stale).await.map(|()| None);
        }
        for lane in self.tables.lanes() {
            lane.keys.shrink().await?;
        }
        Ok(Some(flush))
    }

    /// Splits the pipeline into what its tables share, the routed tables and the root.
    fn split<'a>(
        &'a mut self,
        collected: &'a Collected,
        resumed_from: &'a Positions,
    ) -> (Shared<'a>, &'a mut BTreeMap<String, Lane>, &'a mut Lane) {
        let (Tables { root, routed, letters, .. }, source) = (&mut self.tables, &*self.intake.source);
        let (delivery, documents) = (source.delivery(), self.documents.as_deref());
        let mut shared = Shared {
            collected,
            delivery,
            source,
            resumed_from,
            letters,
            documents,
            meter: &self.meter,
            split_letters: HashSet::new(),
        };
        if delivery == Delivery::Letters {
            let mut met = HashSet::new();
            let ids = collected.routed.values().chain([&collected.root]).flat_map(|members| shared.identities(members));
            shared.split_letters = ids.map(|identity| identity.id).filter(|id| !met.insert(*id)).collect();
        }
        (shared, routed, root)
    }

    /// A short change may need a long stored value. `None` if the flush is to be gathered again, with fewer messages.
    async fn prepare_or_cut(&mut self, collected: &Collected) -> Result<Option<Shares>> {
        let messages = collected.batches.iter().map(|(batch, _)| batch.messages.len()).sum::<usize>();
        let messages = messages.min(self.intake.most_messages);
        let allowance = Allowance::new(if messages > 1 { self.room_for_changes() / 2 } else { usize::MAX });
        let prepared = self.prepare(collected, &allowance).await;
        let fitting = ((messages as f64 * 0.8 / allowance.share_needed()) as usize).max(1);
        match prepared {
            Err(error) if error.is::<Overdrawn>() => {
                self.intake.most_messages = fitting.min(messages - 1);
                self.intake.replay(&self.tables.root.seen).await.map(|()| None)
            }
            prepared => {
                let most = &mut self.intake.most_messages;
                *most = fitting.clamp(*most, most.saturating_mul(2));
                prepared.map(Some)
            }
        }
    }

    async fn prepare(&mut self, collected: &Collected, allowance: &Arc<Allowance>) -> Result<Shares> {
        let resumed_from = Positions::new();
        let (shared, routed, root) = self.split(collected, &resumed_from);
        let lanes = routed.iter_mut().filter_map(|(folder, lane)| Some((folder, lane, collected.routed.get(folder)?)));
        let prepare = async |(folder, lane, members): (&String, &mut Lane, &Vec<usize>)| {
            anyhow::Ok((folder.clone(), lane.prepare(members.clone(), &shared, allowance).await?))
        };
        let routed = stream::iter(lanes).map(prepare).buffer_unordered(PARALLEL_TABLES).try_collect().await?;
        Ok((routed, root.prepare(collected.root.clone(), &shared, allowance).await?))
    }

    /// Adds to `flush` what lands, even if the flush as a whole then proves stale.
    async fn commit_shares(
        &mut self,
        collected: &Collected,
        (mut shares, root_share): Shares,
        flush: &mut Flush,
    ) -> Result<Option<Stale>> {
        let resumed_from = self.tables.root.seen.clone();
        self.tables.unrecorded.retain(|id, _| !resumed_from.contains_key(id));
        let tables = self.tables.unrecorded.clone();
        let (shared, routed, root) = self.split(collected, &resumed_from);
        let lanes = routed.iter_mut().filter_map(|(folder, lane)| Some((lane, shares.remove(folder)?)));
        let land = async |(lane, share): (&mut Lane, Prepared)| {
            let ending = lane.land(share, None, &shared).await?;
            anyhow::Ok((lane.finish(&ending, &shared).await, ending))
        };
        let endings: Vec<_> = stream::iter(lanes).map(land).buffer_unordered(PARALLEL_TABLES).try_collect().await?;
        let (mut consumed, mut stale) = (HashSet::new(), None);
        for (ids, ending) in endings {
            consumed.extend(ids);
            stale = stale.or(ending.add_to(flush));
        }
        if stale.is_some() {
            return Ok(stale);
        }
        let mut cover = Cover {
            positions: flush.positions.clone(),
            identities: flush.identities.clone(),
            tables,
            ..Cover::default()
        };
        for lane in collected.routed.keys().filter_map(|folder| routed.get(folder)) {
            let entry = lane.entry_in_root();
            cover.has_new_table |= !entry.is_empty() && lane.matches_root(&root.seen) != Some(true);
            cover.tables.extend(entry);
        }
        match shared.delivery {
            Delivery::Queue if root.role == Role::Root => cover.identities = shared.identities(&root_share.members),
            _ => cover.identities.retain(|identity| !consumed.contains(&identity.id)),
        }
        let ending = root.land(root_share, Some(&cover), &shared).await?;
        root.finish(&ending, &shared).await;
        Ok(ending.add_to(flush))
    }
}

impl Lane {
    /// What follows a commit. Gives the dead letters that it consumed.
    async fn finish(&mut self, ending: &Ending, shared: &Shared<'_>) -> Vec<MessageId> {
        let Ending::Committed(share) = ending else { return Vec::new() };
        self.warn_of_ignored(share.folded.ignored.clone());
        for notice in &share.folded.notices {
            self.warn(format!("{}: {notice}", self.table.name()));
        }
        let happened = share.members.iter().rev().find_map(|member| shared.collected.changes[*member].logged.time);
        self.report(shared.meter, share.folded.applied as u64, happened);
        if self.role == Role::Routed {
            self.table.checkpoint_if_due().await;
        }
        let consumed = (shared.delivery == Delivery::Letters).then(|| self.cover(&share.members, shared).identities);
        consumed.into_iter().flatten().map(|identity| identity.id).collect()
    }
}

impl Ending {
    fn add_to(self, flush: &mut Flush) -> Option<Stale> {
        flush.counts.commits += u64::from(matches!(self, Self::Committed(_)));
        match self {
            Self::Stale(stale) => return Some(stale),
            Self::Committed(share) | Self::Unchanged(share) => {
                flush.add_changes(&share.folded);
                flush.counts.duplicates += share.duplicates as u64;
            }
        }
        None
    }
}
