//! Gathers one flush: batches are decoded side by side, and taken in order, until it is due or fills its memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::BoxFuture;
use futures::stream::FuturesOrdered;
use futures::{FutureExt, StreamExt};
use tokio_util::sync::CancellationToken;

use super::append::{Appender, Rows};
use super::events::{self, Router, Shares};
use super::intake::Intake;
use crate::format::{Certainty, Options, Parsed, Retry, Survey, avro};
use crate::meter::Meter;
use crate::model::{Batch, DeadLetter, Progress};
use crate::runtime::{Permit, World};
use crate::sink::{Appended, Budgets, Flush, Share};

/// A batch is held as it came, and as columns that have room to grow.
const ROW_COPIES: usize = 3;
const EVENTS_A_BATCH: usize = 4096;
/// How many times its Parquet a flush's input is taken to be.
const INPUT_PER_PARQUET_BYTE: usize = 8;
/// Inference sees what the source has at hand. Waiting for more would only put the decoding off.
const WAIT_FOR_INFERENCE: Duration = Duration::from_millis(200);

/// What lasts from one flush to the next.
pub struct Gatherer {
    pub intake: Intake,
    /// `None` if every record is a new row of one table.
    pub router: Option<Router>,
    pub budgets: Budgets,
    pub meter: Arc<Meter>,
    pub world: World,
    pub parquet_bytes: usize,
    /// The most messages to decode at a time. Lowered when they prove too large as Arrow, and raised by each commit.
    pub batch_messages: usize,
    pub options: Arc<Options>,
    pub survey: Survey,
}

/// A flush that is still open.
pub struct Open {
    content: Content,
    progress: Progress,
    messages: usize,
    /// Each with the bytes that it is taken to need.
    decoding: FuturesOrdered<BoxFuture<'static, Result<(usize, Piece)>>>,
    decoding_bytes: usize,
    /// The columns have grown or the batches must be smaller, so it must be decoded again.
    is_outgrown: bool,
    /// The bad record that it ends before.
    pub halted: Option<DeadLetter>,
    permit: Permit,
}

pub enum Content {
    Rows(Box<Appender>),
    Events(Shares),
    /// The messages are marked as done, and no more.
    Discarded(Box<Appended>),
}

enum Piece {
    Rows(Batch, Result<Rows, Retry>),
    Events(Result<Parsed, Retry>),
    Discarded(Batch),
}

impl Open {
    fn cover(&mut self, batch: &Batch) {
        // What only stands for other messages is not counted again.
        let is_echo = batch.origin.layout().is_some_and(|it| it.fault.is_none()) && batch.payload_size() == 0;
        self.messages += if is_echo { 0 } else { avro::count_messages(batch) };
        self.progress.add(batch);
    }

    pub fn into_content(self) -> Content {
        self.content
    }

    pub fn into_flush(self) -> Flush {
        let filtered = if let Content::Events(shares) = &self.content { shares.filtered } else { 0 };
        let (root, routed) = match self.content {
            Content::Rows(appender) => (Share::Rows(Box::new(appender.rows)), BTreeMap::new()),
            Content::Discarded(nothing) => (Share::Rows(nothing), BTreeMap::new()),
            Content::Events(shares) => (Share::Events(shares.root), shares.routed),
        };
        Flush { messages: self.messages, progress: self.progress, filtered, root, routed, permit: self.permit }
    }
}

impl Gatherer {
    pub fn open(&self, content: Content) -> Open {
        let (progress, decoding, permit) = (Progress::default(), FuturesOrdered::new(), self.budgets.flushes.permit(0));
        Open { content, progress, messages: 0, decoding, decoding_bytes: 0, is_outgrown: false, halted: None, permit }
    }

    /// Reads into the flush while the one before it lands, and no longer than that.
    pub async fn read_ahead(&mut self, flush: &mut Open, landed: &CancellationToken) -> Result<()> {
        self.fill(flush, Some(landed)).await
    }

    /// Reads the rest of the flush. False if it must be gathered again.
    pub async fn complete(&mut self, flush: &mut Open) -> Result<bool> {
        self.fill(flush, None).await?;
        let Content::Rows(appender) = &mut flush.content else { return Ok(!flush.is_outgrown) };
        if !flush.is_outgrown {
            return appender.complete();
        }
        if flush.messages > 0 {
            while let Some((_, Piece::Rows(batch, _))) = flush.decoding.next().await.transpose()? {
                appender.infer(batch).await?;
            }
            let mut room = self.parquet_bytes.saturating_mul(INPUT_PER_PARQUET_BYTE);
            while room > 0
                && let Ok(Some(batch)) = tokio::time::timeout(WAIT_FOR_INFERENCE, self.intake.next(usize::MAX)).await
            {
                room = room.saturating_sub(batch.payload_size());
                appender.infer(batch).await?;
            }
        }
        Ok(false)
    }

    async fn fill(&mut self, flush: &mut Open, landed: Option<&CancellationToken>) -> Result<()> {
        let most = self.batch_messages.min(match &flush.content {
            Content::Rows(appender) => appender.batch_messages(),
            Content::Events(_) => EVENTS_A_BATCH,
            Content::Discarded(_) => usize::MAX,
        });
        let (mut is_open, never) = (true, CancellationToken::new());
        while flush.halted.is_none() && !flush.is_outgrown && (is_open || !flush.decoding.is_empty()) {
            let limit = self.budgets.flush_bytes();
            let (bytes, landing_bytes, is_full) = match &flush.content {
                Content::Rows(appender) => {
                    (appender.memory() + self.intake.kept_bytes(), 0, appender.rows.files.is_full())
                }
                Content::Events(shares) => (
                    shares.bytes,
                    shares.landing_bytes,
                    shares.input_bytes / INPUT_PER_PARQUET_BYTE >= self.parquet_bytes,
                ),
                Content::Discarded(_) => (self.intake.kept_bytes(), 0, false),
            };
            // One flush lands at a time, so one that is read ahead needs no room for that yet.
            let held = bytes + flush.decoding_bytes;
            flush.permit.resize(if landed.is_some() { held } else { held + landing_bytes });
            if is_full || held + landing_bytes > limit {
                self.intake.fill();
            }
            let has_room = flush.decoding.len() < 2 * self.world.cores()
                && flush.decoding_bytes <= (limit / 4).min(self.parquet_bytes.saturating_mul(ROW_COPIES))
                && (landed.is_none() || self.budgets.has_room_ahead());
            let before = self.intake.messages();
            tokio::select! {
            biased;
            () = landed.unwrap_or(&never).cancelled() => break,
            batch = self.intake.next(most), if is_open && has_room => match batch {
            Some(batch) => self.start(flush, batch, before),
            None => is_open = false,
            },
            Some(decoded) = flush.decoding.next() => {
            let (bytes, piece) = decoded?;
            flush.decoding_bytes -= bytes;
            self.take(flush, piece).await?;
            }
            }
        }
        Ok(())
    }

    /// Has a worker thread decode a batch, which comes after `before` of the flush's messages.
    fn start(&mut self, flush: &mut Open, batch: Batch, before: usize) {
        if !self.survey.is_done() {
            self.survey.see(&batch, &self.options);
        }
        let (bytes, piece) = match (&flush.content, &self.router) {
            (Content::Rows(appender), _) => {
                let (bytes, plan) = (batch.memory() + batch.payload_size() * (ROW_COPIES - 1), appender.plan());
                (
                    bytes,
                    self.world
                        .compute(move || plan.decode(&batch, Certainty::Tentative).map(|rows| Piece::Rows(batch, rows)))
                        .boxed(),
                )
            }
            (Content::Events(_), Some(Router { reader, .. })) => {
                let (bytes, reader) = (events::expected_bytes(&batch), reader.clone());
                (bytes, self.world.compute(move || reader.read(batch, before).map(Piece::Events)).boxed())
            }
            _ => (0, std::future::ready(Ok(Piece::Discarded(batch))).boxed()),
        };
        flush.decoding_bytes += bytes;
        flush.decoding.push_back(piece.map(move |piece| Ok((bytes, piece?))).boxed());
    }

    async fn take(&mut self, flush: &mut Open, mut piece: Piece) -> Result<()> {
        loop {
            match (piece, &mut flush.content, &mut self.router) {
                (
                    Piece::Rows(_, Err(Retry::TooLarge(messages))) | Piece::Events(Err(Retry::TooLarge(messages))),
                    ..,
                ) => {
                    (self.batch_messages, flush.is_outgrown) = (messages.div_ceil(2), true);
                }
                (Piece::Rows(batch, Err(retry)), Content::Rows(appender), _) => {
                    match appender.retry(&batch, retry).await? {
                        Some(rows) => {
                            piece = Piece::Rows(batch, rows);
                            continue;
                        }
                        None => flush.is_outgrown = true,
                    }
                }
                (Piece::Rows(mut batch, Ok(mut rows)), Content::Rows(appender), _) => {
                    if let Some((index, letter)) = rows.0.halted.take() {
                        batch.split_off(index);
                        flush.halted = Some(letter);
                    }
                    appender.push(rows).await?;
                    flush.cover(&batch);
                }
                (Piece::Events(Ok(parsed)), Content::Events(shares), Some(router)) => {
                    self.meter.update(|health| health.heartbeat = parsed.heartbeat.or(health.heartbeat));
                    let batch = parsed.batch.clone();
                    router.route(parsed, shares, self.world.now());
                    flush.cover(&batch);
                }
                (Piece::Discarded(batch), ..) => flush.cover(&batch),
                _ => anyhow::bail!("a batch was decoded for another kind of flush"),
            }
            return Ok(());
        }
    }
}
