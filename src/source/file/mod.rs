//! Files, folders, pipes and objects on S3.
//!
//! A file's position is how much of its text has landed, and a hash of that text. Both count
//! bytes after decompression, so a rotated log is still known once it is compressed. No row is handed
//! on before the checksum that covers it has passed.

mod chunks;
mod cutter;
mod known;
mod listing;
mod matching;
mod members;
pub mod objects;
mod parquet_pipe;
mod pipe;
mod plan;
mod position;
mod reading;
mod rotation;
mod sample;
mod spool;
mod text;

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use tokio::sync::mpsc;

use self::chunks::{Chunks, Owner, PARQUET_PREFIX};
use self::cutter::Cutter;
pub use self::listing::Input;
use self::members::{Checksums, Verified};
pub use self::parquet_pipe::ParquetPipe;
pub use self::pipe::Pipe;
use self::plan::{FileToRead, Plan};
pub use self::reading::{Glob, Reading};
use super::{Event, Rereading, Source};
use crate::delta::{Ledger, Store};
use crate::json::frame::Tail;
use crate::meter::Meter;
use crate::model::{Batch, FileField, Format, Positions};
use crate::runtime::World;
use crate::sink::PositionCheck;

/// A file, or all the files under a folder.
pub struct Files {
    reader: Reader,
    /// That of the table which holds the positions.
    store: Store,
    batches: Option<mpsc::Receiver<Result<Event>>>,
    stopped: bool,
}

#[derive(Clone)]
struct Reader {
    input: Input,
    ledger: Ledger,
    world: World,
    meter: Arc<Meter>,
    verified: Verified,
}

impl Files {
    pub fn new(input: Input, store: Store, meter: Arc<Meter>) -> Self {
        let reader = Reader {
            input,
            ledger: Ledger::default(),
            world: store.world.clone(),
            meter,
            verified: Verified::default(),
        };
        Self { reader, store, batches: None, stopped: false }
    }

    async fn follow_ledger(&mut self, positions: &Positions) -> Result<()> {
        self.reader.ledger.follow(&self.store, &self.reader.input.pipeline, positions).await
    }
}

#[async_trait]
impl Source for Files {
    fn rereading(&self) -> Rereading {
        Rereading::Cheap
    }

    async fn seek(&mut self, positions: &Positions) -> Result<()> {
        self.follow_ledger(positions).await?;
        let (sender, receiver) = mpsc::channel(2);
        self.batches = Some(receiver);
        let (reader, positions) = (self.reader.clone(), positions.clone());
        std::thread::Builder::new().name("files".into()).spawn(move || {
            if let Err(error) = reader.read_all(&positions, &sender) {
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
            let (input, table, root) = (reader.input.clone(), table.clone(), root.clone());
            Box::pin(reader.world.compute(move || plan::reached(&input, &table, &root)))
        })
    }

    async fn next(&mut self) -> Result<Event> {
        match &mut self.batches {
            Some(batches) if !self.stopped => Ok(batches.recv().await.transpose()?.unwrap_or(Event::End)),
            _ => Ok(Event::End),
        }
    }

    fn stop(&mut self) {
        self.stopped = true;
    }

    async fn check(&mut self, positions: &Positions) -> Result<String> {
        self.follow_ledger(positions).await?;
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
        Plan::new(&self.input, positions, &self.ledger)
    }

    fn read_all(&self, positions: &Positions, sender: &mpsc::Sender<Result<Event>>) -> Result<()> {
        let plan = self.plan(positions)?;
        anyhow::ensure!(
            plan.files > 0 || self.input.glob.is_none(),
            "no file under {} matches the pattern; check it",
            self.input.root.display()
        );
        plan.remarks.iter().for_each(|remark| tracing::info!("{remark}"));
        plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let emit = |event| sender.blocking_send(Ok(event)).ok().context("the pipeline stopped reading");
        let mut send = |batch| emit(Event::Batch(batch));
        self.meter.input_read.store(0, Ordering::Relaxed);
        self.meter.input_size.store(plan.unread.iter().map(|step| step.file.size).sum(), Ordering::Relaxed);
        // Renames go first and together: a new file's position may overwrite the very entry
        // that identifies the file that it displaced.
        if !plan.moves.is_empty() {
            send(Batch::of_positions(plan.moves))?;
        }
        for step in &plan.unread {
            if let Read::Swapped =
                self.read_file(step, &mut send).with_context(|| format!("cannot read {}", step.file.shown))?
            {
                return emit(Event::Realign);
            }
        }
        Ok(())
    }

    fn read_file(
        &self,
        FileToRead { file, from }: &FileToRead,
        send: &mut dyn FnMut(Batch) -> Result<()>,
    ) -> Result<Read> {
        let (Some(mut opened), shown) = (file.open()?, &file.shown) else { return Ok(Read::Swapped) };
        let now = opened.metadata()?;
        let version = position::hash(&[file.stamp.identity, now.len() as i64, now.ctime(), now.ctime_nsec()]);
        let checksums = Checksums::BeforeText(self.verified.in_file(version as u64));
        let reading = &self.input.reading;
        let format = reading.format_of(&file.key.file.path, &text::head(&mut opened)?);
        let rows = (format == Format::Parquet).then(|| opened.try_clone()).transpose()?;
        let mut text = match text::of_file(opened, Some(self.meter.clone()), (format, reading.encoding), checksums) {
            Ok(text) => text,
            Err(error) => return stop_reading(shown, error),
        };
        let owner = Owner::File(file.key.clone(), from.stamp);
        let mut chunks = Chunks::new(shown.clone(), owner, (format, &reading.csv), self.world.clone())
            .in_folders(file.folders.clone());
        match chunks.skip(&mut text, from.mark.offset) {
            Ok(reached) if reached == from.mark => {}
            // A position may be in the middle of a member that is not whole.
            Ok(_) => return text.read(&mut [0]).map_or_else(|error| stop_reading(shown, error), |_| Ok(Read::Swapped)),
            Err(error) => return stop_reading(shown, error),
        }
        let mut cutter = match rows {
            Some(rows) => chunks.skip(&mut text, PARQUET_PREFIX).and_then(|_| Cutter::of_parquet(chunks, rows))?,
            None => Cutter::of_text(chunks, text, Tail::Paused),
        };
        loop {
            let next = cutter.next();
            if let Some(line) = cutter.chunks.split_line() {
                tracing::warn!(
                    "{shown}:{line}: the line landed before it was whole, and its rest lands as a row of its own; \
                     have the writer append whole lines"
                );
            }
            match next {
                Ok(Some((mut batch, is_last))) => {
                    let is_finished = is_last && cutter.chunks.waiting_line().is_none();
                    batch.positions.extend(is_finished.then(|| (file.key.id(FileField::Finished), file.version)));
                    send(batch)?
                }
                Ok(None) => break,
                Err(error) => return stop_reading(shown, error),
            }
        }
        if format == Format::Parquet {
            self.meter.input_read.fetch_add(file.size, Ordering::Relaxed);
        } else if let Some(line) = cutter.chunks.waiting_line() {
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
