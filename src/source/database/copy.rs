//! Copies tables in ranges, side by side, and moves the cursor's mark past those that are done.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use std::time::Duration;

use anyhow::Result;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use tokio::time::Instant;

use super::{Entries, Mark, Outbox};
use crate::model::{Entry, Operation, Relation};

/// Whole rows, one after another.
#[derive(Default)]
pub struct Rows {
    pub data: Vec<u8>,
    pub ends: Vec<u32>,
    /// Each has the key of an earlier one.
    pub are_twins: bool,
}

impl Rows {
    const BYTES: usize = 384 << 10;
    const MOST: usize = 4096;

    #[inline]
    pub fn push(&mut self, row: &[u8]) {
        self.data.extend_from_slice(row);
        self.ends.push(self.data.len() as u32);
    }

    pub fn operation(&self) -> Operation {
        if self.are_twins { Operation::Twin } else { Operation::Copied }
    }

    pub fn is_full(&self) -> bool {
        self.data.len() >= Self::BYTES || self.ends.len() >= Self::MOST
    }

    /// Leaves an empty one with room for as much.
    pub fn take(&mut self) -> Self {
        let (bytes, rows) = ((self.data.len() + self.data.len() / 16).min(2 * Self::BYTES), self.ends.len());
        std::mem::replace(
            self,
            Self { data: Vec::with_capacity(bytes), ends: Vec::with_capacity(rows), are_twins: false },
        )
    }
}

/// Rows, with the position that ranks them.
pub type Piece = (i64, Rows);

pub struct Range {
    pub relation: Arc<Relation>,
    /// The table's rows from before this position are removed once it has been copied.
    pub since: i64,
    /// No key of its table has been copied before.
    pub is_first: bool,
    /// The mark once it and all before it are done. A table's last one has all of its parts.
    pub mark: Mark,
    /// For the progress bar.
    pub bytes: u64,
}

impl Outbox {
    /// `read` is given a range's index. The catalog has been saved as it is without any of them. No range is begun
    /// once the `turn` is over.
    pub async fn copy<'a>(
        &mut self,
        ranges: &[Range],
        turn: Duration,
        read: impl Fn(usize) -> BoxStream<'a, Result<Piece>> + Send + Sync,
    ) -> Result<()> {
        self.cursor.copy = self.settings.world.now().0.max(self.sent().copy + 1);
        (self.cursor.copied_bytes, self.cursor.mark) = (0, Mark::default());
        self.send(Entries::default()).await;
        // Of two workers only one gets the root to take its copy, and then no table takes the other's earlier rows.
        if self.settings.has_many_tables {
            self.barrier().await;
        }
        self.fall_behind();
        let (meter, world) = (self.settings.meter.clone(), self.settings.world.clone());
        meter.input_read.store(0, Relaxed);
        meter.input_size.store(ranges.iter().map(|range| range.bytes).sum(), Relaxed);
        let pieces = |index: usize| {
            let end = stream::once(std::future::ready(Ok((index, None))));
            read(index).map_ok(move |piece| (index, Some(piece))).chain(end)
        };
        let started = Instant::now();
        let due = (0..ranges.len()).take_while(|index| *index < 2 || started.elapsed() < turn);
        let mut pieces = stream::iter(due).map(pieces).flatten_unordered(self.settings.readers());
        let (mut begun, mut done, mut next) = (BTreeSet::new(), BTreeSet::new(), 0);
        let entry = |range: &Range, operation, position| Entry {
            relation: range.relation.clone(),
            operation,
            position,
            time: world.now(),
        };
        let marker = |range: &Range, operation, position| {
            let mut entries = Entries::default();
            entries.push(entry(range, operation, position), None, |_| ());
            entries.is_first_copy = range.is_first;
            entries
        };
        while let Some((index, piece)) = pieces.try_next().await? {
            let range = &ranges[index];
            if begun.insert(range.mark.table) {
                self.send_copied(marker(range, Operation::BeginCopy, range.since)).await;
            }
            if let Some((position, rows)) = piece {
                let mut entries = Entries::of_rows(entry(range, rows.operation(), position), rows);
                entries.is_first_copy = range.is_first;
                self.send_copied(entries).await;
                continue;
            }
            meter.input_read.fetch_add(range.bytes, Relaxed);
            done.insert(index);
            while done.remove(&next) {
                let range = &ranges[next];
                (self.cursor.mark, next) = (range.mark, next + 1);
                let end = (range.mark.part == Mark::ALL).then(|| marker(range, Operation::Truncate, range.since - 1));
                self.send_copied(end.unwrap_or_default()).await;
            }
        }
        meter.input_size.store(0, Relaxed);
        Ok(())
    }
}
