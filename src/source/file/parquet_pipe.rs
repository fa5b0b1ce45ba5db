//! Parquet from a pipe. Its footer comes last, so all of it goes to a temporary file first.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result};
use async_trait::async_trait;
use tokio::sync::mpsc;

use super::chunks::{Chunks, Owner, PARQUET_PREFIX};
use super::cutter::Cutter;
use crate::delta::disk_failure;
use crate::format::csv::Hints;
use crate::model::{Batch, Format, Positions};
use crate::runtime::World;
use crate::source::{Event, Source};

pub struct ParquetPipe {
    /// `None` is standard input.
    path: Option<PathBuf>,
    world: World,
    batches: Option<mpsc::Receiver<Result<Batch>>>,
}

impl ParquetPipe {
    pub fn new(path: Option<PathBuf>, world: World) -> Self {
        Self { path, world, batches: None }
    }
}

fn read(path: Option<PathBuf>, name: String, world: World, sender: &mpsc::Sender<Result<Batch>>) -> Result<()> {
    let mut file = tempfile::tempfile().with_context(disk_failure)?;
    match path {
        Some(path) => io::copy(&mut File::open(path)?, &mut file)?,
        None => io::copy(&mut io::stdin(), &mut file)?,
    };
    let mut chunks = Chunks::new(name, Owner::Pipe, (Format::Parquet, &Hints::default()), world);
    chunks.jump(&[], PARQUET_PREFIX);
    let mut cutter = Cutter::of_parquet(chunks, file)?;
    while let Some((batch, _)) = cutter.next()?
        && sender.blocking_send(Ok(batch)).is_ok()
    {}
    Ok(())
}

#[async_trait]
impl Source for ParquetPipe {
    async fn seek(&mut self, _: &Positions) -> Result<()> {
        if self.batches.is_none() {
            let ((sender, batches), path, world) = (mpsc::channel(2), self.path.clone(), self.world.clone());
            let name = path.as_ref().map_or("stdin".to_owned(), |path| path.display().to_string());
            self.batches = Some(batches);
            std::thread::Builder::new().name("pipe".into()).spawn(move || {
                if let Err(error) = read(path, name.clone(), world, &sender) {
                    let _ = sender.blocking_send(Err(error.context(format!("cannot read {name}"))));
                }
            })?;
        }
        Ok(())
    }

    async fn next(&mut self) -> Result<Event> {
        let Some(batches) = &mut self.batches else { return Ok(Event::End) };
        Ok(batches.recv().await.transpose()?.map_or(Event::End, Event::Batch))
    }

    /// What has been taken from the pipe cannot be given back, so all of it lands.
    fn stop(&mut self) {}

    async fn check(&mut self, _: &Positions) -> Result<String> {
        Ok("it is a pipe, which cannot be tested without taking from it".to_owned())
    }
}
