//! The messages that have been received and not yet committed, and when each will show again.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::model::MessageId;

/// SQS hides a message for at most twelve hours from its receipt.
pub const LONGEST_HIDING: Duration = Duration::from_secs(12 * 3600 - 60);

#[derive(Default)]
pub struct Held(BTreeMap<MessageId, Lease>);

struct Lease {
    receipt: Option<String>,
    since: Instant,
    visible_at: Instant,
}

impl Held {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// False if the message is held already. Only its newest receipt can delete it.
    pub fn insert(&mut self, id: MessageId, receipt: Option<String>, since: Instant, visibility: Duration) -> bool {
        self.0.insert(id, Lease { receipt, since, visible_at: since + visibility }).is_none()
    }

    /// Lets go of messages, and gives their receipts.
    pub fn release(&mut self, ids: &[MessageId]) -> Vec<String> {
        ids.iter().filter_map(|id| self.0.remove(id)?.receipt).collect()
    }

    pub fn release_all(&mut self) -> Vec<String> {
        std::mem::take(&mut self.0).into_values().filter_map(|lease| lease.receipt).collect()
    }

    /// The receipts of the messages that will show within half of `margin`, and of those that will
    /// soon after, so that calls are full. They are taken to be hidden for `extension` from now.
    pub fn expiring(&mut self, now: Instant, margin: Duration, extension: Duration) -> Vec<String> {
        let is_due = |lease: &Lease, within: Duration| {
            lease.receipt.is_some()
                && lease.visible_at <= now + within
                && now + extension <= lease.since + LONGEST_HIDING
        };
        if !self.0.values().any(|lease| is_due(lease, margin / 2)) {
            return Vec::new();
        }
        let due = self.0.values_mut().filter(|lease| is_due(lease, margin));
        due.filter_map(|lease| {
            lease.visible_at = now + extension;
            lease.receipt.clone()
        })
        .collect()
    }
}
