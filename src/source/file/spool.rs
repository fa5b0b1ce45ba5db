//! Keeps a pipe's compressed bytes for as long as they may have to be read again.

use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};

use tempfile::SpooledTempFile;

use super::members::Input;
use crate::delta;

/// More than this goes to an unnamed temporary file.
const IN_MEMORY: usize = 4 << 20;
/// Released bytes are dropped in steps of at least this, since what follows them has to be copied.
const DROPPED_AT_ONCE: u64 = 1 << 20;

pub struct Spool<R> {
    pipe: R,
    /// The pipe's bytes from `start` to `end`, with its cursor at `position`.
    kept: SpooledTempFile,
    start: u64,
    position: u64,
    end: u64,
}

impl<R> Spool<R> {
    pub fn new(pipe: R) -> Self {
        Self { pipe, kept: SpooledTempFile::new(IN_MEMORY), start: 0, position: 0, end: 0 }
    }
}

fn disk_failure(error: io::Error) -> io::Error {
    let why = format!("{}: {error}", delta::disk_failure());
    io::Error::new(ErrorKind::StorageFull, why)
}

impl<R: Read> Read for Spool<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = if self.position < self.end {
            self.kept.read(buffer).map_err(disk_failure)?
        } else {
            let count = self.pipe.read(buffer)?;
            self.kept.write_all(&buffer[..count]).map_err(disk_failure)?;
            self.end += count as u64;
            count
        };
        self.position += count as u64;
        Ok(count)
    }
}

impl<R> Seek for Spool<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
            SeekFrom::End(_) => None,
        };
        self.position =
            position.filter(|position| (self.start..=self.end).contains(position)).ok_or(ErrorKind::NotSeekable)?;
        self.kept.seek(SeekFrom::Start(self.position - self.start))?;
        Ok(self.position)
    }
}

impl<R: Read + Send> Input for Spool<R> {
    fn release(&mut self, position: u64) -> io::Result<()> {
        if position - self.start < DROPPED_AT_ONCE || self.end - position > DROPPED_AT_ONCE {
            return Ok(());
        }
        let mut rest = SpooledTempFile::new(IN_MEMORY);
        self.kept.seek(SeekFrom::Start(position - self.start))?;
        io::copy(&mut self.kept, &mut rest).map_err(disk_failure)?;
        (self.kept, self.start) = (rest, position);
        self.seek(SeekFrom::Start(self.position)).map(drop)
    }
}
