//! Tells whether messages are gone, and where reading goes on if they are.

use anyhow::Result;
use rdkafka::Offset;
use rdkafka::consumer::Consumer;

use super::Poller;
use crate::source::kafka::client;
use crate::source::kafka::partitions::Check;
use crate::source::kafka::position::{PartitionId, Position};
use crate::source::{Event, lost};

impl Poller<'_> {
    /// Another member may have dealt with the loss, so it is judged only by the table's latest positions.
    pub(super) fn doubt(&mut self) {
        self.hand_on();
        if !std::mem::replace(&mut self.is_in_doubt, true) {
            self.outbox.send(Ok(Event::Realign), 0);
        }
    }

    /// The client has seen a log change, and does not say whose.
    pub(super) fn check_again(&mut self) -> Result<()> {
        // The same poll may have brought a rebalance, and only what is ours after it can be assigned again.
        let rebalance = self.client.context().news().rebalance.take();
        rebalance.map_or(Ok(()), |rebalance| self.rebalance(rebalance))?;
        self.hand_on();
        let ids = self.assigned();
        ids.iter().for_each(|id| self.partitions.get(id).check = Check::Strict);
        if ids.is_empty() { Ok(()) } else { self.assign_again(ids) }
    }

    pub(super) fn judge(&mut self) -> Result<()> {
        let ids = self.assigned();
        let (firsts, ends) =
            (client::offsets(self.client, &ids, Offset::Beginning)?, client::offsets(self.client, &ids, Offset::End)?);
        for id in &ids {
            let (partition, (first, end), (topic, number)) = (self.partitions.get(id), (firsts[id], ends[id]), id);
            let Some(Position { epoch, offset }) = partition.last else { continue };
            let (what, epoch) = if offset >= end {
                (format!("ends before offset {offset}, which has landed, so it was made anew or cut short"), epoch + 1)
            } else if partition.check == Check::Failed {
                let what = "so it was made anew or cut short, and what it holds up to there may not have landed";
                (format!("no longer has the message that landed last, at offset {offset}, {what}"), epoch + 1)
            } else if offset.saturating_add(1) < first {
                (format!("starts at offset {first}, and what followed {offset} was deleted unread"), epoch)
            } else {
                // Retention has taken a message that had landed, which is no loss.
                partition.fingerprint.take_if(|last| last.offset < first);
                continue;
            };
            lost(self.settings.on_data_loss, &format!("partition {number} of {topic:?} {what}"))?;
            // Where the two logs part is not known, so only the start skips nothing.
            let last = *partition.last.insert(Position { epoch, offset: first - 1 });
            (partition.fingerprint, partition.is_done) = (None, false);
            partition.end = partition.end.map(|old| old.min(end));
            let positions = partition.keys.at(last, None);
            self.store(positions);
        }
        self.assign_again(ids)
    }

    fn assigned(&self) -> Vec<PartitionId> {
        self.partitions.assigned().map(|(id, _)| id.clone()).collect()
    }

    /// A partition that has met an offset out of range is stopped, and no seek starts it again.
    fn assign_again(&mut self, ids: Vec<PartitionId>) -> Result<()> {
        if client::is_cooperative(self.client) {
            self.client.incremental_unassign(&client::list(ids.iter().map(|id| (id.clone(), Offset::Invalid)))?)?;
        }
        self.client.context().news().forget_ends();
        self.assign(ids)
    }
}
