//! Lands one flush. Every table's share is staged before any is committed, so a flush that is too bad leaves no
//! trace. The routed tables are then committed side by side, and the root after them.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};

use super::commit::Record;
use super::flush::{Flush, Routed, Sample, Share, Tally};
use super::mirror::Retreat;
use super::positions::{PositionCheck, receipts_of};
use super::stage::{Allowances, Staged};
use super::tables::{PARALLEL_TABLES, Tables};
use super::writer::{Role, Shared, TableWriter};
use crate::delta::{IdsToCheck, Stale};
use crate::format::OnBadRecord;
use crate::lookup::Documents;
use crate::meter::{Counts, Meter};
use crate::model::{DeadLetter, MessageId, Progress};
use crate::runtime::{Allowance, Overdrawn};

/// The circumstances of a flush.
pub struct Landing<'a> {
    pub check: &'a PositionCheck,
    pub documents: Option<&'a dyn Documents>,
    pub meter: &'a Meter,
    /// The size to aim at for a file.
    pub parquet_bytes: usize,
    /// How many parts it could be cut into.
    pub parts: usize,
    /// It could be kept open a little longer.
    pub may_linger: bool,
    /// It is counted, and nothing is written.
    pub is_rehearsal: bool,
}

pub enum Outcome {
    Landed {
        tally: Box<Tally>,
        progress: Progress,
        /// How many of such parts a flush has memory for.
        fitting: usize,
    },
    Redo(Redo),
}

/// Why a flush must be gathered again. No more of it has landed than is safe to meet again.
pub enum Redo {
    /// The tables have other columns or rows by now.
    Replay,
    /// Reading must resume from the tables' positions.
    Restart,
    /// The table has the messages with these ids, which are sorted.
    Exclude(Vec<MessageId>),
    /// Its rows fit in memory only for this many parts.
    Cut(usize),
    /// It must end after this many parts, before a bad record.
    Halt(usize, Box<DeadLetter>),
    /// It has half of a key change, and the other half may be about to come.
    Linger,
    /// The copied rows of these database tables must be events, one by one.
    Expand(Vec<String>),
}

impl From<Stale> for Outcome {
    fn from(stale: Stale) -> Self {
        Self::Redo(if stale == Stale::Positions { Redo::Restart } else { Redo::Replay })
    }
}

impl Tables {
    pub async fn land(&mut self, flush: Flush, landing: Landing<'_>) -> Result<Outcome> {
        let outcome = Box::pin(self.try_to_land(flush, landing)).await;
        let has_landed = matches!(outcome, Ok(Outcome::Landed { .. }));
        self.routed.values_mut().for_each(|writer| writer.unfenced.end_flush(has_landed));
        match outcome {
            Err(error) => match error.downcast()? {
                Retreat::Expand(name) => Ok(Outcome::Redo(Redo::Expand(vec![name]))),
                Retreat::Restart => self.refresh_root().await.map(|()| Outcome::Redo(Redo::Restart)),
            },
            landed => landed,
        }
    }

    /// Has each table follow its database. Gives the names of those that cannot take their first copy whole.
    async fn follow_databases(
        &mut self,
        share: &Share,
        shares: &BTreeMap<String, Routed>,
        writes: bool,
    ) -> Result<Vec<String>> {
        let own = if let Share::Events(events) = share { Some((&mut self.root, events)) } else { None };
        let routed = self.routed.iter_mut().filter_map(|(folder, writer)| Some((writer, &shares.get(folder)?.events)));
        let mut refused = Vec::new();
        for (writer, events) in Vec::from_iter(routed.chain(own)) {
            writer.follow_database(events, &self.budgets, writes).await?;
            if !writer.takes_whole(events).await? {
                refused.extend(events.relation().map(|relation| relation.full_name()));
            }
        }
        Ok(refused)
    }

    async fn try_to_land(&mut self, flush: Flush, landing: Landing<'_>) -> Result<Outcome> {
        let Flush { messages, mut progress, filtered, root: share, routed: shares, permit: _permit } = flush;
        if let Some(ids) = IdsToCheck::new(&progress.messages) {
            let landed = self.root.table.already_landed(&ids).await?;
            if !landed.is_empty() {
                return Ok(Outcome::Redo(Redo::Exclude(landed)));
            }
        }
        let (were_open, is_redrive) = (self.routed.len(), !progress.letters.is_empty());
        self.open_routed(shares.iter().map(|(folder, share)| (&**folder, &*share.options)).collect(), landing.check)
            .await?;
        // A table that has just been opened may have consumed some of the letters that have been read.
        if self.routed.len() > were_open && is_redrive {
            return Ok(Outcome::Redo(Redo::Restart));
        }

        let refused = self.follow_databases(&share, &shares, !landing.is_rehearsal).await?;
        if !refused.is_empty() {
            return Ok(Outcome::Redo(Redo::Expand(refused)));
        }
        let (mut met, Self { root, routed, letters, budgets, unrecorded, .. }) = (HashSet::new(), &mut *self);
        let root_events = if let Share::Events(events) = &share { Some(events) } else { None };
        let all_events = shares.values().map(|share| &share.events).chain(root_events).filter(|_| is_redrive);
        let shared = &Shared {
            documents: landing.documents,
            has_messages: messages > 0,
            meter: landing.meter,
            budgets,
            letters,
            limits: budgets.writer_limits(landing.parquet_bytes, shares.len().min(PARALLEL_TABLES)),
            split_letters: all_events
                .flat_map(|events| receipts_of(events).letters)
                .filter(|id| !met.insert(*id))
                .collect(),
        };
        let root_ids = root_events.filter(|_| root.role == Role::Root).map(|events| receipts_of(events).messages);

        let limit = if landing.parts > 1 { budgets.flush_bytes() / 6 } else { usize::MAX };
        let allowance = &Allowances::new(|| Allowance::new(&budgets.flushes, limit));
        let mut events: BTreeMap<_, _> = shares.into_iter().map(|(folder, share)| (folder, share.events)).collect();
        let (mut writers, events): (Vec<_>, Vec<_>) =
            routed.iter_mut().filter_map(|(folder, writer)| Some((writer, events.remove(folder)?))).unzip();
        let staging = async {
            let stages: Vec<_> = writers
                .iter_mut()
                .zip(events)
                .map(|(writer, events)| writer.stage(events, shared, allowance))
                .collect();
            let routed: Vec<_> = stream::iter(stages).buffered(PARALLEL_TABLES).try_collect().await?;
            let root = match share {
                Share::Rows(rows) => root.stage_rows(*rows),
                Share::Events(events) => Some(root.stage(events, shared, allowance).await?),
            };
            anyhow::Ok((routed, root))
        };
        let (staged, share) = (staging.await, allowance.nulls.share_needed().max(allowance.stored.share_needed()));
        let fitting = ((landing.parts as f64 * 0.8 / share) as usize).max(1);
        let (staged, root_staged) = match staged {
            Err(error) if error.is::<Overdrawn>() => {
                return Ok(Outcome::Redo(Redo::Cut(fitting.min(landing.parts - 1))));
            }
            Err(error) => return Err(error),
            Ok((_, None)) => return Ok(Outcome::Redo(Redo::Replay)),
            Ok((staged, Some(root))) => (staged, root),
        };

        for (writer, staged) in writers.iter().map(|writer| &**writer).zip(&staged).chain([(&*root, &root_staged)]) {
            writer.check_aliases(&staged.definition.columns)?;
        }
        let mut shares =
            writers.iter_mut().map(|writer| &mut **writer).zip(&staged).chain([(&mut *root, &root_staged)]);
        let waits = |(writer, staged): &(&mut TableWriter, &Staged)| writer.must_wait(&staged.definition);
        if let Some((writer, staged)) = shares.find(waits).filter(|_| !landing.is_rehearsal) {
            writer.wait_for_rewrite(&staged.definition, budgets).await?;
            return Ok(Outcome::Redo(Redo::Replay));
        }
        drop(shares);

        let counts = Counts { messages: messages as u64, filtered, ..Counts::default() };
        let mut tally = Tally { counts, ..Tally::default() };
        let (all, mut judged) =
            (staged.iter().chain([&root_staged]), Tally { counts: tally.counts, ..Tally::default() });
        all.clone().for_each(|staged| judged.add(&staged.tally));
        if let Some(redo) = objection(all, &landing, root.options.decode.on_bad_record) {
            return Ok(Outcome::Redo(redo));
        }
        if landing.is_rehearsal {
            let all = writers.iter().map(|writer| &**writer).zip(staged).chain([(&*root, root_staged)]);
            for (writer, Staged { tally, definition, merged, .. }) in
                all.filter(|(writer, _)| writer.role != Role::Root)
            {
                let (table, rows) =
                    (writer.table.name().to_owned(), merged.map(|it| it.folded.rows).unwrap_or_default());
                judged.samples.push(Sample {
                    table,
                    waits: writer.must_wait(&definition),
                    is_new: writer.table.layout().is_none(),
                    definition,
                    rows,
                });
                judged.remarks.extend(tally.remarks);
            }
            return Ok(Outcome::Landed { tally: Box::new(judged), progress, fitting });
        }
        root.options.max_bad_share.map_or(Ok(()), |most| judged.check_bad_share(most))?;

        let unstreamed: Vec<_> =
            writers.iter().filter(|writer| !writer.has_streamed()).filter_map(|writer| writer.folder.clone()).collect();
        let record = || Record::Routed(landing.check, &root.seen);
        let commits: Vec<_> =
            writers.iter_mut().zip(staged).map(|(writer, staged)| writer.land(staged, record(), shared)).collect();
        let outcomes: Vec<_> = stream::iter(commits).buffer_unordered(PARALLEL_TABLES).try_collect().await?;
        let (mut consumed, mut stale) = (HashSet::new(), None);
        for outcome in outcomes {
            match outcome {
                Ok(landed) => {
                    tally.add(&landed.tally);
                    consumed.extend(landed.consumed_letters);
                }
                Err(why) => stale = stale.or(Some(why)),
            }
        }
        if stale.is_none() {
            unrecorded.retain(|id, _| !root.seen.contains_key(id));
            let (mut tables, mut is_needed) = (unrecorded.clone(), messages > 0 && root_staged.merged.is_none());
            is_needed |=
                (messages > 0 || (root.options.reconfigures && root.table.version().is_some())) && root.must_remember();
            for writer in writers {
                let entry = writer.entry_in_root();
                is_needed |= !entry.is_empty() && writer.matches_root(&root.seen) != Some(true);
                tables.extend(entry);
            }
            // Each of many tables remembers its own messages.
            let own = Progress {
                positions: std::mem::take(&mut progress.positions),
                messages: root_ids.unwrap_or_else(|| progress.messages.clone()),
                letters: progress.letters.iter().copied().filter(|id| !consumed.contains(id)).collect(),
                echoes: Vec::new(),
            };
            match root.land(root_staged, Record::Root { progress: &own, tables, is_needed }, shared).await? {
                Ok(landed) => tally.add(&landed.tally),
                Err(why) => stale = Some(why),
            }
        }
        for folder in unstreamed {
            if self.routed.get(&*folder).is_some_and(TableWriter::has_streamed) {
                self.look_for_parent(&folder, landing.check).await?;
            }
        }
        let Some(stale) = stale else { return Ok(Outcome::Landed { tally: Box::new(tally), progress, fitting }) };
        landing.meter.landed(Counts { messages: 0, filtered: 0, ..tally.counts });
        Ok(stale.into())
    }
}

/// What speaks against committing the flush as it is.
fn objection<'s>(
    all: impl Iterator<Item = &'s Staged> + Clone,
    landing: &Landing,
    policy: OnBadRecord,
) -> Option<Redo> {
    let folds = all.filter_map(|staged| Some((&staged.merged.as_ref()?.folded, staged.tally.letters.first())));
    if landing.may_linger && folds.clone().any(|(folded, _)| folded.is_overtaken) {
        return Some(Redo::Linger);
    }
    let bad =
        folds.filter(|_| policy == OnBadRecord::Fail).filter_map(|(folded, letter)| folded.good_messages.zip(letter));
    bad.min_by_key(|(good, _)| *good).map(|(good, letter)| Redo::Halt(good, Box::new(letter.clone())))
}
