//! Where messages come from. A source yields batches of bytes with their positions, and hears of
//! their success only after the commit.

pub mod aws;
mod beginning;
pub mod database;
pub mod file;
#[cfg(feature = "kafka")]
pub mod kafka;
mod kafka_address;
pub mod kinesis;
#[cfg(feature = "mongodb")]
pub mod mongo;
pub mod postgres;
mod redrive;
pub mod sqs;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use tokio::time::Instant;

pub use self::beginning::{Beginning, Landed};
pub use self::kafka_address::KafkaAddress;
pub use self::redrive::{Pipelines, Redrive};
use crate::model::{Batch, MessageId, OnDataLoss, Positions};
use crate::sink::PositionCheck;

const BETWEEN_WARNINGS: Duration = Duration::from_secs(30);

pub enum Event {
    Batch(Batch),
    /// Nothing more can come until what has been given is committed.
    Flush,
    /// As `Flush`, and then the source needs a `seek` with the table's latest positions.
    Realign,
    /// Nothing more will come.
    End,
}

/// Whether a flush that fails can get its messages from the source again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rereading {
    Cheap,
    /// Messages are kept until their commit, and those that the table's positions cover are passed over.
    Costly,
    /// Messages are kept until their commit.
    Impossible,
}

#[async_trait]
pub trait Source: Send {
    fn rereading(&self) -> Rereading {
        Rereading::Impossible
    }

    /// Whether the next flush may be read while one is being committed.
    fn reads_ahead(&self) -> bool {
        true
    }

    /// The memory that it needs for what it has fetched and not yet given.
    fn buffer_bytes(&self) -> usize {
        0
    }

    /// Whether a seek to these positions makes void what has been given and not committed. If not,
    /// that is kept, less what the positions cover.
    fn starts_over(&self, _positions: &Positions) -> bool {
        self.rereading() == Rereading::Cheap
    }

    /// Whether storing `these` over `stored` would have messages read again.
    fn is_behind(&self, _these: &Positions, _stored: &Positions) -> bool {
        false
    }

    /// Starts reading after the table's positions, or goes back to them.
    async fn seek(&mut self, positions: &Positions) -> Result<()>;

    /// A path feeds many tables, and one of them may be ahead of the root that reading resumes from.
    fn position_check(&self) -> PositionCheck {
        Arc::new(|table, _| Box::pin(std::future::ready(Ok(table.clone()))))
    }

    /// Dropping the future loses nothing.
    async fn next(&mut self) -> Result<Event>;

    /// These messages, of those that have an identity, are in the table or its dead letters, and the
    /// table now has these positions.
    fn committed(&mut self, _ids: Vec<MessageId>, _positions: &Positions) {}

    /// Finishes acknowledging.
    async fn close(&mut self) -> Result<()> {
        Ok(())
    }

    /// Stops fetching. `next` still gives what has been taken from the outside, then ends.
    fn stop(&mut self);

    /// Tests that the source can be read, without taking anything from it.
    async fn check(&mut self, positions: &Positions) -> Result<String>;
}

fn lost(policy: OnDataLoss, what: &str) -> Result<()> {
    policy.report(what, "go on with what is left")
}

/// Warnings about a trouble that goes on, no more often than a person can use.
#[derive(Default)]
struct Rationed(Mutex<Option<Instant>>);

impl Rationed {
    fn warn(&self, words: &str) {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= BETWEEN_WARNINGS) {
            tracing::warn!("{words}");
            *last = Some(Instant::now());
        }
    }
}
