//! Where a run with `--drain` or `--until` ends.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use rdkafka::Offset;
use rdkafka::consumer::Consumer;

use super::Poller;
use crate::source::Event;
use crate::source::kafka::client;
use crate::source::kafka::partitions::{Check, Partition};
use crate::source::kafka::position::PartitionId;

/// How often the table is looked at while other members finish their partitions.
const WAITING_FOR_OTHERS: Duration = Duration::from_secs(1);
/// After this long with no rebalance, no more partitions are on their way to us.
const SETTLED: Duration = Duration::from_secs(12);

impl Poller<'_> {
    /// `ends` are where the client found partitions to end, if it has since had nothing left to give.
    pub(super) fn finish_ended(&mut self, ends: BTreeMap<PartitionId, i64>) -> Result<()> {
        // Transaction markers and compaction leave gaps, so the last message may be short of the end.
        // With nothing left to poll, all that was fetched before an end was found has been taken.
        let is_done = |(id, partition): &(&PartitionId, &Partition)| {
            partition.is_read() || (partition.end.is_some() && ends.get(*id).copied() >= partition.end)
        };
        let done: Vec<_> = self
            .partitions
            .assigned()
            .filter(|(_, partition)| !partition.is_done)
            .filter(is_done)
            .map(|(id, _)| id.clone())
            .collect();
        for id in done {
            let partition = self.partitions.get(&id);
            partition.end_check();
            if partition.check == Check::Passed {
                partition.end.and_then(|end| partition.pass(end - 1)).into_iter().for_each(|end| self.store(end));
                self.finish(&id)?;
            }
        }
        Ok(())
    }

    pub(super) fn finish(&mut self, id: &PartitionId) -> Result<()> {
        self.partitions.get(id).is_done = true;
        Ok(self.client.pause(&client::list([(id.clone(), Offset::Invalid)])?)?)
    }

    /// A drain stops at the ends as they are when it starts, and `--until` as they are at that time.
    pub(super) fn find_ends(&mut self) -> Result<()> {
        if self.has_ends || !(self.settings.drains || self.settings.until.is_some_and(|until| self.world.now() > until))
        {
            return Ok(());
        }
        let ids: Vec<_> = self.partitions.all.keys().cloned().collect();
        let mut is_in_doubt = false;
        for (id, end) in client::offsets(self.client, &ids, Offset::End)? {
            let partition = self.partitions.get(&id);
            partition.end = Some(end);
            is_in_doubt |= partition.last.is_some_and(|last| last.offset >= end);
        }
        // Such a partition would pass for one that has been read to its end.
        (self.has_ends, self.is_in_doubt) = (true, self.is_in_doubt || is_in_doubt);
        Ok(())
    }

    pub(super) fn end_if_done(&mut self) {
        let is_over =
            |partition: &Partition| partition.is_done || partition.has_reached_end() || partition.end.is_none();
        // A partition's owner checks it, and until the first rebalance that may be any member.
        let is_unchecked = |partition: &Partition| {
            (partition.is_assigned || self.rebalanced_at.is_none())
                && !partition.is_done
                && partition.end.is_some()
                && partition.fingerprint.is_some()
                && partition.check != Check::Passed
        };
        if self.has_ended
            || self.partitions.all.values().any(is_unchecked)
            || self.is_in_doubt
            || !self.has_ends
            || !self.partitions.assigned().all(|(_, partition)| is_over(partition))
        {
            return;
        }
        // The table does not show where another member's --until stopped it.
        let is_settled =
            self.settings.until.is_some() && self.rebalanced_at.is_some_and(|time| time.elapsed() > SETTLED);
        if is_settled || self.partitions.all.values().all(is_over) {
            self.has_ended = true;
            self.outbox.send(Ok(Event::End), 0);
        } else if self.rebalanced_at.is_some()
            && self.looked_at.elapsed() > WAITING_FOR_OTHERS
            && self.outbox.is_empty()
        {
            self.looked_at = Instant::now();
            self.outbox.send(Ok(Event::Realign), 0);
        }
    }
}
