//! Standard input, or a named pipe. It has no positions: what is read exists nowhere else.
//!
//! One thread takes bytes from the pipe, and another turns them into text. A stop ends only the first, so
//! all that was taken is either handed on or reported.

use std::io::{self, Cursor, ErrorKind, Read};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use async_trait::async_trait;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::chunks::{Chunks, Owner};
use super::reading::Reading;
use super::{sample, text};
use crate::json::frame::Tail;
use crate::model::{Format, Positions};
use crate::runtime::World;
use crate::source::{Event, Source};

const READ_BYTES: usize = 64 << 10;
const QUEUED_READS: usize = 16;
/// After a stop the pipe's thread may be blocked for good, so it is waited for only this long.
const LAST_READ: Duration = Duration::from_millis(100);

const IDLE: Duration = Duration::from_secs(1);

pub struct Pipe {
    /// `None` is standard input.
    path: Option<PathBuf>,
    name: String,
    format: Format,
    encoding: Option<&'static encoding_rs::Encoding>,
    chunks: Chunks,
    reads: Option<mpsc::Receiver<io::Result<Vec<u8>>>>,
    tail: Tail,
    stop: CancellationToken,
    /// Set once the input is known to be in the right format.
    recognised: bool,
    /// A read that failed, reported after everything before it has been handed on.
    failure: Option<io::Error>,
}

impl Pipe {
    pub fn new(path: Option<PathBuf>, reading: &Reading, world: World) -> Self {
        let name = path.as_ref().map_or("stdin".to_owned(), |path| path.display().to_string());
        let format = reading.format_of(&name, &[]);
        let chunks = Chunks::new(name.clone(), Owner::Pipe, (format, &reading.csv), world);
        Self {
            path,
            name,
            format,
            encoding: reading.encoding,
            chunks,
            reads: None,
            tail: Tail::More,
            stop: CancellationToken::new(),
            recognised: format == Format::Raw,
            failure: None,
        }
    }

    /// Holds the first records back until one is an object, or it is clear that none will be.
    fn recognise(&mut self) -> Result<bool> {
        let held = self.chunks.held();
        // Blank lines tell nothing, and must not pile up.
        if self.format == Format::Json && held.trim_ascii().is_empty() {
            return Ok(true);
        }
        if !self.recognised && !held.is_empty() {
            match sample::wrong_format(held, self.format) {
                None => self.recognised = true,
                Some(why) if self.tail == Tail::Closed || held.len() >= sample::SAMPLE_BYTES => {
                    bail!("{} {why}", self.name)
                }
                Some(_) => {}
            }
        }
        Ok(self.recognised)
    }
}

fn take_bytes(
    path: Option<PathBuf>,
    stop: &CancellationToken,
    sender: &SyncSender<io::Result<Vec<u8>>>,
) -> io::Result<()> {
    let mut pipe: Box<dyn Read> = match path {
        Some(path) => Box::new(std::fs::File::open(path)?),
        None => Box::new(io::stdin()),
    };
    let mut buffer = vec![0; READ_BYTES];
    while !stop.is_cancelled() {
        match pipe.read(&mut buffer) {
            Ok(count) if count == 0 || sender.send(Ok(buffer[..count].to_vec())).is_err() => break,
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// The bytes that have been taken from the pipe.
struct Taken {
    reads: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
    stop: CancellationToken,
}

impl Read for Taken {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.position() == self.current.get_ref().len() as u64 {
            let was_stopped = self.stop.is_cancelled();
            match self.reads.recv_timeout(LAST_READ) {
                Ok(bytes) => self.current = Cursor::new(bytes?),
                Err(RecvTimeoutError::Timeout) if !was_stopped => {}
                Err(_) => break,
            }
        }
        self.current.read(buffer)
    }
}

fn send_text(taken: Taken, format: text::Form, sender: &mpsc::Sender<io::Result<Vec<u8>>>) -> io::Result<()> {
    let (mut text, mut buffer) = (text::of_pipe(Box::new(taken), format)?, vec![0; READ_BYTES]);
    loop {
        let count = text.read(&mut buffer)?;
        if count == 0 || sender.blocking_send(Ok(buffer[..count].to_vec())).is_err() {
            return Ok(());
        }
    }
}

#[async_trait]
impl Source for Pipe {
    async fn seek(&mut self, _: &Positions) -> Result<()> {
        if self.reads.is_none() {
            let (sender, receiver) = mpsc::channel(QUEUED_READS);
            self.reads = Some(receiver);
            let ((bytes, reads), path, stop) = (sync_channel(QUEUED_READS), self.path.clone(), self.stop.clone());
            let (taken, format) =
                (Taken { reads, current: Cursor::default(), stop: stop.clone() }, (self.format, self.encoding));
            std::thread::Builder::new().name("pipe".into()).spawn(move || {
                if let Err(error) = take_bytes(path, &stop, &bytes) {
                    let _ = bytes.send(Err(error));
                }
            })?;
            std::thread::Builder::new().name("pipe text".into()).spawn(move || {
                if let Err(error) = send_text(taken, format, &sender) {
                    let _ = sender.blocking_send(Err(error));
                }
            })?;
        }
        Ok(())
    }

    async fn next(&mut self) -> Result<Event> {
        loop {
            if self.recognise()?
                && let Some(batch) = self.chunks.take(self.tail)
            {
                return Ok(Event::Batch(batch));
            }
            self.chunks.check().with_context(|| format!("cannot read {}", self.name))?;
            let Some(reads) = self.reads.as_mut().filter(|_| self.tail != Tail::Closed) else {
                return match self.failure.take() {
                    Some(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::InvalidData) => {
                        let verb = if self.stop.is_cancelled() { "stopped reading" } else { "cannot read" };
                        Err(anyhow!(
                            "{verb} {}: {error}; no row lands before its checksum has passed, so send it again from that byte",
                            self.name
                        ))
                    }
                    Some(error) => Err(error).with_context(|| format!("cannot read {}", self.name)),
                    None => Ok(Event::End),
                };
            };
            let mut received = Vec::new();
            // A header is told by the rows under it, and not every pipe soon has many.
            let has_rows =
                self.format == Format::Csv && memchr::memchr_iter(b'\n', self.chunks.held()).nth(1).is_some();
            let wait = if has_rows && !self.chunks.is_idle { IDLE } else { Duration::MAX };
            match tokio::time::timeout(wait, reads.recv_many(&mut received, QUEUED_READS)).await {
                Ok(0) => self.tail = Tail::Closed,
                Ok(_) => {}
                Err(_) => self.chunks.is_idle = true,
            }
            for read in received {
                match read {
                    Ok(bytes) => self.chunks.push(&bytes),
                    Err(error) => {
                        self.chunks.cut_short();
                        self.failure = Some(error);
                    }
                }
            }
        }
    }

    fn stop(&mut self) {
        self.stop.cancel();
    }

    async fn check(&mut self, _: &Positions) -> Result<String> {
        Ok(format!("{} is a pipe, which cannot be tested without taking from it", self.name))
    }
}
