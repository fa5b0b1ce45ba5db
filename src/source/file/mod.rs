//! Files, folders and pipes.
//!
//! A file's position is how much of its text has landed, and a hash of that text. Both count
//! bytes after decompression, so a rotated log is still known once it is compressed. No row is handed
//! on before the checksum that covers it has passed.

mod chunks;
mod listing;
mod matching;
mod members;
mod pipe;
mod plan;
mod position;
mod rotation;
mod sample;
mod spool;
mod text;

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use tokio::sync::mpsc;

use self::chunks::Chunks;
use self::members::{Checksums, Verified};
pub use self::pipe::Pipe;
use self::plan::{FileToRead, Plan};
use super::{Event, Rereading, Source};
use crate::json::frame::Tail;
use crate::meter::Meter;
use crate::model::{Batch, Format, Positions};
use crate::runtime::World;
use crate::sink::PositionCheck;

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
    verified: Verified,
}

impl Files {
    pub fn new(root: PathBuf, pipeline: String, format: Format, world: World, meter: Arc<Meter>) -> Self {
        let reader = Reader { root, pipeline, format, world, meter, verified: Verified::default() };
        Self { reader, batches: None, stopped: false }
    }
}

#[async_trait]
impl Source for Files {
    fn rereading(&self) -> Rereading {
        Rereading::Cheap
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
    fn position_check(&self) -> PositionCheck {
        let reader = self.reader.clone();
        Arc::new(move |table, root| {
            let (Reader { root: path, pipeline, format, .. }, table, root) =
                (reader.clone(), table.clone(), root.clone());
            Box::pin(reader.world.compute(move || plan::reached(&path, &pipeline, format, &table, &root)))
        })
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
        Ok(format!("{} of {} files have something new", plan.unread.len(), plan.files))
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
            plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            let mut send = |batch: Batch| {
                positions.extend(batch.positions.clone());
                sender.blocking_send(Ok(batch)).ok().context("the pipeline stopped reading")
            };
            self.meter.input_read.store(0, Ordering::Relaxed);
            self.meter.input_size.store(plan.unread.iter().map(|step| step.file.size).sum(), Ordering::Relaxed);
            // Renames go first and together: a new file's position may overwrite the very entry
            // that identifies the file that it displaced.
            if !plan.moves.is_empty() {
                send(Batch::of_positions(plan.moves))?;
            }
            for step in &plan.unread {
                let read = self.read_file(step, &mut send);
                if let Read::Swapped = read.with_context(|| format!("cannot read {}", step.file.shown))? {
                    continue 'plan;
                }
            }
            return Ok(());
        }
    }

    fn read_file(
        &self,
        FileToRead { file, from }: &FileToRead,
        send: &mut dyn FnMut(Batch) -> Result<()>,
    ) -> Result<Read> {
        let (Some(opened), shown) = (file.open()?, &file.shown) else { return Ok(Read::Swapped) };
        let now = opened.metadata()?;
        let version = position::hash(&[file.stamp.identity, now.len() as i64, now.ctime(), now.ctime_nsec()]);
        let checksums = Checksums::BeforeText(self.verified.in_file(version as u64));
        let mut text = text::of_file(opened, Some(self.meter.clone()), self.format, checksums)?;
        let mut chunks =
            Chunks::new(shown.clone(), Some((file.key.clone(), from.stamp)), self.format, self.world.clone());
        match chunks.skip(&mut text, from.mark.offset) {
            Ok(reached) if reached == from.mark => {}
            // A position may be in the middle of a member that is not whole.
            Ok(_) => return text.read(&mut [0]).map_or_else(|error| stop_reading(shown, error), |_| Ok(Read::Swapped)),
            Err(error) => return stop_reading(shown, error),
        }
        let mut filled = chunks.fill(&mut text);
        if let Some(line) = chunks.split_line() {
            tracing::warn!(
                "{shown}:{line}: the line landed before it was whole, and its rest lands as a row of its own; \
                 have the writer append whole lines"
            );
        }
        loop {
            if filled.is_err() {
                chunks.cut_short();
            }
            while let Some(batch) = chunks.take(*filled.as_ref().unwrap_or(&Tail::Paused)) {
                send(batch)?;
            }
            chunks.check()?;
            match filled {
                Ok(Tail::More) => filled = chunks.fill(&mut text),
                Ok(_) => break,
                Err(error) => return stop_reading(shown, error),
            }
        }
        if let Some(line) = chunks.waiting_line() {
            tracing::warn!("{shown}:{line}: the last record is not finished; it waits for a later run");
        }
        Ok(Read::Done)
    }
}

/// Compressed data that is cut short may still be being written, so it does not fail the run.
fn stop_reading(shown: &str, error: io::Error) -> Result<Read> {
    match error.kind() {
        ErrorKind::UnexpectedEof => {
            tracing::warn!("{shown}: {error}; the rest waits, so run again when the file is whole, or mend it");
            Ok(Read::Done)
        }
        ErrorKind::InvalidData => Err(anyhow!("{error}; put a sound copy in the file's place, and run again")),
        _ => Err(error.into()),
    }
}
