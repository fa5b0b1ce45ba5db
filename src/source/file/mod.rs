//! Files, folders and pipes.
//!
//! A file's position is how much of its text has landed, and a hash of that text. Both count
//! bytes after decompression, so a rotated log is still known once it is compressed.

mod chunks;
mod pipe;
mod plan;
mod position;
mod sample;
mod text;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio::sync::mpsc;

use self::chunks::Chunks;
pub use self::pipe::Pipe;
use self::plan::{Plan, Step};
use self::position::FileKey;
use super::{Delivery, Event, Source};
use crate::meter::Meter;
use crate::record::frame::Tail;
use crate::record::{Batch, Format, Positions, World};

/// A file, or all the files under a folder.
pub struct Files {
    reader: Reader,
    batches: Option<mpsc::Receiver<Result<Batch>>>,
    stopped: bool,
}

#[derive(Clone)]
struct Reader {
    root: PathBuf,
    pipeline: String,
    format: Format,
    world: World,
    meter: Arc<Meter>,
}

impl Files {
    pub fn new(root: PathBuf, pipeline: String, format: Format, world: World, meter: Arc<Meter>) -> Self {
        Self { reader: Reader { root, pipeline, format, world, meter }, batches: None, stopped: false }
    }
}

#[async_trait]
impl Source for Files {
    fn delivery(&self) -> Delivery {
        Delivery::Seekable
    }

    async fn seek(&mut self, positions: &Positions) -> Result<()> {
        let (sender, receiver) = mpsc::channel(2);
        self.batches = Some(receiver);
        let (reader, positions) = (self.reader.clone(), positions.clone());
        std::thread::Builder::new().name("files".into()).spawn(move || {
            if let Err(error) = reader.read_all(positions, &sender) {
                // Nobody listens after a later seek or a stop.
                let _ = sender.blocking_send(Err(error));
            }
        })?;
        Ok(())
    }

    /// An offset means nothing once its file has been replaced, and follows one that was renamed.
    fn verify(&self, table: &Positions, root: &Positions) -> BoxFuture<'static, Result<Positions>> {
        let is_ahead = |key: FileKey| key.stored(table) != key.stored(root);
        let mut ahead = table.clone();
        ahead.retain(|id, _| FileKey::of(id, &self.reader.pipeline).is_some_and(is_ahead));

        let reader = self.reader.clone();
        Box::pin(
            self.reader.world.compute(move || Ok(if ahead.is_empty() { ahead } else { reader.plan(&ahead)?.reached })),
        )
    }

    async fn next(&mut self) -> Result<Event> {
        match &mut self.batches {
            Some(batches) if !self.stopped => Ok(batches.recv().await.transpose()?.map_or(Event::End, Event::Batch)),
            _ => Ok(Event::End),
        }
    }

    fn stop(&mut self) {
        self.stopped = true;
    }

    async fn check(&mut self, positions: &Positions) -> Result<String> {
        let (reader, positions) = (self.reader.clone(), positions.clone());
        let plan = self.reader.world.compute(move || reader.plan(&positions)).await?;
        Ok(format!("{} of {} files have something new", plan.steps.len(), plan.files))
    }
}

/// How reading one file ended.
enum Read {
    Done,
    /// The path names other bytes than it did when the plan was made.
    Swapped,
}

impl Reader {
    fn plan(&self, positions: &Positions) -> Result<Plan> {
        Plan::new(&self.root, &self.pipeline, self.format, positions)
    }

    fn read_all(&self, mut positions: Positions, sender: &mpsc::Sender<Result<Batch>>) -> Result<()> {
        'plan: loop {
            let plan = self.plan(&positions)?;
            plan.remarks.iter().for_each(|remark| tracing::info!("{remark}"));
            let mut send = |batch: Batch| {
                positions.extend(batch.positions.clone());
                sender.blocking_send(Ok(batch)).ok().context("the pipeline stopped reading")
            };
            self.meter.input_read.store(0, Ordering::Relaxed);
            self.meter.input_size.store(plan.steps.iter().map(|step| step.size).sum(), Ordering::Relaxed);
            // Renames go first and together: a new file's position may overwrite the very entry
            // that identifies the file that it displaced.
            if !plan.moves.is_empty() {
                send(Batch::of_positions(plan.moves))?;
            }
            for step in &plan.steps {
                let read = self.read_file(step, &mut send);
                if let Read::Swapped = read.with_context(|| format!("cannot read {}", step.shown))? {
                    continue 'plan;
                }
            }
            return Ok(());
        }
    }

    fn read_file(&self, step: &Step, send: &mut dyn FnMut(Batch) -> Result<()>) -> Result<Read> {
        let Some(file) = step.open()? else { return Ok(Read::Swapped) };
        let mut text = text::open(text::Counted(file, self.meter.clone()), self.format)?;
        let mut chunks = Chunks::new(step.shown.clone(), Some(step.key.clone()), self.format, self.world.clone());
        if chunks.skip(&mut text, step.from.offset)? != step.from {
            return Ok(Read::Swapped);
        }
        loop {
            let tail = match chunks.fill(&mut text) {
                Ok(tail) => tail,
                Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                    tracing::warn!(
                        "{} ends in the middle of its compressed data; run again when it is whole",
                        step.shown
                    );
                    chunks.cut_short();
                    Tail::Paused
                }
                Err(error) => return Err(error.into()),
            };
            while let Some(batch) = chunks.take(tail) {
                send(batch)?;
            }
            chunks.check()?;
            if tail == Tail::Paused {
                break;
            }
        }
        if let Some(line) = chunks.waiting_line() {
            tracing::warn!("{}:{line}: the last record is not finished; it waits for a later run", step.shown);
        }
        Ok(Read::Done)
    }
}
